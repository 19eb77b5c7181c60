"""The installed CTest is the reference for every verdict."""

import re
from collections import Counter
from random import Random

import pytest
from commands import write_suite
from process_marks import is_alive, pid_in

pytestmark = pytest.mark.slow

OUTPUTS = ("", "ok", r"ok\n", r"ok\r\n", r"1 ok\nerror 42\n", r"a\0b", r"skip\n", "d{2}", r"a\rb")
ENDINGS = ("exit 0",) * 4 + ("exit 1", "exit 77", "exit 139", "kill -SEGV $$", "kill -TERM $$")
PATTERNS = ("ok", "^ok$", "^ok\n$", "ok.error", r"\d{2}", "[0-9]+", "skip;^$", "^a\nb", ".+", "(")
CHANGES = (
    *("V=set:x", "V=unset:", "V=reset:", "V=string_append:y", "V=path_list_prepend:z"),
    *("V=cmake_list_append:c", "V=path_list_append:", "V=nonsense:1"),
)


def generated_test(rng, number, cmake_version):
    properties = {}

    def sometimes(chance, name, *values):
        if rng.random() < chance:
            properties[name] = rng.choice(values)

    for kind, chance in (("PASS", 0.3), ("FAIL", 0.2), ("SKIP", 0.1)):
        sometimes(chance, f"{kind}_REGULAR_EXPRESSION", *PATTERNS)
    sometimes(0.3, "WILL_FAIL", "ON", "ON", "OFF")
    sometimes(0.2, "SKIP_RETURN_CODE", 77, 0, 139)
    sometimes(0.05, "DISABLED", "ON")
    sometimes(0.08, "REQUIRED_FILES", "absent", "plain")
    sometimes(0.1, "DEPENDS", "unknown", f"t{rng.randrange(number + 1) - 1}")
    sometimes(0.1, "RESOURCE_LOCK", "a", "a;b")
    sometimes(0.03, "RUN_SERIAL", "ON")
    sometimes(0.05, "PROCESSORS", 2, 64)
    sometimes(0.3, "ENVIRONMENT", "V=declared", "V=", "V=a=b")
    changes = ";".join(rng.choices(CHANGES, [9] * 7 + [1], k=3))
    # CTest 3.25 appends to the value that it was told to unset. Later ones keep to their manual.
    if cmake_version >= (4, 5) or not re.search(r"unset:;V=\w+pend", changes):
        sometimes(0.3, "ENVIRONMENT_MODIFICATION", changes)
    # Ten tests share a fixture. Earlier ones set it up, so there is no cycle.
    fixture, place = divmod(number, 10)
    if place < 2:
        sometimes(0.6, "FIXTURES_SETUP", f"f{fixture}")
        sometimes(0.3, "FIXTURES_REQUIRED", f"f{fixture - 1}")
    elif place < 9:
        sometimes(0.3, "FIXTURES_REQUIRED", f"f{fixture}")
    else:
        sometimes(0.7, "FIXTURES_CLEANUP", f"f{fixture - 1}")
    script = (
        f'echo "${{V-unset}}" > "$SEEN/t{number}"; '
        f"printf '{rng.choice(OUTPUTS)}' >&{rng.choice((1, 2))}; {rng.choice(ENDINGS)}"
    )
    program = rng.choices(("sh", "./plain", "absent", "./unrunnable"), (30, 3, 1, 1))[0]
    settings = " ".join(f"{name} [=[{value}]=]" for name, value in properties.items())
    return (
        f"add_test(t{number} {program} -c [=[{script}]=])\n"
        f"set_tests_properties(t{number} PROPERTIES LABELS any {settings})\n"
    )


def test_generated_combinations_of_properties_get_the_verdicts_of_ctest(new_tree, cmake_version):
    rng, tree = Random(1), new_tree()
    tree.only_tests("".join(generated_test(rng, number, cmake_version) for number in range(400)))
    for name, mode in (("plain", 0o755), ("unrunnable", 0o644)):
        (tree.build / name).write_text('eval "$2"\n')
        (tree.build / name).chmod(mode)
    ours, theirs = tree.build / "ours", tree.build / "theirs"
    ours.mkdir()
    theirs.mkdir()

    ran = tree.run("--cards", "0", SEEN=str(ours), V="inherited")
    expected = tree.ctest(SEEN=str(theirs), V="inherited")

    assert ran.statuses == expected
    assert min(Counter(expected.values())[status] for status in ("PASS", "FAIL", "SKIP")) > 30
    assert {f.name: f.read_text() for f in ours.iterdir()} == {
        f.name: f.read_text() for f in theirs.iterdir()
    }


@pytest.fixture(scope="module")
def special(new_tree):
    tree = new_tree().only_tests(r"""
macro(test name script)
  add_test(${name} sh -c "${script}")
  set_tests_properties(${name} PROPERTIES LABELS any ${ARGN})
endmacro()
test(hangs "exec sleep 100" TIMEOUT 0.2 WILL_FAIL ON)
test(default_limit "exec sleep 100")
test(no_limit "sleep 1.2" TIMEOUT 0)
test(own_limit "sleep 1.2" TIMEOUT 100)
test(shortened "echo go && exec sleep 100" TIMEOUT 100)
set_tests_properties(shortened PROPERTIES TIMEOUT_AFTER_MATCH "0.2;go")
test(long_output "yes | head -c 1500000 && echo error && yes | head -c 1500000"
     TIMEOUT 100 FAIL_REGULAR_EXPRESSION "y.error.y")
test(late_output "(sleep 0.3 && echo error) &" TIMEOUT 100 FAIL_REGULAR_EXPRESSION error)
test(open_output "while sleep 0.1 && echo\ndo :\ndone &" TIMEOUT 0.2)
test(no_folder "true" WORKING_DIRECTORY /absent WILL_FAIL ON)
test(variables "test $CTEST_INTERACTIVE_DEBUG_MODE$CMAKE_CONFIG_TYPE = 1Fast" TIMEOUT 100)
test(ignored "false")
set(ENV{SCRIPT} "a;b")
add_test(shared sh -c [=[test "$CUSTOM/$SCRIPT/$OWN/${GONE-none}" = "1/a;b/3/none"]=])
set_tests_properties(shared PROPERTIES ENVIRONMENT OWN=3 TIMEOUT 100)
test(prepared "test -e before" TIMEOUT 100)
add_test(words sh -c [=[test "$1/$2/$3/$#" = 'a;b//${c} "d" \/3']=] - "a;b" "" [=[${c} "d" \]=])
set_tests_properties(words PROPERTIES TIMEOUT 100)
""")
    (tree.build / "DartConfiguration.tcl").write_text("TimeOut: 1\n")
    (tree.build / "CTestCustom.ctest").write_text("""
set(CTEST_CUSTOM_TESTS_IGNORE ignored)
set(CTEST_CUSTOM_PRE_TEST "touch before")
set(CTEST_CUSTOM_POST_TEST "rm before" "test -e 'a report'")
set(ENV{CUSTOM} 1)
set(ENV{OWN} 2)
unset(ENV{GONE})
""")
    return tree, tree.run("--cards", "0,1,2,3", "--", "-C", "Fast", GONE="4")


def test_limits_folders_and_odd_words_get_the_verdicts_of_ctest(special):
    tree, ran = special
    assert ran.statuses == tree.ctest("-j", "8", "-C", "Fast", GONE="4")
    passed = sorted(name for name, status in ran.statuses.items() if status == "PASS")
    assert passed == ["no_limit", "own_limit", "prepared", "shared", "variables", "words"]


def test_a_command_that_fails_after_the_tests_fails_the_run(special):
    tree, ran = special
    assert "`test -e 'a report'` of CTestCustom" in ran.record.stop.reason
    assert not (tree.build / "before").exists()


def test_a_failure_says_which_property_decided_it(special):
    _, ran = special
    assert 'FAIL_REGULAR_EXPRESSION "y.error.y"' in ran.runs("long_output")[-1].detail
    assert "0.2 s after TIMEOUT_AFTER_MATCH" in ran.runs("shortened")[-1].detail


@pytest.fixture(scope="module")
def ordered(new_tree):
    alone = "mkdir busy && sleep 0.1 && rmdir busy"
    return new_tree().only_tests(f"""
add_test(use sh -c "test -e ready")
add_test(clean sh -c "rm ready")
add_test(set_up sh -c "sleep 0.1 && touch ready")
set_tests_properties(use PROPERTIES FIXTURES_REQUIRED db LABELS "db;quick")
set_tests_properties(set_up PROPERTIES FIXTURES_SETUP db)
set_tests_properties(clean PROPERTIES FIXTURES_CLEANUP db)
add_test(last sh -c "test -e first")
add_test(off false)
add_test(first sh -c "sleep 0.1 && touch first && false")
set_tests_properties(last PROPERTIES DEPENDS off)
set_tests_properties(off PROPERTIES DEPENDS first DISABLED ON)
add_test(locked sh -c "{alone}")
add_test(locked sh -c "{alone}")
set_tests_properties(locked PROPERTIES RESOURCE_LOCK folder)
add_test(serial sleep 0.1)
set_tests_properties(serial PROPERTIES RUN_SERIAL ON)
""")


def test_fixtures_edges_and_locks_order_the_tests(ordered):
    ran = ordered.run("--cards", "0,1,2,3")
    assert {name: s for name, s in ran.statuses.items() if s != "PASS"} == {
        "first": "FAIL",
        "off": "SKIP",
    }
    assert {"locked", "locked (2)"} < ran.statuses.keys()
    (serial,) = ran.runs("serial")
    others = [run for name in ran.statuses if name != "serial" for run in ran.runs(name)]
    assert all(run.end_s <= serial.start_s or run.start_s >= serial.end_s for run in others)


@pytest.mark.parametrize("selection", [("--", "-L", "db"), ("--tag", "quick")])
def test_a_selected_test_brings_its_fixtures(ordered, selection):
    assert ordered.run(*selection).statuses == dict.fromkeys(("use", "clean", "set_up"), "PASS")


def test_each_repeat_has_a_fixture_of_its_own(ordered):
    ran = ordered.run("--repeat", "3", "--cards", "0,1,2", "--", "-L", "db")
    assert set(ran.statuses.values()) == {"PASS"}
    for number in (1, 2):
        (clean,), (set_up,) = ran.runs(f"clean #{number}"), ran.runs(f"set_up #{number + 1}")
        assert clean.end_s <= set_up.start_s


def test_on_one_card_the_tests_run_in_the_order_of_a_plain_ctest(tree):
    rng, names = Random(2), [f"t{number}" for number in range(30)]
    lists = "add_executable(found found.c)\n"
    for name in names:
        lists += f'add_test(NAME {name} COMMAND sh -c "echo {name} >> order")\n'
        later = ";".join(other for other in names if other > name and rng.random() < 0.05)
        cost = rng.choice((0, 0, 0, 2, 5))
        lists += f'set_tests_properties({name} PROPERTIES COST {cost} DEPENDS "{later}")\n'
    lists += "gtest_discover_tests(found DISCOVERY_TIMEOUT 60)"
    found = r"case $1 in --gtest_list*) printf 'F.\n  b\n  a\n';; *) echo $1 >> order;; esac"
    tree.configure(lists, found=found).run("--cards", "0", "--schedule", "auto")
    ours = (tree.build / "order").read_text()
    tree.ctest()
    assert (ours.count("\n"), (tree.build / "order").read_text()) == (32, ours * 2)


def test_a_server_lives_for_the_tests_that_follow_and_no_longer_than_the_run(tree):
    tree.only_tests("""
foreach(name set_up first stray)
  add_test(${name} sh -c "sleep 100 > /dev/null 2>&1 & echo $! > ${name}")
endforeach()
add_test(use sh -c "test -e /proc/$(cat set_up)/cwd -a -e /proc/$(cat first)/cwd")
set_tests_properties(set_up PROPERTIES FIXTURES_SETUP db)
set_tests_properties(use PROPERTIES FIXTURES_REQUIRED db DEPENDS first)
""")
    ran = tree.run()
    assert (ran.code, ran.runs("stray")[0].leaked) == (0, 1)
    assert not any(is_alive(pid_in(tree.build / name)) for name in ("set_up", "first"))


def test_a_set_up_that_failed_before_a_resume_still_blocks_its_tests(tree):
    tree.only_tests("""
add_test(set_up test -e ready)
add_test(use true)
set_tests_properties(set_up PROPERTIES FIXTURES_SETUP db)
set_tests_properties(use PROPERTIES FIXTURES_REQUIRED db)
""")
    stopped = tree.run("--max-failures", "1")
    assert not stopped.runs("use")
    resumed = tree.run("--resume", "--max-failures", "9", results=stopped.folder)
    assert resumed.statuses == {"set_up": "FAIL", "use": "FAIL"}

    (tree.build / "ready").touch()
    again = tree.run("--rerun-failed", results=stopped.folder)
    assert again.statuses == {"set_up": "PASS", "use": "PASS"}


def test_a_rerun_has_the_tests_of_an_entry_that_a_failed_prepare_left_unlisted(tree):
    tree.only_tests("add_test(bad false)")
    cases = [{"name": "lint", "run": "true"}, {"name": "native", "ctest": {"dir": "."}}]
    write_suite(tree.build, cases, prepare="test -e ready || ! touch ready")
    command = ("run", tree.build / "npuflow.yaml")
    again = tree.run("--rerun-failed", command=command, results=tree.run(command=command).folder)
    assert again.statuses == {"lint": "PASS", "native/bad": "FAIL"}


def test_the_properties_of_the_latest_cmake_get_its_verdicts(tree, cmake_version):
    if cmake_version < (4, 5):
        pytest.skip("needs CMake 4.5")
    tree.only_tests("""
set(CTEST_RESOURCE_ERROR_ACTION SKIP)
macro(test name)
  add_test(${name} true)
  set_tests_properties(${name} PROPERTIES ${ARGN})
endmacro()
test(skips RESOURCE_GROUPS gpus:2)
test(fails RESOURCE_GROUPS gpus:2 RESOURCE_ERROR_ACTION FAIL)
test(good_signal TIMEOUT_SIGNAL_NAME SIGINT TIMEOUT_SIGNAL_GRACE_PERIOD 3)
test(bad_signal TIMEOUT_SIGNAL_NAME SIGNONE)
test(bad_period TIMEOUT_SIGNAL_GRACE_PERIOD 100)
add_test(saves sh -c "trap 'sleep 1.5; touch saved; exit' USR1; sleep 100 > /dev/null 2>&1 & wait")
set_tests_properties(saves PROPERTIES
  TIMEOUT 2 TIMEOUT_SIGNAL_NAME SIGUSR1 TIMEOUT_SIGNAL_GRACE_PERIOD 60)
test(not_built _CMAKE_TEST_BUILD_DEPENDS /absent)
""")
    spec = tree.build / "spec.json"
    spec.write_text('{"version": {"major": 1, "minor": 0}, "local": [{"gpus": [{"id": "0"}]}]}')
    ran = tree.run("--", "--resource-spec-file", spec)
    assert (tree.build / "saved").exists()
    assert ran.statuses == tree.ctest("--resource-spec-file", spec)
    assert Counter(ran.statuses.values()) == {"SKIP": 1, "PASS": 1, "FAIL": 5}
