"""Split a workload between hosts, so that they end at about the same time.

Hosts that each compute the split must agree on it. So it depends on the cases' ids and not on their
order, times are whole milliseconds, and the rest is arithmetic that rounds alike on any machine.
"""

from collections import Counter
from collections.abc import Sequence
from math import fsum, inf

from npuflow.scheduling.graph import components
from npuflow.scheduling.workload import BUILD, RUN, VERIFY, Pools, Workload
from npuflow.suites.case import ALL_CARDS

_Work = tuple[int, ...]  # milliseconds of builds, runs on cards, runs on the CPU, and verifies


_SMALL_SHARE = 0.1
"""A splittable sequence stays whole while it is at most this share of one host's runs."""


def split(workload: Workload, hosts: Sequence[Pools]) -> list[list[int]]:
    """Each host's cases, in the suite's order.

    Cases joined by an edge, a group or a sequence stay together. The largest such bundle goes
    first, to the host on which it adds the least strain. A host gets no case that needs more cards
    than it has, unless no host has enough.
    """
    widths = [(host.jobs, host.cards * host.slots, host.cpu_slots, host.jobs) for host in hosts]
    totals = [max(1, sum(pool)) for pool in zip(*widths, strict=True)]
    most_cards = max(host.cards for host in hosts)
    case_works = [_work(workload, case, most_cards) for case in range(len(workload))]
    works = {
        tuple(bundle): tuple(map(sum, zip(*(case_works[case] for case in bundle), strict=True)))
        for bundle in _bundles(workload, case_works, len(hosts))
    }

    def largest_first(bundle: tuple[int, ...]) -> tuple[float, str]:
        size = fsum(ms / total for ms, total in zip(works[bundle], totals, strict=True))
        return -size, min(workload.ids[case] for case in bundle)

    loads: list[_Work] = [(0, 0, 0, 0)] * len(hosts)
    shares: list[list[int]] = [[] for _ in hosts]
    for bundle in sorted(works, key=largest_first):
        work = works[bundle]
        runs = (workload.cards[case] for case in bundle if workload.has_stage[case][RUN])
        cards = min(max(runs, default=0), most_cards)
        strains = [
            _strain(work, load, width, totals) if host.cards >= cards else inf
            for host, load, width in zip(hosts, loads, widths, strict=True)
        ]
        best = strains.index(min(strains))
        loads[best] = tuple(load + ms for load, ms in zip(loads[best], work, strict=True))
        shares[best] += bundle
    return [sorted(share) for share in shares]


def _bundles(workload: Workload, works: Sequence[_Work], hosts: int) -> list[list[int]]:
    run_ms = [on_cards + on_cpu for _, on_cards, on_cpu, _ in works]
    sequence_ms: Counter[str] = Counter()
    for case, name in workload.sequences.items():
        sequence_ms[name] += run_ms[case]
    small_ms = _SMALL_SHARE * sum(run_ms) / hosts
    whole = {
        name
        for name, ms in sequence_ms.items()
        if name not in workload.splittable or ms <= small_ms
    }

    first_of_group: dict[str, int] = {}
    first_of_sequence: dict[str, int] = {}
    ties = list(map(list, workload.prerequisites))
    for case, group in enumerate(workload.groups):
        if group:
            ties[case].append(first_of_group.setdefault(group, case))
        if (name := workload.sequences.get(case, "")) in whole:
            ties[case].append(first_of_sequence.setdefault(name, case))
    return components(range(len(workload)), ties)


def _work(workload: Workload, case: int, most_cards: int) -> _Work:
    def ms(stage: int, takes: float = 1) -> int:
        """No stage is free, or all those that are timed at zero would pile up on one host."""
        if not workload.has_stage[case][stage]:
            return 0
        return max(1, round(1000 * workload.seconds[case][stage] * takes))

    if size := workload.cards[case]:
        return ms(BUILD), ms(RUN, most_cards if size == ALL_CARDS else size), 0, ms(VERIFY)
    return ms(BUILD), 0, ms(RUN, workload.cpu_slots.get(case, 1)), ms(VERIFY)


def _strain(work: _Work, load: _Work, widths: Sequence[int], totals: Sequence[int]) -> float:
    """What `work` adds to the fourth powers of the times at which a host's pools would end.

    The power lets the busiest pool decide, while the others are still evened out.
    """
    if any(ms and not width for ms, width in zip(work, widths, strict=True)):
        return inf
    return fsum(
        ((before + ms) ** 4 - before**4) / (width**3 * total)
        for ms, before, width, total in zip(work, load, widths, totals, strict=True)
        if ms
    )
