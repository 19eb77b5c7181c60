import pytest

from npuflow.sources.junit import read_junit


def read(text, encoding="utf-8"):
    return [(test.name, test.status, test.message) for test in read_junit(text.encode(encoding))]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_tools_way_to_say_a_result_is_read(encoding):
    assert read(
        """<testsuites><testsuite name="s">
        <testcase classname="矩阵" name="passes" time="1,5"><system-out>x</system-out></testcase>
        <testcase name="fails"><failure message="2 != 3">trace</failure><skipped/></testcase>
        <testcase name="errs"><error><![CDATA[ no card]]></error></testcase>
        <testcase name="skips"><skipped message="no bf16"/></testcase>
        <testcase name="disabled" status="notrun" result="suppressed"/>
        <testcase name="ctest" classname="ctest" status="fail"/>
        <testcase name="flaky"><flakyFailure message="once"/></testcase>
        </testsuite></testsuites>""",
        encoding,
    ) == [
        ("矩阵.passes", "PASS", ""),
        ("fails", "FAIL", "2 != 3"),
        ("errs", "FAIL", "no card"),
        ("skips", "SKIP", "no bf16"),
        ("disabled", "SKIP", ""),
        ("ctest", "FAIL", ""),
        ("flaky", "PASS", ""),
    ]


@pytest.mark.parametrize("suite", ['<testsuite errors="1">', "<testsuite><error/>"])
def test_a_failure_outside_every_test_still_counts(suite):
    assert [test[1] for test in read(f'{suite}<testcase name="a"/></testsuite>')] == [
        "PASS",
        "FAIL",
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not well-formed"),
        ('<testsuite><testcase name="a"/>', "not well-formed"),
        ('<?xml version="1.0" encoding="nonsense"?><a/>', "not well-formed"),
        ("<testsuites/>", "no test"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><testcase name="&b;"/>', "entity"),
        ("<a>" * 1000, "nested"),
    ],
)
def test_a_broken_file_is_refused_with_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        read(text)
