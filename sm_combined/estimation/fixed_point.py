"""Fixed points by Anderson's acceleration, which also finds those that plain iteration circles."""

from collections.abc import Callable

import numpy as np

from sm_combined.arrays import Floats

# How many earlier iterates the extrapolation uses.
_MEMORY = 4
# Iterates with a larger residual are not remembered: there the map is too far from linear.
_LINEAR_RESIDUAL = 0.1
# Each restart halves the damping, down to this, so that the iteration keeps advancing.
_LEAST_DAMPING = 0.1
# An extrapolated step is cut to this multiple of the residual.
_MOST_EXTRAPOLATION = 20
# Successive residuals can be nearly collinear, so relatively smaller singular values are dropped.
_RANK_TOLERANCE = 1e-8


def fixed_point(
    update: Callable[[Floats], Floats], start: Floats, tolerance: float, most: int
) -> tuple[int, bool]:
    """Solve ``update(x) = x`` from ``start``, in at most ``most`` calls.

    The iteration has converged when each entry of the residual ``update(x) - x`` is smaller than
    ``tolerance``. The solution is not returned: ``update`` keeps what it needs from its last call.

    Returns
    -------
    calls : int
    converged : bool
    """
    x = start
    damping = 1.0
    least_size = np.inf
    iterates: list[Floats] = []
    residuals: list[Floats] = []
    for count in range(1, most + 1):
        residual = update(x) - x
        size = abs(residual).max(initial=0)
        if size < tolerance or not np.isfinite(size):
            return count, bool(size < tolerance)
        if size > 2 * least_size:  # the history misleads: forget it, and go more gently
            iterates = []
            residuals = []
            damping = max(damping / 2, _LEAST_DAMPING)
            least_size = size
        least_size = min(least_size, size)
        step = damping * residual
        if size < _LINEAR_RESIDUAL:
            iterates = [*iterates[-_MEMORY:], x]
            residuals = [*residuals[-_MEMORY:], residual]
        if len(iterates) > 1:
            iterate_differences = np.diff(iterates, axis=0)
            residual_differences = np.diff(residuals, axis=0)
            weights = np.linalg.lstsq(residual_differences.T, residual, rcond=_RANK_TOLERANCE)[0]
            step = step - weights @ (iterate_differences + damping * residual_differences)
            step *= min(1, _MOST_EXTRAPOLATION * size / abs(step).max(initial=1e-300))
        x = x + step
    return most, False
