import pytest

from npuflow.sources.shell_syntax import can_hide_a_failure, wrapped


@pytest.mark.parametrize(
    "text", ["a\nb", "a | tee log", "a; b", "set -e\na | b", "a && b |& c", "a 2>&1 | b"]
)
def test_a_command_whose_failure_sh_would_hide_is_found(text):
    assert can_hide_a_failure(text)


@pytest.mark.parametrize(
    "text",
    [
        "a && b || c\n",
        "grep 'a|b;c' \"x|y\"",
        "a \\\n  --flag",
        "# build it\na # | b",
        "set -eu\na\nb",
        "a &&\n b",
        "python - <<EOF\nprint(1); print(2)\nEOF",
    ],
)
def test_a_safe_command_gets_no_notice(text):
    assert not can_hide_a_failure(text)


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
