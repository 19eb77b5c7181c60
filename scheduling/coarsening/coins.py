"""Two endless, seeded sequences of coin flips, each of which stays close to half heads."""

from collections.abc import Iterator
from itertools import count
from random import Random

_WORD = 2**32


def thue_morse(seed: int) -> Iterator[bool]:
    """Never shows one side three times running."""
    return (number.bit_count() % 2 == 1 for number in count(seed % 4096))


def self_balancing(seed: int) -> Iterator[bool]:
    """Random, and leaning toward the side that it has shown less."""
    generator = _mt19937(seed)
    debt = 0
    while True:
        heads = (_below(6 + abs(debt), generator) >= 3) == (debt >= 0)
        debt += -1 if heads else 1
        yield heads


# Seeding and drawing as GCC's C++ library does makes results comparable with OneStopParallel's,
# vertex for vertex, and independent of how Python's `randrange` may change.
def _mt19937(seed: int) -> Random:
    state = [seed % _WORD]
    for index in range(1, 624):
        state.append((1812433253 * (state[-1] ^ state[-1] >> 30) + index) % _WORD)
    generator = Random()
    generator.setstate((3, (*state, len(state)), None))
    return generator


def _below(bound: int, generator: Random) -> int:
    while True:
        draw, rest = divmod(generator.getrandbits(32) * bound, _WORD)
        if rest >= _WORD % bound:
            return draw
