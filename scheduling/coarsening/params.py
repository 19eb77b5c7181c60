"""The parameters of one pass and of the multilevel driver."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator


class Mode(StrEnum):
    LINES = "LINES"
    FAN_IN_FULL = "FAN_IN_FULL"
    FAN_IN_PARTIAL = "FAN_IN_PARTIAL"
    FAN_OUT_FULL = "FAN_OUT_FULL"
    FAN_OUT_PARTIAL = "FAN_OUT_PARTIAL"
    LEVEL_EVEN = "LEVEL_EVEN"
    LEVEL_ODD = "LEVEL_ODD"
    FAN_IN_BUFFER = "FAN_IN_BUFFER"
    FAN_OUT_BUFFER = "FAN_OUT_BUFFER"
    HOMOGENEOUS_BUFFER = "HOMOGENEOUS_BUFFER"


class BufferMode(StrEnum):
    OFF = "OFF"
    FAN_IN = "FAN_IN"
    FAN_OUT = "FAN_OUT"
    HOMOGENEOUS = "HOMOGENEOUS"
    FULL = "FULL"


Weight = Annotated[int | float, Field(ge=0)]


class CommonParams(BaseModel):
    """None stands for a field's default."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    geom_decay: float = Field(default=0.875, ge=0, le=1)
    """A pass of a path mode stops once about this share of the vertices is left."""
    leniency: float = Field(default=0.0, ge=0)
    """The share by which a fan or a level group may lengthen the paths through it."""
    max_weight: Weight | None = None
    """No group of two or more has more work than this."""
    small_weight_threshold: Weight | None = None
    """The buffer modes merge only vertices with at most this much work; by default, none."""

    @model_validator(mode="before")
    @classmethod
    def _none_is_the_default(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        unset = {name for name in cls.model_fields if values.get(name) is None}
        return {name: value for name, value in values.items() if name not in unset}


class SarkarParams(CommonParams):
    """The parameters of `sarkar_pass`."""

    mode: Mode = Mode.LINES
    comm_cost: Weight = 0
    """What each edge adds to a path."""
    use_top_poset: bool = True
    """Whether LINES and the level modes count levels from the sources, or from the sinks."""


_DEFAULT_COSTS = (1, 2, 4, 8, 16, 32, 64, 128)


class MultilevelParams(CommonParams):
    """The parameters of `sarkar_multilevel`."""

    seed: int = Field(default=42, ge=0)
    comm_costs: tuple[Weight, ...] = _DEFAULT_COSTS
    """The edge costs to coarsen with, one after another from the least."""
    patience: int = Field(default=3, ge=1)
    """How many tries in a row must merge nothing before the driver moves on."""
    buffer_mode: BufferMode = BufferMode.OFF

    @field_validator("comm_costs")
    @classmethod
    def _ascending(cls, costs: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(sorted(costs)) or _DEFAULT_COSTS
