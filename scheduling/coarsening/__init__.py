"""Sarkar coarsening: merge the vertices of a DAG into groups whose graph is still acyclic.

The algorithm is that of OneStopParallel's Sarkar coarsener.
"""

from npuflow.scheduling.coarsening.graphs import quotient, sarkar_multilevel, sarkar_pass
from npuflow.scheduling.coarsening.params import MultilevelParams, SarkarParams

__all__ = ["MultilevelParams", "SarkarParams", "quotient", "sarkar_multilevel", "sarkar_pass"]
