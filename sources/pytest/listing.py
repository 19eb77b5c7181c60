"""Collect an entry's tests on the cards. The processes that collect stay on as its workers."""

import asyncio
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

from npuflow.processes.shortages import shortage
from npuflow.sources.executor import Placement
from npuflow.sources.pytest.cases import CaseMaker
from npuflow.sources.pytest.collected import SessionOptions, Test
from npuflow.sources.pytest.executor import PytestExecutor
from npuflow.sources.pytest.pool import Setting, Worker, python_of
from npuflow.sources.pytest.process import SCRIPT, START_LIMIT_S
from npuflow.sources.source import Host, Listing
from npuflow.suites.case import ALL_CARDS, Case
from npuflow.suites.entry import Entry
from npuflow.suites.errors import InputError, MachineError
from npuflow.suites.messages import quoted_list
from npuflow.suites.text import printable

_LINES_SHOWN = 40

Pairs = list[tuple[Test, Case]]


async def list_tests(entry: Entry, host: Host) -> Listing:
    executor = PytestExecutor(entry, host)
    try:
        return Listing(await _Lister(entry, host, executor).cases(), executor)
    except BaseException:
        await asyncio.gather(*map(executor.pool.end, executor.pool.workers))
        raise


class _Lister:
    def __init__(self, entry: Entry, host: Host, executor: PytestExecutor) -> None:
        self._entry = entry
        self._host = host
        self._executor = executor
        self._pool = executor.pool
        self._collected = executor.collected
        self._place = f'Entry "{entry.name}": ' if entry.prefix else ""
        self._most_cards = min(host.max_cards, len(host.cards))

    async def cases(self) -> list[Case]:
        """A test comes from the collection that saw as many cards as it asks for."""
        wanted = [min(self._width(self._entry.template.cards), self._most_cards)]
        asked = [o.changes["cards"] for o in self._entry.overrides if "cards" in o.changes]
        found: dict[int, Pairs] = {}
        while wanted:
            tests = await self._collect(wanted[0])
            maker = CaseMaker(self._entry, self._collected.options)
            found[wanted[0]] = list(maker.cases(tests))
            asked += {case.cards for _, case in found[wanted[0]]}
            widths = set(map(self._width, asked)) - found.keys()
            wanted = sorted(width for width in widths if width <= self._most_cards)
        pairs = self._joined(found)
        self._check(pairs)
        self._collected.tests.update((case.id, test) for test, case in pairs)
        self._collected.runnable.update(case.id for _, case in pairs if not case.skip)
        return maker.in_sequences(pairs)

    def _width(self, cards: float) -> int:
        return max(1, self._host.max_cards) if cards == ALL_CARDS else math.ceil(cards)

    def _joined(self, found: Mapping[int, Pairs]) -> Pairs:
        if len(found) == 1:
            return next(iter(found.values()))
        functions = {width: {test.function for test, _ in found[width]} for width in found}
        kept: dict[str, tuple[Test, Case]] = {}
        for width, pairs in found.items():
            for test, case in pairs:
                own = self._width(case.cards)
                if own == width:
                    kept[case.id] = test, case
                # A test that its own collection lacks must not vanish. Its worker will say why.
                elif own not in found or (
                    test.is_collected and test.function not in functions[own]
                ):
                    kept.setdefault(case.id, (test, case))
        with_tests = {test.path for test, _ in kept.values() if test.is_collected}
        return [pair for pair in kept.values() if not (pair[0].skip and pair[0].path in with_tests)]

    def _check(self, pairs: Pairs) -> None:
        notify, options = self._host.notify, self._collected.options
        if all(test.skip for test, _ in pairs):
            skips = "".join(f"\n{test.node_id} is skipped: {test.skip}" for test, _ in pairs[:5])
            raise InputError(
                f"{self._place}pytest collected no tests in {self._entry.template.cwd}. Check the "
                f"paths, -k and -m among its arguments.{skips}"
            )
        if broken := [case.name for test, case in pairs if test.error]:
            notify(f"pytest could not collect {quoted_list(broken)}.")
        if options.is_shuffled and self._host.will_run:
            notify(f"pytest-randomly uses --randomly-seed={self._pool.seed} in every worker.")
        if options.max_failures and len(self._host.suite.cases) > 1:
            self._collected.options = replace(options, max_failures=0)
            notify(
                f"{self._place}-x and --maxfail are ignored, since they would stop the suite's "
                "other cases too. Give npuflow --max-failures."
            )

    async def _collect(self, width: int) -> list[Test]:
        host = self._host
        placements = [host.cpu]
        if width:
            most = len(host.cards) // width if host.will_run else 1
            placements = await host.lock_cards(self._executor, width, most)
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._collector(each)) for each in placements]
        except* OSError as errors:
            why = shortage(errors.exceptions[0]) or errors.exceptions[0]
            raise MachineError(f"{self._place}pytest could not start: {why}.") from None
        workers = [task.result() for task in tasks]
        for worker, placement in zip(workers, placements, strict=True):
            await self._refuse_if_not_ready(worker)
            self._warn_of_other_cards(worker, placement)
        greetings = [worker.process.greeting or {} for worker in workers]
        self._collected.options = SessionOptions(**greetings[0]["options"])
        listed = [greeting.pop("tests") for greeting in greetings]
        self._compare(listed, placements)
        for worker in workers:
            worker.is_busy = False
        if not host.will_run:
            await self._pool.end_idle()
        return [Test(**test | {"path": sys.intern(test["path"])}) for test in listed[0]]

    async def _collector(self, placement: Placement) -> Worker:
        """A file that kills its collector is treated as one that raises an error."""
        setting = Setting(placement.slots, self._entry.template.env)
        while True:
            worker = self._pool.start(setting, placement, lists=True)
            process = worker.process
            if await process.until_ready() or not process.collecting or process.timed_out:
                return worker
            output = await self._last_words(worker)
            self._pool.crashes[process.collecting] = (
                f"{output}\nE   it ended pytest's process: {process.how_it_ended}"
            )

    async def _refuse_if_not_ready(self, worker: Worker) -> None:
        process = worker.process
        if process.greeting:
            return
        assert process.finished
        if process.finished.shortage:
            raise MachineError(f"{self._place}pytest could not start: {process.finished.shortage}.")
        key = '"python" in the entry' if self._entry.prefix else "--python"
        python, fix = python_of(self._entry.settings), f"Name the Python of your tests with {key}."
        if process.finished.error:
            raise InputError(f"{self._place}{python} {process.finished.error}. {fix}")
        how = f"stuck for {START_LIMIT_S:g} s" if process.timed_out else process.how_it_ended
        output = await self._last_words(worker)
        if f'File "{SCRIPT}"' in output and "SyntaxError" in output and "Traceback" not in output:
            raise InputError(f"{self._place}{python} is older than Python 3.8. {fix}")
        raise InputError(f"{self._place}pytest ended before it ran a test ({how}):\n{output}")

    async def _last_words(self, worker: Worker) -> str:
        lines = (await self._pool.end(worker)).output.decode(errors="replace").strip().splitlines()
        return "\n".join(map(printable, lines[-_LINES_SHOWN:]))

    def _warn_of_other_cards(self, worker: Worker, placement: Placement) -> None:
        assert worker.process.greeting
        for name, value in worker.process.greeting["changed"].items():
            ours = placement.env.get(name)
            if ours and not set((value or "").split(",")) <= set(ours.split(",")):
                self._host.notify(
                    f"{self._place}The suite changes {name} from {ours} to {value} as it is "
                    "collected. npuflow sets it back, which is too late if the device has started. "
                    "Let the suite keep a value that is already set."
                )

    def _compare(
        self, listed: Sequence[Sequence[Mapping[str, object]]], placements: Sequence[Placement]
    ) -> None:
        cards = [",".join(card.id for card in placement.cards) for placement in placements]
        first, *others = ({str(test["node_id"]) for test in tests} for tests in listed)
        for card, other in zip(cards[1:], others, strict=True):
            if other != first:
                sides = ((cards[0], first - other), (card, other - first))
                only = [f"Only card {c} has {quoted_list(sorted(ids))}." for c, ids in sides if ids]
                raise InputError(
                    f"{self._place}The workers collected different tests. {' '.join(only)} "
                    "Make the tests and their ids independent of the card, the process and chance."
                )
