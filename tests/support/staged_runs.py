"""Records of runs that never took place: written out stage by stage, or played at random."""

import random
from datetime import UTC, datetime, timedelta
from heapq import heappop, heappush
from itertools import count, product

from npuflow.records import events as ev
from npuflow.records.journal import Journal
from npuflow.records.layout import PREPARE_LOG, file_name
from npuflow.records.outcomes import Ending, InnerTest, Outcome, Raised, StepResult
from npuflow.records.planned import PlannedCase
from npuflow.records.record import Record
from npuflow.reports.observation import observe
from npuflow.scheduling.dispatcher import Dispatcher
from npuflow.scheduling.workload import NO_SLOT, Estimate, Pools
from npuflow.suites.case import STAGES, Definition, Stage

STARTED_AT = datetime(2026, 3, 1, 2, tzinfo=UTC)
GOOD, BAD, HEAD = (letter * 40 for letter in "abc")
_ENDINGS = {
    Ending.FAILED: (1, "nonzero rc", "exit 1"),
    Ending.TIMED_OUT: (124, "timeout", "still running after its limit"),
}


def planned(name, stages="brv", **fields):
    return PlannedCase(name, tuple(stage for stage in STAGES if stage[0] in stages), **fields)


class StagedRun:
    """Events may be told in any order; they are sorted by time."""

    def __init__(self, folder, cases, *, cards=("0",), jobs=1, slots=1, memory=None, **fields):
        self.folder = folder
        self.events = []
        defaults = {
            "run_id": "run-1",
            "suite": "kernels",
            "suite_path": "/suites/kernels/npuflow.yaml",
            "fingerprint": "0",
            "started_at": STARTED_AT,
            "host": "bench-1",
            "host_memory_bytes": 64 * 2**30,
            "device": "host",
            "card_kind": "host",
            "schedule": "default",
            "order": tuple(case.id for case in cases),
            "repeat_command": ("npuflow", "run", "/suites/kernels"),
        }
        pools = Pools(jobs, len(cards), slots, cpu_slots=2, memory_bytes=memory)
        self.start = ev.RunStarted(
            cases=tuple(cases), cards=tuple(cards), pools=pools, **defaults | fields
        )

    def add(self, *events):
        self.events += events
        return self

    def stage(self, case, stage, start_s, end_s, ending=Ending.PASSED, **details):
        """`end_s` None leaves the stage open, as a kill does."""
        attempt, output = details.pop("attempt", 1), details.pop("output", None)
        which = {"case": case, "stage": Stage(stage), "attempt": attempt}
        log = f"logs/{len(self.events)}.log"
        if output is not None:
            (self.folder / "logs").mkdir(exist_ok=True)
            (self.folder / log).write_bytes(output)
        place = {"card": details.pop("card", None), "slot": details.pop("slot", 0)}
        self.add(ev.StageStarted(at_s=start_s, log=log, **which, **place))
        if end_s is not None:
            rc, reason, detail = _ENDINGS.get(ending, (0, "", ""))
            rc, peak = details.pop("rc", rc), details.pop("peak_bytes", 0)
            step = StepResult(stage, f"./{stage}", rc, start_s, end_s - start_s, rc == 124, peak)
            details = {"reason": reason, "detail": detail, "steps": (step,)} | details
            self.add(ev.StageEnded(at_s=end_s, ending=ending, **which, **details))
        return self

    def ended(self, case, at_s, outcome=Outcome.PASSED, reason="", **fields):
        ended = ev.CaseEnded(at_s=at_s, case=case, outcome=outcome, reason=reason, **fields)
        return self.add(ended)

    def ran(self, case, start_s, end_s, ending=Ending.PASSED, **details):
        """A run that ends its case."""
        self.stage(case, "run", start_s, end_s, ending, **{"card": "0"} | details)
        return self.ended(case, end_s, Outcome(ending))

    def finish(self, stop=None, at_s=None):
        at_s = max([at_s or 0.0, *(event.at_s for event in self.events)])
        finished_at = STARTED_AT + timedelta(seconds=at_s)
        return self.add(ev.RunEnded(at_s=at_s, finished_at=finished_at, stop=stop))

    def record(self, until_s=float("inf")):
        events = sorted(self.events, key=lambda event: event.at_s)
        return Record(self.folder, self.start, [e for e in events if e.at_s <= until_s])

    def save(self):
        journal = Journal(self.folder)
        for event in [self.start, *sorted(self.events, key=lambda event: event.at_s)]:
            journal.append(event)
        journal.close()


def bad_night(folder):
    """A run on four cards with one of everything that a report must tell."""
    kernels = [f"kernels/{name}" for name in ("add", "mul", "softmax")]
    past = {"last_status": "PASS", "last_good": GOOD, "flaky_rate": 0.0}
    cases = [
        *(planned(name, "br", **past) for name in kernels),
        planned("fused", "r", needs=("kernels/add",)),
        planned("model", "r", needs=("fused",)),
        planned(
            "gtest", "r", last_status="FAIL", failing_since=BAD, last_good=GOOD, flaky_rate=0.125
        ),
        planned("allreduce", "r", cards=2, tags=("comm", "slow"), usual_metrics={"latency_us": 40}),
        *(planned(f"small{number}", "r", cards=0.25) for number in range(3)),
        planned("shaky", "r", chosen_because="src/shaky.cpp changed"),
    ]
    facts = {"commit": HEAD, "branch": "main", "dirty": True, "setup_s": 31.0, "prepare_s": 30.0}
    run = StagedRun(folder, cases, cards=tuple("0123"), jobs=3, **facts)
    for name in kernels:
        error = f"/out/work/{file_name(name)}/tiling.h:3:5: error: 'Block' was not declared\n"
        output = f"$ ./build\n{error}" + "note: in this expansion\n" * 200 + "make: stop\n"
        run.stage(name, "build", 0, 4, Ending.FAILED, output=output.encode())
        run.ended(name, 4, Outcome.FAILED, "nonzero rc")
    for name, cause in (("fused", "kernels/add"), ("model", "fused")):
        run.ended(name, 4, Outcome.BLOCKED, f"prerequisite failed: {cause}", blocked_by=cause)
    tests = (
        InnerTest("Add.Small", "PASS", 0.5),
        InnerTest("Add.Large", "FAIL", 1.5, "expected 4, got 5"),
        InnerTest("Add.Half", "SKIP", 0.0, "no fp16"),
    )
    run.ran("gtest", 0, 6, Ending.FAILED, card="0", tests=tests, output=b"1 FAILED TEST\n")
    run.ran("allreduce", 6, 16, card="0,1", metrics={"latency_us": 52.5}, logged=False)
    for number in range(3):
        run.ran(f"small{number}", number, 8 + number, card="2", output=b"fine\n")
    run.stage("shaky", "run", 0, 3, Ending.FAILED, card="3", output=b"first try\n")
    run.ran("shaky", 3, 5, card="3", attempt=2, output=b"second try\n")
    for name in (PREPARE_LOG, "probe~3.log"):
        (folder / "logs" / name).write_text(f"\x1b[1mthis is {name}\x1b[0m\n")
    return run.finish()


def random_cases(size, seed, edges=0.3):
    rng = random.Random(seed)
    cases = []
    for index in range(size):
        name = f"{rng.choice(['matmul', 'softmax', 'conv', 'reduce'])}/shape_{index}"
        estimate = Estimate(
            *(rng.lognormvariate(mean, 0.6) for mean in (2.0, 0.8, 0.0)),
            memory_bytes=rng.randrange(100, 900) * 2**20,
        )
        needs, after = (
            (rng.choice(cases).id,) if cases and rng.random() < edges else () for _ in range(2)
        )
        cases.append(
            planned(
                name,
                rng.choice(["brv"] * 12 + ["b", "r", "v", "br", "rv", "bv"]),
                needs=needs,
                after=after,
                group=rng.choice("xy") if rng.random() < edges else None,
                cards=int(rng.random() > edges / 2),
                estimate=estimate,
                usual=estimate,
                last_status="PASS",
            )
        )
    return cases


def play(run, seed, failing=0.1, hand_off_s=0.02, output=None):
    """Drive the real dispatcher, with noisy durations, failures and one retry."""
    rng = random.Random(seed)
    seen = observe(run.record())
    ids, pools = seen.workload.ids, seen.pools
    dispatcher = Dispatcher(seen.workload, pools, seen.plan)
    for slot in range(pools.cards * pools.slots):
        dispatcher.cards.open(slot)
    attempts, running, serial, now_s = [1] * len(ids), [], count(), 0.0
    while dispatcher.unfinished:
        for case, stage, slot in dispatcher.starts():
            ending = rng.choice(list(_ENDINGS)) if rng.random() < failing else Ending.PASSED
            start_s = now_s + hand_off_s * rng.random()
            took_s = seen.workload.seconds[case][stage] * rng.lognormvariate(0, 0.2)
            end_s = start_s + took_s * (8 if ending is Ending.TIMED_OUT else 1)
            card, own = divmod(slot, pools.slots)
            place = {} if slot == NO_SLOT else {"card": seen.cards[card], "slot": own}
            run.stage(
                *(ids[case], STAGES[stage], start_s, end_s, ending),
                attempt=attempts[case],
                peak_bytes=seen.workload.memory_bytes[case] // (1 + 3 * stage),
                output=None if ending is Ending.PASSED else output,
                **place,
            )
            heappush(running, (end_s, next(serial), case, ending))
        now_s, _, case, ending = heappop(running)
        passed = ending is Ending.PASSED
        if not dispatcher.stage_ended(case, passed):
            continue
        if not passed and attempts[case] == 1 and rng.random() < 0.5:
            attempts[case] += 1
            dispatcher.restart(case)
            continue
        run.ended(ids[case], now_s, Outcome(ending), "" if passed else _ENDINGS[ending][1])
        for skipped, cause in dispatcher.case_ended(case, passed):
            run.ended(ids[skipped], now_s, Outcome.BLOCKED, f"prerequisite failed: {ids[cause]}")
    return run.finish()


def tiny_tests(folder, size, failing_every=0, cards=("0", "1"), slots=1):
    """The record of a pytest run of quiet tests, 500 to a file, with no list of events kept."""
    cases = []
    for number in range(size):
        file = f"tests/ops{number // 20_000}/test_op{number // 500}.py"
        params = {"dtype": ("fp16", "bf16")[number % 2], "n": str(number // 2 % 50)}
        function = f"test_shape{number // 100 % 5}"
        name = f"{file}::{function}[{'-'.join(params.values())}]"
        definition = Definition(file, function, params)
        cases.append(
            planned(name, "r", definition=definition, sequence=file, cards=min(1, len(cards)))
        )
    start = StagedRun(folder, cases, cards=cards, slots=slots).start
    record, free_s = Record(folder, start), [0.0] * (len(cards) * slots or 2)
    for number, case in enumerate(cases):
        lane, which = number // 500 % len(free_s), {"case": case.id, "stage": Stage.RUN}
        at_s, free_s[lane] = free_s[lane], free_s[lane] + 0.001
        fails = failing_every and number % failing_every == 0
        ending = Ending.FAILED if fails else Ending.PASSED
        step = StepResult("pytest", case.id, int(fails), at_s + 0.0002, 0.0006)
        error = Raised("ValueError", "ops.py:7", f"bad size {number}") if fails else None
        place = {"card": cards[lane // slots], "slot": lane % slots} if cards else {}
        facts = {"ending": ending, "steps": (step,), "logged": False, "error": error}
        record.apply(ev.StageStarted(at_s=at_s, attempt=1, log="", **which, **place))
        record.apply(ev.StageEnded(at_s=at_s + 0.0009, attempt=1, **which, **facts))
        record.apply(ev.CaseEnded(at_s=at_s + 0.0009, case=case.id, outcome=Outcome(ending)))
    record.apply(ev.RunEnded(at_s=record.now_s, finished_at=STARTED_AT))
    return record


def grid_test(name, **params):
    """A case for each combination of the parameters, as pytest names them."""
    file, _, function = name.partition("::")
    for values in product(*params.values()):
        own = dict(zip(params, map(str, values), strict=True))
        case = f"{name}[{'-'.join(own.values())}]"
        yield planned(case, "r", definition=Definition(file, function, own))


def grid_run(folder, cases, error_of, cards=("0", "1"), **fields):
    """`error_of` gets a case's function, card and parameters. The cases take the cards in turn."""
    run = StagedRun(folder, list(cases), cards=cards, **fields)
    for number, case in enumerate(run.start.cases):
        at_s, card = number // len(cards) / 10, cards[number % len(cards)]
        error = error_of(case.definition.function, card=card, **case.definition.params)
        ending = Ending.FAILED if error else Ending.PASSED
        run.ran(case.id, at_s, at_s + 0.09, ending, card=card, error=error, logged=False)
    return run.finish()


def red_night(folder, shapes=3):
    """A kernel suite that fails for three causes. The messages of two are NumPy's own."""
    import numpy

    def unequal(place, actual, wanted):
        try:
            numpy.testing.assert_allclose(actual, wanted)
        except AssertionError as error:
            return Raised("AssertionError", place, str(error))

    def error_of(function, dtype, n, layout="", **_):
        size, kind = int(n), "float32" if dtype == "fp32" else "float16"
        if function == "test_forward" and dtype == "bf16" and size > 1024:
            wrong = numpy.arange(size, dtype=kind) < {2048: 1, 4096: 3}.get(size, size)
            return unequal("tests/check.py:9", wrong / size, numpy.zeros(size))
        if function == "test_transpose" and size % 16:
            return unequal("tests/check.py:9", numpy.ones((2, size), kind), numpy.ones((size, 2)))
        if function in ("test_conv", "test_pool") and layout == "nhwc":
            words = f"no kernel image for {dtype} and layout {layout}\nat 0x7f{size:010x}"
            return Raised("RuntimeError", "ops/launch.py:40", words)
        return None

    both = {"dtype": ["fp16", "bf16", "fp32"], "n": [7, 64, 100, 1000, 1024, 2048, 4096, 8192]}
    both["batch"] = range(1, shapes + 1)
    cases = [
        *grid_test("tests/attention/test_softmax.py::test_forward", **both),
        *grid_test("tests/attention/test_softmax.py::test_backward", **both),
        *grid_test("tests/test_layout.py::test_transpose", **both),
        *grid_test("tests/vision/test_conv.py::test_conv", **both, layout=["nchw", "nhwc"]),
        *grid_test("tests/vision/test_pool.py::test_pool", **both, layout=["nchw", "nhwc"]),
    ]
    return grid_run(folder, cases, error_of, commit=HEAD, branch="main")


def sampled_run(folder, slots, busy, peak_gib=2, size=32, cards=("0", "1")):
    """Runs of 10 s on cards of 80 GiB, each of which keeps its card `busy` for that share."""
    cases = list(grid_test("tests/test_gemm.py::test_gemm", n=range(size)))
    run, lanes = StagedRun(folder, cases, cards=cards, slots=slots), len(cards) * slots
    for number, case in enumerate(cases):
        (turn, lane), peak = divmod(number, lanes), (peak_gib + (number == 5)) * 2**30
        place = {"card": cards[lane // slots], "slot": lane % slots, "logged": False}
        run.ran(case.id, 10 * turn, 10 * turn + 10, device_memory_bytes=peak, **place)
    for card, at_s in product(cards, range(0, 10 * size // lanes, 2)):
        used = slots * peak_gib * 2**30 * (1 + at_s % 10) // 9
        sample = {"used_bytes": used, "total_bytes": 80 * 2**30, "busy": busy and busy * slots}
        run.add(ev.CardUsed(start_s=at_s, at_s=at_s + 2, card=card, **sample))
    return run.finish()
