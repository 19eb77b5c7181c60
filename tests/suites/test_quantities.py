import pytest

from npuflow.suites.quantities import parse_bytes, parse_seconds

SIZES = {"2GiB": 2**31, "2 gb": 2 * 10**9, "1.5G": 3 * 2**29, "512Mi": 2**29, "2097152": 2**21}
DURATIONS = {"90": 90, " 90s ": 90, "5 min": 300, "1h30m": 5400, "250ms": 0.25, "1e3": 1000}
NEITHER = ["", "abc", "-1", "0", "nan", "inf", "1e999", "1,5", "1.2.3", "5 parsecs"]


@pytest.mark.parametrize(("text", "size"), SIZES.items())
def test_sizes_are_read_in_their_units(text, size):
    assert parse_bytes(text) == size


@pytest.mark.parametrize(("text", "seconds"), DURATIONS.items())
def test_durations_are_read_in_their_units(text, seconds):
    assert parse_seconds(text) == seconds


@pytest.mark.parametrize("text", [*NEITHER, "8", "1G1M"])
def test_what_is_no_size_is_refused_by_name(text):
    with pytest.raises(ValueError, match=f'"{text}"'):
        parse_bytes(text)


@pytest.mark.parametrize("text", [*NEITHER, "1h30", "1:30", "1.2.3s", "1.5s.5s5"])
def test_what_is_no_duration_is_refused_by_name(text):
    with pytest.raises(ValueError, match=f'"{text}"'):
        parse_seconds(text)
