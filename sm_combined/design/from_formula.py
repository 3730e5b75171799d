"""A design from a formula and a table."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from sm_combined.arrays import Bools, Floats
from sm_combined.covariance.relationship import Relationship
from sm_combined.design.columns import (
    Labels,
    as_labels,
    is_missing,
)
from sm_combined.design.design import (
    Design,
    complete_rows,
)
from sm_combined.design.formula import Bar, as_written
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
from sm_combined.design.response import (
    Parts,
    missing_response,
    read_response,
    response_expressions,
    without_trials,
)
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
from sm_combined.errors import FormulaError
from sm_combined.families.base import Family
from sm_combined.families.gaussian import Gaussian
from sm_combined.labels import label_key, warn_of_case_twins


def _random_term(
    bars: list[Bar],
    frame: Frame,
    groups: Mapping[str, Labels],
    engine: str,
    related: Mapping[str, Relationship],
) -> tuple[RandomTerm, TermEncoding]:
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
    term = random_term(
        ":".join(grouping),
        cross([groups[name] for name in grouping]),
        np.hstack(matrices)[:, order],
        tuple(names[column] for column in order),
        tuple(map(len, blocks)),
        related.get(":".join(grouping)),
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
    axis = time_axis(structure, bar.effects, frame, is_ordered)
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


def _submodel(what: str, encoding: Encoding, matrix: Floats, frame: Frame) -> Submodel | None:
    names = list(dict.fromkeys(variables_in([encoding.text], frame.columns)))

    def label(row: int) -> str:
        return ":".join(label_key(frame.table[name].iloc[row]) for name in names)

    return submodel(what, matrix, encoding.names, label)


def formula_design(source: FormulaInput, family: Family, relationships: Any) -> Design:
    """Clean the columns, drop incomplete rows once, and build every matrix."""
    formula, data = source.formula, source.data
    for structure in (bar.structure for bar in formula.bars if bar.structure):
        if structure.kind != "rr" and not isinstance(family, Gaussian):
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
    missing[formula.response] = missing_response({n: lacks(piece) for n, piece in parts.items()})
    complete = complete_rows(missing, data.index, source.missing)
    frame = Frame(columns, data.index, source.context).keep(complete)
    values = {name: frame.numbers(piece) for name, piece in parts.items()}
    if "failures" in parts and (empty := without_trials(values)).any():
        missing[formula.response][np.flatnonzero(complete)[empty]] = True
        complete = complete_rows(missing, data.index, source.missing)
        frame = Frame(columns, data.index, source.context).keep(complete)
        values = {name: part[~empty] for name, part in values.items()}
    groups = {name: labels[complete] for name, labels in groups.items()}

    response = read_response(family, Parts(values, parts, frame.index))
    in_fixed = {name: frame.columns[name] for name in variables_in([formula.fixed], roles)}
    factors = {name: column for name, column in in_fixed.items() if isinstance(column, Labels)}
    for name, labels in (factors | groups).items():
        warn_of_case_twins(name, labels.levels)
    fixed, exog = encode(formula.fixed, frame, source.engine)
    by_grouping: dict[frozenset[str] | Bar, list[Bar]] = {}
    for bar in formula.bars:
        by_grouping.setdefault(bar if bar.structure else frozenset(bar.grouping), []).append(bar)
    random = [
        _trajectory_term(bars[0], source, response.recorded, frame, groups, related)
        if bars[0].structure
        else _random_term(bars, frame, groups, source.engine, related)
        for bars in by_grouping.values()
    ]
    encoded = {name: encode(text, frame, source.engine) for name, text in formula.submodels.items()}
    submodels = {name: _submodel(name, *pair, frame) for name, pair in encoded.items()}
    encodings = {name: encoding for name, (encoding, _) in encoded.items()}
    coded = frozenset(name for name, used in roles.items() if "factor" in used)
    return Design(
        response=response,
        response_name=as_written(formula.response),
        exog=exog,
        exog_names=fixed.names,
        exog_factor=require_independent(exog, fixed.names, "fixed effects"),
        fixed_terms=fixed.terms,
        offset=formula_offset(frame, formula.offsets, given, complete),
        terms=tuple(term for term, _ in random),
        index=frame.index,
        n_dropped=len(data) - len(frame.index),
        factors=factors,
        encoder=FormulaEncoder(
            source, frame, fixed, tuple(pair[1] for pair in random), coded, encodings, parts
        ),
        submodels={name: found for name, found in submodels.items() if found},
    )
