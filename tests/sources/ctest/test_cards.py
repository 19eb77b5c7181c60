"""RESOURCE_GROUPS, and what a tree's tests take without it."""

import json

import pytest

from npuflow.devices.card import Card
from npuflow.sources.ctest.resources import card_ids

TESTS = """
macro(test name)
  add_test(${name} sh -c "env > ${name}.env")
  set_tests_properties(${name} PROPERTIES LABELS any ${ARGN})
endmacro()
"""


def spec(**types):
    local = {
        kind: [{"id": str(number), "slots": slots} for number, slots in enumerate(sizes)]
        for kind, sizes in types.items()
    }
    return json.dumps({"version": {"major": 1, "minor": 0}, "local": [local]})


def seen(tree, name):
    lines = (tree.build / f"{name}.env").read_text().splitlines()
    wanted = ("CTEST_RESOURCE", "NPUFLOW_CARD=", "CUDA_VISIBLE_DEVICES=")
    return dict(line.split("=", 1) for line in lines if line.startswith(wanted))


def cards_of(ran):
    return {name: case.case.cards for name, case in ran.record.cases.items()}


@pytest.fixture(scope="module")
def declared(new_tree):
    tree = new_tree().only_tests(f"""{TESTS}
test(plain)
test(share RESOURCE_GROUPS gpus:30)
test(pair RESOURCE_GROUPS 2,gpus:100)
test(chip RESOURCE_GROUPS npus:1,chips:2)
test(too_large RESOURCE_GROUPS gpus:101)
test(too_many RESOURCE_GROUPS 3,npus:1)
test(unknown RESOURCE_GROUPS widgets:1)
""")
    tree.build.with_name("spec.json").write_text(
        "\ufeff" + spec(gpus=[100, 100], npus=[1, 1], chips=[1, 4])
    )
    return tree, tree.run("--cards", "0,1,2", "--", "--resource-spec-file", "spec.json")


@pytest.mark.slow
def test_tests_take_what_they_declare_and_the_others_take_no_card(declared):
    _, ran = declared
    assert ran.record.start.cards == ("0", "1")  # the specification has no other
    assert cards_of(ran).items() >= {"plain": 0, "share": 0.3, "pair": 2, "chip": 1}.items()


def test_the_resource_variables_name_the_cards_that_were_locked(declared):
    tree, _ = declared
    assert seen(tree, "pair") == {
        "NPUFLOW_CARD": "0,1",
        "CTEST_RESOURCE_GROUP_COUNT": "2",
        "CTEST_RESOURCE_GROUP_0": "gpus",
        "CTEST_RESOURCE_GROUP_0_GPUS": "id:0,slots:100",
        "CTEST_RESOURCE_GROUP_1": "gpus",
        "CTEST_RESOURCE_GROUP_1_GPUS": "id:1,slots:100",
    }
    share, chip = seen(tree, "share"), seen(tree, "chip")
    assert share["CTEST_RESOURCE_GROUP_0_GPUS"] == f"id:{share['NPUFLOW_CARD']},slots:30"
    assert chip["CTEST_RESOURCE_GROUP_0"] == "chips,npus"
    assert chip["CTEST_RESOURCE_GROUP_0_CHIPS"] == "id:1,slots:2"


def test_too_few_resources_fail_a_test_without_running_it(declared):
    tree, ran = declared
    failed = {name for name, status in ran.statuses.items() if status == "FAIL"}
    assert failed == {"too_large", "too_many", "unknown"}
    assert not any((tree.build / f"{name}.env").exists() for name in failed)
    assert "wants 3 cards, and this run has 2" in ran.log("too_many")


@pytest.mark.slow
def test_max_cards_skips_a_test_that_is_too_wide(tree):
    tree.only_tests(f"""{TESTS}
test(any RESOURCE_GROUPS gpus:30,chips:2)
test(wide RESOURCE_GROUPS 3,npus:1)""")
    assert tree.run("--max-cards", "2").statuses == {"any": "PASS", "wide": "SKIP"}


@pytest.mark.slow
def test_without_declarations_each_test_takes_a_card_unless_overridden(tree):
    tree.only_tests(f"{TESTS}test(kernel)\ntest(lint LABELS cpu)")
    entry = {"name": "t", "ctest": {"dir": "build"}, "overrides": [{"tag": "cpu", "cards": 0}]}
    suite = tree.build.with_name("npuflow.yaml")
    suite.write_text(json.dumps({"cases": [entry]}))
    assert cards_of(tree.run(command=("run", suite))) == {"t/kernel": 1, "t/lint": 0}


@pytest.mark.slow
def test_a_generated_specification_gives_shares_from_the_first_run(tree):
    tree.only_tests(f"""{TESTS}
add_test(count cp template.json spec.json)
set_tests_properties(count PROPERTIES
  FIXTURES_SETUP spec GENERATED_RESOURCE_SPEC_FILE {tree.build}/spec.json)
test(share RESOURCE_GROUPS gpus:15 FIXTURES_REQUIRED spec)
""")
    (tree.build / "template.json").write_text(spec(gpus=[100]))
    ran = tree.run()
    assert (ran.code, cards_of(ran)) == (0, {"count": 1, "share": 0.15})


def cuda(number):
    env = {"CUDA_VISIBLE_DEVICES": number}
    return Card("cuda", number, number, "H100", number, env, (f"GPU-a{number}",))


@pytest.mark.parametrize(
    ("ids", "shown", "expected"),
    [
        ("1 2", None, {"2": "2"}),
        ("0 1 2 3", "2,3", {"2": "2", "3": "3"}),
        ("2 3", "2,3", {"2": "2", "3": "3"}),
        ("1 0", "3,2", {"3": "0", "2": "1"}),
        ("0 1", "GPU-a1,GPU-a3", {"3": "1"}),
        ("a b c d", None, {"2": "c", "3": "d"}),
    ],
)
def test_a_card_gets_the_id_by_which_the_caller_would_reach_it(ids, shown, expected):
    environ = {"CUDA_VISIBLE_DEVICES": shown} if shown else {}
    found = card_ids({"gpus": dict.fromkeys(ids.split(), 1)}, [cuda("2"), cuda("3")], environ)
    assert {card.id: name for card, name in found["gpus"].items()} == expected


@pytest.mark.slow
def test_only_a_test_with_an_id_from_a_specification_keeps_the_callers_cards(tree):
    tree.only_tests(f"{TESTS}test(a RESOURCE_GROUPS gpus:1)")
    tree.build.with_name("spec.json").write_text(spec(gpus=[1, 1]))
    variables, flags = tree.on_cuda(2), ("--device", "cuda", "--cards", "1")
    tree.run(*flags, "--", "--resource-spec-file", "spec.json", **variables)
    assert seen(tree, "a")["CTEST_RESOURCE_GROUP_0_GPUS"] == "id:1,slots:1"
    assert "CUDA_VISIBLE_DEVICES" not in seen(tree, "a")
    assert "CUDA_DEVICE_ORDER=PCI_BUS_ID" in (tree.build / "a.env").read_text()
    tree.run(*flags, **variables)
    assert seen(tree, "a") == {"NPUFLOW_CARD": "1", "CUDA_VISIBLE_DEVICES": "1"}


COUNTS = """n=$(echo ${CUDA_VISIBLE_DEVICES-0,1,2} | tr , ' ' | wc -w)
case $1 in
--gtest_list*) printf 'Each/Card.\\n'; seq -f '  Adds/%g' $n;;
--gtest_filter=*) test ${1##*/} -gt $n && echo 'Running 0 tests from 0' || test ${1##*/} = 1;;
skips) test $n -ge 2 || exit 77;;
inner) test $n -lt 2 && echo '[  SKIPPED ] Comm.Reduce';;
*) test $n = $1;;
esac"""


@pytest.mark.slow
def test_no_test_that_counts_the_cards_is_lost_in_the_run_or_in_the_tree(tree):
    lists = """
add_executable(counts counts.c)
gtest_discover_tests(counts DISCOVERY_TIMEOUT 60)
foreach(name skips inner 0 1 2)
  add_test(NAME ${name} COMMAND counts ${name})
endforeach()
add_test(NAME never COMMAND sh -c "exit 77")
set_tests_properties(skips never PROPERTIES SKIP_RETURN_CODE 77)
set_tests_properties(0 PROPERTIES ENVIRONMENT CUDA_VISIBLE_DEVICES=)
set_tests_properties(1 PROPERTIES ENVIRONMENT CUDA_VISIBLE_DEVICES=2)
set_tests_properties(2 PROPERTIES ENVIRONMENT CUDA_VISIBLE_DEVICES=0,1)
"""
    ran = tree.configure(lists, counts=COUNTS).run("--device", "cuda", **tree.on_cuda(3))
    expected = tree.ctest()
    assert expected.pop("Each/Card.Adds/3") == "FAIL"  # that card is not the run's
    assert ran.statuses.items() >= expected.items()
    assert [expected[name] for name in ("skips", "inner", "never")] == ["PASS", "FAIL", "SKIP"]
    definition = ran.record.cases["Each/Card.Adds/2"].case.definition
    assert (definition.function, definition.params["value"]) == ("Card.Adds", "2")
