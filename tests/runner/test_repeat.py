import json

import pytest
from commands import npuflow, results_of, write_suite

from npuflow.records.journal import read_record

pytestmark = pytest.mark.slow

# A repeat that saw another's output would fail, as would one that did not see the build's.
FRESH = 'cd "$NPUFLOW_WORK_DIR"; test -e kernel; test ! -e output; touch output'


def run(folder, cases, *flags):
    return npuflow(*write_suite(folder, cases, version=2), "--no-prefect", *flags)


def test_a_case_is_built_once_and_each_repeat_starts_from_that_build(tmp_path):
    cases = [
        {"name": "data", "run": "echo data >> calls"},
        {
            "name": "op",
            "needs": "data",
            "build": 'echo build >> calls; touch "$NPUFLOW_WORK_DIR/kernel"',
            "run": f'echo "run $NPUFLOW_CASE" >> calls; {FRESH}',
            "verify": 'test -e "$NPUFLOW_WORK_DIR/output"',
        },
        {"name": "op user", "needs": "op", "run": 'test -e "$NPUFLOW_WORK_ROOT/op/output"'},
    ]
    done = run(tmp_path, cases, "--filter", "op", "--repeat", "5", "--cards", "0,1")
    assert done.returncode == 0, done.stdout
    assert (tmp_path / "calls").read_text().splitlines() == ["data", "build", *["run op"] * 5]
    assert sorted(path.name for path in (tmp_path / "out" / "work").iterdir()) == ["op", "op~built"]


def test_any_failure_is_red_and_is_not_retried(tmp_path):
    third = "echo >> calls; test $(wc -l < calls) != 3"
    done = run(
        tmp_path, [{"name": "a", "run": third, "retries": 3}], "--repeat", "6", "--cards", "0"
    )
    assert done.returncode == 1
    assert [result["status"] for result in results_of(tmp_path).values()].count("FAIL") == 1
    assert len((tmp_path / "calls").read_text()) == 6
    assert "Failure rate of a: 1 of 6 (17%)\n  card 0: 1 of 6 (17%)" in done.stdout


def test_until_fail_stops_at_the_first_failure_and_keeps_its_files(tmp_path):
    third = 'echo >> calls; touch "$NPUFLOW_WORK_DIR/core"; test $(wc -l < calls) != 3'
    cases = [{"name": "a", "build": "true", "run": third}]
    done = run(tmp_path, cases, "--until-fail", "--repeat", "50", "--cards", "0")
    assert done.returncode == 1
    assert len((tmp_path / "calls").read_text()) == 3
    assert len(list((tmp_path / "out" / "work").glob("a_3~*/core"))) == 1


@pytest.mark.parametrize("flags", [["--resume"], ["--shard", "1/2"]])
def test_repeats_cannot_be_resumed_or_sharded(tmp_path, flags):
    done = run(tmp_path, [{"name": "a", "run": "true"}], "--repeat", "2", *flags)
    assert done.returncode == 2 and "does not work with repeats" in done.stderr


def test_repeating_one_case_does_not_hide_the_other_failures_from_rerun_failed(tmp_path):
    write_suite(tmp_path, [{"name": name, "run": f"test -e {name}-fixed"} for name in "abc"])
    (tmp_path / "c-fixed").touch()

    def names(*flags):
        before = set(tmp_path.glob("npuflow-results/*/report.json"))
        npuflow("run", "--no-prefect", *flags, cwd=tmp_path)
        (report,) = set(tmp_path.glob("npuflow-results/*/report.json")) - before
        return [result["example"] for result in json.loads(report.read_text())["results"]]

    assert names() == ["a", "b", "c"]
    (tmp_path / "a-fixed").touch()
    assert names("--exact-filter", "a") == ["a"]
    assert names("--rerun-failed") == ["b"]


def test_with_max_failures_a_recent_failure_goes_first(tmp_path):
    cases = [{"name": "first", "run": "true"}, {"name": "second", "run": "false"}]

    def order(*flags):
        run(tmp_path, cases, "--cards", "0", *flags)
        return list(read_record(tmp_path / "out").start.order)

    assert order() == ["first", "second"]
    assert order("--max-failures", "1") == ["second", "first"]


def writes(path, inside=""):
    return f"""echo '<testsuite><testcase name="t">{inside}</testcase></testsuite>' > "{path}\""""


def test_what_the_build_reported_counts_for_each_repeat(tmp_path):
    size = {
        "build": """echo '{"size": 20}' > "$NPUFLOW_METRICS\"""",
        "run": "true",
        "metrics": {"size": {"better": "lower", "tolerance": "5%"}},
    }
    cases = {
        "small": size,
        "grown": size,
        "declared": {"build": writes("new.xml"), "run": "true", "junit": "new.xml"},
        "stale": {"build": "true", "run": "true", "junit": "old.xml"},
        "partly skipped": {
            "build": writes("$NPUFLOW_JUNIT", "<skipped/>"),
            "run": writes("$NPUFLOW_JUNIT"),
        },
    }
    pinned = {"version": 1, "card_kinds": {"host": {"small": {"size": 20}, "grown": {"size": 10}}}}
    (tmp_path / "npuflow-baseline.json").write_text(json.dumps(pinned))
    (tmp_path / "old.xml").write_text('<testsuite><testcase name="t"/></testsuite>')
    run(tmp_path, [{"name": name, **keys} for name, keys in cases.items()], "--repeat", "2")
    results = results_of(tmp_path)
    for number in (1, 2):
        passed = {name for name in cases if results[f"{name} #{number}"]["status"] == "PASS"}
        assert passed == {"small", "declared", "partly skipped"}
        assert results[f"grown #{number}"]["reason"] == "worse than its baseline"


def test_a_repeat_cannot_overwrite_the_failed_tests_of_another(tmp_path):
    first_fails = f"if mkdir once; then {writes('r.xml', '<failure/>')}; else {writes('r.xml')}; fi"
    own = "$NPUFLOW_WORK_DIR/own.xml"
    cases = [
        {"name": "shared", "run": first_fails, "verify": "true", "junit": "r.xml", "locks": "r"},
        {"name": "own", "run": writes(own), "junit": own},
    ]
    assert run(tmp_path, cases, "--repeat", "2", "--cards", "0,1").returncode == 1
    recorded = read_record(tmp_path / "out").cases
    assert [case.case.id for case in recorded.values() if case.status != "PASS"] == ["shared #1"]
    assert recorded["shared #2"].case.after == ("shared #1",)
    assert recorded["own #2"].case.after == ()


def test_a_passed_build_does_not_make_skipped_repeats_green(tmp_path):
    done = run(tmp_path, [{"name": "a", "build": "true", "run": "exit 77"}], "--repeat", "2")
    assert done.returncode == 1
    assert "The run is red: no repeat passed." in done.stdout
