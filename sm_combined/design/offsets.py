"""The known part of the linear predictor: ``offset + log(exposure)`` and any ``offset()`` terms."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from sm_combined.arrays import Bools, Floats
from sm_combined.design.columns import name_rows
from sm_combined.design.frame import Frame
from sm_combined.errors import DataError

#: The arguments that add to the predictor, in the constructors and for new rows.
OFFSET_ARGUMENTS = ("offset", "exposure")


def _require(is_valid: Bools, need: str, name: str, values: Floats, frame: Frame) -> None:
    if not is_valid.all():
        found = name_rows(frame.index, ~is_valid, values)
        raise DataError(f"The {name} must be {need}, but has {found}. Remove those rows.")


def total_offset(
    frame: Frame, terms: Iterable[tuple[str, Floats]], arguments: Mapping[str, Floats]
) -> Floats:
    """The sum of the ``offset()`` terms and the arguments. Every array has shape (rows,)."""
    total = np.zeros(len(frame.index))
    if (offset := arguments.get("offset")) is not None:
        _require(np.isfinite(offset), "finite", "offset", offset, frame)
        total += offset
    if (exposure := arguments.get("exposure")) is not None:
        is_valid = np.isfinite(exposure) & (exposure > 0)
        _require(is_valid, "positive and finite", "exposure", exposure, frame)
        total += np.log(exposure)
    for expression, values in terms:
        frame.require_finite(values, f"offset({expression})", expression)
        total += values
    return total
