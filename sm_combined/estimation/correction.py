"""When Laplace's method is all that quadrature leaves, check it against expectation propagation."""

from __future__ import annotations

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.estimation.convergence import PARETO_LIMIT
from sm_combined.estimation.newton import Quadratic
from sm_combined.estimation.points import Rule
from sm_combined.estimation.problem import Problem, State
from sm_combined.estimation.search import Optimum, maximise
from sm_combined.estimation.start import starting_point
from sm_combined.likelihood.sparse import SparseLikelihood

#: Laplace's estimates stand if no shape or variance would move by more than this share of itself.
TOLERATED_SHIFT = 0.02


def _would_move(problem: Problem, corrected: Problem, optimum: Optimum) -> bool:
    """Judge by one Newton step with the corrected gradient and Laplace's curvature."""
    state, coordinates = optimum.state, problem.coordinates
    assert isinstance(corrected.likelihood, SparseLikelihood)
    gradient = corrected.likelihood.gradient(state.evaluation.params, state.evaluation)
    if gradient is None:
        return False
    gradient = gradient * coordinates.squaring_slopes(state.point)
    tilted = State(state.point, 1, state.value, gradient, state.hessian, state.evaluation)
    moved = state.point + Quadratic(problem, tilted, optimum.free).step(1.0)[0]
    before, after = coordinates.reported(state.point), coordinates.reported(moved)
    watched = coordinates.is_root | coordinates.mask("r")
    return bool((abs(after - before) > TOLERATED_SHIFT * before)[watched].any())


def integrate_and_maximise(
    problem: Problem, rule: Rule, start: Floats | None, most_steps: int, thorough: bool = True
) -> tuple[Problem, Optimum]:
    """The optimum under this rule, and the problem whose likelihood was used in the end."""
    if not problem.design.terms or rule.method == "quad":
        return problem, maximise(problem, rule, start, most_steps, thorough)
    plain = problem.using("ml")
    if rule.method == "auto" and plain.likelihood.dimensions:
        return plain, maximise(plain, rule, start, most_steps, thorough)
    optimum, corrected = (
        maximise(plain, Rule("quad", 1), start, most_steps, thorough),
        problem.using("ep"),
    )
    usable = optimum.failure is None or problem.separation is not None
    if (
        optimum.iterations >= most_steps or optimum.failure == PARETO_LIMIT
    ) and rule.method == "auto":
        return plain, optimum
    if rule.method == "auto" and usable and not _would_move(plain, corrected, optimum):
        return plain, optimum
    guess, point = starting_point(problem), optimum.state.point
    # What vanished under Laplace's method may not under the correction.
    start = np.where(point == 0, 0.3 * guess, point) if usable else start
    better = maximise(corrected, rule, start, most_steps, thorough=False)
    return (
        (corrected, better)
        if better.state.value > -np.inf or rule.method == "ep"
        else (plain, optimum)
    )
