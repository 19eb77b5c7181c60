"""What a session found as it collected, as plain values."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from npuflow.sources.executor import Placement
from npuflow.sources.pytest.process import Message
from npuflow.suites.frozen import frozen


@frozen()
class Function:
    path: str
    """Absolute. A node id alone is not unique among files outside pytest's rootdir."""
    name: str = ""
    test_count: int = 1
    counts_cards: bool = False
    measures_speed: bool = False


@dataclass(slots=True)
class CollectedTest:
    """A test, or a file whose collection ended in `skip` or in `error`."""

    node_id: str
    function: Function
    digest: str = ""
    place: int = 0
    params: Mapping[str, str] = field(default_factory=dict)
    marks: Sequence[str] = ()
    needs: Mapping[str, str | list[str]] | None = None
    """The arguments of its npuflow marks."""
    group: str | None = None
    """Its xdist_group."""
    expects: str = ""
    """The status that its marks give it when it sees all the cards."""
    is_unstable: bool = False
    """Whether its id holds an address."""
    isolate: bool = False
    skip: str = ""
    error: str = ""
    output: str = ""

    @property
    def path(self) -> str:
        return self.function.path

    @property
    def is_collected(self) -> bool:
        return not (self.skip or self.error)

    @property
    def key(self) -> tuple[str, str, str, int, int]:
        """As worker/collection.py describes it."""
        function = self.function
        return function.path, function.name, self.digest, self.place, function.test_count


@frozen()
class SessionOptions:
    """What the runner must know of the user's pytest options."""

    arguments: Sequence[str]
    """For running one test by itself: no paths, no xdist and no coverage."""
    xdist_count: int
    dist: str
    max_failures: int
    is_narrowed: bool
    """Whether pytest leaves out tests of a file without collecting them."""
    root: str
    file_patterns: Sequence[str]
    wants_ids: bool
    """Whether a plugin of the controller asks for the ids that the workers collected."""
    seeds: Mapping[str, int]


@dataclass(slots=True)
class Collected:
    """An entry's tests, and how they must run."""

    options: SessionOptions
    found: Message
    """The rest of what the session that listed them has said."""
    placement: Placement
    """All the cards that a test may have."""
    is_one_session: bool = False
    gate: str = ""
    """Why no second session may take over, if none may."""
    is_crowded: bool = False
    """Whether a process leaves no room on its card for a second one."""
    tests: dict[str | None, CollectedTest] = field(default_factory=dict)
    """By the id of its case, in the suite's order."""

    @property
    def width(self) -> int:
        return len(self.placement.cards)


def tests_in(found: Message) -> Iterator[CollectedTest]:
    # With --doctest-modules, pytest reports a file twice.
    for each in {(each["path"], each["node_id"]): each for each in found["uncollected"]}.values():
        own = {name: value for name, value in each.items() if name != "path"}
        yield CollectedTest(function=Function(each["path"]), **own)
    functions = [Function(sys.intern(path), *rest) for path, *rest in found.pop("functions")]
    for number, node_id, digest, place, params, marks in found.pop("tests"):
        params = {name: sys.intern(text) for name, text in params.items()}
        yield CollectedTest(node_id, functions[number], digest, place, params, **marks)
