import fcntl
import json
import os
import select
import subprocess

import pytest
from commands import NPUFLOW, eventually, npuflow, write_suite

pytestmark = pytest.mark.slow


def test_all_output_reaches_a_slow_reader_of_a_pipe_that_does_not_block(tmp_path):
    write_suite(tmp_path, [{"name": f"case {n}", "run": "true"} for n in range(300)])
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    os.set_blocking(writer, False)
    with subprocess.Popen([NPUFLOW, "list", tmp_path, "--json"], stdout=writer) as listing:
        eventually(lambda: not select.select([], [writer], [], 0)[1])
        assert not os.get_blocking(writer)
        os.close(writer)
        with os.fdopen(reader) as output:
            assert len(json.load(output)) == 300
    assert listing.returncode == 0


def test_a_reader_that_has_gone_causes_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([NPUFLOW, "schema"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def test_bash_completes_commands_and_flags():
    script = npuflow("completion", "bash").stdout

    def completed(*words):
        line = " ".join(words)
        ask = f"""
            COMP_WORDS=({line}); COMP_CWORD={len(words) - 1}; COMP_LINE="{line}"
            $(complete -p npuflow | sed 's/.*-F \\([^ ]*\\).*/\\1/'); echo "${{COMPREPLY[@]}}"
        """
        return subprocess.run(["bash"], input=script + ask, capture_output=True, text=True).stdout

    assert completed("npuflow", "bis").split() == ["bisect"]
    assert completed("npuflow", "run", "--rer").split() == ["--rerun-failed"]
