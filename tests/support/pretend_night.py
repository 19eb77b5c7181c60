"""The retry policy and the real dispatcher, driven as in a run, on a pretend clock."""

from collections import Counter, defaultdict
from heapq import heappop, heappush
from itertools import count
from pathlib import Path

from dispatching import STEP

from npuflow.records.events import StageEnded
from npuflow.records.outcomes import Ending, StepResult
from npuflow.runner.retries.policy import Final, RetryPolicy
from npuflow.runner.retries.triage import Probe, Quarantined
from npuflow.scheduling.dispatcher import Dispatcher
from npuflow.scheduling.workload import BUILD, NO_SLOT, RUN, Plan, Pools, Workload
from npuflow.suites.case import STAGES, Case

PASS, FAIL, HANG, SKIP = Ending.PASSED, Ending.FAILED, Ending.TIMED_OUT, Ending.SKIPPED
SECONDS = {PASS: 1.0, FAIL: 0.01, SKIP: 0.01, HANG: 20.0}


def suite(size, **fields):
    return [case(number, **fields) for number in range(size)]


def case(number, **fields):
    return Case(str(number), Path(), **{"run": STEP} | fields)


def finds(*cards):
    return lambda card: "it is sick" if card in cards else None


def ended(ending, stage=RUN, attempt=1, **fields):
    steps = (StepResult("run", "", 0, 0, fields.pop("seconds", SECONDS.get(ending, 0))),)
    return StageEnded(
        at_s=0, case="", stage=STAGES[stage], attempt=attempt, ending=ending, steps=steps, **fields
    )


class Night:
    """`behave(case, stage, card, attempt)` says how a stage ends; `card` is that of its run.

    It returns an ending, or a mapping with the `ending` and what else its source would report.
    """

    def __init__(self, cases, behave, cards=3, slots=1, probe=None, rooted=None, **options):
        self.cases, self.behave, self.probe, self.slots = cases, behave, probe, slots
        self.impatient = options.pop("impatient", False)
        self.seconds = options.pop("seconds", SECONDS.get)
        workload, plan = Workload.of(cases, {}), Plan(range(len(cases)))
        pools = Pools(2, cards, slots, card_free_bytes=(options.pop("free_bytes", 0),) * cards)
        self.dispatcher = Dispatcher(workload, pools, plan, rooted)
        self.policy = RetryPolicy(
            cases, self.dispatcher, can_probe=bool(probe), rooted_groups=rooted or (), **options
        )
        self.results, self.outcomes, self.quarantined, self.probes = {}, {}, {}, []
        self.attempts, self.runs, self.victims = Counter(), defaultdict(list), defaultdict(set)
        self.failures, self.journal = defaultdict(list), defaultdict(list)
        self._events, self._order, self._now, self._card = [], count(), 0.0, {}
        for slot in range(cards * slots):
            self.dispatcher.cards.open(slot)
        self._run()

    def _run(self):
        for _ in range(20_000):
            if self.impatient:  # as when the held failures reach --max-failures
                self.policy.hurry()
            while self.policy.decisions:
                self._obey(self.policy.decisions.pop(0))
            if not self.dispatcher.unfinished or not self.dispatcher.cards.standing.healthy:
                return
            for start in self.dispatcher.starts(self._now):
                self._start(*start)
            self.dispatcher.validate()
            if self._events:
                self._now, _, action = heappop(self._events)
                action()
            elif not self.policy.settle():
                assert self.dispatcher.cards.stranded, "nothing runs, and cases are unfinished"
                return
        raise AssertionError("the run does not end")

    def _after(self, seconds, action):
        heappush(self._events, (self._now + seconds, next(self._order), action))

    def _start(self, number, stage, slot):
        if stage == (BUILD if self.cases[number].build else RUN):
            self.attempts[number] += 1
            self._card[number] = None
        if slot != NO_SLOT:
            card = self._card[number] = slot // self.slots
            assert card not in self.quarantined
            self.runs[number].append(card)
            self.policy.run_started(number)
        said = self.behave(number, stage, self._card[number], self.attempts[number])
        for other in self.dispatcher.cards.cards_of(number)[1:] if slot != NO_SLOT else ():
            said = (
                self.behave(number, stage, other, self.attempts[number]) if said == PASS else said
            )
        said = dict(said) if isinstance(said, dict) else {"ending": said}
        self._after(self.seconds(said["ending"]), lambda: self._ended(number, stage, **said))

    def _ended(self, number, stage, outcome=None, culprit=None, **fields):
        event = ended(stage=stage, attempt=self.attempts[number], **fields)
        if event.ending in (FAIL, HANG):
            self.failures[number].append(self._card[number])
        self.journal[number].append(self.policy.stage_ended(number, event, outcome, culprit))

    def _obey(self, decision):
        match decision:
            case Final(number, outcome):
                self.outcomes[number] = outcome
                self._result(number, {"PASS": PASS, "FAIL": FAIL, "SKIP": SKIP}[outcome.status])
            case Probe(card):
                self.probes.append(card)
                self._after(0.1, lambda: self.policy.probed(card, self.probe(card)))
            case Quarantined(card, reason, victims):
                self.quarantined[card] = reason
                self.victims[card].update(victims)

    def _result(self, number, result):
        blocked = self.dispatcher.case_ended(number, result == PASS)
        for each, value in ((number, result), *((other, "blocked") for other, _ in blocked)):
            assert each not in self.results
            self.results[each] = value

    @property
    def failed(self):
        return {number for number, result in self.results.items() if result == FAIL}
