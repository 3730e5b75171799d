"""The global maximum of the likelihood, or the reason that there is none."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sm_combined.arrays import Bools, Floats
from sm_combined.covariance.processes import Process
from sm_combined.estimation.convergence import ROUNDING_POWER, diagnose, is_usable
from sm_combined.estimation.local import Peak, local_maximum
from sm_combined.estimation.newton import Effort, Halt, Quadratic
from sm_combined.estimation.points import is_costly, is_large
from sm_combined.estimation.problem import Problem, State
from sm_combined.estimation.ridge import has_ridge, ridge_of, runaway, search_ridge
from sm_combined.estimation.start import place_separated, starting_point
from sm_combined.estimation.trajectory_start import process_rivals
from sm_combined.families.parameters import Role


@dataclass(frozen=True)
class Optimum:
    """The record of a fit. ``covariance`` is the point's; ``failure`` is None at a maximum."""

    state: State
    free: Bools
    covariance: Floats
    integration_error: float
    iterations: int
    failure: str | None
    replicates: Floats | None = None  # of a jackknife: the point without each group


def _rival_starts(problem: Problem, peak: Peak, start: Floats) -> Iterator[Floats]:
    """Other places to set out from, unless the data pin down every variance.

    With few groups the spread can be put down to either random effect, or to neither, and each
    account can be a local maximum.
    """
    coordinates, point = problem.coordinates, peak.state.point
    roots = coordinates.is_root
    model = Quadratic(problem, peak.state, peak.free)
    if not roots.any() or problem.separation is not None:
        return
    interior = model.is_concave and peak.free[roots].all()
    if interior and (point**2 > 36 * model.covariance().diagonal())[roots].all():
        return
    if any(isinstance(term.covariance, Process) for term in problem.design.terms):
        is_regular = interior and peak.free.all()
        if problem.n_rows <= (1000 if is_regular else 20_000) or not peak.free[roots].all():
            yield from process_rivals(problem, start, point)
        return
    if (
        problem.family.is_linear
        and interior
        and all(len(t.effects) == 1 for t in problem.design.terms)
    ):
        return
    if problem.likelihood.by_unit:
        if is_large(problem) and len(peak.state.evaluation.values) > 200:
            return
    elif problem.n_rows > 1000:
        return
    parts = [coordinates.mask(Role.OVERDISPERSION), coordinates.mask(Role.INFLATION)]
    for span in coordinates.spans:
        blocks = span.term.covariance.block_of[span.term.covariance.rows]
        for block in range(blocks.max() + 1):
            parts.append(np.zeros(point.size, bool))
            parts[-1][span.at] = blocks == block
    shrunk = np.where(np.any(parts, axis=0), 0.05 * start, start)
    total = np.sqrt(max((start[roots] ** 2).sum(), (point[roots] ** 2).sum()))
    for part in filter(np.any, parts):
        size = np.where(coordinates.mask(Role.INFLATION), 0.7, 2 * total)
        yield np.where(part, np.where(roots, size, 0), shrunk)
        if (between := part & ~roots).any():  # correlations near 1 and near -1
            later = part & (np.cumsum(part) > 1)
            for size in np.outer([2 * abs(point[later]).max(), total], [1, -1]).ravel():
                yield np.where(later, between * size, point) + 0.02 * start * roots
    if not problem.family.is_linear and any(map(np.any, parts)):
        yield shrunk


def _simpler_peak(problem: Problem, most_steps: int) -> Iterator[Floats]:
    """The best point of the next simpler structure, so that a larger one never ends below it."""
    held = np.zeros(problem.finite.size, bool)
    for span in problem.coordinates.spans:
        held[span.at] = span.term.covariance.last_added(problem.finite[span.at])
    if held.any() and problem.n_rows <= 20_000:
        yield maximise(problem.holding(held), None, most_steps).state.point


def _better(
    problem: Problem,
    peak: Peak,
    rival: Floats,
    effort: Effort,
    halt: Halt,
    height_only: bool,
) -> Peak:
    """The higher of this peak and the one above a rival start."""
    points, margin = peak.state.points, 1e-4 + problem.rounding_error
    costly = is_costly(problem, points)
    if costly or not problem.likelihood.by_unit:  # scout, and go on only from somewhere new
        short = problem.with_points(3 if costly else points)
        scout = local_maximum(short, rival, problem.finite, effort, halt, None, True).state
        rival = scout.point
        if problem.values(rival, points, scout.evaluation).value < peak.state.value + margin:
            return peak
    other = local_maximum(problem, rival, problem.finite, effort, halt, None, height_only)
    return other if other.state.value > peak.state.value + margin else peak


def record(problem: Problem, peak: Peak, iterations: int, failure: str | None) -> Optimum:
    """Add the covariance to the end of a search."""
    model = Quadratic(problem, peak.state, peak.free)
    usable = model.is_concave and is_usable(problem, failure)
    covariance = model.covariance() if usable else np.full((peak.free.size,) * 2, np.nan)
    if problem.plan.is_linear and usable:  # as in lme4 and SAS: (X'V^-1 X)^-1, apart from the rest
        fixed = problem.coordinates.fixed
        covariance[fixed] = covariance[:, fixed] = 0
        covariance[fixed, fixed] = np.linalg.inv(-peak.state.hessian[fixed, fixed])
    return Optimum(peak.state, peak.free, covariance, peak.integration_error, iterations, failure)


def maximise(
    problem: Problem,
    start: Floats | None,
    most_steps: int,
    thorough: bool = True,
    *,
    height_only: bool = False,
    near: State | None = None,
) -> Optimum:
    """Climb from ``start`` or our own guess, and if ``thorough`` wherever else may be higher.

    With ``height_only`` the covariance is rough, which spares an exact Hessian. ``near`` is a state
    close to the start, whose number of points and modes the climb sets out with.
    """
    guess = start
    if start is None or thorough:
        guess = place_separated(problem, starting_point(problem))
    assert guess is not None
    halt = runaway(problem)
    effort = Effort(most_steps)
    origin = guess if start is None else place_separated(problem, start)
    points = None if near is None else near.points
    peak = local_maximum(problem, origin, problem.finite, effort, halt, points, height_only, near)
    out_of_steps = effort.taken >= most_steps
    if thorough and not out_of_steps:
        rivals = [] if start is None else [guess]
        if peak.state.value > -np.inf and not peak.halted:
            rivals += _rival_starts(problem, peak, guess)
            rivals += _simpler_peak(problem, most_steps)
        for rival in rivals:
            peak = _better(problem, peak, rival, Effort(most_steps), halt, height_only)
        exact = problem.coordinates.power(peak.state.point) >= ROUNDING_POWER
        if has_ridge(problem) and problem.separation is None and not exact:
            peak, at_limit = search_ridge(problem, peak, guess)
            if at_limit:
                return record(problem, peak, effort.taken, ridge_of(problem).at_the_end)
    failure = diagnose(problem, peak, out_of_steps)
    return record(problem, peak, effort.taken, failure)
