"""What a run holds while it lasts: an event loop, supervisors, card slots and the stop signals."""

import asyncio
import signal
import tempfile
from collections.abc import Callable, Coroutine, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

from npuflow.devices.named_locks import HostNames
from npuflow.processes.commands import Supervisor, suspend
from npuflow.processes.fork_server import ForkServer
from npuflow.processes.signals import on_stop_signals
from npuflow.records.events import Stop
from npuflow.runner.cards.gathering import ListingLocks
from npuflow.runner.cards.slots import card_locks, make_slots
from npuflow.runner.cards.survey import CardSurvey
from npuflow.runner.setup import RunSetup
from npuflow.sources.executor import Executor

_T = TypeVar("_T")


class Resources:
    """Listing and running share these, so that a process that listed can go on to run tests."""

    def __init__(
        self,
        setup: RunSetup,
        *,
        priority: int,
        held_fds: Sequence[int],
        with_cards: bool,
        fork_server: ForkServer | None = None,
    ) -> None:
        self.stop: Stop | None = None
        """The first reason to stop that came while no pipeline was there to hear it."""
        self.stopped = asyncio.Event()
        self.on_stop: Callable[[Stop], None] | None = None
        self.is_paused = False
        self.on_pause: Callable[[bool], None] = lambda _: None
        self.executors: list[Executor] = []
        owner, per_card = f"npuflow run {setup.suite.name}", setup.pools.slots
        self.names = HostNames(priority, owner)
        may_lock_names = setup.suite.entries or any(case.locks for case in setup.cases)
        name_fds = self.names.fds if may_lock_names else ()
        self.cpu = Supervisor(
            setup.cpu_environ, exclusive=False, held_fds=held_fds, inherited_fds=name_fds
        )
        locks = card_locks(setup.cards if with_cards else (), per_card, priority, owner)
        self.slots = make_slots(locks, per_card, setup.environ, held_fds, name_fds)
        self._all_slots = tuple(self.slots)
        self.survey = CardSurvey(self.slots, setup.environ)
        self._listing_locks = ListingLocks(self.slots, self.executors, self.survey)
        self.lock_cards = self._listing_locks.lock_cards
        Supervisor.spawn(self.supervisors, fork_server)
        self._runner = asyncio.Runner()
        self._exits = ExitStack()
        self._is_released = False

    def __enter__(self) -> Self:
        """From here a signal stops the run. As the reports are written, it is ignored."""
        with ExitStack() as exits:
            self._loop = exits.enter_context(self._runner).get_loop()
            for number, handler in on_stop_signals(self._signalled).items():
                exits.callback(signal.signal, number, handler)
            if signal.getsignal(signal.SIGTSTP) is not signal.SIG_IGN:
                handler = signal.signal(signal.SIGTSTP, self._suspended)
                exits.callback(signal.signal, signal.SIGTSTP, handler)
            exits.callback(self.release)
            self.run(self._connect())
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    @cached_property
    def scratch(self) -> Path:
        folder = tempfile.TemporaryDirectory(prefix="npuflow-", ignore_cleanup_errors=True)
        return Path(self._exits.enter_context(folder))

    def run(self, work: Coroutine[None, None, _T]) -> _T:
        """An error in a callback ends the work; asyncio would log it and leave the run hung."""
        errors: list[BaseException] = []
        task = self._loop.create_task(work)

        def fail(_: object, context: dict[str, Any]) -> None:
            errors.append(context.get("exception") or RuntimeError(context["message"]))
            task.cancel()

        self._loop.set_exception_handler(fail)
        try:
            return self._loop.run_until_complete(task)
        except asyncio.CancelledError:
            raise errors[0] from None

    async def unless_stopped(self, work: Coroutine[None, None, _T]) -> _T | None:
        """The result of `work`, or None if the run is stopped first."""
        task, stopped = asyncio.create_task(work), asyncio.create_task(self.stopped.wait())
        await asyncio.wait((task, stopped), return_when=asyncio.FIRST_COMPLETED)
        for each in (task, stopped):
            each.cancel()
        result = (await asyncio.gather(task, return_exceptions=True))[0]
        if isinstance(result, BaseException):
            if self.stop:
                return None
            raise result
        return result

    def halt(self, why: Stop) -> None:
        if self.on_stop:
            self.on_stop(why)
        elif not self._is_released:
            self.stop = self.stop or why
            self.stopped.set()
            for supervisor in self.supervisors:
                supervisor.stop_all()

    def keep_cards(self, card_ids: Sequence[str]) -> None:
        """Leave the other cards out of the run, before it begins."""
        self.slots = [slot for slot in self.slots if slot.card.id in card_ids]
        for number, slot in enumerate(self.slots):
            slot.number, slot.card_number = number, card_ids.index(slot.card.id)
        self.survey.follow(self.slots)

    def pause(self) -> None:
        """Start no further stage, and give up each card and name as soon as its runs have ended."""
        self.is_paused = True
        self.on_pause(True)

    def resume(self) -> None:
        self.is_paused = False
        self.on_pause(False)

    @property
    def supervisors(self) -> list[Supervisor]:
        return [self.cpu, *(slot.supervisor for slot in self._all_slots)]

    def release(self) -> None:
        """End every process, and only then give up the cards."""
        if not self._is_released:
            self._is_released, self.on_stop = True, None
            self.run(self._release())

    async def close_executors(self) -> None:
        executors, self.executors[:] = list(self.executors), []
        await asyncio.gather(*(executor.close() for executor in executors))

    async def _connect(self) -> None:
        """One at a time, since `ulimit -n` also caps the descriptors that a user has in transit."""
        for supervisor in self.supervisors:
            supervisor.connect()

    async def _release(self) -> None:
        self._listing_locks.close()
        try:
            await self.close_executors()
        finally:
            for supervisor in self.supervisors:
                supervisor.hang_up()
            for supervisor in self.supervisors:
                supervisor.wait()
            for slot in self._all_slots:
                slot.lock.close()
            self.names.close()

    def _signalled(self, number: int, _: object) -> None:
        why = Stop(f"stopped by {signal.Signals(number).name}", 128 + number)
        self._loop.call_soon_threadsafe(self.halt, why)

    def _suspended(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(suspend, self.supervisors)
