"""Matrices ``diag(v) + sum_l tau_l Z_l Z_l'`` for nested groupings, at a cost linear in the rows.

This is the Sherman-Morrison formula, applied up the tree of groups and then down it.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sm_combined.arrays import Floats, Ints


class Tree:
    """Nested groupings, the finest first. Arrays by row are in ``order``, along their last axis."""

    def __init__(self, groupings: Sequence[Ints], rows: int) -> None:
        self.order = np.lexsort([np.arange(rows), *groupings])
        self.depth = len(groupings)
        self._starts = []
        self._sizes = []
        firsts = self.order
        for codes in groupings:
            starts = np.flatnonzero(np.diff(codes[firsts], prepend=-1))
            self._starts.append(starts)
            self._sizes.append(np.diff(starts, append=firsts.size))
            firsts = firsts[starts]

    def up(self, x: np.ndarray, level: int, to: int | None = None) -> np.ndarray:
        """Sum the members of each group of this level, and so on up to below level ``to``."""
        for starts in self._starts[level : level + 1 if to is None else to]:
            x = np.add.reduceat(x, starts, axis=-1)
        return x

    def down(self, x: np.ndarray, level: int, to: int | None = None) -> np.ndarray:
        """The reverse of `up`: give each group's value to its members."""
        for sizes in self._sizes[level : level + 1 if to is None else to][::-1]:
            x = x.repeat(sizes, axis=-1)
        return x


class NestedMatrix:
    """The matrix ``W = diag(v) + sum_l tau_l Z_l Z_l'``, factored.

    ``diagonal`` is v, of shape (rows,), and ``taus`` has the shape (levels of the tree,). Each tau
    is raised if it would take a pivot below ``least_pivot``.
    """

    def __init__(
        self, tree: Tree, diagonal: np.ndarray, taus: np.ndarray, least_pivot: float
    ) -> None:
        self._tree = tree
        self.diagonal = diagonal
        self.taus = taus.copy()
        self._weights = passed = 1 / diagonal
        self._precisions = []
        self._pivots = []
        for level in range(tree.depth):
            precision = tree.up(passed, level)
            if least_pivot:
                self.taus[level] = max(taus[level], (least_pivot - 1) / precision.max())
            self._precisions.append(precision)
            self._pivots.append(1 + self.taus[level] * precision)
            passed = precision / self._pivots[-1]

    def solve(self, y: Floats) -> Floats:
        """``W^-1 y``, with the rows along the last axis."""
        tree = self._tree
        passed = self._weights * y
        sums = []
        for level in range(tree.depth):
            sums.append(tree.up(passed, level))
            passed = sums[-1] / self._pivots[level]
        mean = np.zeros(1)
        for level in reversed(range(tree.depth)):
            mean = tree.down((mean + self.taus[level] * sums[level]) / self._pivots[level], level)
        return self._weights * (y - mean)

    def _inverse_diagonals(self) -> list[np.ndarray]:
        """The diagonals of ``W^-1``, and of ``Z_l' W^-1 Z_l`` for each level."""
        variance = np.zeros(1)
        found = []
        for level in reversed(range(self._tree.depth)):
            precision = self._precisions[level]
            pivot = self._pivots[level]
            variance = variance / pivot**2 + self.taus[level] / pivot
            found.append(precision - precision**2 * variance)
            variance = self._tree.down(variance, level)
        return [self._weights - self._weights**2 * variance, *found[::-1]]

    def sandwich_diagonals(self, component: int) -> list[Floats]:
        """The same diagonals of ``W^-1 A W^-1``, for A the identity (0) or a level's ``Z Z'``.

        That is minus the derivative of the inverse along A, which a complex step gives exactly.
        """
        step = 1e-30j * (np.arange(self._tree.depth + 1) == component)
        perturbed = NestedMatrix(self._tree, self.diagonal + step[0], self.taus + step[1:], 0.0)
        return [-1e30 * part.imag for part in perturbed._inverse_diagonals()]
