"""Predicted random effects, with errors that include the uncertainty of the parameters.

With V the covariance of the estimates and J the derivative of the conditional mode in them, the
prediction error variance is the conditional variance plus ``J V J'`` (Booth and Hobert 1998).
"""

from typing import NamedTuple

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.estimation.fit import Fit


class Effects(NamedTuple):
    """Arrays with a row for each level and a column for each effect."""

    modes: Floats
    error_variances: Floats


def predicted_effects(fit: Fit, position: int) -> Effects:
    """The effects of the term at this position, in the units of the data."""
    span, evaluation = fit.coordinates.spans[position], fit.optimum.state.evaluation
    covariance = span.term.covariance
    root = covariance.whiten @ covariance.factor(fit.point[span.at])
    conditional = (np.einsum("ij,jkg->ikg", root, evaluation.roots) ** 2).sum(axis=1)
    moves = root @ evaluation.d_modes
    moves[span.at] += covariance.whiten @ covariance.basis @ evaluation.modes
    gamma = fit.coordinates.mask("k")
    moves[gamma] *= 2 * fit.point[gamma, None, None]
    inherited = (np.tensordot(fit.optimum.covariance, moves, 1) * moves).sum(axis=0)
    return Effects((root @ evaluation.modes).T, (conditional + inherited).T)
