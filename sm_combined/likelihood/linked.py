"""The mixed-model matrix when the weights W of the rows are block diagonal.

A row then reaches every level that occurs in its block, and ``W Z`` has an entry for each such
reach. For a term that is constant within blocks, as a sire is for a cow, reaches are just rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from sm_combined.arrays import Floats, Ints
from sm_combined.design.terms import RandomTerm
from sm_combined.likelihood.system import Curvature, MixedSystem, Pair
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
            self._reaches.append(_Reaches(found // count, found % count, of_links))
        super().__init__(terms)

    def _pair(self, first: int, second: int) -> Pair:
        reaches, count = self._reaches[second], self._shapes[second][0]
        keys = self.terms[first].codes[reaches.rows] * count + reaches.levels
        own = np.arange(count * (first == second)) * (count + 1)  # each level with itself is first
        cells, found = pd.factorize(np.append(own, keys))
        return self._laid_out(first, second, cells[own.size :], *np.divmod(found, count))

    def cross_products(self, weights: Floats) -> list[Floats]:
        weighted, products = [], []
        for t, reaches in enumerate(self._reaches):
            sums = self._cell_sums(
                t, reaches.of_links, reaches.rows.size, weights[None], self.layout.second
            )
            weighted.append(sums[0].T.copy())
        for pair in self._pairs:
            count, rows = pair.rows.shape[1], self._reaches[pair.second].rows
            sums = self._cell_sums(pair.first, pair.cells, count, weighted[pair.second], rows)
            products.append(sums.transpose(2, 1, 0).copy())
        return products

    def marginal_precision(self, curvature: Curvature, weights: Floats) -> Floats:
        """``V^-1 = W - W A H^-1 A' W``, on the links."""
        if not self.terms:
            return weights
        spread = np.zeros((1, weights.size))
        for pair, blocks in zip(self._pairs, curvature.cell_covariances(), strict=True):
            reaches = self._reaches[pair.second]
            half = np.zeros((blocks.shape[2], reaches.rows.size))
            both_ways = (1 + (pair.first != pair.second)) * blocks.transpose(2, 1, 0)
            self._row_sums(pair.first, pair.cells, both_ways, half, reaches.rows)
            self._row_sums(pair.second, reaches.of_links, half.T[None], spread, self.layout.second)
        return weights - self.layout.sandwich(weights, spread[0])
