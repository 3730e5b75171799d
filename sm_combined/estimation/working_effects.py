"""Predicted effects for a fit by moments, which has no likelihood to take modes from."""

from typing import Any

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.estimation.fixed_point import fixed_point
from sm_combined.estimation.moments import FLOOR
from sm_combined.estimation.problem import Problem
from sm_combined.families.log_link import LogLinkFamily
from sm_combined.likelihood.base import Detail, TermPosterior
from sm_combined.likelihood.gaussian import KnownResiduals

# The iteration ends when no row's predictor changes by more than this.
_TOLERANCE = 1e-9
_MOST_ITERATIONS = 200


def quasi_posterior(problem: Problem, point: Floats) -> tuple[list[TermPosterior], Floats]:
    """The modes of the quasi-likelihood that the conditional mean and variance define.

    Each iteration linearises the mean at the current predictor, and solves Henderson's equations
    for that working response with the parameters held at ``point``.
    """
    family = problem.family
    coordinates = problem.coordinates
    design = problem.design
    assert isinstance(family, LogLinkFamily)
    shapes = coordinates.shapes(point)
    params = coordinates.squared(point)
    fixed = design.exog @ coordinates.coefficients(point) + design.offset
    slope = family.mean_slope(shapes)
    last_solution: list[Any] = []

    def update(eta: Floats) -> Floats:
        log_mean = family.log_mean(eta, np.zeros(1), shapes)
        known = family.known_share(log_mean, shapes)
        variances = np.maximum(known + family.excess(shapes), FLOOR * known) / slope**2
        relative_residuals = design.response.recorded * np.exp(-log_mean) - 1
        working = eta + relative_residuals / slope + coordinates.power(point) * problem.centre
        likelihood = KnownResiduals(problem.setting, problem.system(), working, variances)
        last_solution[:] = likelihood, likelihood.evaluate(params, 1, Detail.VALUE)
        change = fixed + likelihood.system.to_rows(last_solution[1].modes, eta.size) - eta
        # No step changes the log of a mean by more than 1.
        return eta + np.clip(change, -1 / abs(slope), 1 / abs(slope))

    fixed_point(update, fixed, _TOLERANCE, _MOST_ITERATIONS)
    return last_solution[0].term_posteriors(last_solution[1])
