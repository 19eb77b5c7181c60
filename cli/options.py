"""What the commands' signatures share: the suite argument, and the options as flat flags."""

import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from npuflow.runner.options import PlanOptions, RunOptions
from npuflow.suites.options import OUTPUT
from npuflow.suites.text import for_terminal

SuitePath = Annotated[
    Path, Parameter(help="A suite file, its folder, a pytest project, or a presmoke tree.")
]
PlanFlags = Annotated[PlanOptions | None, Parameter(name="*")]
RunFlags = Annotated[RunOptions | None, Parameter(name="*")]
NoPrefect = Annotated[bool, OUTPUT, Parameter(help="Run the same pipeline without Prefect.")]


def notify(message: str) -> None:
    print(for_terminal(f"note: {message}"), file=sys.stderr, flush=True)
