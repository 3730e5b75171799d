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
def _one_dimension(points: int) -> tuple[Floats, Floats]:
    """Nodes, and log weights for an integrand that has not been divided by the normal density."""
    nodes = special.roots_hermitenorm(points)[0]
    # SciPy's weights underflow 38 deviations out, which would cut off a long tail unnoticed. A
    # weight is 1 / (n p(z)^2) for the orthonormal polynomial p of degree n - 1.
    before, polynomial, log_scale = np.zeros(points), np.ones(points), np.zeros(points)
    for degree in range(points - 1):
        following = (nodes * polynomial - degree**0.5 * before) / (degree + 1) ** 0.5
        before, polynomial = polynomial, following
        if degree % 32 == 31:
            size = np.hypot(before, polynomial)
            before, polynomial, log_scale = (
                before / size,
                polynomial / size,
                log_scale + np.log(size),
            )
    return nodes, nodes**2 / 2 - np.log(points * polynomial**2) - 2 * log_scale


@lru_cache(maxsize=64)
def gauss_hermite(points: int, dimensions: int) -> Grid:
    """The product rule with this many points in each dimension. One point is Laplace's method."""
    nodes, log_weights = _one_dimension(points)
    which = np.indices((nodes.size,) * dimensions).reshape(dimensions, -1)
    return Grid(np.vstack([np.ones(which.shape[1]), nodes[which]]), log_weights[which].sum(axis=0))
