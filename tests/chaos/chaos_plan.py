"""What a round of chaos holds, drawn from its seed alone."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

STAGE_SCRIPT = Path(__file__).with_name("stage.sh").absolute()
STAGES = ("build", "run", "verify")
ALWAYS_FAILING = ("broken", "hangs")
ENTRY = "tests"
"""The name of the pytest or CTest entry, which collects its tests and may build them."""
ENDINGS = ("runner killed", "runner terminated")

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
    delay_s: float = 0.0
    """A runner gets this long after the stage goes on, so that it dies at any kind of moment."""
    tears: bool = False
    edit: str = ""
    """For an edit after the runner's death, whether a refusal has it "kept" or "undone"."""


@dataclass(frozen=True)
class Plan:
    cases: list[dict]
    """Those with `is_test` are written as the tests of an entry of `tool`."""
    habits: dict[str, str]
    faults: Sequence[Fault] = ()
    cards: tuple[str, ...] = ("0",)
    slots: int = 1
    tool: str = ""
    in_git: bool = False
    diagnosis: str = "evidence"
    """How a wedged card can be told: "npu-smi", "probe" or "evidence"."""
    wedge: str = "fail"
    rival: Sequence[dict] = ()
    """The cases of another suite that wants the same cards and names meanwhile, if any."""
    rival_slots: int = 1
    open_files: int | None = None
    """The limit for the first run."""
    prefect: bool = False
    timeout_s: float = 120


def command(stage, habit="sound", cards=1):
    share = " share" if stage == "run" and cards < 1 else ""
    return f'exec bash "$CHAOS_STAGE" {stage} {habit}{share}'


def draw(seed, server_share):
    rng = random.Random(seed)
    prefect = rng.random() < server_share
    kinds = ["server stopped"] if prefect else []
    kinds += rng.choices(list(_FAULTS), list(_FAULTS.values()), k=rng.randint(1, 3))
    wedge = rng.choice(["fail", "fail", "fail", "hang"])
    timeout_s = SHORT_TIMEOUT_S if wedge == "hang" and "card wedged" in kinds else 120
    count = rng.choice([1, 2, 2, 3, 3, 4])
    widths = rng.choice([[1], [1, 1, 0.5, 0.5, *range(1, count + 1)]])

    slots = rng.choice([1, 1, 2, 3])
    tool = "pytest" if "worker killed" in kinds else rng.choice(["", "", "pytest", "ctest"])

    cases, habits = [], {}
    weights = _HABITS | {"hungry": 5 if slots > 1 else 0}
    for number in range(rng.randint(4, 12)):
        habit = habits[f"c{number}"] = rng.choices(list(weights), list(weights.values()))[0]
        cases.append(_case(rng, number, habit, timeout_s, [1] if habit == "hungry" else widths))
    if tool:
        cases += _tests(rng, tool, habits, slots)
    faults = _faults(rng, kinds, cases, tool)

    diagnosis = rng.choice(["npu-smi", "probe", "evidence"])
    has_rival = rng.random() < 0.2 or bool({"lock folder removed", "rival killed"} & set(kinds))
    rival = [
        {"name": f"rival{n}", "timeout": timeout_s, **_run_keys(rng, "sound", widths)}
        for n in range(8 if has_rival and not prefect else 0)
    ]
    open_files = rng.randint(24, 64) if rng.random() < 0.12 and not prefect else None
    return Plan(
        cases,
        habits,
        faults,
        cards=tuple(map(str, range(count))),
        slots=slots,
        tool=tool,
        in_git=rng.random() < 0.3 or any(fault.edit for fault in faults),
        diagnosis=diagnosis,
        wedge=wedge,
        rival=rival,
        rival_slots=rng.choice([1, slots]),
        open_files=open_files,
        prefect=prefect,
        timeout_s=timeout_s,
    )


def _tests(rng, tool, habits, slots):
    """This adds their habits. The first of CTest's may be a fixture of the others."""
    names = [f"c{len(habits) + number}" for number in range(5)]
    choices = ["sound"] * 6 + ["broken", "flaky", "hungry" if slots > 1 else "sound"]
    habits |= {name: rng.choice(choices) for name in names}
    tests = [{"name": name, "run": "", "cards": 1, "is_test": True} for name in names]
    if tool == "ctest" and rng.random() < 0.5:
        for test in tests[2:]:
            test["needs"] = names[:1]
    return tests


def _faults(rng, kinds, cases, tool):
    places = [(case["name"], stage) for case in cases for stage in STAGES if stage in case]
    tests = [(case["name"], "run") for case in cases if "is_test" in case]
    of_entry = {"": [], "pytest": ["collect"], "ctest": ["collect", "build"]}[tool]
    rng.shuffle(places)
    faults = []
    for kind in kinds:
        on_card = kind in ("card wedged", "server stopped", "lock folder removed")
        suitable = [place for place in places if place[1] == "run" or not on_card]
        if kind == "worker killed" or (tests and rng.random() < 0.5):
            suitable = [place for place in suitable if place in tests]
        if kind in ENDINGS and of_entry and rng.random() < 0.4:
            place = (ENTRY, of_entry.pop(rng.randrange(len(of_entry))))
        elif suitable:
            place = min(suitable[:2], key=lambda place: int(place[0][1:]))  # early ones spring
            places.remove(place)
        else:
            continue
        delay_s = rng.choice([0, rng.uniform(0, 0.15)])
        edit = rng.choice(["", "", "", "kept", "undone"]) if kind in ENDINGS else ""
        faults.append(Fault(kind, *place, delay_s, rng.random() < 0.5, edit))
    return faults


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
