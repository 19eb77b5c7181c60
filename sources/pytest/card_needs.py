"""Learn which tests need more cards than their worker saw, and tell the history and the user."""

import re

from npuflow.records.outcomes import Outcome
from npuflow.sources.source import Host
from npuflow.suites.case import Case
from npuflow.suites.messages import Notify, quoted_list

FACT = "cards"

_CARDS = r"(gpu|npu|card|device|accelerator|rank|chip)"
_ASKS_FOR_CARDS = re.compile(
    rf"(?i)\b([2-9]|\d\d+|two|three|four|eight|more|multi\w*|several|enough)\b\W{{0,3}}"
    rf"(\w+\W){{0,3}}{_CARDS}s\b|multi.?{_CARDS}|{_CARDS}.?count|world.?size"
)


def asks_for_cards(message: str) -> bool:
    return bool(_ASKS_FOR_CARDS.search(message))


class CardNeeds:
    def __init__(self, host: Host) -> None:
        self._history = host.history
        self._widened: dict[str, int] = {}
        self._learned: dict[str, int] = {}
        self._left_out: list[str] = []

    def tried_with(self, case: Case, cards: int) -> None:
        self._widened[case.id] = cards

    def case_ended(self, case: Case, outcome: Outcome, reason: str) -> None:
        cards = self._widened.pop(case.id, 0)
        if outcome is Outcome.SKIPPED and asks_for_cards(reason):
            self._left_out.append(case.name)
        elif cards and outcome.status != "SKIP":
            self._learned[case.original_id] = cards

    def close(self, notify: Notify) -> None:
        if self._history and self._learned:
            self._history.remember(FACT, self._learned)
        if self._left_out:
            notify(f"This run has too few cards for {quoted_list(self._left_out)}.")
