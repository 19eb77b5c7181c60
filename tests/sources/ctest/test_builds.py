"""Building while testing, with each generator."""

import json
import signal

import pytest
from commands import eventually
from signals import send

from npuflow.records.journal import read_record

pytestmark = pytest.mark.slow

GENERATORS = {"Ninja": (), "Unix Makefiles": (), "Ninja Multi-Config": ("-C", "Release")}
BROKEN = "#build echo 'broken.c:1: error: no such kernel'; false"


def waits_for(file):
    """Only a run that overlaps as it should can get past this. The limit ends a broken test."""
    return f"timeout 100 sh -c 'until test -e {file}; do sleep 0.02; done'"


@pytest.fixture(scope="module", params=GENERATORS)
def fresh(request, new_tree):
    tree = new_tree()
    build = tree.build
    tree.configure(
        """
program(first COST 9)
program(second COST 8)
program(late)
program(reader)
program(broken)
program(inverted WILL_FAIL ON)
program(skipper SKIP_RETURN_CODE 77)
program(copier)
add_custom_command(TARGET copier POST_BUILD COMMAND touch copied.txt)
add_library(lib SHARED broken.c)
program(user)
target_link_libraries(user lib)
add_executable(extra EXCLUDE_FROM_ALL second.c)
add_test(NAME excluded COMMAND extra)
add_executable(behind second.c)
add_test(NAME wrapped COMMAND sh -c "exec $<TARGET_FILE:behind>")
add_executable(unused second.c)
add_custom_target(data ALL COMMAND touch data.txt)
add_test(NAME script COMMAND test -e data.txt)
add_test(NAME builds COMMAND ${CMAKE_COMMAND} --build . --target second --config Release)
add_executable(rejected EXCLUDE_FROM_ALL broken.c)
add_test(NAME rejects COMMAND ${CMAKE_COMMAND} --build . --target rejected --config Release)
set_tests_properties(rejects PROPERTIES WILL_FAIL ON)
""",
        request.param,
        first=f"touch {build}/first-ran; test -e data.txt -a -e copied.txt",
        copier="true",
        second="true",
        late=f"#build {waits_for(build / 'first-ran')}",
        reader="test -e data.txt",
        inverted="test -e data.txt",
        skipper="test -e data.txt || exit 77",
        broken=BROKEN,
        user="true",
    )
    return tree, tree.run("--schedule", "default", "--", *GENERATORS[request.param])


def test_a_test_runs_while_a_later_target_compiles(fresh):
    _, ran = fresh
    assert (ran.statuses["first"], ran.statuses["late"]) == ("PASS", "PASS")


def test_a_compile_error_fails_the_tests_that_need_it_with_its_message(fresh):
    _, ran = fresh
    for name, target in (("broken", "broken"), ("user", "lib")):
        (build,) = ran.record.cases[name].stages
        assert ran.statuses[name] == "FAIL"
        assert f'"{target}" did not build: broken.c:1: error: no such kernel' in build.detail
        assert "no such kernel" in ran.log(name)
    assert ran.record.stop is None


def test_a_test_whose_targets_cannot_be_told_runs_once_after_the_whole_build(fresh):
    _, ran = fresh
    for name in ("script", "builds"):
        assert (ran.statuses[name], len(ran.runs(name))) == ("PASS", 1)


def test_a_test_may_expect_its_own_build_to_fail(fresh):
    _, ran = fresh
    assert ran.statuses["rejects"] == "PASS"


def test_a_file_that_is_not_built_yet_changes_no_verdict(fresh):
    _, ran = fresh
    outcomes = [ran.record.cases[name].outcome for name in ("reader", "skipper", "inverted")]
    assert outcomes == ["passed", "passed", "failed"]


def test_all_of_all_is_built_and_no_other_target(fresh):
    tree, ran = fresh
    assert (ran.statuses["wrapped"], ran.statuses["excluded"]) == ("PASS", "FAIL")
    assert "unused" in tree.linked and "extra" not in tree.linked


def test_the_record_has_the_time_of_the_builds(fresh):
    _, ran = fresh
    build, run = ran.record.cases["first"].stages
    assert build.steps[0].duration_s > 0
    assert build.start_s < build.end_s <= run.start_s + 1e-3
    assert "first" in (ran.folder / build.log).read_text()


@pytest.mark.parametrize("generator", GENERATORS)
def test_a_test_starts_once_its_program_is_linked_while_that_build_goes_on(tree, generator):
    slow = f"#build {waits_for(tree.build / 'quick-ran')}"
    tree.configure("program(quick)\nprogram(slow)", generator, slow=slow, quick="touch quick-ran")
    ran = tree.run("--schedule", "default", "--", *GENERATORS[generator])
    assert ran.statuses == {"quick": "PASS", "slow": "PASS"}


def test_an_early_failure_is_forgiven_only_if_it_missed_a_program_that_was_not_built(tree):
    others = ("caller", "silent", "skipper", "racy")
    gate = "; ".join(waits_for(tree.build / f"{name}-ran") for name in others)
    tree.configure(
        "".join(f"program({name} SKIP_RETURN_CODE 77)\n" for name in (*others, "helper")),
        caller="./hel''per; rc=$?; touch caller-ran; exit $rc",
        silent="test -e ./helper; rc=$?; touch silent-ran; exit $rc",
        skipper="test -e helper || rc=77; touch skipper-ran; exit $rc",
        racy="echo the helper gave a wrong sum; ! mkdir racy-ran",
        helper=f"#build {gate}",
    )
    ran = tree.run("--schedule", "default", "--jobs", "4", "--cards", "0", "--", "-j2")
    endings = {name: [run.ending for run in ran.runs(name)] for name in others}
    assert endings == {
        "caller": ["failed", "passed"],
        "silent": ["failed", "passed"],
        "skipper": ["skipped", "passed"],
        "racy": ["failed"],
    }
    assert [case.case.id for case in ran.record.failures] == ["racy"]


@pytest.mark.parametrize("generator", ["Ninja", "Unix Makefiles"])
def test_nothing_passes_on_a_stale_file(tree, generator):
    tree.configure(
        """
program(host)
program(caller)
program(helper)
program(reader)
add_library(plugin MODULE plugin.c)
add_custom_target(data ALL COMMAND cp ${CMAKE_SOURCE_DIR}/data.c data.txt)
add_executable(extra EXCLUDE_FROM_ALL plugin.c)
add_test(NAME extra COMMAND extra)
""",
        generator,
        host="sh libplugin.so",
        caller="./helper",
        reader="sh data.txt",
        **dict.fromkeys(("helper", "plugin", "data"), "true"),
    )
    tree.build_all("--target", "all", "extra")
    tree.write(plugin="false", data="false", helper="false")
    ran = tree.run("--jobs", "1")
    assert ran.statuses == dict.fromkeys(("host", "caller", "helper", "reader", "extra"), "FAIL")
    assert ran.statuses == tree.ctest()


@pytest.mark.parametrize(
    ("generator", "lists"),
    [
        ("Ninja", "program(bad)"),
        ("Unix Makefiles", "add_library(bad MODULE bad.c)"),
        ("Ninja", 'add_custom_target(once ALL COMMAND sh -c "! mkdir failed" VERBATIM)'),
    ],
)
def test_a_build_that_fails_is_red_even_if_every_selected_test_passes(tree, generator, lists):
    tree.configure(f"program(good)\n{lists}", generator, good="true", bad=BROKEN)
    ran = tree.run("--jobs", "1", "--", "-R", "good")
    assert (ran.code, ran.statuses) == (1, {"good": "PASS"})
    assert "did not build" in ran.said
    assert len(list(ran.folder.glob("logs/*.target.log"))) == 1


def test_a_run_that_is_stopped_after_its_last_test_resumes_with_the_rest_of_the_build(tree):
    stop_once = f"#build if mkdir stopped; then exec sleep 600; fi\n{BROKEN}"
    tree.configure("program(good)\nprogram(bad)", good="true", bad=stop_once)
    results = tree.build.with_name("out")
    with tree.started("--jobs", "1", "--", "-R", "good", results=results) as process:
        eventually((tree.build / "stopped").exists)
        eventually(lambda: read_record(results).cases["good"].ended)
        send(process, signal.SIGTERM)
        assert process.wait(120) == 143
    resumed = tree.run("--resume", "--", "-R", "good", results=results)
    assert (resumed.code, resumed.statuses) == (1, {"good": "PASS"})


def test_out_of_date_programs_still_overlap_under_ninja(tree):
    names = ("a", "b", "c")
    tree.configure("program(a)\nprogram(b)\nprogram(c)", **dict.fromkeys(names, "false"))
    tree.build_all()
    tree.write(a="touch a-ran", b="true", c=f"#build {waits_for(tree.build / 'a-ran')}")
    ran = tree.run("--jobs", "1", "--schedule", "default")
    assert ran.statuses == dict.fromkeys(names, "PASS")


@pytest.fixture(scope="module")
def built(new_tree):
    tree = new_tree().configure(
        "program(good LABELS npu)\nprogram(once)", good="true", once="! mkdir failed-once"
    )
    tree.build_all()
    return tree


def test_a_failure_in_a_built_tree_gets_no_second_try(built):
    ran = built.run("--cards", "0")
    assert ran.statuses == {"good": "PASS", "once": "FAIL"}
    assert (built.linked.count("good"), ran.record.cases["good"].case.stages) == (1, ("run",))


def test_a_run_of_only_the_builds_passes_in_a_built_tree(built):
    assert built.run("--stages", "build").code == 0


def test_a_change_to_the_project_is_seen_before_the_tests_are_listed(tree):
    tree.configure("program(old)", old="true", new="false")
    tree.run()
    with (tree.source / "CMakeLists.txt").open("a") as lists:
        lists.write("\nprogram(new)\n")
    assert tree.run().statuses == {"old": "PASS", "new": "FAIL"}


def test_no_build_and_plans_leave_the_tree_as_it_is(tree):
    tree.configure("program(a LABELS npu)\nadd_test(b true)", a="true")
    before = sorted(tree.build.rglob("*"))
    listed = json.loads(tree.npuflow("list", tree.build, "--json").stdout)
    planned = tree.npuflow("plan", tree.build, "--device", "host")
    ran = tree.run("--no-build")

    assert [(case["name"], case["tags"]) for case in listed] == [("a", ["npu"]), ("b", [])]
    assert planned.returncode == 0, planned.stderr
    assert ran.statuses == {"a": "FAIL", "b": "PASS"}
    assert sorted(tree.build.rglob("*")) == before


def test_two_entries_of_one_tree_never_build_at_once(tree):
    alone = "#build mkdir busy; sleep 0.2; rmdir busy"
    tree.configure("program(a)\nprogram(b)", a=alone, b=alone)
    entries = [
        {"name": "ready", "run": "true", "cards": 0},
        {"name": "x", "ctest": {"dir": "build", "args": ["-R", "a"]}, "needs": "ready"},
        {"name": "y", "ctest": {"dir": "build", "args": ["-R", "b"]}},
    ]
    suite = tree.build.with_name("npuflow.yaml")
    suite.write_text(json.dumps({"cases": entries}))
    ran = tree.run("--jobs", "1", command=("run", suite))
    assert ran.statuses == dict.fromkeys(("ready", "x/a", "y/b"), "PASS")
    assert len((tree.build / "built.log").read_text().split()) == 4


def test_the_printed_command_repeats_a_test(tree):
    tree.configure("program(a)\nprogram(b)", a="false", b="true")
    start = tree.run("--", "-R", "a|b", "--output-on-failure").record.start
    words = (*start.repeat_command[1:], "--exact-filter", "a", *start.repeat_end)
    again = tree.npuflow(*words)
    assert (again.returncode, start.repeat_end) == (1, ("--", "-R", "a|b")), again.stderr
