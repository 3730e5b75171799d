"""A block-diagonal covariance with unstructured blocks, through its Cholesky factor.

The effects are ``b = T L u`` with u standard normal. T is fixed and makes the columns of each
block orthonormal; L is lower triangular within blocks, with free signs. A variance of zero or a
correlation of one is then an ordinary point, where a diagonal entry of L is zero.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sm_combined.arrays import Bools, Floats
from sm_combined.linalg.whitening import invert_triangular, triangular_factor


class BlockCovariance:
    """The covariance of the effects whose design is ``columns``, in blocks of ``sizes``."""

    is_bounded = True

    def __init__(self, columns: Floats, sizes: Sequence[int]) -> None:
        self.size = size = columns.shape[1]
        self.block_of = np.repeat(np.arange(len(sizes)), sizes)
        self._unwhiten = np.zeros((size, size))
        entries: list[tuple[int, int]] = []
        stop = 0
        for count in sizes:
            start, stop = stop, stop + count
            self._unwhiten[start:stop, start:stop] = triangular_factor(columns[:, start:stop])
            entries += [(i, j) for i in range(start, stop) for j in range(start, i + 1)]
        self.whiten = invert_triangular(self._unwhiten)
        #: Row and column of each parameter, in L and in the covariance alike.
        self.rows, self.columns = np.array(entries).T
        self.is_variance = self.rows == self.columns
        #: The derivative of L in each parameter.
        self.basis = np.zeros((len(entries), size, size))
        self.basis[np.arange(len(entries)), self.rows, self.columns] = 1

    def factor(self, entries: Floats) -> Floats:
        """L."""
        factor = np.zeros((self.size, self.size))
        factor[self.rows, self.columns] = entries
        return factor

    def symmetric(self, entries: Floats) -> Floats:
        """The symmetric matrix with these entries in its lower triangle."""
        lower = self.factor(entries)
        return lower + np.tril(lower, -1).T

    def whitened(self, entries: Floats) -> Floats:
        """``L L'``, the covariance of the effects of the orthonormal columns."""
        factor = self.factor(entries)
        return factor @ factor.T

    def derivatives(self, entries: Floats) -> Floats:
        """The derivative of `whitened` in each entry."""
        half = self.basis @ self.factor(entries).T
        return half + half.swapaxes(1, 2)

    def bend(self, entries: Floats, slope: Floats) -> Floats:
        """The Hessian, in the entries, of a function linear in `whitened` with this slope."""
        return 2 * np.einsum("rik,sik->rs", slope @ self.basis, self.basis)

    def directions(self) -> Floats:
        """A basis for the ways in which `whitened` can change."""
        return self.basis + self.basis.swapaxes(1, 2)

    def matrix(self, entries: Floats) -> Floats:
        """The covariance of the effects, in the units of the data."""
        return self.whiten @ self.whitened(entries) @ self.whiten.T

    def reported(self, entries: Floats) -> Floats:
        """The parameters that users see: the variances and covariances."""
        return self.matrix(entries)[self.rows, self.columns]

    def names(self, term: str, effects: Sequence[str]) -> list[str]:
        """``var(g)`` for an intercept, ``var(g, x)`` for a slope, ``cov(g, Intercept, x)``."""

        def name(row: int, column: int) -> str:
            if row != column:
                return f"cov({term}, {effects[column]}, {effects[row]})"
            return f"var({term})" if effects[row] == "Intercept" else f"var({term}, {effects[row]})"

        return list(map(name, self.rows, self.columns))

    def variances(self, design: Floats, entries: Floats) -> Floats:
        """The variance that the effects give each row of a design."""
        z = np.dot(design, self.whiten)
        return np.einsum("ij,ij->i", np.dot(z, self.whitened(entries)), z)

    def is_off_knots(self, design: Floats) -> bool:
        """Whether some rows are at times of a process that its effects do not determine."""
        return False

    def step_scales(self, unit: float) -> Floats:
        """The least that counts as a long step in each entry, for effects of about this size."""
        return np.full(self.rows.size, (0.5 * unit) ** (1 if self.is_bounded else 2))

    def on_boundary(self, entries: Floats) -> Bools:
        """The reported parameters that sit on the edge of their range."""
        vanishes = self.matrix(entries).diagonal() == 0
        perfect = (self.factor(entries).diagonal() == 0)[self.rows] & ~self.is_variance
        return vanishes[self.rows] | vanishes[self.columns] | perfect

    def idle(self, zero: Bools, negligible: Bools) -> Bools:
        """The entries to hold at zero along with these: the negligible ones below a zero pivot."""
        return negligible & zero[self.is_variance][self.columns]

    def last_added(self, free: Bools) -> Bools:
        """The entries which, if held where they start, leave the next simpler structure."""
        return np.zeros(free.size, bool)

    def saturated(self, entries: Floats) -> Bools:
        """The entries that have gone so far towards a limit that they no longer matter."""
        return np.zeros(entries.size, bool)

    def approximate(self, matrix: Floats) -> Floats:
        """Entries whose covariance is like this positive definite one."""
        entries = self.entries(matrix[self.rows, self.columns])
        assert entries is not None
        return entries

    def is_valid(self, entries: Floats) -> bool:
        """Whether there are normal effects with this covariance."""
        return True

    def jacobian(self, entries: Floats) -> Floats:
        """The derivatives of the variances and covariances (rows) in the entries of L."""
        return (self.whiten @ self.derivatives(entries) @ self.whiten.T)[
            :, self.rows, self.columns
        ].T

    def curvature(self, entries: Floats, weights: Floats) -> Floats:
        """The Hessian, in the entries of L, of a weighted sum of the variances and covariances."""
        spread = self.factor(weights)
        return self.bend(entries, self.whiten.T @ (spread + spread.T) @ self.whiten / 2)

    def entries(self, values: Floats, smallest_pivot: float = 0.0) -> Floats | None:
        """The entries of L that give these variances and covariances; None if none do."""
        lower = self.factor(values)
        matrix = lower + np.tril(lower, -1).T
        rest = self._unwhiten @ matrix @ self._unwhiten.T
        slack = 1e-12 * (abs(self._unwhiten) @ np.sqrt(abs(matrix.diagonal()))) ** 2
        factor = np.zeros_like(rest)
        for j in range(self.size):  # a Cholesky factorisation that passes over zero pivots
            if rest[j, j] > 1e-4 * slack[j]:
                factor[j:, j] = rest[j:, j] / np.sqrt(rest[j, j])
                rest = rest - np.outer(factor[:, j], factor[:, j])
        if (abs(rest) > 1e3 * np.sqrt(np.outer(slack, slack))).any():
            return None
        np.fill_diagonal(factor, np.maximum(factor.diagonal(), smallest_pivot))
        return factor[self.rows, self.columns]

    def start(self, deviation: float) -> Floats:
        """Entries for independent effects, the first of about this size and the others smaller."""
        return self.is_variance * np.where(self.rows, 0.5, 1.0) * deviation
