"""Heritability and intraclass correlation, with delta-method standard errors.

Let s be the variance of a row's normal effects, g its genetic part, V(s) the variance of the
outcome, m its mean, and c the slope of log m in the predictor::

    combined   1 - V(s - g) / V(s)              Oliveira (2014)
    observed   m^2 (exp(c^2 g) - 1) / V(s)      de Villemereuil et al. (2016); also the ICC
    narrow     m^2 c^2 g / V(s)                 its additive part
    latent     g / (s + the family's variance on the scale of the predictor)
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.design.design import Rows
from sm_combined.estimation.fit import Fit
from sm_combined.families.base import Family, Shapes, log_expm1
from sm_combined.inference.boundary import profile_end
from sm_combined.inference.limits import critical_value

DEFINITIONS = ("combined", "observed", "narrow", "latent")
_STEP = 1e-5


def variance_ratio(
    definition: str, family: Family, eta: Floats, s: Floats, g: Floats, shapes: Shapes
) -> Floats:
    """One of the ratios above, for each row."""
    if definition == "latent":
        return g / (s + family.latent_variance(eta, s, shapes))
    total, genetic = (
        family.log_relative_variance(eta, s, shapes),
        family.mean_slope(shapes) ** 2 * g,
    )
    if definition == "observed":
        return np.exp(log_expm1(genetic) - total)
    if definition == "narrow":
        return genetic * np.exp(-total)
    # Taking g away also lowers the squared mean, by the factor exp(-c^2 g).
    return 0 - np.expm1(family.log_relative_variance(eta, s - g, shapes) - genetic - total)


@dataclass(frozen=True)
class RatioEstimate:
    """A ratio at each of some rows, or its mean over them."""

    fit: Fit
    rows: Rows
    term: int
    definition: str
    averaged: bool

    def _by_row(self, point: Floats, shift: float = 0.0) -> Floats:
        fit = self.fit
        eta, parts = fit.fixed_part(self.rows, point) + shift, fit.variances(self.rows, point)
        shapes = fit.coordinates.shapes(point)
        return variance_ratio(
            self.definition, fit.family, eta, parts.sum(axis=0), parts[self.term], shapes
        )

    def _reduce(self, by_row: Floats) -> Floats:
        return by_row.mean(axis=0, keepdims=True) if self.averaged else by_row

    @cached_property
    def by_row(self) -> Floats:
        return self._by_row(self.fit.point)

    @cached_property
    def estimate(self) -> Floats:
        return self._reduce(self.by_row)

    @cached_property
    def se(self) -> Floats:
        """NaN where the ratio is on its boundary."""
        fit, point = self.fit, self.fit.point

        def slope(ratio: Callable[[float], Floats], step: float) -> Floats:
            return (ratio(step) - ratio(-step)) / (2 * step)

        # Fixed effects act through the predictor alone, so one difference serves them all.
        in_eta = slope(lambda shift: self._by_row(point, shift), _STEP)
        gradient = np.zeros((self.estimate.size, point.size))
        through = self._reduce(in_eta[:, None] * self.rows.exog)
        gradient[:, fit.coordinates.fixed] = through @ fit.coordinates.whiten
        for i in np.flatnonzero(fit.optimum.free & (point != 0)):
            if i >= fit.coordinates.fixed.stop:
                unit = np.eye(point.size)[i]
                along = slope(lambda h, u=unit: self._by_row(point + h * u), _STEP * abs(point[i]))  # type: ignore[misc]
                gradient[:, i] = self._reduce(along)
        variance = np.einsum("ri,ri->r", gradient @ fit.optimum.covariance, gradient)
        return np.where(self.estimate > 0, np.sqrt(variance.clip(0)), np.nan)

    def limits(self, alpha: float, df: float) -> tuple[Floats, Floats]:
        """Wald limits on Fisher's z for the mean group size; a profile limit at the boundary."""
        fit, estimate = self.fit, np.minimum(self.estimate, 1 - 1e-16)
        span = fit.coordinates.spans[self.term]
        size = fit.problem.n_rows / len(span.term.levels)
        odds = (1 + (size - 1) * estimate) / (1 - estimate)
        reach = critical_value(alpha, df) * self.se * size / (odds * (1 - estimate) ** 2)
        ends = odds * np.exp(np.outer([-1, 1], np.minimum(reach, 500)))
        lower, upper = np.clip((ends - 1) / (ends + size - 1), 0, 1)
        if (zero := self.estimate == 0).any():
            positions = np.arange(fit.point.size)[span.at][span.term.covariance.is_variance]
            points = [profile_end(fit, int(i), alpha) for i in positions if fit.params[i] == 0]
            highest = [self._at_profile_end(point) for point in points]
            lower[zero], upper[zero] = 0, np.max([0 * estimate, *highest], axis=0)[zero]
        return lower, np.maximum(upper, self.estimate)

    def _at_profile_end(self, point: Floats | None) -> Floats:
        if point is not None:
            shapes = self.fit.coordinates.shapes(point)
            if self.definition == "latent" or self.fit.family.has_variance(shapes):
                return self._reduce(self._by_row(point))
        return np.ones(self.estimate.size)
