"""Quick cases go to their worker in batches, and each keeps its own result."""

import asyncio
import time
from collections import Counter

import pytest
from entries import NoSettings

from npuflow.records.events import BatchPassed
from npuflow.records.journal import JOURNAL_NAME, JournalTail, read_record
from npuflow.records.outcomes import Ending, Outcome, StepResult
from npuflow.runner.flow.link import FlowLink
from npuflow.runner.options import RunOptions
from npuflow.runner.results.recorder import Listener
from npuflow.runner.run import run_suite
from npuflow.sources.executor import Executor, QuietPass, StageResult
from npuflow.sources.registry import sources
from npuflow.sources.source import Listing, Source
from npuflow.suites.case import Case, Definition, Step
from npuflow.suites.entry import Entry
from npuflow.suites.errors import InputError
from npuflow.suites.suite import Suite


class Instant(Executor, Source):
    """Its tests take no time. It stops a batch after `most` of them, as a worker does in time."""

    def __init__(self, count, files=1, failing=(), most=1000, **fields):
        self.count, self.files, self.most, self.fields = count, files, most, fields
        self.failures_left = Counter(failing)
        self.ran = []

    async def list_tests(self, entry, host):
        def case(n):
            file = f"file{n * self.files // self.count}"
            definition = Definition(file, "test", {"n": str(n)})
            return entry.case(f"t{n}", sequence=file, definition=definition, **self.fields)

        return Listing([case(n) for n in range(self.count)], self)

    def start(self, request, done):
        self.ran.append((request.case.name, request.placement.slots))
        self.failures_left[request.case.name] -= 1
        ending = Ending.PASSED if self.failures_left[request.case.name] < 0 else Ending.FAILED
        result = StageResult(ending, (StepResult("run", "", 0, time.monotonic(), 0),), logged=False)
        asyncio.get_running_loop().call_soon(done, result)

    def start_batch(self, batch):
        asyncio.get_running_loop().call_soon(self.run_batch, batch)
        return True

    def run_batch(self, batch):
        passes = []
        for case in batch.cases[: self.most]:
            if self.failures_left[case.name] > 0:
                batch.passed(passes)
                self.start(*batch.single())
                return
            self.ran.append((case.name, batch.placement.slots))
            passes.append(QuietPass(time.monotonic(), 0.0))
        batch.passed(passes[:1])
        batch.passed(passes[1:])
        batch.end()


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(tests, **options):
        monkeypatch.setitem(sources(), "instant", tests)
        entry = Entry(
            "instant", NoSettings(), Case("instant", tmp_path, run=(Step("run", "test"),))
        )
        suite = Suite("s", tmp_path, tmp_path, (entry.template,), entries=(entry,), device="host")
        options = {"cards": "0", "schedule": "default", "results": tmp_path / "out"} | options
        run_suite(suite, RunOptions(no_history=True, **options), FlowLink(), Listener(), print)
        return read_record(tmp_path / "out")

    return run


def batches(record):
    return [e.cases for e in JournalTail(record.folder).read() if isinstance(e, BatchPassed)]


@pytest.mark.parametrize("cards", [0, 1])
def test_each_case_of_a_batch_runs_once_in_its_order_and_keeps_its_own_result(run, cards):
    tests = Instant(300, failing=["t100", "t200", "t200"], most=50, cards=cards)
    record = run(tests, retries=1)
    names = [f"t{n}" for n in range(300) for _ in range(2 if n in (100, 200) else 1)]
    assert [name for name, _ in tests.ran] == names
    others = {name: c.outcome for name, c in record.cases.items() if c.outcome != Outcome.PASSED}
    assert others == {"t100": Outcome.FLAKY, "t200": Outcome.FAILED}
    assert sum(map(len, batches(record))) > 280 and record.exit_code == 1


def test_an_idle_worker_takes_over_the_rest_of_a_batch_and_no_case_runs_twice(run):
    tests = Instant(400, most=5, splittable=True)
    record = run(tests, cards="0,1,2")
    assert sorted(name for name, _ in tests.ran) == sorted(record.cases)
    assert len({slots for _, slots in tests.ran}) == 3 and record.summary["PASS"] == 400


def test_a_case_that_more_than_its_pass_decides_is_in_no_batch(run):
    record = run(Instant(20, xfail="known"))
    assert not batches(record) and record.summary["FAIL"] == 20


def test_a_passed_test_of_a_large_suite_costs_the_journal_few_bytes(run):
    record = run(Instant(3000, files=10), cards="0,1")
    assert (record.folder / JOURNAL_NAME).stat().st_size < 3000 * 150
    assert list(record.cases) == list(record.start.order) == [f"t{n}" for n in range(3000)]
    assert record.cases["t2999"].case.definition == Definition("file9", "test", {"n": "2999"})
    assert record.summary["PASS"] == 3000


def test_a_large_journal_that_is_cut_anywhere_is_never_green(run):
    path = run(Instant(1500)).folder / JOURNAL_NAME
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines[:-2]))
    assert read_record(path.parent).exit_code == 137
    path.write_bytes(b"".join(lines[:2]))
    with pytest.raises(InputError, match="has no start"):
        read_record(path.parent)
