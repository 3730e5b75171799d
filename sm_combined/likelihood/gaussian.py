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

from sm_combined.arrays import Floats
from sm_combined.likelihood.base import Detail, Evaluation, Posterior, Setting, TermPosterior
from sm_combined.likelihood.henderson import Equations, Slopes
from sm_combined.likelihood.sparse import SparseLikelihood
from sm_combined.likelihood.system import MixedSystem


class GaussianLikelihood(SparseLikelihood):
    """Its shapes are the residual variances."""

    def __init__(self, setting: Setting, system: MixedSystem, restricted: bool) -> None:
        super().__init__(setting, system)
        design, self._restricted = setting.design, restricted
        self._response = design.response.recorded + setting.centre - design.offset
        self._strata = design.strata.codes if design.strata else np.zeros(self.rows, np.intp)
        # With as many effects as rows a residual variance can be zero, which the equations cannot
        # take. Below the floor the likelihood continues along its tangent.
        can_vanish = system.size >= np.bincount(self._strata).min() - len(setting.whiten)
        self._floor = (1e-6 if can_vanish else 1e-16) * setting.unit**2
        # REML is reported for the user's own columns, as other programs have it.
        self._constant = restricted * np.linalg.slogdet(setting.whiten)[1]

    @cached_property
    def _unweighted(self) -> list[Floats]:
        return self.system.cross_products(np.ones(self.rows))

    def equations(self, params: Floats) -> Equations | None:
        """None if they cannot be factored."""
        variances = np.maximum(params[self.setting.shape_slice], self._floor)
        factors, moves = [], []
        for term, at in zip(self.system.terms, self.setting.term_slices, strict=True):
            # An invertible L, however small, lets the slopes in D be read off at a boundary too.
            values, vectors = np.linalg.eigh(term.covariance.whitened(params[at]))
            factors.append(vectors * np.sqrt(values.clip(1e-15 * (values[-1] + variances.min()))))
            moves.append(term.covariance.derivatives(params[at]))
        if variances.size == 1:
            products = [blocks / variances for blocks in self._unweighted]
        else:
            products = self.system.cross_products((1 / variances)[self._strata])
        curvature = self.system.factorise(products, factors)
        errors = self._response - params[: len(self.x)] @ self.x
        if curvature is None:
            return None
        return Equations(curvature, self.x, errors, variances, self._strata, moves)

    def _gradient(self, equations: Equations, slopes: Slopes) -> Floats:
        return np.concatenate([self.x @ equations.of_errors.scaled, equations.chain(slopes)])

    def _solve(
        self, params: Floats, points: int, derivatives: bool, near: Evaluation | None
    ) -> Evaluation | None:
        equations, setting = self.equations(params), self.setting
        if equations is None:
            return None
        values = np.array([equations.log_likelihood(self._restricted) + self._constant])
        below = params[setting.shape_slice] - equations.variances
        if not derivatives and not below.any():
            return Evaluation(params, values)
        slopes = equations.slopes(self._restricted)
        values += below @ slopes.in_strata
        average, mixed = equations.average_information()
        absorbed = equations.covariance_root @ mixed
        # Such that the average information is what remains once the fixed effects are absorbed.
        joint = average + absorbed.T @ absorbed
        hessian = -np.block([[equations.information, mixed], [mixed.T, (joint + joint.T) / 2]])
        for t, at in enumerate(setting.term_slices):
            hessian[at, at] += self.system.terms[t].covariance.bend(
                params[at], slopes.in_covariances[t]
            )
        scores = self._gradient(equations, slopes)[:, None]
        return Evaluation(params, values, Detail.GUIDE, scores, hessian)

    def _gradient_beside(self, base: Evaluation, params: Floats, points: int) -> Floats | None:
        equations = self.equations(params)
        return self._gradient(equations, equations.slopes(self._restricted)) if equations else None

    def _differenced(self, params: Floats) -> range:
        return range(len(self.x), params.size)

    def posterior(self, evaluation: Evaluation) -> Posterior:
        """As in Henderson's equations, the modes move with the fixed effects only."""
        equations, system = self.equations(evaluation.params), self.system
        assert equations is not None
        moves = np.zeros((evaluation.params.size, system.size))
        moves[: len(self.x)] = -equations.of_design.u
        modes, d_modes = (
            system.split(equations.effects(u)) for u in (equations.of_errors.u, moves)
        )
        terms = map(TermPosterior, modes, equations.curvature.level_covariances(), d_modes)
        return Posterior(list(terms), equations.curvature.row_variances(self.rows))
