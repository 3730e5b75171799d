"""Laplace's method for any set of random terms, with its exact gradient.

At the mode u of ``h(u) = sum_i l(eta_i) - u'Qu / 2``, with H its observed curvature::

    F = h(u) - (log|H| - log|Q|) / 2

F depends on the parameters directly, through the weights in H, and through the mode. The weights
enter by each row's variance, the diagonal of ``A H^-1 A'``, and one more solve accounts for the
mode.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.families.base import Density, Shapes
from sm_combined.families.derivatives import Table, key
from sm_combined.likelihood.base import Detail, Evaluation, Posterior, TermPosterior
from sm_combined.likelihood.sparse import SparseLikelihood
from sm_combined.likelihood.system import Curvature

_MOST_STEPS = 200
_CLOSE_ENOUGH = 1e-11  # squared distance in standard deviations, before one more step


class Frozen(NamedTuple):
    """A parameter vector, taken apart."""

    fixed: Floats  # the fixed part of each row's predictor
    shapes: Shapes
    factors: list[Floats]


class Summit(NamedTuple):
    """The modes, with the density's table and the curvature there."""

    modes: Floats
    table: Table
    curvature: Curvature


@dataclass(frozen=True)
class Slopes:
    """Partial derivatives of F, each with the others held still."""

    in_eta: Floats  # by row
    in_shapes: list[Floats]  # by row
    in_factors: list[Floats]
    in_modes: Floats
    in_bend: Floats  # by row, in the second derivative of its density at the mode


class SparseLaplace(SparseLikelihood):
    """Subclasses improve on the integral by overriding `_integrate`."""

    @cached_property
    def _density(self) -> Density:
        return self.setting.density(np.arange(self.rows))

    def _freeze(self, params: Floats) -> Frozen:
        setting = self.setting
        pairs = zip(setting.design.terms, setting.term_slices, strict=True)
        fixed = params[: len(self.x)] @ self.x + setting.design.offset
        return Frozen(
            fixed, setting.shapes(params), [t.covariance.factor(params[at]) for t, at in pairs]
        )

    def _spread(self, at: Frozen, u: Floats) -> Floats:
        """``A u``."""
        return self.system.to_rows(self.system.transform(u, [f.T for f in at.factors]), self.rows)

    def _collect(self, at: Frozen, by_row: Floats) -> Floats:
        """``A' r``."""
        return self.system.transform(self.system.to_effects(by_row), at.factors)

    def _in_factors(self, by_row: Floats, u: Floats) -> list[Floats]:
        """The derivative of ``r' A u`` in each term's L."""
        pairs = zip(
            self.system.split(self.system.to_effects(by_row)), self.system.split(u), strict=True
        )
        return [np.dot(pulled.T, part) for pulled, part in pairs]

    def _table(self, at: Frozen, u: Floats, order: int, symbols: str = "") -> Table:
        eta = (at.fixed + self._spread(at, u))[None]
        return {
            name: part[0]
            for name, part in self._density.terms(eta, at.shapes, order, symbols).items()
        }

    def _curvature(self, at: Frozen, weights: Floats) -> Curvature | None:
        return self.system.factorise(self.system.cross_products(weights), at.factors)

    def _find_modes(self, at: Frozen, u: Floats) -> Floats | None:
        """Newton steps with halving. The factor is kept for as long as it converges fast."""

        def survey(u: Floats) -> tuple[float, Floats, Floats]:
            table, pull = self._table(at, u, 2), self.system.prior_times(u)
            return (
                table[""].sum() - u @ pull / 2,
                self._collect(at, table["e"]) - pull,
                -table["ee"],
            )

        height, gradient, weights = survey(u)
        curvature, last = None, np.inf
        for count in range(_MOST_STEPS):
            if curvature is None:  # delayed entry can make weights negative away from the mode
                curvature = self._curvature(at, weights) or self._curvature(at, weights.clip(0))
            if curvature is None:
                return None
            step = curvature.factor.solve(gradient)
            decrement = float(step @ gradient)
            if decrement < _CLOSE_ENOUGH or (last < 1e-7 and decrement > last / 2):
                return u + step
            if decrement > 1:
                step *= min(1, 4 * 1.5**count / abs(self._spread(at, step)).max(initial=1))
            for _ in range(40):
                trial = survey(u + step)
                if trial[0] >= height - 1e-11 * abs(height) or decrement < 1e-5:
                    break
                step /= 2
            else:
                return None
            if decrement > min(1.0, 1e-2 * last):
                curvature = None
            u, (height, gradient, weights), last = u + step, trial, decrement
        return None

    def _summit(self, at: Frozen, modes: Floats | None, derivatives: bool) -> Summit | None:
        if modes is None:
            return None
        order, symbols = (4, self.setting.family.symbols) if derivatives else (2, "")
        table = self._table(at, modes, order, symbols)
        curvature = self._curvature(at, -table["ee"])
        return Summit(modes, table, curvature) if curvature else None

    def _reach_summit(
        self, params: Floats, derivatives: bool, near: Evaluation | None
    ) -> Summit | None:
        at, start = self._freeze(params), np.zeros(self.system.size)
        if near is not None:
            if np.array_equal(params, near.params) and not near.sites.size:
                return self._summit(at, near.modes, derivatives)
            start = (
                near.modes + (params - near.params) @ near.d_modes if near.detail else near.modes
            )
        return self._summit(at, self._find_modes(at, start), derivatives)

    def _integrate(
        self, at: Frozen, summit: Summit, points: int, derivatives: bool
    ) -> tuple[Floats, Slopes | None]:
        """F without the density's constants, and its partial derivatives."""
        modes, table, curvature = summit
        pull = self.system.prior_times(modes)
        values = np.array([table[""].sum() - (modes @ pull + curvature.log_determinant) / 2])
        if not derivatives:
            return values, None
        pairs = zip(self._in_factors(table["e"], modes), curvature.half_log_slopes(), strict=True)
        return values, Slopes(
            in_eta=table["e"],
            in_shapes=[table[symbol] for symbol in self.setting.family.symbols],
            in_factors=[direct - through_determinant for direct, through_determinant in pairs],
            # Zero at the mode. Keeping it makes the gradient good at a mode that is only predicted.
            in_modes=self._collect(at, table["e"]) - pull,
            in_bend=curvature.row_variances(self.rows) / 2,
        )

    def _assemble(
        self, in_eta: Floats, in_shapes: list[Floats], in_factors: list[Floats]
    ) -> Floats:
        """A gradient, from derivatives in the predictors, the shapes and each L."""
        pairs = zip((term.covariance for term in self.system.terms), in_factors, strict=True)
        entries = (slope[covariance.rows, covariance.columns] for covariance, slope in pairs)
        shapes = map(np.dot, self.shape_columns.values(), in_shapes)
        return np.concatenate([self.x @ in_eta, *shapes, *entries])

    def _gradient(self, at: Frozen, summit: Summit, slopes: Slopes) -> Floats:
        """Add what reaches F through the weights and the mode."""
        modes, table, curvature = summit
        through_weights = slopes.in_bend * table["eee"]
        adjoint = curvature.factor.solve(slopes.in_modes + self._collect(at, through_weights))
        moved = self._spread(at, adjoint)
        indirect = through_weights + table["ee"] * moved
        in_shapes = [
            direct + slopes.in_bend * table[key("ee" + symbol)] + moved * table[key("e" + symbol)]
            for symbol, direct in zip(self.setting.family.symbols, slopes.in_shapes, strict=True)
        ]
        parts = (
            slopes.in_factors,
            self._in_factors(indirect, modes),
            self._in_factors(table["e"], adjoint),
        )
        in_factors = [a + b + c for a, b, c in zip(*parts, strict=True)]
        return self._assemble(slopes.in_eta + indirect, in_shapes, in_factors)

    def _tangent(self, at: Frozen, summit: Summit, count: int) -> tuple[Floats, Floats]:
        """The derivatives of the modes, and a Hessian whose fixed block ignores ``log|H|``."""
        (modes, table, curvature), system, setting = summit, self.system, self.setting
        width, first = len(self.x), setting.shape_slice.stop
        carried, pushed = np.zeros((2, count - first, system.size))
        pulled = system.to_effects(table["e"])
        for t, (term, span) in enumerate(zip(system.terms, setting.term_slices, strict=True)):
            own, basis = slice(span.start - first, span.stop - first), term.covariance.basis
            system.split(carried)[t][own] = system.split(modes)[t] @ basis.swapaxes(1, 2)
            system.split(pushed)[t][own] = system.split(pulled)[t] @ basis
        weighted = self.x * table["ee"]
        in_shapes = [columns * table[key("e" + s)] for s, columns in self.shape_columns.items()]
        by_row = np.vstack([weighted, *in_shapes, system.to_rows(carried, self.rows) * table["ee"]])
        sides = self._collect(at, by_row)
        sides[first:] += pushed
        d_modes, hessian = curvature.factor.solve(sides), np.zeros((count, count))
        hessian[:width, :width] = weighted @ self.x.T + sides[:width] @ d_modes[:width].T
        return d_modes, hessian

    def _constant(self, at: Frozen) -> float:
        return float(self._density.constants(at.shapes, "")[""].sum())

    def _constant_gradient(self, at: Frozen, count: int) -> Floats:
        symbols, gradient = self.setting.family.symbols, np.zeros(count)
        constants = self._density.constants(at.shapes, symbols)
        for symbol in constants.keys() & set(symbols):
            gradient[self.setting.layout.parts[symbol].at] = (
                self.shape_columns[symbol] @ constants[symbol]
            )
        return gradient

    def _solve(
        self, params: Floats, points: int, derivatives: bool, near: Evaluation | None
    ) -> Evaluation | None:
        at, summit = self._freeze(params), self._reach_summit(params, derivatives, near)
        if summit is None:
            return None
        values, slopes = self._integrate(at, summit, points, derivatives)
        values = values + self._constant(at) / values.size
        if slopes is None:
            return Evaluation(params, values, modes=summit.modes)
        scores = self._gradient(at, summit, slopes) + self._constant_gradient(at, params.size)
        d_modes, hessian = self._tangent(at, summit, params.size)
        return Evaluation(
            params, values, Detail.GUIDE, scores[:, None], hessian, summit.modes, d_modes
        )

    def _summit_beside(self, base: Evaluation, params: Floats) -> Summit | None:
        """At the modes that are predicted a tiny step away."""
        modes = base.modes + (params - base.params) @ base.d_modes
        return self._summit(self._freeze(params), modes, True)

    def _gradient_beside(self, base: Evaluation, params: Floats, points: int) -> Floats | None:
        at, summit = self._freeze(params), self._summit_beside(base, params)
        slopes = summit and self._integrate(at, summit, points, True)[1]
        if summit is None or slopes is None:
            return None
        return self._gradient(at, summit, slopes) + self._constant_gradient(at, params.size)

    def _steer(self, found: Evaluation, points: int, near: Evaluation | None) -> Evaluation | None:
        """Difference the columns of the shapes and variances, or after a short step update them."""
        width, params = len(self.x), found.params
        if near is None or not near.detail:
            return self._difference(found, points, range(width, params.size), found.hessian)
        step, hessian = params - near.params, near.hessian.copy()
        miss = (found.scores - near.scores)[:, 0] - hessian @ step
        lengths = np.sqrt(abs(hessian.diagonal())) + 1e-100
        taken, missed = np.linalg.norm(step * lengths), np.linalg.norm(miss / lengths)
        if taken < 1e-5:  # the change in the gradient is then mostly rounding
            return replace(found, hessian=hessian)
        if missed > 0.3 * taken or (abs(step) > 0.05 * np.maximum(abs(params), 0.01))[width:].any():
            return self._difference(found, points, range(width, params.size), near.hessian)
        if abs(miss @ step) > 0.3 * missed * taken:
            hessian += np.outer(miss, miss) / (miss @ step)  # the symmetric rank-one update
        return replace(found, hessian=hessian)

    def random_part(self, evaluation: Evaluation) -> Floats:
        """What the modes add to each row's predictor."""
        return self._spread(self._freeze(evaluation.params), evaluation.modes)

    def posterior(self, evaluation: Evaluation) -> Posterior:
        params, system = evaluation.params, self.system
        at, summit = self._freeze(params), self._reach_summit(params, True, evaluation)
        assert summit is not None
        d_modes = system.split(self._tangent(at, summit, params.size)[0])
        terms = []
        for t, covariances in enumerate(summit.curvature.level_covariances()):
            u, factor = system.split(summit.modes)[t], at.factors[t]
            moves = d_modes[t] @ factor.T
            moves[self.setting.term_slices[t]] += u @ system.terms[t].covariance.basis.swapaxes(
                1, 2
            )
            terms.append(TermPosterior(u @ factor.T, covariances, moves))
        return Posterior(terms, summit.curvature.row_variances(self.rows))
