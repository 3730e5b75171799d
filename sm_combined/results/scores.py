"""Covariances of the estimates from the scores of the independent units.

With S the scores, as (units, parameters), and H the Hessian, they are ``(S'S)^-1`` and the sandwich
``H^-1 S'S H^-1``. Parameters without a standard error are left out, and get NaN.
"""

from __future__ import annotations

import numpy as np

from sm_combined.arrays import Bools, Floats
from sm_combined.errors import NotEstimableError
from sm_combined.estimation.fit import Fit
from sm_combined.results.context import Context

# The scores add up to zero only as nearly as the search converged.
_RANK_TOLERANCE = 1e-8


def _has_error(fit: Fit) -> Bools:
    return ~np.isnan(fit.standard_errors)


def _outer_product(context: Context) -> Floats:
    """S'S, for the parameters that have a standard error."""
    fit = context.fit
    scores = context.model.score_obs(fit.params)[:, _has_error(fit)]
    fit.require_maximum("covariance from scores")
    return scores.T @ scores


def _on_all_parameters(fit: Fit, covariance: Floats) -> Floats:
    kept = _has_error(fit)
    whole = np.full((kept.size, kept.size), np.nan)
    whole[np.ix_(kept, kept)] = covariance
    return whole


def outer_product_covariance(context: Context) -> Floats:
    """``(S'S)^-1``, as (parameters, parameters)."""
    fit = context.fit
    product = _outer_product(context)
    # In standard errors, so that the units of the covariates do not decide the rank.
    se = fit.standard_errors[_has_error(fit)]
    if np.linalg.matrix_rank(product * np.outer(se, se), _RANK_TOLERANCE) < se.size:
        raise NotEstimableError(
            "The outer product of the scores is singular, as it is with no more groups than "
            "parameters. Use cov_params() and bse."
        )
    return _on_all_parameters(fit, np.linalg.inv(product).astype(float))


def sandwich_covariance(context: Context) -> Floats:
    """``H^-1 S'S H^-1``, as (parameters, parameters)."""
    fit = context.fit
    product = _outer_product(context)
    kept = _has_error(fit)
    inverse_hessian = np.linalg.inv(context.model.hessian(fit.params)[np.ix_(kept, kept)])
    return _on_all_parameters(fit, inverse_hessian @ product @ inverse_hessian)
