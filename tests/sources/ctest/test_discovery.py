"""Tests that can be listed only once their target is built."""

import json
import shutil
import signal
from pathlib import Path

import pytest
from commands import eventually
from git_repos import commit_all
from signals import send

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[3] / "examples" / "cmake"
LISTS = """
add_executable(alpha alpha.c)
add_executable(beta beta.c)
gtest_discover_tests(alpha DISCOVERY_TIMEOUT 60 PROPERTIES LABELS npu)
gtest_discover_tests(beta DISCOVERY_TIMEOUT 60 DISCOVERY_MODE PRE_TEST)
"""
BROKEN = "#build echo 'error: no such kernel'; false"


def program(suite, *names):
    """Answers as a GoogleTest program does. The tests with "bad" in their names fail."""
    listing = "".join(rf"  {name}\n" for name in names)
    return rf"case $1 in --gtest_list*) printf '{suite}.\n{listing}';; *bad*) exit 1;; esac"


def discovering(tree, generator="Ninja", lists=LISTS):
    return tree.configure(
        lists, generator, alpha=program("A", "one", "DISABLED_off"), beta=program("B", "one", "bad")
    )


EVERYTHING = {"A.one": "PASS", "A.off": "SKIP", "B.one": "PASS", "B.bad": "FAIL"}


@pytest.mark.parametrize("generator", ["Ninja Multi-Config", "Unix Makefiles"])
def test_discovered_tests_join_the_run_and_an_old_list_of_them_is_never_used(tree, generator):
    config = ("--", "-C", "Debug")
    assert discovering(tree, generator).run(*config).statuses == EVERYTHING

    tree.write(alpha=program("A", "bad"), beta=BROKEN)
    ran = tree.run(*config)
    assert ran.statuses == {"A.bad": "FAIL", "beta_NOT_BUILT": "FAIL"}
    assert "no such kernel" in ran.log("beta_NOT_BUILT")


def test_selections_reach_tests_that_are_not_listed_yet(new_tree):
    by_label = discovering(new_tree()).run("--", "-L", "npu")
    by_name = discovering(new_tree()).run("--exact-filter", "B.one", "--repeat", "2")
    assert by_label.statuses == {"A.one": "PASS", "A.off": "SKIP"}
    assert by_name.statuses == dict.fromkeys(("B.one", "B.one #1", "B.one #2"), "PASS")


def test_a_selection_that_no_discovered_test_fits_is_not_green(tree):
    ran = discovering(tree).run("--", "-R", "nothing")
    assert ran.code == 2
    assert "selects none" in ran.said


def test_shards_in_one_tree_cover_every_discovered_test_once(tree):
    discovering(tree)
    shards = [tree.run("--shard", f"{n}/2") for n in (1, 2)]
    merged = tree.build.with_name("merged")
    ended = tree.npuflow("merge", *(shard.folder for shard in shards), "--results", merged)
    results = json.loads((merged / "report.json").read_text())["results"]
    assert ended.returncode == 1, ended.stderr
    assert {result["example"]: result["status"] for result in results} == EVERYTHING
    assert [len(shard.statuses) for shard in shards] == [2, 2]


def test_a_rerun_has_the_failed_tests_and_those_of_a_target_that_now_builds(tree):
    discovering(tree).write(alpha=BROKEN)
    first = tree.run()
    assert first.statuses == {"alpha_NOT_BUILT": "FAIL", "B.one": "PASS", "B.bad": "FAIL"}
    tree.write(alpha=program("A", "one"))
    tree.build_all()
    again = tree.run("--rerun-failed", results=first.folder)
    assert again.statuses == {"A.one": "PASS", "B.bad": "FAIL"}


def test_a_stopped_run_resumes_with_the_tests_that_it_had_not_discovered(tree):
    stop_once = "#build if mkdir stopped; then exec sleep 600; fi"
    discovering(tree).write(beta=f"{stop_once}\n{program('B', 'one', 'bad')}")
    results = tree.build.with_name("out")
    with tree.started("--jobs", "1", "--schedule", "default", results=results) as process:
        eventually((tree.build / "stopped").exists)
        send(process, signal.SIGTERM)
        assert process.wait(120) == 143
    assert tree.run("--resume", results=results).statuses == EVERYTHING


@pytest.mark.parametrize("set_up", ["discovered", "ordinary"])
def test_a_fixture_holds_across_discovered_tests(tree, set_up):
    lists = LISTS.replace("LABELS npu", "FIXTURES_REQUIRED db")
    if set_up == "discovered":
        lists = lists.replace("PRE_TEST", "PRE_TEST PROPERTIES FIXTURES_SETUP db")
    else:
        lists += "add_test(db false)\nset_tests_properties(db PROPERTIES FIXTURES_SETUP db)"
    ran = discovering(tree, lists=lists).run("--jobs", "1")
    assert ran.statuses == tree.ctest()
    assert "set-up fixture" in ran.runs("A.one")[-1].detail


def test_a_test_waits_for_one_that_a_later_target_discovers(tree):
    ran = discovering(tree, lists=LISTS.replace("LABELS npu", "DEPENDS B.bad")).run(
        "--jobs", "1", "--cards", "0"
    )
    assert ran.statuses == EVERYTHING
    assert ran.runs("B.bad")[0].end_s <= ran.runs("A.one")[0].start_s


def test_a_script_that_leaves_no_placeholder_loses_no_test(tree):
    tree.configure(
        """
program(a)
add_custom_target(late ALL COMMAND cp ${CMAKE_SOURCE_DIR}/late.c late.cmake)
file(WRITE ${CMAKE_BINARY_DIR}/find.cmake "include(${CMAKE_BINARY_DIR}/late.cmake OPTIONAL)")
set_property(DIRECTORY PROPERTY TEST_INCLUDE_FILES ${CMAKE_BINARY_DIR}/find.cmake)
""",
        a="true",
        late="add_test(late false)",
    )
    assert tree.run().statuses == {"a": "PASS", "late": "FAIL"}


def test_an_old_program_that_cannot_list_its_tests_is_built_again(tree):
    discovering(tree).write(beta="exit 1")
    tree.build_all()
    tree.write(beta=program("B", "one", "bad"))
    assert tree.run().statuses == EVERYTHING


def test_the_tests_of_cmakes_own_discover_tests_join_the_run(tree, cmake_version):
    if cmake_version < (4, 5):
        pytest.skip("needs CMake 4.5")
    lists = r"""
foreach(name alpha beta)
  add_executable(${name} ${name}.c)
  discover_tests(COMMAND ${name} DISCOVERY_ARGS list DISCOVERY_MATCH "^(.+)$"
                 TEST_NAME "${name}.\\1" TEST_ARGS "\\1")
endforeach()
add_executable(helper alpha.c)
add_test(NAME script COMMAND sh -c "./hel''per true" BUILD_DEPENDS helper)
"""
    source = r"case $1 in list) printf 'true\nfalse\n';; *) $1;; esac"
    ran = tree.configure(lists, alpha=source, beta=BROKEN).run("--", "-E", "false")
    assert ran.statuses == {"alpha.true": "PASS", "beta_NOT_BUILT": "FAIL", "script": "PASS"}


def test_a_real_googletest_project_runs_from_an_unbuilt_tree(tree):
    if not Path("/usr/include/gtest/gtest.h").exists():
        pytest.skip("GoogleTest is not installed")
    head = "cmake_minimum_required(VERSION 3.20)\nproject(real CXX)\nenable_testing()\n"
    lists = """
find_package(GTest REQUIRED)
include(GoogleTest)
set_source_files_properties(real.c PROPERTIES LANGUAGE CXX)
add_executable(real real.c)
target_link_libraries(real GTest::gtest_main)
gtest_discover_tests(real DISCOVERY_TIMEOUT 60)
"""
    source = """#include <gtest/gtest.h>
TEST(Real, Passes) {}
TEST(Real, Fails) { FAIL(); }
TEST(Real, Skips) { GTEST_SKIP(); }"""
    ran = tree.configure(lists, head=head, real=source).run()
    expected = {"Real.Passes": "PASS", "Real.Fails": "FAIL", "Real.Skips": "SKIP"}
    assert ran.statuses == expected == tree.ctest()
    assert sum(case.stages[0].steps[0].duration_s for case in ran.record.cases.values()) > 0


def test_the_example_passes(tree):
    shutil.copytree(EXAMPLE, tree.source)
    ran = tree.run(command=("run", tree.source))
    assert ran.code == 0, ran.said
    assert set(ran.statuses.values()) == {"PASS"}


def test_the_paths_and_metric_rules_of_overrides_reach_discovered_tests(tree):
    slow = """test "$1" = --gtest_list_tests || echo '{"us": 20}' > $NPUFLOW_METRICS"""
    discovering(tree).write(alpha=f"{slow}\n{program('A', 'one')}")
    metrics = {"us": {"better": "lower", "tolerance": "5%"}}
    rule = {"match": "A.*", "paths": "alpha.c", "metrics": metrics}
    entry = {"name": "c", "ctest": {"dir": "../build"}, "paths": "cc", "overrides": [rule]}
    baseline = {"version": 1, "card_kinds": {"host": {"c/A.one": {"us": 10}}}}
    files = {
        "npuflow.yaml": json.dumps({"ignore_paths": "**", "cases": [entry]}),
        "npuflow-baseline.json": json.dumps(baseline),
    }
    commit_all(tree.source, [("main", files, ())])
    ran = tree.run("--changed-since", "main", command=("run", tree.source))
    assert ran.results["c/A.one"]["reason"] == "worse than its baseline"
