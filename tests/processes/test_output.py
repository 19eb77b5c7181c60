import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from npuflow.processes import markers
from npuflow.processes.markers import Markers, OutputCheck
from npuflow.processes.output import HEAD_BYTES, TAIL_BYTES, Log


@pytest.mark.parametrize("size", [0, HEAD_BYTES, HEAD_BYTES + TAIL_BYTES])
def test_output_up_to_the_cap_is_kept_byte_for_byte(tmp_path, size):
    data = (bytes(range(251)) * (size // 251 + 1))[:size]
    log = Log(str(tmp_path / "log"), append=False)
    for start in range(0, size, 65_521):
        log.write(data[start : start + 65_521])
    log.close()
    assert (tmp_path / "log").read_bytes() == data


def test_a_log_that_cannot_be_written_keeps_the_cause():
    log = Log("/dev/full", append=True)
    log.write(b"output")
    log.close()
    assert log.error == "/dev/full: No space left on device"


def test_a_log_is_not_written_through_a_link(tmp_path):
    (tmp_path / "log").symlink_to(tmp_path / "elsewhere")
    log = Log(str(tmp_path / "log"), append=False)
    log.close()
    assert log.error and not (tmp_path / "elsewhere").exists()


def test_a_named_pipe_in_the_place_of_a_log_is_an_error_and_no_hang(tmp_path):
    os.mkfifo(tmp_path / "log")
    assert Log(str(tmp_path / "log"), append=False).error


@given(padding=st.integers(0, 20_000), piece=st.integers(1, 9000), newline=st.booleans())
def test_a_marker_is_found_however_the_output_is_cut(padding, piece, newline):
    data = b"\xff" * padding + "érror 507015".encode() + (b"\n" if newline else b"")
    search = Markers([r"érror \d{6}"])
    piece = max(piece, padding // 100)
    for start in range(0, len(data), piece):
        search.feed(data[start : start + piece])
    assert search.finish() == "érror 507015"


def test_a_marker_for_a_whole_line_does_not_match_a_piece_of_one():
    search = Markers(["^FAIL$"])
    for piece in (b"no ", b"FAIL", b"\nFAIL", b"SAFE\n"):
        search.feed(piece)
    assert not search.finish()


def found(patterns, *pieces):
    check = OutputCheck(patterns)
    for piece in pieces:
        check.feed(piece)
    return check.finish()[0]


@pytest.mark.parametrize(
    "output",
    [
        b"\x1b[1;31m[ERROR]\x1b[0m bad\n",
        b"\x1b[01m\x1b[K[ERROR] \x1b[38:5:9mbad\x1b[m\x1b[K\n",
        b"\x1b(B\x1b[m\x0f[ERROR] bad\r\n",
        b"copying 50%\r\x1b[2K[ERROR] bad",
        b"copying 50%\x1b[1G[ERROR] bad\n",
        b"[ERROR] \x1b]8;;file:///a\x1b\\bad\x1b]8;;\x07\n",
        b"|\b/\b[E\bERROR] bad\x07\n",
        b"\xef\xbb\xbf[ERROR] bad\n",
    ],
)
def test_a_marker_matches_the_line_as_a_terminal_shows_it(output):
    for cut in range(len(output)):
        assert found([r"^\[ERROR\] bad$"], output[:cut], output[cut:]) == "[ERROR] bad"


def test_terminal_codes_match_only_a_pattern_that_is_written_for_them():
    red = b"\x1b[31mlate\x1b[0m\n"
    assert not found([r"\d+m"], red)
    assert found([r"\x1b\[31m\w+"], red) == "late"


def test_the_cut_in_a_long_line_is_not_the_start_of_a_line():
    assert not found(["^FAIL"], b"." * 5000 + b"FAIL".ljust(4096, b"."), b"\n")


def test_a_leading_wildcard_costs_nothing_on_a_long_line():
    line = b"x" * 2**20
    assert not found([".*error.*"], line + b"\n")
    assert found(["(?i).*error.*"], line + b"\nan ERROR here\n") == "an ERROR here"


def test_a_pattern_that_takes_too_long_passes_nothing_and_hides_no_other(monkeypatch):
    monkeypatch.setattr(markers, "_ALLOWANCE_S", 0.05)
    trap = b"a" * 80 + b"!\n"
    assert "'(a+)+$' took too long" in found(["(a+)+$"], trap)
    assert found(["(a+)+$", "FATAL"], trap, trap, b"FATAL\n") == "FATAL"
    check = OutputCheck([], skip=["(a+)+$"])
    check.feed(trap)
    assert "took too long" in check.finish()[0]
