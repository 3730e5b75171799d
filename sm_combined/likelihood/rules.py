"""Gauss-Hermite product rules for integrals over standard normal effects."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import special

from sm_combined.arrays import Floats


class Grid(NamedTuple):
    """``integral f(z) dz / (2 pi)^(q/2) = sum_k exp(log_weights[k]) f(nodes[1:, k])``."""

    nodes: Floats  # (1 + q, nodes): a row of ones, so that an affine map is one product
    log_weights: Floats


@lru_cache(maxsize=64)
def gauss_hermite(points: int, dimensions: int) -> Grid:
    """The product rule with this many points in each dimension. One point is Laplace's method."""
    nodes, weights = special.roots_hermitenorm(points)
    kept = weights > 1e-300  # long rules have weights that underflow, 37 deviations out
    nodes, weights = nodes[kept], weights[kept]
    log_weights = np.log(weights / np.sqrt(2 * np.pi)) + nodes**2 / 2
    which = np.indices((nodes.size,) * dimensions).reshape(dimensions, -1)
    return Grid(np.vstack([np.ones(which.shape[1]), nodes[which]]), log_weights[which].sum(axis=0))
