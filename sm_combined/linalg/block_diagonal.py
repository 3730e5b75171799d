"""Symmetric matrices with a dense block for each group of rows.

A matrix is a flat array with an entry for each ordered pair of rows of one block. Blocks of one
size lie together, so that they can be treated as a stack.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from sm_combined.arrays import Floats, Ints
from sm_combined.compilation import compiled

# Up to this size the cost of a call to LAPACK outweighs its speed.
_SMALL = 24


@compiled(error_model="numpy")
def _invert_small(stack: Floats) -> float:
    """Invert in place by the sweep operator, and give the sum of the log determinants."""
    total, size = 0.0, stack.shape[1]
    row = np.empty(size)
    for block in stack:
        for k in range(size):
            pivot = block[k, k]
            if not pivot > 0:
                return np.nan
            total += np.log(pivot)
            block[k, k] = 1.0
            for j in range(size):
                row[j] = block[k, j] / pivot
            for i in range(size):
                weight, block[i, k] = block[i, k], 0.0
                for j in range(size):
                    block[i, j] -= weight * row[j]
            for j in range(size):
                block[k, j] = row[j]
    return total


def _invert_large(stack: Floats) -> float:
    total = 0.0
    for block in stack:
        root, failed = lapack.dpotrf(block.T, lower=1)
        if failed:
            return np.nan
        total += 2 * np.log(root.diagonal()).sum()
        lower = lapack.dpotri(root, lower=1, overwrite_c=1)[0]
        block[...] = lower + np.tril(lower, -1).T
    return total


class BlockLayout:
    """The layout of the flat array, for ``codes`` of shape (rows,) that give each row's block.

    ``first`` and ``second``, of shape (entries,), are the row and the column of each entry.
    """

    def __init__(self, codes: Ints) -> None:
        lengths = np.bincount(codes)[codes]
        self._order = np.lexsort((codes, lengths))
        self._starts = np.append(0, np.cumsum(lengths[self._order]))
        sizes, counts = np.unique(lengths, return_counts=True)
        parts = np.split(self._order, np.cumsum(counts)[:-1])
        self._members = [part.reshape(-1, size) for part, size in zip(parts, sizes, strict=True)]
        self.first = np.repeat(self._order, lengths[self._order])
        self.second = np.concatenate([np.tile(m, m.shape[1]).ravel() for m in self._members])
        #: The position in the flat array of each row's diagonal entry.
        self.diagonal = np.flatnonzero(self.first == self.second)[np.argsort(self._order)]

    def _stacks(self, *matrices: Floats) -> Iterator[tuple[np.ndarray, ...]]:
        """For each size, the rows of its blocks and a view of each matrix."""
        stop = 0
        for rows in self._members:
            count, size = rows.shape
            start = stop
            stop = stop + count * size**2
            yield rows, *(matrix[start:stop].reshape(count, size, size) for matrix in matrices)

    def invert(self, matrix: Floats) -> tuple[Floats, float]:
        """The inverse and the log determinant, which is NaN unless it is positive definite."""
        inverse = matrix.copy()
        return inverse, sum(
            (_invert_small if rows.shape[1] <= _SMALL else _invert_large)(stack)
            for rows, stack in self._stacks(inverse)
        )

    def times(self, matrix: Floats, x: Floats) -> Floats:
        """The product with each vector, which runs along the last axis."""
        stack = np.atleast_2d(x)
        out = np.empty(stack.shape)
        for rows, blocks in self._stacks(matrix):
            out[:, rows] = (stack.take(rows, axis=1).swapaxes(0, 1) @ blocks).swapaxes(0, 1)
        return out.reshape(x.shape)

    def outer(self, x: Floats) -> Floats:
        """The sum of the vectors' outer products with themselves, within the blocks."""
        out = np.empty(self.first.size)
        stack = np.atleast_2d(x)
        for rows, blocks in self._stacks(out):
            parts = stack.take(rows, axis=1).swapaxes(0, 1)
            np.matmul(parts.swapaxes(1, 2).copy(), parts, out=blocks)
        return out

    def sandwich(self, outside: Floats, inside: Floats) -> Floats:
        """``outside (inside + inside') outside / 2``."""
        out = np.empty(outside.size)
        for _, blocks, bread, filling in self._stacks(out, outside, inside):
            np.matmul(bread @ (filling + filling.swapaxes(1, 2)), bread, out=blocks)
        return out / 2

    def row_sums(self, weights: Floats, kinds: Ints, table: Floats) -> Floats:
        """For each column of the table, each row's sum of ``weights * table[kinds]``."""
        shape = (self._order.size, len(table))
        out = np.empty((table.shape[1], self._order.size))
        out[:, self._order] = (sparse.csr_array((weights, kinds, self._starts), shape) @ table).T
        return out
