"""One pass in any mode, and the multilevel driver, which runs passes until none merges anything.

Every weight in the parameters must be a whole number here. `graphs` sees to that.
"""

from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import NamedTuple

from npuflow.scheduling.coarsening.buffer_modes import BUFFER_MODES, buffer_groups
from npuflow.scheduling.coarsening.coins import self_balancing, thue_morse
from npuflow.scheduling.coarsening.dag import Dag
from npuflow.scheduling.coarsening.maps import Groups, composed, contract
from npuflow.scheduling.coarsening.params import (
    BufferMode,
    CommonParams,
    Mode,
    MultilevelParams,
    SarkarParams,
)
from npuflow.scheduling.coarsening.path_modes import path_groups


class Contraction(NamedTuple):
    mode: Mode
    coarse: list[int]
    """The contraction map from the previous step's quotient to this one's."""
    quotient: Dag


def chosen_groups(dag: Dag, params: SarkarParams) -> Groups:
    """The groups of two or more that one pass merges."""
    return (buffer_groups if params.mode in BUFFER_MODES else path_groups)(dag, params)


def multilevel(dag: Dag, params: MultilevelParams) -> tuple[list[int], Dag]:
    """The contraction map of all steps together, and the last quotient."""
    coarse = list(range(len(dag)))
    for step in steps(dag, params):
        coarse, dag = composed(coarse, step.coarse), step.quotient
    return coarse, dag


def steps(dag: Dag, params: MultilevelParams) -> Iterator[Contraction]:
    """The steps that change the graph, worked out only as they are asked for."""
    return _Driver(dag, params).run()


_Attempt = Generator[Contraction, None, bool]
"""Yields its steps, and returns whether it merged anything."""


class _Driver:
    def __init__(self, dag: Dag, params: MultilevelParams) -> None:
        self._dag = dag
        self._params = params
        self._common = params.model_dump(include=set(CommonParams.model_fields))
        self._cost: float = 0
        self._regular = thue_morse(params.seed)
        self._random = self_balancing(params.seed)
        self._renumbered = False
        self._idle: set[tuple[Mode, float, bool]] = set()
        """The passes that are known to merge nothing in the present graph."""

    def run(self) -> Iterator[Contraction]:
        for cost in self._params.comm_costs:
            self._cost = cost
            yield from self._until_idle(self._round)
        if self._params.buffer_mode is not BufferMode.OFF:
            yield from self._until_idle(self._buffer_and_settle)

    def _until_idle(self, attempt: Callable[[], _Attempt]) -> _Attempt:
        size, idle = len(self._dag), 0
        while idle < self._params.patience:
            idle = 0 if (yield from attempt()) else idle + 1
        return len(self._dag) < size

    def _round(self) -> _Attempt:
        size = len(self._dag)
        yield from self._until_idle(lambda: self._step(Mode.LINES, next(self._regular)))
        yield from self._until_idle(partial(self._fan, Mode.FAN_IN_PARTIAL, Mode.FAN_OUT_PARTIAL))
        yield from self._until_idle(partial(self._fan, Mode.FAN_IN_FULL, Mode.FAN_OUT_FULL))
        yield from self._until_idle(self._level)
        return len(self._dag) < size

    def _fan(self, fan_in: Mode, fan_out: Mode) -> _Attempt:
        return self._step(fan_in if next(self._regular) else fan_out)

    def _level(self) -> _Attempt:
        mode = Mode.LEVEL_EVEN if next(self._regular) else Mode.LEVEL_ODD
        return self._step(mode, next(self._random))

    def _buffer_and_settle(self) -> _Attempt:
        for mode in self._buffer_modes():
            if (yield from self._step(mode)):
                yield from self._until_idle(self._round)
                return True
        return False

    def _buffer_modes(self) -> Iterator[Mode]:
        if self._params.buffer_mode is not BufferMode.FULL:
            yield Mode(f"{self._params.buffer_mode}_BUFFER")
            return
        yield Mode.HOMOGENEOUS_BUFFER
        fans = Mode.FAN_IN_BUFFER, Mode.FAN_OUT_BUFFER
        yield from fans if next(self._regular) else reversed(fans)

    def _step(self, mode: Mode, from_top: bool = True) -> _Attempt:
        if (key := (mode, self._cost, from_top)) in self._idle:
            return False
        params = SarkarParams(
            mode=mode, comm_cost=self._cost, use_top_poset=from_top, **self._common
        )
        chosen = chosen_groups(self._dag, params)
        # The first step renumbers the graph even if it merges nothing. After that it is in order.
        if chosen or not self._renumbered:
            coarse, self._dag = contract(self._dag, chosen)
            self._renumbered = True
            self._idle.clear()
            yield Contraction(mode, coarse, self._dag)
        else:
            self._idle.add(key)
        return bool(chosen)
