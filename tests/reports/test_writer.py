"""The whole set of reports, and those that are neither a verdict nor the page."""

import csv
import json
import os
import resource
import signal
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import pytest
from commands import npuflow
from staged_runs import StagedRun, planned, play, random_cases

from npuflow.files.removal import remove
from npuflow.history.timing_files import read_timings
from npuflow.records import events as ev
from npuflow.records.events import Stop
from npuflow.records.logs import log_tail
from npuflow.records.outcomes import Ending, Outcome
from npuflow.reports.explanation import explain
from npuflow.reports.markdown import summary_markdown
from npuflow.reports.timeline_svg import COLOURS, timeline_svg
from npuflow.reports.writer import REPORT_FILES, write_reports
from npuflow.scheduling.workload import Estimate
from npuflow.suites.case import Case

REPORTS = set(REPORT_FILES)


def files(folder):
    return {path.name for path in folder.iterdir() if path.is_file()}


def failing(folder, name, output=b"boom\n"):
    run = StagedRun(folder, [planned(name, "br")]).stage(name, "build", 0, 2)
    run.stage(name, "run", 2, 30, Ending.FAILED, card="0", output=output)
    return run.ended(name, 30, Outcome.FAILED, "nonzero rc").finish()


ODD_RUNS = {
    "killed before any stage": lambda run: run,
    "killed as its first stage began": lambda run: run.stage("a", "build", 0, None),
    "stopped before any stage": lambda run: run.finish(Stop("no healthy card", 3), at_s=4),
    "all skipped": lambda run: run.ended("a", 0, Outcome.SKIPPED, "no reason").finish(),
    "done in no time": lambda run: run.stage("a", "build", 0, 0).ended("a", 0).finish(),
    "failed without a stage": lambda run: run.ended("a", 0, Outcome.FAILED, "lost").finish(),
    "could not start": lambda run: (
        run.stage("a", "build", 0, 1, Ending.FAILED, steps=()).ended("a", 1, Outcome.FAILED)
    ).finish(),
    "unexpected pass": lambda run: run.stage("a", "build", 0, 1).ended("a", 1, Outcome.XPASSED),
    "waited for memory": lambda run: run.stage("a", "build", 1, 2).add(
        ev.Spilled(at_s=1, start_s=0, case="a", asked_bytes=5, in_use_bytes=9),
        ev.Notice(at_s=1, message="the server went away"),
    ),
}


@pytest.mark.parametrize("cards", [(), ("hostA/0", "hostB/0")])
@pytest.mark.parametrize("name", ODD_RUNS)
def test_every_report_is_written_however_little_happened(tmp_path, name, cards):
    cases = [planned("a", estimate=Estimate(1, 1, 1))]
    record = ODD_RUNS[name](StagedRun(tmp_path, cases, cards=cards, predicted_s=3.0)).record()
    write_reports(record)
    assert files(tmp_path) == REPORTS
    report = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert [card["card"] for card in report["health"]["cards"]] == list(cards)
    assert "traceEvents" in json.loads((tmp_path / "trace.json").read_text())
    ElementTree.parse(tmp_path / "timeline.svg")
    junit = ElementTree.parse(tmp_path / "junit.xml")
    assert bool(junit.findall(".//error") + junit.findall(".//failure")) == bool(record.exit_code)


def test_a_write_that_fails_halfway_keeps_the_old_report_and_leaves_no_draft(tmp_path):
    record = failing(tmp_path, "a").record()
    (tmp_path / "report.html").write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            write_reports(record)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert files(tmp_path) == REPORTS
    assert (tmp_path / "report.html").read_text() == "old"


def test_whatever_a_case_left_under_the_name_of_a_report_is_replaced(tmp_path):
    folder, outside = tmp_path / "out", tmp_path / "outside"
    (folder / "junit.xml" / "inner").mkdir(parents=True)
    outside.write_text("mine")
    (folder / "report.json").symlink_to(outside)
    os.mkfifo(folder / "summary.md")
    write_reports(failing(folder, "a").record())
    assert files(folder) == REPORTS and outside.read_text() == "mine"


def test_a_deep_and_read_only_tree_is_removed_and_no_link_is_followed(tmp_path, monkeypatch):
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept" / "file").touch()
    monkeypatch.chdir(tmp_path)
    for _ in range(1500):
        Path("work").mkdir()
        os.chdir("work")
    Path("link").symlink_to(tmp_path / "kept")
    Path().chmod(0)
    os.chdir(tmp_path)
    remove(tmp_path / "work")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "kept"]


@pytest.mark.slow
def test_the_report_command_rebuilds_a_killed_run_with_a_torn_journal(tmp_path):
    run = StagedRun(tmp_path, [planned("a", "b"), planned("b", "b")])
    run.stage("a", "build", 0, 1).ended("a", 1).save()
    with (tmp_path / "journal.jsonl").open("a") as journal:
        journal.write('{"event": "stage_sta')
    done = npuflow("report", ".", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines()[0].endswith("1 not run, 1 passed.")
    assert files(tmp_path) >= REPORTS
    assert Path(json.loads((tmp_path / "report.json").read_text())["results"][0]["log_file"]).root


@pytest.mark.slow
def test_the_report_command_names_what_it_misses(tmp_path):
    done = npuflow("report", tmp_path)
    assert done.returncode == 2
    assert "journal.jsonl" in done.stderr


@pytest.mark.parametrize(
    ("content", "lines", "tail"),
    [
        (b"1\n2\n3\n\n\n", 2, "2\n3"),
        (b"1\n2", 0, ""),
        (b"a\r\nb\r\n", 5, "a\nb"),
        (b" 10%\r 50%\r100%\ndone", 5, "100%\ndone"),
        (b"\x1b[1;31mred\x1b[0m \x1b]0;title\x07\x1b(B\x00\x08\xc2\x9b\tend", 5, "red \tend"),
        (b"caf\xe9 \xe4\xb8\xad", 5, "caf\ufffd 中"),
    ],
)
def test_a_log_tail_is_what_a_terminal_would_show(tmp_path, content, lines, tail):
    (tmp_path / "log").write_bytes(content)
    assert log_tail(tmp_path / "log", lines) == tail


def test_a_log_tail_is_short_if_the_line_is_long_and_empty_if_there_is_no_log(tmp_path):
    assert log_tail(tmp_path / "log") == ""
    (tmp_path / "log").write_bytes(b"x" * 10**6 + b"end")
    assert log_tail(tmp_path / "log")[-3:] == "end"
    assert len(log_tail(tmp_path / "log")) < 1100


@pytest.mark.parametrize("name", ["=cmd|' /C calc'!A0", "-1+1", "@sum", "+x"])
def test_timings_are_inert_in_a_spreadsheet_and_read_back_without_the_failed_stage(tmp_path, name):
    write_reports(failing(tmp_path, name).record())
    with (tmp_path / "timings.tsv").open(newline="") as file:
        (row,) = csv.DictReader(file, delimiter="\t")
    assert (row["example"], row["build_s"], row["run_s"]) == (f"'{name}", "2.000", "")
    for source in ("timings.tsv", "report.json"):
        estimate = read_timings(tmp_path / source, [Case(name, tmp_path)])[name]
        assert (estimate.build_s, estimate.run_s) == (2, 0)


def test_names_and_logs_stay_text_in_markdown(tmp_path):
    markdown_it = pytest.importorskip("markdown_it")
    name = "a|b *c* <img src=x> [d](e) `f` &amp; ~~g~~"
    record = failing(tmp_path, name, b"```\n# <script>\n````\n").record()
    parser = markdown_it.MarkdownIt("commonmark").enable(["table", "strikethrough"])
    page = ElementTree.fromstring(
        f"<p>{parser.render(summary_markdown(record, explain(record)))}</p>"
    )
    assert page.findtext(".//ol/li") == f"{name} failed: ````"
    assert page.findtext(".//pre/code") == "```\n# <script>\n````\n"
    assert not {element.tag for element in page.iter()} & {"img", "a", "em", "s", "script", "h1"}


def test_names_stay_text_in_the_picture(tmp_path):
    name = "</title><script>&"
    record = failing(tmp_path, name).record()
    picture = ElementTree.fromstring(timeline_svg(record, explain(record)))
    assert name in [element.text for element in picture.iter("{http://www.w3.org/2000/svg}title")]


@pytest.mark.slow
def test_the_summary_and_the_picture_stay_small_for_a_large_bad_run(tmp_path):
    cases = random_cases(3000, seed=1, edges=0)
    run = play(StagedRun(tmp_path, cases, cards=tuple("01234567"), jobs=80), seed=1, failing=0.2)
    record = run.finish(Stop("stopped by SIGINT", 130)).record()
    explanation = explain(record)
    assert len(record.failures) > 500
    assert len(summary_markdown(record, explanation)) < 20_000
    picture = timeline_svg(record, explanation)
    assert len(picture) < 250_000
    assert COLOURS["failed"] in picture
    assert "16 more lanes" in picture


def test_the_trace_fills_each_card_track_without_gap_or_overlap(tmp_path):
    run = play(StagedRun(tmp_path, random_cases(30, seed=1), cards=("0", "1"), jobs=3), seed=1)
    write_reports(run.record())
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {e["args"]["name"]: e["tid"] for e in events if e["name"] == "thread_name"}
    slices = [event for event in events if event["ph"] == "X"]
    stages = [stage for case in run.record().cases.values() for stage in case.stages]
    assert sum(event["cat"] != "idle" for event in slices) == len(stages)
    for card in ("card 0", "card 1"):
        own = sorted((e["ts"], e["dur"]) for e in slices if e["tid"] == tracks[card])
        assert own[0][0] == 0
        assert all(ts + dur == next_ts for (ts, dur), (next_ts, _) in pairwise(own))


def test_the_short_way_for_quiet_passes_gives_what_the_long_way_does(tmp_path, monkeypatch):
    names = ["plain", 'it\'s <a> & "b"', "-1", "矩阵", "tab\there", "bad\udcff"]
    cases = [planned(name, "r", tags=("x",), chosen_because="new") for name in names]
    run = StagedRun(tmp_path, [*cases, planned("last", "r", needs=("plain",), cards=0)])
    for at_s, case in enumerate(run.start.cases):
        place = {"card": "0" if case.cards else None, "device_memory_bytes": at_s}
        run.ran(case.id, at_s, at_s + 0.5, logged=False, **place)

    def written():
        write_reports(run.finish().record())
        junit = [test.attrib for test in ElementTree.parse(tmp_path / "junit.xml").iter("testcase")]
        report = json.loads((tmp_path / "report.json").read_text())
        return junit, report, (tmp_path / "timings.tsv").read_text()

    short = written()
    assert (tmp_path / "junit.xml").read_text().count("<system-out>") == 2
    monkeypatch.setattr("npuflow.reports.results.is_quiet", lambda _: False)
    monkeypatch.setattr("npuflow.reports.tables.is_quiet", lambda _: False)
    assert written() == short
