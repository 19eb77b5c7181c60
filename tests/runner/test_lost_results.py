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
