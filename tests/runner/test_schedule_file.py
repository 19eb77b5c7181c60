import pytest
from hypothesis import given
from hypothesis import strategies as st

from npuflow.runner.planning.schedule_file import (
    check_schedule,
    listed_ids,
    read_schedule,
    write_schedule,
)
from npuflow.suites.case import Case, Variant
from npuflow.suites.errors import InputError


@pytest.mark.parametrize(
    "content",
    [
        b"add\nsoft max\n",
        b"\xef\xbb\xbfadd\r\nsoft max",
        b"add\rsoft max\r",
        b"# nightly\n\n  add\t# slow\n#gone\nsoft max#why\n",
        b'"add" # quoted\n"soft max"\n',
    ],
)
def test_comments_blank_lines_and_line_ends_do_not_matter(tmp_path, content):
    (path := tmp_path / "order.txt").write_bytes(content)
    assert read_schedule(path) == ["add", "soft max"]


@pytest.mark.slow
@given(names=st.lists(st.text(min_size=1) | st.text(' #"\\a\ufeff\n', min_size=1)))
def test_an_exported_file_reads_back_the_same(tmp_path_factory, names):
    path = tmp_path_factory.getbasetemp() / "schedules" / "order.txt"
    write_schedule(path, names)
    assert read_schedule(path) == names


def test_only_names_that_need_quotes_get_them(tmp_path):
    write_schedule(path := tmp_path / "order.txt", ["ops/add [dav-2201 npu]", "bug #7"])
    assert path.read_text() == 'ops/add [dav-2201 npu]\n"bug #7"\n'


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no such schedule file"),
        ("add\n".encode("utf-16"), "not UTF-8"),
        ("add\n".encode("utf-16-le"), "not UTF-8"),
        (b'add\n"a\\q"\n', r"order.txt:2: .*backslash"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(tmp_path, content, cause):
    path = tmp_path / "order.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_schedule(path)


def test_a_folder_is_neither_read_nor_written(tmp_path):
    with pytest.raises(InputError, match="Is a directory"):
        read_schedule(tmp_path)
    with pytest.raises(InputError, match="Is a directory"):
        write_schedule(tmp_path, ["add"])


def test_the_strict_check_names_every_kind_of_mismatch(tmp_path):
    with pytest.raises(InputError) as refusal:
        check_schedule(tmp_path, ["a", "old", "a", "skipped"], ["a", "new"], ["skipped"])
    assert str(refusal.value).splitlines()[1:4] == [
        '  missing: "new"',
        '  stale (not in the suite): "old"',
        '  repeated: "a"',
    ]


def test_a_skipped_case_may_be_listed_or_not(tmp_path):
    for listed in (["a"], ["skipped", "a"]):
        assert check_schedule(tmp_path, listed, ["a"], ["skipped"]) is None


def test_a_name_may_stand_once_for_all_its_modes_or_once_for_each(tmp_path):
    cases = [Case(n, tmp_path, variant=Variant("x", m)) for n in "ab" for m in ("npu", "cpu")]
    names = [case.name for case in cases]
    assert listed_ids("baba", cases) == ["b [x npu]", "a [x npu]", "b [x cpu]", "a [x cpu]"]
    assert listed_ids("ba", cases) == ["b [x npu]", "b [x cpu]", "a [x npu]", "a [x cpu]"]
    check_schedule(tmp_path, "bab", names, names)
    with pytest.raises(InputError, match='repeated: "b"'):
        check_schedule(tmp_path, "babb", names, names)
