"""Workloads for the planner's tests: written out, or drawn by hypothesis."""

from hypothesis import strategies as st

from npuflow.scheduling.workload import Estimate, Pools, Workload

ALL_STAGES = (True, True, True)


def workload_of(seconds, needs=None, after=None, groups=None, on_cpu=()):
    """`seconds` maps each name to its three times, with None for a stage that is left out."""
    ids = list(seconds)
    number = {name: case for case, name in enumerate(ids)}

    def numbered(edges):
        return [tuple(number[other] for other in (edges or {}).get(name, ())) for name in ids]

    return Workload(
        ids=ids,
        seconds=[tuple(s or 0.0 for s in times) for times in seconds.values()],
        has_stage=[tuple(s is not None for s in times) for times in seconds.values()],
        needs=numbered(needs),
        after=numbered(after),
        groups=[(groups or {}).get(name) for name in ids],
        cards=[int(name not in on_cpu) for name in ids],
        memory_bytes=[0] * len(ids),
    )


def timings_of(workload):
    return {name: Estimate(*s) for name, s in zip(workload.ids, workload.seconds, strict=True)}


def names(workload, cases):
    return [workload.ids[case] for case in cases]


@st.composite
def workloads(draw, max_cases=8, max_edges=2):
    """Few distinct times, zero among them, so that ties are common."""
    rng = draw(st.randoms(use_true_random=True))
    ids = [f"c{case}" for case in range(draw(st.integers(1, max_cases)))]
    seconds = {}
    for name in ids:
        times = [rng.choice([None, 0, 1, 1, 2, 3, 5, 8, 20]) for _ in range(3)]
        seconds[name] = times if times != [None] * 3 else [1, 1, 1]
    hidden_order = rng.sample(ids, len(ids))

    def edges(share):
        return {
            name: rng.sample(hidden_order[:count], rng.randint(1, min(count, max_edges)))
            for count, name in enumerate(hidden_order)
            if count and rng.random() < share
        }

    return workload_of(
        seconds,
        needs=edges(rng.choice([0, 0.4, 0.8])),
        after=edges(rng.choice([0, 0.3, 0.7])),
        groups={name: rng.choice([None, None, "g", "h"]) for name in ids},
        on_cpu=[name for name in ids if rng.random() < 0.15],
    )


def pools(widest=3):
    few = st.integers(1, widest)
    return st.builds(Pools, jobs=few, cards=few, slots=st.integers(1, 2), cpu_slots=few)
