import pytest

from npuflow.sources.ctest.arguments import parse_arguments
from npuflow.sources.ctest.resources import read_spec
from npuflow.sources.ctest.source import tree_suite
from npuflow.suites.errors import InputError

CYCLE = """add_test(b true)
set_tests_properties(a PROPERTIES DEPENDS b)
set_tests_properties(b PROPERTIES DEPENDS a)"""
MULTI = "CMAKE_GENERATOR:INTERNAL=Ninja Multi-Config\nCMAKE_CONFIGURATION_TYPES:STRING=Debug;Fast"


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("other.txt", "not a configured CMake build folder"),
        ("CMakeLists.txt", "this is a source folder"),
        ("CMakeCache.txt", "enable_testing"),
    ],
)
def test_a_folder_that_is_not_configured_is_told_apart(tmp_path, file, message):
    (tmp_path / file).touch()
    with pytest.raises(InputError, match=message):
        tree_suite(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "args", "variables", "message"),
    [
        ({}, (), {"PATH": "/absent"}, "ctest is not on PATH"),
        ({}, ("--", "-L", "npu"), {}, "`-L npu` selects none of its 1 tests"),
        ({"CTestTestfile.cmake": CYCLE}, (), {}, "wait for each other"),
        ({"CTestTestfile.cmake": "add_tset(b)"}, (), {}, 'Unknown CMake command "add_tset"'),
        ({"CTestCustom.cmake": "set(CTEST_CUSTOM_PRE_TEST x)"}, (), {}, "`x` of CTestCustom"),
        ({"CMakeCache.txt": MULTI}, (), {}, "configurations Debug, Fast"),
        ({"CMakeCache.txt": "CMAKE_CACHEFILE_DIR:INTERNAL=/old"}, (), {}, "configured in /old"),
    ],
)
def test_a_tree_that_cannot_run_is_refused_with_the_cause(tree, files, args, variables, message):
    tree.only_tests("add_test(a true)\n")
    for name, text in files.items():
        with (tree.build / name).open("a") as file:
            file.write(f"{text}\n")
    ran = tree.run(*args, **variables)
    assert ran.code == 2, ran.said
    assert message in ran.said


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--repeat", "until-pass:3"], "--retries"),
        (["-T", "MemCheck"], '"-T" is not supported'),
        (["-R"], "needs a value"),
        (["--timeout", "soon"], "number of seconds"),
        (["--resource-spec-file", "absent.json"], "no such file"),
    ],
)
def test_an_argument_that_would_be_lost_is_refused(tmp_path, args, message):
    with pytest.raises(InputError, match=message):
        parse_arguments(args, [tmp_path])


def test_arguments_are_read_in_each_of_their_spellings_and_can_be_read_again(tmp_path):
    args = ["-j8", "--parallel", "4", "-CFast", "--tests-regex=a=b", "-V", "--timeout", "5", "-U"]
    parsed = parse_arguments(args, [tmp_path])
    assert (parsed.config, parsed.timeout_s) == ("Fast", 5)
    assert parsed.selection[:2] == ("--tests-regex", "a=b")
    assert parse_arguments(parsed.words, [tmp_path]) == parsed


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b'{"local": [{"gpus": [{"id": "0", "slots": -1}]}]}', r"local\.0\.gpus\.0\.slots"),
        (b'{"local": [', "Invalid JSON"),
        ("{}".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_broken_resource_specification_is_refused_with_the_place(tmp_path, text, message):
    (tmp_path / "spec.json").write_bytes(text)
    with pytest.raises(InputError, match=message):
        read_spec(tmp_path / "spec.json")
