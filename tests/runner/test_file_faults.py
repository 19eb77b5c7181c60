"""A full disk, floods of output, hostile names and bad arguments."""

import json
import resource
import subprocess
from functools import partial

import pytest
from bad_nights import arguments, case, finish, junit_of, names_run, outcomes
from commands import NPUFLOW, results_of

from npuflow.processes.output import HEAD_BYTES, TAIL_BYTES
from npuflow.records.layout import file_name
from npuflow.runner.results.note import NOTE_NAME

# The disk exists for these commands alone, and goes with them.
ON_A_SMALL_DISK = """
mount -t tmpfs -o size=2m small out || exit
"$@" > first.out 2>&1; echo $? > first.rc
ls -A out > left
rm out/work/filler/big; touch freed
"$@" --resume; rc=$?
cp out/report.json .; exit $rc
"""


@pytest.mark.slow
def test_a_full_disk_is_exit_3_and_no_cases_failure_and_the_run_can_be_resumed(tmp_path):
    (tmp_path / "out").mkdir()
    unshare = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if subprocess.run([*unshare, "mount -t tmpfs small out"], cwd=tmp_path).returncode:
        pytest.skip("a small disk cannot be mounted without a mount namespace")
    fill = "[ -e freed ] || head -c 8000000 /dev/zero > $NPUFLOW_WORK_DIR/big"
    args = arguments(tmp_path, [case("before"), case("filler", fill), case("later")])
    command = [*unshare, ON_A_SMALL_DISK, "sh", NPUFLOW, *map(str, args)]
    resumed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    said = (tmp_path / "first.out").read_text()
    assert (tmp_path / "first.rc").read_text() == "3\n", said
    assert "No space left on device" in said and "Traceback" not in said
    assert (tmp_path / "left").read_text().split() == [NOTE_NAME, "journal.jsonl", "logs", "work"]
    assert resumed.returncode == 0, resumed.stdout + resumed.stderr
    assert json.loads((tmp_path / "report.json").read_text())["outcomes"] == {"passed": 3}
    assert names_run(tmp_path) == ["before", "filler", "filler", "later"]


@pytest.mark.slow
@pytest.mark.parametrize(("what", "limit"), [("logs/loud.run.log", 2**20), ("journal", 2**13)])
def test_a_log_or_a_journal_that_cannot_grow_is_exit_3(tmp_path, what, limit):
    cases = [case("loud", "true" if what == "journal" else f"head -c {2**21} /dev/zero")]
    cases += [case(f"c{number}") for number in range(15)]
    limited = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (limit, limit))
    args = (*arguments(tmp_path, cases), "--no-history")
    done = finish(*args, exit_code=3, preexec_fn=limited)
    said = done.stdout + done.stderr
    assert what in said and "File too large" in said and len(names_run(tmp_path)) < 16


NAMES = [
    "../../../escaped",
    "/absolute",
    "..",
    "[bold red]x[/] [/nothing]",
    "<a href='x'>&amp; ]]>",
    "=cmd|' /C calc'!A0",
    "$(touch pwned) `touch pwned`",
    "-rf",
    "算子/" * 200,
]


@pytest.mark.slow
def test_hostile_names_and_output_stay_text_and_inside_the_results(tmp_path):
    suite = tmp_path / "a" / "b" / "suite"
    junk = r"printf '\033[2J\000\377\357\277\277]]>[/bold]\n'"
    flood = f"{junk}; head -c 50000000 /dev/zero; echo; {junk}; echo the cause; false"
    cases = [*(case(name, "touch $NPUFLOW_WORK_DIR/f; false") for name in NAMES)]
    cases += [case("flood", flood), case("secrets", "! env | grep hush")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PREFECT_API_KEY", "hush")
        done = finish(*arguments(suite, cases), exit_code=1)

    assert outcomes(suite) == dict.fromkeys([*NAMES, "flood"], "failed") | {"secrets": "passed"}
    assert all(f"FAILED {name}:" in done.stdout for name in NAMES[:-1])
    assert "\033" not in done.stdout and "\0" not in done.stdout
    outside = {p for p in tmp_path.rglob("*") if p.is_file() and suite / "out" not in p.parents}
    assert outside == {suite / "npuflow.yaml", suite / "ran"}
    assert len(list((suite / "out" / "work").glob("*/f"))) == len(NAMES)

    junit = junit_of(suite)
    assert set(NAMES) < set(junit) and "the cause" in junit["flood"].findtext("system-out")
    assert (suite / "out" / "junit.xml").stat().st_size < 100_000
    log = suite / results_of(suite)["flood"]["log_file"]
    assert log.stat().st_size < HEAD_BYTES + TAIL_BYTES + 100


def test_names_that_look_alike_get_files_of_their_own():
    names = ["a/b", "a_b", "a b", "a" * 200, "a" * 201, file_name("a/b")]
    assert len(set(map(file_name, names))) == len(names)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--tiemout", "5"], "--tiemout"),
        (["--timeout", "abc"], "abc"),
        (["--filter", "nothing"], "No case is selected"),
        (["--resume"], "journal.jsonl"),
    ],
)
def test_a_bad_argument_is_exit_2_with_its_cause_and_runs_nothing(tmp_path, flags, cause):
    done = finish(*arguments(tmp_path, [case("a")]), *flags, exit_code=2)
    assert cause in done.stdout + done.stderr and not names_run(tmp_path)
