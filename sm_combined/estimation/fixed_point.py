"""Fixed points by Anderson's acceleration, which also finds those that plain iteration circles."""

from collections.abc import Callable

import numpy as np

from sm_combined.arrays import Floats

_MEMORY = 4


def fixed_point(
    update: Callable[[Floats], Floats], start: Floats, tolerance: float, most: int
) -> tuple[int, bool]:
    """Call ``update`` until it changes nothing. Returns the number of calls, and whether it did."""
    x, damping, best = start, 1.0, np.inf
    points: list[Floats] = []
    changes: list[Floats] = []
    for count in range(1, most + 1):
        change = update(x) - x
        size = abs(change).max(initial=0)
        if size < tolerance or not np.isfinite(size):
            return count, bool(size < tolerance)
        if size > 2 * best:  # the history misleads: forget it, and go more gently
            points, changes, damping, best = [], [], max(damping / 2, 0.1), size
        best = min(best, size)
        step = damping * change
        if size < 0.1:  # further out the map is too far from linear
            points, changes = [*points[-_MEMORY:], x], [*changes[-_MEMORY:], change]
        if len(points) > 1:
            moves, turns = np.diff(points, axis=0), np.diff(changes, axis=0)
            weights = np.linalg.lstsq(turns.T, change, rcond=1e-8)[0]
            step = step - weights @ (moves + damping * turns)
            step *= min(1, 20 * size / abs(step).max(initial=1e-300))
        x = x + step
    return most, False
