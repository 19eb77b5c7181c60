"""A run that is refused must not leave an earlier run's verdict in its results folder."""

import sys
from itertools import pairwise, takewhile
from pathlib import Path


def vacate_results(since_epoch_s: float) -> None:
    """The command line may be what was refused, so it is read here with no parser."""
    words = list(takewhile("--".__ne__, sys.argv[1:]))
    named = [value for flag, value in pairwise(words) if flag == "--results"]
    named += (word.partition("=")[2] for word in words if word.startswith("--results="))
    if named and words[0] in ("run", "pytest", "ctest"):
        from npuflow.runner.results.ownership import vacate  # only a refusal pays for this

        vacate(Path(named[-1]), is_resume="--resume" in words, since_epoch_s=since_epoch_s)
