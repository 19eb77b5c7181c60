"""JUnit files and metrics from inside a case, through the real command."""

import json

import pytest
from commands import npuflow, results_of, write_suite

from npuflow.records.journal import read_record
from npuflow.runner.execution.baseline import read_baseline
from npuflow.suites.errors import InputError

pytestmark = pytest.mark.slow

PASS = '<testcase name="a"/>'
FAIL = '<testcase name="b"><failure message="wrong sum"/></testcase>'
SKIP = '<testcase name="c"><skipped/></testcase>'


def writes(tests, path="$NPUFLOW_JUNIT"):
    return f"""echo '<testsuite>{tests}</testsuite>' > "{path}\""""


@pytest.fixture(scope="module")
def inner(tmp_path_factory, own_environment):
    folder = tmp_path_factory.mktemp("inner")
    (folder / "old.xml").write_text(f"<testsuite>{PASS}</testsuite>")
    (folder / "out-1.xml").write_text(f"<testsuite>{FAIL}</testsuite>")
    retried = f"test -e once || {{ touch once; {writes(PASS, 'retried.xml')}; exit 1; }}"
    cases = {
        "passes": {"run": writes(PASS + SKIP)},
        "hides": {"run": writes(PASS + FAIL), "verify": "true"},
        "overwrites": {"run": [writes(FAIL), writes(PASS)]},
        "all skipped": {"run": writes(SKIP), "verify": "true"},
        "skipped then passes": {"run": writes(SKIP), "verify": writes(PASS)},
        "declared": {"run": writes(PASS, "out-2.xml"), "junit": "out-*.xml"},
        "by variable": {"run": writes(FAIL, "$v.xml"), "junit": "$v.xml", "env": {"v": "x[1]"}},
        "stale": {"run": "true", "junit": "old.xml"},
        "retried": {"run": retried, "junit": "retried.xml", "retries": 1},
        "missing": {"run": "true", "junit": "none/*.xml"},
        "broken": {"run": 'echo "<testsuite" > "$NPUFLOW_JUNIT"'},
        "fifo": {"run": 'mkfifo "$NPUFLOW_JUNIT"'},
        "huge": {"run": 'truncate -s 1G "$NPUFLOW_JUNIT"'},
        "skips": {"run": 'touch "$NPUFLOW_JUNIT" "$NPUFLOW_METRICS"; exit 77'},
        "skips after bad metrics": {
            "run": f'touch "$NPUFLOW_METRICS"; {writes(FAIL, "m.xml")}; exit 77',
            "junit": "m.xml",
        },
        "skips after a bad step": {"run": ['touch "$NPUFLOW_JUNIT"', f"{writes(FAIL)}; exit 77"]},
        "skips after a bad file": {
            "run": f"touch s1.xml; {writes(FAIL, 's2.xml')}; exit 77",
            "junit": "s?.xml",
        },
        "crashes": {"run": f"touch c1.xml; {writes(FAIL, 'c2.xml')}; exit 1", "junit": "c?.xml"},
    }
    listed = [{"name": name, **keys} for name, keys in cases.items()]
    arguments = write_suite(folder, listed, skip_exit_codes=[77])
    return npuflow(*arguments, "--no-prefect", env=own_environment), results_of(folder), folder


@pytest.mark.parametrize(
    ("name", "status", "cause"),
    [
        ("passes", "PASS", ""),
        ("hides", "FAIL", '1 of its 2 tests failed: "b"'),
        ("overwrites", "FAIL", '"b"'),
        ("all skipped", "SKIP", "every test inside it was skipped"),
        ("skipped then passes", "PASS", ""),
        ("declared", "PASS", ""),
        ("by variable", "FAIL", '"b"'),
        ("stale", "FAIL", "is from an earlier run"),
        ("retried", "FAIL", "is from an earlier run"),
        ("missing", "FAIL", 'no JUnit file that matches "none/*.xml"'),
        ("broken", "FAIL", "not well-formed"),
        ("fifo", "FAIL", "not a plain file"),
        ("huge", "FAIL", "larger than 32 MiB"),
        ("skips", "SKIP", "exit 77"),
        ("skips after bad metrics", "FAIL", '"b"'),
        ("skips after a bad step", "FAIL", '"b"'),
        ("skips after a bad file", "FAIL", '"b"'),
    ],
)
def test_the_tests_inside_a_case_decide_its_verdict(inner, name, status, cause):
    result = inner[1][name]
    assert result["status"] == status
    assert cause in result["reason"] + result["detail"]


def test_a_broken_file_does_not_lose_the_tests_of_the_others(inner):
    assert [test["name"] for test in inner[1]["crashes"]["tests"]] == ["b"]


def test_inner_tests_are_shown_everywhere(inner):
    done, results, folder = inner
    tests = [(test["name"], test["status"]) for test in results["hides"]["tests"]]
    assert tests == [("a", "PASS"), ("b", "FAIL")]
    for text in (
        done.stdout,
        *((folder / "out" / n).read_text() for n in ("junit.xml", "report.html")),
    ):
        assert "wrong sum" in text


def test_a_number_that_is_worse_than_its_baseline_twice_fails_its_case(tmp_path):
    def case(name, rule="lower"):
        take = f"head -1 {name} > $NPUFLOW_METRICS; sed -i 1d {name}"
        rules = {"t": {"better": rule, "tolerance": "5%"}}
        # Three failures in a row on a card would have their cases run again, to test the card.
        cards = int(name in ("same", "slower", "noisy"))
        return {"name": name, "run": take, "metrics": rules, "cards": cards}

    def run(**values):
        for name, texts in values.items():
            (tmp_path / name).write_text("".join(f'{{"t": {text}}}\n' for text in texts))
        done = npuflow(*arguments, "--no-prefect")
        return done, {name: result["outcome"] for name, result in results_of(tmp_path).items()}

    names = ("same", "slower", "noisy", "nan", "text")
    arguments = write_suite(tmp_path, [*map(case, names), case("rate", "higher")])
    first, outcomes = run(**dict.fromkeys((*names, "rate"), (100,)))
    assert set(outcomes.values()) == {"passed"} and "has no baseline" in first.stderr
    assert results_of(tmp_path)["same"]["metrics"] == {"t": 100}
    assert npuflow("baseline", tmp_path, "--from", tmp_path / "out").returncode == 0

    _, outcomes = run(
        same=[105], slower=[106, 107], noisy=[200, 100], nan=["NaN"], text=['"1"'], rate=[94, 94]
    )
    assert outcomes == dict.fromkeys(outcomes, "failed") | {"same": "passed", "noisy": "passed"}
    slower = read_record(tmp_path / "out").cases["slower"]
    assert len(slower.attempts) == 2
    assert slower.stages[-1].detail.startswith("t is 107, 7.0% worse than its baseline of 100")

    assert npuflow("baseline", tmp_path, "--from", tmp_path / "out").returncode == 0
    pinned = json.loads((tmp_path / "npuflow-baseline.json").read_text())["card_kinds"]["host"]
    assert (pinned["slower"], pinned["nan"]) == ({"t": 107}, {"t": 100})


def test_a_declared_metric_that_is_missing_fails_and_a_broken_baseline_is_refused(tmp_path):
    rule = {"t": {"better": "lower", "tolerance": 0.1}}
    arguments = write_suite(tmp_path, [{"name": "a", "run": "true", "metrics": rule}])
    assert npuflow(*arguments, "--no-prefect").returncode == 1
    assert 'its metric "t" is not in' in results_of(tmp_path)["a"]["detail"]
    (tmp_path / "npuflow-baseline.json").write_text("<<<<<<< HEAD")
    done = npuflow(*arguments, "--no-prefect")
    assert done.returncode == 2 and "npuflow-baseline.json:1: is not JSON" in done.stderr


def test_only_a_later_version_of_the_baseline_asks_for_an_upgrade(tmp_path):
    path = tmp_path / "npuflow-baseline.json"
    path.write_text('{"version": "1", "card_kinds": {"host": {"a": {"t": "1.5"}}}}')
    assert read_baseline(path).card_kinds == {"host": {"a": {"t": 1.5}}}
    path.write_text('{"version": 3, "other": {}}')
    with pytest.raises(InputError, match="Upgrade npuflow"):
        read_baseline(path)


def test_pinning_a_run_of_the_builds_alone_keeps_the_numbers_of_the_other_stages(tmp_path):
    case = {"name": "a", "build": """echo '{"size": 2}' > $NPUFLOW_METRICS""", "run": "true"}
    path = tmp_path / "npuflow-baseline.json"
    path.write_text('{"version": 1, "card_kinds": {"host": {"a": {"size": 1, "t": 5}}}}')

    def pinned(*flags):
        npuflow(*write_suite(tmp_path, [case]), "--no-prefect", *flags)
        assert npuflow("baseline", tmp_path, "--from", tmp_path / "out").returncode == 0
        return read_baseline(path).card_kinds["host"]["a"]

    assert pinned("--stages", "build") == {"size": 2, "t": 5}
    assert pinned() == {"size": 2}
