"""What a suite file, or the command's flags, say of a pytest suite."""

import os
import shlex
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema, field_validator

from npuflow.sources.suite_file import field_types as kinds
from npuflow.sources.suite_file.document import Null

Isolation = Literal["none", "file", "test"]

_WORDS = {"type": ["array", "string", "null"], "items": {"type": ["string", "number"]}}


def _arguments(value: Any) -> tuple[str, ...]:
    """A word may be empty, as in `-m ""`."""
    if isinstance(value, str):
        value = () if isinstance(value, Null) else shlex.split(value)
    if isinstance(value, dict) or not all(isinstance(w, str) and "\0" not in w for w in value):
        raise ValueError('expected a list of words, such as [tests/, -m, "not slow"].')
    return tuple(map(str, value))


def _isolation(value: Any) -> str:
    word = "none" if isinstance(value, Null) else str(value).strip().lower()
    if word not in ("none", "file", "test"):
        raise ValueError(f'"{value}" is no kind of isolation. Write none, file or test.')
    return word


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Precompile(_Section):
    """Runs each test once before its real run, as its build stage. The result is ignored."""

    env: kinds.Env = Field(description="The variables that make a test only compile its kernels.")
    cards: kinds.Cards = Field(0, description="The share of a card that each process takes.")

    @field_validator("cards")
    @classmethod
    def _is_a_share(cls, cards: float) -> float:
        if cards >= 1:
            raise ValueError("expected a share of one card, such as 0.25.")
        return cards


class PytestEntry(_Section):
    """Makes a case of each test of a pytest suite."""

    args: Annotated[tuple[str, ...], BeforeValidator(_arguments), WithJsonSchema(_WORDS)] = Field(
        (), description="pytest's own arguments."
    )
    python: kinds.Text = Field(None, description="The Python that runs the tests.")
    isolate: Annotated[
        Isolation, BeforeValidator(_isolation), WithJsonSchema({"enum": ["none", "file", "test"]})
    ] = Field("none", description="Give each file, or each test, a fresh process.")
    split_files: kinds.Flag = Field(False, description="Let several workers share a file's tests.")
    precompile: Precompile | None = None

    @property
    def program(self) -> str:
        return os.path.expanduser(self.python or "python")  # noqa: PTH111 - Path drops a "./"
