"""A core subset: how many accessions each group gives, and which."""

from __future__ import annotations

import numpy as np

from sm_combined.arrays import Bools, Floats, Ints
from sm_combined.clustering.tree import Gower

ALLOCATIONS = ("distance", "proportional", "logarithmic", "equal")
SELECTIONS = ("diverse", "random")
_BLOCK = 256


def _mean_distances(gower: Gower) -> Floats:
    """Of each accession to the others, a block at a time to keep memory small."""
    n = len(gower.scaled)
    sums = [gower[i : i + _BLOCK].distances(gower).sum(axis=1) for i in range(0, n, _BLOCK)]
    return np.concatenate(sums) / max(n - 1, 1)


def _apportion(total: int, claims: Floats, least: Ints, most: Ints) -> Ints:
    """Sainte-Laguë's rule, which keeps to the bounds and never takes back what it gave."""
    counts = least.copy()
    for _ in range(total - counts.sum()):
        counts[np.where(counts < most, claims / (counts + 0.5), -1).argmax()] += 1
    return counts


def _farthest_first(gower: Gower, first: Ints, count: int) -> list[int]:
    chosen, nearest = list(first), np.full(len(gower.scaled), np.inf)
    for k in range(count):
        if k == len(chosen):
            chosen.append(nearest.argmax())
        nearest = np.minimum(nearest, gower[chosen[k] : chosen[k] + 1].distances(gower)[0])
        nearest[chosen[k]] = -1
    return chosen


def draw_core(
    gower: Gower,
    labels: Ints,
    size: int,
    required: Bools,
    allocation: str,
    rng: np.random.Generator | None,
) -> Ints:
    """The positions of the core, drawn at random, or for diversity if there is no generator."""
    groups = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    sizes = np.array([rows.size for rows in groups])
    least = np.array([max(required[rows].sum(), 1) for rows in groups])
    if size < least.sum():
        raise ValueError(
            f"A core of {size} is too small: it takes {least.sum()} to hold an accession of each "
            f"of the {len(groups)} groups{' and all of include=' * bool(required.any())}."
        )
    spreads = [_mean_distances(gower[rows]) for rows in groups]
    claims = {
        "distance": np.array([spread.mean() for spread in spreads]),
        "proportional": sizes,
        "logarithmic": np.log(sizes),
        "equal": np.ones(len(groups)),
    }
    counts, core = _apportion(size, claims[allocation], least, sizes), []
    for rows, spread, count in zip(groups, spreads, counts, strict=True):
        given = np.flatnonzero(required[rows])
        if rng is None:
            first = given if given.size else np.array([spread.argmin()])
            core.append(rows[_farthest_first(gower[rows], first, count)])
        else:
            free = rows[~required[rows]]
            core += [rows[given], rng.choice(free, count - given.size, replace=False)]
    return np.sort(np.concatenate(core))
