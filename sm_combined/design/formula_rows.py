"""Rows of a table as the matrices of a formula whose encoding is already known."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from sm_combined.arrays import Bools, Floats
from sm_combined.design.columns import (
    Column,
    Labels,
    as_new_labels,
    as_numbers,
    is_missing,
    name_rows,
)
from sm_combined.design.design import (
    Design,
    Encoder,
    NewData,
    Rows,
    needs,
    total_offset,
)
from sm_combined.design.formula import names_in
from sm_combined.design.formula_input import FormulaInput
from sm_combined.design.frame import (
    Frame,
    as_frame,
    column_of,
    per_row,
)
from sm_combined.design.matrices import Encoding
from sm_combined.design.terms import cross
from sm_combined.design.trajectories import TimeAxis
from sm_combined.design.variables import Variable, learn_numbers
from sm_combined.errors import DataError, listing


def variables_in(pieces: Iterable[str], among: Mapping[str, Any]) -> list[str]:
    """The variables that these expressions use, of those in ``among``."""
    return [name for piece in pieces for name, role in names_in(piece) if role and name in among]


def read_arguments(arguments: Mapping[str, Any], data: pd.DataFrame) -> dict[str, Floats]:
    """The offset and exposure arguments as numbers; each is a column name or an array."""
    return {
        name: as_numbers(
            column_of(data, value) if isinstance(value, str) else per_row(value, name, data.index)
        )
        for name, value in arguments.items()
    }


def formula_offset(
    frame: Frame, terms: Iterable[tuple[str, Floats]], given: Mapping[str, Floats], kept: Bools
) -> Floats:
    """The sum of the ``offset()`` terms and the arguments, on the rows that are kept."""
    total = total_offset({name: values[kept] for name, values in given.items()}, frame.index)
    for piece, values in terms:
        frame.require_finite(values, f"offset({piece})", piece)
        total += values
    return total


def _ready_made(variable: Variable, values: pd.Series) -> Column:
    if not variable.is_factor:
        return as_numbers(values)
    labels = pd.Categorical(values)
    return Labels(labels.codes, labels.categories.tolist())


@dataclass(frozen=True)
class TermEncoding:
    """The bars of one random term, and the order of their columns."""

    grouping: tuple[str, ...]
    bars: tuple[Encoding | TimeAxis, ...]
    order: list[int]

    @property
    def variables(self) -> Iterator[Variable]:
        return (v for bar in self.bars if isinstance(bar, Encoding) for v in bar.variables)

    @property
    def time_columns(self) -> list[str]:
        return [bar.column for bar in self.bars if isinstance(bar, TimeAxis)]

    def matrix(self, frame: Frame) -> Floats:
        return np.hstack([bar.matrix(frame) for bar in self.bars])[:, self.order]


@dataclass(frozen=True)
class FormulaEncoder(Encoder):
    """Encodes new rows as the fitted ones were."""

    source: FormulaInput
    fitted: Frame
    fixed: Encoding
    random: tuple[TermEncoding, ...]
    coded_numbers: frozenset[str]  # numeric columns that are also used as factors
    submodels: dict[str, Encoding]
    response: dict[str, str]

    def variables(self, name: str) -> set[str]:
        return set(variables_in([re.sub(r"\[.*?\](?=:|$)", "", name)], self.fitted.columns))

    def columns(self, given: Iterable[Any]) -> set[Any]:
        arguments = (getattr(value, "name", value) for value in self.source.arguments.values())
        return set(given) & {*self.source.data.columns, *arguments}

    def fitted_table(self) -> pd.DataFrame:
        return self.fitted.table

    def _column(self, name: str, data: pd.DataFrame, is_coded: bool = True) -> Column:
        series, fitted = column_of(data, name), self.fitted.columns[name]
        if isinstance(fitted, Labels):
            levels = fitted.levels
        elif fitted.dtype == bool:
            return self._flags(series)
        elif is_coded and name in self.coded_numbers:
            levels = np.unique(fitted).tolist()
        else:
            return as_numbers(series)
        labels = as_new_labels(series, self.source.data[name])
        codes = labels.positions_in(levels)
        unseen = (codes < 0) & (labels.codes >= 0)
        if unseen.any():
            raise DataError(
                f"Column {name!r} has {name_rows(data.index, unseen, labels.values())}, which the "
                f"fit has not seen. Its levels are {listing(levels)}."
            )
        return replace(fitted, codes=codes) if isinstance(fitted, Labels) else as_numbers(series)

    @staticmethod
    def _flags(series: pd.Series) -> Labels:
        values = as_numbers(series)
        if (bad := (values != 0) & (values != 1) & ~np.isnan(values)).any():
            found = name_rows(series.index, bad, values)
            raise DataError(f"Column {series.name!r} should be True or False but has {found}.")
        return Labels(np.nan_to_num(values, nan=-1).astype(np.intp), [False, True])

    def _arguments(self, new: NewData, data: pd.DataFrame) -> dict[str, Floats]:
        given = {name: value for name, value in new.arguments.items() if value is not None}
        if extra := given.keys() - {"offset", "exposure"}:
            raise ValueError(f"With a formula, {extra.pop()} comes from the columns of the rows.")
        if not new.with_offset:
            return {}
        for name, value in self.source.arguments.items():
            column = value if isinstance(value, str) else value.name
            if name not in given and column not in data.columns:
                raise needs(name, f", or the column {column!r}" if column is not None else "")
            given.setdefault(name, column)
        return read_arguments(given, data)

    @cached_property
    def _offsets(self) -> list[Variable]:
        return [learn_numbers(text, self.fitted) for text in self.source.formula.offsets]

    def _columns_for(
        self, variables: Iterable[Variable], data: pd.DataFrame, is_coded: bool
    ) -> dict[str, Column]:
        """What these variables need. A grid of means supplies the factors that a formula makes."""
        columns: dict[str, Column] = {}
        for variable in variables:
            if variable.name in data.columns and variable.is_made:
                columns[variable.name] = _ready_made(variable, column_of(data, variable.name))
                continue
            for name in (name for name in variable.inputs if name not in columns):
                columns[name] = self._column(name, data, is_coded)
        return columns

    def rows(self, design: Design, new: NewData) -> Rows:
        data, random = as_frame(new.exog), self.random[: len(design.terms)]
        # The variances along a trajectory can be had from its times alone.
        with_fixed = new.with_fixed or not any(term.axis for term in design.terms)
        wanted = {n: self.submodels[n] for n in new.submodels if n in design.submodels}
        varying = random if new.with_random else ()
        variables = list(self.fixed.variables) if with_fixed else []
        variables += self._offsets if new.with_offset else []
        variables += [variable for term in varying for variable in term.variables]
        variables += [variable for encoding in wanted.values() for variable in encoding.variables]
        columns = self._columns_for(variables, data, with_fixed)
        for name in (name for term in varying for name in term.time_columns):
            columns[name] = self._column(name, data, with_fixed)
        groups = {}
        grouped = [term for t, term in enumerate(random) if new.needs_groups(t)]
        for name in (name for term in grouped for name in term.grouping):
            if name not in data.columns:
                raise DataError(
                    f"The rows lack the grouping {name!r}. Add that column, or choose effects= "
                    "that need none: 'typical', or for predict() also 'population'."
                )
            groups[name] = as_new_labels(column_of(data, name), self.source.data[name])
        given = self._arguments(new, data)
        complete = np.ones(len(data), bool)
        for column in (*columns.values(), *groups.values(), *given.values()):
            complete &= ~is_missing(column)
        frame = Frame(columns, data.index, self.fitted.context).pick(complete)
        codes = [np.empty(0, np.intp)] * len(random)
        for t in filter(new.needs_groups, range(len(random))):
            labels = cross([groups[name][complete] for name in random[t].grouping])
            codes[t] = new.codes(design.terms[t], labels, frame.index)
        offsets = [(v.text, v.numbers(frame)) for v in self._offsets] if new.with_offset else []
        offset = formula_offset(frame, offsets, given, complete)
        designs = tuple(
            term.matrix(frame) if new.with_random else np.zeros((offset.size, len(fitted.effects)))
            for term, fitted in zip(random, design.terms, strict=True)
        )
        matrices = {
            name: design.submodels[name].encode(encoding.matrix(frame), frame.index)
            for name, encoding in wanted.items()
        }
        exog = (
            self.fixed.matrix(frame)
            if with_fixed
            else np.zeros((offset.size, len(self.fixed.names)))
        )
        return Rows(data.index, complete, exog, offset, designs, tuple(codes), matrices)

    def trials(self, data: Any) -> Any:
        data, names = as_frame(data), variables_in(self.response.values(), self.fitted.columns)
        if not set(names) <= set(data.columns):
            return super().trials(data)
        frame = Frame(
            {name: self._column(name, data) for name in names}, data.index, self.fitted.context
        )
        parts = (learn_numbers(text, self.fitted) for text in self.response.values())
        return sum(part.numbers(frame) for part in parts)
