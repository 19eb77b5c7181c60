import pytest

from npuflow.sources.shell_syntax import wrapped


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
