"""One problem for each cause, and what its failures share."""

import json
import random
import subprocess
import sys

import pytest
from commands import npuflow
from staged_runs import StagedRun, grid_run, grid_test, planned, red_night

from npuflow.records.outcomes import Ending, Raised
from npuflow.records.signature import signature
from npuflow.reports.conditions import separating
from npuflow.reports.problems import problems_of
from npuflow.reports.terminal import closing_lines
from npuflow.reports.writer import write_reports

TORCH = """Tensor-likes are not close!

Mismatched elements: {}
Greatest absolute difference: {} at index {} (up to 1e-05 allowed)"""
OUT_OF_MEMORY = "CUDA out of memory. Tried to allocate {}. GPU 0 has a total capacity of 79.1 GiB"


def count(folder, *errors, **params):
    """Of the problems in one function, whose cases fail with these errors in turn."""
    cases = grid_test("t.py::test", **params or {"i": range(len(errors))})
    remaining = iter(errors)
    return len(problems_of(grid_run(folder, cases, lambda *_, **__: next(remaining)).record()))


def test_three_causes_are_three_problems_and_every_report_says_the_same_of_them(tmp_path):
    record = red_night(tmp_path).record()
    explanation = write_reports(record)
    problems = json.loads((tmp_path / "report.json").read_text())["problems"]
    assert [(len(own["cases"]), own["only_with"]) for own in problems] == [
        (144, "layout=nhwc"),
        (27, "n not a multiple of 16"),
        (9, "dtype=bf16 and n > 1024"),
    ]
    assert [(f["file"], f["failed"], f["cases"]) for f in problems[0]["functions"]] == [
        ("tests/vision/test_conv.py", 72, 144),
        ("tests/vision/test_pool.py", 72, 144),
    ]
    terminal = "\n".join(line.text for line in closing_lines(record, explanation))
    markdown = (tmp_path / "summary.md").read_text().replace("\\", "").replace("&gt;", ">")
    assert len(terminal.splitlines()) < 35
    for text in (terminal, markdown):
        for own in problems:
            assert f"{len(own['cases'])} cases failed in the same way: {own['error']}" in text
            assert own["only_with"] in text and own["place"] in text
            assert own["functions"][-1]["function"] in text


@pytest.mark.parametrize(
    "messages",
    [
        (
            TORCH.format("1 / 4 (25.0%)", "0.5", "(3,)"),
            TORCH.format("9 / 9 (100%)", "nan", "(0, 1)"),
        ),
        (OUT_OF_MEMORY.format("20.00 MiB"), OUT_OF_MEMORY.format("2.50 GiB")),
        ("\"addmm\" not implemented for 'Half'", "\"addmm\" not implemented for 'BFloat16'"),
        ("got tensor([1., 2.], device='cuda:0')", "got tensor([[-inf]],\n dtype=torch.float16)"),
        ("assert 3 == 4\n +  where 3 = f(1)", "assert [1] == [2]\n  At index 0 diff: 1 != 2"),
        ("cannot open /tmp/pytest-3/a/x.bin", "cannot open /tmp/pytest-3/b/y.bin"),
        ("bad shape [2, 3, 4]", "bad shape [5]"),
    ],
)
def test_messages_that_differ_only_in_values_are_one_problem(tmp_path, messages):
    assert count(tmp_path, *(Raised("Error", "k.py:1", message) for message in messages)) == 1


@pytest.mark.parametrize(
    "other",
    [
        Raised("TypeError", "k.py:1", "failed\nin the driver"),
        Raised("Error", "k.py:2", "failed\nin the driver"),
        Raised("Error", "k.py:1", "failed\nin the compiler"),
    ],
)
def test_another_type_or_place_or_a_later_line_makes_another_problem(tmp_path, other):
    assert count(tmp_path, Raised("Error", "k.py:1", "failed\nin the driver"), other) == 2


def test_a_value_of_one_case_may_be_a_fixed_word_of_the_message(tmp_path):
    errors = (
        Raised("Error", "k.py:1", f"no kernel for {op} at max speed") for op in ("max", "sum")
    )
    assert count(tmp_path, *errors, op=["max", "sum"]) == 1


def test_a_missing_module_is_one_problem_wherever_it_is_imported(tmp_path):
    errors = (Raised("ModuleNotFoundError", f"{file}.py:1", "No module 'acl'") for file in "ab")
    assert count(tmp_path, *errors) == 1


def test_one_rule_that_the_cases_of_a_matrix_break_is_one_problem(tmp_path):
    reasons = {"mm[1]": "latency is 52.5", "mm[2]": "latency is 700", "mm[3]": "no metrics file"}
    run = StagedRun(tmp_path, [planned(name, "r") for name in reasons])
    for name, reason in reasons.items():
        run.ran(name, 0, 1, Ending.FAILED, rc=0, reason=reason)
    assert [len(problem.cases) for problem in problems_of(run.finish().record())] == [2, 1]


def test_the_error_of_a_script_is_read_from_its_traceback(tmp_path):
    script = tmp_path / "check.py"
    script.write_text(
        "import sys\ndef check(n):\n    raise ValueError(f'\\nwrong {sys.argv[1]}\\nsize {n}')\n"
        "check(len(sys.argv))"
    )
    arguments = {"a[1]": ["shape"], "a[2]": ["shape", "x"], "a[3]": ["values"]}
    run = StagedRun(tmp_path, [planned(name, "r") for name in arguments])
    for name, words in arguments.items():
        output = subprocess.run([sys.executable, "-S", script, *words], capture_output=True).stderr
        run.ran(name, 0, 1, Ending.FAILED, output=output)
    record = run.finish().record()
    assert [len(problem.cases) for problem in problems_of(record)] == [2, 1]
    stage = record.failures[0].stages[0]
    found = signature(stage, tmp_path / stage.log)
    assert (str(found), found.place) == ("ValueError: wrong shape size #", f"{script}:3")


@pytest.mark.parametrize(
    ("fails", "words", "passes"),
    [
        (lambda dtype, n: dtype == "bf16", "dtype=bf16", 0),
        (lambda dtype, n: dtype != "fp32" and n > 64, "dtype in (bf16, fp16) and n > 64", 0),
        (lambda dtype, n: n < 64, "n < 64", 0),
        (lambda dtype, n: 8 <= n <= 512, "n > 3 and n < 1024", 0),
        (lambda dtype, n: dtype == "bf16" or n > 512, "dtype=bf16, or with n > 512", 0),
        (lambda dtype, n: dtype == "bf16" and n in (1, 3, 8, 32, 512, 2048), "dtype=bf16", 3),
        (lambda dtype, n: True, "", 0),
    ],
)
def test_the_values_that_separate_failures_from_passes_are_named(fails, words, passes):
    cases = {True: [], False: []}
    for dtype in ("fp32", "fp16", "bf16"):
        for n in (1, 3, 8, 16, 32, 64, 512, 1024, 2048):
            cases[fails(dtype, n)].append({"dtype": dtype, "n": str(n)})
    found = separating(cases[True], cases[False])
    assert (found.text, len(found.passes)) == (words, passes)


def test_failures_at_random_seldom_get_an_explanation():
    cases = [{"seed": str(seed), "dtype": dtype} for seed in range(100) for dtype in ("a", "b")]
    explained = 0
    for seed in range(100):
        random.Random(seed).shuffle(cases)
        explained += bool(separating(cases[:10], cases[10:]).text)
    assert explained < 5


def test_a_problem_on_one_card_says_so_and_one_on_both_does_not(tmp_path):
    def error_of(function, card, **_):
        fails = card == "1" or function == "anywhere"
        return Raised("Error", f"{function}.py:1", "ECC error") if fails else None

    cases = [*grid_test("t.py::anywhere", n=range(4)), *grid_test("t.py::sick", a="xyz", b="uvw")]
    anywhere, sick = problems_of(grid_run(tmp_path, cases, error_of).record())
    assert sick.facts["only on"] == "card 1" and "only on" not in anywhere.facts


@pytest.mark.slow
def test_a_real_pytest_run_names_its_causes_after_the_account_of_pytest(tmp_path):
    (tmp_path / "test_ops.py").write_text(
        """
import numpy, pytest

def launch(dtype, n):
    if dtype == "bf16" and n > 8:
        raise RuntimeError(f"no kernel for {dtype}\\nwith {n} rows")

@pytest.mark.parametrize("n", [2, 8, 64, 4096])
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_launch(dtype, n):
    launch(dtype, n)

@pytest.mark.parametrize("wrong", ["shape", "values"])
@pytest.mark.parametrize("n", [3, 100, 5000])
def test_close(n, wrong):
    wanted = numpy.ones((n, 2)) if wrong == "shape" else numpy.zeros((2, n))
    numpy.testing.assert_allclose(numpy.ones((2, n)), wanted)
"""
    )
    flags = "--device", "host", "--cards", "0,1", "--no-prefect", "--python", sys.executable
    done = npuflow("pytest", *flags, "--results", "out", cwd=tmp_path)
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert sorted(len(own["cases"]) for own in report["problems"]) == [2, 3, 3]
    ours = done.stdout.partition("3 problems in 8 failed cases.")[2]
    assert "only with: dtype=bf16 and n > 8" in ours and "  | " not in ours
    health = report["health"]
    assert health["total_s"] > health["setup_s"] + health["makespan_s"]
