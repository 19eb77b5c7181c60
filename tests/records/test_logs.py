"""What is shown of a log."""

import os

import pytest

from npuflow.records.logs import GAP, first_error, log_excerpt, log_tail
from npuflow.records.outcomes import StepResult
from npuflow.records.record import StageRecord
from npuflow.suites.text import for_terminal

NOISE = [
    "cc -Wall -Werror -Wno-error=unused -DERROR_LEVEL=2 -c error.c",
    "max error: 1.5e-06",
    "0 errors, 0 failed",
    "    except ValueError:",
]


def log_of(folder, *lines):
    (folder / "log").write_text("\n".join(lines) + "\n")
    return folder / "log"


def numbered(first, last):
    return [f"line {number}" for number in range(first, last)]


@pytest.mark.parametrize(
    "error",
    [
        "add.cpp:3:5: error: 'x' was not declared in this scope",
        "add.cpp:1:10: fatal error: tiling.h: No such file or directory",
        "add.cpp:(.text+0x9): undefined reference to `launch'",
        "CMake Error at CMakeLists.txt:4 (find_package):",
        "[ERROR] RUNTIME(41,add): aicore exception",
        "ValueError: shapes differ",
        "AssertionError",
        "E       assert 1 == 2",
        "add_test.cpp:12: Failure",
        "add: add.c:4: main: Assertion `n > 0' failed.",
        "sh: 1: ./add: not found",
    ],
)
def test_the_first_error_is_told_from_noise_and_from_later_errors(tmp_path, error):
    log = log_of(tmp_path, *NOISE, "FAILED: add.o", error, "make: *** [all] Error 2", "error: late")
    assert first_error(log) == error


def test_an_excerpt_shows_an_early_error_in_its_context_and_the_end(tmp_path):
    error = "a.c:1: \x1b[01;31m\x1b[Kerror: \x1b[mno"
    log = log_of(tmp_path, *numbered(0, 50), error, *numbered(50, 90_000))
    assert log_excerpt(log).splitlines() == [
        *(*numbered(48, 50), "a.c:1: error: no", *numbered(50, 57)),
        *(GAP, *numbered(89_990, 90_000)),
    ]


def stage_of(command, **fields):
    return StageRecord(
        "run", 1, "log", None, 0, 0, 1, steps=(StepResult("run", command, 1, 0, 1),), **fields
    )


def test_the_line_of_a_marker_wins_over_an_earlier_error(tmp_path):
    log = log_of(tmp_path, "error: harmless", *numbered(0, 50), "the sum is off", *numbered(0, 50))
    stage = stage_of("./add", marker="is off")
    assert first_error(log, stage) == "the sum is off"
    assert "the sum is off" in log_excerpt(log, stage)


def test_only_the_output_of_the_command_that_failed_is_searched(tmp_path):
    command = "./add ||\n echo 'error: no'"
    log = log_of(tmp_path, "$ ./generate", "error: harmless", f"$ {command}", "error: this")
    assert first_error(log, stage_of(command)) == "error: this"


@pytest.mark.parametrize("after", range(30))
def test_an_excerpt_shows_no_line_twice_and_marks_what_it_leaves_out(tmp_path, after):
    lines = [*numbered(0, 30), "error: this", *numbered(30, 30 + after)]
    shown = log_excerpt(log_of(tmp_path, *lines)).splitlines()
    assert "error: this" in shown and shown[-1] == lines[-1]
    assert len(set(shown)) == len(shown) <= 21
    assert (GAP in shown) == (shown != lines[-len(shown) :])


def test_an_error_in_the_middle_of_a_huge_line_is_shown(tmp_path):
    excerpt = log_excerpt(log_of(tmp_path, f"{'x' * 10**6} error: this {'y' * 10**6}"))
    assert "error: this" in excerpt and len(excerpt) < 4000


def test_a_pipe_in_the_place_of_a_log_reads_as_empty(tmp_path):
    os.mkfifo(tmp_path / "log")
    assert log_excerpt(tmp_path / "log") == log_tail(tmp_path / "log") == ""


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("::error::x", ": :error::x"),
        ("a\n \t\x1b[1m::add-mask::x", "a\n \t: :add-mask::x"),
        ("a\r::error::x", "a::error::x"),
        ("see ##[error]x", "see ## [error]x"),
        ("tests/a.py::test_b[1]", "tests/a.py::test_b[1]"),
    ],
)
def test_no_line_for_the_terminal_is_a_workflow_command(text, shown):
    assert for_terminal(text) == shown
