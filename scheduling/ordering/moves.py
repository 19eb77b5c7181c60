"""Small changes to a plan, aimed at the stages that decided when it ended."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random

from npuflow.scheduling.timeline import Span, Timeline
from npuflow.scheduling.topological_order import Edges, required_order
from npuflow.scheduling.workload import BUILD, RUN, Plan

# How often a move changes the runs, takes any case at all, takes a deciding build, or goes forward.
_RUN_SHARE, _BLIND_SHARE, _BUILD_SHARE, _EARLIER_SHARE = 0.15, 0.15, 0.6, 0.65


def deciding_spans(timeline: Timeline) -> list[Span]:
    """From the last stage back to the first: each span started when the next one listed ended."""
    ended_at: dict[float, list[Span]] = {}
    for span in timeline.spans:
        if span.end_s > span.start_s:
            ended_at.setdefault(span.end_s, []).append(span)
    chain = ended_at.get(timeline.makespan_s, [])[:1]
    while chain and (causes := ended_at.get(chain[-1].start_s)):
        chain.append(next((span for span in causes if span.case == chain[-1].case), causes[0]))
    return chain


def neighbour(plan: Plan, needs: Edges, deciding: Sequence[Span], rng: Random) -> Plan:
    """The plan with one case moved, or two swapped, in the order of builds or of runs."""
    builds = [span for span in deciding if span.stage == BUILD]
    runs = [span for span in deciding if span.stage == RUN]
    if runs and plan.run_order and rng.random() < _RUN_SHARE:
        return replace(plan, run_order=_moved(plan.run_order, _pick(runs, rng), rng))
    if rng.random() < _BLIND_SHARE:
        case = rng.choice(plan.order)
    else:
        case = _pick(builds if builds and rng.random() < _BUILD_SHARE else deciding, rng)
    return replace(plan, order=required_order(_moved(plan.order, case, rng), needs))


def _pick(spans: Sequence[Span], rng: Random) -> int:
    """Late stages more often than early ones."""
    return spans[int(len(spans) * rng.random() ** 2)].case


def _moved(order: Sequence[int], case: int, rng: Random) -> list[int]:
    moved = list(order)
    source = moved.index(case)
    earlier = source == len(moved) - 1 or (source > 0 and rng.random() < _EARLIER_SHARE)
    room = source if earlier else len(moved) - 1 - source
    # Every scale of distance is as likely as any other.
    distance = int((room + 1) ** rng.random())
    target = source - distance if earlier else source + distance
    if rng.random() < 0.5:
        moved[source], moved[target] = moved[target], case
    else:
        moved.insert(target, moved.pop(source))
    return moved
