"""The linear mixed model by ML or REML, with average information (Gilmour et al. 1995).

With ``V = Z G Z' + R`` and ``e = y - X beta``::

    -2 l = n log(2 pi) + log|V| + e' V^-1 e   (+ log|X' V^-1 X| - p log(2 pi) for REML)

Maximised over beta, the second is the restricted likelihood, so both are functions of all the
parameters. For V_r the derivative of V, the score is ``(e' V^-1 V_r V^-1 e - tr(P V_r)) / 2``, and
the average information is ``f_r' P f_s / 2`` with ``f_r = V_r V^-1 e``.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from sm_combined.arrays import Floats
from sm_combined.likelihood.base import Detail, Evaluation, Posterior, Setting, TermPosterior
from sm_combined.likelihood.sparse import SparseLikelihood
from sm_combined.likelihood.system import Curvature, MixedSystem


class Equations:
    """Henderson's equations at one parameter vector. Stacks of vectors have a row for each."""

    def __init__(
        self,
        likelihood: GaussianLikelihood,
        params: Floats,
        variances: Floats,
        curvature: Curvature,
    ) -> None:
        self.likelihood, self.params, self.curvature = likelihood, params, curvature
        self.system, x = likelihood.system, likelihood.x
        self.weights = (1 / variances)[likelihood.strata]
        self.errors = likelihood.response - params[: len(x)] @ x
        self._inverses = [np.linalg.inv(factor) for factor in curvature.factors]
        #: The predicted u for the errors, and ``V^-1 e``.
        self.modes, self.scaled_errors = self.whiten(self.errors)

    def spread(self, u: Floats) -> Floats:
        """``A u``."""
        effects = self.system.transform(u, [factor.T for factor in self.curvature.factors])
        return self.system.to_rows(effects, self.likelihood.rows)

    def whiten(self, by_row: Floats) -> tuple[Floats, Floats]:
        """The u that these responses would predict, and ``V^-1`` times them."""
        pulled = self.system.to_effects(self.weights * by_row)
        u = self.curvature.factor.solve(self.system.transform(pulled, self.curvature.factors))
        left = self.spread(u)
        np.subtract(by_row, left, out=left)
        left *= self.weights
        return u, left

    @cached_property
    def of_design(self) -> tuple[Floats, Floats]:
        """`whiten` of the fixed-effect columns."""
        return self.whiten(self.likelihood.x)

    @cached_property
    def information(self) -> Floats:
        """``X' V^-1 X``."""
        product = self.of_design[1] @ self.likelihood.x.T
        return (product + product.T) / 2

    @cached_property
    def covariance_root(self) -> Floats:
        """C with ``C' C = (X' V^-1 X)^-1``; NaN if rounding has made that indefinite."""
        if not self.information.size:
            return self.information
        root, failed = lapack.dpotrf(self.information, lower=1)
        return np.full(root.shape, np.nan) if failed else lapack.dtrtri(root, lower=1)[0]

    @cached_property
    def _d_covariances(self) -> list[Floats]:
        pairs = zip(self.system.terms, self.likelihood.setting.term_slices, strict=True)
        return [term.covariance.derivatives(self.params[at]) for term, at in pairs]

    def outer_forms(self, u: Floats, scaled: Floats) -> tuple[Floats, list[Floats]]:
        """For a stack of `whiten` results, the slopes of ``a' V a`` in R's strata and in each D."""
        system, strata = self.system, self.likelihood.strata_sums
        related = system.transform(u, self._inverses)  # K Z' V^-1 times the response
        pairs = zip(system.split(related), system.split(system.prior_times(related)), strict=True)
        return strata(scaled * scaled), [left.swapaxes(1, 2) @ right for left, right in pairs]

    def chain(self, in_strata: Floats, in_covariances: list[Floats]) -> Floats:
        """Slopes in the residual variances and each D, as slopes in the variance parameters."""
        pairs = zip(in_covariances, self._d_covariances, strict=True)
        parts = (np.einsum("...ij,rij->...r", slope, moves) for slope, moves in pairs)
        return np.concatenate([in_strata, *parts], axis=-1)

    def working_vectors(self, u: Floats, scaled: Floats) -> Floats:
        """``V_r V^-1 y`` for each variance parameter, from one `whiten` result."""
        system, setting = self.system, self.likelihood.setting
        count, first = (
            setting.shape_slice.stop - setting.shape_slice.start,
            setting.shape_slice.stop,
        )
        related, moved = (
            system.split(system.transform(u, self._inverses)),
            np.zeros((self.params.size - first, system.size)),
        )
        for t, span in enumerate(setting.term_slices):
            system.split(moved)[t][span.start - first : span.stop - first] = (
                related[t] @ self._d_covariances[t]
            )
        in_strata = scaled * (self.likelihood.strata == np.arange(count)[:, None])
        return np.concatenate([in_strata, system.to_rows(moved, self.likelihood.rows)])

    def projected_products(self, working: Floats) -> tuple[Floats, Floats]:
        """``F' P F / 2`` and ``X' V^-1 F``."""
        scaled = self.whiten(working)[1]
        mixed = self.likelihood.x @ scaled.T
        absorbed = self.covariance_root @ mixed
        return (working @ scaled.T - absorbed.T @ absorbed) / 2, mixed

    def average_information(self) -> tuple[Floats, Floats]:
        """`projected_products` of the errors' working vectors."""
        return self.projected_products(self.working_vectors(self.modes, self.scaled_errors))

    def slopes(self) -> tuple[Floats, list[Floats]]:
        """The derivatives of the log-likelihood in the residual variances and in each D."""
        likelihood, weights = self.likelihood, self.weights
        in_strata, in_covariances = self.outer_forms(self.modes[None], self.scaled_errors[None])
        in_strata, in_covariances = in_strata[0], [part[0] for part in in_covariances]
        if likelihood.restricted:
            by_strata, by_term = self.outer_forms(
                *(self.covariance_root @ part for part in self.of_design)
            )
            in_strata += by_strata.sum(axis=0)
            in_covariances = [
                a + b.sum(axis=0) for a, b in zip(in_covariances, by_term, strict=True)
            ]
        in_strata -= likelihood.strata_sums(
            weights * (1 - weights * self.curvature.row_variances(weights.size))
        )
        traces = (
            a @ b for a, b in zip(self.curvature.half_log_slopes(), self._inverses, strict=True)
        )
        halves = [(form - trace) / 4 for form, trace in zip(in_covariances, traces, strict=True)]
        return in_strata / 2, [half + half.T for half in halves]

    def value(self) -> float:
        likelihood = self.likelihood
        deviance = np.log(2 * np.pi) * self.weights.size - np.log(self.weights).sum()
        deviance += self.curvature.log_determinant + self.scaled_errors**2 @ (1 / self.weights)
        deviance += self.modes @ self.system.prior_times(self.modes)
        if likelihood.restricted:  # in terms of the user's columns, as other programs have it
            deviance -= 2 * np.log(np.sqrt(2 * np.pi) * self.covariance_root.diagonal()).sum()
            deviance -= 2 * np.linalg.slogdet(likelihood.setting.whiten)[1]
        return float(-deviance / 2)


class GaussianLikelihood(SparseLikelihood):
    """Its shapes are the residual variances."""

    def __init__(self, setting: Setting, system: MixedSystem, restricted: bool) -> None:
        super().__init__(setting, system)
        design, self.restricted = setting.design, restricted
        self.response = design.response.recorded + setting.centre - design.offset
        self.strata = np.zeros(self.rows, np.intp) if design.strata is None else design.strata.codes
        self._n_strata = setting.shape_slice.stop - setting.shape_slice.start
        # With as many effects as rows a residual variance can be zero, which the equations cannot
        # take. Below the floor the likelihood continues along its tangent.
        can_vanish = system.size >= np.bincount(self.strata).min() - len(setting.whiten)
        self._floor = (1e-6 if can_vanish else 1e-16) * setting.unit**2

    def strata_sums(self, by_row: Floats) -> Floats:
        """Sums over the rows of each residual variance, along the last axis."""
        if self._n_strata == 1:
            return by_row.sum(axis=-1, keepdims=True)
        return np.apply_along_axis(lambda row: np.bincount(self.strata, row), -1, by_row)

    @cached_property
    def _unweighted(self) -> list[Floats]:
        return self.system.cross_products(np.ones(self.rows))

    def equations(self, params: Floats) -> Equations | None:
        """None if they cannot be factored."""
        setting = self.setting
        variances = np.maximum(params[setting.shape_slice], self._floor)
        factors = []
        for term, at in zip(self.system.terms, setting.term_slices, strict=True):
            # An invertible L, however small, lets the slopes in D be read off at a boundary too.
            values, vectors = np.linalg.eigh(term.covariance.whitened(params[at]))
            factors.append(vectors * np.sqrt(values.clip(1e-15 * (values[-1] + variances.min()))))
        if self._n_strata == 1:
            products = [blocks / variances for blocks in self._unweighted]
        else:
            products = self.system.cross_products((1 / variances)[self.strata])
        curvature = self.system.factorise(products, factors)
        return curvature and Equations(self, params, variances, curvature)

    def _gradient(self, equations: Equations, slopes: tuple[Floats, list[Floats]]) -> Floats:
        return np.concatenate([self.x @ equations.scaled_errors, equations.chain(*slopes)])

    def _solve(
        self, params: Floats, points: int, derivatives: bool, near: Evaluation | None
    ) -> Evaluation | None:
        equations, setting = self.equations(params), self.setting
        if equations is None:
            return None
        values, below = (
            np.array([equations.value()]),
            (params[setting.shape_slice] - self._floor).clip(None, 0),
        )
        if not derivatives and not below.any():
            return Evaluation(params, values)
        slopes = equations.slopes()
        values += below @ slopes[0]
        information, mixed = equations.average_information()
        absorbed = equations.covariance_root @ mixed
        hessian = -np.block(
            [[equations.information, mixed], [mixed.T, information + absorbed.T @ absorbed]]
        )
        for term, at, slope in zip(self.system.terms, setting.term_slices, slopes[1], strict=True):
            hessian[at, at] += term.covariance.bend(params[at], slope)
        scores = self._gradient(equations, slopes)[:, None]
        return Evaluation(params, values, Detail.GUIDE, scores, (hessian + hessian.T) / 2)

    def _gradient_beside(self, base: Evaluation, params: Floats, points: int) -> Floats | None:
        equations = self.equations(params)
        return equations and self._gradient(equations, equations.slopes())

    def _differenced(self, params: Floats) -> range:
        return range(len(self.x), params.size)

    def posterior(self, evaluation: Evaluation) -> Posterior:
        """As in Henderson's equations, the modes move with the fixed effects only."""
        equations = self.equations(evaluation.params)
        assert equations is not None
        curvature, system = equations.curvature, self.system
        moves = np.zeros((evaluation.params.size, system.size))
        moves[: len(self.x)] = -equations.of_design[0]
        roots = [factor.T for factor in curvature.factors]
        modes, moves = (system.split(system.transform(u, roots)) for u in (equations.modes, moves))
        terms = map(TermPosterior, modes, curvature.level_covariances(), moves)
        return Posterior(list(terms), curvature.row_variances(self.rows))
