"""Henderson's mixed-model equations, with the fixed effects absorbed last.

With ``V = Z G Z' + R``, a vector y predicts the effects ``u = H^-1 A' R^-1 y``, and then::

    V^-1 y = R^-1 (y - A u),        K Z' V^-1 y = u L^-1  (level by level)

so no product with V or with a relationship matrix K is ever needed.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from sm_combined.arrays import Floats
from sm_combined.likelihood.system import Curvature, MixedSystem


class Solved(NamedTuple):
    """For a vector y, or a stack with a row for each: the u that it predicts, and ``V^-1 y``."""

    u: Floats
    scaled: Floats


class Slopes(NamedTuple):
    """Derivatives in the residual variances' parameters, and in each term's covariance."""

    in_residuals: Floats
    in_covariances: list[Floats]


@dataclass(frozen=True)
class Equations:
    """The equations at one set of parameters. ``moves`` are the derivatives of each covariance."""

    curvature: Curvature
    x: Floats
    errors: Floats  # the response less its fixed part
    weights: Floats  # the inverse residual variances
    residual_moves: Floats  # the variances' derivatives, as (parameters, rows)
    moves: list[Floats]

    @property
    def system(self) -> MixedSystem:
        return self.curvature.system

    @cached_property
    def _inverses(self) -> list[Floats]:
        pairs = zip(self.curvature.factors, self.curvature.signs, strict=True)
        return [np.linalg.inv(factor * sign).astype(float) for factor, sign in pairs]

    def effects(self, u: Floats) -> Floats:
        """``L u``."""
        return self.system.transform(u, [factor.T for factor in self.curvature.factors])

    def weigh(self, y: Floats, overwrite: bool = False) -> Floats:
        """``R^-1 y``."""
        return np.multiply(self.weights, y, out=y if overwrite else None)

    def _residual_deviance(self) -> float:
        """``log|2 pi R|``."""
        return float(np.log(2 * np.pi / self.weights).sum())

    def _residual_form(self, scaled: Floats) -> float:
        """``a' R a``."""
        return float(scaled @ (scaled / self.weights))

    def solve(self, y: Floats) -> Solved:
        system, scaled = self.system, self.weigh(y)
        u = self.curvature.factor.solve(
            system.transform(system.to_effects(scaled), self.curvature.factors)
        )
        np.copyto(scaled, y)
        system.add_to_rows(self.effects(-u), scaled)
        return Solved(u, self.weigh(scaled, overwrite=True))

    @cached_property
    def of_errors(self) -> Solved:
        return self.solve(self.errors)

    @cached_property
    def of_design(self) -> Solved:
        return self.solve(self.x)

    @property
    def design_effects(self) -> Floats:
        """The u of `of_design`."""
        return self.of_design.u

    @cached_property
    def information(self) -> Floats:
        """``X' V^-1 X``."""
        product = self.of_design.scaled @ self.x.T
        return (product + product.T) / 2

    @cached_property
    def covariance_root(self) -> Floats:
        """C with ``C' C = (X' V^-1 X)^-1``; NaN if rounding has made that indefinite."""
        if not self.information.size:
            return self.information
        root, failed = lapack.dpotrf(self.information, lower=1)
        return np.full(root.shape, np.nan) if failed else lapack.dtrtri(root, lower=1)[0]

    def _related(self, solved: Solved) -> list[Floats]:
        """``K Z' V^-1 y`` for each term."""
        return self.system.split(self.system.transform(solved.u, self._inverses))

    def _term_forms(self, u: Floats) -> list[Floats]:
        system = self.system
        related = system.transform(u, self._inverses)
        pairs = zip(system.split(related), system.split(system.prior_times(related)), strict=True)
        return [left.swapaxes(-1, -2) @ right for left, right in pairs]

    def form_slopes(self, solved: Solved) -> Slopes:
        """For each ``a = V^-1 y`` of a stack, the derivatives of ``a' V a`` with a held still."""
        return Slopes(solved.scaled**2 @ self.residual_moves.T, self._term_forms(solved.u))

    def _level_sums(self, solved: Solved) -> Floats:
        """``Z' V^-1 y``."""
        return self.system.to_effects(solved.scaled)

    def _cross_in_system(self, solved: Solved, moves: list[Floats]) -> list[Floats]:
        pulled = self.system.split(self._level_sums(solved))
        return [
            np.array([np.tensordot(left @ move, right, ((1, 2), (1, 2))) for move in own])
            for left, right, own in zip(self._related(solved), pulled, moves, strict=True)
        ]

    def _cross_by_term(self, solved: Solved) -> list[Floats]:
        return self._cross_in_system(solved, self.moves)

    def cross_slopes(self, solved: Solved) -> Floats:
        """``a' V_r b`` for each two of a stack of ``V^-1 y``, and each variance parameter r."""
        noise = [solved.scaled * moves @ solved.scaled.T for moves in self.residual_moves]
        return np.array([*noise, *(s for own in self._cross_by_term(solved) for s in own)])

    def chain(self, slopes: Slopes) -> Floats:
        """The same derivatives, in the variance parameters."""
        pairs = zip(slopes.in_covariances, self.moves, strict=True)
        parts = (np.einsum("...ij,rij->...r", slope, moves) for slope, moves in pairs)
        return np.concatenate([slopes.in_residuals, *parts], axis=-1)

    def working_vectors(self, solved: Solved) -> Floats:
        """``V_r V^-1 y`` for each variance parameter r."""
        system, count = self.system, len(self.residual_moves)
        related = self._related(solved)
        working = np.zeros((count + sum(map(len, self.moves)), self.weights.size))
        working[:count] = self.residual_moves * solved.scaled
        for t, moves in enumerate(self.moves):
            system.add_term_to_rows(t, related[t] @ moves, working[count : count + len(moves)])
            count += len(moves)
        return working

    def projected_products(self, working: Floats) -> tuple[Floats, Floats]:
        """``F' P F / 2`` and ``X' V^-1 F``; P is ``V^-1`` with the fixed effects taken out."""
        if not len(working):  # as Kenward and Roger's are, in a model without fixed effects
            return np.empty((0, 0)), np.empty((len(self.x), 0))
        products, mixed = self._products(working)
        absorbed = self.covariance_root @ mixed
        return (products - absorbed.T @ absorbed) / 2, mixed

    def _products(self, working: Floats) -> tuple[Floats, Floats]:
        """``F' V^-1 F`` and ``X' V^-1 F``."""
        scaled = self.solve(working).scaled
        return working @ scaled.T, self.x @ scaled.T

    def fixed_scores(self) -> Floats:
        """``X' V^-1 e``, the derivatives of `log_likelihood` in the fixed effects."""
        return self.x @ self.of_errors.scaled

    def average_information(self) -> tuple[Floats, Floats]:
        """`projected_products` of the errors' working vectors."""
        return self.projected_products(self.working_vectors(self.of_errors))

    def chi_square(self) -> float:
        """``e' V^-1 e``."""
        (u, scaled), system = self.of_errors, self.system
        signed = system.transform(u, [np.diag(sign) for sign in self.curvature.signs])
        return self._residual_form(scaled) + float(signed @ system.prior_times(u))

    def log_likelihood(self, restricted: bool) -> float:
        deviance = self._residual_deviance()
        deviance += self.curvature.log_determinant + self.chi_square()
        if restricted:
            deviance -= 2 * np.log(np.sqrt(2 * np.pi) * self.covariance_root.diagonal()).sum()
        return float(-deviance / 2)

    def _design_slopes(self) -> Slopes:
        """The derivatives of ``-log|X' V^-1 X|``."""
        own = self.form_slopes(Solved(*(self.covariance_root @ x for x in self.of_design)))
        return Slopes(own.in_residuals.sum(axis=0), [f.sum(axis=0) for f in own.in_covariances])

    def slopes(self, restricted: bool) -> Slopes:
        """The derivatives of `log_likelihood`."""
        in_residuals, forms = self.form_slopes(self.of_errors)
        if restricted:
            fixed = self._design_slopes()
            in_residuals += fixed.in_residuals
            forms = [a + b for a, b in zip(forms, fixed.in_covariances, strict=True)]
        weights, curvature = self.weights, self.curvature
        in_residuals -= self.residual_moves @ (
            weights - weights**2 * curvature.row_variances(weights.size)
        )
        return Slopes(in_residuals / 2, self._term_slopes(forms))

    def _term_slopes(self, forms: list[Floats]) -> list[Floats]:
        parts = zip(forms, self.curvature.half_log_slopes(), self._inverses, strict=True)
        halves = [(form - slope @ inverse) / 4 for form, slope, inverse in parts]
        return [half + half.T for half in halves]


@dataclass(frozen=True)
class StiffEquations(Equations):
    """Where a residual variance is a tiny share of the total, and ``y - A u`` is mostly rounding.

    A sum of ``V^-1 y`` over rows then loses a digit for each that the variance falls. So products
    are taken as ``x' V^-1 y = (V^-1 x)' R (V^-1 y) + u_x' Q u_y``, whose parts do not cancel.
    """

    def _inner(self, left: Solved, right: Solved) -> Floats:
        """``x' V^-1 y`` for each x of the left stack and each y of the right."""
        system = self.system
        signed = system.transform(left.u, [np.diag(sign) for sign in self.curvature.signs])
        in_rows = left.scaled @ (right.scaled / self.weights).T
        return in_rows + signed @ system.prior_times(right.u).T

    @cached_property
    def information(self) -> Floats:
        if not len(self.x):
            return np.empty((0, 0))
        product = self._inner(self.of_design, self.of_design)
        return (product + product.T) / 2

    def _products(self, working: Floats) -> tuple[Floats, Floats]:
        solved = self.solve(working)
        return self._inner(solved, solved), self._inner(self.of_design, solved)

    def fixed_scores(self) -> Floats:
        return self._inner(self.of_design, self.of_errors)

    def _level_sums(self, solved: Solved) -> Floats:
        return self.system.prior_times(self.system.transform(solved.u, self._inverses))


@dataclass(frozen=True)
class UniformEquations(Equations):
    """With one residual variance, ``X'X`` and ``Z'X`` serve every evaluation.

    That spares a pass over the rows for each pair of fixed effects, which matters when a factor has
    hundreds of levels.
    """

    gram: Floats  # X'X
    sums: Floats  # Z'X, with a row for each fixed effect

    @cached_property
    def _sides(self) -> Floats:
        return self.weights[0] * self.system.transform(self.sums, self.curvature.factors)

    @cached_property
    def design_effects(self) -> Floats:
        return self.curvature.factor.solve(self._sides)

    @cached_property
    def information(self) -> Floats:
        product = self.weights[0] * self.gram - self._sides @ self.design_effects.T
        return (product + product.T) / 2

    def _design_slopes(self) -> Slopes:
        """V is linear in the variances, so the slopes times those add up to the fixed effects."""
        u, system = self.covariance_root @ self.design_effects, self.system
        signed = system.transform(u, [np.diag(sign) for sign in self.curvature.signs])
        left = len(u) - np.vdot(signed, system.prior_times(u))
        in_residuals = left * self.weights[0] * self.residual_moves[:, 0]
        return Slopes(in_residuals, [form.sum(axis=0) for form in self._term_forms(u)])
