"""The runs of one `npuflow presmoke`: the main one, and those on `RETRY_CARDS`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from npuflow.cli.options import notify
from npuflow.cli.run import shown_run
from npuflow.presmoke.cards import Cards
from npuflow.presmoke.options import PresmokeOptions
from npuflow.presmoke.output.attempts import Attempts
from npuflow.presmoke.output.folders import Places
from npuflow.processes.signals import Stopped
from npuflow.suites.errors import NpuflowError

_AS_A_RETRY = {
    "schedule": "auto",
    **dict.fromkeys(("schedule_file", "export_schedule", "max_failures", "shard")),
    **dict.fromkeys(("strict_schedule", "empty_vendors", "resume", "rerun_failed"), False),
    **{name: list[str]() for name in ("filter", "exclude")},
}


def run_with_retries(
    root: Path,
    options: PresmokeOptions,
    cards: Cards,
    places: Places,
    no_prefect: bool,
    runs: ExitStack,
) -> Attempts:
    """The run, and then one on each retry card for as long as a timeout stands."""

    def run(**changes: Any) -> None:
        changed = options.model_copy(update=changes)
        attempts.add(runs.enter_context(shown_run(root, changed, no_prefect)))

    attempts = Attempts()
    run(results=places.own(), cards=",".join(cards.main))
    for number, card in enumerate(cards.retry, start=1):
        if attempts.stop or not (again := attempts.to_retry()):
            break
        try:
            notify(f"Retrying what timed out on card {cards.logical[card]}.")
            run(results=places.own(number), cards=card, exact_filter=again, **_AS_A_RETRY)
        except (NpuflowError, Stopped) as error:
            notify(f"The retry ended early: {error}")
            attempts.abandon(str(error), error.exit_code)
    return attempts
