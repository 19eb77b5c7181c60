"""Decide what a failed attempt means: a retry, a failed case, or a faulty card.

A failure on a card is held until that card passes a later case, which clears it. A timeout or a
streak of failures has the card probed. If the probe finds nothing, an experiment decides: the last
case runs again on the same card, and if it fails again the suspects run on other cards. The card is
quarantined only if they pass there, so a commit that breaks every case quarantines none.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count, islice

from npuflow.scheduling.dispatcher import Dispatcher
from npuflow.scheduling.workload import Workload

STREAK = 3  # failures in a row that put a card on trial
PROOF = 2  # of those cases that must pass elsewhere


@dataclass(frozen=True, slots=True)
class Failed:
    """The case's failure is final."""

    case: int


@dataclass(frozen=True, slots=True)
class Probe:
    """Probe the card, and answer with `probed`."""

    card: int


@dataclass(frozen=True, slots=True)
class Quarantined:
    card: int
    reason: str
    victims: tuple[int, ...]


Verdict = Failed | Probe | Quarantined


@dataclass(slots=True, eq=False)
class _Failure:
    case: int
    card: int
    run_number: int
    timed_out: bool
    probed: bool = False
    passed_elsewhere: bool = False


class _Trial(Enum):
    SAME_CARD = auto()
    OTHER_CARDS = auto()


@dataclass(slots=True)
class _Docket:
    """What stands against one card since its last pass."""

    streak: list[_Failure] = field(default_factory=list)
    last_pass: int = -1
    trial_at: int = STREAK
    trial: _Trial | None = None
    awaited: set[int] = field(default_factory=set)
    probing: bool = False
    settling: bool = False
    quarantined_for: str = ""


class Triage:
    """Restarts cases and suspends cards on the dispatcher itself. The rest goes to `verdicts`."""

    def __init__(
        self,
        workload: Workload,
        dispatcher: Dispatcher,
        retries: Sequence[int],
        can_probe: bool,
        rooted_groups: Iterable[str] = (),
    ) -> None:
        """`rooted_groups` have a passed run on a card, from before the run was resumed."""
        self.verdicts: list[Verdict] = []
        self.held: dict[int, _Failure] = {}
        """The parked cases that wait for a verdict on their card."""
        self._groups = workload.groups
        self._dispatcher = dispatcher
        self._cards = dispatcher.cards
        self._retries = list(retries)
        self._can_probe = can_probe
        self._dockets = {card: _Docket() for card in self._cards.healthy}
        self._run_numbers = count()
        self._runs: dict[int, tuple[int, int]] = {}
        self._failures: defaultdict[int, list[_Failure]] = defaultdict(list)
        self._moves: Counter[int] = Counter()
        self._rooted_groups: set[str] = set(rooted_groups)

    def run_started(self, case: int, card: int) -> None:
        self._runs[case] = (card, next(self._run_numbers))

    def passed(self, case: int) -> None:
        card, run_number = self._runs.pop(case, (None, 0))
        if card is not None and (group := self._groups[case]):
            self._rooted_groups.add(group)
        failures = self._failures.pop(case, [])
        for failure in failures:
            failure.passed_elsewhere = failure.card != card
        if card is not None:
            self._clear(card, run_number)
        self._review_after(case, {failure.card for failure in failures} | {card})

    def withdrawn(self, case: int) -> None:
        """The attempt ended in a way that says nothing about its card, and is final."""
        self._runs.pop(case, None)
        self._review_after(case, set())

    def failed(self, case: int, timed_out: bool) -> None:
        card, run_number = self._runs.pop(case, (None, 0))
        if card is None or run_number < self._dockets[card].last_pass:
            self._retry_or_fail(case)
        elif reason := self._dockets[card].quarantined_for:
            self.verdicts.append(Quarantined(card, reason, (case,)))
            self._dispatcher.restart(case)
        else:
            failure = self.held[case] = _Failure(case, card, run_number, timed_out)
            self._failures[case].append(failure)
            self._dockets[card].streak.append(failure)
        self._review_after(case, {card})

    def probed(self, card: int, fault: str | None) -> None:
        self._dockets[card].probing = False
        if fault:
            self.quarantine(card, fault)
        else:
            self._review(card)

    def settle(self) -> None:
        """No more evidence is worth waiting for: decide the held failures."""
        for card in sorted({failure.card for failure in self.held.values()}):
            self._dockets[card].settling = True
            self._review(card)

    def standing(self) -> list[int]:
        """The held failures that no probe or trial could still lay on their card."""
        return [
            case
            for case, failure in self.held.items()
            if not (self._dockets[failure.card].trial or self._dockets[failure.card].probing)
            and (failure.probed or not self._can_probe)
        ]

    def quarantine(self, card: int, reason: str) -> None:
        docket = self._dockets[card]
        if docket.quarantined_for:
            return
        docket.quarantined_for = reason
        self._cards.quarantine(card)
        victims = tuple(dict.fromkeys(failure.case for failure in docket.streak))
        self.verdicts.append(Quarantined(card, reason, victims))
        for failure in self._held_on(card):
            self._restart(failure.case)

    def _clear(self, card: int, run_number: int) -> None:
        """A pass shows that the card worked then, so earlier failures on it were the cases' own."""
        docket = self._dockets[card]
        docket.last_pass = max(docket.last_pass, run_number)
        if not docket.streak or docket.quarantined_for:
            return
        for failure in self._held_on(card):
            if failure.run_number < run_number and not self._try_timeout_elsewhere(failure):
                self._retry_or_fail(failure.case)
        docket.streak = [failure for failure in docket.streak if failure.run_number > run_number]
        if not docket.streak:
            docket.trial, docket.awaited, docket.trial_at = None, set(), STREAK

    def _review_after(self, case: int, cards: set[int | None]) -> None:
        for card, docket in self._dockets.items():
            if card in cards or case in docket.awaited:
                docket.awaited.discard(case)
                self._review(card)

    def _review(self, card: int) -> None:
        docket = self._dockets[card]
        if docket.quarantined_for or docket.probing:
            return
        if proof := self._proof(docket):
            self.quarantine(card, proof)
            return
        if self._can_probe and self._needs_probe(docket):
            for failure in docket.streak:
                failure.probed = True
            docket.probing = True
            self.verdicts.append(Probe(card))
        elif not docket.awaited:
            self._advance_trial(card)
        if docket.probing or docket.trial:
            self._cards.suspend(card)
        else:
            self._cards.resume(card)

    def _proof(self, docket: _Docket) -> str | None:
        cleared = [failure for failure in docket.streak if failure.passed_elsewhere]
        cases = len({failure.case for failure in cleared})
        repeated = len({failure.case for failure in docket.streak}) < len(docket.streak)
        if cases >= PROOF and (repeated or all(failure.timed_out for failure in cleared)):
            return f"{cases} cases that failed on it in a row passed on another card"
        return None

    def _needs_probe(self, docket: _Docket) -> bool:
        if docket.trial:
            return False
        unprobed = [failure for failure in docket.streak if not failure.probed]
        due = docket.settling or len(docket.streak) >= docket.trial_at
        return any(due or failure.timed_out for failure in unprobed)

    def _advance_trial(self, card: int) -> None:
        docket = self._dockets[card]
        others = set(self._cards.healthy) - {card}
        if not docket.trial:
            for failure in self._held_on(card):
                self._try_timeout_elsewhere(failure)
        held = self._held_on(card)
        due = len(docket.streak) >= docket.trial_at
        if docket.trial is None and due and held and others:
            docket.trial, docket.awaited = _Trial.SAME_CARD, {held[-1].case}
            self._restart(held[-1].case, avoid=others)
            return
        if docket.trial is _Trial.SAME_CARD:
            docket.trial = _Trial.OTHER_CARDS
            tried = (failure.case for failure in held[::-1] if self._try_elsewhere(failure.case))
            docket.awaited = set(islice(tried, STREAK))
            if docket.awaited:
                return
        acquitted = docket.trial is not None or due
        if acquitted:
            # Doubling keeps the extra runs few when every case fails.
            docket.trial, docket.trial_at = None, 2 * len(docket.streak)
        self._decide_held(card, acquitted, alone=not others)

    def _decide_held(self, card: int, acquitted: bool, alone: bool) -> None:
        docket = self._dockets[card]
        last_word = docket.settling or (alone and (acquitted or not self._can_probe))
        docket.settling = False
        in_doubt = any(failure.passed_elsewhere for failure in docket.streak)
        for failure in self._held_on(card):
            # A trial says nothing of a group that could not be tried elsewhere.
            decided = last_word or (
                acquitted and self._groups[failure.case] not in self._rooted_groups
            )
            final = decided and not self._retries[failure.case]
            if final and in_doubt and self._try_elsewhere(failure.case):
                continue
            if decided or self._retries[failure.case]:
                self._retry_or_fail(failure.case)

    def _try_timeout_elsewhere(self, failure: _Failure) -> bool:
        """A hang gets one free try on another card, since a wedged card looks just the same."""
        first = sum(other.timed_out for other in self._failures[failure.case]) == 1
        if not (failure.timed_out and first and self._try_elsewhere(failure.case)):
            return False
        self._retries[failure.case] = max(0, self._retries[failure.case] - 1)
        return True

    def _try_elsewhere(self, case: int) -> bool:
        healthy = set(self._cards.healthy)
        streaks = {c: len(self._dockets[c].streak) for c in healthy - self._failed_on(case)}
        if not streaks or self._moves[case] == len(self._dockets) - 1:
            return False
        # A second sick card would seem to clear the first, so ask the least suspect ones.
        best = {card for card, streak in streaks.items() if streak == min(streaks.values())}
        if group := self._groups[case]:
            # Short of a quarantine, a group moves only while no run of it stands on its card.
            if group in self._rooted_groups or any(self._groups[c] == group for c in self._runs):
                return False
            self._cards.move_group(group, min(best))
        self._moves[case] += 1
        self._restart(case, avoid=healthy - best)
        return True

    def _retry_or_fail(self, case: int) -> None:
        if self._retries[case]:
            self._retries[case] -= 1
            self._restart(case)
        else:
            self.held.pop(case, None)
            self.verdicts.append(Failed(case))

    def _restart(self, case: int, avoid: set[int] | None = None) -> None:
        self.held.pop(case, None)
        self._dispatcher.restart(case, avoid or self._failed_on(case))

    def _failed_on(self, case: int) -> set[int]:
        return {failure.card for failure in self._failures[case]}

    def _held_on(self, card: int) -> list[_Failure]:
        return [failure for failure in self.held.values() if failure.card == card]
