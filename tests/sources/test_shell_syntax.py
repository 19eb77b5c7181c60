import subprocess

import pytest

from npuflow.sources.shell_syntax import guarded, wrapped
from npuflow.suites.suite import Suite

BASH = Suite("", None, None, ()).shell
THEN = "\necho end"


def result_of(text):
    prologue = "fail() { return 3; }; "
    done = subprocess.run([*BASH, prologue + text], capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize(
    "text",
    [
        "fail && true",
        "true && fail && true  # ünïcode",
        "fail &&  # why\n  true",
        "fail \\\n && true 2>&1 | cat",
        "false || fail && true",
        "for n in 1 2; do fail && true; done",
        "if true; then fail && true; fi",
        "case a in a) fail && true;; esac",
        "f() { fail && true; true; }; f",
        "(fail && true; true)",
        "[ -d / ] && fail && true",
        "fail && cat <<E\na && b\nE",
        "fail <<E && true\ntext\nE",
        "test a && fail && cat <<E\ntext\nE",
        "! true",
        "! echo a | grep -q a",
        "[[ a ]] && ! true",
    ],
)
def test_a_failure_that_bash_would_pass_over_ends_the_command(text):
    assert result_of(text + THEN) == (0, "end\n", "")
    assert result_of(guarded(text + THEN)) == (1 if "!" in text else 3, "", "")


@pytest.mark.parametrize(
    "text",
    [
        "true && echo 'a && b' \"c && d\"",
        "test -f /absent && echo a",
        "[ -f /absent ] && echo a && echo b",
        "! [[ -d / && -d / ]] && echo a",
        "(( 0 )) && echo a",
        "fail && echo a || echo b",
        "if fail && true; then echo a; elif ! true; then echo b; else echo c; fi",
        "while fail && true; do echo a; done",
        "f() { fail && true; echo $?; }; if f; then echo a; fi",
        "set +e; fail && true; echo $?",
        "fail && true & wait",
        "echo $(true && echo a) `true && echo b` $((1 && 2))",
        "cat <<'E'\nfail && true\nE",
        "true && (fail; echo a)",
        "true && { true && echo a; } && x=$(! false)",
        "true && &&",
    ],
)
def test_conditions_and_all_else_mean_what_they_do_in_bash(text):
    assert result_of(guarded(text + THEN)) == result_of(text + THEN)


def test_a_list_at_the_end_needs_no_guard():
    assert guarded("cd out && make\n") == "cd out && make\n"


@pytest.mark.parametrize(
    "marked",
    [
        '@./ops "$dtype"',
        'cd "$NPUFLOW_WORK_DIR" && OMP=1 exec @./ops 2>&1 | tee "a b.log"',
        'mkdir -p out\n@"$NPUFLOW_WORK_DIR/ops" > out/x; cmp a b\necho done',
        "source ./env.sh; @python3 -m pytest || dmesg",
        "cat input | @./ops",
        "> log env A='x y' @ops",
        "/usr/bin/env -u HOME -u USER @/build/ops -u x",
    ],
)
def test_a_wrapper_goes_in_front_of_the_real_program(marked):
    assert wrapped(["cd out", marked.replace("@", "")], "gdb --args") == [
        "cd out",
        marked.replace("@", "gdb --args "),
    ]
