"""RESOURCE_GROUPS, and what a tree's tests take without it."""

import json

import pytest

from npuflow.devices.card import Card
from npuflow.sources.ctest.listing import ListedTest
from npuflow.sources.ctest.resources import allocate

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
    wanted = ("CTEST_RESOURCE", "NPUFLOW_CARD=")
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
    tree.build.with_name("spec.json").write_text("\ufeff" + spec(gpus=[100, 100], chips=[1, 4]))
    return tree, tree.run("--cards", "4,5", "--", "--resource-spec-file", "spec.json")


@pytest.mark.slow
def test_tests_take_what_they_declare_and_the_others_take_no_card(declared):
    _, ran = declared
    assert cards_of(ran).items() >= {"plain": 0, "share": 0.3, "pair": 2, "chip": 1}.items()


def test_the_resource_variables_name_the_cards_that_were_locked(declared):
    tree, _ = declared
    assert seen(tree, "pair") == {
        "NPUFLOW_CARD": "4,5",
        "CTEST_RESOURCE_GROUP_COUNT": "2",
        "CTEST_RESOURCE_GROUP_0": "gpus",
        "CTEST_RESOURCE_GROUP_0_GPUS": "id:4,slots:100",
        "CTEST_RESOURCE_GROUP_1": "gpus",
        "CTEST_RESOURCE_GROUP_1_GPUS": "id:5,slots:100",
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
    tree.only_tests(f"{TESTS}test(plain)\ntest(wide RESOURCE_GROUPS 3,npus:1)")
    assert tree.run("--max-cards", "2").statuses == {"plain": "PASS", "wide": "SKIP"}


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


def test_a_cuda_card_is_named_by_its_number_in_bus_order():
    groups = [{"requirements": [{".type": "gpus", "slots": 1}]}]
    card = Card("cuda", "3", "3", "H100", "cuda-GPU-1", {"CUDA_VISIBLE_DEVICES": "GPU-1"})
    env = allocate(ListedTest("t", ("t",), {"RESOURCE_GROUPS": groups}, ""), {}, [card]).variables(
        [card]
    )
    assert env["CTEST_RESOURCE_GROUP_0_GPUS"] == "id:3,slots:1"
    assert env["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
