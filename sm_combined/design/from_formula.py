"""A design from a formula and a table."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from sm_combined.arrays import Bools, Floats
from sm_combined.covariance.relationship import Relationship
from sm_combined.design.columns import (
    Column,
    Labels,
    as_labels,
    is_missing,
)
from sm_combined.design.design import (
    Design,
    complete_rows,
)
from sm_combined.design.format_1 import has_old_rules, was_linked
from sm_combined.design.formula import Bar, Formula, as_written, signed_terms
from sm_combined.design.formula_input import FormulaInput
from sm_combined.design.formula_rows import (
    FormulaEncoder,
    TermEncoding,
    formula_offset,
    read_arguments,
    variables_in,
)
from sm_combined.design.frame import (
    Frame,
    column_of,
    find_variables,
    read_column,
    unknown_column,
)
from sm_combined.design.matrices import Encoding, encode
from sm_combined.design.parents import refuse_unknown_parents
from sm_combined.design.r_syntax import canonical
from sm_combined.design.response import (
    Parts,
    read_response,
    response_expressions,
)
from sm_combined.design.sizes import check_bar_size, check_fixed_size, check_submodel_size
from sm_combined.design.submodels import Submodel, submodel
from sm_combined.design.terms import (
    RandomTerm,
    cross,
    random_term,
    read_relationships,
    require_independent,
    unknown_as_missing,
)
from sm_combined.design.trajectories import has_own_order, time_axis
from sm_combined.design.variables import Variable, as_matrix
from sm_combined.errors import FormulaError
from sm_combined.families.base import Family
from sm_combined.labels import label_key, warn_of_case_twins

# What Python's users write to fill or to flag missing values.
_ON_MISSING = re.compile(r"\b(?:fillna|isna|isnull|notna|notnull|isnan|nan_to_num)\(")


def _random_term(
    bars: list[Bar],
    frame: Frame,
    groups: Mapping[str, Labels],
    engine: str,
    related: Mapping[str, Relationship],
) -> tuple[RandomTerm, TermEncoding]:
    """One term from all the bars on a grouping, with the intercept first."""
    grouping = bars[0].grouping
    labels = cross([groups[name] for name in grouping])
    relationship = related.get(":".join(grouping))
    check = partial(check_bar_size, groups=labels, is_related=relationship is not None)
    encoded = (encode(bar.effects, frame, engine, partial(check, bar=bar)) for bar in bars)
    encodings, matrices = zip(*encoded, strict=True)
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
    term = random_term(
        ":".join(grouping),
        labels,
        np.hstack(matrices)[:, order],
        tuple(names[column] for column in order),
        tuple(map(len, blocks)),
        relationship,
    )
    return term, TermEncoding(grouping, encodings, order)


def _spreads(indicators: Floats, response: Floats) -> Floats:
    """The standard deviation at each occasion, relative to that at all."""
    sizes = indicators.sum(axis=0)
    squares = (response - indicators @ (response @ indicators / sizes)) ** 2
    ratios = squares @ indicators / sizes / max(squares.mean(), 1e-300)
    return np.sqrt(np.where(ratios > 1e-24, ratios, 1))


def _trajectory_term(
    bar: Bar,
    source: FormulaInput,
    response: Floats,
    frame: Frame,
    whole_columns: Mapping[str, Column],
    groups: Mapping[str, Labels],
    related: Mapping[str, Relationship],
) -> tuple[RandomTerm, TermEncoding]:
    """It is named by its grouping, or in full if that has other terms."""
    structure = bar.structure
    assert structure is not None
    if structure.time not in frame.columns:
        raise unknown_column(structure.time, source.data)
    twins = [other for other in source.formula.bars if set(other.grouping) == set(bar.grouping)]
    if sum(str(other.structure) == str(structure) for other in twins) > 1:
        raise FormulaError(f"{structure} is in the formula twice. Keep one.")
    is_ordered = has_own_order(source.data[structure.time])
    listed = (frame.columns if has_old_rules(frame.context) else whole_columns)[structure.time]
    axis = time_axis(structure, bar.effects, frame, listed, is_ordered)
    times = axis.times(frame.columns[structure.time], frame.index)
    design = axis.design(times)
    term = random_term(
        structure.grouping if len(twins) == 1 else str(structure),
        cross([groups[name] for name in bar.grouping]),
        design,
        axis.names,
        (len(axis.names),),
        related.get(structure.grouping),
        axis=axis,
        times=times,
        spreads=_spreads(design, response) if structure.kind == "us" else None,
    )
    return term, TermEncoding(bar.grouping, (axis,), list(range(len(axis.names))))


def _level_namer(encoding: Encoding, frame: Frame) -> Callable[[int], str]:
    """Names a row by its columns, or by its variables where those merge values of the columns."""
    names = list(dict.fromkeys(variables_in([encoding.text], frame.columns)))

    def by_columns(row: int) -> str:
        return ":".join(label_key(frame.table[name].iloc[row]) for name in names)

    def shown(variable: Variable, row: int) -> str:
        if variable.is_factor:
            return label_key(variable.value.levels[variable.value.codes[row]])
        return ":".join(f"{value:g}" for value in as_matrix(variable.value)[row])

    def by_variables(row: int) -> str:
        return ":".join(shown(variable, row) for variable in encoding.variables)

    if has_old_rules(frame.context) or all(v.text in frame.columns for v in encoding.variables):
        return by_columns
    combinations = len(frame.table[names].drop_duplicates())
    return by_columns if names and combinations <= len(encoding.names) else by_variables


def _submodel(what: str, text: str, frame: Frame, engine: str) -> tuple[Submodel | None, Encoding]:
    check = partial(check_submodel_size, rows=len(frame.index), name=what)
    encoding, matrix = encode(text, frame, engine, check)
    is_linked = was_linked(frame.context, what, encoding.names)
    label = _level_namer(encoding, frame)
    return submodel(what, matrix, encoding.names, label, is_linked), encoding


def _refuse_idle_pieces(formula: Formula, pieces: list[str], columns: Mapping[str, Column]) -> None:
    """Refuse what would not do as it does in R or in statsmodels."""
    if len(set(map(canonical, formula.offsets))) < len(formula.offsets):
        raise FormulaError("An offset is in the formula twice, which R counts once. Keep one.")
    for piece in filter(_ON_MISSING.search, pieces):
        for _, term in signed_terms(piece):
            names = variables_in([term], columns) if _ON_MISSING.search(term) else []
            for name in (name for name in names if is_missing(columns[name]).any()):
                raise FormulaError(
                    f"The rows that lack {name!r} are dropped before {term} is computed. Compute "
                    "that column before the fit."
                )


def formula_design(source: FormulaInput, family: Family, relationships: Any) -> Design:
    """Clean the columns, drop incomplete rows once, and build every matrix."""
    formula, data = source.formula, source.data
    for structure in (bar.structure for bar in formula.bars if bar.structure):
        if structure.kind != "rr" and not family.is_linear:
            raise FormulaError(
                f"{structure} is for LinearMixed. Counts, times and proportions take "
                f"rr({structure.time}|{structure.grouping})."
            )
    parts = response_expressions(formula.response, family)
    predictors = [
        formula.fixed,
        *(bar.effects for bar in formula.bars),
        *formula.submodels.values(),
    ]
    roles, _ = find_variables(
        [*parts.values(), *formula.offsets, *predictors], data, source.context
    )
    in_design = set(variables_in(predictors, roles))
    columns = {n: read_column(column_of(data, n), r, n in in_design) for n, r in roles.items()}
    if not has_old_rules(source.context):
        _refuse_idle_pieces(formula, [*formula.offsets, *predictors], columns)
    groups = {n: as_labels(column_of(data, n)) for bar in formula.bars for n in bar.grouping}
    related = read_relationships(relationships, [":".join(bar.grouping) for bar in formula.bars])
    groups = {
        name: unknown_as_missing(labels, related.get(name)) for name, labels in groups.items()
    }
    given = read_arguments(source.arguments, data)

    def lacks(piece: str) -> Bools:
        lacking = [is_missing(columns[name]) for name in variables_in([piece], roles)]
        return np.logical_or.reduce([np.zeros(len(data), bool), *lacking])

    needed = {name: columns[name] for name in variables_in([*predictors, *formula.offsets], roles)}
    missing = {name: is_missing(column) for name, column in (needed | groups | given).items()}
    missing[formula.response] = family.missing_rows({n: lacks(piece) for n, piece in parts.items()})
    complete = complete_rows(missing, data.index, source.missing)
    frame = Frame(columns, data.index, source.context).keep(complete)
    values = {name: frame.numbers(piece) for name, piece in parts.items()}
    if (empty := family.empty_rows(values)).any():
        missing[formula.response][np.flatnonzero(complete)[empty]] = True
        complete = complete_rows(missing, data.index, source.missing)
        frame = Frame(columns, data.index, source.context).keep(complete)
        values = {name: part[~empty] for name, part in values.items()}
    groups = {name: labels[complete] for name, labels in groups.items()}
    refuse_unknown_parents(groups, related)

    response = read_response(family, Parts(values, parts, frame.index))
    in_fixed = {name: frame.columns[name] for name in variables_in([formula.fixed], roles)}
    factors = {name: column for name, column in in_fixed.items() if isinstance(column, Labels)}
    for name, labels in (factors | groups).items():
        warn_of_case_twins(name, labels.levels)
    check = partial(check_fixed_size, rows=len(frame.index), bars=formula.bars, groups=groups)
    fixed, exog = encode(formula.fixed, frame, source.engine, check)
    by_grouping: dict[frozenset[str] | Bar, list[Bar]] = {}
    for bar in formula.bars:
        by_grouping.setdefault(bar if bar.structure else frozenset(bar.grouping), []).append(bar)
    random = [
        _trajectory_term(bars[0], source, response.recorded, frame, columns, groups, related)
        if bars[0].structure
        else _random_term(bars, frame, groups, source.engine, related)
        for bars in by_grouping.values()
    ]
    varying = {n: _submodel(n, text, frame, source.engine) for n, text in formula.submodels.items()}
    encodings = {name: encoding for name, (_, encoding) in varying.items()}
    offsets = [(text, frame.numbers(text)) for text in formula.offsets]
    coded = frozenset(name for name, used in roles.items() if "factor" in used)
    return Design(
        response=response,
        response_name=as_written(formula.response),
        exog=exog,
        exog_names=fixed.names,
        exog_factor=require_independent(exog, fixed.names, "fixed effects"),
        fixed_terms=fixed.terms,
        offset=formula_offset(frame, offsets, given, complete),
        terms=tuple(term for term, _ in random),
        index=frame.index,
        n_dropped=len(data) - len(frame.index),
        factors=factors,
        encoder=FormulaEncoder(
            source, frame, fixed, tuple(pair[1] for pair in random), coded, encodings, parts
        ),
        submodels={name: found for name, (found, _) in varying.items() if found},
    )
