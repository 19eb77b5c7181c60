"""`npuflow merge`"""

from contextlib import suppress
from pathlib import Path

from npuflow.cli.live import Terminal
from npuflow.cli.options import notify
from npuflow.cli.summary import print_summary
from npuflow.runner.results.merge import merge_folders


def merge(*folders: Path, results: Path | None = None) -> int:
    """Join the results of shards into one report, and exit with the suite's verdict.

    The shards must have tested the same commit, and cover the selection exactly once. One that is
    missing or unfinished makes the report red.

    Parameters
    ----------
    folders
        The results folder of each `npuflow run --shard K/N`, or a folder that holds them all.
    results
        The merged results folder. By default a new one in npuflow-results/.
    """
    merged = merge_folders(folders, results, notify)
    with suppress(OSError):
        print_summary(Terminal(), merged.record, merged.explanation)
    return merged.record.exit_code
