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
STEP = 1e-5


def slopes(fit: Fit, values: Values, point: Floats, step: float = STEP) -> tuple[Floats, Floats]:
    """The derivatives in the predictor, and in every coordinate but the fixed effects."""
    unit = fit.problem.setting.unit
    with np.errstate(invalid="ignore"):  # an infinite mean has no derivative
        in_eta = (values(point, step * unit) - values(point, -step * unit)) / (2 * step * unit)
        in_others = np.zeros((in_eta.size, point.size))
        for i in range(fit.coordinates.fixed.stop, point.size):
            move = step * (abs(point[i]) or unit) * (np.arange(point.size) == i)
            in_others[:, i] = (values(point + move, 0) - values(point - move, 0)) / (2 * move[i])
    return in_eta, in_others


def variances(gradient: Floats, covariance: Floats) -> Floats:
    """The diagonal of ``G V G'``."""
    return np.einsum("ri,ri->r", gradient @ covariance, gradient).clip(0)
