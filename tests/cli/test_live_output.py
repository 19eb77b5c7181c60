from itertools import takewhile

import pytest
from commands import background, write_suite

pytestmark = pytest.mark.slow


def test_output_is_printed_while_its_command_runs_with_its_case_on_each_line(tmp_path):
    waits = "echo early; until test -e seen; do sleep 0.02; done; printf '::error::late'"
    cases = [{"name": "a", "build": "seq 30000", "run": waits}]
    with background(*write_suite(tmp_path, cases), "--no-prefect", "--live") as run:
        before = list(takewhile("[a] early\n".__ne__, run.stdout))
        (tmp_path / "seen").touch()
        after = run.stdout.read().splitlines()
        assert run.wait() == 0
    assert [line for line in before if line[4:5].isdigit() and line.startswith("[a] ")] == [
        f"[a] {number}\n" for number in range(1, 30001)
    ]
    assert after[0] == "[a] ::error::late"
