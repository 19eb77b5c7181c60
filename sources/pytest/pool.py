"""An entry's workers: which are alive, what each is called, and how their sessions end."""

import asyncio
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count

from npuflow.sources.executor import Placement
from npuflow.sources.pytest.launcher import Launcher, dismiss
from npuflow.sources.pytest.main_session import MainSession
from npuflow.sources.pytest.process import START_LIMIT_S, Message, SessionProcess
from npuflow.sources.source import Host
from npuflow.suites.case import Case
from npuflow.suites.frozen import frozen

_LEAST_TEARDOWN_S = 60.0
_XDISTS_PATIENCE_S = 10.0
NO_TESTS_COLLECTED = 5


@frozen()
class Setting:
    """What a process reads once, as it starts. Only tests that agree on it can share a worker."""

    slots: tuple[int, ...]
    env: Mapping[str, str]
    precompiles: bool = False


@dataclass(slots=True, eq=False)
class Worker:
    """A session that runs tests. In a run with one session, that is the main one."""

    process: SessionProcess
    setting: Setting
    files: frozenset[str] | None = None
    """The only files that it collects. None is the whole suite."""
    number: int | None = None
    """As in its id, such as gw0. Only a worker of the controller has one."""
    is_busy: bool = True
    last: Case | None = None
    """The test that it ran last."""
    limit_s: float | None = None
    """The timeout of that test."""
    expects: Case | None = None
    """The test for which it has kept its fixtures."""
    failures: dict[str, tuple[Case, object]] = field(default_factory=dict)
    """By kind of error, the first case that it failed in this process, with its function."""
    batch_expects: Sequence[Case | None] = ()
    """What `expects` is after each test of its latest batch."""
    holds_reports: bool = False
    """Whether its latest batch kept its reports from its own plugins."""
    ending: "asyncio.Task[None] | None" = None


class Pool:
    def __init__(
        self, host: Host, launcher: Launcher, main: MainSession, asked: int | None
    ) -> None:
        """`asked` is the user's `-n`."""
        self.workers: list[Worker] = []
        self.has_controller = True
        self.xdist_count = 0
        self.is_stopping = False
        self.has_lost_a_card = False
        """Whether a card that the main session saw has been unlocked since."""
        self.all_cards: Placement | None = None
        """Set for a suite that picks its device by its worker's id. Each worker then sees these."""
        self.on_fault: Callable[[str], None] = lambda _: None
        self._cards = [card.id for card in host.cards]
        self._slots_per_card = host.slots
        self._count = asked or max(len(host.cards) * host.slots, 1)
        self._launcher = launcher
        self._main = main
        self._uid = uuid.uuid4().hex
        self._started: dict[int, int] = {}

    def start(
        self,
        setting: Setting,
        placement: Placement,
        files: frozenset[str] | None = None,
        *,
        lists: bool = False,
        defers: bool = True,
    ) -> Worker:
        """The worker starts busy. Unless it `lists`, it may put off making the tests of a file."""
        own = {"files": files and sorted(files), "lists": lists, "defers": defers and not lists}
        if setting.precompiles or not self.has_controller:
            process = self._launcher.start("aside", placement, setting.env, **own)
            return self.adopt(Worker(process, setting, files))
        number = self._free_number(placement)
        if self.all_cards and placement.cards:
            placement = replace(placement, cards=self.all_cards.cards, env=self.all_cards.env)
        identity = {"workerid": f"gw{number}", "workercount": self._count, "testrunuid": self._uid}
        again = self._started[number] = self._started.get(number, -1) + 1
        own |= {"identity": identity, "folder_suffix": f"-{again}" if again else ""}  # type: ignore[dict-item]
        process = self._launcher.start("worker", placement, setting.env, **own)
        self._launcher.spawn(self._brief(process, identity))
        return self.adopt(Worker(process, setting, files, number))

    def adopt(self, worker: Worker) -> Worker:
        self.workers.append(worker)
        return worker

    def show_output_of(self, worker: Worker) -> None:
        """What its tests print past the capture, as plain pytest does and xdist does not."""
        if worker.number is not None and not self.xdist_count:
            worker.process.terminal = self._main.show

    def idle(self, setting: Setting) -> list[Worker]:
        return [w for w in self.workers if not (w.is_busy or w.ending) and w.setting == setting]

    async def end(self, worker: Worker, *, is_trusted: bool = True) -> None:
        """What goes wrong as a damaged worker ends says nothing about the suite."""
        await asyncio.shield(self.end_soon(worker, is_trusted=is_trusted))

    def end_soon(self, worker: Worker, *, is_trusted: bool = True) -> "asyncio.Task[None]":
        worker.is_busy = False
        worker.ending = worker.ending or self._launcher.spawn(self._end(worker, is_trusted))
        return worker.ending

    async def end_idle(self, chosen: Callable[[Worker], bool] = lambda _: True) -> None:
        """This also waits for those that are already ending."""
        if endings := [self.end_soon(w) for w in self.workers if not w.is_busy and chosen(w)]:
            await asyncio.wait(endings)

    async def dismiss(self, *workers: Worker) -> None:
        """As if they had never started."""
        self.workers = [each for each in self.workers if each.ending or each not in workers]
        await asyncio.gather(*(worker.ending or dismiss(worker.process) for worker in workers))

    async def tear_down(self, worker: Worker, key: object, *, is_trusted: bool = True) -> None:
        """End the fixtures that the test with this key does not need."""
        process, last = worker.process, worker.last
        if not (last and worker.expects) or process.finished:
            return
        worker.expects = None
        reply = await process.ask({"do": "tear_down", "key": key}, _limit_of(worker))
        if not is_trusted or worker.setting.precompiles:
            return
        if reply is None:
            self.on_fault(f'pytest was lost in the teardown after "{last.name}"')
        elif reply:
            self._main.record({"case": "", "by": process.name, "path": "", **reply})
            self.on_fault(f'the teardown after "{last.name}" failed: {reply["teardown_error"]}')

    def _free_number(self, placement: Placement) -> int:
        """If it is free, the one that xdist would give a worker for that card."""
        taken = {worker.number for worker in self.workers}
        own = []
        if len(placement.slots) == 1:
            card, slot = divmod(placement.slots[0], self._slots_per_card)
            own.append(slot * len(self._cards) + card)
        own = [number for number in own if number < self._count]
        return next(number for number in chain(own, count()) if number not in taken)

    async def _brief(self, process: SessionProcess, identity: Message) -> None:
        main, briefing = self._main.process, None
        if main and await main.until_ready():
            briefing = await main.ask(
                {"do": "add_node", "name": process.name, "identity": identity}
            )
        if not (main and main.greeting and briefing):
            await process.until_gone(0)
            return
        self._launcher.basetemp = briefing["basetemp"]
        process.tell({**briefing, "variables": main.greeting["variables"]})

    async def _end(self, worker: Worker, is_trusted: bool) -> None:
        process, is_main = worker.process, worker.process is self._main.process
        await self.tear_down(worker, None, is_trusted=is_trusted)
        if is_main:
            self._main.lose(has_run_tests=bool(worker.last))
        process.terminal = None
        if worker.last and (is_main or worker.number is not None):
            await self._end_session(worker, "hand_over" if is_main else "end", is_trusted)
        elif process.greeting and worker.number is not None:  # plugins may want its data
            await self._end_session(worker, "end", is_trusted=False)
        else:
            await dismiss(process)
        self.workers.remove(worker)

    async def _end_session(self, worker: Worker, how: str, is_trusted: bool) -> None:
        process = worker.process
        process.tail.clear()
        process.tell({"do": how})
        patience_s = _XDISTS_PATIENCE_S if self.xdist_count or not is_trusted else START_LIMIT_S
        await process.until_ended(
            _limit_of(worker) if is_trusted else _LEAST_TEARDOWN_S, patience_s
        )
        process.close()
        self._main.keep(bytes(process.tail))
        assert process.finished
        rc, farewell = process.finished.rc, process.news.get("farewell")
        if worker.number is not None and (main := self._main.process):
            error = None if farewell or not rc else "Not properly terminated"
            output = farewell and farewell["output"]
            main.tell({"do": "node_down", "name": process.name, "output": output, "error": error})
        # xdist ignores the status with which a worker's session ends.
        is_ignored = rc in (0, NO_TESTS_COLLECTED) or (self.xdist_count and farewell and rc < 128)
        if is_trusted and (process.timed_out or not (is_ignored or process.finished.stopped)):
            self.on_fault(f"pytest failed after its tests: {process.how_it_ended}")


def _limit_of(worker: Worker) -> float:
    return max(worker.limit_s or START_LIMIT_S, _LEAST_TEARDOWN_S)
