"""Turn a column of any dtype into plain numbers or labels, or say what is wrong with it."""

from __future__ import annotations

import numbers
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from sm_combined.arrays import Bools, Floats, Ints
from sm_combined.errors import DataError, listing
from sm_combined.labels import CELL_ERRORS, clean_text, label_key, match_labels, plain_label

_MISSING_MARKS = {".", "-", "?", "na", "n/a", "nan", "null", "#n/a"}
_LOCAL_NUMBER = re.compile(r"[-+\u2212]?\d[\d.,\s']*%?")
_SAS_MISSING = re.compile(r"\.[A-Z_]?")
_WITH_UNIT = re.compile(r"[-+]?[$€£¥] ?[\d.,]+|[-+]?[\d.,]+ ?[^\d\s]+")
_TRUTH = {"true": 1.0, "false": 0.0}


def name_rows(index: pd.Index, where: Bools, values: np.ndarray | None = None) -> str:
    """The labels of the marked rows, and their values, for an error message."""
    found = np.flatnonzero(where)
    rows = f"row{'s' * (found.size > 1)} {listing(index[found[:5]], found.size)}"
    if values is None:
        return rows
    return f"{listing(map(plain_label, pd.unique(values[found])))} in {rows}"


@dataclass(frozen=True)
class Labels:
    """A categorical column: a code into ``levels`` for each row, and -1 where it is missing."""

    codes: Ints
    levels: list[Any]

    def __getitem__(self, rows: Bools | slice) -> Labels:
        """These rows, with only the levels that occur in them."""
        codes = self.codes[rows]
        used = np.bincount(codes + 1, minlength=len(self.levels) + 1)[1:] > 0
        if used.all():
            return Labels(codes, self.levels)
        recode = np.append(np.cumsum(used) - 1, -1)
        return Labels(recode[codes], [self.levels[i] for i in np.flatnonzero(used)])

    def positions_in(self, levels: list[Any]) -> Ints:
        """Each row's position among other levels, or -1."""
        return np.append(match_labels(self.levels, levels), -1)[self.codes]

    def values(self) -> np.ndarray:
        """The label of each row."""
        return np.fromiter([*self.levels, None], object)[self.codes]


#: Numbers and booleans are arrays; floats mark a missing value with NaN.
Column = np.ndarray | Labels


def is_missing(column: Column) -> Bools:
    """Which rows have no value."""
    return column.codes < 0 if isinstance(column, Labels) else pd.isna(column)


def _is_debris(label: Any) -> bool:
    if not isinstance(label, str) or label[0] not in ".#":
        return False
    return label in CELL_ERRORS or bool(_SAS_MISSING.fullmatch(label))


def as_labels(series: pd.Series) -> Labels:
    """Labels in sorted order, or a categorical's own. Spaces around a label do not count."""
    if isinstance(series.dtype, pd.CategoricalDtype):
        codes, levels = series.array.codes, series.array.categories.tolist()
    else:
        codes, uniques = pd.factorize(series)
        levels = uniques.tolist()
    levels = [clean_text(level) if isinstance(level, str) else level for level in levels]
    kinds = {isinstance(level, str) for level in levels if level != ""}
    if len(kinds) > 1:
        levels = [label_key(level) for level in levels]
    distinct = [level for level in dict.fromkeys(levels) if level != ""]
    if not isinstance(series.dtype, pd.CategoricalDtype):
        distinct.sort()
    position = {level: i for i, level in enumerate(distinct)}
    labels = Labels(np.array([*(position.get(x, -1) for x in levels), -1])[codes], distinct)
    if (mark := next(filter(_is_debris, distinct), None)) is not None:
        raise DataError(
            f"Column {series.name!r} has {mark!r} in "
            f"{name_rows(series.index, labels.codes == position[mark])}. If that marks a missing "
            f"value, as in SAS or a spreadsheet, read the file with na_values={mark!r}."
        )
    return labels


def _number(label: Any) -> float | None:
    if isinstance(label, numbers.Real | Decimal | np.bool_):
        return float(label)
    try:
        return float(label) if "_" not in label else None
    except (TypeError, ValueError):
        return None


def _not_numbers(series: pd.Series, labels: Labels, bad: list[bool], advice: str = "") -> DataError:
    rows = np.array([*bad, False])[labels.codes]
    culprits = [str(level) for level, wrong in zip(labels.levels, bad, strict=True) if wrong]
    if any("," in text and _LOCAL_NUMBER.fullmatch(text) for text in culprits):
        fix = "Read the file with decimal=',' or thousands=',', whichever the comma is."
    elif all(bad) and len(bad) == 2:
        fix = (
            f"For an outcome with two labels, write a condition: {series.name} == {culprits[1]!r}."
        )
    else:
        fix = "Correct it, or read the file with na_values= if it marks a missing value."
    found = name_rows(series.index, rows, labels.values())
    return DataError(f"Column {series.name!r} should hold numbers but has {found}. {fix}{advice}")


def _plain_numbers(series: pd.Series) -> np.ndarray | None:
    """The values, if the dtype or the objects are numbers or booleans."""
    kind = series.dtype.kind
    if kind in "mMc":
        raise DataError(
            f"Column {series.name!r} has dtype {series.dtype}. Convert it to real numbers: a "
            "duration becomes days when divided by pd.Timedelta(days=1)."
        )
    if series.dtype == object:
        inferred = pd.api.types.infer_dtype(series, skipna=True)
        kinds = {"boolean": "b", "integer": "i", "floating": "f", "mixed-integer-float": "f"}
        kind = {**kinds, "decimal": "f", "empty": "f"}.get(inferred, kind)
    if kind not in "biuf":
        return None
    if kind == "f" or series.hasnans:
        return series.to_numpy(np.float64, na_value=np.nan)
    return series.to_numpy(bool if kind == "b" else np.int64)


def as_numbers(series: pd.Series) -> Floats:
    """A column that can only be numeric, such as a response. Numbers stored as text are read."""
    values = _plain_numbers(series)
    if values is not None:
        return values.astype(np.float64)
    labels = as_labels(series)[:]
    parsed = [_TRUTH.get(str(level).lower(), _number(level)) for level in labels.levels]
    if None in parsed:
        raise _not_numbers(series, labels, [value is None for value in parsed])
    return np.array([*parsed, np.nan])[labels.codes]


def as_stored(series: pd.Series) -> Column:
    """Numbers if they are stored as numbers, and otherwise labels."""
    if series.dtype.kind == "b" or pd.api.types.infer_dtype(series, skipna=True) == "boolean":
        return as_labels(series) if series.hasnans else series.to_numpy(bool)
    values = _plain_numbers(series)
    return as_labels(series) if values is None else values


def as_covariate(series: pd.Series) -> Column:
    """Like `as_stored`, but text that may have been meant as numbers is never made a factor."""
    column = as_stored(series)
    if not isinstance(column, Labels) or isinstance(series.dtype, pd.CategoricalDtype):
        return column
    text = [level for level in column.levels if isinstance(level, str)]
    is_number = [_number(level) is not None for level in text]
    numeric = [a or bool(_LOCAL_NUMBER.fullmatch(b)) for a, b in zip(is_number, text, strict=True)]
    as_factor = f" If the column is a factor, write C({series.name}) in the formula."
    if len(text) > 10 and not any(numeric) and all(map(_WITH_UNIT.fullmatch, text)):
        raise DataError(
            f"Column {series.name!r} holds numbers with units ({listing(text)}). If it is a "
            f"covariate, take the units out.{as_factor}"
        )
    if not any(numeric):
        return column
    marks = sum(level.lower() in _MISSING_MARKS for level in text)
    rows = np.array([*numeric, False])[column.codes].sum()
    mostly = 2 * rows > (column.codes >= 0).sum() or 2 * sum(numeric) > len(text)
    if not mostly and sum(numeric) + marks < len(text):
        return column
    if all(is_number):
        raise DataError(
            f"Column {series.name!r} holds numbers stored as text ({listing(text)}). If it is a "
            f"covariate, convert it with pd.to_numeric.{as_factor}"
        )
    raise _not_numbers(series, column, [not flag for flag in is_number], as_factor)
