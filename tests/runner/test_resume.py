"""--resume and --rerun-failed."""

import json
from collections import Counter

import pytest
from bad_nights import arguments, case, finish, names_run, outcomes, ran, report_of
from commands import background, eventually, results_of

pytestmark = pytest.mark.slow


def hangs_once(name, **keys):
    return case(name, f"[ -e {name}.hung ] || {{ touch {name}.hung; sleep 300; }}", **keys)


def kill_during(name, folder, *args):
    journal = folder / "out" / "journal.jsonl"
    with background(*args):
        eventually((folder / f"{name}.hung").exists)
        eventually(lambda: f'"case":"{name}"' in journal.read_text())
    return journal


def test_a_run_that_is_killed_twice_and_torn_ends_as_if_it_never_was(tmp_path):
    cases = [
        case("lib", "touch $NPUFLOW_WORK_DIR/built"),
        case("bad", "false", after=["lib"]),
        hangs_once("first", after=["bad"]),
        hangs_once("second", needs=["first"]),
        case("user", "[ -e $NPUFLOW_WORK_ROOT/lib/built ]", needs=["lib", "second"]),
        case("blocked", needs=["bad"]),
        case("unselected"),
    ]
    args = arguments(tmp_path, cases, prepare="echo >> prepared")
    journal = kill_during("first", tmp_path, *args, "--exclude", "unselected")
    with journal.open("ab") as file:
        file.write(b'{"event":"case_ended","at_s":9,"case":"first","outcome":"pas')
    kill_during("second", tmp_path, *args, "--resume")
    finish(*args, "--resume", exit_code=1)

    expected = dict.fromkeys(["lib", "first", "second", "user"], "passed")
    expected |= {"bad": "failed", "blocked": "blocked"}
    runs = Counter(lib=1, bad=1, first=2, second=2, user=1)
    assert outcomes(tmp_path) == expected and Counter(names_run(tmp_path)) == runs
    assert len(report_of(tmp_path)["resumed_at"]) == 2

    finish(*args, "--resume", exit_code=1)  # it has ended, so this only repeats the verdict
    assert outcomes(tmp_path) == expected and Counter(names_run(tmp_path)) == runs
    assert (tmp_path / "prepared").read_text() == "\n"

    before = journal.read_bytes()
    cases[0]["run"] += " again"
    done = finish(*arguments(tmp_path, cases), "--resume", exit_code=2)
    assert "the suite has changed" in done.stderr and journal.read_bytes() == before


def test_a_resumed_group_goes_back_to_its_card(tmp_path):
    cases = [
        case("other"),
        case("one", group="g"),
        hangs_once("two", group="g", needs=["one", "other"]),
    ]
    args = arguments(tmp_path, cases, "0,1")
    kill_during("two", tmp_path, *args)
    finish(*args, "--resume", exit_code=0)
    assert {card for name, card in ran(tmp_path) if name != "other"} == {"1"}


def test_a_run_that_used_no_card_is_resumed_without_its_filter(tmp_path):
    args = arguments(tmp_path, [hangs_once("cpu", card=False), case("npu")])
    kill_during("cpu", tmp_path, *args, "--filter", "cpu")
    finish(*args, "--resume", exit_code=0)
    assert outcomes(tmp_path) == {"cpu": "passed"}


def test_rerun_failed_takes_the_failures_what_they_blocked_and_what_those_need(tmp_path):
    cases = [
        case("fine"),
        case("lib"),
        case("tool"),
        case("off", skip="later"),
        case("needs off", needs=["off"]),
        case("bad", "[ -e fixed ]", needs=["lib"], after=["fine", "tool"]),
        case("child", needs=["bad"]),
        case("grandchild", needs=["child", "tool"]),
    ]
    args = arguments(tmp_path, cases)
    finish(*args, exit_code=1)

    # As if the runner had been killed between the failure and the results that follow from it.
    journal = tmp_path / "out" / "journal.jsonl"
    lines = journal.read_text().splitlines(keepends=True)
    cut = next(n for n, line in enumerate(lines) if json.loads(line).get("case") == "child")
    journal.write_text("".join(lines[:cut]))
    finish(*args, "--resume", exit_code=1)
    assert results_of(tmp_path)["grandchild"]["reason"] == "prerequisite failed: child"

    (tmp_path / "fixed").touch()
    (tmp_path / "ran").unlink()
    finish(*args, "--rerun-failed", exit_code=0)
    assert sorted(names_run(tmp_path)) == ["bad", "child", "grandchild", "lib", "tool"]
    assert "nothing is rerun" in finish(*args, "--rerun-failed", exit_code=2).stderr
