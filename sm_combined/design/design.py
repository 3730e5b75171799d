"""Everything numerical that a model needs from its data, and how to get the same from new rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from sm_combined.arrays import Bools, Floats, Ints
from sm_combined.design.columns import Labels, as_numbers, name_rows
from sm_combined.design.frame import per_row
from sm_combined.design.submodels import Submodel
from sm_combined.design.terms import RandomTerm
from sm_combined.errors import DataError
from sm_combined.families.base import Response


class MissingArgumentError(DataError):
    """New rows lack an offset, an exposure or trials that the fitted ones had."""


@dataclass(frozen=True)
class Rows:
    """The predictors of some rows. Arrays hold only the rows marked ``complete``."""

    index: pd.Index
    complete: Bools
    exog: Floats
    offset: Floats
    designs: tuple[Floats, ...]  # for each random term
    codes: tuple[Ints, ...]  # for each random term; empty where groups were not asked for
    submodels: Mapping[str, Floats] = field(default_factory=dict)  # the matrices asked for
    trials: Floats | None = None

    def take(self, rows: Ints) -> Rows:
        """Some of the complete rows, under new labels."""
        designs = tuple(design[rows] for design in self.designs)
        codes = tuple(own[rows] if own.size else own for own in self.codes)
        submodels = {name: matrix[rows] for name, matrix in self.submodels.items()}
        trials = None if self.trials is None else self.trials[rows]
        parts = (self.exog[rows], self.offset[rows], designs, codes, submodels, trials)
        return Rows(pd.RangeIndex(rows.size), np.ones(rows.size, bool), *parts)


@dataclass(frozen=True)
class NewData:
    """Rows that a user gives after the fit: a table, or arrays as in the constructor."""

    exog: Any
    arguments: Mapping[str, Any] = field(default_factory=dict)
    with_offset: bool = True
    submodels: tuple[str, ...] = ()  # those that are needed, if the model has them
    with_trials: bool = False
    trials: Any = None
    groups: str = "ignored"  # or "known" to the fit, or "new"
    terms: tuple[int, ...] | None = None  # those whose groups are needed, if not all
    with_random: bool = True  # False where no effect and no variance is wanted
    with_fixed: bool = True  # False where only the variances are wanted

    def needs_groups(self, term: int) -> bool:
        return self.with_groups and (self.terms is None or term in self.terms)

    @property
    def with_groups(self) -> bool:
        return self.groups != "ignored"

    def codes(self, term: RandomTerm, labels: Labels, index: pd.Index) -> Ints:
        """The codes of these rows: among the term's levels if they must be known."""
        known = self.groups == "known" or term.relationship is not None
        codes = labels.positions_in(term.levels) if known else labels.codes
        if (codes < 0).any():
            raise DataError(
                f"The grouping {term.name!r} has {name_rows(index, codes < 0, labels.values())}, "
                "which the fit has not seen. For new groups, pass effects='population' or "
                "effects='typical', or in predict() a list of the terms that are known."
            )
        return codes


class Encoder(ABC):
    """Remembers how the original data became matrices."""

    @abstractmethod
    def rows(self, design: Design, new: NewData) -> Rows:
        """The predictors of new rows."""

    def trials(self, data: Any) -> Any:
        """The trials of new rows, from their response."""
        raise MissingArgumentError(
            "The rows need trials=, since a proportion's variance depends on them."
        )

    def columns(self, given: Iterable[Any]) -> set[Any]:
        """Those of these names that new rows can have a use for."""
        return set(given)

    @abstractmethod
    def variables(self, name: str) -> set[str]:
        """The variables in a term or in one of its columns; none for the intercept."""

    @abstractmethod
    def fitted_table(self) -> pd.DataFrame:
        """The fitted rows, as `rows` takes them."""


@dataclass(frozen=True)
class Design:
    """A checked response, fixed effects of full rank, an offset and the random terms."""

    response: Response
    response_name: str
    exog: Floats
    exog_names: tuple[str, ...]
    exog_factor: Floats  # the `triangular_factor` of exog
    fixed_terms: dict[str, slice]
    offset: Floats
    terms: tuple[RandomTerm, ...]
    index: pd.Index
    n_dropped: int
    factors: dict[str, Labels]  # the fixed factors, so that a message can name a cell
    encoder: Encoder
    submodels: Mapping[str, Submodel]  # for a dispersion or an inflation that varies

    def own_rows(self) -> Rows:
        """The rows that were fitted."""
        designs, codes = (
            tuple(getattr(t, part) for t in self.terms) for part in ("design", "codes")
        )
        complete = np.ones(len(self.index), bool)
        matrices = {name: submodel.matrix for name, submodel in self.submodels.items()}
        parts = (self.exog, self.offset, designs, codes, matrices, self.response.trials)
        return Rows(self.index, complete, *parts)

    def _with_trials(self, rows: Rows, new: NewData) -> Rows:
        fitted, given = self.response.trials, new.trials
        if fitted is None or not new.with_trials:
            return rows
        if given is None and np.ptp(fitted) == 0:
            given = fitted[0]
        if given is None:
            given = self.encoder.trials(new.exog)
        trials = as_numbers(per_row(given, "trials", rows.index))[rows.complete]
        if (bad := ~(trials >= 1) | (trials % 1 != 0)).any():
            found = name_rows(rows.index[rows.complete], bad, trials)
            raise DataError(f"trials must be whole numbers from 1 up, but has {found}.")
        return replace(rows, trials=trials)

    def rows(self, new: NewData) -> Rows:
        """The rows given, or else the fitted ones."""
        if new.exog is not None:
            return self._with_trials(self.encoder.rows(self, new), new)
        if given := [
            name
            for name, value in {**new.arguments, "trials": new.trials}.items()
            if value is not None
        ]:
            raise ValueError(f"{given[0]}= describes new rows, so give those rows too.")
        return self.own_rows()


def complete_rows(missing: Mapping[str, Bools], index: pd.Index, policy: str) -> Bools:
    """The rows that lack nothing, given which lack each variable."""
    if policy not in ("drop", "raise", "none"):
        raise ValueError(f"missing must be 'drop' or 'raise', not {policy!r}.")
    lacking = {name: rows for name, rows in missing.items() if rows.any()}
    if lacking and policy != "drop":
        name, rows = next(iter(lacking.items()))
        raise DataError(
            f"{name!r} is missing in {name_rows(index, rows)}. Pass missing='drop' to leave out "
            "incomplete rows."
        )
    complete = ~np.logical_or.reduce([np.zeros(len(index), bool), *lacking.values()])
    if not complete.any():
        counts = ", ".join(f"{name!r} is missing in {rows.sum()}" for name, rows in lacking.items())
        raise DataError(f"No complete rows are left of {len(index)}{': ' * bool(counts)}{counts}.")
    return complete


def total_offset(arguments: Mapping[str, Floats], index: pd.Index) -> Floats:
    """``offset + log(exposure)``, from those of the two that are among the arguments."""
    total = np.zeros(len(index))
    for name in {"offset", "exposure"} & arguments.keys():
        values, need = arguments[name], "finite" if name == "offset" else "positive and finite"
        bad = ~np.isfinite(values) | ((values <= 0) & (name == "exposure"))
        if bad.any():
            found = name_rows(index, bad, values)
            raise DataError(f"The {name} must be {need}, but has {found}. Remove those rows.")
        total += values if name == "offset" else np.log(values)
    return total


def needs(name: str, reason: str) -> DataError:
    """The error for an argument that the fit had and new rows lack."""
    return MissingArgumentError(
        f"The model was fitted with {name}=, so new rows need {name}= too{reason}."
    )
