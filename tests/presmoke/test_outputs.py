"""The files that presmoke's callers read."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from presmoke_checkout import Checkout, last_line

CASES = {
    "intro/add": {"build": "echo compiled", "run": "sleep 0.05", "verify": "echo test pass"},
    "framework/tensorflow": {},
    "matrix/l2cache": {},
    "simt/only_950": {},
    "sync/hangs_on_card0": {"run": '[ "$ASCEND_RT_VISIBLE_DEVICES" != 0 ] || sleep 60'},
    "vector/no_compile": {"build": "exit 2"},
    "vector/wrong_result": {"verify": "exit 1"},
}
MANIFEST = [
    {"case": "framework/tensorflow", "skip": True, "skip_reason": "needs TensorFlow"},
    {"case": "matrix/l2cache", "skip_modes": ["npu"]},
    {"case": "simt/only_950", "supported_archs": ["dav-3510"]},
]
RETRY = "retry_sync__hangs_on_card0_card1"


@pytest.fixture(scope="module")
def night(tmp_path_factory):
    """A pass, failures in each stage, skips, and a timeout that passes on the retry card."""
    folder = tmp_path_factory.mktemp("night")
    checkout = Checkout(folder, CASES, MANIFEST, cards=2)
    homes = {"NPUFLOW_HOME": folder / "home", "NPUFLOW_LOCK_DIR": folder / "locks"}
    done = checkout.presmoke(NPU_CARDS=0, RETRY_CARDS=1, TIMEOUT=1, JOBS=3, **homes)
    assert done.returncode == 1, done.stderr
    return checkout


@pytest.mark.slow
def test_every_file_is_in_its_place(night):
    top = "status.txt FINAL_REPORT.md ALL_CASE_TIMINGS.tsv FAILURES.tsv junit.xml effective_rc.txt"
    each = "meta.txt stdout.log stderr.log results/report.md results/suggestions.md"
    paths = top.split() + [f"{f}/{name}" for f in ("full_card0", RETRY) for name in each.split()]
    assert [path for path in paths if not (night.out / path).is_file()] == []
    assert list(night.out.rglob("junit.xml")) == [night.out / "junit.xml"]
    assert night.effective_rc == 1
    assert "`FAIL`: `2` unrecovered failed cases." in (night.out / "FINAL_REPORT.md").read_text()
    meta = (night.out / "full_card0" / "meta.txt").read_text()
    before, after = meta.partition("npu-smi before:")[2].split("npu-smi after:")
    assert before.strip() and after.strip()


def test_the_tables_tell_of_first_attempts_and_junit_of_final_results(night):
    hang = night.table()["sync/hangs_on_card0"]
    assert (hang["run"], hang["status"], hang["rc"]) == ("full_card0", "FAIL", "124")
    seconds = r"\d+\.\d{3}s"
    steps = f"clean:{seconds}; build:{seconds}; run:{seconds}/npu(/wait={seconds})?/rc=124"
    assert re.fullmatch(steps, hang["steps"])
    assert re.fullmatch(
        rf"{RETRY}:card=1:status=PASS:reason=:rc=0:duration=\d+\.\d",
        night.table("FAILURES.tsv")["sync/hangs_on_card0"]["retry_results"],
    )
    content = (night.out / "ALL_CASE_TIMINGS.tsv").read_bytes()
    assert content.count(b"\r\n") == content.count(b"\n") == 7
    assert night.report()["summary"] == {"PASS": 1, "FAIL": 3, "SKIP": 2}
    assert night.report(RETRY)["summary"] == {"PASS": 1, "FAIL": 0, "SKIP": 0}
    assert [night.junit[0].get(key) for key in ("tests", "failures", "skipped")] == ["6", "2", "2"]


def test_stage_logs_are_links_and_the_case_log_joins_them(night):
    row, logs = night.table()["intro/add"], night.out / "full_card0/results/logs"
    stages = [logs / f"stages/intro__add__npu__{stage}.log" for stage in ("build", "run", "verify")]
    assert row["stage_log_files"] == ";".join(map(str, stages))
    assert [path.stat().st_nlink for path in stages] == [2, 2, 2]
    assert row["log_file"] == str(logs / "intro__add__npu.log")
    assert re.search(
        r"(?s)build\ncompiled\n.*verify\ntest pass\n", Path(row["log_file"]).read_text()
    )


def comparable(text, root="/ci/asc-devkit", out="/ci/out"):
    """Without what differs from run to run: the two folders, and times."""
    text = text.replace(str(root), "ROOT").replace(str(out), "OUT")
    return re.sub(r"\d+\.\d+", "T", re.sub(r"/wait=[\d.]+s", "", text))


def shape(value):
    """The fields of a JSON value, at any depth, with their types."""
    if isinstance(value, dict):
        return {(key, *rest) for key, item in value.items() for rest in shape(item)}
    if isinstance(value, list):
        return {path for item in value for path in shape(item)}
    return {("number" if type(value) in (int, float) else type(value).__name__,)}


def test_the_same_cases_give_the_same_values_as_in_presmokes_own_files(night, shared_data):
    samples = shared_data / "presmoke/outputs"

    def theirs(name):
        return comparable((samples / name).read_bytes().decode())

    def ours(name):
        return comparable((night.out / name).read_bytes().decode(), night.root, night.out)

    def of_our_cases(text):
        header, *rows = text.split("\r\n")
        return [header, *(row for row in rows if not CASES.keys().isdisjoint(row.split("\t")))]

    for name in ("ALL_CASE_TIMINGS.tsv", "FAILURES.tsv"):
        assert of_our_cases(ours(name)) == of_our_cases(theirs(name))

    for name, folder in (("report.json", "full_card0"), ("report.retry.json", RETRY)):
        sample, report = json.loads((samples / name).read_text()), night.report(folder)
        assert shape(sample) <= shape(report)
        for key in ("host_arch", "modes", "suggestions"):
            assert report[key] == sample[key]
        for key in ("slots", "queue_model"):
            assert report["npu_stats"][key] == sample["npu_stats"][key]
        expected = {row["example"]: row for row in sample["results"]}
        for row in report["results"]:
            other = expected[row["example"]]
            for mine, its in zip((row, *row["steps"]), (other, *other["steps"]), strict=True):
                keys = its.keys() - {"steps", "duration_s", "wait_s"}
                told = json.dumps([mine[key] for key in keys]), json.dumps([its[k] for k in keys])
                assert comparable(told[0], night.root, night.out) == comparable(told[1])

    def labels(page):
        return set(re.findall(r"(?m)^(?:#.*|- [^:]+:|\| [a-z]+[ /].*|`FAIL`.*)", page))

    assert labels(theirs("FINAL_REPORT.md")) <= labels(ours("FINAL_REPORT.md"))

    sample, junit = (ElementTree.fromstring(read("junit.xml")) for read in (theirs, ours))
    assert (junit[0].keys(), junit[0].get("name")) == (sample[0].keys(), sample[0].get("name"))
    for case in junit[0]:
        (other,) = (c for c in sample[0] if c.attrib == case.attrib)
        if case.find("flakyFailure") is None:  # presmoke shows that one as failed
            assert [(c.tag, c.attrib, c.text.partition("\nlogs:")[0]) for c in case] == [
                (c.tag, c.attrib, c.text.partition("\nlogs:")[0]) for c in other
            ]
            logs = [re.findall(r"  \w+_log: .*", c.findtext("system-out")) for c in (case, other)]
            assert logs[0] == logs[1]


@pytest.mark.slow
def test_odd_names_stay_text_and_their_logs_stay_apart_inside_the_folder(tmp_path):
    long = "/".join(["long" * 30] * 3)
    names = ["a/b", "a__b", "=1+1", "x;y|<b>", f"{long}/1", f"{long}/2", "..a/b.."]
    checkout = Checkout(tmp_path, {name: {"run": 'echo "$NPUFLOW_CASE"'} for name in names})
    results, logs = tmp_path / "results", tmp_path / "logs"
    flags = ["--results", results, "--log-dir", logs, "--modes", "npu,cpu", "-v"]
    assert checkout.presmoke(*flags, REPORT_FORMAT="json").returncode == 0
    rows = json.loads((results / "report.json").read_text())["results"]
    assert len({row["log_file"] for row in rows}) == 2 * len(names)
    for row in rows:
        run_log = Path(row["stage_log_files"][1])
        assert (run_log.parent, last_line(run_log)) == (logs / "stages", row["example"])
    assert "'=1+1" in checkout.table() and not (results / "report.md").exists()

    (logs / "mine.log").touch()
    done = checkout.presmoke(*flags, "--exact-filter", "a/b", SCHEDULE_REPORT=checkout.out)
    assert done.returncode == 0, "though the timings were in the folder that it cleared"
    assert {path.name for path in logs.glob("*.log")} == {
        "a__b__cpu.log",
        "a__b__npu.log",
        "mine.log",
    }
