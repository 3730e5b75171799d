"""Starting values from least squares and group averages."""

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.estimation.problem import Problem

# Far enough that a separated row's likelihood is 1 to rounding.
_FAR_OUT = 40.0


def starting_point(problem: Problem) -> Floats:
    """A point inside the range, usually within a few Newton steps of the optimum."""
    design, family, coordinates = problem.design, problem.family, problem.coordinates
    point = np.zeros(coordinates.size)
    fixed = problem.project(family.crude_predictor(design.response) - design.offset)
    eta = problem.predictor(fixed) + design.offset
    groups = design.terms[0].codes if design.terms else np.zeros(problem.n_rows, np.intp)
    guess = family.guess(design.response, problem.centre, eta, groups)
    point[coordinates.fixed] = fixed + guess.effects.mean() * problem.project(np.ones(eta.size))
    point[coordinates.mask("r")] = guess.shapes.r
    point[coordinates.mask("k")] = np.sqrt(guess.shapes.k)
    noise = guess.sampling_variances.mean()
    deviation = np.sqrt(max(guess.effects.var() - 0.7 * noise, 0.3 * noise))
    for span in coordinates.spans:
        covariance = span.term.covariance
        point[span.at] = covariance.is_variance * np.where(covariance.rows, 0.5, 1.0) * deviation
    return point


def place_separated(problem: Problem, point: Floats) -> Floats:
    """Move the coefficients that have no finite optimum to where they no longer matter."""
    separation, fixed = problem.separation, problem.coordinates.fixed
    if separation is None:
        return point
    point = point.copy()
    reach = _FAR_OUT + abs(problem.predictor(point[fixed]) + problem.design.offset).max()
    point[fixed] += reach * separation.rotation.T @ separation.escape
    return point
