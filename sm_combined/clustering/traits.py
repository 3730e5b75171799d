"""The table of accessions as arrays, or what is wrong with it."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from sm_combined.arrays import Bools, Floats, Ints
from sm_combined.design.columns import (
    Labels,
    as_labels,
    as_numbers,
    is_missing,
    name_rows,
)
from sm_combined.design.frame import column_of, unknown_column
from sm_combined.errors import DataError, LabelWarning, listing
from sm_combined.labels import as_list, warn_of_case_twins

# The share of a trait's variance that the traits before it must leave unexplained.
_COLLINEAR = 1e-9
# Among fewer accessions than this, wide gaps arise by chance.
_ENOUGH_FOR_GAPS = 20


@dataclass(frozen=True)
class Traits:
    """Complete rows: those ``kept`` of the data.

    ``codes`` point into the ``levels`` of each categorical trait.
    """

    index: pd.Index
    continuous: list[Any]
    categorical: list[Any]
    values: Floats
    codes: Ints
    levels: list[list[Any]]
    kept: Bools

    @property
    def names(self) -> list[Any]:
        return [*self.continuous, *self.categorical]


def _column(data: pd.DataFrame, name: Any) -> pd.Series:
    if name not in data.columns:
        raise DataError(str(unknown_column(str(name), data)))
    return column_of(data, name)


def _measurements(series: pd.Series) -> Floats:
    try:
        return as_numbers(series)
    except DataError:
        words = series.dropna().astype(str)
        if words.str.contains(r"\d|^\W*$").any():
            raise
    raise DataError(
        f"Trait {series.name!r} holds words ({listing(words.unique())}): list it as categorical."
    )


def _complete_rows(
    data: pd.DataFrame, continuous: list[Any], categorical: list[Any], advice: str | None
) -> tuple[Bools, Floats, list[Labels]]:
    """Incomplete rows are refused with this advice, or dropped if there is none."""
    numbers = [_measurements(_column(data, name)) for name in continuous]
    labels = [as_labels(_column(data, name)) for name in categorical]
    names = [*continuous, *categorical]
    gaps = np.array([*map(is_missing, numbers), *map(is_missing, labels)])
    if len(data) and (empty := [x for x, gap in zip(names, gaps, strict=True) if gap.all()]):
        raise DataError(f"There is no value at all of {listing(empty)}.")
    if advice and gaps.any():
        first, *others = np.flatnonzero(gaps.any(axis=1))
        found = f"Trait {names[first]!r} is missing in {name_rows(data.index, gaps[first])}"
        if others:
            found += f", and there are gaps in {listing(names[i] for i in others)} too"
        raise DataError(f"{found}. {advice}")
    for name, column in zip(continuous, numbers, strict=True):
        if np.isinf(column).any():
            found = name_rows(data.index, np.isinf(column), column)
            raise DataError(f"Trait {name!r} must be finite but is {found}.")
    keep = gaps.sum(axis=0) == 0
    values = np.reshape(numbers, (len(numbers), len(data))).T[keep]
    return keep, values, [column[keep] for column in labels]


def _side_by_side(codes: list[Ints], rows: int) -> Ints:
    return np.array(codes, np.intp).reshape(len(codes), rows).T


def redundancy(covariance: Floats, names: list[Any], floor: float) -> str | None:
    """In words, the first trait that those before it leave less variance than ``floor``."""
    for k, name in enumerate(names):
        if covariance[k, k] <= floor:
            return f"{name!r} does not vary"
        slopes = np.linalg.solve(covariance[:k, :k], covariance[:k, k])
        if covariance[k, k] - slopes @ covariance[:k, k] <= floor:
            shares = np.abs(slopes) * np.sqrt(covariance.diagonal()[:k] / covariance[k, k])
            others = listing(names[i] for i in np.flatnonzero(shares > 1e-3))
            return f"{name!r} is a linear function of {others}"
    return None


def _reach(own: float, opposite: float) -> float:
    """How far from the median a value may be, if the rest extend so far on its side and opposite.

    It may go as far beyond the rest as they are wide. In a long tail, width is measured on the
    scale ``log(y + c)`` that makes the rest symmetric, where each further half of the width is
    ``own / opposite`` times as long as the one before.
    """
    if own <= opposite:
        return 2 * own + opposite
    ratio = own / opposite
    return own * (1 + ratio + ratio**2)


def wild_values(traits: Traits) -> str | None:
    """In words, the first values that are farther from the rest than the rest are wide.

    Only as many count as are too few for a covariance of their own. Skewness is allowed for.
    """
    n, p = traits.values.shape
    most = min(p, n // _ENOUGH_FOR_GAPS)
    for name, column in zip(traits.continuous, traits.values.T, strict=True):
        ordered = np.sort(column)
        low, high = ordered[most], ordered[-1 - most]
        if low == high:
            continue
        # Of the distinct values, so that a trait that is mostly 0 has a spread on both sides.
        median = np.median(np.unique(ordered[most : n - most]))
        tails = np.append(ordered[:most], ordered[n - most :])
        for value in sorted(tails, key=lambda x: max(low - x, x - high)):
            below, above = median - low, high - median
            if -_reach(below, above) <= value - median <= _reach(above, below):
                low, high = min(low, value), max(high, value)
        if (is_wild := (column < low) | (column > high)).any():
            found = name_rows(traits.index, is_wild, column)
            return f"Trait {name!r} is {found}, far from the others ({low:.4g} to {high:.4g})."
    return None


def _require_variation(traits: Traits) -> None:
    (n, p), values = traits.values.shape, traits.values
    if n < max(p + 1, 3):
        raise DataError(
            f"Only {n} accessions are complete, and {p} continuous traits need {max(p + 1, 3)}."
        )
    is_flat = np.ptp(values, axis=0) <= 1e-14 * np.abs(values).max(axis=0)
    is_constant = [*is_flat, *(len(levels) == 1 for levels in traits.levels)]
    if constant := [name for name, flag in zip(traits.names, is_constant, strict=True) if flag]:
        raise DataError(
            f"A constant trait cannot separate accessions: leave out {listing(constant)}."
        )
    scaled = (values - values.mean(axis=0)) / values.std(axis=0)
    if fault := redundancy(scaled.T @ scaled / n, traits.continuous, _COLLINEAR):
        raise DataError(f"The traits are collinear: {fault}. Leave one of them out.")
    for name, levels in zip(traits.categorical, traits.levels, strict=True):
        if len(levels) == n:
            raise DataError(
                f"Categorical trait {name!r} differs for every accession. If it names them, move "
                "it to the index with set_index; if it is measured, list it as continuous."
            )


def read_traits(data: pd.DataFrame, continuous: Any, categorical: Any, drop: bool) -> Traits:
    """The traits of a collection, fit to be clustered."""
    continuous, categorical = as_list(continuous), as_list(categorical)
    if not continuous and not categorical:
        raise ValueError("Name the traits, with continuous=[...], categorical=[...] or both.")
    if twice := [name for name, count in Counter(continuous + categorical).items() if count > 1]:
        raise DataError(f"Each trait can be listed once, but {listing(twice)} is repeated.")
    advice = "Fill the gaps, leave the trait out, or pass missing='drop' to leave those rows out."
    # A spreadsheet's blank rows are no accessions, unless the index names them.
    kept = ~(
        data.isna().all(axis=1)
        & (data.index.to_frame().isna().all(axis=1) | isinstance(data.index, pd.RangeIndex))
    ).to_numpy()
    complete, values, labels = _complete_rows(
        data[kept], continuous, categorical, None if drop else advice
    )
    kept[kept] = complete
    index, levels = data.index[kept], [column.levels for column in labels]
    for name, column in zip(categorical, labels, strict=True):
        warn_of_case_twins(name, column.levels)
    codes = _side_by_side([column.codes for column in labels], len(index))
    traits = Traits(index, continuous, categorical, values, codes, levels, kept)
    _require_variation(traits)
    return traits


def read_new(data: pd.DataFrame, known: Traits) -> Traits:
    """Other accessions, in the codes of a collection. A level that it lacks has the code -1."""
    advice = "An accession needs every trait to be classified."
    kept, values, labels = _complete_rows(data, known.continuous, known.categorical, advice)
    index = data.index
    codes = [x.positions_in(levels) for x, levels in zip(labels, known.levels, strict=True)]
    for name, column, found in zip(known.categorical, labels, codes, strict=True):
        if (found < 0).any():
            warnings.warn(
                f"Trait {name!r} has {name_rows(index, found < 0, column.values())}, which the "
                "collection does not have. Those rows are classified on their other traits.",
                LabelWarning,
                stacklevel=3,
            )
    table = _side_by_side(codes, len(index))
    return Traits(index, known.continuous, known.categorical, values, table, known.levels, kept)


def read_weights(weights: Any, names: list[Any]) -> Floats:
    """A weight for each trait, summing to 1. Traits that are not named count as 1."""
    if weights is not None and not isinstance(weights, Mapping | pd.Series):
        raise TypeError("weights must map traits to numbers, as in {'height': 2}.")
    given = {} if weights is None else dict(weights)
    if strangers := [name for name in given if name not in names]:
        raise DataError(f"weights has {listing(strangers)}; the traits are {listing(names)}.")
    for name, weight in given.items():
        if not isinstance(weight, Real) or not 0 <= float(weight) < np.inf:
            raise DataError(f"The weight of {name!r} must be a number, 0 or more; not {weight!r}.")
    values = np.array([given.get(name, 1) for name in names], float)
    if not values.any():
        raise DataError("At least one trait needs a weight above 0.")
    return values / values.sum()
