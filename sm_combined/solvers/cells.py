"""Sums from rows into cells, and back. A cell is a level, or a combination of two levels."""

from __future__ import annotations

import numpy as np

from sm_combined.arrays import Floats, Ints
from sm_combined.compilation import compiled

_compiled = compiled(fastmath={"reassoc", "contract"})
_index = np.uintp  # unsigned, which spares numba's check for negative indices


@_compiled
def _scatter(cells: Ints, left: Floats, right: Floats, out: Floats) -> None:
    """Add ``left[a, i] * right[b, i]`` to ``out[a, cells[i], b]``."""
    for a in range(left.shape[0]):
        for b in range(right.shape[0]):
            for i in range(cells.size):
                out[a, _index(cells[i]), b] += left[a, i] * right[b, i]


@_compiled
def gather(cells: Ints, values: Floats, right: Floats, out: Floats) -> None:
    """Add the sum over b of ``values[a, cells[i], b] * right[b, i]`` to ``out[a, i]``."""
    for a in range(values.shape[0]):
        for b in range(right.shape[0]):
            for i in range(cells.size):
                out[a, i] += values[a, _index(cells[i]), b] * right[b, i]


def cell_sums(cells: Ints, count: int, left: Floats, right: Floats) -> Floats:
    """The sums of ``left[a] * right[b]`` over the rows of each cell, as (a, cells, b)."""
    out = np.zeros((len(left), count, len(right)))
    _scatter(cells, np.ascontiguousarray(left), right, out)
    return out
