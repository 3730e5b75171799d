"""Predictable functions of a linear mixed model, with small-sample degrees of freedom.

The prediction of ``L'beta + M'b`` has the error variance ``v = k' C^-1 k``, for k = (L, M) and C
the matrix of Henderson's equations. With d its gradient in the variance parameters and W their
covariance, its degrees of freedom are ``2 v^2 / (d' W d)``. Satterthwaite's W is from the observed
information. Kenward and Roger's (1997) is from the expected one, and they also inflate v.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import sparse

from sm_combined.arrays import Floats
from sm_combined.errors import NotEstimableError
from sm_combined.estimation.fit import Fit
from sm_combined.likelihood.gaussian import GaussianLikelihood
from sm_combined.likelihood.henderson import Equations, Solved

_MOST_CELLS = 4 * 10**6  # functions times rows at a time


class Predicted(NamedTuple):
    """A value of each for every function."""

    estimate: Floats
    variance: Floats
    df: Floats


def _equations(fit: Fit) -> Equations:
    likelihood = fit.problem.likelihood
    assert isinstance(likelihood, GaussianLikelihood)
    equations = likelihood.equations(fit.coordinates.squared(fit.point))
    assert equations is not None
    return equations


def _root_slopes(fit: Fit) -> Floats:
    """The derivatives of the likelihood's variance parameters in the fit's coordinates."""
    return fit.coordinates.squaring_slopes(fit.point)[fit.coordinates.fixed.stop :]


def _errors(equations: Equations, fixed: Floats, random: Floats) -> tuple[Floats, Floats]:
    """The error variance of each function, and its gradient."""
    system, curvature, root = equations.system, equations.curvature, equations.covariance_root
    u_x = equations.of_design.u
    pulled = system.transform(random, curvature.factors)
    in_fixed = (fixed - pulled @ u_x.T) @ root.T @ root
    in_random = curvature.factor.solve(pulled) - in_fixed @ u_x
    variance = (fixed * in_fixed).sum(axis=1) + (pulled * in_random).sum(axis=1)
    weights = in_fixed @ equations.x
    system.add_to_rows(equations.effects(in_random), weights)
    return variance, equations.chain(
        equations.form_slopes(Solved(in_random, equations.weights * weights))
    )


def _predict(
    fit: Fit, equations: Equations, fixed: Floats, random: sparse.csr_array | None, spread: Floats
) -> Predicted:
    system, count = equations.system, len(fixed)
    estimate, variance = fixed @ fit.params[fit.coordinates.fixed], np.empty(count)
    modes = (
        np.zeros(system.size)
        if random is None
        else system.join([part.modes for part in fit.posterior.terms], ())
    )
    random = sparse.csr_array((count, system.size)) if random is None else random
    whitens = [term.covariance.whiten for term in system.terms]
    gradient = np.empty((count, len(spread)))
    size = max(_MOST_CELLS // max(fit.problem.n_rows, system.size), 1)
    for start in range(0, count, size):
        rows = slice(start, start + size)
        weights = system.transform(random[rows].toarray(), whitens)
        estimate[rows] += weights @ modes
        variance[rows], gradient[rows] = _errors(
            equations, fixed[rows] @ fit.coordinates.whiten, weights
        )
    gradient *= _root_slopes(fit)
    with np.errstate(divide="ignore", invalid="ignore"):
        return Predicted(
            estimate, variance, 2 * variance**2 / ((gradient @ spread) * gradient).sum(axis=1)
        )


def satterthwaite(fit: Fit, fixed: Floats, random: sparse.csr_array | None = None) -> Predicted:
    """For functions with these weights on the fixed effects and on all the random ones."""
    first = fit.coordinates.fixed.stop
    return _predict(fit, _equations(fit), fixed, random, fit.optimum.covariance[first:, first:])


def kenward_roger(fit: Fit, fixed: Floats) -> Predicted:
    """For functions of the fixed effects. A variance on its boundary counts as known."""
    if fit.problem.criterion != "reml":
        raise NotEstimableError("Kenward and Roger's method needs a fit with reml=True.")
    fit.require_maximum("Kenward-Roger adjustment")
    equations, first, slopes = _equations(fit), fit.coordinates.fixed.stop, _root_slopes(fit)
    free = np.ix_(*[fit.optimum.free[first:]] * 2)
    # The average information is the mean of the observed and the expected.
    observed = np.zeros((slopes.size,) * 2)
    observed[free] = np.linalg.inv(fit.optimum.covariance[first:, first:][free])
    for span, slope in zip(
        fit.coordinates.spans, equations.slopes(True).in_covariances, strict=True
    ):
        own = slice(span.at.start - first, span.at.stop - first)
        observed[own, own] += span.term.covariance.bend(fit.point[span.at], slope)
    expected = 2 * equations.average_information()[0] * np.outer(slopes, slopes) - observed
    spread = np.zeros(expected.shape)
    spread[free] = np.linalg.pinv(expected[free], hermitian=True)
    estimate, variance, df = _predict(fit, equations, fixed, None, spread)
    root = equations.covariance_root
    for row, weights in enumerate(fixed @ fit.coordinates.whiten @ root.T @ root):
        working = equations.working_vectors(
            Solved(*(weights @ part for part in equations.of_design))
        )
        variance[row] += (
            4 * (spread * np.outer(slopes, slopes) * equations.projected_products(working)[0]).sum()
        )
    return Predicted(estimate, variance, df)
