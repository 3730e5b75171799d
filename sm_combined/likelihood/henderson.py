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

from sm_combined.arrays import Floats, Ints
from sm_combined.likelihood.system import Curvature, MixedSystem


class Solved(NamedTuple):
    """For a vector y, or a stack with a row for each: the u that it predicts, and ``V^-1 y``."""

    u: Floats
    scaled: Floats


class Slopes(NamedTuple):
    """Derivatives in the residual variances, and in each term's covariance matrix."""

    in_strata: Floats
    in_covariances: list[Floats]


@dataclass(frozen=True)
class Equations:
    """The equations at one set of parameters. ``moves`` are the derivatives of each covariance."""

    curvature: Curvature
    x: Floats
    errors: Floats  # the response less its fixed part
    variances: Floats
    strata: Ints
    moves: list[Floats]

    @property
    def system(self) -> MixedSystem:
        return self.curvature.system

    @cached_property
    def weights(self) -> Floats:
        return (1 / self.variances)[self.strata]

    @cached_property
    def _inverses(self) -> list[Floats]:
        return [np.linalg.inv(factor).astype(float) for factor in self.curvature.factors]

    def effects(self, u: Floats) -> Floats:
        """``L u``."""
        return self.system.transform(u, [factor.T for factor in self.curvature.factors])

    def solve(self, y: Floats) -> Solved:
        system, scaled = self.system, self.weights * y
        u = self.curvature.factor.solve(
            system.transform(system.to_effects(scaled), self.curvature.factors)
        )
        np.copyto(scaled, y)
        system.add_to_rows(self.effects(-u), scaled)
        scaled *= self.weights
        return Solved(u, scaled)

    @cached_property
    def of_errors(self) -> Solved:
        return self.solve(self.errors)

    @cached_property
    def of_design(self) -> Solved:
        return self.solve(self.x)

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

    def _by_stratum(self, left: Floats, right: Floats) -> Floats:
        if self.variances.size == 1:
            return np.einsum("...n,...n->...", left, right)[..., None]
        return np.apply_along_axis(lambda row: np.bincount(self.strata, row), -1, left * right)

    def form_slopes(self, solved: Solved) -> Slopes:
        """For each ``a = V^-1 y`` of a stack, the derivatives of ``a' V a`` with a held still."""
        system = self.system
        related = system.transform(solved.u, self._inverses)
        pairs = zip(system.split(related), system.split(system.prior_times(related)), strict=True)
        forms = [left.swapaxes(-1, -2) @ right for left, right in pairs]
        return Slopes(self._by_stratum(solved.scaled, solved.scaled), forms)

    def chain(self, slopes: Slopes) -> Floats:
        """The same derivatives, in the variance parameters."""
        pairs = zip(slopes.in_covariances, self.moves, strict=True)
        parts = (np.einsum("...ij,rij->...r", slope, moves) for slope, moves in pairs)
        return np.concatenate([slopes.in_strata, *parts], axis=-1)

    def working_vectors(self, solved: Solved) -> Floats:
        """``V_r V^-1 y`` for each variance parameter r."""
        system, count = self.system, self.variances.size
        related = system.split(system.transform(solved.u, self._inverses))
        working = np.zeros((count + sum(map(len, self.moves)), self.strata.size))
        working[self.strata, np.arange(self.strata.size)] = solved.scaled
        for t, moves in enumerate(self.moves):
            system.add_term_to_rows(t, related[t] @ moves, working[count : count + len(moves)])
            count += len(moves)
        return working

    def projected_products(self, working: Floats) -> tuple[Floats, Floats]:
        """``F' P F / 2`` and ``X' V^-1 F``; P is ``V^-1`` with the fixed effects taken out."""
        scaled = self.solve(working).scaled
        mixed = self.x @ scaled.T
        absorbed = self.covariance_root @ mixed
        return (working @ scaled.T - absorbed.T @ absorbed) / 2, mixed

    def average_information(self) -> tuple[Floats, Floats]:
        """`projected_products` of the errors' working vectors."""
        return self.projected_products(self.working_vectors(self.of_errors))

    def log_likelihood(self, restricted: bool) -> float:
        (u, scaled), weights = self.of_errors, self.weights
        deviance = float(np.bincount(self.strata) @ np.log(2 * np.pi * self.variances))
        deviance += self.curvature.log_determinant + float(scaled @ (scaled / weights))
        deviance += float(u @ self.system.prior_times(u))
        if restricted:
            deviance -= 2 * np.log(np.sqrt(2 * np.pi) * self.covariance_root.diagonal()).sum()
        return float(-deviance / 2)

    def slopes(self, restricted: bool) -> Slopes:
        """The derivatives of `log_likelihood`."""
        in_strata, forms = self.form_slopes(self.of_errors)
        if restricted:
            fixed = self.form_slopes(Solved(*(self.covariance_root @ x for x in self.of_design)))
            in_strata += fixed.in_strata.sum(axis=0)
            forms = [a + b.sum(axis=0) for a, b in zip(forms, fixed.in_covariances, strict=True)]
        weights, curvature = self.weights, self.curvature
        in_strata -= self._by_stratum(weights, 1 - weights * curvature.row_variances(weights.size))
        parts = zip(forms, curvature.half_log_slopes(), self._inverses, strict=True)
        halves = [(form - slope @ inverse) / 4 for form, slope, inverse in parts]
        return Slopes(in_strata / 2, [half + half.T for half in halves])
