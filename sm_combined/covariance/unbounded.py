"""A block-diagonal covariance whose entries are free, so that variances may be negative."""

from __future__ import annotations

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.covariance.blocks import BlockCovariance


class UnboundedCovariance(BlockCovariance):
    """The parameters are the entries of the covariance of the orthonormal columns' effects."""

    is_bounded = False

    def whitened(self, entries: Floats) -> Floats:
        return self.symmetric(entries)

    def derivatives(self, entries: Floats) -> Floats:
        return np.maximum(self.basis, self.basis.swapaxes(1, 2))

    def bend(self, entries: Floats, slope: Floats) -> Floats:
        return np.zeros((entries.size, entries.size))

    def entries(self, values: Floats, smallest_pivot: float = 0.0) -> Floats:
        return (self._unwhiten @ self.symmetric(values) @ self._unwhiten.T)[self.rows, self.columns]

    def is_valid(self, entries: Floats) -> bool:
        return bool(np.linalg.eigvalsh(self.whitened(entries))[0] >= 0)
