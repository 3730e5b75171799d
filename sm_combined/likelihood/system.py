"""The sparse mixed-model matrix ``H = Q + A' W A``, for any set of random terms.

Each term's effects are ``b = L u`` level by level, so that ``A = Z L`` and the precision Q of u is
the inverse relationship matrix, or the identity. The pattern comes from the structure alone, so it
is ordered once and holds for variances of zero too.

Vectors over all effects run term by term and level by level along their last axis.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from sm_combined.arrays import Floats, Ints
from sm_combined.compilation import compiled
from sm_combined.design.terms import RandomTerm
from sm_combined.linalg.cholesky import Factor, Pattern

_compiled = compiled(fastmath={"reassoc", "contract"})
_index = np.uintp  # unsigned, which spares numba's check for negative indices
_ALL = slice(None)


@_compiled
def _scatter(cells: Ints, left: Floats, right: Floats, out: Floats) -> None:
    """Add ``left[a, i] * right[b, i]`` to ``out[a, cells[i], b]``."""
    for a in range(left.shape[0]):
        for b in range(right.shape[0]):
            for i in range(cells.size):
                out[a, _index(cells[i]), b] += left[a, i] * right[b, i]


@_compiled
def _gather(cells: Ints, values: Floats, right: Floats, out: Floats) -> None:
    """Add the sum over b of ``values[a, cells[i], b] * right[b, i]`` to ``out[a, i]``."""
    for a in range(values.shape[0]):
        for b in range(right.shape[0]):
            for i in range(cells.size):
                out[a, i] += values[a, _index(cells[i]), b] * right[b, i]


def cell_sums(cells: Ints, count: int, left: Floats, right: Floats) -> Floats:
    """The sums of ``left[a] * right[b]`` by cell, as (a, cells, b)."""
    out = np.zeros((len(left), count, len(right)))
    _scatter(cells, np.ascontiguousarray(left), right, out)
    return out


def _between(left: Floats, blocks: Floats, right: Floats) -> Floats:
    """``left' B right`` for each cell's block B, stored as (rows, cells, columns)."""
    rows, cells, columns = blocks.shape
    half = np.dot(blocks.reshape(-1, columns), right).reshape(rows, -1)
    return np.dot(left.T, half).reshape(-1, cells, right.shape[1])


@dataclass(frozen=True)
class Pair:
    """The combinations of two terms' levels that occur. Each is a block of H."""

    first: int
    second: int
    cells: Ints  # of each row
    rows: Ints  # of H, as (effects, cells, 1)
    columns: Ints  # as (1, cells, effects)


class MixedSystem:
    """The products with Z and Q, and the assembly of H."""

    def __init__(self, terms: Sequence[RandomTerm]) -> None:
        self.terms = terms
        self._z = [np.dot(term.covariance.whiten.T, term.design.T) for term in terms]
        self._shapes = [(len(term.levels), len(term.effects)) for term in terms]
        #: For a term with one effect in each row: which that is, and its value as (1, rows).
        self._single = {
            t: (abs(z).argmax(axis=0), z.sum(axis=0, keepdims=True))
            for t, z in enumerate(self._z)
            if terms[t].is_by_occasion
        }
        ends = np.cumsum([0, *(levels * effects for levels, effects in self._shapes)]).tolist()
        self._spans = [slice(ends[t], ends[t + 1]) for t in range(len(terms))]
        self.size = ends[-1]
        self._pairs = [self._pair(s, t) for s in range(len(terms)) for t in range(s + 1)]
        self.prior_log_determinant = -sum(
            len(term.effects) * term.relationship.log_determinant
            for term in terms
            if term.relationship
        )
        self._lay_out()

    def _places(self, term: int, levels: Ints) -> Ints:
        effects = self._shapes[term][1]
        return self._spans[term].start + effects * levels[:, None] + np.arange(effects)

    def _pair(self, first: int, second: int) -> Pair:
        cells, count = self.terms[first].codes, self._shapes[second][0]
        levels = others = np.arange(count)
        if first != second:
            cells, found = pd.factorize(cells * count + self.terms[second].codes)
            levels, others = np.divmod(found, count)
        return self._laid_out(first, second, cells, levels, others)

    def _laid_out(self, first: int, second: int, cells: Ints, levels: Ints, others: Ints) -> Pair:
        rows, columns = (
            self._places(first, levels).T[:, :, None],
            self._places(second, others)[None],
        )
        return Pair(first, second, cells, rows, columns)

    def _lay_out(self) -> None:
        dense, priors = np.zeros(self.size, bool), []
        edges = [np.broadcast_arrays(pair.rows, pair.columns) for pair in self._pairs]
        for t, term in enumerate(self.terms):
            levels = len(term.levels)
            precision = term.relationship.precision if term.relationship else None
            if precision is None:
                i = j = np.arange(levels)
                values = np.ones(levels)
            elif sparse.issparse(precision):
                lower = sparse.tril(precision, format="coo")
                i, j, values = lower.row, lower.col, lower.data
                edges.append((self._places(t, i), self._places(t, j)))
            else:
                i, j = np.tril_indices(levels)
                values, dense[self._spans[t]] = precision[i, j], True
            priors.append((self._places(t, i), self._places(t, j), values[:, None]))
        rows, columns = (
            np.concatenate([dense[:0] + 0, *(e[n].ravel() for e in edges)]) for n in (0, 1)
        )
        self._pattern = pattern = Pattern(self.size, rows, columns, dense)
        self._positions = [pattern.positions(pair.rows, pair.columns) for pair in self._pairs]
        self._priors = [(pattern.positions(i, j), values) for i, j, values in priors]

    def split(self, x: Floats) -> list[Floats]:
        """Each term's part of a vector over all effects, as (..., levels, effects)."""
        pairs = zip(self._spans, self._shapes, strict=True)
        return [x[..., span].reshape(*x.shape[:-1], *shape) for span, shape in pairs]

    def join(self, parts: Sequence[Floats], lead: tuple[int, ...]) -> Floats:
        """The inverse of `split`, for leading dimensions ``lead``."""
        out = np.empty((*lead, self.size))
        for span, part in zip(self._spans, parts, strict=True):
            out[..., span] = part.reshape(*lead, span.stop - span.start)
        return out

    def transform(self, x: Floats, matrices: Sequence[Floats]) -> Floats:
        """Multiply each level's effects, as a row, by its term's matrix."""
        pairs = zip(self.split(x), matrices, strict=True)
        return self.join([np.dot(part.reshape(-1, len(m)), m) for part, m in pairs], x.shape[:-1])

    def _cell_sums(
        self, term: int, cells: Ints, count: int, left: Floats, rows: Any = _ALL
    ) -> Floats:
        """`cell_sums` with the term's design in these rows on the right."""
        if term not in self._single:
            return cell_sums(cells, count, left, np.ascontiguousarray(self._z[term][:, rows]))
        (which, values), size = self._single[term], self._shapes[term][1]
        sums = cell_sums(cells * size + which[rows], count * size, left, values[0, rows][None])
        return sums.reshape(len(left), count, size)

    def _row_sums(
        self, term: int, cells: Ints, values: Floats, out: Floats, rows: Any = _ALL
    ) -> None:
        """`_gather` with the term's design in these rows on the right."""
        values = np.ascontiguousarray(values)
        if term not in self._single:
            _gather(cells, values, np.ascontiguousarray(self._z[term][:, rows]), out)
            return
        (which, z), (depth, count, size) = self._single[term], values.shape
        flat = values.reshape(depth, count * size, 1)
        _gather(cells * size + which[rows], flat, z[0, rows][None], out)

    def add_term_to_rows(self, term: int, effects: Floats, out: Floats) -> None:
        """Add one term's ``Z b`` to ``out``, for a stack of (levels, effects) arrays."""
        self._row_sums(term, self.terms[term].codes, effects, out)

    def add_to_rows(self, effects: Floats, out: Floats) -> None:
        """Add ``Z b`` to ``out``."""
        for term, part in enumerate(self.split(np.atleast_2d(effects))):
            self.add_term_to_rows(term, part, np.atleast_2d(out))

    def to_rows(self, effects: Floats, rows: int) -> Floats:
        """``Z b``."""
        out = np.zeros((*effects.shape[:-1], rows))
        self.add_to_rows(effects, out)
        return out

    def to_effects(self, by_row: Floats) -> Floats:
        """``Z' r``."""
        left = np.atleast_2d(by_row)
        parts = [
            self._cell_sums(t, term.codes, len(term.levels), left)
            for t, term in enumerate(self.terms)
        ]
        return self.join(parts, by_row.shape[:-1])

    def prior_times(self, x: Floats) -> Floats:
        """``Q x``."""
        parts = self.split(x)
        for t, term in enumerate(self.terms):
            if term.relationship:
                by_level = np.moveaxis(parts[t], -2, 0)
                product = term.relationship.precision @ by_level.reshape(len(by_level), -1)
                parts[t] = np.moveaxis(product.reshape(by_level.shape), 0, -2)
        return self.join(parts, x.shape[:-1])

    def cross_products(self, weights: Floats) -> list[Floats]:
        """The blocks of ``Z' W Z``."""
        return [
            self._cell_sums(
                pair.second, pair.cells, pair.rows.shape[1], self._z[pair.first] * weights
            )
            for pair in self._pairs
        ]

    def factorise(
        self, products: list[Floats], factors: Sequence[Floats], signs: Sequence[Floats] = ()
    ) -> Curvature | None:
        """H from the blocks of ``Z' W Z`` and each term's L; None if V is not positive definite.

        A term's covariance is ``L diag(signs) L'``. With negative signs, Q takes them too, and V is
        positive definite just when H has as many negative eigenvalues as Q.
        """
        signs = signs or [np.ones(len(factor)) for factor in factors]
        values = np.zeros(self._pattern.entries)
        for pair, positions, blocks in zip(self._pairs, self._positions, products, strict=True):
            values[positions] = _between(factors[pair.first], blocks, factors[pair.second])
        for (positions, prior), sign in zip(self._priors, signs, strict=True):
            values[positions] += prior * sign
        negatives = sum(
            len(t.levels) * (s < 0).sum() for t, s in zip(self.terms, signs, strict=True)
        )
        factor = Factor(self._pattern, values, int(negatives))
        return (
            Curvature(self, factor, products, factors, signs)
            if np.isfinite(factor.log_determinant)
            else None
        )


@dataclass(frozen=True)
class Curvature:
    """A factored H, and what follows from its selected inverse."""

    system: MixedSystem
    factor: Factor
    products: list[Floats]
    factors: Sequence[Floats]
    signs: Sequence[Floats]

    @property
    def log_determinant(self) -> float:
        """``log|H| - log|Q|``."""
        return self.factor.log_determinant - self.system.prior_log_determinant

    @cached_property
    def _inverse(self) -> list[Floats]:
        values = self.factor.selected_inverse()
        return [values[positions] for positions in self.system._positions]

    def _covariance(self, pair: Pair, blocks: Floats) -> Floats:
        return _between(self.factors[pair.first].T, blocks, self.factors[pair.second].T)

    def cell_covariances(self) -> list[Floats]:
        """For each pair of terms, the covariance of their b in each cell."""
        return list(map(self._covariance, self.system._pairs, self._inverse))

    def level_covariances(self) -> list[Floats]:
        """For each term, the covariance of each level's b, as (levels, effects, effects)."""
        pairs = zip(self.system._pairs, self._inverse, strict=True)
        return [
            self._covariance(p, blocks).swapaxes(0, 1)[: len(self.system.terms[p.first].levels)]
            for p, blocks in pairs
            if p.first == p.second
        ]

    def row_variances(self, rows: int) -> Floats:
        """The diagonal of ``A H^-1 A'``."""
        total, z = np.zeros(rows), self.system._z
        for pair, blocks in zip(self.system._pairs, self._inverse, strict=True):
            half = np.zeros(z[pair.first].shape)
            self.system._row_sums(pair.second, pair.cells, self._covariance(pair, blocks), half)
            total += (1 + (pair.first != pair.second)) * np.einsum("an,an->n", half, z[pair.first])
        return total

    def half_log_slopes(self) -> list[Floats]:
        """For each term, the derivative of ``log|H| / 2`` in every entry of its L."""
        slopes = [np.zeros(factor.shape) for factor in self.factors]
        for pair, products, inverse in zip(
            self.system._pairs, self.products, self._inverse, strict=True
        ):
            s, t = pair.first, pair.second
            sums = np.tensordot(products, inverse, (1, 1))
            slopes[s] += np.einsum("abcd,bd->ac", sums, self.factors[t])
            if s != t:
                slopes[t] += np.einsum("abcd,ac->bd", sums, self.factors[s])
        return slopes
