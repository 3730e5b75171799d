"""R's functions that learn from the fitted rows, and code new rows in the same way.

Each takes R's arguments, and returns the function that is applied to fitted and new rows alike.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy import interpolate

from sm_combined.arrays import Floats
from sm_combined.design.r_functions import POLYNOMIAL, Coded, as_floats, factor, is_in
from sm_combined.errors import listing
from sm_combined.labels import match_labels

Transform = Callable[..., Any]

_CUBIC = 3
# R loses all accuracy in poly() near degree 25, and no curve needs more columns than this.
_MOST_COLUMNS = 200
_MOST_LABEL_DIGITS = 12  # as in R's cut()


def _column(x: Any) -> Floats:
    values = np.asarray(as_floats(x))
    if values.ndim != 1:
        raise TypeError("it takes one column")
    if not np.isfinite(values).all():
        raise ValueError(f"its argument is not finite in {np.sum(~np.isfinite(values))} rows")
    return values


def require_count(name: str, value: Any, least: int, most: int = _MOST_COLUMNS) -> int:
    """An option that says how many columns or intervals to make."""
    if not isinstance(value, numbers.Real) or value % 1 or not least <= float(value) <= most:
        shown = "a column" if np.ndim(value) else value
        raise ValueError(f"{name} must be a whole number from {least} to {most}, not {shown}")
    return int(float(value))


def _numbered(columns: Any) -> pd.DataFrame:
    """Columns numbered from 1, as R numbers them."""
    return pd.DataFrame(columns, columns=range(1, np.shape(columns)[1] + 1))


def scale(x: Any, center: Any = True, scale: Any = True, *, ddof: int = 1) -> Transform:
    """Subtract the mean, and divide by the root mean square over ``n - ddof``."""
    values = np.asarray(as_floats(x))
    origin = values.mean(axis=0) if center is True else float(center)
    if scale is True:
        unit = np.sqrt(np.sum((values - origin) ** 2, axis=0) / (len(values) - ddof))
    else:
        unit = 1.0 if scale is False else float(scale)
    return lambda new: (as_floats(new) - origin) / unit


def poly(x: Any, degree: int = 1, *, raw: bool = False) -> Transform:
    """Polynomials that are orthonormal over the fitted rows, by the three-term recurrence."""
    values = _column(x)
    degree = require_count("degree", degree, 1)
    if raw:
        return lambda new: _numbered(_column(new)[:, None] ** np.arange(1, degree + 1))
    if degree >= (count := np.unique(values).size):
        raise ValueError(f"the degree must be below the number of distinct values, {count}")
    origin = values.mean()
    constant = 1 / np.sqrt(values.size)
    centres: list[float] = []
    norms = [0.0]

    def recur(new: Any) -> pd.DataFrame:
        """The first call, which is on the fitted rows, sets the coefficients."""
        centred = _column(new) - origin
        columns = [np.zeros(centred.size), np.full(centred.size, constant)]
        for k in range(degree):
            if k == len(centres):
                centres.append(centred @ columns[-1] ** 2)
            following = (centred - centres[k]) * columns[-1] - norms[k] * columns[-2]
            if k + 1 == len(norms):
                norms.append(float(np.linalg.norm(following)))
            columns.append(following / norms[k + 1])
        return _numbered(np.column_stack(columns[2:]))

    recur(values)
    return recur


def ns(
    x: Any,
    df: int | None = None,
    knots: Any = None,
    intercept: bool = False,
    Boundary_knots: Any = None,
) -> Transform:
    """The natural cubic spline basis of R's splines package, which is linear beyond its ends."""
    values = _column(x)
    low, high = (values.min(), values.max()) if Boundary_knots is None else sorted(Boundary_knots)
    if knots is None:
        pieces = 1 if df is None else require_count("df", df, 1 + intercept) - intercept
        inside = values[(values >= low) & (values <= high)]
        knots = np.quantile(inside, np.arange(1, pieces) / pieces)
    knots = np.sort(np.atleast_1d(knots))
    if low == high or (knots <= low).any() or (knots >= high).any():
        raise ValueError(
            f"the knots {listing(knots)} must lie strictly between {low} and {high}. Lower df, or "
            "give knots="
        )
    all_knots = np.concatenate([[low] * (_CUBIC + 1), knots, [high] * (_CUBIC + 1)])
    coefficients = np.eye(knots.size + _CUBIC + 1)[:, 0 if intercept else 1 :]
    curvatures = interpolate.BSpline(all_knots, coefficients, _CUBIC)([low, high], nu=2)
    # The combinations with no curvature at either end, by the same reflections as R's QR.
    natural = np.linalg.qr(curvatures.T, mode="complete")[0][:, 2:]
    spline = interpolate.BSpline(all_knots, coefficients @ natural, _CUBIC)

    def basis(new: Any) -> pd.DataFrame:
        at = _column(new)
        nearest = at.clip(low, high)
        return _numbered(spline(nearest) + (at - nearest)[:, None] * spline(nearest, nu=1))

    return basis


def _interval_labels(breaks: Floats, right: bool, include_lowest: bool, digits: int) -> list[str]:
    for shown in range(digits, max(digits, _MOST_LABEL_DIGITS) + 1):
        ends = [f"{end:.{shown}g}".replace("inf", "Inf") for end in breaks]
        if len(set(ends)) == len(ends):
            break
    labels = [f"({a},{b}]" if right else f"[{a},{b})" for a, b in pairwise(ends)]
    if include_lowest and right:
        labels[0] = f"[{labels[0][1:]}"
    elif include_lowest:
        labels[-1] = f"{labels[-1][:-1]}]"
    return labels


def cut(
    x: Any,
    breaks: Any,
    labels: Any = None,
    include_lowest: bool = False,
    right: bool = True,
    dig_lab: int = 3,
) -> Transform:
    """A factor of intervals, between the breaks or else that many of equal length."""
    values = _column(x)
    if np.size(breaks) == 1:
        count = require_count("breaks", np.ravel(breaks)[0], 2, values.size)
        breaks = np.linspace(values.min(), values.max(), count + 1)
        breaks[[0, -1]] += np.ptp(values) / 1000 * np.array([-1, 1])  # R's margin
    breaks = np.sort(np.asarray(breaks, float))
    if not np.diff(breaks).all():
        raise ValueError(f"the breaks {listing(breaks)} are not distinct")
    names = _interval_labels(breaks, right, include_lowest, dig_lab) if labels is None else labels

    def intervals(new: Any) -> pd.Series:
        at = _column(new)
        number = np.searchsorted(breaks, at, "left" if right else "right")
        if include_lowest:
            number[at == breaks[0]] = 1
            number[at == breaks[-1]] = breaks.size - 1
        if labels is False:
            return pd.Series(number).where((number > 0) & (number < breaks.size))
        return factor(number, np.arange(1, breaks.size), names)

    return intervals


def _factor(x: Any, levels: Any = None, labels: Any = None, *, ordered: bool = False) -> Transform:
    """Labels and ranks go with the levels of the fitted rows, whichever of them new rows have."""
    if levels is None and (labels is not None or ordered):
        levels = factor(x).cat.remove_unused_categories().cat.categories
    if ordered:
        return lambda new: Coded(factor(new, levels, labels).cat.as_ordered(), POLYNOMIAL)
    return lambda new: factor(new, levels, labels)


def _ordered(x: Any, levels: Any = None, labels: Any = None) -> Transform:
    """A factor with polynomial contrasts."""
    return _factor(x, levels, labels, ordered=True)


def relevel(x: Any, ref: Any) -> Transform:
    """Put a level first. As in R, a number is a position, counted from 1, and not a label."""
    if pd.api.types.is_numeric_dtype(x):
        raise TypeError("it needs a factor, as in relevel(factor(x), ref='2')")
    levels = factor(x).cat.categories.tolist()
    if isinstance(ref, str):
        position = match_labels([ref], levels)[0]
        if position < 0:
            raise ValueError(f"{ref!r} is not among the levels {listing(levels)}")
    else:
        position = require_count("ref", ref, 1, len(levels)) - 1
    levels.insert(0, levels.pop(position))
    return lambda new: factor(new, levels)


TRANSFORMS: dict[str, Callable[..., Transform]] = {
    "scale": scale,
    "poly": poly,
    "ns": ns,
    "cut": cut,
    "factor": _factor,
    "ordered": _ordered,
    "as_ordered": _ordered,
    "relevel": relevel,
    "_is_in": lambda x, choices: lambda new: is_in(new, choices),
}
