"""Confidence intervals that follow the skew of the likelihood, from one more evaluation of it.

Among relatives no count of groups says how many degrees of freedom a variance has: 300 animals can
be ten families. But the likelihood shows it. A mean square on n degrees of freedom has, x standard
errors above its estimate, the deviance::

    n (log u + 1/u - 1),        u = 1 + x sqrt(2 / n)

The deviance of the fit, a short way along the tangent to a profile, gives n, and the interval is
then that of such a mean square.
"""

from __future__ import annotations

import numpy as np
from scipy import optimize, special

from sm_combined.arrays import Floats
from sm_combined.estimation.fit import Fit
from sm_combined.inference.profile import Target

# In standard errors: short, since the tangent leaves the profile, and shorter if a bound is near.
_STEPS = (0.25, 0.1, 0.03)
_FEWEST, _MOST = 2.0, 1e6  # degrees of freedom; with the second the interval is Wald's


def _deviance(errors: float, df: float) -> float:
    growth = errors * np.sqrt(2 / df)
    return float(df * (np.log1p(growth) - growth / (1 + growth)))


def _matching_df(errors: float, deviance: float) -> float:
    def excess(log_df: float) -> float:
        return _deviance(errors, np.exp(log_df)) - deviance

    low, high = np.log([_FEWEST, _MOST])
    if excess(low) * excess(high) < 0:
        return float(np.exp(optimize.brentq(excess, low, high)))
    return _FEWEST if abs(excess(low)) < abs(excess(high)) else _MOST


def effective_df(fit: Fit, target: Target) -> float:
    """Those of a mean square whose likelihood is as skewed as this function's."""
    estimate, gradient = target.at(fit.point)
    tangent = fit.optimum.covariance @ gradient
    variance = gradient @ tangent
    if not variance > 0 or fit.reporting.clusters is not None:
        return _MOST
    se, state = np.sqrt(variance), fit.optimum.state
    # In the reported parameters, which unlike the roots are nearly linear in a variance near zero.
    direction = fit.coordinates.jacobian(fit.point) @ tangent / se
    for step in (*_STEPS, *np.negative(_STEPS)):
        point = fit.coordinates.locate(fit.coordinates.reported(fit.point) + step * direction)
        if point is None:
            continue
        deviance = 2 * (state.value - fit.problem.state(point, state.points, state).value)
        errors = (target.at(point)[0] - estimate) / se
        if np.isfinite(deviance) and abs(errors) < 1:
            return _matching_df(errors, deviance)
    return _MOST


def skewed_limits(estimate: Floats, se: Floats, df: Floats, alpha: float) -> Floats:
    """The lower and the upper limits, as (2, values)."""
    quantiles = special.chdtri(df, np.array([[alpha / 2], [1 - alpha / 2]]))
    return estimate + se * np.sqrt(df / 2) * (df / quantiles - 1)
