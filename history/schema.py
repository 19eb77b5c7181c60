"""The history's tables, and the way to them from each earlier version."""

import json
from itertools import chain
from sqlite3 import Connection

from npuflow.history.runs import Run
from npuflow.history.samples import Sample
from npuflow.history.table import Table

SCHEMA_VERSION = 3

_SUITES = """CREATE TABLE suites (
    id INTEGER PRIMARY KEY, key TEXT NOT NULL, card_kind TEXT NOT NULL,
    written_epoch_s REAL NOT NULL, UNIQUE (key, card_kind))"""
_SINCE_VERSION_2 = (
    "ALTER TABLE suites ADD case_count INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE suites ADD case_ids BLOB",
    """CREATE TABLE runs (
        id INTEGER PRIMARY KEY, suite INTEGER NOT NULL, written_epoch_s REAL NOT NULL,
        run_id TEXT NOT NULL, at_epoch_s REAL NOT NULL, "commit" TEXT, branch TEXT,
        default_branch TEXT, dirty INTEGER NOT NULL, kind TEXT NOT NULL,
        builds_only INTEGER NOT NULL, wall_s REAL, card_use REAL, marks BLOB NOT NULL,
        UNIQUE (suite, run_id))""",
    """CREATE TABLE figures (
        run INTEGER NOT NULL, name TEXT NOT NULL, content BLOB NOT NULL,
        PRIMARY KEY (run, name))""",
)
_SINCE_VERSION_3 = (
    "ALTER TABLE runs ADD edits TEXT",
    "ALTER TABLE runs ADD setup_s REAL",
    "ALTER TABLE runs ADD unfinished INTEGER NOT NULL DEFAULT 0",
    """CREATE TABLE links (
        suite_key TEXT NOT NULL, prefix TEXT NOT NULL, tool_key TEXT NOT NULL,
        PRIMARY KEY (suite_key, prefix))""",
    """CREATE TABLE facts (
        suite INTEGER NOT NULL, name TEXT NOT NULL, content BLOB NOT NULL,
        PRIMARY KEY (suite, name))""",
    """CREATE TABLE case_ids (
        suite INTEGER NOT NULL, part INTEGER NOT NULL, content BLOB NOT NULL,
        PRIMARY KEY (suite, part))""",
    "INSERT INTO case_ids SELECT id, 0, case_ids FROM suites WHERE case_ids IS NOT NULL",
    "UPDATE suites SET case_ids = NULL",
)
_STEPS = ((_SUITES,), _SINCE_VERSION_2, _SINCE_VERSION_3)


def migrate(db: Connection, version: int) -> None:
    """Within the caller's transaction. Version 0 is an empty file."""
    for statement in chain.from_iterable(_STEPS[version:]):
        db.execute(statement)
    if version == 1:
        for (suite,) in db.execute("SELECT id FROM suites").fetchall():
            _cases_to_runs(db, suite)
        db.execute("DROP TABLE cases")
    db.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")


def _cases_to_runs(db: Connection, suite: int) -> None:
    """Version 1 had a row for each case, with its latest samples as JSON."""
    by_run: dict[str, dict[str, Sample]] = {}
    written_s: dict[str, float] = {}
    cases = "SELECT id, written_epoch_s, samples FROM cases WHERE suite = ? ORDER BY 2, rowid"
    for case_id, written_epoch_s, samples in db.execute(cases, (suite,)):
        for fields in json.loads(samples):
            sample = Sample(*fields)
            by_run.setdefault(sample.run_id, {})[case_id] = sample
            written_s[sample.run_id] = written_epoch_s
    table = Table(db, suite)
    for run_id, own in by_run.items():
        table.add(Run(run_id, next(iter(own.values())).at_epoch_s), own.items(), written_s[run_id])
    table.save()
