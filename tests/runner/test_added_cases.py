"""What the pipeline promises to an executor, shown with one that runs shell commands."""

import asyncio
from contextlib import closing
from dataclasses import replace

import pytest
from entries import NoSettings

from npuflow.devices.locks import CardLock, holders
from npuflow.records.events import StageStarted, Stop
from npuflow.records.journal import read_record
from npuflow.records.outcomes import Doubt, Outcome
from npuflow.runner.flow.link import FlowLink
from npuflow.runner.options import RunOptions
from npuflow.runner.results.recorder import Listener
from npuflow.runner.run import run_suite
from npuflow.sources.registry import sources
from npuflow.sources.shell import ShellExecutor
from npuflow.sources.source import Listing, Source
from npuflow.suites.case import Case, Step
from npuflow.suites.entry import Entry
from npuflow.suites.suite import Suite


def runs(shell):
    return (Step("run", shell),)


class Toy(ShellExecutor):
    """It has a warm worker on each slot where it has run, for as long as a file of that name."""

    def __init__(self, entry, host):
        super().__init__(host.suite)
        self.entry, self.host = entry, host

    async def tests(self):
        return [self.entry.case("test")]

    def worker(self, slot):
        return self.suite.folder / f"worker.{slot}"

    async def list_on(self, width, most):
        placements = await self.host.lock_cards(self, width, most)
        for slot in (slot for placement in placements for slot in placement.slots):
            self.worker(slot).touch()
        return [placement.env["NPUFLOW_CARD"] for placement in placements]

    def start(self, request, done):
        for slot in request.placement.slots:
            self.worker(slot).touch()
        super().start(request, lambda result: done(self.judge(request, result)))

    def judge(self, request, result):
        return result

    async def leave(self, slot):
        await asyncio.sleep(0.02)
        assert holders(f"host-{slot}"), "the card was unlocked under a live worker"
        self.worker(slot).unlink(missing_ok=True)


class ToySource(Source):
    def __init__(self, kinds):
        self.kinds = iter(kinds)

    async def list_tests(self, entry, host):
        executor = next(self.kinds)(entry, host)
        return Listing(await executor.tests(), executor)


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(*kinds, others=(), probe=None, flow=None, listener=None, **options):
        """There is one entry for each kind of executor."""
        monkeypatch.setitem(sources(), "toy", ToySource(kinds))
        entries = tuple(
            Entry(
                "toy", NoSettings(), Case(f"toy{n}", tmp_path, run=runs("true")), prefix=f"toy{n}/"
            )
            for n in range(len(kinds))
        )
        cases = (*(entry.template for entry in entries), *others)
        suite = Suite(
            "toys", tmp_path, tmp_path, cases, entries=entries, device="host", probe=probe
        )
        options = {"cards": "0", "schedule": "default", "results": tmp_path / "out"} | options
        link, listener = flow or FlowLink(), listener or Listener()
        run_suite(suite, RunOptions(no_history=True, **options), link, listener, print)
        return read_record(tmp_path / "out")

    return run


def outcomes(record):
    return {name: case.outcome for name, case in record.cases.items()}


def discovering(found):
    """An executor whose case "later" stands for the tests that its build finds."""

    class Discovering(Toy):
        async def tests(self):
            later = self.entry.case("later", build=(Step("build", "true"),), placeholder=True)
            return [self.entry.case("build", cards=0), later]

        def judge(self, request, result):
            if not request.case.placeholder:
                return result
            return replace(result, cases=[self.entry.case(n, **own) for n, own in found.items()])

    return Discovering


def test_added_cases_take_the_placeholders_place_as_the_options_leave_them(run, tmp_path):
    found = {
        "good": {"run": runs("touch good")},
        "flaky": {"run": runs("! mkdir tried")},
        "excluded": {},
        "wide": {"cards": 2},
        "needs wide": {"needs": ("toy0/wide",)},
        "needs broken": {"needs": ("broken",)},
    }
    others = [
        Case("broken", tmp_path, build=(Step("build", "false"),), retries=0),
        Case("last", tmp_path, run=runs("[ -e good ]"), after=("toy0",)),
    ]
    record = run(discovering(found), others=others, retries=1, max_cards=1, exclude=["excluded"])
    assert outcomes(record) == {
        "toy0/build": "passed",
        "toy0/good": "passed",
        "toy0/flaky": "flaky",
        "toy0/wide": "skipped",
        "toy0/needs wide": "blocked",
        "toy0/needs broken": "blocked",
        "broken": "failed",
        "last": "passed",
    }
    assert record.cases["toy0/needs broken"].reason == "prerequisite failed: broken"


@pytest.mark.parametrize(
    ("found", "cause"),
    [
        ({"wide": {"cards": 2}}, "needs 2 cards"),
        ({"build": {}}, 'already named "toy0/build"'),
        ({"a": {"after": ("toy0/b",)}, "b": {"after": ("toy0/a",)}}, "cycle"),
    ],
)
def test_added_cases_that_cannot_run_stop_the_run_as_bad_input(run, found, cause):
    record = run(discovering(found))
    assert record.exit_code == 2 and cause in record.stop.reason


def test_a_doubted_failure_is_repeated_for_free_once(run):
    class Doubtful(Toy):
        async def tests(self):
            tests = {"once": "! mkdir tried", "always": "false"}
            return [self.entry.case(name, run=runs(shell)) for name, shell in tests.items()]

        def judge(self, request, result):
            return replace(result, doubt=Doubt.NOISY_METRIC)

    record = run(Doubtful)
    assert outcomes(record) == {"toy0/once": "passed", "toy0/always": "failed"}
    always = record.cases["toy0/always"]
    assert (len(always.attempts), len(always.own_failures)) == (2, 1)


def test_a_test_that_wants_more_cards_runs_again_on_them_after_the_others(run):
    class Counting(Toy):
        async def tests(self):
            two = runs('[[ $NPUFLOW_CARD = *,* ]] || exit 77; exit "$RC"')
            fields = {"run": two, "skip_exit_codes": None}
            wide = [self.entry.case(f"rc{rc}", env={"RC": rc}, **fields) for rc in "01"]
            return [*wide, *(self.entry.case(str(number)) for number in range(4))]

        def judge(self, request, result):
            return replace(result, doubt=Doubt.TOO_FEW_CARDS, cards_wanted=2)

    record = run(Counting, cards="0,1")
    for name, outcome in {"toy0/rc0": "passed", "toy0/rc1": "failed"}.items():
        first, second = record.cases[name].stages
        assert (record.cases[name].outcome, len(first.cards), second.card) == (outcome, 1, "0,1")
        assert second.start_s > record.cases["toy0/3"].stages[0].start_s


def test_the_outcome_that_a_tool_decides_is_final_at_any_stage(run):
    class Decisive(Toy):
        async def tests(self):
            return [
                self.entry.case("xfailed", run=runs("false")),
                self.entry.case("xpassed"),
                self.entry.case("skipped", build=(Step("build", "true"),)),
            ]

        def judge(self, request, result):
            return replace(result, outcome=Outcome(self.entry.test_id(request.case)))

    record = run(Decisive, retries=2)
    for name, case in record.cases.items():
        assert (f"toy0/{case.outcome}", len(case.stages)) == (name, 1)


def test_an_idle_worker_is_gone_before_another_case_a_probe_and_the_unlocking(run, tmp_path):
    class Warm(Toy):
        async def tests(self):
            hangs = {"run": runs("sleep 300"), "run_timeout": 0.1, "after": ("shell",)}
            return [
                self.entry.case("first"),
                self.entry.case("hangs", **hangs),
                self.entry.case("last", after=("toy0/hangs",)),
            ]

    no_worker = "[ ! -e worker.0 ]"
    shell = Case("shell", tmp_path, run=runs(no_worker), after=("toy0/first",))
    record = run(Warm, others=[shell], probe=f"{no_worker} && touch probed")
    assert [name for name, case in record.cases.items() if case.status != "PASS"] == ["toy0/hangs"]
    assert (tmp_path / "probed").exists() and not (tmp_path / "worker.0").exists()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


def test_a_card_that_was_listed_on_goes_to_a_run_that_asks_while_another_entry_lists(run):
    class First(Toy):
        async def tests(self):
            assert await self.list_on(1, 2) == ["0", "1"]
            return await super().tests()

    class Second(Toy):
        async def tests(self):
            with closing(CardLock("host-1", 0, 1, 0, "another run")) as rival:
                await until(rival.try_acquire)
                assert self.worker(0).exists() and not self.worker(1).exists()
                await self.host.lock_cards(self, 1, 1)
                assert not self.worker(0).exists() and not holders("host-2")
            return await super().tests()

    assert run(First, Second, cards="0,1,2").exit_code == 0


def test_a_listing_that_needs_more_cards_gives_its_own_to_a_run_that_gathered_first(run):
    class Widening(Toy):
        async def tests(self):
            rival = [CardLock(f"host-{card}", 0, 1, 0, "another run") for card in (0, 1)]
            assert rival[1].try_acquire() and await self.list_on(1, 2) == ["0"]
            assert not rival[0].try_acquire()
            wider = asyncio.create_task(self.list_on(2, 1))
            await until(rival[0].try_acquire)
            assert not self.worker(0).exists()
            for lock in rival:
                lock.close()
            assert await wider == ["0,1"]
            return await super().tests()

    assert run(Widening, cards="0,1").exit_code == 0


class Pausing(Listener, FlowLink):
    """It pauses at the first stage, and has `then` called once the card is free."""

    def __init__(self, then):
        super().__init__()
        self.then, self.started = then, []

    async def attach(self, stop, notify, pause, resume):
        self.stop, self.pause, self.resume = stop, pause, resume

    def hear(self, event):
        if isinstance(event, StageStarted):
            self.started.append(event.case)
            if len(self.started) == 1:
                self.pause()
                self.task = asyncio.create_task(self.go_on())

    async def go_on(self):
        await until(lambda: not holders("host-0"))
        await asyncio.sleep(0.1)
        self.while_paused = (list(self.started), holders("host-0"))
        self.then(self)


@pytest.mark.parametrize(
    ("then", "exit_code"),
    [(lambda flow: flow.resume(), 0), (lambda flow: flow.stop(Stop("cancelled", 143)), 143)],
)
def test_a_paused_run_starts_nothing_and_holds_no_card(run, tmp_path, then, exit_code):
    flow = Pausing(then)
    cases = [Case(name, tmp_path, run=runs("true"), verify=runs("true")) for name in "ab"]
    record = run(others=cases, flow=flow, listener=flow)
    assert flow.while_paused == (["a"], []) and record.exit_code == exit_code
