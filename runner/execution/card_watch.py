"""Bring what is known of the cards into a run: their health, their memory and their probes."""

import asyncio
from collections.abc import Callable, Coroutine

from npuflow.records.events import SlotChanged, SlotState
from npuflow.runner.cards.probe import probe
from npuflow.runner.cards.sampler import CardSampler
from npuflow.runner.cards.sharing import CardSharing
from npuflow.runner.cards.slot_keeper import SlotKeeper
from npuflow.runner.cards.slots import Slot
from npuflow.runner.execution.resources import Resources
from npuflow.runner.execution.stage import RunContext
from npuflow.runner.flow.link import FlowLink
from npuflow.runner.results.recorder import Recorder
from npuflow.runner.retries.policy import RetryPolicy
from npuflow.scheduling.card_queue import CardQueue


class CardWatch:
    def __init__(
        self,
        resources: Resources,
        per_card: int,
        queue: CardQueue,
        sharing: CardSharing,
        policy: RetryPolicy,
        context: RunContext,
        recorder: Recorder,
        flow: FlowLink,
        *,
        wake: Callable[[], None],
        spawn: Callable[[Coroutine[None, None, None]], asyncio.Task[None]],
        is_stopped: Callable[[], bool],
    ) -> None:
        self.keeper = SlotKeeper(
            resources.slots,
            per_card,
            queue,
            flow,
            probe=self._probe,
            show=self._show,
            wake=wake,
            spawn=spawn,
        )
        self._survey = resources.survey
        self._sampler = CardSampler(resources.slots, resources.survey, recorder)
        self._per_card = per_card
        self._sharing = sharing
        self._policy = policy
        self._context = context
        self._recorder = recorder
        self._spawn = spawn
        self._is_stopped = is_stopped

    def check_at_start(self, card: int) -> None:
        """The card takes no run until its health is known."""
        self.keeper.unchecked.add(card)
        self._spawn(self._check(card))

    def poll(self) -> None:
        self._sampler.poll()
        self.keeper.pass_over(self._survey.passed_over, self._recorder.notify)
        self._sharing.poll(self._survey.usages, self._survey.idle_usages)
        self.keeper.poll()

    def close(self) -> None:
        self._sampler.close()

    async def _check(self, card: int) -> None:
        if fault := await self._survey.fault_at_start(card):
            self._policy.quarantine(card, fault)
        self.keeper.pass_over(self._survey.passed_over, self._recorder.notify)
        self.keeper.unchecked.discard(card)

    async def _probe(self, slot: Slot) -> None:
        if self._is_stopped():
            return
        if self._context.suite.probe:  # a command, which needs the card to itself
            own = (each for each in self.keeper.slots if each.card_number == slot.card_number)
            await asyncio.gather(*(each.end_idle_processes() for each in own))
        fault = await probe(slot, self._context, self._survey, self._recorder.notify)
        if fault or not self._is_stopped():  # a probe that was cut short clears no card
            self._policy.probed(slot.card_number, fault)

    def _show(self, slot: Slot, state: SlotState) -> None:
        index, at_s = slot.number % self._per_card, self._recorder.now_s()
        self._recorder.add(SlotChanged(at_s=at_s, card=slot.card.id, slot=index, state=state))
