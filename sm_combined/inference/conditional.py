"""The normal approximation to all the effects given the data, as one sparse system.

Its precision is ``H = Q + A' W A``, with W minus each row's second derivative at the modes. It
gives what a single term's posterior cannot: covariances between levels and between terms.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from sm_combined.arrays import Floats
from sm_combined.design.design import Rows
from sm_combined.design.terms import RandomTerm
from sm_combined.errors import NotEstimableError
from sm_combined.estimation.fit import Fit
from sm_combined.estimation.marginal_form import MarginalForm
from sm_combined.estimation.plan import Request
from sm_combined.inference.small_sample import equations_of
from sm_combined.likelihood.base import Evaluation
from sm_combined.likelihood.gaussian import GaussianLikelihood
from sm_combined.likelihood.grouped import GroupedLikelihood
from sm_combined.likelihood.henderson import Equations
from sm_combined.likelihood.laplace import SparseLaplace
from sm_combined.likelihood.system import Curvature

_MOST_CELLS = 4 * 10**6


@dataclass(frozen=True)
class Conditional:
    """Each row's predictor at the modes, the slope and curvature of its log-density, and H."""

    eta: Floats
    scores: Floats
    weights: Floats
    curvature: Curvature
    equations: Equations | None = None  # of a linear or linearised model

    def absorbed(self, fit: Fit) -> tuple[Floats, Floats]:
        """The effects that each finite column of X predicts, and the information that is left."""
        finite = slice(fit.n_finite)
        if self.equations is not None:
            information = self.equations.information[finite, finite]
            return self.equations.design_effects[finite], information
        x = np.dot(fit.coordinates.whiten[:, finite].T, fit.design.exog.T)
        sides = self.spherical(self.curvature.system.to_effects(x * self.weights))
        solved = self.curvature.factor.solve(sides)
        return solved, x * self.weights @ x.T - sides @ solved.T

    def spherical(self, weights: Floats) -> Floats:
        """Weights on the effects of the orthonormal columns, as weights on those of H."""
        return self.curvature.system.transform(weights, self.curvature.factors)

    def leaving_out_each_row(self, ceiling: Floats) -> tuple[Floats, Floats]:
        """The mean and variance of each row's predictor, given the other rows alone."""
        with_own = self.curvature.row_variances(self.eta.size)
        variances = np.minimum(with_own / (1 - self.weights * with_own).clip(1e-12), ceiling)
        return self.eta - variances * self.scores, variances


def conditional(fit: Fit, point: Floats | None = None) -> Conditional:
    """At the estimate, or at another point."""
    fit.require_normal_effects("predicted effects")
    if fit.plan.is_by_moments:
        raise NotEstimableError("A fit by moments has no joint law of the effects. Fit by ML.")
    if fit.problem.absorbed:
        raise NotEstimableError(
            "This needs independent residuals, and here a trajectory is part of their covariance."
        )
    problem, rows, system = fit.problem, fit.design.own_rows(), fit.problem.system()
    at = fit.point if point is None else point
    eta = fit.fixed_part(rows, at)
    if problem.plan.is_linear:
        equations = equations_of(fit, at)
        system.add_to_rows(equations.effects(equations.of_errors.u), eta)
        return Conditional(
            eta, equations.of_errors.scaled, equations.weights, equations.curvature, equations
        )
    near: Evaluation | None = fit.optimum.state.evaluation
    if fit.plan.is_propagation:  # its evaluations need not hold the modes
        near, problem = None, problem.under(Request("laplace"))
    assert isinstance(problem.likelihood, GroupedLikelihood | SparseLaplace)
    eta += problem.likelihood.random_part(
        near if near and point is None else problem.values(at, 1, near)
    )
    shapes = fit.coordinates.shapes(at)
    density = problem.setting.density(np.arange(eta.size))
    table = density.terms((eta + fit.coordinates.power(at) * problem.centre)[None], shapes, 2, "")
    factors = [span.term.covariance.factor(at[span.at]) for span in fit.coordinates.spans]
    curvature = system.factorise(system.cross_products(-table["ee"][0]), factors)
    assert curvature is not None
    return Conditional(eta, table["e"][0], -table["ee"][0], curvature)


def conditional_variances(fit: Fit, rows: Rows, terms: tuple[int, ...]) -> Floats:
    """The variance, given the data and the parameters, of these terms' part in each predictor."""
    design = fit.design
    z = {t: rows.designs[t] @ design.terms[t].covariance.whiten for t in terms}
    marginal = MarginalForm(fit.problem, fit.point, rows)
    is_off_knots = any(map(marginal.is_needed, terms))
    if len(terms) == 1 and not is_off_knots:
        covariances = fit.posterior.terms[terms[0]].covariances[rows.codes[terms[0]]]
        return np.einsum("ni,nij,nj->n", z[terms[0]], covariances, z[terms[0]]).clip(0)
    if rows.exog is design.exog and len(terms) == len(design.terms):
        return fit.posterior.row_variances
    if is_off_knots or fit.problem.absorbed:
        return marginal.variances(terms)
    count = rows.offset.size
    places = {t: (np.arange(count), rows.codes[t]) for t in terms}
    shares = {
        t: sparse.csr_array((np.ones(count), places[t]), (count, len(design.terms[t].levels)))
        for t in terms
    }
    return variances_of(fit, row_weights(design.terms, shares, z))


def row_weights(
    terms: Sequence[RandomTerm], shares: Mapping[int, sparse.csr_array], z: Mapping[int, Floats]
) -> sparse.csr_array:
    """Each row's weights on all the effects, from its share in each level and its design."""
    count, blocks = len(next(iter(z.values()))), []
    for t, term in enumerate(terms):
        width = len(term.effects)
        if t not in shares:
            blocks.append(sparse.csr_array((count, len(term.levels) * width)))
            continue
        cells = shares[t].tocoo()
        columns = width * cells.col[:, None] + np.arange(width)
        values = cells.data[:, None] * z[t][cells.row]
        places = cells.row.repeat(width), columns.ravel()
        blocks.append(sparse.csr_array((values.ravel(), places), (count, len(term.levels) * width)))
    return sparse.csr_array(sparse.hstack(blocks))


def variances_of(fit: Fit, weights: sparse.csr_array) -> Floats:
    """The conditional variance of weighted sums of the effects of the orthonormal columns."""
    likelihood = fit.problem.likelihood
    if isinstance(likelihood, GaussianLikelihood):
        curvature, weights = equations_of(fit).curvature, likelihood.in_system(weights)
    else:
        curvature = conditional(fit).curvature
    system = curvature.system
    found, size = np.empty(weights.shape[0]), max(_MOST_CELLS // system.size, 1)
    for start in range(0, found.size, size):
        part = slice(start, start + size)
        sides = system.transform(weights[part].toarray(), curvature.factors)
        found[part] = np.einsum("ij,ij->i", curvature.factor.solve(sides), sides)
    return found
