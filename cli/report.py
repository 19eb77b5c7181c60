"""`npuflow report`."""

from pathlib import Path

from npuflow.records.journal import JOURNAL_NAME, read_record
from npuflow.reports.explanation import summary_lines
from npuflow.reports.results import headline
from npuflow.reports.writer import write_reports
from npuflow.runner.results.note import FolderNote, settled_note, writing_in
from npuflow.suites.errors import MachineError
from npuflow.suites.text import for_terminal


def report(folder: Path, /) -> None:
    """Rebuild a run's reports from its journal, even if the run was killed.

    Exits 0 once they are written, whatever the run's verdict.

    Parameters
    ----------
    folder
        The results folder of a run.
    """
    if folder.name == JOURNAL_NAME and folder.is_file():
        folder = folder.parent
    record = read_record(folder.absolute())
    try:
        with writing_in(record.folder, settled_note(record.folder) or FolderNote()):
            explanation = write_reports(record)
    except OSError as error:
        raise MachineError(
            f"{folder}: the reports could not be written: {error.strerror}. "
            "Free some space, or copy the folder to a place where you may write."
        ) from None
    page = f"Report: {record.folder / 'report.html'}"
    print(for_terminal("\n".join([headline(record), *summary_lines(explanation), page])))
