"""The options that only a presmoke tree has."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from npuflow.suites.options import PRESMOKE, Count, Options, Role

CASES = Path("scripts/presmoke/cases")


class TreeOptions(Options):
    arch: Annotated[str | None, PRESMOKE, Role.KEPT, Role.REPEATED, Role.PASSED_ON] = Field(
        default=None, description="The arch. By default the cards' own."
    )
    modes: Annotated[str, PRESMOKE, Role.KEPT, Role.REPEATED, Role.PASSED_ON] = Field(
        default="npu", description="npu, cpu or sim, with commas."
    )
    make_jobs: Annotated[Count, PRESMOKE, Role.KEPT] = Field(
        default="auto", description="The cap on `make -j`."
    )
    cpu_run_timeout: Annotated[float, PRESMOKE, Role.KEPT, Role.REPEATED, Role.PASSED_ON] = Field(
        default=300, gt=0, allow_inf_nan=False, description="Seconds for a run on the CPU."
    )
    keep_artifacts: Annotated[bool, PRESMOKE, Role.KEPT, Role.PASSED_ON] = Field(
        default=False, description="Do not clean the cases that passed."
    )
    werror: Annotated[bool, PRESMOKE, Role.KEPT, Role.REPEATED, Role.PASSED_ON] = Field(
        default=False, description="Build with -Werror."
    )
