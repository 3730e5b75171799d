"""Predicted random effects, with errors that include the uncertainty of the parameters.

With V the covariance of the estimates and J the derivative of the conditional mode in them, the
prediction error variance is the conditional variance plus ``J V J'`` (Booth and Hobert 1998). In a
linear model J is taken in the fixed effects only, which gives Henderson's equations.
"""

from typing import NamedTuple

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.estimation.fit import Fit


class Effects(NamedTuple):
    """Arrays with a row for each level and a column for each effect."""

    modes: Floats
    error_variances: Floats
    prior_variances: Floats


def error_variances(fit: Fit, conditional: Floats, d_modes: Floats) -> Floats:
    """The conditional variances of some modes, plus what the uncertainty of the parameters adds."""
    moves = d_modes * fit.coordinates.squaring_slopes(fit.point)[:, None, None]
    errors = conditional + (np.tensordot(fit.optimum.covariance, moves, 1) * moves).sum(axis=0)
    return errors.clip(0)  # without white noise a value can be known, up to rounding


def predicted_effects(fit: Fit, position: int) -> Effects:
    """The effects of the term at this position, in the units of the data."""
    span, (modes, covariances, d_modes) = (
        fit.coordinates.spans[position],
        fit.posterior.terms[position],
    )
    term, whiten = span.term, span.term.covariance.whiten
    conditional = np.einsum("gik,ik->gi", whiten @ covariances, whiten)
    errors = error_variances(fit, conditional, d_modes @ whiten.T)
    prior = np.outer(term.own_kinship, term.covariance.matrix(fit.point[span.at]).diagonal())
    return Effects(modes @ whiten.T * (prior > 0), errors * (prior > 0), prior)
