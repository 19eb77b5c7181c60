import json

import pytest
from commands import npuflow, results_of, write_suite

pytestmark = pytest.mark.slow

CASES = [
    {"name": "lib", "build": "true"},
    {"name": "allreduce", "run": "true", "tags": ["comm"], "cards": 4, "needs": "lib"},
    {"name": "alltoall", "run": "true", "tags": ["comm", "slow"], "cards": "all"},
    {
        "name": "ops",
        "run": "true",
        "cards": 0.25,
        "matrix": {"dtype": ["fp16", "bf16"], "n": [64, 4096]},
        "exclude": [{"dtype": "bf16", "n": 64}],
    },
]


@pytest.fixture
def suite(tmp_path):
    write_suite(tmp_path, CASES, defaults={"tags": "kernel"})
    return tmp_path


def listed(suite, *flags):
    rows = json.loads(npuflow("list", suite, "--json", *flags).stdout)
    return [(row["name"], row["tags"], row["cards"]) for row in rows]


def test_list_gives_names_tags_and_cards_without_the_excluded_combinations(suite):
    assert listed(suite) == [
        ("lib", ["kernel"], 1),
        ("allreduce", ["kernel", "comm"], 4),
        ("alltoall", ["kernel", "comm", "slow"], "all"),
        ("ops[dtype=fp16,n=64]", ["kernel"], 0.25),
        ("ops[dtype=fp16,n=4096]", ["kernel"], 0.25),
        ("ops[dtype=bf16,n=4096]", ["kernel"], 0.25),
    ]


def test_a_tag_expression_selects_with_prerequisites(suite):
    assert [row[0] for row in listed(suite, "--tag", "comm and not slow")] == ["lib", "allreduce"]


def test_an_unknown_tag_is_an_error_with_a_suggestion(suite):
    done = npuflow("list", suite, "--tag", "not slwo")
    assert done.returncode == 2 and 'Did you mean "slow"?' in done.stderr


def test_a_case_that_is_too_wide_is_refused_or_skipped_and_times_are_learned(suite):
    arguments = ("run", suite, "--no-prefect", "--cards", "0", "--results", suite / "out")
    refused = npuflow(*arguments)
    assert refused.returncode == 2 and not (suite / "out/journal.jsonl").exists()
    assert '"allreduce" needs 4 cards' in refused.stderr and "--max-cards 1" in refused.stderr
    done = npuflow(*arguments, "--max-cards", "1")
    assert done.returncode == 0 and 'because of --max-cards 1: "allreduce"' in done.stderr
    assert results_of(suite)["allreduce"]["status"] == "SKIP"
    rows = {line.split()[0]: line for line in npuflow("list", suite).stdout.splitlines()}
    assert "?" in rows["allreduce"] and "?" not in rows["alltoall"]
