"""Simultaneous p-values and limits for differences of means, and letters that show them."""

from __future__ import annotations

from collections.abc import Callable
from string import ascii_letters

import numpy as np
from scipy import interpolate, special
from statsmodels.stats.multitest import multipletests

from sm_combined.arrays import Bools, Floats
from sm_combined.inference.limits import critical_value, two_sided_p

ADJUSTMENTS = ("tukey", "dunnett", "bonferroni", "sidak", "holm", "scheffe", "fdr", "none")
_REACH = np.linspace(0, 12, 241)  # the values of the largest |z| at which its tail is computed
_MOST_EXACT = 12  # distinct degrees of freedom; between more, critical values are interpolated


def _normal_rule(step: float) -> tuple[Floats, Floats]:
    nodes = np.arange(-9, 9, step)
    return nodes, special.softmax(-(nodes**2) / 2)


def _range_tail(count: int) -> Floats:
    """The chance that some two of so many standard normals differ by sqrt(2) times the reach."""
    z = np.arange(-16, 8, 0.1)  # the lowest of them
    above = special.log_ndtr(-z)
    beyond = np.exp(special.log_ndtr(-z - np.sqrt(2) * _REACH[:, None]) - above).clip(0, 1 - 1e-16)
    return -np.expm1((count - 1) * np.log1p(-beyond)) @ special.softmax(
        (count - 1) * above - z**2 / 2
    )


def _control_tail(correlation: Floats) -> Floats:
    """The chance that some |z| passes the reach, by Hsu's (1992) one-factor correlation.

    That form is exact when the means are independent, or equally correlated.
    """
    between = correlation - np.eye(len(correlation))
    loadings = np.full(len(between), np.sqrt(0.5))
    for _ in range(200 * (len(between) > 1)):
        fitted = between @ loadings / (loadings @ loadings - loadings**2).clip(1e-12)
        loadings = (loadings + fitted).clip(-1.998, 1.998) / 2
    z, weights = _normal_rule(0.25 * np.sqrt(1 - abs(loadings).max() ** 2))
    inside = np.zeros((_REACH.size, z.size))
    for loading, times in zip(*np.unique(loadings.round(6), return_counts=True), strict=True):
        outside = sum(
            special.ndtr((sign * loading * z - _REACH[:, None]) / np.sqrt(1 - loading**2))
            for sign in (1, -1)
        )
        inside += times * np.log1p(-np.minimum(outside, 1 - 1e-16))
    return -np.expm1(inside) @ weights


def _studentised(tail: Floats) -> Callable[[Floats, Floats], Floats]:
    """From the tail of the largest |z| to that of the largest |t|, by a trapezoid rule."""
    fine = np.linspace(0, _REACH[-1], 24001)
    table = np.exp(interpolate.CubicSpline(_REACH, np.log(tail))(fine)).clip(0, 1)
    rises = np.append(np.diff(table), 0)

    def p_values(t: Floats, df: Floats) -> Floats:
        df = np.minimum(df, 1e10)
        width = 1 / np.sqrt(2 * df)  # of log s
        widest, total, mass = width.max(), np.zeros(t.shape), np.zeros(df.shape)
        for node in np.arange(-7 - 50 * widest, 7, min(0.7, 0.06 / widest)):
            u = node * width
            weight = np.exp(df * (u - np.expm1(2 * u) / 2))
            place = np.minimum(abs(t) * (np.exp(u) / fine[1]), fine.size - 1)
            below = place.astype(np.intp)
            total += weight * (table[below] + (place - below) * rises[below])
            mass += weight
        return total / mass

    return p_values


def _critical(
    p_values: Callable[[Floats, Floats], Floats], alpha: float, df: Floats, count: int
) -> Floats:
    """Narrow the root down, from between the plain and Bonferroni's critical values."""
    knots = np.unique(1 / df)
    if knots.size > _MOST_EXACT:
        knots = np.linspace(knots[0], knots[-1], _MOST_EXACT)
    with np.errstate(divide="ignore"):
        own = 1 / knots
    low, high = (np.log(critical_value(level, own)) for level in (alpha, alpha / count / 2))
    for _ in range(3):
        tried, each = np.linspace(low, high, 17), np.arange(own.size)
        excess = p_values(np.exp(tried), own) - alpha
        last = (excess[1:-1] > 0).sum(axis=0)
        low, high = tried[last, each], tried[last + 1, each]
    roots = low + (high - low) * excess[last, each] / (excess[last, each] - excess[last + 1, each])
    if knots.size == 1:
        return np.full(df.size, np.exp(roots[0]))
    return np.exp(interpolate.CubicSpline(knots, roots)(1 / df))


def adjusted(
    method: str, t: Floats, df: Floats, alpha: float, means: int, correlation: Floats | None = None
) -> tuple[Floats, Floats]:
    """The p-value and the critical value of each of a family of differences among so many means.

    Stepwise methods have no limits of their own, and get Bonferroni's.
    """
    plain, count = two_sided_p(t, df), t.size
    count = means * (means - 1) // 2 if method == "tukey" else count
    if method == "none" or count == 1:
        return plain, critical_value(alpha, df)
    if method == "sidak":
        p = -np.expm1(count * np.log1p(-plain.clip(0, 1 - 1e-16)))
        return p, critical_value(-np.expm1(np.log1p(-alpha) / count), df)
    if method == "scheffe":
        rank, df = means - 1, np.minimum(df, 1e10)
        return special.fdtrc(rank, df, t**2 / rank), np.sqrt(
            rank * special.fdtri(rank, df, 1 - alpha)
        )
    if method in ("tukey", "dunnett"):
        p_values = _studentised(
            _range_tail(means) if correlation is None else _control_tail(correlation)
        )
        p = p_values(t, df[:1] if (df == df[0]).all() else df).clip(plain, count * plain)
        return p, _critical(p_values, alpha, df, count)
    p = multipletests(plain, method="fdr_bh" if method == "fdr" else method)[1]
    return p, critical_value(alpha / count, df)


def letters(alike: Bools) -> list[str]:
    """Letters for means in descending order: two share one just if they do not differ."""
    covered, groups = np.zeros(alike.shape, bool), []
    for first in range(len(alike)):
        while (left := np.flatnonzero(alike[first] & ~covered[first])).size:
            group, open_to = np.zeros(len(alike), bool), alike[first] & alike[left[-1]]
            for other in np.flatnonzero(open_to):
                if open_to[other]:
                    group[other] = True
                    open_to &= alike[other]
            covered[np.ix_(group, group)] = True
            groups.append(group)
    groups.sort(key=lambda group: (~group).tolist())
    size = len(ascii_letters)
    names = np.array([ascii_letters[i % size] + str(i // size or "") for i in range(len(groups))])
    return [("," * (len(groups) > size)).join(names[row]) for row in np.transpose(groups)]
