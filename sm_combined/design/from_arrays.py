"""A design from statsmodels' array arguments."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sm_combined.arrays import Floats
from sm_combined.design.columns import (
    Column,
    Labels,
    as_labels,
    as_numbers,
    is_missing,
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
from sm_combined.design.frame import Frame, per_row
from sm_combined.design.parents import refuse_unknown_parents
from sm_combined.design.response import Parts, read_response
from sm_combined.design.submodels import Submodel, submodel
from sm_combined.design.terms import (
    cross,
    random_term,
    read_relationships,
    require_independent,
    unknown_as_missing,
)
from sm_combined.errors import DataError, listing
from sm_combined.families.base import Family
from sm_combined.frames import is_polars, to_pandas
from sm_combined.labels import label_key, warn_of_case_twins
from sm_combined.memory import require_memory

# A design is held as columns, as a matrix, and once more to factorise it.
_BYTES_PER_CELL = 24


def _row_index(arrays: list[Any]) -> pd.Index:
    """The index of the first pandas argument, or else positions."""
    labelled = (array.index for array in arrays if isinstance(array, pd.Series | pd.DataFrame))
    return next(labelled, pd.RangeIndex(len(arrays[0])))


def _columns(values: Any, what: str, index: pd.Index, prefix: str = "x") -> dict[str, Floats]:
    """The numeric columns of a matrix argument, under statsmodels' names if it has none."""
    values = to_pandas(values).set_axis(index) if is_polars(values) else values
    if isinstance(values, pd.Series):
        values = values.to_frame(values.name if values.name is not None else f"{prefix}1")
    if isinstance(values, pd.DataFrame):
        if values.columns.has_duplicates:
            twice = values.columns[values.columns.duplicated()]
            raise DataError(f"{what} has more than one column named {listing(twice)}.")
        return {str(n): as_numbers(per_row(c, what, index).rename(n)) for n, c in values.items()}
    values = np.asarray(values)
    if values.ndim not in (1, 2):
        raise DataError(f"{what} must have one or two dimensions, not {values.ndim}.")
    columns: dict[str, Floats] = {}
    for position, column in enumerate(values.T if values.ndim == 2 else [values]):
        numbers = as_numbers(per_row(column, what, index).rename(f"{what}[:, {position}]"))
        if "const" not in columns and (numbers[~np.isnan(numbers)] == 1).all():
            columns["const"] = numbers
        else:
            columns[f"{prefix}{position + 1 - ('const' in columns)}"] = numbers
    return columns


def _matrix(columns: Mapping[str, Floats], kept: np.ndarray, index: pd.Index) -> Floats:
    matrix, frame = np.empty((kept.sum(), len(columns))), Frame({}, index[kept], {})
    for position, (name, column) in enumerate(columns.items()):
        matrix[:, position] = column = column[kept]
        frame.require_finite(column, f"The column {name!r}")
    return matrix


def _groupings(groups: Any, index: pd.Index) -> dict[str, Labels]:
    """One grouping, or one for each column of a table, dict or matrix."""
    if groups is None:
        return {}
    if is_polars(groups):
        groups = to_pandas(groups).set_axis(index)
    if isinstance(groups, pd.DataFrame | Mapping):
        columns = {str(name): column for name, column in groups.items()}
    elif np.ndim(groups) == 2 and np.shape(groups)[1] > 1:
        columns = {f"group{i}": column for i, column in enumerate(np.asarray(groups).T, 1)}
    else:
        columns = {str(getattr(groups, "name", None) or "group"): groups}
    return {name: as_labels(per_row(column, name, index)) for name, column in columns.items()}


def _numbers(
    arguments: Mapping[str, Any], names: tuple[str, ...], index: pd.Index
) -> dict[str, Floats]:
    given = (name for name in names if arguments.get(name) is not None)
    return {name: as_numbers(per_row(arguments[name], name, index)) for name in given}


@dataclass(frozen=True)
class ArrayEncoder(Encoder):
    """Takes new rows as the same arrays that the constructor had."""

    given: frozenset[str]
    labelled: bool  # whether exog had column names

    def variables(self, name: str) -> set[str]:
        return {name} - {"const", "Intercept"}

    def fitted_table(self) -> pd.DataFrame:
        raise TypeError("This needs a model that was built from a formula.")

    def _as_fitted(
        self, values: Any, names: tuple[str, ...], what: str, index: pd.Index
    ) -> dict[str, Floats]:
        if isinstance(values, pd.DataFrame):
            by_name = values.rename(columns=str)
            if set(names) <= set(by_name.columns):
                values = by_name[list(names)]
            elif self.labelled and what == "exog" and not isinstance(values.columns, pd.RangeIndex):
                raise DataError(
                    f"exog lacks the columns {listing(n for n in names if n not in by_name)}."
                )
        columns = _columns(values, what, index)
        if len(columns) != len(names):
            raise DataError(
                f"{what} needs {len(names)} columns, {listing(names)}, not {len(columns)}."
            )
        return columns

    def rows(self, design: Design, new: NewData) -> Rows:
        exog, arguments = new.exog, new.arguments
        if np.ndim(exog) == 1 and len(design.exog_names) > 1:
            exog = exog.to_frame().T if isinstance(exog, pd.Series) else np.atleast_2d(exog)
        index = _row_index([exog, *arguments.values()])
        wanted = {"offset", "exposure"} if new.with_offset else set()
        if design.terms:
            grouped = any(map(new.needs_groups, range(len(design.terms))))
            wanted |= {"exog_re", "groups"} if grouped else {"exog_re"}
        for name in sorted(wanted & self.given):
            if arguments.get(name) is None:
                raise needs(name, ", or effects='population'" if name == "groups" else "")
        fixed = self._as_fitted(exog, design.exog_names, "exog", index)
        given = _numbers(arguments, ("offset", "exposure"), index)
        random, groups = {"Intercept": np.ones(len(index))}, []
        if "exog_re" in wanted & self.given:
            random = self._as_fitted(
                arguments["exog_re"], design.terms[0].effects, "exog_re", index
            )
        if "groups" in wanted:
            found, names = _groupings(arguments["groups"], index), [t.name for t in design.terms]
            if len(found) != len(names):
                raise DataError(f"groups needs a column for each of {listing(names)}.")
            groups = (
                [found[name] for name in names] if found.keys() == set(names) else [*found.values()]
            )
        if varying := [name for name in new.submodels if name in design.submodels]:
            raise DataError(
                f"New rows need a model with a formula to say what {varying[0]} they have."
            )
        everything: list[Column] = [*fixed.values(), *random.values(), *given.values(), *groups]
        kept = ~np.logical_or.reduce([is_missing(column) for column in everything])
        return Rows(
            index,
            kept,
            exog=_matrix(fixed, kept, index),
            offset=total_offset(
                {name: values[kept] for name, values in given.items()}, index[kept]
            ),
            designs=tuple(_matrix(random, kept, index) for _ in design.terms),
            codes=tuple(
                new.codes(t, g[kept], index[kept])
                for t, g in zip(design.terms, groups, strict=False)
            ),
        )


def matrix_rows(design: Design, new: NewData) -> Rows:
    """New rows that are given as matrices, whichever way the model was built."""
    needed = {"groups"}
    if design.offset.any() and new.arguments.get("exposure") is None:
        needed.add("offset")
    if any(term.effects != ("Intercept",) for term in design.terms):
        needed.add("exog_re")
    return ArrayEncoder(frozenset(needed), labelled=False).rows(design, new)


def _submodel_columns(values: Any, what: str, index: pd.Index) -> dict[str, Floats]:
    """A design matrix, or labels for a value by level, or ``"~ 1"``."""
    if isinstance(values, str) and values.strip(" ~") != "1":
        raise DataError(f"With arrays, {what} is '~ 1', a label for each row, or a design matrix.")
    if np.ndim(values) == 2:
        return _columns(values, what, index)
    labels = as_labels(per_row(values, what, index))[:]
    require_memory(
        _BYTES_PER_CELL * len(index) * len(labels.levels),
        f"A {what} for each of {len(labels.levels):,} labels",
        "For a trend in a covariate, pass a design matrix with a column of ones.",
    )
    known = np.where(labels.codes < 0, np.nan, 1)
    return {label_key(level): known * (labels.codes == i) for i, level in enumerate(labels.levels)}


def _submodel(
    what: str, columns: dict[str, Floats], kept: np.ndarray, index: pd.Index
) -> Submodel | None:
    matrix, names = _matrix(columns, kept, index), np.array(list(columns))

    def label(row: int) -> str:
        return ":".join(names[matrix[row] != 0]) or "0"

    return submodel(what, matrix, list(columns), label)


def _response_parts(
    family: Family, endog: Any, arguments: Mapping[str, Any], index: pd.Index
) -> Parts:
    columns = _columns(endog, "endog", index)
    given = _numbers(arguments, ("status", "entry"), index)
    parts = family.array_parts(len(columns), given)
    if len(columns) != len(parts):
        raise DataError(f"endog has {len(columns)} columns, where this model takes {len(parts)}.")
    named = isinstance(endog, pd.DataFrame) or getattr(endog, "name", None) is not None
    names = dict(zip(parts, columns if named else parts if len(parts) > 1 else "y", strict=True))
    values = dict(zip(parts, columns.values(), strict=True))
    return Parts(values | given, names | {name: name for name in given}, index)


def array_design(
    family: Family,
    endog: Any,
    exog: Any,
    arguments: Mapping[str, Any],
    missing: str,
    relationships: Any,
) -> Design:
    """Check the arrays and drop incomplete rows once. No ``exog`` means an intercept alone."""
    if np.ndim(endog) == 0:
        raise DataError(f"The first argument must be a formula or the response, not {endog!r}.")
    index = _row_index([endog, exog, *arguments.values()])
    parts = _response_parts(family, endog, arguments, index)
    fixed = _columns(np.ones(len(index)) if exog is None else exog, "exog", index)
    given = _numbers(arguments, ("offset", "exposure"), index)
    groups, exog_re = arguments.get("groups"), arguments.get("exog_re")
    if groups is None and exog_re is not None:
        raise DataError("exog_re= needs groups=, to say over what its effects vary.")
    random = {"Intercept": np.ones(len(index))}
    if exog_re is not None:
        random = _columns(exog_re, "exog_re", index, "z")
    grouping = _groupings(groups, index)
    related = read_relationships(relationships, list(grouping))
    grouping = {name: unknown_as_missing(g, related.get(name)) for name, g in grouping.items()}
    varying = {
        name: _submodel_columns(arguments[name], name, index)
        for name in ("dispersion", "inflation")
        if arguments.get(name) is not None
    }

    response_name = ", ".join(parts.names[part] for part in parts.values if part not in arguments)
    lacking = {n: is_missing(c) for n, c in (fixed | given | grouping).items()}
    lacking |= {f"{what} {n}": np.isnan(c) for what, cs in varying.items() for n, c in cs.items()}
    lacking |= {f"exog_re {n}": is_missing(column) for n, column in random.items()}
    lacking[response_name] = family.missing_rows({n: np.isnan(v) for n, v in parts.values.items()})
    lacking[response_name] |= family.empty_rows(parts.values)
    kept = complete_rows(lacking, index, missing)
    values = {part: column[kept] for part, column in parts.values.items()}
    response = read_response(family, Parts(values, parts.names, index[kept]))

    grouping = {name: cross([labels[kept]]) for name, labels in grouping.items()}
    refuse_unknown_parents(grouping, related)
    terms = []
    for name, labels in grouping.items():
        warn_of_case_twins(name, labels.levels)
        effects = tuple("Intercept" if effect == "const" else effect for effect in random)
        design = _matrix(random, kept, index)
        terms.append(random_term(name, labels, design, effects, (len(effects),), related.get(name)))
    matrix, names = _matrix(fixed, kept, index), tuple(fixed)
    submodels = {what: _submodel(what, columns, kept, index) for what, columns in varying.items()}
    supplied = frozenset(name for name, value in arguments.items() if value is not None)
    return Design(
        response=response,
        response_name=response_name,
        exog=matrix,
        exog_names=names,
        exog_factor=require_independent(matrix, names, "fixed effects"),
        fixed_terms={name: slice(i, i + 1) for i, name in enumerate(names)},
        offset=total_offset({name: values[kept] for name, values in given.items()}, index[kept]),
        terms=tuple(terms),
        index=index[kept],
        n_dropped=int((~kept).sum()),
        factors={},
        encoder=ArrayEncoder(supplied, isinstance(exog, pd.DataFrame)),
        submodels={what: found for what, found in submodels.items() if found},
    )
