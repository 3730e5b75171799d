"""When Laplace's method is all that quadrature leaves, check it against expectation propagation."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.estimation.convergence import is_usable
from sm_combined.estimation.newton import Quadratic
from sm_combined.estimation.problem import Problem, State
from sm_combined.estimation.search import Optimum, maximise
from sm_combined.estimation.start import off_the_boundary
from sm_combined.likelihood.sparse import SparseLikelihood

#: Laplace's estimates stand if no shape or variance would move by more than this share of itself.
TOLERATED_SHIFT = 0.02


def _would_move(problem: Problem, corrected: Problem, optimum: Optimum) -> bool:
    """Judge by one Newton step with the corrected gradient and Laplace's curvature."""
    state, coordinates = optimum.state, problem.coordinates
    assert isinstance(corrected.likelihood, SparseLikelihood)
    gradient = corrected.likelihood.gradient(state.evaluation.params, state.evaluation)
    if gradient is None:  # so far from normal that Laplace's maximum may be an artefact
        return True
    gradient = gradient * coordinates.squaring_derivatives(state.point)
    tilted = State(state.point, 1, state.value, gradient, state.hessian, state.evaluation)
    moved = state.point + Quadratic(problem, tilted, optimum.free).step(1.0)[0]
    before, after = coordinates.reported(state.point), coordinates.reported(moved)
    watched = coordinates.is_root | coordinates.is_positive
    return bool((abs(after - before) > TOLERATED_SHIFT * before)[watched].any())


def integrate_and_maximise(
    problem: Problem,
    start: Floats | None,
    most_steps: int,
    thorough: bool = True,
    *,
    height_only: bool = False,
) -> tuple[Problem, Optimum]:
    """The optimum, and the problem whose likelihood was used in the end.

    Expectation propagation is dear, so Laplace's method goes first and searches for rival maxima.
    """
    search = partial(maximise, most_steps=most_steps, height_only=height_only)
    plan = problem.plan
    if not (plan.is_provisional or plan.is_propagation):
        return problem, search(problem, start, thorough=thorough)
    laplace = problem.under(replace(plan.request, method="laplace"))
    corrected = problem.under(replace(plan.request, method="ep"))
    optimum = search(laplace, start, thorough=thorough)
    usable = is_usable(problem, optimum.failure)
    if plan.is_provisional:
        ridge = problem.family.ridge
        if optimum.iterations >= most_steps or (ridge and optimum.failure == ridge.at_the_end):
            return laplace, optimum
        if usable and not _would_move(laplace, corrected, optimum):
            return laplace, optimum
    if usable:  # what vanished under Laplace's method may not under the correction
        start = off_the_boundary(problem, optimum.state.point)
    better = search(corrected, start, thorough=False)
    if usable and better.state.value == -np.inf:
        better = search(corrected, None, thorough=False)
    if better.state.value > -np.inf or plan.is_propagation:
        return corrected, better
    return laplace, optimum
