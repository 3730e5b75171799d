"""Which rows of a matrix are the same."""

from __future__ import annotations

import numpy as np
import pandas as pd

from sm_combined.arrays import Floats, Ints

# Relative to a column's largest value. A spline can give equal rows values that differ this much.
_ROUNDING = 1e-13


def distinct_rows(matrix: Floats, most: int) -> tuple[Ints, Ints] | None:
    """A code that equal rows share, and the first row of each; None if there are over ``most``.

    The codes sort the rows by their last column first, so they do not depend on the rows' order.
    """
    codes = np.zeros(len(matrix), np.intp)
    for column in matrix.T[::-1]:
        positions, values = pd.factorize(column, sort=True)
        is_new = np.diff(values, prepend=values[0]) > _ROUNDING * abs(values).max()
        ranks = np.cumsum(is_new)[positions]
        codes, found = pd.factorize(codes * values.size + ranks, sort=True)
        if found.size > most:
            return None
    return codes, np.unique(codes, return_index=True)[1]
