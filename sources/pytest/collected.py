"""What a worker found as it collected, as plain values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Test:
    """A test, or a file whose collection ended in `skip` or in `error`."""

    node_id: str
    path: str
    """Absolute. A node id alone is not unique among files outside pytest's rootdir."""
    marks: Sequence[str] = ()
    needs: Mapping[str, str | list[str]] | None = None
    """The arguments of its npuflow marks."""
    group: str | None = None
    """Its xdist_group."""
    copy: int = 0
    """How many tests before it have the same path and node id."""
    isolate: bool = False
    skip: str = ""
    error: str = ""
    output: str = ""

    @property
    def is_collected(self) -> bool:
        return not (self.skip or self.error)

    @property
    def key(self) -> tuple[str, str, int]:
        return self.path, self.node_id, self.copy

    @property
    def function(self) -> tuple[str, str]:
        """The same for all of a test's parameters."""
        return self.path, self.node_id.partition("::")[2].partition("[")[0]


@dataclass(frozen=True, slots=True)
class SessionOptions:
    """The user's pytest options that no single worker can carry out."""

    arguments: Sequence[str] = ()
    """For running one test by itself: no paths, no xdist and no coverage."""
    splits_files: bool = False
    max_failures: int = 0
    junit: str | None = None
    cache: str | None = None
    coverage: bool = False
    is_shuffled: bool = False


@dataclass(slots=True)
class Collected:
    """An entry's tests, once all of its collections have been joined."""

    tests: dict[str | None, Test] = field(default_factory=dict)
    """By the id of its case, in the suite's order."""
    runnable: set[str | None] = field(default_factory=set)
    """Those that the suite does not skip in advance."""
    options: SessionOptions = SessionOptions()
