import json
import random

import pytest
from commands import npuflow
from presmoke_checkout import Checkout
from real_browser import chromium
from staged_runs import StagedRun, planned

from npuflow.cli.history import history
from npuflow.history.runs import Run
from npuflow.history.samples import Sample
from npuflow.history.store import History
from npuflow.history.suite_identity import suite_key
from npuflow.reports.explanation import explain
from npuflow.reports.writer import write_reports
from npuflow.suites.errors import InputError


@pytest.fixture
def suite(tmp_path):
    cases = "[{name: quick, run: a}, {name: 'slow[red]', run: b}]"
    (tmp_path / "npuflow.yaml").write_text(f"name: kernels\ndevice: host\ncases: {cases}\n")
    (tmp_path / "night.tsv").write_text(
        "example\tbuild_s\trun_s\tverify_s\nquick\t0\t1\t0\nslow[red]\t0\t7\t0\ngone\t0\t99\t0\n"
    )
    return tmp_path


def stored(suite):
    return History(suite_key("kernels", suite / "npuflow.yaml"), "host", pytest.fail)


@pytest.mark.slow
def test_imported_cases_are_listed_slowest_first_and_names_stay_text(suite):
    done = npuflow("history", suite, "--import", suite / "night.tsv")
    assert "imported 2 cases, as timed on host" in done.stdout
    lines = npuflow("history", suite).stdout.splitlines()
    assert [line.split()[:3] for line in lines[2:]] == [
        ["slow[red]", "-", "7.0"],
        ["quick", "-", "1.0"],
    ]


def test_a_file_imported_twice_is_one_run_in_the_past_of_a_case(suite, capsys):
    history(suite, files=[suite / "night.tsv", suite / "night.tsv"])
    history(suite, "quick")
    shown = capsys.readouterr().out
    assert shown.count("passed") == 1
    assert "40.0 s" in shown.splitlines()[-1]


def test_importing_a_run_that_is_already_recorded_does_not_count_it_twice(suite, capsys):
    (suite / "out").mkdir()
    run = StagedRun(suite / "out", [planned("quick", "r")])
    run.stage("quick", "run", 0, 2, card="0").ended("quick", 2).finish().save()
    write_reports(run.record(), explain(run.record()))
    stored(suite).add(run.record())
    before = stored(suite).samples("quick")
    history(suite, files=[suite / "night.tsv"], card_kind="another kind")
    capsys.readouterr()
    history(suite, files=[suite / "out"])
    assert "1 case, as timed on host" in capsys.readouterr().out
    assert len(before) == 1
    assert stored(suite).samples("quick") == before


def test_the_name_of_a_matrix_shows_each_of_its_cases(tmp_path, capsys):
    cases = "[{name: mm, run: a, matrix: {n: [1, 2]}}, {name: mmx, run: b}]"
    (tmp_path / "npuflow.yaml").write_text(f"device: host\ncases: {cases}\n")
    rows = "".join(f"{name}\t0\t1\t0\n" for name in ("mm[n=1]", "mm[n=2]", "mmx"))
    (tmp_path / "night.tsv").write_text(f"example\tbuild_s\trun_s\tverify_s\n{rows}")
    history(tmp_path, files=[tmp_path / "night.tsv"])
    capsys.readouterr()
    history(tmp_path, "mm")
    titles = [line for line in capsys.readouterr().out.splitlines() if " on host" in line]
    assert sorted(titles) == ["mm[n=1] on host", "mm[n=2] on host"]


def test_one_bad_file_imports_nothing(suite):
    with pytest.raises(InputError, match="No such file"):
        history(suite, files=[suite / "night.tsv", suite / "absent.tsv"])
    assert stored(suite).past() == {}


def test_an_unknown_case_or_kind_names_the_known_ones(suite):
    history(suite, files=[suite / "night.tsv"])
    with pytest.raises(InputError, match='Did you mean "quick"'):
        history(suite, "quik")
    with pytest.raises(InputError, match='only on "host"'):
        history(suite, card_kind="Ascend 910B4")


def test_without_a_suite_the_recorded_ones_are_listed(suite, capsys):
    history()
    assert "No run has been recorded" in capsys.readouterr().out
    history(suite, files=[suite / "night.tsv"], card_kind="Ascend 910B4")
    history()
    assert "Ascend 910B4      2" in capsys.readouterr().out


def cases_of(capsys, *arguments, **flags):
    capsys.readouterr()
    history(*arguments, as_json=True, **flags)
    return {case["name"]: case for case in json.loads(capsys.readouterr().out)["cases"]}


def add_night(store, number, outcomes, branch="main", metrics=None):
    run = Run(str(number), 86_400 * number, f"{number:040x}"[::-1], branch, wall_s=60, card_use=0.5)
    samples = {
        name: Sample(run.run_id, 0, outcome, (None, number if outcome != "failed" else None, None))
        for name, outcome in outcomes.items()
    }
    store.add_run(run, {name: s._replace(metrics=metrics) for name, s in samples.items()}, "host")


def test_json_has_no_cases_before_the_first_run_and_an_unknown_branch_is_refused(suite, capsys):
    assert cases_of(capsys, suite) == {}
    add_night(stored(suite), 1, {"quick": "passed"})
    with pytest.raises(InputError, match='has run on "main"'):
        history(suite, branch="mian")


def test_the_tests_of_other_tools_are_found_without_being_listed(tmp_path, capsys):
    alone, entry = tmp_path / "alone", tmp_path / "entry"
    for folder in (alone, entry):
        folder.mkdir()
    add_night(History(suite_key("pytest", alone), "host", pytest.fail), 1, {"t.py::a": "failed"})
    assert cases_of(capsys, alone)["t.py::a"]["failures"] == 1
    (entry / "npuflow.yaml").write_text("cases: [{name: unit, pytest: {python: absent}}]")
    rows = "example\tbuild_s\trun_s\tverify_s\nunit/t.py::a\t\t3\t\ngone\t\t1\t\n"
    (entry / "night.tsv").write_text(rows)
    imported = cases_of(capsys, entry, "unit", files=[entry / "night.tsv"], card_kind="host")
    assert {name: case["run_s"] for name, case in imported.items()} == {"unit/t.py::a": 3}


def test_an_import_can_name_the_arch_of_a_presmoke_tree(tmp_path, capsys):
    tree = Checkout(tmp_path, {"ops/add": {"run": "true"}})
    table = tree.write("night.tsv", "example\tbuild_s\trun_s\tverify_s\nops/add\t1\t2\t3\n")
    imported = cases_of(capsys, tree.root, files=[table], arch="dav-3510", card_kind="Ascend 950")
    assert list(imported) == ["ops/add [dav-3510 npu]"]


@pytest.mark.slow
def test_the_page_shows_troubles_first_plots_a_case_and_keeps_names_as_text(suite):
    hostile = "</script><img src=x onerror=document.title='run'><!--"
    for number in (1, 2, 3):
        outcomes = {"quick": "passed", hostile: "passed" if number == 1 else "failed"}
        add_night(stored(suite), number, outcomes, metrics={"<b>us": 10.0 * number})
    add_night(stored(suite), 4, {"quick": "failed"}, branch="side")
    history(suite, html=suite / "history.html")
    with chromium() as browser:
        page, trouble = browser.new_page(), []
        page.on("pageerror", lambda error: trouble.append(error))
        page.on(
            "request", lambda request: request.url.startswith("file:") or trouble.append(request)
        )
        page.goto((suite / "history.html").as_uri())
        assert page.inner_text("#totals") == "3 runs of 2 cases: 1 failing, 0 flaky."
        name, now = page.locator("summary span").all_inner_texts()[:2]
        assert (name, now.splitlines()[0]) == (hostile, "failing since 2000000000")
        page.fill("#search", "QUICK")
        page.press("summary", "Enter")
        page.wait_for_selector("details figure")
        assert page.locator("figcaption").all_inner_texts() == [
            *("Duration of the run · last 1 min", "Card use · last 50%", "Failed cases · last 1"),
            *("Duration · last 3.0 s", "<b>us · last 30"),
        ]
        assert not trouble and page.title() != "run"


def commit(night):
    return f"{night:02}" * 20


def twenty_nights(store):
    noise = random.Random(1)
    for night in range(1, 21):
        outcomes = dict.fromkeys(["steady", "slows", "drifts"], "passed") | {
            "breaks": "failed" if night >= 19 else "passed",
            "broke long ago": "failed" if night >= 3 else "passed",
            "turns flaky": "flaky" if night in (15, 18) else "passed",
            "is blocked": "blocked" if night == 20 else "passed",
            "is skipped": "skipped" if night == 20 else "failed",
        }
        if night < 20:
            outcomes["is removed"] = "failed"
        samples = {}
        for name, outcome in outcomes.items():
            is_slow = (name == "slows" and night >= 17) or (name == "steady" and night == 12)
            run_s = noise.uniform(4.8, 5.2) * (2 if is_slow else 1)
            latency = noise.uniform(99, 101) + (8 * max(0, night - 13) if name == "drifts" else 0)
            seconds = (None, run_s if outcome == "passed" else None, None)
            metrics = {"latency_us": latency} if outcome == "passed" else None
            samples[name] = Sample(str(night), 0, outcome, seconds, metrics=metrics)
        run = Run(str(night), 86_400 * night, commit(night), "main", wall_s=60, card_use=0.5)
        store.add_run(run, samples, "host")


@pytest.mark.slow
def test_the_page_leads_with_what_changed_and_gives_each_commit_to_the_keyboard(suite, capsys):
    twenty_nights(stored(suite))
    history(suite)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [(row[0], row[-1]) for row in rows if row[1:2] in (["time"], ["latency_us"])] == [
        ("slows", commit(17)[:12]),
        ("drifts", commit(14)[:12]),
    ]
    assert ["turns", "flaky", commit(15)[:12]] in [row[:3] for row in rows]
    assert [row[1] for row in rows[:6] if row[:1] == ["is"]] == ["skipped"]
    history(suite, html=suite / "history.html")
    with chromium() as browser:
        page = browser.new_page()
        page.goto((suite / "history.html").as_uri())
        parts = (page.locator(f"#changes {part}") for part in (".badge", "a", "code"))
        assert list(zip(*(part.all_inner_texts() for part in parts), strict=True)) == [
            ("Newly failing", "breaks", commit(19)),
            ("Newly flaky", "turns flaky", commit(15)),
            ("Slower", "slows", commit(17)),
            ("Metric changed", "drifts", commit(14)),
        ]
        lines = map(str.splitlines, page.locator("#list summary").all_inner_texts())
        now = {name: last for name, *_, last in lines}
        for state in ("blocked", "skipped", "removed"):
            assert now[f"is {state}"] == state
        assert now["turns flaky"] == f"flaky since {commit(15)[:10]}, in 10% of runs"
        assert now["drifts"] == f"latency_us up since {commit(14)[:10]}"

        page.press("#changes a", "Enter")
        page.press("#list select", "End")
        assert page.input_value("#list select") == "0"
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        assert page.evaluate("getSelection().toString()") == commit(1)
        page.press("#filters button", "Enter")
        assert page.locator("#list summary").count() == 9
