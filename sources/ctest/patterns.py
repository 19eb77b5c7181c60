"""Search a test's output for patterns in CMake's dialect, in time linear in the output.

Python's `re` backtracks, so a pattern as plain as `.*error.*` could stall the whole run on a long
output. The dialect has no back references, so a finite automaton can do the search. Its states are
made as the output first needs them.
"""

from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache, reduce
from operator import getitem
from typing import NamedTuple

_START, _END = 256, 257  # the symbols that ^ and $ match, after those of the bytes
_MATCHED = 1  # in a set of positions, the bit for the end of a pattern
_MAX_GROUPS = 32
_MAX_STATES = 2000


class _Part(NamedTuple):
    """Part of a pattern. A position is one of its symbols, and a set of positions is a bit set."""

    first: int = 0
    last: int = 0
    optional: bool = True
    has_width: bool = False


def _members(positions: int) -> Iterable[int]:
    while positions:
        yield (lowest := positions & -positions).bit_length() - 1
        positions ^= lowest


class _Automaton:
    """Glushkov's construction. A state is the set of positions that may match the next symbol."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._follow = [0]
        self._accepting = [0] * (_END + 1)
        self._states: dict[int, _State] = {}
        self._first = 0
        for pattern in patterns:
            with suppress(ValueError):  # as in CTest, a pattern that is not valid matches nothing
                self._add(pattern.encode(errors="surrogateescape"))
        self.start = self._state(self.past(_START, self._first))

    def past(self, anchor: int, positions: int) -> int:
        while (more := positions | self._moved(anchor, positions)) != positions:
            positions = more
        return positions

    def after(self, byte: int, positions: int) -> "_State":
        if positions & _MATCHED:
            return self._state(_MATCHED)
        return self._state(self._first | self._moved(byte, positions))

    def _moved(self, symbol: int, positions: int) -> int:
        moved = 0
        for position in _members(positions & self._accepting[symbol]):
            moved |= self._follow[position]
        return moved

    def _state(self, positions: int) -> "_State":
        if len(self._states) > _MAX_STATES:
            for state in self._states.values():
                state.clear()
            self._states.clear()
        return self._states.setdefault(positions, _State(self, positions))

    def _add(self, pattern: bytes) -> None:
        self._rest, self._groups = bytearray(pattern), 0
        whole = self._alternatives()
        if self._rest:
            raise ValueError("unmatched )")
        self._link(whole.last, _MATCHED)
        self._first |= whole.first | (_MATCHED if whole.optional else 0)

    def _take(self, wanted: bytes) -> bytes:
        return bytes([self._rest.pop(0)]) if self._rest and self._rest[0] in wanted else b""

    def _next(self) -> int:
        if not self._rest:
            raise ValueError("ends too soon")
        return self._rest.pop(0)

    def _link(self, positions: int, followers: int) -> None:
        for position in _members(positions):
            self._follow[position] |= followers

    def _alternatives(self) -> _Part:
        part = self._sequence()
        while self._take(b"|"):
            other = self._sequence()
            part = _Part(
                part.first | other.first,
                part.last | other.last,
                part.optional or other.optional,
                part.has_width and other.has_width,
            )
        return part

    def _sequence(self) -> _Part:
        part = _Part()
        while self._rest and self._rest[0] not in b"|)":
            other = self._repeated()
            self._link(part.last, other.first)
            part = _Part(
                part.first | (other.first if part.optional else 0),
                other.last | (part.last if other.optional else 0),
                part.optional and other.optional,
                part.has_width or other.has_width,
            )
        return part

    def _repeated(self) -> _Part:
        part, repeat = self._atom(), self._take(b"*+?")
        if repeat in (b"*", b"+"):
            if not part.has_width:
                raise ValueError("repeats what may be empty")
            self._link(part.last, part.first)
        return part._replace(optional=True, has_width=False) if repeat in (b"*", b"?") else part

    def _atom(self) -> _Part:
        match chr(byte := self._next()):
            case "(":
                self._groups += 1
                if self._groups >= _MAX_GROUPS:
                    raise ValueError("too many groups")
                part = self._alternatives()
                self._next()
                return part
            case "*" | "+" | "?":
                raise ValueError("repeats nothing")
            case "^" | "$" as anchor:
                return self._position([_START if anchor == "^" else _END])._replace(has_width=False)
            case ".":
                return self._position(range(256))
            case "[":
                return self._position(self._bracketed())
            case "\\":
                return self._position([self._next()])
        return self._position([byte])

    def _bracketed(self) -> set[int]:
        negated = self._take(b"^")
        chosen = {previous := self._next()}
        while (byte := self._next()) != ord("]"):
            if byte == ord("-") and not self._rest.startswith(b"]"):
                if (byte := self._next()) < previous:
                    raise ValueError("a range that descends")
                chosen.update(range(previous, byte))
            chosen.add(previous := byte)
        return set(range(256)) - chosen if negated else chosen

    def _position(self, symbols: Iterable[int]) -> _Part:
        bit = 1 << len(self._follow)
        self._follow.append(0)
        for symbol in symbols:
            self._accepting[symbol] |= bit
        return _Part(bit, bit, optional=False, has_width=True)


class _State(dict[int, "_State"]):
    """Maps a byte to the next state."""

    def __init__(self, automaton: _Automaton, positions: int) -> None:
        self.automaton = automaton
        self.positions = positions

    def __missing__(self, byte: int) -> "_State":
        state = self[byte] = self.automaton.after(byte, self.positions)
        return state


_automaton = lru_cache(maxsize=256)(_Automaton)


class Search:
    """Whether any of some patterns matches a text that comes in pieces."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._state = _automaton(tuple(patterns)).start

    def feed(self, text: bytes) -> None:
        if not self._state.positions & _MATCHED:
            self._state = reduce(getitem, text, self._state)

    @property
    def found(self) -> bool:
        """The answer if the text ends here."""
        return bool(self._state.automaton.past(_END, self._state.positions) & _MATCHED)
