"""The mixed-model matrix ``H = Q + A' W A``, for any set of random terms.

Each term's whitened effects are ``L u`` level by level, so that ``A = Z L``, and Q is the precision
of the standardised effects u. H is their precision given the data.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.covariance.relationship import Relationship
from sm_combined.design.terms import RandomTerm
from sm_combined.errors import NotEstimableError
from sm_combined.solvers.base import DirectFactorisation, Factorisation, LinearSolver
from sm_combined.solvers.prior import Prior
from sm_combined.solvers.random_design import Pair, RandomDesign
from sm_combined.solvers.sparse_cholesky import SparseCholesky


def _between(left: Floats, blocks: Floats, right: Floats) -> Floats:
    """``left' B right`` for each cell's block B, stored as (rows, cells, columns)."""
    rows, cells, columns = blocks.shape
    half = np.dot(blocks.reshape(-1, columns), right).reshape(rows, -1)
    return np.dot(left.T, half).reshape(-1, cells, right.shape[1])


class MixedSystem(RandomDesign):
    """The design Z, with a solver for the matrices H that it gives."""

    def __init__(
        self, terms: Sequence[RandomTerm], solver: type[LinearSolver] = SparseCholesky
    ) -> None:
        super().__init__(terms)
        self._solver = solver(self)
        self._own_prior = Prior(self, [term.relationship for term in terms])

    def prior(self, relationships: Sequence[Relationship | None]) -> Prior:
        """Q for the terms' relationships at some values of their parameters."""
        return Prior(self, relationships) if self._own_prior.n_parameters else self._own_prior

    def factorise(
        self,
        products: list[Floats],
        factors: Sequence[Floats],
        prior: Prior,
        signs: Sequence[Floats] = (),
    ) -> FactoredSystem | None:
        """H from the blocks of ``Z' W Z`` and each term's L; None if V is not positive definite.

        A term's covariance is ``L diag(signs) L'``. With negative signs, Q takes them too, and the
        marginal covariance V is positive definite just when H has as many negative eigenvalues.
        """
        signs = signs or [np.ones(len(factor)) for factor in factors]
        blocks = [
            _between(factors[pair.first], own, factors[pair.second])
            for pair, own in zip(self.pairs, products, strict=True)
        ]
        factorisation = self._solver.factorise(blocks, prior, signs)
        if factorisation is None:
            return None
        return FactoredSystem(self, factorisation, products, factors, prior, signs)


@dataclass(frozen=True)
class FactoredSystem:
    """One H with what it was made from. All but `solve` need a direct solver."""

    system: MixedSystem
    factorisation: Factorisation
    products: list[Floats]
    factors: Sequence[Floats]
    prior: Prior
    signs: Sequence[Floats]

    def solve(self, sides: Floats) -> Floats:
        """``H^-1`` times each right side, which runs along the last axis."""
        return self.factorisation.solve(sides)

    def signed(self, u: Floats) -> Floats:
        """Each effect times its sign."""
        return self.system.transform(u, [np.diag(signs) for signs in self.signs])

    @property
    def _direct(self) -> DirectFactorisation:
        if not isinstance(self.factorisation, DirectFactorisation):
            raise NotEstimableError("An iterative solver gives no likelihood and no errors.")
        return self.factorisation

    @property
    def log_determinant(self) -> float:
        """``log|H| - log|Q|``."""
        return self._direct.log_determinant - self.prior.log_determinant

    def _covariance(self, pair: Pair, inverse: Floats) -> Floats:
        return _between(self.factors[pair.first].T, inverse, self.factors[pair.second].T)

    def cell_covariances(self) -> list[Floats]:
        """For each pair of terms, the covariance of their whitened effects in each cell."""
        return list(map(self._covariance, self.system.pairs, self._direct.inverse_blocks()))

    def level_covariances(self) -> list[Floats]:
        """For each term, that of each level's whitened effects, as (levels, effects, effects)."""
        found = []
        for pair, inverse in zip(self.system.pairs, self._direct.inverse_blocks(), strict=True):
            if pair.first == pair.second:
                n_levels = len(self.system.terms[pair.first].levels)
                found.append(self._covariance(pair, inverse).swapaxes(0, 1)[:n_levels])
        return found

    def row_variances(self, n_rows: int) -> Floats:
        """The diagonal of ``A H^-1 A'``."""
        return self.system.row_forms(self.cell_covariances(), n_rows)

    def half_determinant_in_factors(self) -> list[Floats]:
        """For each term, the derivative of half the `log_determinant` in every entry of its L."""
        gradients = [np.zeros(factor.shape) for factor in self.factors]
        inverses = self._direct.inverse_blocks()
        for pair, products, inverse in zip(self.system.pairs, self.products, inverses, strict=True):
            sums = np.tensordot(products, inverse, (1, 1))
            gradients[pair.first] += np.einsum("abcd,bd->ac", sums, self.factors[pair.second])
            if pair.first != pair.second:
                gradients[pair.second] += np.einsum("abcd,ac->bd", sums, self.factors[pair.first])
        return gradients

    def half_determinant_in_levels(self) -> Floats:
        """The derivative of half the `log_determinant` in each level parameter."""
        if not self.prior.n_parameters:
            return np.empty(0)
        traces = []
        for term, derivative in self.prior.derivatives():
            rows, columns, inverse = self._direct.level_inverse(term)
            entries = derivative[rows, columns] * np.where(rows == columns, 1, 2)
            traces.append(entries @ inverse @ self.signs[term])
        return (np.array(traces) - self.prior.log_determinant_gradient()) / 2
