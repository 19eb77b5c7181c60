"""Choose cards that lie close together: on one board, side by side, and aligned."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from npuflow.scheduling.workload import Pools

Cards = tuple[int, ...]


@lru_cache(maxsize=4096)
def closest(pools: Pools, free: Cards, width: int, required: Cards = ()) -> Cards | None:
    """`width` of the `free` cards, with the `required` ones among them.

    Of equally close choices it takes the one in the smallest free block, so that large blocks stay
    whole for wider cases.
    """
    if len(free) < width or not set(required) <= set(free):
        return None
    numbers = pools.numbers if len(pools.numbers) == pools.cards else range(pools.cards)
    free_numbers = {numbers[card] for card in free}
    alignment = 1 << (width - 1).bit_length()

    def distance(cards: Cards) -> tuple[int, ...]:
        low, high = min(numbers[card] for card in cards), max(numbers[card] for card in cards)
        unaligned = low // alignment != high // alignment
        return boards_under(pools, cards), high - low, unaligned, _block(low, free_numbers), low

    others = sorted(set(free) - set(required), key=numbers.__getitem__)
    choices = (required + more for more in _choices(pools, others, width - len(required)))
    return tuple(sorted(min(choices, key=distance)))


def boards_under(pools: Pools, cards: Sequence[int]) -> int:
    return len({_board(pools, card) for card in cards})


def _board(pools: Pools, card: int) -> int:
    return pools.boards[card] if len(pools.boards) == pools.cards else card


def _choices(pools: Pools, cards: Sequence[int], count: int) -> Iterator[Cards]:
    """Every stretch of neighbours, and every stretch that passes over half-free boards."""
    boards = [_board(pools, card) for card in cards]
    whole_first = sorted(cards, key=lambda card: -boards.count(_board(pools, card)))
    for line in (cards, whole_first):
        for start in range(len(line) - count + 1):
            yield tuple(line[start : start + count])


def _block(number: int, free: set[int]) -> int:
    """The size of the largest aligned block of free cards around this one."""
    size = 2
    while free.issuperset(range(first := number - number % size, first + size)):
        size *= 2
    return size // 2
