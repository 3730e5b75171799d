"""The ridge along which a likelihood can rise for ever, as the Weibull-gamma one does.

As the Weibull shape and the gamma variance grow in proportion, the time tends to a Pareto variable
with a sharp lower end. In small samples that limit can beat every finite point, a local maximum
included, so the ridge is walked: the gamma variance is held at ever larger values.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from sm_combined.arrays import Bools, Floats
from sm_combined.estimation.local import LocalMaximum, local_maximum
from sm_combined.estimation.newton import Effort, Halt, Quadratic
from sm_combined.estimation.points import accuracy_goal
from sm_combined.estimation.problem import Problem, State
from sm_combined.families.base import Ridge
from sm_combined.families.parameters import Role

_GAMMA_VARIANCES = 4.0 ** np.arange(1, 11)
# With a normal effect the integrand becomes a cliff, which no rule resolves beyond this.
_LAST_WITH_NORMAL_EFFECT = 256.0
#: A free climb that passes this gamma variance hands over to the walk.
ON_THE_RIDGE = 64.0
# Normal effects with this deviation on the log hazard leave the Weibull under 2% of the variance.
_LARGEST_DEVIATION = 10.0


def has_ridge(problem: Problem) -> bool:
    """Whether the model has both shapes, and each is one number."""
    return (
        problem.family.ridge is not None
        and {Role.POWER, Role.OVERDISPERSION} <= problem.coordinates.position.keys()
    )


def ridge_of(problem: Problem) -> Ridge:
    """That of a problem that has one."""
    assert problem.family.ridge is not None
    return problem.family.ridge


def _overdispersion(problem: Problem, point: Floats) -> Any:
    return problem.coordinates.shape_value(point, Role.OVERDISPERSION)


def _slide(problem: Problem, point: Floats, k: float) -> Floats:
    """The point with gamma variance k and the same mean and variance of log time."""
    coordinates = problem.coordinates
    old_mean, old_variance = ridge_of(problem).moments(_overdispersion(problem, point))
    mean, variance = ridge_of(problem).moments(k)
    stretch = np.sqrt(variance / old_variance)
    moved = stretch * point
    level = mean - stretch * old_mean + (stretch - 1) * problem.design.offset
    moved[coordinates.fixed] += problem.project(level)
    moved[coordinates.position[Role.OVERDISPERSION]] = np.sqrt(k)
    return moved


def _unresolved(peak: LocalMaximum) -> bool:
    return peak.integration_error > 3 * accuracy_goal(peak.state.value)


def _walk(problem: Problem, start: Floats, free: Bools, best: float) -> Iterator[LocalMaximum]:
    """The best point at each gamma variance, for as long as ``best`` may yet be beaten."""
    coordinates = problem.coordinates
    position, random = coordinates.position[Role.OVERDISPERSION], coordinates.random
    free = free & ~coordinates.mask(Role.OVERDISPERSION)
    # Near the limit as many rows sit on the lower end as there are coefficients, each with a gain.
    hopeless = best - 3 - 1.5 * coordinates.fixed.stop

    def out_of_reach(state: State) -> bool:
        model = Quadratic(problem, state, free)
        rise = max(state.gradient[position] * state.point[position], 0)
        return model.is_concave and state.value + 2 * (model.decrement + rise) < hopeless

    points = None
    for k in _GAMMA_VARIANCES:
        start = _slide(problem, start, k)
        if not start[random].any():
            points = 1
        elif k > _LAST_WITH_NORMAL_EFFECT:
            return
        peak = local_maximum(problem, start, free, Effort(60), out_of_reach, points, True)
        if peak.state.value == -np.inf or (_unresolved(peak) and not peak.halted):
            return
        yield peak
        if peak.halted:
            return
        start, points, free = peak.state.point, peak.state.points, peak.free


def _far_from_limit(problem: Problem, peak: LocalMaximum) -> bool:
    """Whether the sample is large, and k / (1 + k) is ten standard errors short of one."""
    position = problem.coordinates.position[Role.OVERDISPERSION]
    model = Quadratic(problem, peak.state, peak.free)
    if problem.n_rows < 500 or peak.halted or not (peak.free[position] and model.is_concave):
        return False
    root = abs(peak.state.point[position])
    return 1 + root**2 > 20 * root * np.sqrt(model.covariance()[position, position])


def _rise(problem: Problem, peak: LocalMaximum) -> float:
    """The slope of the ridge in log k."""
    position = problem.coordinates.position[Role.OVERDISPERSION]
    return float(peak.state.gradient[position] * peak.state.point[position] / 2)


def past(problem: Problem, k: float) -> Halt:
    """A test of whether a climb has passed this gamma variance."""
    return lambda state: bool(k < np.inf and np.max(_overdispersion(problem, state.point)) >= k)


def runaway(problem: Problem) -> Halt:
    """A test of whether a climb is on its way to an infinite Weibull shape.

    Normal effects with one record each can take the part of the gamma effect. The predictors are
    then left so uncertain that expectation propagation can follow no further.
    """
    family = problem.family
    limit = ON_THE_RIDGE / 4 if problem.plan.is_propagation else ON_THE_RIDGE
    on_the_ridge = past(problem, limit if family.ridge and family.overdispersion else np.inf)
    if not problem.plan.is_propagation or family.ridge is None:
        return on_the_ridge

    def is_lost(state: State) -> bool:
        if state.value == -np.inf:
            return False
        deviation = np.linalg.norm(state.point[problem.coordinates.random])
        return bool(np.median(state.evaluation.roots) > 3 or deviation > _LARGEST_DEVIATION)

    return lambda state: on_the_ridge(state) or is_lost(state)


def search_ridge(problem: Problem, peak: LocalMaximum, start: Floats) -> tuple[LocalMaximum, bool]:
    """The best of ``peak`` and the ridge, and whether that is the limit at its end."""
    if _far_from_limit(problem, peak):
        return peak, False
    is_random = np.zeros(start.size, bool)
    is_random[problem.coordinates.random] = True
    routes = [(np.where(is_random, 0, start), problem.finite & ~is_random)]
    if is_random.any():
        routes.append((start, problem.finite))
    best, height, at_limit = peak, peak.state.value, peak.halted
    for origin, free in routes:
        stops = list(_walk(problem, origin, free, height))
        rises = [_rise(problem, stop) for stop in stops]
        for stop, rise, before in zip(stops, rises, [np.inf, *rises], strict=False):
            state = stop.state
            if stop is stops[-1] and rise > -1e-6:
                # What is left to gain falls as 1/k or faster, so it is about the slope at most.
                if state.value + rise > height + 1e-4:
                    best, height, at_limit = stop, state.value + rise, True
            elif rise < 0 < before and state.value - 2 * rise > height - 1:  # a crest lies behind
                halt = past(problem, 4 * _overdispersion(problem, state.point))
                crest = local_maximum(problem, state.point, problem.finite, Effort(100), halt)
                if crest.state.value > height + 1e-6:
                    best, height = crest, crest.state.value
                    at_limit = crest.halted or _unresolved(crest)
    return best, at_limit
