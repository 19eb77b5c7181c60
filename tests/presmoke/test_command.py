"""`npuflow presmoke` as its callers use it: variables and flags in, a closing line out."""

import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from commands import NPUFLOW, background, eventually, npuflow
from presmoke_checkout import CUSTOM_OPS, Checkout, assert_closing_line, last_line
from signals import send

from npuflow.presmoke.options import PresmokeOptions
from npuflow.presmoke.variables import with_variables
from npuflow.sources.presmoke import special_cases
from npuflow.sources.presmoke.host import with_make_cap
from npuflow.sources.presmoke.tree import WRAPPERS
from npuflow.suites.errors import InputError

HANGS_ON_CARD_0 = {"run": '[ "$ASCEND_RT_VISIBLE_DEVICES" != 0 ] || sleep 60'}
SCHEDULES = Path("scripts/presmoke/schedules")


def assert_edges_kept_and_cards_exclusive(checkout, cards):
    trace = checkout.trace
    place = {(edge, step, case): at for at, (edge, step, _, case) in enumerate(trace)}
    ran = {case for _, step, _, case in trace if step == "run"}
    edges = [
        (place["end", "verify", other], place["start", step, case])
        for step, table in (("build", special_cases.NEEDS), ("run", special_cases.AFTER))
        for case, others in table.items()
        for other in others
        if {case, other} <= ran
    ]
    assert edges and all(before < after for before, after in edges)
    runs = [(edge, card, case) for edge, step, card, case in trace if step == "run"]
    assert {card for _, card, _ in runs} <= set(map(str, range(cards)))
    for card in map(str, range(cards)):
        on_it = [edge for edge, seen, _ in runs if seen == card]
        assert on_it == ["start", "end"] * (len(on_it) // 2)
    assert len({card for _, card, case in runs if case in special_cases.GROUPS}) == 1
    return ran


def real_checkout(folder, shared_data):
    manifest = json.loads((shared_data / "presmoke/case_runner_manifest.json").read_text())
    checkout = Checkout(folder, {entry["case"]: {} for entry in manifest}, manifest, cards=8)
    for path in (shared_data / "presmoke/schedules").glob("*.txt"):
        checkout.write(SCHEDULES / path.name, path.read_text())
    return checkout


@pytest.mark.slow
def test_the_real_tree_has_presmokes_fixed_orders_and_runs_on_eight_cards(tmp_path, shared_data):
    checkout, order = real_checkout(tmp_path, shared_data), tmp_path / "order.txt"
    for arch, count in (("dav-3510", 501), ("dav-2201", 299)):
        done = checkout.presmoke(
            "--schedule=fixed", "--dry-run", "--export-schedule", order, ARCH=arch
        )
        expected = (shared_data / f"presmoke/expected/fixed_order_{arch}_npu.txt").read_text()
        assert (done.returncode, order.read_text(), expected.count("\n")) == (0, expected, count)
    both = {"MODES": "npu,cpu", "ARCH": "dav-2201"}
    checkout.presmoke("--schedule=default", "--dry-run", "--export-schedule", order, **both)
    assert order.read_text().count("\n") == 506
    assert checkout.presmoke("--dry-run", SCHEDULE_FILE=order, **both).returncode == 0
    assert checkout.presmoke("--keep-artifacts", JOBS=8).returncode == 0
    assert assert_edges_kept_and_cards_exclusive(checkout, 8) == set(expected.split())


@pytest.mark.slow
def test_eight_cards_share_a_tree_and_each_has_its_folder(tmp_path):
    names = [*CUSTOM_OPS.values(), *(f"plain/{number}" for number in range(16))]
    cases = {name: {"run": 'sleep 0.1; echo "$ASCEND_DEVICE_ID $FROM_CANN"'} for name in names}
    checkout = Checkout(tmp_path, cases, cards=range(8, 16))
    done = checkout.presmoke(JOBS=8)
    assert (done.returncode, "JOBS=64 matches presmoke" in done.stderr) == (0, True)
    assert assert_edges_kept_and_cards_exclusive(checkout, 8) == set(names)
    seen = {case: card for _, step, card, case in checkout.trace if step == "run"}
    reports = {str(card): checkout.report(f"full_card{card}") for card in range(8)}
    rows = [(card, row) for card, report in reports.items() for row in report["results"]]
    assert sorted((row["example"], card) for card, row in rows) == sorted(seen.items())
    assert all(int(row["card"]) == int(card) + 8 for card, row in rows)
    assert {last_line(row["stage_log_files"][1]) for _, row in rows} == {"0 yes"}
    assert len(set(seen.values())) > 1
    assert {row["run"] for row in checkout.table().values()} == {"full_multi"}
    spans = {
        round(r["npu_stats"]["busy_s"] + r["npu_stats"]["idle_s"], 3) for r in reports.values()
    }
    assert len(spans) == 1, "a card is idle until the whole run ends"

    assert checkout.presmoke("--filter", "plain/1", NPU_CARDS="2 3").returncode == 0
    assert [path.name for path in checkout.out.glob("full_*")] == ["full_card2"]
    assert {row["card"] for row in checkout.report("full_card2")["results"]} <= {"10", "11"}
    assert checkout.report("full_card2")["summary"]["PASS"] == 7


@pytest.mark.slow
def test_a_dry_run_needs_neither_a_card_nor_cann_and_keeps_the_fixed_order(tmp_path):
    lib, package = CUSTOM_OPS["custom_op_static_lib"], CUSTOM_OPS["custom_op"]
    cases = {name: {} for name in ("a", "b", "off", lib, package)}
    checkout, order = Checkout(tmp_path, cases, [{"case": "off", "skip": True}]), tmp_path / "order"
    checkout.write(SCHEDULES / "dav-2201_npu.txt", f"b # first\noff\n{lib}\na\n{package}\n")
    checkout.smi.set_listing("the driver is not loaded", rc=1)
    done = checkout.presmoke(
        *("--dry-run", "--empty-vendors", "--export-schedule", order),
        SCHEDULE="fixed",
        ASCEND_HOME_DIR=tmp_path / "absent",
        OUT_ROOT="",
    )
    assert (done.returncode, checkout.trace) == (0, [])
    assert order.read_text().split() == ["b", lib, "a", package]
    (checkout.out,) = checkout.root.glob("presmoke_reports/presmoke_dav-2201_????????_??????")
    assert checkout.report()["npu_stats"] is None
    assert checkout.table()["a"]["reason"] == "dry-run"


@pytest.mark.slow
def test_a_retry_card_recovers_a_timeout_and_runs_what_it_blocked(tmp_path):
    lib, package = CUSTOM_OPS["custom_op_static_lib"], CUSTOM_OPS["custom_op"]
    checkout = Checkout(tmp_path, {lib: HANGS_ON_CARD_0, package: {}, "plain": {}}, cards=2)
    variables = {"NPU_CARDS": 0, "RETRY_CARDS": "0 1", "TIMEOUT": 1}
    assert (checkout.presmoke(**variables).returncode, checkout.effective_rc) == (0, 0)
    runs = {case: card for _, step, card, case in checkout.trace if step == "run"}
    assert runs == {"plain": "0", lib: "1", package: "1"}
    retries = checkout.table("FAILURES.tsv")[lib]["retry_results"].split(" | ")
    assert [retry.split(":")[1:3] for retry in retries] == [
        ["card=0", "status=FAIL"],
        ["card=1", "status=PASS"],
    ]
    assert checkout.table()[package]["status"] == "PASS"
    assert (checkout.junit.find(".//failure"), len(checkout.junit.findall(".//flakyFailure"))) == (
        None,
        2,
    )

    checkout.set_case(package, verify="exit 1")
    done = checkout.presmoke(**variables | {"RETRY_CARDS": 1})
    assert (done.returncode, checkout.effective_rc) == (1, 1)
    assert checkout.table("FAILURES.tsv")[package]["first_reason"] == "nonzero rc"


@pytest.mark.slow
def test_a_script_cannot_turn_red_into_green_nor_green_into_a_timeout(tmp_path):
    cases = {
        "bytes": {"verify": r"printf '\xff\xfe \xef\xbf\xbf \0'; exit 1"},
        "marker": {"build": "echo CompareResult out.bin failed"},
        "skips": {"run": "echo 'SKIP: no such chip'"},
        "exits_124": {"run": "exit 124"},
        "leaves_child": {"run": "sleep 60 &"},
        "deaf": {"run": f"(trap '' TERM; exec sleep 60) & echo $! > {tmp_path}/pid; wait"},
        "passes": {},
    }
    checkout = Checkout(tmp_path, cases)
    assert checkout.presmoke(TIMEOUT=1, JOBS=1).returncode == 1
    assert {name: (r["status"], r["rc"], r["reason"]) for name, r in checkout.table().items()} == {
        "bytes": ("FAIL", "1", "nonzero rc"),
        "marker": ("FAIL", "1", "fatal log marker: CompareResult out.bin failed"),
        "skips": ("SKIP", "0", "SKIP: no such chip"),
        "exits_124": ("FAIL", "124", "nonzero rc"),
        "leaves_child": ("PASS", "0", ""),
        "deaf": ("FAIL", "124", "timeout"),
        "passes": ("PASS", "0", ""),
    }
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
    assert len(checkout.junit.findall(".//failure")) == 4
    assert checkout.report()["npu_stats"]["utilization"] > 0
    last_steps = {case: step for _, step, _, case in checkout.trace}
    assert (last_steps["passes"], last_steps["bytes"]) == ("clean", "verify")


@pytest.mark.parametrize(
    ("args", "variables", "exit_code", "cause"),
    [
        (["--jobs", "x"], {}, 2, "--jobs"),
        (["--exclude", "a"], {}, 2, "No case is selected"),
        ([], {"MODES": "npuu"}, 2, 'Did you mean "npu"'),
        ([], {"SCHEDULE_REPORT": "gone.json"}, 2, "gone.json"),
        ([], {"NPU_CARDS": "4"}, 2, "Choose from 0 (logical ids)"),
        (["--device", "cuda"], {}, 3, "this machine has none"),
    ],
)
@pytest.mark.slow
def test_a_refusal_is_red_in_every_file(tmp_path, args, variables, exit_code, cause):
    checkout = Checkout(tmp_path, {"a": {}}, cards=[4])
    stale = [checkout.out / "full_card3/results/report.json", tmp_path / "results/report.json"]
    for path in (*stale, checkout.out / "effective_rc.txt", checkout.out / "mine.txt"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("0")
    done = checkout.presmoke(*args, "--results", tmp_path / "results", **variables)
    assert (done.returncode, checkout.effective_rc, checkout.trace) == (exit_code, 1, [])
    assert cause in done.stderr and cause in checkout.junit.find(".//error").text
    assert "`FAIL`" in (checkout.out / "FINAL_REPORT.md").read_text()
    assert not any(map(Path.exists, stale)) and (checkout.out / "mine.txt").exists()


@pytest.mark.slow
def test_it_stays_out_of_a_checkout_in_which_presmoke_itself_runs(tmp_path):
    checkout = Checkout(tmp_path, {"a": {}})
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        checkout.write(".presmoke_locks/run_presmoke.lock/pid", f"{other.pid}\n")
        done = checkout.presmoke()
        assert (done.returncode, f"process {other.pid}" in done.stderr) == (2, True)
    assert checkout.presmoke().returncode == 0


@pytest.mark.slow
def test_a_stopped_run_is_red_keeps_its_output_and_resumes(tmp_path):
    slow = f"echo so far; mkdir {tmp_path}/started || exit 0; sleep 60"
    checkout = Checkout(tmp_path, {"slow": {"run": slow}})
    with background("presmoke", "--no-prefect", env=checkout.environ(), cwd=checkout.root) as run:
        eventually((tmp_path / "started").exists)
        assert checkout.effective_rc == 1, "which is all that kill -9 would leave"
        send(run, signal.SIGTERM)
        stdout, stderr = run.communicate()
    assert_closing_line(run.returncode, stdout, stderr)
    assert (run.returncode, checkout.effective_rc) == (143, 1)
    assert "so far" in Path(checkout.table()["slow"]["log_file"]).read_text()
    assert checkout.junit.find(".//error") is not None
    assert (checkout.presmoke("--resume").returncode, checkout.effective_rc) == (0, 0)
    assert (checkout.table()["slow"]["status"], checkout.table("FAILURES.tsv")) == ("PASS", {})


@pytest.mark.slow
def test_vendors_is_emptied_only_on_request_and_never_through_a_link(tmp_path):
    checkout = Checkout(tmp_path, {"a": {"build": 'mkdir "${PRESMOKE_STATE_DIR:?}/stamp"'}})
    vendors, elsewhere = checkout.cann / "opp" / "vendors", tmp_path / "elsewhere"
    for folder in (vendors / "package", elsewhere):
        folder.mkdir(parents=True)
        (folder / "file").touch()
    (vendors / "link").symlink_to(elsewhere)
    (vendors / "package").chmod(0o555)
    assert checkout.presmoke().returncode == 0
    assert checkout.presmoke("--empty-vendors", "--filter", "nothing").returncode == 2
    filtered = checkout.presmoke("--empty-vendors", "--exact-filter", "a")
    assert (filtered.returncode, "no effect with a filter" in filtered.stderr) == (0, True)
    assert (vendors / "package" / "file").exists()
    assert checkout.presmoke("--empty-vendors").returncode == 0, "with no stamp from the first run"
    assert not any(vendors.iterdir())
    vendors.rmdir()
    vendors.symlink_to(elsewhere)
    assert "is a link" in checkout.presmoke("--empty-vendors").stderr
    assert (elsewhere / "file").exists()


def fake_make(folder, script='echo "real make $*"'):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "make").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "make").chmod(0o755)


@pytest.mark.slow
def test_the_trees_make_comes_first_whatever_cann_or_a_login_does_to_path(tmp_path):
    checkout = Checkout(tmp_path, {"a": {"build": "make -j; bash -lc 'make -j'"}})
    fake_make(checkout.root / WRAPPERS, 'echo "capped at $PRESMOKE_MAKE_JOBS"')
    fake_make(checkout.cann)
    for script in (checkout.cann / "set_env.sh", tmp_path / ".profile"):
        script.write_text(f"export PATH={checkout.cann}:$PATH\n")
    assert checkout.presmoke("--stages", "build", MAKE_JOBS=3, HOME=tmp_path).returncode == 0
    assert last_line(checkout.table()["a"]["stage_log_files"]) == "capped at 3"
    assert "real make" not in Path(checkout.table()["a"]["log_file"]).read_text()
    assert checkout.smi.calls == []


def test_a_tree_without_a_make_of_its_own_is_capped_too(tmp_path):
    fake_make(tmp_path / "bin")
    env = {"PATH": f"{tmp_path / 'bin'}:{os.defpath}", "PRESMOKE_MAKE_JOBS": "3"}
    env = with_make_cap(tmp_path, with_make_cap(tmp_path, env))
    calls = "make -j; make -j 99 all; make -j all; make --jobs=9 -j9; make all"
    said = subprocess.check_output(calls, shell=True, env=env, text=True)
    after_a_login = f"PATH={tmp_path}/bin:{os.defpath}; {calls}"
    assert subprocess.check_output(["bash", "-c", after_a_login], env=env, text=True) == said
    assert said.replace("real make ", "").splitlines() == [
        "-j3",
        "-j3 all",
        "-j3 all",
        "-j3 -j3",
        "all",
    ]


@pytest.mark.slow
def test_plan_and_run_take_a_tree_and_ask_once_with_canns_path_for_the_arch(tmp_path, server):
    checkout = Checkout(tmp_path, {name: {} for name in CUSTOM_OPS.values()}, cards=2)
    (checkout.cann / "set_env.sh").write_text(f"export PATH={checkout.smi.tool.parent}:$PATH\n")
    env = checkout.environ(PATH=os.defpath)
    plan = json.loads(npuflow("plan", checkout.root, "--json", env=env).stdout)
    assert len(plan["order"]) == len(CUSTOM_OPS)
    done = npuflow("run", checkout.root, "--results", checkout.out, env=env)
    assert done.returncode == 0, done.stderr
    assert assert_edges_kept_and_cards_exclusive(checkout, 2) == set(CUSTOM_OPS.values())
    assert checkout.smi.calls.count("info -m") == 2
    runs = server.call("POST", "/flow_runs/filter", {"sort": "START_TIME_DESC"})
    ours = [run for run in runs if str(checkout.root) in json.dumps(run["parameters"])]
    assert [run["state_type"] for run in ours] == ["COMPLETED"]


@pytest.mark.parametrize(
    ("variables", "flags", "expected"),
    [
        ({}, {}, {"arch": "dav-2201", "schedule": "auto", "report_format": "all", "jobs": "auto"}),
        ({"JOBS": "3", "MAKE_JOBS": " "}, {}, {"jobs": "3", "make_jobs": "auto"}),
        ({"JOBS": "x"}, {"jobs": "auto"}, {"jobs": "auto"}),
        ({"MODE": "sim", "PRESMOKE_ARCH": "dav-3510"}, {}, {"modes": "sim", "arch": "dav-3510"}),
        ({"MODE": "sim", "MODES": "cpu", "SCHEDULE": "fixed"}, {}, {"schedule": "default"}),
        ({"SCHEDULE_FILE": "f"}, {}, {"schedule": "fixed", "strict_schedule": True}),
        ({"SCHEDULE": "fixed", "STRICT_SCHEDULE": "0"}, {}, {"strict_schedule": False}),
        ({"SCHEDULE": "fixed"}, {"exact_filter": ["a"]}, {"strict_schedule": False}),
        ({"PRESMOKE_WERROR": "ON", "NPU_SLOTS": "2"}, {}, {"werror": True, "npu_slots": "2"}),
        (
            {"CPU_RUN_TIMEOUT": "9", "CPU_RUN_SLOTS": "5"},
            {},
            {"cpu_run_timeout": 9, "cpu_run_slots": "5"},
        ),
    ],
)
def test_flags_win_over_variables_and_those_over_defaults(monkeypatch, variables, flags, expected):
    monkeypatch.setattr(os, "environ", variables)
    options = with_variables(PresmokeOptions(**flags))
    assert {name: getattr(options, name) for name in expected} == expected


@pytest.mark.parametrize("name", ["JOBS", "TIMEOUT", "NPU_SLOTS", "SCHEDULE", "REPORT_FORMAT"])
def test_a_bad_variable_is_named(monkeypatch, name):
    monkeypatch.setattr(os, "environ", {name: "lots"})
    with pytest.raises(InputError, match=f"^{name} is 'lots': "):
        with_variables(PresmokeOptions())


@pytest.mark.slow
def test_a_refused_schedule_names_the_variable_that_lets_it_pass(tmp_path):
    checkout = Checkout(tmp_path, {"listed": {}, "new": {}})
    order = checkout.write("order.txt", "listed\n")
    refused = checkout.presmoke(SCHEDULE_FILE=order)
    assert (refused.returncode, "STRICT_SCHEDULE=0" in refused.stderr) == (2, True)
    assert checkout.presmoke(SCHEDULE_FILE=order, STRICT_SCHEDULE=0).returncode == 0


@pytest.mark.slow
def test_a_build_that_uses_the_card_holds_one_and_is_not_timed_as_a_run(tmp_path):
    (sanitizer,) = special_cases.BUILD_USES_CARD
    checkout = Checkout(tmp_path, {sanitizer: {"build": "sleep 1.1"}, "plain": {}}, cards=[4])
    for stages in ("all", "build"):
        assert checkout.presmoke("--stages", stages, TIMEOUT=1).returncode == 0
    builds = [(case, card) for edge, step, card, case in checkout.trace if step == "build"]
    assert sorted(builds) == [(sanitizer, "0")] * 4 + [("plain", "")] * 4


@pytest.mark.slow
def test_a_case_gets_presmokes_variables_and_its_printed_command_repeats_it(tmp_path):
    shown = "$PYTHONPATH|$PRESMOKE_WERROR|$PRESMOKE_STATE_DIR|$FROM_CANN|$PRESMOKE_SOC_VERSION"
    checkout = Checkout(tmp_path, {"a": {"run": f'echo "{shown}" >> {tmp_path}/seen; exit 1'}})
    done = checkout.presmoke(PYTHONPATH="/mine", PRESMOKE_SOC_VERSION="b 4")
    command = done.stdout.partition("repeat: ")[2].partition("\n")[0]
    env = checkout.environ(PYTHONPATH="/mine", ASCEND_HOME_DIR="")
    env["PATH"] += f"{os.pathsep}{Path(NPUFLOW).parent}"
    subprocess.run(command, shell=True, env=env, cwd=tmp_path, capture_output=True)
    expected = f"{checkout.root}/scripts:/mine|0|{checkout.out}/.state|yes|b 4"
    assert (tmp_path / "seen").read_text().splitlines() == [expected] * 2
