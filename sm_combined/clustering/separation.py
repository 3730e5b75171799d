"""How far apart the fitted groups are, and the directions in which they differ."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg

from sm_combined.arrays import Floats
from sm_combined.clustering.mixture import Normals, Sample


def mahalanobis(normals: Normals) -> Floats:
    """``(mu_i - mu_k)' Sigma_i^-1 (mu_i - mu_k)`` in row ``i`` and column ``k``."""
    differences = normals.means[:, :, None] - normals.means.T
    return (np.linalg.solve(normals.roots, differences) ** 2).sum(axis=1)


def krzanowski(cell_frequencies: Floats) -> Floats:
    """``1 - sum_s sqrt(pi_i(s) pi_k(s))``: 0 for equal frequencies, 1 if no cell is shared."""
    roots = np.sqrt(cell_frequencies)
    return np.maximum(1 - roots @ roots.T, 0) * (1 - np.eye(len(roots)))


def mean_over_pairs(distances: Floats) -> float:
    """The mean off the diagonal."""
    pairs = distances.size - len(distances)
    return float(distances.sum() / pairs) if pairs else np.nan


class CanonicalAxes(NamedTuple):
    """Scores of the accessions, their correlations with the traits, and each axis's share."""

    scores: pd.DataFrame
    loadings: pd.DataFrame
    explained: pd.Series


def canonical_axes(sample: Sample, normals: Normals) -> CanonicalAxes:
    """The eigenvectors of the covariance between groups, relative to that within them."""
    shares, means, roots = normals.shares, normals.means, normals.roots
    within = (shares[:, None, None] * (roots @ roots.transpose(0, 2, 1))).sum(axis=0)
    variances, directions = linalg.eigh((means.T * shares) @ means, within)
    kept = min(len(shares) - 1, len(within))
    variances, directions = np.maximum(variances[::-1][:kept], 0), directions[:, ::-1][:, :kept]
    loadings = sample.root @ directions / np.linalg.norm(directions, axis=0)
    loadings /= np.linalg.norm(sample.root, axis=1, keepdims=True)
    signs = np.sign(loadings[np.abs(loadings).argmax(axis=0), range(kept)])
    names = [f"canonical_{k + 1}" for k in range(kept)]
    return CanonicalAxes(
        pd.DataFrame(sample.white.T @ directions * signs, sample.traits.index, names),
        pd.DataFrame(loadings * signs, sample.traits.continuous, names),
        pd.Series(variances, names) / variances.sum(),
    )
