"""A Prefect server that goes away, or that was never there."""

import sqlite3
from contextlib import ExitStack, closing, contextmanager

import pytest
from bad_nights import case, finish, names_run, outcomes, report_of, until
from commands import background, eventually, write_suite

pytestmark = pytest.mark.slow

ALONE = "mkdir ../on$NPUFLOW_CARD && sleep 0.02 && rmdir ../on$NPUFLOW_CARD"


def test_cards_stay_busy_through_an_outage_and_no_slot_stays_stranded(tmp_path, server):
    """Three runs hold a card each as the server dies. They end during, after, and by kill -9."""
    cards = {name: f"outage-{name}" for name in ("during", "after", "killed")}
    args = {}
    for name, card in cards.items():
        cases = [case("gate", until("go")), *(case(f"c{n}", ALONE, needs="gate") for n in range(9))]
        cases.append(case("last", until("end"), needs=[each["name"] for each in cases]))
        args[name] = (*write_suite(tmp_path / name, cases), "--cards", card)

    def taken(name):
        return (server.limit(cards[name]) or {}).get("active_slots")

    with ExitStack() as stack:
        runs = {name: stack.enter_context(background(*args[name])) for name in cards}
        eventually(lambda: all(taken(name) and names_run(tmp_path / name) for name in cards))
        server.kill()
        try:
            runs["killed"].kill()
            for path in ("during/go", "during/end", "after/go", "killed/go", "killed/end"):
                (tmp_path / path).touch()
            assert runs["during"].wait() == 0
            eventually(lambda: "last" in names_run(tmp_path / "after"))
        finally:
            server.start()
        (tmp_path / "after" / "end").touch()
        assert runs["after"].wait() == 0 and taken("after") == 0

    # The server has kept the count of the two that left while it was down; the next run fixes it.
    assert taken("during") == taken("killed") == 1
    both = f"{cards['during']},{cards['killed']}"
    meet = f"touch $NPUFLOW_CARD; {until(cards['during'])}; {until(cards['killed'])}"
    next_run = write_suite(tmp_path / "next", [case("a", meet), case("b", meet)])
    finish(*next_run, "--cards", both, exit_code=0)
    assert taken("during") == taken("killed") == 0
    assert not any("full" in notice for notice in report_of(tmp_path / "next")["notices"])
    for name in ("during", "after"):
        assert list(outcomes(tmp_path / name).values()) == ["passed"] * 11


@contextmanager
def failing_writes(server, limit):
    """The server answers 500 to each change of this limit, and serves all else."""
    with closing(sqlite3.connect(server.home / "prefect.db", timeout=60)) as database:
        database.execute(
            f"CREATE TRIGGER failing BEFORE UPDATE ON concurrency_limit_v2 "
            f"WHEN old.name = '{limit['name']}' BEGIN SELECT json('not json'); END"
        )
        try:
            yield
        finally:
            database.execute("DROP TRIGGER failing")


def test_a_flow_outstays_a_server_that_is_slow_to_take_its_slot_back(tmp_path, server):
    suite = write_suite(tmp_path / "slow-return", [case("only", until("end"))])
    last_artifact = {"artifacts": {"key": {"any_": ["npuflow-slow-return-timeline"]}}}
    with background(*suite, "--cards", "slow-return") as run:
        eventually(lambda: (server.limit("slow-return") or {}).get("active_slots"))
        with failing_writes(server, server.limit("slow-return")):
            (tmp_path / "slow-return" / "end").touch()
            eventually(lambda: server.call("POST", "/artifacts/count", last_artifact))
            assert server.limit("slow-return")["active_slots"] == 1
        assert run.wait() == 0
    assert server.limit("slow-return")["active_slots"] == 0


def test_two_runs_at_once_with_one_home_and_no_server_are_both_clean(tmp_path):
    good = write_suite(tmp_path / "good", [case(f"c{n}", ALONE) for n in range(3)])
    bad = write_suite(tmp_path / "bad", [case("fine", ALONE), case("broken", "false")])
    with background(*good) as first, background(*bad) as second:
        assert [run.communicate()[1] for run in (first, second)] == ["", ""]
    assert (first.returncode, second.returncode) == (0, 1)
    assert outcomes(tmp_path / "bad") == {"fine": "passed", "broken": "failed"}
