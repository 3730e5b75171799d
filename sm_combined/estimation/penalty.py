"""A quadratic penalty that holds a smooth function of the point near a goal."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.estimation.coordinates import Coordinates

# The function's own Hessian only steers the search. So it is a rough difference, over the first
# share of each coordinate's scale, and is kept while the point stays within the second.
_STEP = 1e-3
_NEARBY = 0.1


class Penalty:
    """``weight * (g - goal)^2 / 2``, where ``function`` gives g and its gradient."""

    def __init__(
        self, function: Callable[[Floats], tuple[float, Floats]], weight: float, goal: float
    ) -> None:
        self._function = function
        self._weight = weight
        self._goal = goal
        self._last_hessian: tuple[Floats, Floats] | None = None  # with the point it is for

    def _hessian(self, point: Floats, gradient: Floats, coordinates: Coordinates) -> Floats:
        """That of g, without its block for the fixed effects."""
        scale = coordinates.scale(point)
        last = self._last_hessian
        if last is None or (abs(point - last[0]) > _NEARBY * scale).any():
            first = coordinates.fixed.stop
            hessian = np.zeros((point.size, point.size))
            for i in range(first, point.size):
                moved = point.copy()
                moved[i] += _STEP * scale[i]
                hessian[i] = (self._function(moved)[1] - gradient) / (_STEP * scale[i])
            hessian[:first] = hessian[:, :first].T
            self._last_hessian = last = point, np.nan_to_num(hessian + hessian.T) / 2
        return last[1]

    def at(self, point: Floats, coordinates: Coordinates) -> tuple[float, Floats, Floats] | None:
        """The penalty with its gradient and Hessian; None where g has no value."""
        value, gradient = self._function(point)
        if not np.isfinite([value, *gradient]).all():
            return None
        multiplier = self._weight * (value - self._goal)
        hessian = self._weight * np.outer(gradient, gradient)
        hessian += multiplier * self._hessian(point, gradient, coordinates)
        return multiplier * (value - self._goal) / 2, multiplier * gradient, hessian
