"""`@frozen()` stands for `@dataclass(frozen=True, slots=True)`, and is quicker to define.

`dataclass` compiles six methods for each class, and a run defines over a hundred classes before
its first build. Its guard against assignment also makes each instance slower to create. So only
`__init__` is compiled here, and it is mypy that refuses an assignment.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform

_T = TypeVar("_T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(*, kw_only: bool = False) -> Callable[[type[_T]], type[_T]]:
    def made_from(plain: type[_T]) -> type[_T]:
        plain.__doc__ = plain.__doc__ or plain.__name__  # or `dataclass` works one out
        made: Any = dataclass(slots=True, eq=False, repr=False, kw_only=kw_only)(plain)
        # With the class in front, the key is a tuple however few fields there are.
        key = attrgetter("__class__", *(each.name for each in fields(made) if each.compare))
        made.__eq__ = lambda one, other: (
            key(one) == key(other) if type(one) is type(other) else NotImplemented
        )
        made.__hash__ = lambda one: hash(key(one)[1:])
        made.__repr__ = _repr
        return made  # type: ignore[no-any-return]

    return made_from


def _repr(value: Any) -> str:
    parts = (f"{each.name}={getattr(value, each.name)!r}" for each in fields(value))
    return f"{type(value).__qualname__}({', '.join(parts)})"
