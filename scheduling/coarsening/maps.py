"""The two ways to write a partition, and the graph that it leaves.

An expansion map lists the fine vertices of each coarse one. A contraction map gives each fine
vertex its coarse one.
"""

from collections.abc import Sequence
from itertools import chain

from npuflow.scheduling.coarsening.dag import Dag

Groups = Sequence[Sequence[int]]


def contraction_map(groups: Groups, size: int) -> list[int]:
    """Invert an expansion map, which must be a partition of `size` vertices."""
    if not all(groups):
        raise ValueError("a group is empty")
    if sorted(chain.from_iterable(groups)) != list(range(size)):
        raise ValueError(f"the groups must hold each of the {size} vertices exactly once")
    coarse = [0] * size
    for number, group in enumerate(groups):
        for vertex in group:
            coarse[vertex] = number
    return coarse


def expansion_map(coarse: Sequence[int], size: int) -> list[list[int]]:
    """Invert a contraction map, which must take `size` vertices onto 0, 1, 2 and so on."""
    if len(coarse) != size:
        raise ValueError(f"the map has {len(coarse)} entries for {size} vertices")
    numbers = set(coarse)
    if numbers != set(range(len(numbers))):
        raise ValueError("the groups must be numbered from 0, with no gaps")
    groups: list[list[int]] = [[] for _ in numbers]
    for vertex, number in enumerate(coarse):
        groups[number].append(vertex)
    return groups


def composed(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [second[number] for number in first]


def contract(dag: Dag, chosen: Groups) -> tuple[list[int], Dag]:
    """Merge each chosen group; return the contraction map and the quotient.

    Coarse vertices are numbered topologically, and otherwise by their least member.
    """
    if any(dag.types[vertex] != dag.types[group[0]] for group in chosen for vertex in group):
        raise ValueError("a group mixes types")
    grouped = set(chain.from_iterable(chosen))
    alone = ([vertex] for vertex in range(len(dag)) if vertex not in grouped)
    groups = sorted(chain(alone, map(sorted, chosen)))
    coarse = contraction_map(groups, len(dag))

    work = [0] * len(groups)
    children: list[set[int]] = [set() for _ in groups]
    for number, weight, others in zip(coarse, dag.work, dag.children, strict=True):
        work[number] += weight
        children[number].update(map(coarse.__getitem__, others))
        children[number].discard(number)
    merged = Dag(work, [dag.types[group[0]] for group in groups], list(map(list, children)))
    try:
        order = merged.order
    except ValueError:
        raise ValueError("merging these groups would make a cycle") from None

    renumbered = sorted(range(len(order)), key=order.__getitem__)
    return composed(coarse, renumbered), Dag(
        [work[number] for number in order],
        [merged.types[number] for number in order],
        [list(map(renumbered.__getitem__, children[number])) for number in order],
    )
