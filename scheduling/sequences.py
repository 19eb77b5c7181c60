"""Whose turn it is in each sequence of runs, such as the tests of one pytest file."""

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from npuflow.scheduling.card_slots import Allocation
from npuflow.scheduling.workload import RUN, Workload

_LEAST_S = 1e-6
"""What an untimed run counts for, so that an untimed piece is halved by its number of runs."""


@dataclass(slots=True, eq=False)
class Piece:
    """A sequence, or a part of a splittable one. It is a range of the line of all pieces."""

    start: int
    """Moves up as runs end. The case at this place is running, or is the next to run."""
    end: int
    splittable: bool
    begun: bool = False
    sent_until: int = 0
    """The place before which its worker has been sent the cases, as a batch."""
    allocation: Allocation | None = None
    """The slots that it holds, during its runs and between them."""
    homes: dict[float, Allocation] = field(default_factory=dict)
    """Where its runs of each size were last, and so where their fixtures are."""


class Sequences:
    def __init__(self) -> None:
        self.places: dict[int, int] = {}
        """For each case that has yet to take its turn, its place in the line."""
        self.fronts: dict[int, Piece] = {}
        """Each piece, by the case whose turn it is."""
        self.dividing: dict[Piece, None] = {}
        """The splittable pieces that have begun."""
        self._line = array("q")
        self._before_s = array("d", [0.0])

    def add(self, workload: Workload, cases: Iterable[int], ranks: Sequence[int]) -> None:
        """Line up those of `cases` that are in a sequence. They come in topological order."""
        members = defaultdict(list)
        for case in cases:
            if name := workload.sequences.get(case):
                members[name].append(case)
        for name, own in members.items():
            splittable = name in workload.splittable
            for part in _parts(own, ranks) if splittable else [own]:
                start = len(self._line)
                self.fronts[part[0]] = Piece(start, start + len(part), splittable)
                for case in part:
                    self.places[case] = len(self._line)
                    self._line.append(case)
                    run_s = workload.seconds[case][RUN] or _LEAST_S
                    self._before_s.append(self._before_s[-1] + run_s)

    def insert(self, workload: Workload, before: int, cases: Sequence[int]) -> list[int]:
        """Line up the `cases` of `before`'s sequence straight after it. Return the others."""
        if before not in self.places:
            return list(cases)
        name, place = workload.sequences[before], self.places[before] + 1
        own = [case for case in cases if workload.sequences.get(case) == name]
        self._line[place:place] = array("q", own)
        self.places = {c: at + len(own) if at >= place else at for c, at in self.places.items()}
        self.places |= {case: at for at, case in enumerate(own, place)}
        for piece in self.fronts.values():
            piece.start += len(own) if piece.start >= place else 0
            piece.end += len(own) if piece.end >= place else 0
            piece.sent_until += len(own) if piece.sent_until > place else 0
        run_s = (workload.seconds[case][RUN] or _LEAST_S for case in self._line)
        self._before_s = array("d", accumulate(run_s, initial=0.0))
        return [case for case in cases if case not in self.places]

    def begin(self, piece: Piece) -> None:
        piece.begun = True
        if piece.splittable:
            self.dividing[piece] = None

    def remove(self, case: int) -> tuple[Piece, int | None] | None:
        """The case has run, or will not. If it was its turn, return its piece and the next case."""
        del self.places[case]
        piece = self.fronts.pop(case, None)
        if piece is None:
            return None
        piece.start = self._first_from(piece.start + 1, piece.end)
        if piece.start == piece.end:
            self.dividing.pop(piece, None)
            return piece, None
        self.fronts[front := self._line[piece.start]] = piece
        return piece, front

    def waiting_in(self, piece: Piece) -> Iterator[int]:
        """Its cases in their order, from the one whose turn it is."""
        places, line = self.places, self._line
        return (line[at] for at in range(piece.start, piece.end) if places.get(line[at]) == at)

    def left_s(self, piece: Piece) -> float:
        return self._before_s[piece.end] - self._before_s[piece.start]

    def halves(self) -> Iterator[tuple[Piece, int, float]]:
        """Each piece that could be halved, the longest first, with its later half's first case
        and length."""
        for piece in sorted(self.dividing, key=self.left_s, reverse=True):
            end_s = self._before_s[piece.end]
            middle = bisect_left(self._before_s, end_s - self.left_s(piece) / 2, piece.start)
            earliest = max(piece.start + 1, piece.sent_until)
            cut = self._first_from(max(earliest, min(middle, piece.end - 1)), piece.end)
            if cut < piece.end:
                yield piece, self._line[cut], end_s - self._before_s[cut]

    def cut(self, piece: Piece, case: int) -> None:
        """Make a new piece of all from `case` on."""
        self.fronts[case] = Piece(self.places[case], piece.end, splittable=True)
        piece.end = self.places[case]

    def _first_from(self, place: int, end: int) -> int:
        while place < end and self.places.get(self._line[place]) != place:
            place += 1
        return place


def _parts(cases: Sequence[int], ranks: Sequence[int]) -> Iterator[list[int]]:
    """Cut wherever the plan does not put a case straight after the one before it."""
    part = [cases[0]]
    for case in cases[1:]:
        if not 0 <= ranks[case] - ranks[part[-1]] <= 1:
            yield part
            part = []
        part.append(case)
    yield part
