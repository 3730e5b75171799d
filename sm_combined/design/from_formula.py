"""A design from a formula and a table."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from sm_combined.arrays import Bools, Floats
from sm_combined.design.columns import (
    Column,
    Labels,
    as_labels,
    as_numbers,
    is_missing,
    name_rows,
    warn_of_case_twins,
)
from sm_combined.design.design import (
    Design,
    Encoder,
    NewData,
    Rows,
    complete_rows,
    needs,
    total_offset,
)
from sm_combined.design.formula import Bar, names_in
from sm_combined.design.formula_input import FormulaInput
from sm_combined.design.frame import (
    Frame,
    as_frame,
    column_of,
    find_variables,
    per_row,
    read_column,
)
from sm_combined.design.matrices import Encoding, encode
from sm_combined.design.response import (
    Parts,
    missing_response,
    read_response,
    response_expressions,
)
from sm_combined.design.terms import RandomTerm, cross, require_independent
from sm_combined.errors import DataError, FormulaError, listing
from sm_combined.families.base import Family


def _variables(pieces: Iterable[str], among: Mapping[str, Any]) -> list[str]:
    return [name for piece in pieces for name, role in names_in(piece) if role and name in among]


def _read_arguments(arguments: Mapping[str, Any], data: pd.DataFrame) -> dict[str, Floats]:
    return {
        name: as_numbers(
            column_of(data, value) if isinstance(value, str) else per_row(value, name, data.index)
        )
        for name, value in arguments.items()
    }


def _offset(
    frame: Frame, pieces: Iterable[str], given: Mapping[str, Floats], kept: Bools
) -> Floats:
    total = total_offset({name: values[kept] for name, values in given.items()}, frame.index)
    for piece in pieces:
        values = frame.numbers(piece)
        frame.require_finite(values, f"offset({piece})", piece)
        total += values
    return total


@dataclass(frozen=True)
class _TermEncoding:
    grouping: tuple[str, ...]
    bars: tuple[Encoding, ...]
    order: list[int]

    def matrix(self, frame: Frame) -> Floats:
        return np.hstack([bar.matrix(frame) for bar in self.bars])[:, self.order]


def _random_term(
    bars: list[Bar], frame: Frame, groups: Mapping[str, Labels], engine: str
) -> tuple[RandomTerm, _TermEncoding]:
    """One term from all the bars on a grouping, with the intercept first."""
    grouping = bars[0].grouping
    encodings, matrices = zip(*(encode(bar.effects, frame, engine) for bar in bars), strict=True)
    names: list[str] = []
    blocks: list[list[int]] = []
    for bar, encoding in zip(bars, encodings, strict=True):
        if not encoding.names:
            raise FormulaError(
                f"The random term ({bar.effects}|{':'.join(grouping)}) has no effects."
            )
        columns = list(range(len(names), len(names) + len(encoding.names)))
        blocks += [[column] for column in columns] if bar.independent else [columns]
        names += encoding.names
    blocks.sort(key=lambda block: names[block[0]] != "Intercept")
    order = [column for block in blocks for column in block]
    labels = cross([groups[name] for name in grouping])
    term = RandomTerm(
        name=":".join(grouping),
        codes=labels.codes,
        levels=labels.levels,
        design=np.hstack(matrices)[:, order],
        effects=tuple(names[column] for column in order),
        block_sizes=tuple(map(len, blocks)),
    )
    term.check()
    return term, _TermEncoding(grouping, encodings, order)


@dataclass(frozen=True)
class FormulaEncoder(Encoder):
    """Encodes new rows as the fitted ones were."""

    source: FormulaInput
    fitted: Frame
    fixed: Encoding
    random: tuple[_TermEncoding, ...]
    coded_numbers: frozenset[str]  # numeric columns that are also used as factors

    def _column(self, name: str, data: pd.DataFrame) -> Column:
        series, fitted = column_of(data, name), self.fitted.columns[name]
        if isinstance(fitted, Labels):
            levels = fitted.levels
        elif fitted.dtype == bool:
            return self._flags(series)
        elif name in self.coded_numbers:
            levels = np.unique(fitted).tolist()
        else:
            return as_numbers(series)
        labels = as_labels(series)
        codes = labels.positions_in(levels)
        unseen = (codes < 0) & (labels.codes >= 0)
        if unseen.any():
            raise DataError(
                f"Column {name!r} has {name_rows(data.index, unseen, labels.values())}, which the "
                f"fit has not seen. Its levels are {listing(levels)}."
            )
        return Labels(codes, levels) if isinstance(fitted, Labels) else as_numbers(series)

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
        return _read_arguments(given, data)

    def rows(self, design: Design, new: NewData) -> Rows:
        data, random = as_frame(new.exog), self.random[: len(design.terms)]
        offsets = self.source.formula.offsets if new.with_offset else ()
        pieces = [self.fixed.text, *offsets, *(bar.text for term in random for bar in term.bars)]
        columns = {
            name: self._column(name, data) for name in _variables(pieces, self.fitted.columns)
        }
        groups = {}
        for name in (name for term in random for name in term.grouping if new.with_groups):
            if name not in data.columns:
                raise DataError(
                    f"The rows lack the grouping {name!r}. Add that column, or choose effects= that "
                    "need none: 'typical', or for predict() also 'population'."
                )
            groups[name] = as_labels(column_of(data, name))
        given = self._arguments(new, data)
        complete = np.ones(len(data), bool)
        for column in (*columns.values(), *groups.values(), *given.values()):
            complete &= ~is_missing(column)
        kept = {
            name: replace(c, codes=c.codes[complete]) if isinstance(c, Labels) else c[complete]
            for name, c in columns.items()
        }
        frame = Frame(kept, data.index[complete], self.fitted.context)
        codes = tuple(
            new.codes(term, cross([groups[n][complete] for n in encoding.grouping]), frame.index)
            for term, encoding in zip(design.terms, random, strict=True)
            if new.with_groups
        )
        offset = _offset(frame, offsets, given, complete)
        designs = tuple(term.matrix(frame) for term in random)
        return Rows(data.index, complete, self.fixed.matrix(frame), offset, designs, codes)


def formula_design(source: FormulaInput, family: Family) -> Design:
    """Clean the columns, drop incomplete rows once, and build every matrix."""
    formula, data = source.formula, source.data
    parts = response_expressions(formula.response, family)
    predictors = [formula.fixed, *(bar.effects for bar in formula.bars)]
    roles, _ = find_variables(
        [*parts.values(), *formula.offsets, *predictors], data, source.context
    )
    in_design = set(_variables(predictors, roles))
    columns = {n: read_column(column_of(data, n), r, n in in_design) for n, r in roles.items()}
    groups = {n: as_labels(column_of(data, n)) for bar in formula.bars for n in bar.grouping}
    given = _read_arguments(source.arguments, data)

    def lacks(piece: str) -> Bools:
        lacking = [is_missing(columns[name]) for name in _variables([piece], roles)]
        return np.logical_or.reduce([np.zeros(len(data), bool), *lacking])

    needed = {name: columns[name] for name in _variables([*predictors, *formula.offsets], roles)}
    missing = {name: is_missing(column) for name, column in (needed | groups | given).items()}
    missing[formula.response] = missing_response({n: lacks(piece) for n, piece in parts.items()})
    complete = complete_rows(missing, data.index, source.missing)
    frame = Frame(columns, data.index, source.context).keep(complete)
    groups = {name: labels[complete] for name, labels in groups.items()}

    values = {name: frame.numbers(piece) for name, piece in parts.items()}
    response = read_response(family, Parts(values, parts, frame.index))
    in_fixed = {name: frame.columns[name] for name in _variables([formula.fixed], roles)}
    factors = {name: column for name, column in in_fixed.items() if isinstance(column, Labels)}
    for name, labels in (factors | groups).items():
        warn_of_case_twins(name, labels)
    fixed, exog = encode(formula.fixed, frame, source.engine)
    by_grouping: dict[frozenset[str], list[Bar]] = {}
    for bar in formula.bars:
        by_grouping.setdefault(frozenset(bar.grouping), []).append(bar)
    random = [_random_term(bars, frame, groups, source.engine) for bars in by_grouping.values()]
    coded = frozenset(name for name, used in roles.items() if "factor" in used)
    return Design(
        response=response,
        response_name=formula.response,
        exog=exog,
        exog_names=fixed.names,
        exog_factor=require_independent(exog, fixed.names, "fixed effects"),
        fixed_terms=fixed.terms,
        offset=_offset(frame, formula.offsets, given, complete),
        terms=tuple(term for term, _ in random),
        index=frame.index,
        n_dropped=len(data) - len(frame.index),
        factors=factors,
        encoder=FormulaEncoder(source, frame, fixed, tuple(pair[1] for pair in random), coded),
    )
