import json

import pytest
from commands import npuflow, write_suite

from npuflow.records.events import Notice
from npuflow.records.journal import JOURNAL_NAME, Journal, JournalTail, read_record
from npuflow.records.outcomes import Outcome
from npuflow.suites.errors import InputError

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(tmp_path):
    npuflow(*write_suite(tmp_path, [{"name": "a", "run": "true"}]), "--no-prefect", check=True)
    return tmp_path / "out"


def test_a_journal_cut_at_any_byte_is_never_green_and_can_be_appended_to(folder):
    path = folder / JOURNAL_NAME
    whole = path.read_bytes()
    assert read_record(folder).exit_code == 0
    assert read_record(folder).cases["a"].outcome is Outcome.PASSED
    for size in range(whole.index(b"\n") + 1, len(whole), 7):
        path.write_bytes(whole[:size])
        assert read_record(folder).exit_code == 137
        journal = Journal(folder)
        journal.append(Notice(at_s=9, message="later"))
        journal.close()
        assert read_record(folder).notices[-1].message == "later"


def test_a_tail_gives_each_event_once_and_only_when_its_line_is_whole(folder):
    path = folder / JOURNAL_NAME
    whole = path.read_bytes()
    tail, events = JournalTail(folder), []
    for size in (*range(0, len(whole), 50), len(whole)):
        path.write_bytes(whole[:size])
        events += tail.read()
    assert [event.event for event in events] == [json.loads(x)["event"] for x in whole.splitlines()]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({'"version":3': '"version":99', '["run"]': '["new"]'}, "version 99.*Upgrade npuflow"),
        ({'["run"]': '["new"]'}, "journal.jsonl:1: this line is not an event"),
        ({'"stage_ended"': '"what"'}, r"journal.jsonl:\d+: this line is not an event"),
    ],
)
def test_a_journal_that_cannot_be_trusted_is_refused_with_the_cause(folder, changes, message):
    path = folder / JOURNAL_NAME
    for old, new in changes.items():
        path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        read_record(folder)
