"""Designs for a dispersion or an inflation that varies from row to row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from sm_combined.arrays import Floats
from sm_combined.design.columns import name_rows
from sm_combined.design.distinct import distinct_rows
from sm_combined.design.terms import require_independent
from sm_combined.errors import DataError, FormulaError
from sm_combined.linalg.whitening import invert_triangular

# An indicator that comes through an inverted matrix is this near a whole number.
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Submodel:
    """A linear model on a link scale, or a value for each level where that is the same thing.

    Values by level can be zero, which the link scale cannot reach. ``matrix`` is the formula's
    matrix times ``transform``: the indicators of the levels, or else orthonormal columns.
    """

    matrix: Floats  # (rows, parameters)
    transform: Floats  # (parameters, parameters)
    column_names: tuple[str, ...]
    levels: tuple[str, ...] | None

    def encode(self, raw: Floats, index: pd.Index) -> Floats:
        """The ``matrix`` of new rows, from the formula's own matrix for them."""
        matrix = raw @ self.transform
        if self.levels is None:
            return matrix
        is_fraction = abs(matrix - np.rint(matrix)) > _ROUNDING
        between = (is_fraction | (np.rint(matrix) < 0)).any(axis=1)
        if between.any():
            raise DataError(
                "The fit has no dispersion or inflation for the values in "
                f"{name_rows(index, np.asarray(between))}."
            )
        return np.rint(matrix)


def submodel(
    what: str,
    raw: Floats,
    names: Sequence[str],
    label: Callable[[int], str],
    is_linked: bool = False,
) -> Submodel | None:
    """The submodel of a formula's matrix ``raw``, or None if that amounts to a constant.

    ``what`` is the model's argument, and ``label`` names the level of the row at a position.
    ``is_linked`` keeps the link scale even where the columns amount to a value for each level.
    """
    if not raw.shape[1]:
        raise FormulaError(f"The {what} formula has no terms. Write '~ 1' for a constant.")
    factor = require_independent(raw, names, f"terms of {what}")
    distinct = None if is_linked else distinct_rows(raw, most=raw.shape[1])
    if distinct is None:
        whiten = invert_triangular(factor)
        return Submodel(raw @ whiten, whiten, tuple(names), None)
    _, firsts = distinct
    if firsts.size == 1:
        return None
    transform = np.linalg.inv(raw[firsts])
    levels = tuple(label(int(first)) for first in firsts)
    return Submodel(np.rint(raw @ transform), np.asarray(transform, float), tuple(names), levels)
