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
# The step of a finite difference, relative to the coordinate or to the predictor's unit.
_STEP = 1e-5


def derivatives(
    fit: Fit, values: Values, point: Floats, centre: Floats | None = None
) -> tuple[Floats, Floats]:
    """The derivatives in the predictor, and in every coordinate but the fixed effects.

    Given ``centre``, the values at the point itself, the differences are one-sided and cost half as
    much.

    Returns
    -------
    in_eta : ndarray of shape (values,)
    in_others : ndarray of shape (values, coordinates)
        Zero in the columns of the fixed effects.
    """

    def difference(change: Floats, shift: float, step: float) -> Floats:
        if centre is not None:
            return (values(point + change, shift) - centre) / step
        return (values(point + change, shift) - values(point - change, -shift)) / (2 * step)

    unit = fit.problem.setting.unit
    with np.errstate(invalid="ignore"):  # an infinite mean has no derivative
        in_eta = difference(0 * point, _STEP * unit, _STEP * unit)
        in_others = np.zeros((in_eta.size, point.size))
        for i in range(fit.coordinates.fixed.stop, point.size):
            step = _STEP * (abs(point[i]) or unit)
            in_others[:, i] = difference(step * (np.arange(point.size) == i), 0, step)
    return in_eta, in_others


def variances(gradient: Floats, covariance: Floats) -> Floats:
    """The diagonal of ``G V G'``, for a gradient G of shape (values, coordinates)."""
    return np.einsum("ri,ri->r", gradient @ covariance, gradient).clip(0)
