"""Compiled loops over groups of consecutive rows.

Rows and groups are always the last axis, and group g holds rows ``starts[g]:starts[g + 1]``.
They share a file because numba's cache does not see edits to a function in another one.
"""

import numpy as np

from sm_combined.arrays import Floats, Ints
from sm_combined.compilation import compiled

_compiled = compiled(error_model="numpy", fastmath={"reassoc", "contract"})


@_compiled
def group_products(left: Floats, right: Floats, starts: Ints) -> Floats:
    """``out[a, b, g]``, the sum over group g of ``left[a] * right[b]``."""
    out = np.empty((left.shape[0], right.shape[0], starts.size - 1))
    for a in range(left.shape[0]):
        for b in range(right.shape[0]):
            for g in range(starts.size - 1):
                total = 0.0
                # Unsigned indices spare the check for negative ones, which blocks vectorising.
                for i in range(np.uintp(starts[g]), np.uintp(starts[g + 1])):
                    total += left[a, i] * right[b, i]
                out[a, b, g] = total
    return out


@_compiled
def add_effects(fixed: Floats, design: Floats, effects: Floats, starts: Ints) -> Floats:
    """``out[k, i] = fixed[i] + design[:, i] @ effects[:, k, group of i]``."""
    size, nodes, groups = effects.shape
    out = np.empty((nodes, fixed.size))
    for k in range(nodes):
        for i in range(fixed.size):
            out[k, i] = fixed[i]
        for j in range(size):
            for g in range(groups):
                effect = effects[j, k, g]
                for i in range(np.uintp(starts[g]), np.uintp(starts[g + 1])):
                    out[k, i] += design[j, i] * effect
    return out


@_compiled
def inverse_roots(hessian: Floats, factor: Floats) -> Floats:
    """Upper triangular C with ``C C' = (I - L' hessian L)^-1`` for each group; L is ``factor``.

    ``hessian`` is that of the data's log-density in the effects. It and the result have the shape
    (effects, effects, groups).

    Where the matrix is not positive definite, which can happen away from a mode, its bad pivots
    are replaced by one, so that a Newton step still goes uphill.
    """
    size, _, groups = hessian.shape
    roots = np.zeros((size, size, groups))
    upper = np.empty((size, size))  # the Cholesky factor of the matrix
    half = np.empty((size, size))  # hessian @ L
    for g in range(groups):
        for i in range(size):
            for j in range(size):
                total = 0.0
                for m in range(size):
                    total += hessian[i, m, g] * factor[m, j]
                half[i, j] = total
        for j in range(size):
            for i in range(j + 1):
                total = 1.0 if i == j else 0.0
                for m in range(size):
                    total -= factor[m, i] * half[m, j]
                for m in range(i):
                    total -= upper[m, i] * upper[m, j]
                if i < j:
                    upper[i, j] = total / upper[i, i]
                else:
                    upper[j, j] = np.sqrt(total) if total > 1e-8 else 1.0
            roots[j, j, g] = 1 / upper[j, j]
            for i in range(j):
                total = 0.0
                for m in range(i, j):
                    total -= roots[i, m, g] * upper[m, j]
                roots[i, j, g] = total * roots[j, j, g]
    return roots


@_compiled
def advance_modes(
    value: Floats,
    data_gradient: Floats,
    roots: Floats,
    factor: Floats,
    reach: float,
    modes: Floats,
    steps: Floats,
    best: Floats,
) -> float:
    """Move each group's mode by a Newton step, or back by half its last step if that went down.

    ``value`` (groups,) and ``data_gradient`` (effects, groups) are the data's log-density and its
    gradient in b = L u, and ``roots`` is from `inverse_roots`. No step changes an effect by more
    than ``reach``. ``modes`` and their last ``steps``, both (effects, groups), and the ``best``
    joint log-density so far are updated in place. Returns the largest squared Newton decrement.
    """
    size, groups = modes.shape
    gradient = np.empty(size)  # of the joint log-density, in u
    scaled = np.empty(size)  # C' gradient
    worst = 0.0
    for g in range(groups):
        joint = value[g]
        for i in range(size):
            joint -= 0.5 * modes[i, g] ** 2
            gradient[i] = -modes[i, g]
            for m in range(size):
                gradient[i] += factor[m, i] * data_gradient[m, g]
        decrement = 0.0
        for j in range(size):
            scaled[j] = 0.0
            for i in range(j + 1):
                scaled[j] += roots[i, j, g] * gradient[i]
            decrement += scaled[j] ** 2
        if not decrement <= worst:  # written so that NaN counts as infinite
            worst = decrement if decrement > 0 else np.inf
        # Go back if the density fell by more than rounding, unless the mode is as good as found.
        if not joint >= best[g] - 1e-11 * (1 + abs(best[g])) and not decrement < 1e-6:
            for i in range(size):
                steps[i, g] *= 0.5
                modes[i, g] -= steps[i, g]
            continue
        best[g] = joint
        for i in range(size):
            steps[i, g] = 0.0
            for j in range(i, size):
                steps[i, g] += roots[i, j, g] * scaled[j]
        longest = 0.0
        for i in range(size):
            change = 0.0
            for j in range(size):
                change += factor[i, j] * steps[j, g]
            longest = max(longest, abs(change))
        for i in range(size):
            if longest > reach:
                steps[i, g] *= reach / longest
            modes[i, g] += steps[i, g]
    return worst
