"""Ward's tree on Gower's distance.

``d = sum_k w_k d_k``, where the weights sum to 1 and ``d_k`` is ``|difference| / range`` for a
continuous trait and a 0/1 mismatch for a categorical one. ``sqrt(d)`` is Euclidean, so Ward's
method takes ``d`` as a squared distance, as R's ``hclust(daisy(x, "gower"), "ward.D")`` does.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy  # which loads scipy.cluster on first use
from scipy.spatial.distance import cdist, pdist

from sm_combined.arrays import Floats, Ints
from sm_combined.clustering.traits import Traits
from sm_combined.memory import require_memory


@dataclass(frozen=True)
class Gower:
    """Accessions placed so that Gower's distance is a city-block plus a Hamming distance."""

    scaled: Floats
    codes: Floats
    code_weights: Floats

    @classmethod
    def of(cls, traits: Traits, weights: Floats) -> Gower:
        values, p = traits.values, len(traits.continuous)
        scaled = (values - values.min(axis=0)) / np.ptp(values, axis=0) * weights[:p]
        codes = np.ascontiguousarray(traits.codes, float)
        return cls(np.ascontiguousarray(scaled), codes, weights[p:])

    def __getitem__(self, rows: Ints | slice) -> Gower:
        return Gower(self.scaled[rows], self.codes[rows], self.code_weights)

    def distances(self, others: Gower | None = None) -> Floats:
        """To each of the others, or among these accessions in SciPy's condensed form."""
        measure, sides = (pdist, [self]) if others is None else (cdist, [self, others])
        total = measure(*(side.scaled for side in sides), "cityblock")
        if self.code_weights.any():
            mismatch = measure(*(side.codes for side in sides), "hamming", w=self.code_weights)
            mismatch *= self.code_weights.sum()
            total += mismatch
        return total


def gigabytes(accessions: int) -> float:
    """The peak memory of `ward_tree`: all the distances, and SciPy's working copy of them."""
    return 8 * accessions**2 / 1e9


def ward_tree(gower: Gower) -> Floats:
    """SciPy's linkage matrix, with heights on the scale of Gower's distance."""
    accessions = len(gower.scaled)
    require_memory(
        1e9 * gigabytes(accessions),
        f"The tree of {accessions:,} accessions",
        "Fit a random sample and classify the rest with predict().",
    )
    distances = gower.distances()
    tree = scipy.cluster.hierarchy.linkage(np.sqrt(distances, out=distances), "ward")
    tree[:, 2] **= 2
    return tree


def cut(tree: Floats, n_groups: int) -> Ints:
    """The groups before the last ``n_groups - 1`` merges, numbered from the largest."""
    by_rank = tree.copy()
    by_rank[:, 2] = np.arange(1, len(tree) + 1)  # so that tied heights cannot merge together
    labels = scipy.cluster.hierarchy.fcluster(by_rank, len(tree) + 1 - n_groups, "distance") - 1
    return np.argsort(largest_first(labels, n_groups))[labels]


def largest_first(labels: Ints, n_groups: int) -> Ints:
    """The groups by falling size, and those of one size by their first member."""
    first = np.full(n_groups, labels.size)
    np.minimum.at(first, labels, np.arange(labels.size))
    return np.lexsort((first, -np.bincount(labels, minlength=n_groups)))


def upper_tail(tree: Floats, deviations: float = 2.75) -> int:
    """Mojena's rule: stop before the first merge that is this far above the mean height."""
    heights = tree[:, 2]
    return 1 + int((heights > heights.mean() + deviations * heights.std(ddof=1)).sum())


def distinct_accessions(tree: Floats) -> int:
    """How many accessions are left when those at distance 0 count as one."""
    return 1 + int((tree[:, 2] > 0).sum())
