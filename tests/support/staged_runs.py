"""Records of runs that never took place: written out stage by stage, or played at random."""

import random
from datetime import UTC, datetime, timedelta
from heapq import heappop, heappush
from itertools import count

from npuflow.records import events as ev
from npuflow.records.events import Ending, Outcome
from npuflow.records.journal import Journal
from npuflow.records.layout import PREPARE_LOG, file_name
from npuflow.records.record import Record
from npuflow.reports.observation import observe
from npuflow.scheduling.dispatcher import Dispatcher
from npuflow.scheduling.workload import NO_SLOT, Estimate, Pools
from npuflow.suites.case import STAGES, Stage

STARTED_AT = datetime(2026, 3, 1, 2, tzinfo=UTC)
GOOD, BAD, HEAD = (letter * 40 for letter in "abc")
_ENDINGS = {
    Ending.FAILED: (1, "nonzero rc", "exit 1"),
    Ending.TIMED_OUT: (124, "timeout", "still running after its limit"),
}


def planned(name, stages="brv", **fields):
    return ev.PlannedCase(name, tuple(stage for stage in STAGES if stage[0] in stages), **fields)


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
            step = ev.StepResult(stage, f"./{stage}", rc, start_s, end_s - start_s, rc == 124, peak)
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
        ev.InnerTest("Add.Small", "PASS", 0.5),
        ev.InnerTest("Add.Large", "FAIL", 1.5, "expected 4, got 5"),
        ev.InnerTest("Add.Half", "SKIP", 0.0, "no fp16"),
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
