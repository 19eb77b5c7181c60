"""Which cards are trusted, and so which of them a run may get."""

from collections.abc import Collection, Set

from npuflow.scheduling.card_slots import Demand


class CardStanding:
    """A suspended card takes only second attempts, and those only if no other card can. A
    quarantined card takes nothing, for good."""

    def __init__(self, cards: int) -> None:
        self.healthy = list(range(cards))
        self.trusted = set(self.healthy)
        self.passed_over: Set[int] = frozenset()
        """These take only the runs for which the other cards are not enough."""
        self._suspended: set[int] = set()

    def is_quarantined(self, card: int) -> bool:
        return card not in self.healthy

    def is_suspended(self, card: int) -> bool:
        return card in self._suspended

    def suspend(self, card: int) -> None:
        self._suspended.add(card)
        self.trusted.discard(card)

    def resume(self, card: int) -> None:
        self._suspended.discard(card)
        if card in self.healthy:
            self.trusted.add(card)

    def quarantine(self, card: int) -> None:
        self.healthy = [other for other in self.healthy if other != card]
        self.trusted.discard(card)

    def cards_for(self, demand: Demand) -> Collection[int]:
        allowed = self._allowed_for(demand)
        if not (self.passed_over or demand.too_small):
            return allowed
        # A first attempt can wait for a suspended card, which may be cleared.
        in_reach = self.healthy if demand.avoid is None else allowed
        unwanted = demand.too_small.union(self.passed_over).difference(demand.pin)
        if sum(card not in unwanted for card in in_reach) < demand.size:
            return allowed
        return [card for card in allowed if card not in unwanted]

    def _allowed_for(self, demand: Demand) -> Collection[int]:
        size, pin, avoid = demand.size, demand.pin, demand.avoid
        if avoid is None:
            return self.trusted.intersection(pin) if len(pin) >= size else self.trusted
        if len(pin) >= size:
            return pin
        others = [card for card in self.healthy if card in pin or card not in avoid]
        allowed = others if len(others) >= size else self.healthy
        trusted = [card for card in allowed if card in pin or card in self.trusted]
        return trusted if len(trusted) >= size else allowed
