"""The morning's questions, asked of one repository of 64 commits after a few nights."""

import json
from types import SimpleNamespace

import pytest
from commands import npuflow
from git_repos import commit_all, git

from npuflow.records.journal import read_record
from npuflow.reports.changes import changes_against_history

pytestmark = pytest.mark.slow

UNBUILDABLE, REGRESSION, LAST = 31, 41, 63
FAILS_BY_TURNS = 'echo >> "$NOTES/turns"; test $(( $(wc -l < "$NOTES/turns") % 2 )) = 0'
CASES = [
    {"name": "library", "build": "sh library.sh"},
    {
        "name": "kernel",
        "needs": ["library"],
        "build": 'cp answer "$NPUFLOW_WORK_DIR"',
        "run": 'flock -n "$NOTES/card-$NPUFLOW_CARD" grep -x 42 "$NPUFLOW_WORK_DIR/answer"',
    },
    {"name": "flaky", "run": FAILS_BY_TURNS, "retries": 1},
    {"name": "other", "run": 'echo >> "$NOTES/other"; test ! -e experiment'},
]
BUILDS = 'git rev-parse HEAD >> "$NOTES/builds"'


@pytest.fixture(scope="module")
def project(tmp_path_factory, own_environment):
    """The regression is made on a topic branch, and comes to main with a merge."""
    root = tmp_path_factory.mktemp("morning")
    top = root / "kernels"
    suite = json.dumps({"version": 2, "device": "host", "cases": CASES})
    changes = {
        0: {"npuflow.yaml": suite, "library.sh": BUILDS, "answer": "42"},
        UNBUILDABLE: {"library.sh": f"{BUILDS}; exit 1"},
        UNBUILDABLE + 1: {"library.sh": BUILDS},
    }
    plan = [("main", changes.get(at, {}), ()) for at in range(REGRESSION)]
    plan += [("topic", {"answer": "41"}, (5,)), ("side", {"experiment": ""}, (20,))]
    plan += [("main", {"answer": "41"}, (REGRESSION - 1, REGRESSION))]
    plan += [("main", {}, ())] * (LAST - REGRESSION)
    hashes = commit_all(top, plan)
    main, side = hashes[:REGRESSION] + hashes[REGRESSION + 2 :], hashes[REGRESSION + 1]
    environment = own_environment | {"NOTES": str(root)}

    def call(*words):
        return npuflow(*words, env=environment, cwd=top)

    def run(branch, commit, *flags):
        git(top, "checkout", "-q", "-B", branch, commit)
        call("run", "--no-prefect", "--cards", "0", "--results", "out", *flags)
        return read_record(top / "out")

    runs = SimpleNamespace(
        first=run("main", main[0]),
        side=run("side", side),
        by_hand=run("main", main[LAST], "--exact-filter", "kernel"),
        repeated=run("main", main[LAST], "--exact-filter", "kernel", "--repeat", "2"),
        night=run("main", main[LAST]),
    )
    return SimpleNamespace(root=root, top=top, main=main, side=side, call=call, runs=runs)


def bisect(project, *words):
    (project.root / "builds").write_text("")
    done = project.call("bisect", ".", *words, "--json")
    assert done.stdout, done.stderr
    builds = (project.root / "builds").read_text().split()
    return SimpleNamespace(**json.loads(done.stdout), built=builds, exit_code=done.returncode)


@pytest.fixture(scope="module")
def on_one_card(project):
    def checkout():
        index = (project.top / ".git" / "index").read_bytes()
        status = git(project.top, "--no-optional-locks", "status", "--porcelain", "--ignored", "-b")
        refs, trees = git(project.top, "for-each-ref"), git(project.top, "worktree", "list")
        return index, status, refs, trees, (project.root / "other").read_text()

    (project.top / "answer").write_text("work in progress\n")
    before = checkout()
    answer = bisect(project, "kernel", "--cards", "0")
    answer.left_alone = checkout() == before
    git(project.top, "checkout", "answer")
    return answer


def test_each_run_knows_its_branch_its_commit_and_its_kind(project):
    last = project.main[LAST]
    assert [
        (run.start.branch, run.start.commit, run.start.kind, run.start.dirty)
        for run in vars(project.runs).values()
    ] == [
        ("main", project.main[0], "full", False),
        ("side", project.side, "full", False),
        ("main", last, "partial", False),
        ("main", last, "repeat", False),
        ("main", last, "full", False),
    ]


def test_neither_another_branch_nor_a_try_by_hand_changes_the_night_s_news(project):
    side, night = map(changes_against_history, (project.runs.side, project.runs.night))
    assert (side.newly_failing, side.fixed) == (["other"], [])
    assert (night.newly_failing, night.fixed) == (["kernel"], [])
    assert project.runs.night.cases["kernel"].case.last_good == project.main[0]
    assert project.runs.night.cases["flaky"].case.flaky_rate == 1


def test_the_history_answers_for_each_branch_and_a_bisect_does_not_change_it(project, on_one_card):
    def answers(*flags):
        cases = json.loads(project.call("history", ".", "--json", *flags).stdout)["cases"]
        keys = ("runs", "failures", "flaky", "failing_since", "last_good")
        return {case["name"]: tuple(map(case.get, keys)) for case in cases}

    first, last = project.main[0], project.main[LAST]
    assert answers() == {
        "library": (3, 0, 0, None, last),
        "kernel": (3, 2, 0, last, first),
        "flaky": (2, 0, 2, None, last),
        "other": (2, 0, 0, None, last),
    }
    on_side = answers("--branch", "side")
    assert on_side["other"] == (1, 1, 0, project.side, first)
    assert on_side["kernel"] == (1, 0, 0, None, project.side)
    lines = [line.split() for line in project.call("history", ".").stdout.splitlines()]
    assert ["kernel", last[:12], first[:12], "3", "2", "0%"] in [line[:6] for line in lines]


def test_one_card_finds_the_merge_in_at_most_twelve_builds(project, on_one_card):
    culprit = project.main[REGRESSION]
    assert (on_one_card.first_bad, on_one_card.candidates) == (culprit, [culprit])
    assert on_one_card.exit_code == 0
    assert project.main[UNBUILDABLE] in on_one_card.built
    assert set(on_one_card.built) <= set(project.main)
    assert len(on_one_card.built) == on_one_card.builds <= 12


def test_a_bisect_leaves_the_checkout_and_the_other_cases_alone(on_one_card):
    assert on_one_card.left_alone


def test_four_cards_take_fewer_rounds(project, on_one_card):
    answer = bisect(project, "kernel", "--cards", "0,1,2,3")
    assert answer.first_bad == project.main[REGRESSION]
    assert answer.rounds <= on_one_card.rounds / 2


def test_a_flaky_case_is_called_flaky_and_clears_no_commit(project):
    answer = bisect(project, "flaky", "--cards", "0", "--good", project.main[50])
    assert (answer.first_bad, answer.flaky, answer.exit_code) == (None, True, 1)
    assert answer.candidates == project.main[51:]
