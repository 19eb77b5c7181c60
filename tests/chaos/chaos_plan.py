"""What a round of chaos holds, drawn from its seed alone."""

import random
from dataclasses import dataclass
from pathlib import Path

STAGE_SCRIPT = Path(__file__).with_name("stage.sh").absolute()
STAGES = ("build", "run", "verify")
ALWAYS_FAILING = ("broken", "hangs")

SHORT_TIMEOUT_S = 2
"""For the rounds in which a wedged card hangs. On a slow host, a sound case may exceed it too."""

_HABITS = {"sound": 20, "broken": 2, "flaky": 1, "hangs": 1, "stray": 2, "deaf": 1, "daemon": 1}
_FAULTS = {
    "case killed": 3,
    "supervisor killed": 2,
    "runner killed": 4,
    "runner terminated": 1,
    "card wedged": 4,
    "lock folder removed": 2,
    "all processes stopped": 1,
    "runner stopped": 1,
    "runner suspended": 1,
    "rival killed": 1,
    "worker killed": 1,
}


@dataclass(frozen=True)
class Fault:
    """It strikes when its stage first starts, and that stage waits for it."""

    kind: str
    case: str
    stage: str
    delay_s: float
    """A runner gets this long after the stage goes on, so that it dies at any kind of moment."""
    tears: bool


@dataclass(frozen=True)
class Plan:
    cards: tuple[str, ...]
    diagnosis: str
    """How a wedged card can be told: "npu-smi", "probe" or "evidence"."""
    wedge: str
    cases: list[dict]
    """Those with `is_test` are written as the tests of a pytest entry."""
    habits: dict[str, str]
    faults: list[Fault]
    rival: list[dict]
    """The cases of another suite that wants the same cards and names meanwhile, if any."""
    open_files: int | None
    """The limit for the first run."""
    prefect: bool
    timeout_s: float


def command(stage, habit="sound", cards=1):
    share = " share" if stage == "run" and cards < 1 else ""
    return f'exec sh "$CHAOS_STAGE" {stage} {habit}{share}'


def draw(seed, server_share):
    rng = random.Random(seed)
    prefect = rng.random() < server_share
    kinds = ["server stopped"] if prefect else []
    kinds += rng.choices(list(_FAULTS), list(_FAULTS.values()), k=rng.randint(1, 3))
    wedge = rng.choice(["fail", "fail", "fail", "hang"])
    timeout_s = SHORT_TIMEOUT_S if wedge == "hang" and "card wedged" in kinds else 120
    count = rng.choice([1, 2, 2, 3, 3, 4])
    widths = rng.choice([[1], [1, 1, 0.5, 0.5, *range(1, count + 1)]])

    cases, habits = [], {}
    for number in range(rng.randint(4, 12)):
        habit = habits[f"c{number}"] = rng.choices(list(_HABITS), list(_HABITS.values()))[0]
        cases.append(_case(rng, number, habit, timeout_s, widths))
    for number in range(len(cases), len(cases) + (4 if "worker killed" in kinds else 0)):
        habit = habits[f"c{number}"] = rng.choice(["sound", "sound", "sound", "broken"])
        keys = {"run": command("run", habit), "cards": 1, "timeout": timeout_s, "is_test": True}
        cases.append({"name": f"c{number}", **keys})
    tests = [(case["name"], "run") for case in cases if "is_test" in case]

    places = [(case["name"], stage) for case in cases for stage in STAGES if stage in case]
    rng.shuffle(places)
    faults = []
    for kind in kinds:
        on_card = kind in ("card wedged", "server stopped", "lock folder removed")
        suitable = [place for place in places if place[1] == "run" or not on_card]
        if kind == "worker killed":
            suitable = [place for place in suitable if place in tests]
        if suitable:
            place = min(suitable[:2], key=lambda place: int(place[0][1:]))  # early ones spring
            places.remove(place)
            delay_s = rng.choice([0, rng.uniform(0, 0.15)])
            faults.append(Fault(kind, *place, delay_s, tears=rng.random() < 0.5))

    diagnosis = rng.choice(["npu-smi", "probe", "evidence"])
    has_rival = rng.random() < 0.2 or bool({"lock folder removed", "rival killed"} & set(kinds))
    rival = [
        {"name": f"rival{n}", "timeout": timeout_s, **_run_keys(rng, "sound", widths)}
        for n in range(8 if has_rival and not prefect else 0)
    ]
    open_files = rng.randint(24, 64) if rng.random() < 0.12 and not prefect else None
    cards = tuple(map(str, range(count)))
    return Plan(
        cards, diagnosis, wedge, cases, habits, faults, rival, open_files, prefect, timeout_s
    )


def _run_keys(rng, habit, widths):
    cards = rng.choice(widths)
    keys = {"run": command("run", habit, cards), "cards": cards}
    if names := rng.sample("xy", rng.choice([0, 0, 0, 0, 1, 2])):
        keys |= {"locks": names, "env": {"CHAOS_LOCKS": ",".join(names)}}
    return keys


def _case(rng, number, habit, timeout_s, widths):
    stages = [stage for stage in STAGES if rng.random() < (0.9 if stage == "run" else 0.5)]
    stages = stages or ["run"]
    odd = rng.choice([*stages, "run", "run"] if "run" in stages else stages)
    case = {"name": f"c{number}", "timeout": timeout_s, "retries": rng.choice([0, 0, 1])}
    case |= {stage: command(stage, habit if stage == odd else "sound") for stage in stages}
    if "run" in stages:
        case |= _run_keys(rng, habit if odd == "run" else "sound", widths)
    if habit == "hangs":
        case["timeout" if odd == "run" else f"{odd}_timeout"] = 0.4
    if habit == "broken" and rng.random() < 0.3:
        case["xfail"] = "known"
    for edge in ("needs", "after"):
        if number and rng.random() < 0.2:
            case[edge] = [f"c{rng.randrange(number)}"]
    if "run" in stages and rng.random() < 0.2:
        case["group"] = "g"
    return case
