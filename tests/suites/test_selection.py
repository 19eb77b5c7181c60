from dataclasses import replace
from pathlib import Path

import pytest

from npuflow.suites.case import Case, Step
from npuflow.suites.errors import InputError
from npuflow.suites.fingerprint import suite_fingerprint
from npuflow.suites.selection import select, split_skipped
from npuflow.suites.suite import Suite

FOLDER = Path("/checkout")


def case(name, **more):
    return Case(name, FOLDER / "ops", run=(Step("run", "x"),), **more)


CASES = (
    case("base"),
    case("lib", needs=("base",)),
    case("profiler"),
    case("mm[n=1]", family="mm", needs=("lib",), after=("profiler",)),
    case("mm[n=2]", family="mm", needs=("lib",)),
    case("tf", skip="no TensorFlow", needs=("base",)),
    case("keras", needs=("tf", "base")),
    case("model", needs=("keras",)),
    case("sweep", after=("model", "base")),
)
SUITE = Suite("s", FOLDER / "npuflow.yaml", FOLDER, CASES)


def names(cases):
    return [case.name for case in cases]


def test_no_filter_selects_everything_in_silence():
    selection = select(SUITE, filter=[""], exclude=[""])
    assert (selection.cases, selection.notices) == (CASES, ())


def test_a_case_pulls_in_what_it_needs_but_not_what_it_follows():
    selection = select(SUITE, exact_filter=["mm[n=1]"])
    assert names(selection.cases) == ["base", "lib", "mm[n=1]"]
    assert (selection.cases[-1].needs, selection.cases[-1].after) == (("lib",), ())
    assert selection.notices == ('Also selected, because the selection needs them: "base", "lib".',)


def test_a_matrix_entry_as_exact_filter_means_all_its_cases():
    assert names(select(SUITE, exact_filter=["mm"]).cases)[2:] == ["mm[n=1]", "mm[n=2]"]


def test_both_kinds_of_filter_must_hit():
    assert names(select(SUITE, ["n=2", "sweep"], ["mm"]).cases) == ["base", "lib", "mm[n=2]"]


def test_what_needs_an_excluded_case_is_skipped_with_a_notice():
    selection = select(SUITE, filter=["n=1", "profiler"], exclude=["base"])
    runnable, reasons = split_skipped(selection.cases)
    assert (names(runnable), reasons) == (["profiler"], {"mm[n=1]": "prerequisite skipped: lib"})
    assert selection.notices == ('Skipped, because --exclude removes what they need: "mm[n=1]".',)


def test_one_idle_filter_among_others_is_noticed():
    assert '"zzz" matches no case' in select(SUITE, ["base", "zzz"]).notices[0]


@pytest.mark.parametrize(
    ("terms", "cause"),
    [
        ({"filter": ["profilr"]}, 'matches no case\'s name. Did you mean "profiler"?'),
        ({"exact_filter": ["base", "libb"]}, 'names no case. Did you mean "lib"?'),
        ({"filter": ["lib"], "exact_filter": ["base"]}, "none matches both"),
        ({"filter": ["lib"], "exclude": ["li"]}, '--exclude removes "lib"'),
        ({"filter": ["tf"]}, "no TensorFlow"),
        ({"filter": ["keras"]}, 'is skipped: "keras" (prerequisite skipped: tf). Select'),
        ({"filter": ["mm"], "exclude": ["lib"]}, "prerequisite excluded: lib"),
    ],
)
def test_a_selection_that_would_not_run_what_was_asked_is_refused(terms, cause):
    with pytest.raises(InputError) as caught:
        select(SUITE, **terms)
    assert cause in str(caught.value)


def test_a_skip_spreads_along_needs_but_not_along_after():
    runnable, reasons = split_skipped(CASES)
    assert reasons == {
        "tf": "no TensorFlow",
        "keras": "prerequisite skipped: tf",
        "model": "prerequisite skipped: keras",
    }
    assert (runnable[-1].name, runnable[-1].after) == ("sweep", ("base",))


def fingerprint(cases, folder):
    return suite_fingerprint(Suite("suite", folder, folder, tuple(cases)))


def test_the_fingerprint_ignores_the_place_of_the_folder_and_the_order():
    moved = [replace(case, cwd=Path("/work tree/ops")) for case in reversed(CASES)]
    assert fingerprint(moved, Path("/work tree")) == fingerprint(CASES, FOLDER)


@pytest.mark.parametrize(
    "change",
    [
        {"name": "other"},
        {"cwd": FOLDER},
        {"run": (Step("run", "y"),)},
        {"env": {"A": "1"}},
        {"needs": ("lib",)},
        {"run_timeout": "auto"},
        {"xfail": "why"},
    ],
)
def test_the_fingerprint_changes_with_a_definition(change):
    assert fingerprint([replace(CASES[0], **change)], FOLDER) != fingerprint(CASES[:1], FOLDER)
