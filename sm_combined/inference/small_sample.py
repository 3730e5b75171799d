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

from sm_combined.arrays import Floats, Ints
from sm_combined.errors import NotEstimableError
from sm_combined.estimation.fit import Fit
from sm_combined.likelihood.henderson import Equations, Solved

_MOST_CELLS = 4 * 10**6  # functions times rows at a time


class Predicted(NamedTuple):
    """A value of each for every function."""

    estimate: Floats
    variance: Floats
    df: Floats


def _root_slopes(fit: Fit) -> Floats:
    """The derivatives of the likelihood's variance parameters in the fit's coordinates."""
    return fit.coordinates.squaring_derivatives(fit.point)[fit.coordinates.fixed.stop :]


def _errors(equations: Equations, fixed: Floats, random: Floats) -> tuple[Floats, Floats]:
    """The error variance of each function, and its gradient."""
    system, factored, root = equations.system, equations.factored, equations.covariance_root
    u_x = equations.design_effects
    pulled = system.transform(random, factored.factors)
    in_fixed = (fixed - pulled @ u_x.T) @ root.T @ root
    in_random = factored.solve(pulled) - in_fixed @ u_x
    variance = (fixed * in_fixed).sum(axis=1) + (pulled * in_random).sum(axis=1)
    weights = in_fixed @ equations.x
    system.add_to_rows(equations.effects(in_random), weights)
    return variance, equations.chain(
        equations.form_partials(Solved(in_random, equations.weigh(weights)))
    )


def satterthwaite(fit: Fit, fixed: Floats, random: sparse.csr_array | None = None) -> Predicted:
    """For functions with these weights on the fixed effects and on all the random ones."""
    equations, first = fit.problem.equations(fit.point), fit.coordinates.fixed.stop
    spread = fit.optimum.covariance[first:, first:]
    system, count = equations.system, len(fixed)
    estimate, variance = fixed @ fit.params[fit.coordinates.fixed], np.empty(count)
    modes = (
        np.zeros(system.size)
        if random is None
        else system.join(
            [fit.posterior.terms[t].modes for t in fit.problem.linear_likelihood.kept], ()
        )
    )
    random = (
        sparse.csr_array((count, system.size))
        if random is None
        else fit.problem.linear_likelihood.in_system(random)
    )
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


def _expected_spread(fit: Fit, equations: Equations) -> Floats:
    """W from the expected information. A variance on its boundary counts as known."""
    if not fit.plan.is_reml:
        raise NotEstimableError("Kenward and Roger's method needs a fit with reml=True.")
    if any(term.level_parameters.count for term in fit.design.terms):
        raise NotEstimableError("Kenward and Roger's method needs known relationships.")
    first, slopes = fit.coordinates.fixed.stop, _root_slopes(fit)
    free = np.ix_(*[fit.optimum.free[first:]] * 2)
    # The average information is the mean of the observed and the expected.
    observed = np.zeros((slopes.size,) * 2)
    observed[free] = np.linalg.inv(fit.optimum.covariance[first:, first:][free])
    covariances, in_covariances = (
        fit.problem.linear_likelihood.covariances,
        equations.partials(True)[1],
    )
    for span, covariance, slope in zip(
        fit.coordinates.spans, covariances, in_covariances, strict=True
    ):
        own = slice(span.at.start - first, span.at.stop - first)
        observed[own, own] += covariance.whitened_hessian(fit.point[span.at], slope)
    expected = 2 * equations.average_information()[0] * np.outer(slopes, slopes) - observed
    spread = np.zeros(expected.shape)
    spread[free] = np.linalg.pinv(expected[free], hermitian=True)
    return spread


class SmallSample:
    """For functions of the fixed effects alone, whose variances are quadratic forms in them.

    So one matrix for each variance parameter serves any number of functions.
    """

    def __init__(self, fit: Fit, expected: bool) -> None:
        self._equations = equations = fit.problem.equations(fit.point)
        first, slopes = fit.coordinates.fixed.stop, _root_slopes(fit)
        spread = fit.optimum.covariance[first:, first:]
        spread = _expected_spread(fit, equations) if expected else spread
        self._spread = spread * np.outer(slopes, slopes)
        #: The fixed effects are this times independent standard normals.
        self._root = fit.coordinates.whiten @ equations.covariance_root.T
        self._solved = Solved(*(equations.covariance_root @ part for part in equations.of_design))
        #: The derivatives of the covariance of those normals, as (parameters, effects, effects).
        self._slopes = equations.cross_forms(self._solved)

    def _df(self, variances: Floats, gradients: Floats) -> Floats:
        with np.errstate(divide="ignore", invalid="ignore"):
            return 2 * variances**2 / (self._spread @ gradients * gradients).sum(axis=0)

    def df(self, contrasts: Floats) -> Floats:
        """The degrees of freedom of each row."""
        rows = contrasts @ self._root
        gradients = [np.einsum("ij,ij->i", rows @ slope, rows) for slope in self._slopes]
        return self._df(np.einsum("ij,ij->i", rows, rows), np.array(gradients))

    def df_of_pairs(self, contrasts: Floats, first: Ints, second: Ints) -> Floats:
        """The degrees of freedom of differences between the rows."""
        rows = contrasts @ self._root
        rows -= rows.mean(axis=0)
        forms = (rows @ matrix @ rows.T for matrix in (np.eye(rows.shape[1]), *self._slopes))
        found = np.array(
            [f[first, first] + f[second, second] - 2 * f[first, second] for f in forms]
        )
        return self._df(found[0], found[1:])

    def inflation(self) -> Floats:
        """What Kenward and Roger add to the covariance of the fixed effects."""
        equations, (values, vectors) = self._equations, np.linalg.eigh(self._spread)
        total = np.zeros((self._root.shape[1],) * 2)
        for weights in (vectors * np.sqrt(values.clip(0))).T:
            working = [
                weights @ equations.working_vectors(Solved(*column))
                for column in zip(*self._solved, strict=True)
            ]
            total += 4 * equations.projected_products(np.array(working))[0]
        return self._root @ total @ self._root.T

    def joint(self, contrasts: Floats) -> tuple[float, float]:
        """Kenward and Roger's denominator degrees of freedom, and their factor on F."""
        basis, q = np.linalg.qr((contrasts @ self._root).T)[0], len(contrasts)
        parts = basis.T @ self._slopes @ basis
        traces = np.trace(parts, axis1=1, axis2=2)
        a1 = traces @ self._spread @ traces
        a2 = (self._spread * np.tensordot(parts, parts, ((1, 2), (2, 1)))).sum()
        b, g = (a1 + 6 * a2) / (2 * q), ((q + 1) * a1 - (q + 4) * a2) / ((q + 2) * a2)
        c1, c2, c3 = np.array([g, q - g, q + 2 - g]) / (3 * q + 2 * (1 - g))
        mean = 1 / (1 - a2 / q)
        variance = 2 / q * (1 + c1 * b) / ((1 - c2 * b) ** 2 * (1 - c3 * b))
        df = 4 + (q + 2) / (q * variance / (2 * mean**2) - 1)
        return float(df), float(df / (mean * (df - 2)))
