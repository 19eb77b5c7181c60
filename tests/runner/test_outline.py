from staged_runs import StagedRun, planned

from npuflow.records.planned import Budget
from npuflow.runner.flow.outline import end_message
from npuflow.suites.coverage import Coverage


def test_the_final_state_of_a_run_under_a_budget_says_that_it_was_partial(tmp_path):
    def message(**fields):
        run = StagedRun(tmp_path, [planned("a", "r")], **fields).ran("a", 0, 1).finish()
        return end_message(0, "", run.record()).message

    assert message() == "1 passed, 0 failed, 0 skipped"
    budget = Budget(limit_s=60, left_out=7, whole=Coverage(8, 0, 0))
    partial = message(budget=budget)
    assert partial.startswith("Partial run: ") and "left out 7 cases" in partial
    assert partial.endswith(message())
