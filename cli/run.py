"""`npuflow run`"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from npuflow.cli.live import LiveView, Terminal
from npuflow.cli.options import NoPrefect, RunFlags, SuitePath, notify
from npuflow.cli.summary import print_summary
from npuflow.records.record import Record
from npuflow.runner.flow_link import FlowLink
from npuflow.runner.flow_process import local_flow
from npuflow.runner.options import RunOptions
from npuflow.runner.run import run_suite
from npuflow.suites.suite import Suite


def run(
    suite: SuitePath = Path(),
    /,
    *,
    options: RunFlags = None,
    no_prefect: NoPrefect = False,
) -> int:
    """Build, run and verify a suite.

    The run is a flow on the configured Prefect server, or else on an embedded one.
    """
    with shown_run(suite, options or RunOptions(), no_prefect) as record:
        return record.exit_code


@contextmanager
def shown_run(suite: Path | Suite, options: RunOptions, no_prefect: bool) -> Iterator[Record]:
    """Run the suite in view of the user. The block runs while Prefect records the last tasks."""
    console = Terminal()
    watched = nullcontext(FlowLink()) if no_prefect or options.dry_run else local_flow(notify)
    with ExitStack() as reading, watched as flow:
        with LiveView(console) as view:
            ran = run_suite(suite, options, flow, view, notify, reading)
        flow.end(ran.record.exit_code)
        with suppress(OSError):
            print_summary(console, ran.record, ran.explanation)
        yield ran.record
