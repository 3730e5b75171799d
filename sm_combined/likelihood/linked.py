"""The mixed-model matrix when the weights W of the rows are block diagonal.

A row then reaches every level that occurs in its block, and ``W Z`` has an entry for each such
reach. For a term that is constant within blocks, as a sire is for a cow, reaches are just rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from sm_combined.arrays import Floats, Ints
from sm_combined.design.terms import RandomTerm
from sm_combined.likelihood.system import Curvature, MixedSystem, Pair, cell_sums, gather
from sm_combined.linalg.block_diagonal import BlockLayout


class _Reaches(NamedTuple):
    rows: Ints
    levels: Ints
    of_links: Ints


class LinkedSystem(MixedSystem):
    """Its weights are matrices in this layout, and the cells of its pairs are those of reaches."""

    def __init__(self, terms: Sequence[RandomTerm], layout: BlockLayout) -> None:
        self.layout, self._reaches = layout, []
        for term in terms:
            count = len(term.levels)
            of_links, found = pd.factorize(layout.first * count + term.codes[layout.second])
            self._reaches.append(_Reaches(*np.divmod(found, count), of_links))
        super().__init__(terms)

    def _pair(self, first: int, second: int) -> Pair:
        reaches, count = self._reaches[second], self._shapes[second][0]
        keys = self.terms[first].codes[reaches.rows] * count + reaches.levels
        own = np.arange(count * (first == second)) * (count + 1)  # each level with itself is first
        cells, found = pd.factorize(np.append(own, keys))
        return self._laid_out(first, second, cells[own.size :], *np.divmod(found, count))

    def _reaching(self, pair: Pair) -> Floats:
        """The first term's design, in the row of each reach of the second."""
        return self._z[pair.first].take(self._reaches[pair.second].rows, axis=1)

    def cross_products(self, weights: Floats) -> list[Floats]:
        weighted = []
        for reaches, z in zip(self._reaches, self._z, strict=True):
            places, shape = (reaches.of_links, self.layout.second), (reaches.rows.size, z.shape[1])
            weighted.append((sparse.coo_array((weights, places), shape) @ z.T).T.copy())
        return [
            cell_sums(pair.cells, pair.rows.shape[1], self._reaching(pair), weighted[pair.second])
            for pair in self._pairs
        ]

    def marginal_precision(self, curvature: Curvature, weights: Floats) -> Floats:
        """``V^-1 = W - W A H^-1 A' W``, on the links."""
        if not self.terms:
            return weights
        spread = np.zeros((1, weights.size))
        for pair, blocks in zip(self._pairs, curvature.cell_covariances(), strict=True):
            reaches, z = self._reaches[pair.second], self._z[pair.second]
            half = np.zeros((len(z), reaches.rows.size))
            gather(pair.cells, blocks.transpose(2, 1, 0).copy(), self._reaching(pair), half)
            half *= 1 + (pair.first != pair.second)
            gather(reaches.of_links, half.T.copy()[None], z.take(self.layout.second, 1), spread)
        return weights - self.layout.sandwich(weights, spread[0])
