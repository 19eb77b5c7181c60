"""A history that the release wrote opens whole."""

import json
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from npuflow.history.database import history_path
from npuflow.history.runs import Run, Viewpoint
from npuflow.history.samples import Sample
from npuflow.history.store import History, recorded_suites
from npuflow.suites.case import STAGES

RELEASED = Path(__file__).parents[1] / "compatibility" / "e136a37" / "history.sqlite3"
KEY = "/srv/kernels/npuflow.yaml (kernels)"


@pytest.fixture
def rows(monkeypatch):
    """The released file's cases. It becomes the history, at the time when it was written."""
    history_path().parent.mkdir()
    shutil.copyfile(RELEASED, history_path())
    with closing(sqlite3.connect(history_path())) as db:
        db.row_factory = sqlite3.Row
        rows = db.execute("SELECT * FROM cases").fetchall()
    monkeypatch.setattr("time.time", lambda: rows[0]["written_epoch_s"] + 86_400)
    return rows


def assert_whole(rows):
    history = History(KEY, "host", pytest.fail)
    past = history.past(Viewpoint("main", "main", is_full=True))
    assert len(rows) == 10
    for row in rows:
        known, stages = past[row["id"]], ("build", "run", "verify")
        assert [list(s[:5]) for s in history.samples(row["id"])] == json.loads(row["samples"])
        assert known.last_status == row["last_status"]
        assert [known.timeout_s(s) for s in STAGES] == [row[f"{s}_limit_s"] for s in stages]
        for field in ("build_s", "run_s", "verify_s", "memory_bytes"):
            assert getattr(known.usual, field, 0) == (row[field] or 0)


def test_reading_gives_all_that_the_release_concluded_and_changes_nothing(rows):
    assert_whole(rows)
    assert [(suite.key, suite.cases) for suite in recorded_suites()] == [(KEY, 10)]
    assert history_path().read_bytes() == RELEASED.read_bytes()


def test_runs_that_end_at_once_migrate_it_once_and_lose_nothing(rows):
    def add(number):
        sample = Sample(str(number), number, "passed", (1, None, None))
        history = History(KEY, "host", pytest.fail)
        history.past()
        return history.add_run(Run(str(number), number, "c1", "main"), {"new": sample}, "host")

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(add, range(6)))
    assert history_path().read_bytes() != RELEASED.read_bytes()
    assert_whole(rows)
    assert len(History(KEY, "host", pytest.fail).samples("new")) == 6
