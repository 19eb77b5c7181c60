"""What an option's one definition can say about it, beside its type, default and description.

    retries: Annotated[int, FAILURES, Role.KEPT] = Field(default=0, description="...")

The command line, the deployment form and the journal all derive from such a line.
"""

from enum import Enum, auto
from typing import Annotated

from cyclopts import Group, Parameter
from pydantic import AfterValidator, BaseModel, ConfigDict

MAX_WORKERS = 4096
MAX_SLOTS = 64

# The headings of --help, in order.
SELECTION, MACHINE, FAILURES, OUTPUT, ORDER, PRESMOKE = (
    Parameter(group=Group(title, sort_key=position))
    for position, title in enumerate(
        (
            "Choose cases",
            "Cards and workers",
            "Failures and repeats",
            "Results",
            "Order and batches",
            "presmoke trees",
        )
    )
)


class Role(Enum):
    KEPT = auto()
    """The journal stores the option, and `--resume` uses it again unless it is given anew."""
    REPEATED = auto()
    """The command that repeats one case has the option too."""
    LOCAL = auto()
    """The option needs a terminal or an earlier results folder, so deployments lack it."""
    PASSED_ON = auto()
    """A fleet hands the option to each of its hosts."""


class Options(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True
    )

    @classmethod
    def with_role(cls, role: Role) -> list[str]:
        return [name for name, field in cls.model_fields.items() if role in field.metadata]


def _count(most: int, text: str) -> str:
    if text != "auto" and not (text.isdecimal() and 1 <= int(text) <= most):
        raise ValueError(f'give a whole number from 1 to {most}, or "auto"')
    return text


Count = Annotated[str, AfterValidator(lambda text: _count(MAX_WORKERS, text))]
"""Text, so that it is one plain field in Prefect's form, where a number or "auto" can be typed."""
SlotCount = Annotated[str, AfterValidator(lambda text: _count(MAX_SLOTS, text))]
