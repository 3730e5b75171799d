"""One local maximum: climb, add points until the integral is right, and settle on boundaries."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sm_combined.arrays import Bools, Floats
from sm_combined.estimation.newton import Effort, Halt, Quadratic, climb
from sm_combined.estimation.points import choose_points, first_points, is_costly, is_large
from sm_combined.estimation.problem import Problem, State

# A short rule can flatter a large variance, so the points are reviewed this often.
_STEPS_PER_REVIEW = 15


@dataclass(frozen=True)
class Peak:
    """Where a climb ended. Coordinates on a boundary are no longer ``free``."""

    state: State
    free: Bools
    integration_error: float
    halted: bool = False


def _vanishing(problem: Problem, state: State, free: Bools) -> Bools:
    """The roots that are as good as zero, and the entries that go with them."""
    coordinates, point = problem.coordinates, state.point
    small = abs(point) < 2e-2 * coordinates.scale(0 * point)
    negligible = free & small & (point**2 * abs(state.hessian.diagonal()) < 1e-7)
    vanishing = negligible & coordinates.is_root
    for span in (span for span in coordinates.spans if span.term.covariance.is_bounded):
        zero = (vanishing | (point == 0))[span.at]
        vanishing[span.at] |= free[span.at] & span.term.covariance.idle(zero, negligible[span.at])
    return vanishing


def _settle(problem: Problem, state: State, free: Bools) -> tuple[State, Bools] | None:
    """The same peak with its vanishing coordinates at zero; None if it has none."""
    vanishing = _vanishing(problem, state, free)
    if not vanishing.any():
        return None
    edge = problem.state(np.where(vanishing, 0, state.point), state.points, state, state.is_exact)
    is_level = edge.value >= state.value - 1e-6 - problem.rounding_error
    return (edge, free & ~vanishing) if is_level else None


def _saturated(problem: Problem, state: State) -> Bools:
    """The coordinates whose optimum is a limit, which they have as good as reached."""
    found = np.zeros(state.point.size, bool)
    for span in problem.coordinates.spans:
        found[span.at] = span.term.covariance.saturated(state.point[span.at])
    return found


def _patience(problem: Problem) -> int:
    """The steps to take on a guide, before turning to exact Hessians.

    Those cost a gradient for each parameter, and a trajectory can have dozens.
    """
    count = sum(len(term.parameter_names) for term in problem.design.terms if term.axis)
    return min(4 * count, 150) if problem.family.is_linear else 0


def local_maximum(
    problem: Problem,
    start: Floats,
    free: Bools,
    effort: Effort,
    halt: Halt = lambda state: False,
    points: int | None = None,
    scouting: bool = False,
    near: State | None = None,
) -> Peak:
    """Maximise over the ``free`` coordinates, giving up as soon as ``halt`` says so.

    A ``scouting`` climb wants only the height, so it stops sooner and needs no exact Hessian.
    """
    # Standard errors shrink with the data, so this is a fixed accuracy of the estimates.
    tolerance = 1e-8 if scouting else min(1e-13 * max(problem.n_rows, 100), 1e-7)
    if problem.plan.is_adjusted:  # its gradient comes in part from differences
        tolerance = max(tolerance, 1e-9)
    state = problem.state(start, points or first_points(problem), near)
    can_add_points = problem.likelihood.dimensions and problem.plan.points != 1
    # A rough stage uses fewer points than are needed, and so a loose tolerance.
    rough = 1.0 if points is None and can_add_points and is_large(problem) else 0.0
    reviewed_at, error = None, np.nan
    while state.value > -np.inf:
        stretch = Effort(min(_STEPS_PER_REVIEW, effort.allowed - effort.taken))
        state = climb(problem, state, free, rough or tolerance, stretch, halt)
        effort.taken += stretch.taken
        paused = stretch.taken == _STEPS_PER_REVIEW
        if halt(state):
            return Peak(state, free, error, halted=True)
        point, needed = state.point, state.points
        if reviewed_at is None or abs(point - reviewed_at).max() > 0.02:
            needed, error = choose_points(problem, point, state.evaluation, state.points)
            reviewed_at = point
        if rough and is_costly(problem, needed) and needed > 5 > state.points:
            state, reviewed_at, rough = problem.state(point, 5, state), None, 1e-4
        elif needed > state.points or rough:
            if rough and not paused and effort.taken < effort.allowed and free.any():
                model = Quadratic(problem, state, free)
                point = point + model.is_concave * model.step(0.1)[0]
            state, rough = problem.state(point, needed, state), 0.0
        elif not paused and (edge := _settle(problem, state, free)) is not None:
            state, free = edge
        elif not paused and (limits := free & _saturated(problem, state)).any():
            free = free & ~limits
        elif paused and effort.taken < _patience(problem):
            continue
        elif not state.is_exact and (paused or not scouting):
            state = problem.state(point, state.points, state, exact=True)
        elif not paused:
            break
    return Peak(state, free, error)
