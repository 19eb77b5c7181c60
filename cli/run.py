"""`npuflow run`"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from npuflow.cli.options import NoPrefect, RunFlags, SuitePath, notify
from npuflow.flows.local_link import local_flow
from npuflow.runner.options import RunOptions

if TYPE_CHECKING:
    from npuflow.records.record import Record
    from npuflow.runner.flow.link import FlowLink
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
def shown_run(suite: "Path | Suite", options: RunOptions, no_prefect: bool) -> Iterator["Record"]:
    """Run the suite in view of the user. The block runs while Prefect records the last tasks."""
    with ExitStack() as reading, _flow_link(options, no_prefect) as flow:
        # These load while another process checks the configured server.
        from npuflow.cli.live import LiveView, Terminal
        from npuflow.cli.live_output import LiveOutput
        from npuflow.cli.summary import print_summary
        from npuflow.runner.run import run_suite

        console = Terminal()
        with (LiveOutput if options.live else LiveView)(console) as view:
            ran = run_suite(suite, options, flow, view, notify, reading)
        flow.end(ran.record.exit_code, record=ran.record)
        with suppress(OSError):
            print_summary(console, ran.record, ran.explanation)
        yield ran.record


def _flow_link(options: RunOptions, no_prefect: bool) -> AbstractContextManager["FlowLink"]:
    if no_prefect or options.dry_run:
        from npuflow.runner.flow.link import FlowLink

        if options.wait_for_prefect:
            notify("--wait-for-prefect does nothing here, since this run does not use Prefect.")
        return nullcontext(FlowLink())
    return local_flow(notify, awaited=options.wait_for_prefect)
