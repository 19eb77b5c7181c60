"""Split a workload between hosts, so that they end at about the same time.

Hosts that each compute the split must agree on it. So it depends on the cases' ids and not on their
order, times are whole milliseconds, and the rest is arithmetic that rounds alike on any machine.
"""

from collections.abc import Sequence
from math import fsum, inf

from npuflow.scheduling.workload import BUILD, RUN, VERIFY, Pools, Workload

_Work = tuple[int, ...]  # milliseconds of builds, runs on cards, runs on the CPU, and verifies


def split(workload: Workload, hosts: Sequence[Pools]) -> list[list[int]]:
    """Each host's cases, in the suite's order. Cases joined by an edge or a group stay together.

    The largest bundle goes first, to the host on which it adds the least strain. A host with no
    card gets no case that needs one, unless no host has any.
    """
    widths = [(host.jobs, host.cards * host.slots, host.cpu_slots, host.jobs) for host in hosts]
    totals = [max(1, sum(pool)) for pool in zip(*widths, strict=True)]
    works = {bundle: _work(workload, bundle) for bundle in _bundles(workload)}

    def largest_first(bundle: tuple[int, ...]) -> tuple[float, str]:
        size = fsum(ms / total for ms, total in zip(works[bundle], totals, strict=True))
        return -size, min(workload.ids[case] for case in bundle)

    loads: list[_Work] = [(0, 0, 0, 0)] * len(hosts)
    shares: list[list[int]] = [[] for _ in hosts]
    for bundle in sorted(works, key=largest_first):
        work = works[bundle]
        strains = [_strain(work, *host, totals) for host in zip(loads, widths, strict=True)]
        best = strains.index(min(strains))
        loads[best] = tuple(load + ms for load, ms in zip(loads[best], work, strict=True))
        shares[best] += bundle
    return [sorted(share) for share in shares]


def _bundles(workload: Workload) -> list[tuple[int, ...]]:
    """By union-find, since loading networkx would delay every shard's first case."""
    leader = list(range(len(workload)))

    def find(case: int) -> int:
        while leader[case] != case:
            leader[case] = leader[leader[case]]
            case = leader[case]
        return case

    first_of_group: dict[str, int] = {}
    for case, group in enumerate(workload.groups):
        fellow = first_of_group.setdefault(group, case) if group else case
        for other in (fellow, *workload.needs[case], *workload.after[case]):
            leader[find(case)] = find(other)
    bundles: dict[int, list[int]] = {}
    for case in range(len(workload)):
        bundles.setdefault(find(case), []).append(case)
    return [tuple(bundle) for bundle in bundles.values()]


def _work(workload: Workload, bundle: Sequence[int]) -> _Work:
    def total_ms(stage: int, cases: Sequence[int]) -> int:
        """No stage is free, or all those that are timed at zero would pile up on one host."""
        present = (case for case in cases if workload.has_stage[case][stage])
        return sum(max(1, round(1000 * workload.seconds[case][stage])) for case in present)

    return (
        total_ms(BUILD, bundle),
        total_ms(RUN, [case for case in bundle if workload.uses_card[case]]),
        total_ms(RUN, [case for case in bundle if not workload.uses_card[case]]),
        total_ms(VERIFY, bundle),
    )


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
