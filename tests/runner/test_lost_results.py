import pytest
from commands import npuflow, write_suite

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "clean_up",
    ["rm -rf out/*", "rm -rf out", "rm -rf out/logs", ": > out/journal.jsonl", "mv out moved"],
)
def test_a_run_whose_results_are_removed_exits_3_and_advises_no_resume(tmp_path, clean_up):
    wait = "until test -e out/logs/b.run.log; do sleep 0.01; done"
    cases = [
        {"name": "a", "run": "true"},
        {"name": "b", "after": "a", "run": f"{wait}; {clean_up}"},
    ]
    done = npuflow(*write_suite(tmp_path, cases), "--no-prefect")
    assert done.returncode == 3
    assert "removed the journal or the logs" in done.stderr
    assert "--resume" not in done.stdout + done.stderr


def test_a_prepare_that_removes_the_results_gets_no_advice_to_resume(tmp_path):
    wait = "until test -e out/logs/prepare*; do sleep 0.01; done"
    args = write_suite(tmp_path, [{"name": "a", "run": "true"}], prepare=f"{wait}; rm -rf out")
    done = npuflow(*args, "--no-prefect")
    assert done.returncode == 3
    assert "start the run again" in done.stderr and "--resume" not in done.stderr
