"""Starting values from least squares and group averages."""

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.estimation.problem import Problem
from sm_combined.estimation.trajectory_start import place_trajectories
from sm_combined.families.parameters import Role

# Far enough that a separated row's likelihood is 1 to rounding.
_FAR_OUT = 40.0


def starting_point(problem: Problem) -> Floats:
    """A point inside the range, usually within a few Newton steps of the optimum.

    Terms are taken from the coarsest to the finest, each on what the earlier ones leave.
    """
    design, family, coordinates = problem.design, problem.family, problem.coordinates
    point, rows = coordinates.blank_point(), problem.n_rows
    fixed = problem.project(family.crude_predictor(design.response) - design.offset)
    eta, level, guess = problem.predictor(fixed) + design.offset, 0.0, None
    spans = sorted(coordinates.spans, key=lambda span: span.term.n_recorded)
    replicated = [span for span in spans if 1.5 * span.term.n_recorded <= rows]
    for span in replicated:
        groups = (np.cumsum(span.term.sizes > 0) - 1)[span.term.codes]
        guess = family.guess(design.response, problem.centre, eta, groups)
        mean, spread, noise = guess.effects.mean(), guess.effects.var(), guess.sampling_variances
        variance = max(spread - 0.7 * noise.mean(), 0.3 * noise.mean())
        point[span.at] = span.term.covariance.start(np.sqrt(variance))
        level += mean
        if span is not replicated[-1]:
            eta += (mean + (guess.effects - mean) * variance / (variance + noise))[groups]
    if guess is None:
        guess = family.guess(design.response, problem.centre, eta, np.zeros(rows, np.intp))
        level = guess.effects.mean()
    # Terms with one record to a level take a share of what is left within groups.
    shapes, single = guess.shapes, spans[len(replicated) :]
    if family.is_linear:
        within = guess.within
    else:
        within = max(min(np.log1p(family.value(shapes, Role.OVERDISPERSION)), 1.5), 0.3)
    for span in single:
        point[span.at] = span.term.covariance.start(np.sqrt(0.4 * within / len(single)))
    kept = 0.6 if single else 1.0
    point[coordinates.fixed] = fixed + level * problem.level
    for symbol, part in coordinates.parts.items():
        value = shapes[symbol]
        if part.shape.role in (Role.OVERDISPERSION, Role.RESIDUAL):
            value *= kept
        point[part.at] = np.sqrt(value) if part.shape.can_vanish else value
        if part.submodel and part.is_linked:
            point[part.at] = part.shape.link(value) * part.submodel.matrix.mean(axis=0)
    if any(term.is_by_occasion for term in design.terms):
        place_trajectories(problem, point)
    return point


def off_the_boundary(problem: Problem, point: Floats) -> Floats:
    """The point with its zero variances a little way inside, where a climb can move them."""
    if point.all():
        return point
    return np.where(point == 0, 0.3 * starting_point(problem), point)


def place_separated(problem: Problem, point: Floats) -> Floats:
    """Move the coefficients that have no finite optimum to where they no longer matter."""
    separation, fixed = problem.separation, problem.coordinates.fixed
    if separation is None:
        return point
    point = point.copy()
    moves = problem.design.response.drift * (
        problem.predictor(point[fixed]) + problem.design.offset
    )
    if moves[separation.rows].min() >= _FAR_OUT:
        return point
    reach = _FAR_OUT + abs(problem.predictor(point[fixed]) + problem.design.offset).max()
    point[fixed] += reach * separation.rotation.T @ separation.escape
    return point
