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


def quasi_posterior(problem: Problem, point: Floats) -> tuple[list[TermPosterior], Floats]:
    """The modes of the quasi-likelihood that the conditional mean and variance define."""
    family, coordinates, design = problem.family, problem.coordinates, problem.design
    assert isinstance(family, LogLinkFamily)
    shapes, params = coordinates.shapes(point), coordinates.squared(point)
    fixed = design.exog @ coordinates.coefficients(point) + design.offset
    slope = family.mean_slope(shapes)
    found: list[Any] = []

    def update(eta: Floats) -> Floats:
        log_mean = family.log_mean(eta, np.zeros(1), shapes)
        known = family.known_share(log_mean, shapes)
        variances = np.maximum(known + family.excess(shapes), FLOOR * known) / slope**2
        errors = design.response.recorded * np.exp(-log_mean) - 1
        working = eta + errors / slope + coordinates.power(point) * problem.centre
        likelihood = KnownResiduals(problem.setting, problem.system(), working, variances)
        found[:] = likelihood, likelihood.evaluate(params, 1, Detail.VALUE)
        change = fixed + likelihood.system.to_rows(found[1].modes, eta.size) - eta
        return eta + np.clip(change, -1 / abs(slope), 1 / abs(slope))

    fixed_point(update, fixed, 1e-9, 200)
    return found[0].term_posteriors(found[1])
