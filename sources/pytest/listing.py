"""Start the main session, have the tests collected with all the run's cards, and choose the shape
of the run: one session, or a controller with workers. The processes stay on for the run.

Without `-n`, the user's own command is one session. So whatever stands in the way of workers leads
back to that.
"""

import asyncio
import math
from dataclasses import replace

from npuflow.devices.cpus import usable_cpus
from npuflow.processes.shortages import shortage
from npuflow.sources.executor import Placement
from npuflow.sources.pytest.cases import CaseMaker, differ_in_process
from npuflow.sources.pytest.collected import Collected, CollectedTest, SessionOptions, tests_in
from npuflow.sources.pytest.executor import PytestExecutor
from npuflow.sources.pytest.overrides import refuse_unmatched
from npuflow.sources.pytest.pool import Setting, Worker
from npuflow.sources.pytest.process import SCRIPT, Message, SessionProcess
from npuflow.sources.source import Host, Listing
from npuflow.suites.case import ALL_CARDS, Case
from npuflow.suites.entry import Entry
from npuflow.suites.errors import InputError, MachineError, NpuflowError
from npuflow.suites.messages import quoted_list

_MOST_WHOLE_COLLECTIONS = 4  # each takes memory for every test


async def list_tests(entry: Entry, host: Host) -> Listing:
    executor = PytestExecutor(entry, host)
    try:
        cases = await _PytestLister(entry, host, executor).cases()
    except BaseException as error:
        await executor.dismiss()
        if isinstance(error, OSError):
            raise MachineError(f"pytest could not start: {shortage(error) or error}.") from None
        raise
    if not host.will_run:
        await executor.dismiss()
    return Listing(cases, executor, is_ordered=executor.collected.found["is_reordered"])


class _PytestLister:
    def __init__(self, entry: Entry, host: Host, executor: PytestExecutor) -> None:
        self._entry = entry
        self._host = host
        self._executor = executor
        self._pool, self._main = executor.pool, executor.main
        self._place = f'Entry "{entry.name}": ' if entry.prefix else ""
        cards, most = entry.template.cards, min(host.max_cards, len(host.cards))
        uses_cards = cards or any(each.changes.get("cards") for each in entry.overrides)
        self._width = most if uses_cards else 0
        self._usual_width = min(most, math.ceil(most if cards == ALL_CARDS else cards))
        self._is_exclusive = any(card.one_process for card in host.cards)

    async def cases(self) -> list[Case]:
        host, entry = self._host, self._entry
        self._wide = (await self._lock(self._width, 1))[0]
        has_room = len(host.cards) * host.slots > 1 or not self._usual_width
        wants_workers = has_room or entry.settings.isolate != "none"
        collected = await self._shape(wants_workers)
        tests = list(tests_in(collected.found))
        maker = CaseMaker(entry, host, collected)
        pairs = list(maker.cases(tests))
        self._check(collected, [case.name for test, case in pairs if test.error], tests)
        if collected.is_one_session and differ_in_process(entry, pairs):
            await self._make_room_for_workers(collected)
        if collected.is_one_session and host.will_run:
            assert self._main.process
            setting = Setting(self._wide.slots, entry.template.env)
            self._pool.adopt(Worker(self._main.process, setting, is_busy=False))
        self._pool.has_controller = not collected.is_one_session
        collected.tests.update((case.id, test) for test, case in pairs)
        self._executor.collected = collected
        return maker.arranged(pairs)

    async def _lock(self, width: int, most: int) -> list[Placement]:
        host = self._host
        return await host.lock_cards(self._executor, width, most) if width else [host.cpu]

    async def _shape(self, wants_workers: bool) -> Collected:
        if not self._host.will_run:
            return await self._collected_aside(wants_workers)
        process = self._main.start(
            self._host.cpu if wants_workers and self._is_exclusive else self._wide
        )
        lister = await self._start_workers() if wants_workers and not self._is_exclusive else None
        # The workers may have been in its way, or it may need a card.
        if not await process.until_ready() and wants_workers:
            await self._executor.dismiss()
            process, lister = self._main.start(self._wide), None
        if not await process.until_ready():
            raise self._refusal(process)
        options, gate = self._options_of(process), self._main.state["gate"]
        if options.xdist_count or (wants_workers and not gate):
            found = await self._collected_by_workers(lister, options)
            if found and not found["gate"]:
                self._main.control()
                return self._with(options, found)
            gate = found["gate"] if found else "it does not start in a worker"
        await self._pool.dismiss(*self._pool.workers)
        collected = self._with(options, await self._collected_by_main(), is_one_session=True)
        collected.gate = gate or collected.found["gate"]
        if collected.gate and wants_workers:
            self._host.notify(f"{self._place}pytest runs as one session, since {collected.gate}.")
        return collected

    def _options_of(self, process: SessionProcess) -> SessionOptions:
        assert process.greeting
        options = SessionOptions(**process.greeting["options"])
        self._executor.launcher.seeds, self._pool.xdist_count = options.seeds, options.xdist_count
        return options

    def _with(self, options: SessionOptions, found: Message, **shape: bool) -> Collected:
        is_crowded = self._is_exclusive or found["fills_card"]
        return Collected(options, found, self._wide, is_crowded=is_crowded, **shape)  # type: ignore[arg-type]

    async def _collected_aside(self, wants_workers: bool) -> Collected:
        """For a command that runs nothing."""
        self._pool.has_controller = False
        process = (await self._listed_by(self._start_lister(self._wide))).process
        if not (found := process.greeting):
            raise self._refusal(process)
        options = self._options_of(process)
        is_one = not options.xdist_count and bool(found["gate"] or not wants_workers)
        return replace(self._with(options, found, is_one_session=is_one), gate=found["gate"])

    async def _collected_by_main(self) -> Message:
        if self._main.process and self._main.process.placement is not self._wide:
            await self._main.dismiss()
        while True:
            process = self._main.process or self._main.start(self._wide)
            if await process.until_ready() and (found := await self._main.collect()):
                process.greeting = {**self._main.state, "keeps_cards": found["keeps_cards"]}
                return found
            if not self._note_crash(process):
                raise self._refusal(process)
            await self._main.dismiss()

    async def _start_workers(self) -> Worker:
        """Start a worker on each card, so that all import at once. Return the one that lists."""
        width, env = self._usual_width, self._entry.template.env
        placements = await self._lock(width, len(self._host.cards) // max(width, 1))
        # Pretend cards hide nothing from a suite, unless it reads NPUFLOW_CARD.
        needs_own = width < self._width and any(card.env for card in self._host.cards)
        lister = None if needs_own else self._start_lister(placements.pop(0))
        # With a core of its own, a worker can make all the tests while it waits for the lister.
        defers = not 0 < len(placements) < min(usable_cpus(), _MOST_WHOLE_COLLECTIONS)
        for placement in placements:
            worker = self._pool.start(Setting(placement.slots, env), placement, defers=defers)
            worker.is_busy = False
        return lister or self._start_lister(self._wide)

    def _start_lister(self, placement: Placement) -> Worker:
        setting = Setting(placement.slots, self._entry.template.env)
        return self._pool.start(setting, placement, lists=True)

    async def _collected_by_workers(
        self, lister: Worker | None, options: SessionOptions
    ) -> Message | None:
        """None if only one session can run the suite."""
        pool = self._pool
        if self._is_exclusive and not await self._restart_main_without_cards():
            return None
        if not lister:
            lister = self._start_lister(self._wide) if self._is_exclusive else None
        lister = lister or await self._start_workers()
        found = await lister.process.until_ready() and lister.process.greeting
        if found and found["has_seen_cards"] and len(lister.setting.slots) < self._width:
            lister.is_busy, lister = False, self._start_lister(self._wide)
            found = await lister.process.until_ready() and lister.process.greeting
        if not found or (found["is_touched"] and _errors_of(found)):
            # The other workers may have been in its way.
            self._note_crash(lister.process)
            await pool.dismiss(*pool.workers)
            lister = await self._listed_by(self._start_lister(self._wide))
            found = lister.process.greeting
        if not found and options.xdist_count:
            raise self._refusal(lister.process)
        if not found or found["gate"]:
            return found or None
        if _errors_of(found) and self._main.state["is_touched"] and not options.xdist_count:
            return None  # and so may the main session
        return found if await self._keep_workers(lister, found, options) else None

    async def _keep_workers(self, lister: Worker, found: Message, options: SessionOptions) -> bool:
        """Keep those that have collected well. Return False if workers cannot run the suite."""
        pool, others = self._pool, [each for each in self._pool.workers if each is not lister]
        await asyncio.gather(*(each.process.until_ready() for each in others))
        if any(not each.process.greeting for each in others):
            if not options.xdist_count:
                return False
            if found["reads_worker_id"]:
                pool.all_cards = self._wide
                await pool.dismiss(*others)
                others = []
        errors = _errors_of(found)
        greetings = ((each, each.process.greeting) for each in others)
        await pool.dismiss(*(w for w, own in greetings if not own or _errors_of(own) - errors))
        lister.is_busy = False
        is_in_the_way = found["is_touched"] or found["reads_worker_id"] or self._is_exclusive
        if is_in_the_way and len(lister.setting.slots) > self._usual_width:
            await pool.end(lister)
        return True

    async def _listed_by(self, worker: Worker) -> Worker:
        while not await worker.process.until_ready() and self._note_crash(worker.process):
            await self._pool.dismiss(worker)
            worker = self._start_lister(worker.process.placement)
        return worker

    async def _restart_main_without_cards(self) -> bool:
        if self._main.process and not self._main.process.placement.cards:
            return True
        await self._main.dismiss()
        return await self._main.start(self._host.cpu).until_ready()

    async def _make_room_for_workers(self, collected: Collected) -> None:
        """Marks or overrides ask for other processes than the one session that has collected."""
        if collected.gate:
            notice = f"pytest runs as one session, since {collected.gate}. So no test is isolated."
            self._host.notify(self._place + notice)
            return
        collected.is_one_session = False
        if self._host.will_run and collected.is_crowded:
            await self._main.dismiss()
            process = self._main.start(self._host.cpu if self._is_exclusive else self._wide)
            if not await process.until_ready():
                raise self._refusal(process)
            self._main.control()

    def _note_crash(self, process: SessionProcess) -> bool:
        """A file that kills its session is treated as one that raises an error."""
        path, crashes = process.news.get("collecting"), self._executor.launcher.crashes
        if not path or path in crashes or process.timed_out or "farewell" in process.news:
            return False
        how = f"it ended pytest's process: {process.how_it_ended}"
        crashes[path] = f"{process.tail.last_lines()}\nE   {how}"
        return True

    def _refusal(self, process: SessionProcess) -> NpuflowError:
        assert process.finished
        if process.finished.shortage:
            return MachineError(
                f"{self._place}pytest could not start: {process.finished.shortage}."
            )
        key = '"python" in the entry' if self._entry.prefix else "--python"
        python, fix = self._entry.settings.program, f"Name the Python of your tests with {key}."
        if process.finished.error:
            return InputError(f"{self._place}{python} {process.finished.error}. {fix}")
        output = process.tail.last_lines()
        if f'File "{SCRIPT}"' in output and "SyntaxError" in output and "Traceback" not in output:
            return InputError(f"{self._place}{python} is older than Python 3.8. {fix}")
        how = process.how_it_ended
        return InputError(f"{self._place}pytest ended before it ran a test ({how}):\n{output}")

    def _check(self, collected: Collected, broken: list[str], tests: list[CollectedTest]) -> None:
        notify = self._host.notify
        if all(test.skip for test in tests):
            skips = "".join(f"\n{test.node_id} is skipped: {test.skip}" for test in tests[:5])
            raise InputError(
                f"{self._place}pytest collected no tests in {self._entry.template.cwd}. Check the "
                f"paths, -k and -m among its arguments.{skips}"
            )
        refuse_unmatched(self._entry, collected, tests)
        if broken:
            notify(f"pytest could not collect {quoted_list(broken)}.")
        if collected.options.max_failures and len(self._host.suite.cases) > 1:
            collected.options = replace(collected.options, max_failures=0)
            notify(
                f"{self._place}-x and --maxfail are ignored, since they would stop the suite's "
                "other cases too. Give npuflow --max-failures."
            )


def _errors_of(found: Message) -> set[str]:
    return {each["node_id"] for each in found["uncollected"] if "error" in each}
