"""Predictions and simulations for fitted or new rows."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from sm_combined.arrays import Floats
from sm_combined.design.design import Rows
from sm_combined.errors import NotEstimableError
from sm_combined.estimation.fit import Fit
from sm_combined.families.base import Response
from sm_combined.families.times import Exponential

EFFECTS = ("conditional", "typical", "population")
QUANTITIES = ("mean", "linear", "variance", "survival", "quantile")


def choose(name: str, value: object, options: tuple[object, ...]) -> None:
    """Refuse an argument that is not one of its options."""
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; not {value!r}.")


def _predictor(fit: Fit, rows: Rows, effects: str) -> tuple[Floats, Floats]:
    """The known part of each row's predictor, and the variance of the part to average over."""
    eta = fit.conditional_part(rows) if effects == "conditional" else fit.fixed_part(rows)
    return eta, fit.variances(rows).sum(axis=0) if effects == "population" else np.zeros(eta.size)


def _grid(which: str, times: Any, q: Any) -> tuple[Any, Floats]:
    """The argument of a survival curve or a quantile, as given and as an array."""
    given = times if which == "survival" else 0.5 if q is None else q
    if given is None:
        raise ValueError("which='survival' needs times=, the times at which to give it.")
    grid = np.atleast_1d(np.asarray(given, dtype=float))
    if which == "survival" and not (grid.ndim == 1 and (grid >= 0).all()):
        raise ValueError("times= must be a number or a list of numbers, none of them negative.")
    if which == "quantile" and not (grid.ndim == 1 and ((grid > 0) & (grid < 1)).all()):
        raise ValueError("q= must be a number or a list of numbers, between 0 and 1.")
    return given, grid


def on_all_rows(rows: Rows, values: np.ndarray) -> np.ndarray:
    """The values of the complete rows, with NaN put in for the others."""
    if rows.complete.all():
        return values
    full = np.full((rows.complete.size, *values.shape[1:]), np.nan)
    full[rows.complete] = values
    return full


def predict(
    fit: Fit, rows: Rows, which: str, effects: str, times: Any = None, q: Any = None
) -> pd.Series | pd.DataFrame:
    """A value for each row, or a column of them for each of several times or shares."""
    choose("which", which, QUANTITIES)
    if (times is not None and which != "survival") or (q is not None and which != "quantile"):
        raise ValueError("times= goes with which='survival', and q= with which='quantile'.")
    family, shapes, label = fit.family, fit.shapes_at(rows), f"{effects} {which}"
    eta, s = _predictor(fit, rows, effects)
    if which in ("survival", "quantile"):
        if not isinstance(family, Exponential):
            raise ValueError(f"which={which!r} is for models of times.")
        fit.require_distribution("survival curves or quantiles")
        given, grid = _grid(which, times, q)
        values = getattr(family, which)(grid, eta, s, shapes)
        if np.ndim(given):
            columns = pd.Index(np.asarray(given), name=label)
            return pd.DataFrame(on_all_rows(rows, values), rows.index, columns)
        values = values[:, 0]
    elif which == "linear":
        values = eta
    else:
        values = getattr(family, which)(eta, s, shapes)
    return pd.Series(on_all_rows(rows, values), rows.index, name=label)


def simulate(
    fit: Fit, rows: Rows, like: Response | None, effects: str, count: int, seed: Any
) -> np.ndarray:
    """New outcomes, as (rows, count). Under "population" every group gets new effects."""
    if fit.optimum.failure is not None and fit.problem.separation is None:
        raise NotEstimableError(f"There is no fitted model to simulate from. {fit.optimum.failure}")
    fit.require_distribution("simulations")
    rng = np.random.default_rng(seed)
    eta = np.tile(_predictor(fit, rows, effects)[0], (count, 1))
    if effects == "population":
        for term, loading, codes in zip(
            fit.design.terms, fit.loadings(rows), rows.codes, strict=True
        ):
            levels = len(term.levels) if term.relationship else codes.max(initial=0) + 1
            drawn = rng.standard_normal((loading.shape[1], count, levels))
            if term.relationship:
                drawn = term.relationship.root_times(drawn.reshape(-1, levels).T).T.reshape(
                    drawn.shape
                )
            for column, values in zip(loading.T, drawn, strict=True):
                eta += column * values[:, codes]
    return on_all_rows(rows, fit.family.draw(rng, eta, fit.shapes_at(rows), like).T)
