import json
import os

import pytest
from commands import npuflow

pytestmark = pytest.mark.slow

SECONDS = {
    "app": (2, 1, 1),
    "[bold]lib #1": (6, 1, 1),
    "x": (1, 4, 0),
    "y": (1, 4, 0),
    "z": (1, 4, 0),
}
LIB = "[bold]lib #1"


def write_suite(folder, seconds, **extras):
    stages = dict.fromkeys(("build", "run", "verify"), "touch started")
    cases = [{"name": name, **stages, **extras.get(name, {})} for name in seconds]
    (folder / "npuflow.yaml").write_text(json.dumps({"name": "demo", "cases": cases}))
    rows = [("example", "build_s", "run_s", "verify_s"), *((n, *s) for n, s in seconds.items())]
    (folder / "timings.tsv").write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))


@pytest.fixture
def plan(tmp_path):
    write_suite(tmp_path, SECONDS, app={"needs": [LIB]})

    def call(*args, timed=True, **options):
        timings = ("--schedule-report", "timings.tsv") if timed else ()
        machine = ("--device", "ascend", "--cards", "5", "--jobs", "2", "--no-history")
        return npuflow("plan", ".", *machine, *timings, *args, cwd=tmp_path, **options)

    return call


def test_json_holds_the_order_and_one_row_for_each_stage(plan, tmp_path):
    document = json.loads(plan("--json", "--batch", "off").stdout)
    assert sorted(document["order"]) == sorted(SECONDS)
    assert (document["makespan_s"], document["lower_bound_s"]) == (16, 15)
    assert (document["bound_resource"], document["tasks"]) == ("cards", 15)
    rows = {(row["case"], row["stage"]): row for row in document["timeline"]}
    assert len(rows) == len(document["timeline"]) == 15
    assert rows["app", "build"]["start_s"] >= rows[LIB, "verify"]["end_s"]
    assert {(stage, row["card"]) for (_, stage), row in rows.items()} == {
        ("build", None),
        ("run", "5"),
        ("verify", None),
    }
    assert not (tmp_path / "started").exists()


def test_the_plain_view_names_the_bound_and_what_would_lift_it(plan):
    lines = [" ".join(line.split()) for line in plan("--compare", "--what-if").stdout.splitlines()]
    assert "Lower bound 15.0 s, set by the cards" in lines
    assert any(line.startswith("auto 16.0 s 6.7% 2.0 s") for line in lines)
    assert "2 more cards and 4 more jobs 12.0 s 4.0 s (25%) the longest chain" in lines
    assert any(line.startswith("First builds") and LIB in line for line in lines)


def test_compare_lists_fixed_only_when_there_is_a_schedule_file(plan, tmp_path):
    (tmp_path / "order.txt").write_text("z\n")
    without, with_file = (
        {row["strategy"]: row for row in json.loads(plan(*args).stdout)["compare"]}
        for args in (["--json", "--compare"], ["--json", "--compare", "--schedule-file=order.txt"])
    )
    assert (len(without), with_file.keys() - without.keys()) == (5, {"fixed"})
    assert without["default"]["violation_s"] == 6
    assert without["default"]["card_idle_s"] == without["default"]["makespan_s"] - 14


def test_an_exported_order_is_followed_by_a_strict_fixed_schedule(plan, tmp_path):
    exported = json.loads(plan("--json", "--export-schedule", "order.txt").stdout)
    fixed = ("--schedule", "fixed", "--schedule-file", "order.txt", "--strict-schedule")
    assert json.loads(plan("--json", *fixed).stdout)["order"] == exported["order"]

    with (tmp_path / "order.txt").open("a") as file:
        file.write("gone\n")
    refused = plan(*fixed)
    assert refused.returncode == 2
    assert 'stale (not in the suite): "gone"' in refused.stderr


def test_with_no_timings_no_end_is_predicted_and_prefect_is_not_loaded(plan):
    done = plan("--compare", timed=False, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "unknown, with no timings" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "cyclopts" in imported
    assert not imported & {"prefect", "networkx"}


def test_a_suite_that_uses_no_card_is_planned_with_none(plan, tmp_path):
    write_suite(tmp_path, SECONDS, **{name: {"run": None} for name in SECONDS})
    document = json.loads(plan("--json", "--what-if").stdout)
    assert (document["cards"], document["makespan_s"]) == (0, 7)
    assert {row["cards"] for row in document["what_if"]} == {0}


def test_the_tasks_that_batching_saves_are_told_by_mode(plan, tmp_path):
    write_suite(tmp_path, {f"tiny_{n}": (0.02, 0.02, 0.01) for n in range(100)})
    document = json.loads(plan("--json").stdout)
    assert document["tasks"] < 100
    assert sum(document["tasks_saved_by_mode"].values()) == 300 - document["tasks"]
    assert f"batching saves {document['tasks_saved']} (" in plan().stdout


@pytest.mark.parametrize(
    ("flags", "notice"),
    [
        (["--schedule=fixed", "--schedule-file=empty.txt"], "empty.txt names none of the cases"),
        (["--strict-schedule"], "--strict-schedule has no effect"),
    ],
)
def test_a_schedule_option_that_does_nothing_says_so(plan, tmp_path, flags, notice):
    (tmp_path / "empty.txt").write_text("# to do\n")
    done = plan(*flags)
    assert done.returncode == 0 and notice in done.stderr
