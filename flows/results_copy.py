"""What a flow needs of the results, kept for it when the command returns.

The user is then free to delete the results, or to start another run in their folder.
"""

import os
import shutil
from pathlib import Path

from npuflow.records.journal import JOURNAL_NAME
from npuflow.records.layout import LOGS, PREPARE_LOG
from npuflow.records.record import Record
from npuflow.runner.flow.messages import RESULTS_LINK

_MOST_LOGS = 1000


class ResultsCopy:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = folder / RESULTS_LINK
        """A link to the results folder, and at the run's end to the copy."""

    def link_to(self, results: Path) -> None:
        self.files.symlink_to(results.absolute())

    def make(self, record: Record | None) -> None:
        copy = self.folder / "copy"
        if not self.files.is_symlink() or copy.exists():
            return
        (copy / LOGS).mkdir(parents=True)
        cases = record.cases.values() if record else ()
        logs = [stage.log for case in cases for stage in case.stages if stage.failed]
        reports = (JOURNAL_NAME, "summary.md", "timeline.svg", f"{LOGS}/{PREPARE_LOG}")
        for name in {*reports, *logs[:_MOST_LOGS]}:
            if (self.files / name).is_file():
                try:  # they can be large, and a later run only replaces them or appends to them
                    os.link(self.files / name, copy / name)
                except OSError:
                    shutil.copyfile(self.files / name, copy / name)
        link = self.folder / "results.new"
        link.symlink_to(copy.name)
        link.replace(self.files)
