"""How many quadrature points a likelihood needs."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.estimation.problem import Problem
from sm_combined.likelihood.base import Evaluation

PSEUDO_METHODS = ("rspl", "mspl", "rmpl", "mmpl")
_LADDER = (3, 5, 7, 9, 11, 15, 21, 31, 45, 67, 101, 151, 225, 341, 511, 767, 1151, 1727, 2591)
_NLMIXED_LADDER = (1, 3, 5, 7, 9, 11, 21, 31)
# Costs are rows times nodes. Below the first, the overhead of a call is most of its time.
_CHEAP, _SENSIBLE = 3e4, 1e8
_MOST_NODES = 2e4
#: A group is integrated in one piece, which takes up to 150 bytes for each row and node.
MOST_GROUP_CELLS = 2e7


@dataclass(frozen=True)
class Rule:
    """How to estimate.

    ``method`` is "auto", "quad" or "ep" for the likelihood of counts and times, "reml" or "ml" for
    a linear model, one of `PSEUDO_METHODS`, or "moments". Laplace's method is "quad" with one
    point. Without ``points`` there are as many as it takes, but "auto" keeps to a budget.

    ``reml`` says whether the likelihood of counts, times or proportions is adjusted for the fixed
    effects. It can be "auto" in a request, and never is in the rule that a fit keeps.
    """

    method: str = "auto"
    points: int | None = None
    nobound: bool = False
    residual_scale: bool = False
    reml: bool | str = False

    @property
    def has_likelihood(self) -> bool:
        return self.method not in (*PSEUDO_METHODS, "moments")


class Choice(NamedTuple):
    """A number of points, and the estimated distance from the integral; NaN if not estimated."""

    points: int
    error: float


def accuracy_goal(value: float) -> float:
    """How far the default log-likelihood may be from the integral."""
    return max(1e-4, 1e-8 * abs(value))


def fits_in_memory(problem: Problem, points: int) -> bool:
    """Whether the largest group can be integrated with this many points."""
    likelihood = problem.likelihood
    nodes = float(points) ** likelihood.dimensions
    return points == 1 or likelihood.largest_group * nodes <= MOST_GROUP_CELLS


def quadrature_rule(problem: Problem, method: str, points: int | None) -> Rule:
    """The rule of integration that ``fit``'s arguments ask for."""
    if points is not None and not (isinstance(points, int | np.integer) and 1 <= points <= 5000):
        raise ValueError(
            f"n_points must be a whole number from 1 to 5000, or 'nlmixed', not {points!r}."
        )
    if method == "laplace" and points not in (None, 1):
        raise ValueError(f"Laplace's method has one point. For {points}, pass method='quad'.")
    if method == "ep" and points is not None:
        raise ValueError("Expectation propagation takes no n_points.")
    if method in ("laplace", "ep") or points == 1:
        return Rule("ep") if method == "ep" else Rule("quad", 1)
    if problem.design.terms and not problem.likelihood.dimensions and (points or method == "quad"):
        raise ValueError(
            "Quadrature needs one grouping factor, or two nested random intercepts, without "
            "relationships. For this model leave the method at 'auto', or pass 'laplace' or 'ep'."
        )
    least = points or (3 if method == "quad" else 1)
    if not fits_in_memory(problem, least):
        likelihood = problem.likelihood
        raise ValueError(
            f"{least} points for each of {likelihood.dimensions} effects, on a group of "
            f"{likelihood.largest_group} rows, pass the limit of {MOST_GROUP_CELLS:.0e} rows times "
            "nodes. Use fewer points, or method='laplace'."
        )
    return Rule("quad" if points or method == "quad" else "auto", points and int(points))


def nlmixed_points(problem: Problem, point: Floats) -> int:
    """NLMIXED's choice: at the start, the smaller of the first two counts that agree to 1e-4."""
    counts = [n for n in _NLMIXED_LADDER if fits_in_memory(problem, n)]
    last = problem.values(point, 1)
    for points, following in pairwise(counts):
        found = problem.values(point, following, last)
        if abs(found.value - last.value) < 1e-4 * abs(last.value):
            return points
        last = found
    raise ValueError(
        f"NLMIXED's rule finds no number of points up to {counts[-1]} at these starting values, "
        "and SAS would stop too. Give other start_params, or leave out n_points."
    )


def _cost(problem: Problem, points: int) -> float:
    likelihood = problem.likelihood
    return problem.n_rows * float(points) ** likelihood.dimensions * likelihood.dearness


def _ladder(problem: Problem, rule: Rule, slack: float = 1.0) -> list[int]:
    dimensions, limit = problem.likelihood.dimensions, np.inf
    if rule.method == "auto" and dimensions > 1:
        limit = slack * min(_SENSIBLE, _MOST_NODES * problem.n_rows)
    return [n for n in _LADDER if fits_in_memory(problem, n) and _cost(problem, n) <= limit]


def is_costly(problem: Problem, points: int) -> bool:
    """Whether a rule has so many nodes that a shorter one should do what it can."""
    return problem.likelihood.dimensions > 2 and _cost(problem, points) > 10 * _CHEAP


def is_large(problem: Problem) -> bool:
    """Whether it pays to approach the optimum by Laplace's method first."""
    return _cost(problem, 5) > _CHEAP


def first_points(problem: Problem, rule: Rule) -> int:
    """The number of points with which to set out."""
    if not problem.likelihood.dimensions or is_large(problem):
        return 1
    return rule.points or max(n for n in (5, 7, 9) if _cost(problem, n) <= _CHEAP)


def choose_points(
    problem: Problem, rule: Rule, point: Floats, near: Evaluation | None = None, known: int = 0
) -> Choice:
    """The first rung of the ladder that the following ones agree with.

    If ``near`` is the evaluation at this very point by ``known`` points, the search starts there.
    """
    if not problem.design.terms or problem.is_linear:
        return Choice(1, 0.0)
    if rule.points is not None or not problem.likelihood.dimensions:
        return Choice(rule.points or 1, np.nan)
    if not point[problem.coordinates.random].any():
        return Choice(max(known, 1), 0.0)
    # A rung that only checks another needs no derivatives, so it may be dearer.
    ladder, affordable = _ladder(problem, rule, slack=4.0), _ladder(problem, rule)
    if len(ladder) < 2 or not affordable:
        return Choice(max(affordable, default=1), np.inf)
    rungs = [n for n in ladder if n >= min(known, ladder[-2], affordable[-1])]
    found = {} if near is None else {known: near}

    def values(points: int) -> Floats:
        if points not in found:
            found[points] = problem.values(point, points, next(iter(found.values()), None))
        return found[points].values

    def distance(points: int, other: int) -> float:
        # By group, so that errors of opposite signs cannot hide each other.
        with np.errstate(invalid="ignore"):
            return float(abs(values(points) - values(other)).sum())

    for position, points in enumerate(rungs[:-1]):
        error = distance(points, rungs[position + 1])
        goal = accuracy_goal(found[points].value) / 3 + problem.rounding_error
        if not np.isfinite(error):
            return Choice(points, np.inf)
        # Errors change sign along the ladder, so two rungs can agree by chance.
        doubtful = 1e-2 * goal < error <= goal and (points > 7 or not is_large(problem))
        if doubtful and position + 2 < len(rungs):
            error = max(error, distance(points, rungs[position + 2]))
        if error <= goal or points == affordable[-1]:
            return Choice(points, error)
    return Choice(rungs[-1], error)
