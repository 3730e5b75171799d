"""The genetic variance among the individuals that were measured (Legarra 2016).

A term's variance belongs to an individual whose diagonal entry in K is 1. Among the measured ones
it is that times the mean diagonal entry less the mean entry between two of them, whatever the scale
and the origin of K. Inbred lines have about twice the variance of their base population.
"""

from __future__ import annotations

from sm_combined.arrays import Bools
from sm_combined.design.terms import RandomTerm


def variance_factor(term: RandomTerm, levels: Bools | None = None) -> float:
    """The variance among these levels, by default the measured ones, over the term's own."""
    relationship = term.relationship
    levels = term.informative if levels is None else levels
    count = int(levels.sum())
    if relationship is None or count < 2:
        return 1.0
    own = relationship.diagonal[levels].mean()
    total = relationship.times(levels[:, None].astype(float))[levels].sum()
    shared = (total - count * own) / (count * (count - 1))
    if (unrelated := relationship.between_unrelated) is not None:
        # Families in a pedigree are a sample of its base population, whose variance is the
        # textbook's. Only the kinship that inbreeding shows, 2F, has been lost from it.
        inbreeding = own - relationship.diagonal.min()
        shared = min(shared, unrelated + 2 * inbreeding)
    return float(own - shared)
