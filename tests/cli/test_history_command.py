import pytest
from commands import npuflow
from staged_runs import StagedRun, planned

from npuflow.cli.history import history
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
