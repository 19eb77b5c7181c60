"""Gather the evidence on whether a failure is its case's or its card's.

A failure on a card is held until that card passes a later case, which clears it. A timeout or a
streak of failures has the card probed. If the probe finds nothing, an experiment decides: the last
case runs again on the same card, and if it fails again the suspects run on other cards. The card is
quarantined only if they pass there, so a commit that breaks every case quarantines none.

That experiment needs a case that had one card to itself, and that means the same when it is run
alone. After a wide run, a shared one, a test in a sequence, a repeat or a skip, only a probe can
condemn a card.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Sequence, Set
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count, islice

from npuflow.scheduling.dispatcher import Dispatcher
from npuflow.suites.case import Case
from npuflow.suites.frozen import frozen

STREAK = 3  # failures in a row that put a card on trial
PROOF = 2  # of those cases that must pass elsewhere
CHANCE = 0.01  # a streak proves nothing if the suite's own failures make it likelier than this


@frozen()
class Cleared:
    """No card is to blame for the case's last attempt, as far as anyone can tell."""

    case: int


@frozen()
class Retest:
    """The case must run again, for evidence or because its card was at fault."""

    case: int
    avoid: Set[int]


@frozen()
class Probe:
    """Probe the card, and answer with `probed`."""

    card: int


@frozen()
class Quarantined:
    card: int
    reason: str
    victims: tuple[int, ...]


Finding = Cleared | Retest | Probe | Quarantined


@dataclass(slots=True, eq=False)
class _Suspicion:
    case: int
    card: int
    run_number: int
    timed_out: bool
    probed: bool = False
    passed_elsewhere: bool = False


class _Experiment(Enum):
    SAME_CARD = auto()
    OTHER_CARDS = auto()


@dataclass(slots=True)
class _Evidence:
    """What stands against one card since its last pass."""

    streak: list[_Suspicion] = field(default_factory=list)
    trial_at: int = STREAK
    trial: _Experiment | None = None
    awaited: set[int] = field(default_factory=set)
    probing: bool = False
    settling: bool = False
    quarantined_for: str = ""
    held: dict[int, _Suspicion] = field(default_factory=dict)
    """Those of the streak whose cases are parked."""
    for_probe: list[_Suspicion] = field(default_factory=list)
    """The failures that no experiment can judge, and that no probe has followed yet."""
    in_probe: list[_Suspicion] = field(default_factory=list)
    probe_at: int = STREAK
    """Doubles with each probe that finds nothing, so that plain failures stay cheap."""
    is_urgent: bool = False


class Triage:
    """It suspends and quarantines cards on the dispatcher itself. The rest goes to `findings`."""

    def __init__(
        self,
        cases: Sequence[Case],
        dispatcher: Dispatcher,
        has_retry: Callable[[int], bool],
        can_probe: bool,
        rooted_groups: Iterable[str] = (),
    ) -> None:
        """A case that `has_retry` need not wait for a verdict in order to run again.

        `rooted_groups` have a passed run on a card, from before the run was resumed.
        """
        self.findings: list[Finding] = []
        self.held: dict[int, list[_Suspicion]] = {}
        """The parked cases that wait for a verdict, with a failure for each card in question."""
        self._cases = cases
        self._dispatcher = dispatcher
        self._cards = dispatcher.cards
        self._has_retry = has_retry
        self._can_probe = can_probe
        self._evidence = {card: _Evidence() for card in self._cards.standing.healthy}
        self._run_numbers = count()
        self._runs: dict[int, tuple[Sequence[int], int]] = {}
        self._failures: defaultdict[int, list[_Suspicion]] = defaultdict(list)
        self._moves: Counter[int] = Counter()
        self._rooted_groups: set[str] = set(rooted_groups)
        self._passes = self._own_failures = 0
        """On cards that were known to work."""

    def run_started(self, case: int) -> None:
        self._runs[case] = (self._cards.cards_of(case), next(self._run_numbers))

    def reopen(self, case: int, cards: Iterable[int]) -> None:
        """The case failed on these cards, and the run was stopped before any verdict on them."""
        for card in cards if self._can_probe else ():
            evidence = self._evidence[card]
            evidence.for_probe.append(_Suspicion(case, card, run_number=-1, timed_out=False))
            evidence.is_urgent = True
            self._review(card)

    def cards_of(self, case: int) -> Sequence[int]:
        """Those of the attempt that is under way."""
        return self._runs[case][0] if case in self._runs else ()

    def is_in_question(self, case: int) -> bool:
        """Whether a card on which the case failed could still be quarantined for that."""
        return any(
            failure.case == case
            for evidence in self._evidence.values()
            if not evidence.quarantined_for
            for failure in (*evidence.streak, *evidence.for_probe, *evidence.in_probe)
        )

    def passed(self, case: int) -> None:
        cards, run_number = self._runs.pop(case, ((), 0))
        if cards and (group := self._cases[case].group):
            self._rooted_groups.add(group)
        self._passes += bool(cards)
        failures = self._failures.pop(case, [])
        for failure in failures:
            failure.passed_elsewhere = failure.card not in cards
        for card in cards:
            self._clear(card, run_number)
        self._review_after(case, {*cards, *(failure.card for failure in failures)})

    def withdrawn(self, case: int) -> None:
        """The attempt ended in a way that says nothing about its card, and is final."""
        cards, _ = self._runs.pop(case, ((), 0))
        self._review_after(case, {card for card in cards if self._evidence[card].for_probe})

    def failed(self, case: int, timed_out: bool) -> None:
        self._suspect_cards(case, timed_out, is_skip=False)

    def skipped(self, case: int) -> None:
        """Many suites skip a test that finds no working card."""
        self._suspect_cards(case, timed_out=False, is_skip=True)

    def _suspect_cards(self, case: int, timed_out: bool, is_skip: bool) -> None:
        cards, run_number = self._runs.pop(case, ((), 0))
        if not cards:
            self._hand_back(case)
        elif sick := [card for card in cards if self._evidence[card].quarantined_for]:
            reason = self._evidence[sick[0]].quarantined_for
            self.findings.append(Quarantined(sick[0], reason, (case,)))
            self.findings.append(Retest(case, set()))
        else:
            failures = [_Suspicion(case, card, run_number, timed_out) for card in cards]
            self._hold(case, failures, is_skip)
        self._review_after(case, set(cards))

    def probed(self, card: int, fault: str | None) -> None:
        evidence = self._evidence[card]
        evidence.probing = False
        if fault:
            self.quarantine(card, fault)
            return
        cleared, evidence.in_probe = evidence.in_probe, []
        self._let_stand(cleared)
        self._review(card)

    def settle(self) -> None:
        """No more evidence is worth waiting for: decide the held failures."""
        for card in sorted(
            {failure.card for failures in self.held.values() for failure in failures}
        ):
            self._evidence[card].settling = True
            self._review(card)

    def probe_for(self, cases: Container[int]) -> bool:
        """Probe the cards on which these cases have failed. Return whether a probe is under way."""
        if not self._can_probe:
            return False
        for card, evidence in self._evidence.items():
            if any(f.case in cases and not f.probed for f in evidence.streak + evidence.for_probe):
                evidence.settling = True
                self._review(card)
        return any(evidence.probing for evidence in self._evidence.values())

    def standing(self) -> list[int]:
        """The held failures that no probe or trial could still lay on their card."""
        return [
            case
            for evidence in self._evidence.values()
            for case, failure in evidence.held.items()
            if not (evidence.trial or evidence.probing) and (failure.probed or not self._can_probe)
        ]

    def quarantine(self, card: int, reason: str) -> None:
        evidence = self._evidence[card]
        if evidence.quarantined_for:
            return
        evidence.quarantined_for = reason
        self._dispatcher.quarantine(card)
        failures = [*evidence.streak, *evidence.in_probe, *evidence.for_probe]
        victims = tuple(dict.fromkeys(failure.case for failure in failures))
        self.findings.append(Quarantined(card, reason, victims))
        parked = [f.case for f in failures if f in self.held.get(f.case, ())]
        healthy = len(self._cards.standing.healthy)
        sizes = self._dispatcher.workload.cards
        for case in parked:
            self._dispatcher.end_turn(case)
        self._dispatcher.line_up(case for case in parked if sizes[case] <= healthy)
        for case in parked:
            self._retest(case)

    def _hold(self, case: int, failures: list[_Suspicion], is_skip: bool) -> None:
        self._failures[case] += failures
        self.held[case] = failures
        if not is_skip and self._suits_an_experiment(case):
            evidence = self._evidence[failures[0].card]
            evidence.streak += failures
            evidence.held[case] = failures[0]
            return
        for failure in failures if self._can_probe else ():
            evidence = self._evidence[failure.card]
            evidence.for_probe.append(failure)
            evidence.is_urgent |= failure.timed_out
        must_wait = is_skip or failures[0].timed_out or not self._has_retry(case)
        if not (self._can_probe and must_wait):
            self._hand_back(case)

    def _suits_an_experiment(self, number: int) -> bool:
        """A user repeats a case because it fails now and then, wherever it runs."""
        case = self._cases[number]
        return self._dispatcher.workload.cards[number] == 1 and not (
            case.sequence or case.repeat_of
        )

    def _let_stand(self, cleared: Iterable[_Suspicion]) -> None:
        """A case's failure is its own once none of its cards is in question."""
        for failure in cleared:
            if failure in (in_question := self.held.get(failure.case, [])):
                in_question.remove(failure)
                if not in_question:
                    self._hand_back(failure.case)

    def _clear(self, card: int, run_number: int) -> None:
        """A pass shows that the card worked then, so earlier failures on it were the cases' own.

        It says nothing of a neighbour that is still running, and that may fail afterwards.
        """
        evidence = self._evidence[card]
        if evidence.quarantined_for:
            return
        if unproven := evidence.for_probe:
            evidence.for_probe = [
                failure for failure in unproven if failure.run_number > run_number
            ]
            self._let_stand(failure for failure in unproven if failure.run_number < run_number)
        if not evidence.streak:
            return
        for failure in self._held_on(card):
            if failure.run_number < run_number:
                self._hand_back(failure.case)
        later = [failure for failure in evidence.streak if failure.run_number > run_number]
        self._own_failures += len({f.case for f in evidence.streak if f.run_number < run_number})
        evidence.streak = later
        if not evidence.streak:
            evidence.trial, evidence.awaited, evidence.trial_at = None, set(), STREAK

    def _review_after(self, case: int, cards: set[int]) -> None:
        for card, evidence in self._evidence.items():
            if card in cards or case in evidence.awaited:
                evidence.awaited.discard(case)
                self._review(card)

    def _review(self, card: int) -> None:
        evidence = self._evidence[card]
        if evidence.quarantined_for or evidence.probing:
            return
        if proof := self._proof(evidence):
            self.quarantine(card, proof)
            return
        if self._can_probe and self._needs_probe(card):
            if evidence.for_probe:
                evidence.in_probe, evidence.for_probe = evidence.for_probe, []
                evidence.probe_at, evidence.is_urgent = 2 * evidence.probe_at, False
            for failure in evidence.streak:
                failure.probed = True
            evidence.probing = True
            self.findings.append(Probe(card))
        elif not evidence.awaited:
            self._advance_trial(card)
        if evidence.probing or evidence.trial:
            self._cards.standing.suspend(card)
        else:
            self._cards.standing.resume(card)

    def _proof(self, evidence: _Evidence) -> str | None:
        cleared = [failure for failure in evidence.streak if failure.passed_elsewhere]
        cases = len({failure.case for failure in cleared})
        repeated = len({failure.case for failure in evidence.streak}) < len(evidence.streak)
        if cases < PROOF or not (repeated or all(failure.timed_out for failure in cleared)):
            return None
        runs = self._passes + self._own_failures
        if runs * (self._own_failures / runs) ** len(evidence.streak) > CHANCE:
            return None
        return f"{cases} cases that failed on it in a row passed on another card"

    def _needs_probe(self, card: int) -> bool:
        evidence = self._evidence[card]
        if evidence.trial:
            return False
        if evidence.for_probe and (evidence.settling or evidence.is_urgent):
            return True
        # A probe takes the card away, which would cost a sequence its fixtures.
        if len(evidence.for_probe) >= evidence.probe_at and not self._cards.has_sequence_on(card):
            return True
        unprobed = [failure for failure in evidence.streak if not failure.probed]
        due = evidence.settling or len(evidence.streak) >= evidence.trial_at
        return any(due or failure.timed_out for failure in unprobed)

    def _advance_trial(self, card: int) -> None:
        evidence = self._evidence[card]
        others = set(self._cards.standing.healthy) - {card}
        if not evidence.trial:
            for failure in self._held_on(card):
                self._try_timeout_elsewhere(failure)
        held = self._held_on(card)
        due = len(evidence.streak) >= evidence.trial_at
        if evidence.trial is None and due and held and others:
            evidence.trial, evidence.awaited = _Experiment.SAME_CARD, {held[-1].case}
            self._retest(held[-1].case, avoid=others)
            return
        if evidence.trial is _Experiment.SAME_CARD:
            evidence.trial = _Experiment.OTHER_CARDS
            tried = (failure.case for failure in held[::-1] if self._try_elsewhere(failure.case))
            evidence.awaited = set(islice(tried, STREAK))
            if evidence.awaited:
                return
        acquitted = evidence.trial is not None or due
        if acquitted:
            # Doubling keeps the extra runs few when every case fails.
            evidence.trial, evidence.trial_at = None, 2 * len(evidence.streak)
        self._decide_held(card, acquitted, alone=not others)

    def _decide_held(self, card: int, acquitted: bool, alone: bool) -> None:
        evidence = self._evidence[card]
        last_word = evidence.settling or (alone and (acquitted or not self._can_probe))
        evidence.settling = False
        in_doubt = any(failure.passed_elsewhere for failure in evidence.streak)
        for failure in self._held_on(card):
            # A trial says nothing of a group that could not be tried elsewhere.
            decided = last_word or (
                acquitted and self._cases[failure.case].group not in self._rooted_groups
            )
            has_retry = self._has_retry(failure.case)
            if decided and not has_retry and in_doubt and self._try_elsewhere(failure.case):
                continue
            if decided or has_retry:
                self._hand_back(failure.case)

    def _try_timeout_elsewhere(self, failure: _Suspicion) -> None:
        """One hang is reason enough for an experiment, since a wedged card looks just the same."""
        hangs = sum(other.timed_out for other in self._failures[failure.case])
        if failure.timed_out and hangs == 1:
            self._try_elsewhere(failure.case)

    def _try_elsewhere(self, case: int) -> bool:
        healthy = set(self._cards.standing.healthy)
        streaks = {c: len(self._evidence[c].streak) for c in healthy - self._failed_on(case)}
        if not streaks or self._moves[case] == len(self._evidence) - 1:
            return False
        # A second sick card would seem to clear the first, so ask the least suspect ones.
        best = {card for card, streak in streaks.items() if streak == min(streaks.values())}
        if group := self._cases[case].group:
            # Short of a quarantine, a group moves only while no run of it stands on its card.
            if group in self._rooted_groups or any(
                self._cases[c].group == group for c in self._runs
            ):
                return False
            self._cards.move_group(group, min(best))
        self._moves[case] += 1
        self._retest(case, avoid=healthy - best)
        return True

    def _hand_back(self, case: int) -> None:
        self._stop_holding(case)
        self.findings.append(Cleared(case))

    def _retest(self, case: int, avoid: set[int] | None = None) -> None:
        self._stop_holding(case)
        self.findings.append(Retest(case, avoid or self._failed_on(case)))

    def _stop_holding(self, case: int) -> None:
        for failure in self.held.pop(case, ()):
            self._evidence[failure.card].held.pop(case, None)

    def _failed_on(self, case: int) -> set[int]:
        return {failure.card for failure in self._failures[case]}

    def _held_on(self, card: int) -> list[_Suspicion]:
        return list(self._evidence[card].held.values())
