"""The delta method for quantities that depend on the fixed effects through a predictor.

One difference in the predictor then serves all the coefficients, however many there are.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.estimation.fit import Fit

#: Some values at a point, with a number added to every predictor.
Values = Callable[[Floats, float], Floats]
_STEP = 1e-5


def slopes(
    fit: Fit, values: Values, point: Floats, centre: Floats | None = None
) -> tuple[Floats, Floats]:
    """The derivatives in the predictor, and in every coordinate but the fixed effects.

    Given the values at the point itself, the differences are one-sided and cost half as much.
    """

    def slope(move: Floats, shift: float, step: float) -> Floats:
        if centre is not None:
            return (values(point + move, shift) - centre) / step
        return (values(point + move, shift) - values(point - move, -shift)) / (2 * step)

    unit = fit.problem.setting.unit
    with np.errstate(invalid="ignore"):  # an infinite mean has no derivative
        in_eta = slope(0 * point, _STEP * unit, _STEP * unit)
        in_others = np.zeros((in_eta.size, point.size))
        for i in range(fit.coordinates.fixed.stop, point.size):
            step = _STEP * (abs(point[i]) or unit)
            in_others[:, i] = slope(step * (np.arange(point.size) == i), 0, step)
    return in_eta, in_others


def variances(gradient: Floats, covariance: Floats) -> Floats:
    """The diagonal of ``G V G'``."""
    return np.einsum("ri,ri->r", gradient @ covariance, gradient).clip(0)
