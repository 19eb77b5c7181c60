import json
from pathlib import Path

import pytest
from staged_runs import StagedRun, planned

from npuflow.history import timing_files
from npuflow.history.estimates import PartialEstimate, fill_estimates
from npuflow.history.timing_files import read_timings
from npuflow.records.outcomes import Ending, Outcome
from npuflow.reports.explanation import explain
from npuflow.reports.writer import write_reports
from npuflow.scheduling.workload import Estimate
from npuflow.suites.case import Case, Variant
from npuflow.suites.errors import InputError

HEADER = "example\tbuild_s\trun_s\tverify_s\n"
TABLE = HEADER + "add\t2.076\t0.5\t0.014\nmül\t1098.473\t3\t\n"
TIMES = {"add": Estimate(2.076, 0.5, 0.014), "mül": Estimate(1098.473, 3, 0)}


def suite(*names, **fields):
    return [Case(name, Path(), **fields) for name in names]


@pytest.fixture
def read(tmp_path):
    def read(content, cases=None, name="timings.tsv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_timings(tmp_path / name, cases or suite("add", "mül"))

    return read


def report(*steps, **fields):
    listed = [{"kind": kind, "duration_s": seconds} for kind, seconds in steps]
    return json.dumps({"results": [{"example": "add", "status": "PASS", "steps": listed} | fields]})


@pytest.mark.parametrize(
    "saved",
    [
        TABLE,
        TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
        TABLE.encode("utf-16"),
        TABLE.replace("\t", ","),
        TABLE.replace("\t", ";").replace(".", ","),
        TABLE.replace(".", ",").replace("1098", "1.098"),
        TABLE.replace("1098.473", '"1,098.473"').replace("\t", ","),
        "Last night, 910B\n\n" + TABLE.replace("\nm", "\n\t\t\t\nm") + "\n",
        TABLE.replace(HEADER, " Example \tBuild (s)\tRUN_S\tVerify s\n"),
        TABLE + TABLE,
    ],
)
def test_a_table_that_went_through_a_spreadsheet_reads_the_same(read, saved):
    assert read(saved) == TIMES


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (HEADER + "add\t-1\t1\t1\n", r":2: build_s is '-1', which is negative"),
        (HEADER + "add\t1\tnan\t1\n", "run_s is 'nan', which is not a finite time"),
        (HEADER + "add\t1\t1\tinf\n", "not a finite time"),
        (HEADER + "add\t1\tfast\t1\n", "not a number"),
        (HEADER + "add\t2,076\t1\t1\n", "decimals or thousands"),
        (HEADER + "add\t2.5\t1,5\t1\n", "one decimal mark throughout"),
        (HEADER + "sub\t1\t1\t1\n", "match no case of the suite: it has 'sub'"),
        (HEADER, "no rows"),
        ("example,build_s,run_s,verify_s\nadd,1,5,2,5,3\n", "more cells than the header"),
        ("example\tbuild_s\trun_s\nadd\t1\t1\n", "verify_s is missing"),
        ("example\tsteps\nadd\tbuild=3\n", "is not a step"),
        ("example\tsteps\nadd\tbuild:-3s\n", "negative"),
        ("", "neither a report.json nor a table"),
        (report(("run", -2)), r"results.0.steps.0.duration_s is -2, which is negative"),
        (report(("run", float("nan"))), "finite"),
        (report(("run", 1))[:-9], "Invalid JSON"),
        ('{"results": ' + "[" * 5000, "Invalid JSON"),
        ('{"schema_version": 2, "results": []}', "Upgrade npuflow"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_bad_file_is_refused_with_its_cause(read, content, cause):
    with pytest.raises(InputError, match=cause):
        read(content)


def test_a_missing_file_an_empty_folder_and_a_huge_file_are_refused(read, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="No such file"):
        read_timings(tmp_path / "absent.tsv", suite("add"))
    with pytest.raises(InputError, match=r"has no report\.json"):
        read_timings(tmp_path, suite("add"))
    monkeypatch.setattr(timing_files, "MAX_FILE_BYTES", 20)
    with pytest.raises(InputError, match="at most"):
        read(TABLE)


@pytest.mark.parametrize(
    "table",
    [
        "example\tbuild_s\trun_s\tverify_s\tnpu_wait_s\nadd\t3\t7\t1\t5\n",
        "example\tduration_s\tsteps\nadd\t11\tclean:1s; build:2s; run:2s/npu/wait=5s; verify:1s\n",
        "example\tduration_s\tsteps\n"
        "add\t11\tcmake:1s; make:1s; gen_data:1s; shell:7s/npu/wait=5s; shell:1s\n",
    ],
)
def test_the_wait_for_a_card_is_no_part_of_the_run(read, table):
    assert read(table) == {"add": Estimate(3, 2, 1)}


def test_a_case_that_failed_teaches_only_a_build_that_passed(read):
    steps = ("clean", 1), ("build", 2), ("run", 120), ("verify", 1)
    assert read(report(*steps)) == {"add": Estimate(3, 120, 1)}
    assert read(report(*steps, status="FAIL", outcome="xpassed"))["add"].run_s == 120
    assert read(report(*steps, status="FAIL")) == {"add": PartialEstimate(3)}
    assert read(report(*steps[:3], status="FAIL")) == {"add": PartialEstimate(3)}
    assert read(report(*steps[:2], status="SKIP", outcome="xfailed")) == {}


def test_rows_go_to_their_variant_or_else_to_every_variant(read):
    cases = [Case("add", Path(), variant=Variant("a", mode)) for mode in ("npu", "cpu", "sim")]
    rows = ["add\ta\tnpu\trun:1s", "add\ta\tcpu\trun:9s", "gone\ta\tnpu\trun:4s"]
    timings = read("\n".join(["example\tarch\tmode\tsteps", *rows]), cases)
    runs_s = {key: estimate.run_s for key, estimate in timings.items()}
    assert runs_s == {"add [a npu]": 1, "add [a cpu]": 9, "add [a sim]": 5, "gone": 4}


def test_a_name_that_was_guarded_against_formulas_still_matches(read):
    assert read(HEADER + "'=x\t1\t2\t3\n", suite("=x")) == {"=x": Estimate(1, 2, 3)}


def test_a_run_folder_gives_the_reports_of_all_its_cards(tmp_path):
    for card, name in enumerate(["add", "mül"]):
        results = tmp_path / f"full_card{card}" / "results"
        results.mkdir(parents=True)
        (results / "report.json").write_text(report(("run", card + 1), example=name))
    assert read_timings(tmp_path, suite("add")) == {"add": Estimate(0, 1), "mül": Estimate(0, 2)}


@pytest.mark.parametrize("name", ["report.json", "timings.tsv"])
def test_our_own_reports_read_back(tmp_path, name):
    run = StagedRun(tmp_path, [planned("hangs"), planned("waits", "r")])
    run.stage("hangs", "build", 0, 1).stage("hangs", "run", 1, 3, Ending.TIMED_OUT, card="0")
    run.ended("hangs", 3, Outcome.TIMED_OUT)
    run.stage("waits", "run", 3, 8, card="0").ended("waits", 8)
    record = run.finish().record()
    write_reports(record, explain(record))
    timings = read_timings(tmp_path / name, suite("hangs", "waits"))
    assert timings == {"hangs": PartialEstimate(1), "waits": Estimate(0, 5, 0)}


def test_presmokes_table_and_report_agree(shared_data):
    outputs = shared_data / "presmoke" / "outputs"
    table = read_timings(outputs / "ALL_CASE_TIMINGS.tsv", suite("intro/add"))
    whole = read_timings(outputs, suite("intro/add"))
    assert table["matrix/matmul_big"] == Estimate(1.607, 0.847, 0.529)
    assert table.keys() == whole.keys()
    for name, estimate in table.items():
        assert whole[name].run_s == pytest.approx(estimate.run_s, abs=0.001)


def test_the_hang_of_a_real_night_and_the_wait_behind_it_teach_nothing(shared_data):
    name = "01_simd_cpp_api/02_features/03_basic_api/06_sync_control/task_sync"
    timings = read_timings(shared_data / "presmoke" / "timings_910b_2026-06-03.tsv", suite(name))
    assert timings[name].run_s == 2.865
    assert max(estimate.run_s for estimate in timings.values()) < 100


def test_a_new_case_borrows_from_its_siblings_or_else_takes_the_median():
    cases = suite("m1", "m2", "m3", family="m") + suite("new", "broken", "no_verify")
    known = {
        "m1": Estimate(10, 1, 1),
        "m2": Estimate(20, 3, 1),
        "broken": PartialEstimate(1),
        "no_verify": Estimate(2, 8),
        "not_selected": Estimate(3, 9, 4),
    }
    filled = fill_estimates(cases, known)
    assert filled["m3"] == Estimate(15, 2, 1)
    assert filled["new"] == Estimate(3, 5.5, 1)
    assert filled["broken"] == Estimate(1, 5.5, 1)
    assert filled["no_verify"] == Estimate(2, 8)
    assert fill_estimates(cases, {}) == {}
