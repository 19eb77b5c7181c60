import pytest
from hypothesis import given
from hypothesis import strategies as st

from npuflow.processes.markers import Markers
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


@given(padding=st.integers(0, 20_000), piece=st.integers(1, 9000), newline=st.booleans())
def test_a_marker_is_found_however_the_output_is_cut(padding, piece, newline):
    data = b"\xff" * padding + "érror 507015".encode() + b"\n" * newline
    markers = Markers([r"érror \d{6}"])
    piece = max(piece, padding // 100)
    for start in range(0, len(data), piece):
        markers.feed(data[start : start + piece])
    assert markers.finish() == "érror 507015"


def test_a_marker_for_a_whole_line_does_not_match_a_piece_of_one():
    markers = Markers(["^FAIL$"])
    for piece in (b"no ", b"FAIL", b"\nFAIL", b"SAFE\n"):
        markers.feed(piece)
    assert not markers.finish()
