"""The bisect's reasoning, with trials whose findings are scripted."""

import random
from pathlib import Path

import pytest

from npuflow.runner.bisect.bisection import Bisection, Range
from npuflow.runner.bisect.commits import Commit
from npuflow.runner.bisect.numbered_names import common_start
from npuflow.runner.bisect.search import Judgement, bounds, next_commits
from npuflow.runner.bisect.target import BisectTarget
from npuflow.runner.bisect.trial import FINDING, Result, TrialFinding
from npuflow.runner.bisect.trials import StoppedEarlyError, Trials
from npuflow.runner.options import RunOptions
from npuflow.suites.errors import InputError

FINDINGS = {
    ".": (Result.PASSED, ""),
    "F": (Result.FAILED, ""),
    "O": (Result.FAILED, ""),  # in another way
    "~": (Result.MIXED, ""),
    "B": (Result.BROKEN, "build case"),
    "P": (Result.BROKEN, "prepare"),
    "-": (Result.ABSENT, ""),
    "s": (Result.SKIPPED, ""),
}


@pytest.fixture
def bisect(monkeypatch):
    """`line` has a letter for each commit, and `later` for a second trial of it."""

    def run(line, later=None, cards="0", recorded=False, stop_after=None, suspects=()):
        run.tried = []

        def scripted(trials, commits):
            if stop_after is not None and len(run.tried) >= stop_after:
                raise StoppedEarlyError
            for commit in commits:
                number = len(trials.findings(commit)) + 1
                letter = (later or line if number > 1 else line)[int(commit)]
                result, broken = FINDINGS[letter]
                failures = {"case": ["other" if letter == "O" else "sought"]}
                folder = trials.folder / f"{commit}-{number}"
                folder.mkdir()
                finding = TrialFinding(
                    result=result, detail=f"it is {result}", broken=broken, failures=failures
                )
                (folder / FINDING).write_text(finding.model_dump_json())
                run.tried.append(int(commit))

        monkeypatch.setattr(Trials, "run", scripted)
        commits = [Commit(str(at), "", "") for at in range(len(line))]
        target, between = (
            BisectTarget(Path("/top"), Path("/top")),
            Range(commits, recorded, recorded),
        )
        options = RunOptions(cards=cards)
        return Bisection(target, "case", between, options, print, suspects=suspects).run()

    return run


def numbers(answer):
    return answer.first_bad and int(answer.first_bad.hash), [int(c.hash) for c in answer.candidates]


@pytest.mark.parametrize("cards", ["0", "0,1,2,3"])
@pytest.mark.parametrize(
    ("line", "first_bad", "candidates"),
    [
        (".F", 1, [1]),
        ("..BB..FFF", 6, [6]),
        ("...BPsFFF", None, [3, 4, 5, 6]),
        ("..--..FFF", 6, [6]),
        ("...--FFFF", None, [3, 4, 5]),
        ("----..FFF", 6, [6]),
        ("----FFFFF", None, [1, 2, 3, 4]),
        (".OOOOO.FF", 7, [7]),
        ("...OOOFFF", None, [3, 4, 5, 6]),
        ("..FFFFBBB", 6, [6]),
        ("....PPBBB", None, [4, 5, 6]),
        ("..BB..PPP", 6, [6]),
    ],
)
def test_the_answer_is_one_commit_or_all_that_could_not_be_told_apart(
    bisect, line, first_bad, candidates, cards
):
    assert numbers(bisect(line, cards=cards)) == (first_bad, candidates)


def test_a_failed_build_is_blamed_only_once_it_has_failed_twice(bisect):
    assert numbers(bisect("....BBB")) == (4, [4])
    assert bisect.tried.count(4) == 2
    answer = bisect("....BBB", later=".......")
    assert answer.flaky and answer.first_bad is None


def test_runs_that_disagree_at_any_commit_take_back_the_passes(bisect):
    answer = bisect("......~~F")
    assert answer.flaky and numbers(answer) == (None, list(range(1, 9)))


@pytest.mark.parametrize(
    ("line", "flag"), [("....", "--bad"), ("...-", "--bad"), ("FFFF", "--good"), ("B.FF", "--good")]
)
def test_an_end_that_is_not_what_the_user_said_is_refused(bisect, line, flag):
    with pytest.raises(InputError, match=flag):
        bisect(line)


def test_an_end_that_contradicts_the_history_is_an_answer(bisect):
    assert bisect("....", recorded=True).flaky
    outside = bisect("FFFF", recorded=True)
    assert "outside these commits" in outside.reason and numbers(outside) == (None, [])


def test_a_stopped_bisect_continues_on_other_cards_and_a_finished_one_starts_afresh(bisect):
    line = "." * 20 + "F" * 13
    stopped = bisect(line, stop_after=3)
    before = bisect.tried
    assert numbers(stopped) == (None, list(range(17, 33)))
    assert numbers(bisect(line, cards="0,1")) == (20, [20])
    assert not set(before) & set(bisect.tried)
    assert numbers(bisect("." * 5 + "F" * 28)) == (5, [5])


def test_a_commit_that_broke_another_case_is_tried_first(bisect):
    assert numbers(bisect("." * 40 + "F" * 24, suspects={"40"})) == (40, [40])
    assert sorted(bisect.tried) == [0, 39, 40, 63]


def search(last, culprit, skipped, width):
    verdicts, rounds = {}, 0
    while chosen := next_commits(verdicts, last, width):
        assert len(set(chosen) - verdicts.keys()) == len(chosen) <= width
        rounds += 1
        for at in chosen:
            honest = Judgement.BAD if at >= culprit else Judgement.GOOD
            verdicts[at] = Judgement.SKIPPED if at in skipped else honest
    return bounds(verdicts, last), len(verdicts), rounds


@pytest.mark.slow
def test_wherever_the_culprit_and_one_broken_commit_are_ten_builds_are_enough():
    for culprit in range(1, 64):
        for broken in range(1, 63):
            _, builds, _ = search(63, culprit, {broken}, width=1)
            assert builds <= 10


def test_the_search_ends_at_the_narrowest_range_that_can_be_known():
    chance = random.Random(1)
    for _ in range(300):
        last = chance.randint(1, 80)
        culprit, width = chance.randint(1, last), chance.randint(1, 8)
        skipped = {at for at in range(1, last) if chance.random() < 0.3}
        good = max(set(range(culprit)) - skipped)
        bad = min(set(range(culprit, last + 1)) - skipped)
        assert search(last, culprit, skipped, width)[0] == (good, bad)


def test_a_long_stretch_of_broken_builds_is_not_walked_through():
    ends, builds, _ = search(1000, 900, set(range(400, 600)), width=1)
    assert ends == (899, 900) and builds <= 20


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("test_k.py::test_k[shape2]", "test_k.py::test_k[shape"),
        ("unit/t2.py::test_k[fp-shape2-a]", "unit/t2.py::test_k[fp-shape"),
        ("Sizes/Add.Works/2", "Sizes/Add.Works/"),
        ("t2.py::test_conv2", None),
        ("softmax[rows=3]", None),
    ],
)
def test_a_name_that_holds_a_position_is_known(name, start):
    assert common_start(name) == start
