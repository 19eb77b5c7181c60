"""`npuflow ctest`"""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from npuflow.cli.options import NoPrefect, RunFlags
from npuflow.cli.run import shown_run
from npuflow.runner.options import RunOptions
from npuflow.sources.ctest.source import tree_suite


def ctest(
    build_dir: Annotated[Path, Parameter(help="A build folder that CMake has configured.")],
    /,
    *ctest_args: Annotated[str, Parameter(help="After `--`: CTest's own, such as -L, -R or -C.")],
    no_build: Annotated[bool, Parameter(help="Use the tree as it is.")] = False,
    options: RunFlags = None,
    no_prefect: NoPrefect = False,
) -> int:
    """Build and run a CTest project, each test as a case.

    A test runs as soon as its targets are built, while later targets still compile.
    """
    suite = tree_suite(build_dir, ctest_args, build=not no_build)
    with shown_run(suite, options or RunOptions(), no_prefect) as record:
        return record.exit_code
