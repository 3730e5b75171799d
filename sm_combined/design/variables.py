"""The variables of a formula, such as ``log(x)`` or ``C(parity > 1)``, in fitted and new rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from sm_combined.arrays import Floats, Ints
from sm_combined.design.columns import Labels, name_rows
from sm_combined.design.engines import engine_names, spelling
from sm_combined.design.evaluation import Evaluation, Memory, Reach, failure
from sm_combined.design.format_1 import has_old_rules
from sm_combined.design.formula import names_in
from sm_combined.design.frame import NUMBERS_ENGINE, Frame
from sm_combined.design.r_functions import POLYNOMIAL, Coded
from sm_combined.errors import DataError, FormulaError, listing

# Of each column, so many rows from its least value to its greatest are tried on their own.
_PROBES = 9
# Two evaluations of one row may differ by rounding, relative to the largest value of the column.
_ROUNDING = 1e-10


def as_matrix(value: Any) -> Floats:
    """The columns of a numeric variable. formulaic's splines are dicts of them."""
    if isinstance(value, Mapping):
        return np.column_stack([np.asarray(column, float) for column in value.values()])
    matrix = np.asarray(value, float)
    return matrix[:, None] if matrix.ndim == 1 else matrix


def _read(value: Any, rows: int) -> Any:
    """Labels for a factor or a condition. Numbers are left as they are, for the engine to name."""
    if isinstance(value, Coded):
        value = value.values
    if isinstance(value, list | tuple):
        value = np.asarray(value)
    shape = as_matrix(value).shape if isinstance(value, Mapping) else np.shape(value)
    if shape[:1] != (rows,):
        found = f"{shape[0]} values" if shape else "one value"
        raise ValueError(f"it gives {found}, but there are {rows} rows")
    if len(shape) > 1 or value.dtype.kind in "iuf":
        return value
    if value.dtype.kind == "b":
        codes = pd.Series(value).to_numpy(np.intp, na_value=-1)
        return Labels(codes, [False, True])
    if value.dtype.kind in "mMc":
        raise ValueError(f"it has dtype {value.dtype}, and must be real numbers or labels")
    categorical = pd.Categorical(value)
    return Labels(categorical.codes.astype(np.intp), categorical.categories.tolist())


def _codes_among(labels: Labels, levels: list[Any]) -> Ints:
    position = {level: i for i, level in enumerate(levels)}
    return np.array([*(position.get(level, -1) for level in labels.levels), -1])[labels.codes]


def _agree(whole: Any, rows: Ints | slice, part: Any) -> bool:
    """Whether ``part`` has the values that ``whole`` has in these rows."""
    if isinstance(whole, Labels) and isinstance(part, Labels):
        return np.array_equal(whole.codes[rows], _codes_among(part, whole.levels))
    if isinstance(whole, Labels) or isinstance(part, Labels):
        return False
    wanted, found = as_matrix(whole), as_matrix(part)
    tolerance = _ROUNDING * np.abs(wanted).max(axis=0, where=np.isfinite(wanted), initial=0)
    return wanted[rows].shape == found.shape and bool(
        np.isclose(found, wanted[rows], rtol=0, atol=tolerance, equal_nan=True).all()
    )


@dataclass(frozen=True, eq=False)
class Variable:
    """An expression, its ``value`` in the fitted rows, and what it learned from them."""

    text: str
    name: str
    inputs: tuple[str, ...]  # the columns that it uses
    value: Any  # Labels, or numbers in one or more columns
    fitted: Frame
    engine: str
    memory: Memory
    reach: Reach = Reach.OWN_ROW
    contrasts: Any = None
    is_condition: bool = False  # True and False, and not inside C()

    @property
    def is_factor(self) -> bool:
        return isinstance(self.value, Labels)

    @cached_property
    def width(self) -> int:
        """The number of levels of a factor, or of columns."""
        return len(self.value.levels) if self.is_factor else as_matrix(self.value).shape[1]

    @cached_property
    def is_made(self) -> bool:
        """Whether the formula sorts the rows into classes here: by a factor, or by an indicator."""
        if self.name in self.fitted.columns or not self.inputs:
            return False
        if self.is_factor:
            return True
        if self.width > 1 or np.unique(as_matrix(self.value)).size != 2:
            return False
        return len(self.fitted.table[list(self.inputs)].drop_duplicates()) > 2

    def at(self, frame: Frame) -> Any:
        """The value in new rows. A frame may hold it ready made, under its name."""
        if self.name in frame.columns:
            value: Any = frame.columns[self.name]
        elif not self.inputs:
            raise FormulaError(
                f"{self.text!r} comes from outside the data, so new rows have no value for it. "
                "Make it a column before the fit."
            )
        else:
            self._require_own_rows(frame)
            try:
                value = self._evaluate(frame.table)
            except Exception as error:
                raise DataError(failure(f"apply {self.text!r} to these rows", error)) from error
        if not self.is_factor:
            return value
        _require_levels(value, self.name, self.inputs, frame)
        codes = _codes_among(value, self.value.levels)
        if (codes < 0).any():
            raise DataError(
                f"{self.name!r} has {name_rows(frame.index, codes < 0, value.values())}, which the "
                f"fit has not seen. Its levels are {listing(self.value.levels)}."
            )
        return Labels(codes, self.value.levels)

    def numbers(self, frame: Frame) -> Floats:
        """The value in new rows of an offset or of a part of the response."""
        if frame.index.empty:
            return np.empty(0)
        if not self.inputs and np.ptp(self.value) == 0:  # such as offset(log(2))
            return np.full(len(frame.index), self.value[0])
        value = self.at(frame)
        return value.values().astype(float) if self.is_factor else as_matrix(value)[:, 0]

    def _evaluate(self, table: pd.DataFrame) -> Any:
        value = Evaluation(table, self.fitted.context, self.engine, self.memory).run(self.text)
        return _read(value, len(table))

    def _require_own_rows(self, frame: Frame) -> None:
        if self.reach == Reach.OWN_ROW:
            return
        if self.reach == Reach.OTHER_ROWS or not self._passes_probes or not self._suits(frame):
            raise FormulaError(
                f"In {self.text!r} a row's value depends on the other rows, so new rows would be "
                "coded differently. Use center(), scale(), poly(), ns() or cut(), which remember "
                "the fitted data, or compute the column before the fit."
            )

    @cached_property
    def _passes_probes(self) -> bool:
        """Whether fitted rows from the whole range of each column keep their values when alone."""
        table = self.fitted.table[list(self.inputs)]
        ranks = np.linspace(0, len(table) - 1, _PROBES).astype(int)
        columns = [self.value, *(self.fitted.columns[name] for name in self.inputs)]
        keys = [c.codes if isinstance(c, Labels) else as_matrix(c)[:, 0] for c in columns]
        try:
            for row in np.unique([np.argsort(key)[ranks] for key in keys]):
                alone = self._evaluate(table.iloc[[row]].reset_index(drop=True))
                if not _agree(self.value, np.array([row]), alone):
                    return False
        except Exception:  # it needs several rows
            return False
        return True

    def _suits(self, frame: Frame) -> bool:
        """Whether the new rows and the fitted ones leave each other's values unchanged.

        No probe can clear a function that we cannot see into, so each set of rows is checked.
        """
        old, new = (rows.table[list(self.inputs)] for rows in (self.fitted, frame))
        try:
            alone = self._evaluate(new)
        except Exception:  # reported with its cause when the rows are evaluated for use
            return True
        try:
            together = self._evaluate(pd.concat([old, new], ignore_index=True))
            backwards = self._evaluate(new[::-1].reset_index(drop=True))
        except Exception:
            return False
        return (
            _agree(together, slice(len(old)), self.value)
            and _agree(together, slice(len(old), None), alone)
            and _agree(alone, slice(None, None, -1), backwards)
        )


def _require_levels(labels: Labels, name: str, inputs: tuple[str, ...], frame: Frame) -> None:
    if (lacking := labels.codes < 0).any():
        first = np.flatnonzero(lacking)[0]
        causes = ", ".join(f"{column} = {frame.table[column].iloc[first]}" for column in inputs)
        raise DataError(
            f"{name!r} has no level in {name_rows(frame.index, lacking)} (the first has {causes}). "
            "Make its levels or breaks cover those rows, or remove them."
        )


def learn_numbers(text: str, frame: Frame) -> Variable:
    """Evaluate an offset or a part of the response, which may be a constant."""
    if _inputs(text, frame):
        return learn_variable(text, frame, NUMBERS_ENGINE)
    return Variable(text, text, (), frame.numbers(text), frame, NUMBERS_ENGINE, {})


def _inputs(text: str, frame: Frame) -> tuple[str, ...]:
    names = (name for name, role in names_in(text) if role and name in frame.columns)
    return tuple(dict.fromkeys(names))


def learn_variable(text: str, frame: Frame, engine: str) -> Variable:
    """Evaluate an expression on the fitted rows."""
    column = frame.columns.get(text)
    if isinstance(column, np.ndarray) and column.dtype != bool:
        return Variable(text, text, (text,), column, frame, engine, {})
    if isinstance(column, Labels) and not isinstance(column.levels[0], bool):
        return Variable(text, text, (text,), column, frame, engine, {})
    memory: Memory = {}
    evaluation = Evaluation(frame.table, frame.context, engine, memory)
    try:
        found = evaluation.run(text)
        value = _read(found, len(frame.index))
    except FormulaError:
        raise
    except Exception as error:
        raise FormulaError(failure(f"evaluate {text!r}", error)) from error
    name = spelling(text, engine, has_old_rules(frame.context))
    inputs = _inputs(text, frame)
    is_condition = getattr(getattr(found, "dtype", None), "kind", "") == "b"
    if isinstance(value, Labels):
        _require_levels(value, name, inputs, frame)
        value = value if is_condition else value[:]  # without unused levels, as in lme4
    contrasts = found.contrasts if isinstance(found, Coded) else None
    if contrasts is POLYNOMIAL:
        contrasts = engine_names(engine)["contr"].poly
    return Variable(
        text, name, inputs, value, frame, engine, memory, evaluation.reach, contrasts, is_condition
    )
