"""Quantities of rows, with their errors of prediction.

With V the covariance of the estimates, the error variance is ``g' V g`` for the total derivative g,
in which the conditional modes move with the parameters, plus what the modes' own conditional
variance adds (Booth and Hobert 1998). That is the variance of SAS's PREDICT.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from sm_combined.arrays import Floats
from sm_combined.design.design import Rows
from sm_combined.estimation.fit import Fit
from sm_combined.families.base import Shapes
from sm_combined.inference import delta

#: A value for each row, from its predictor, the variance to average over, and the shapes.
Quantity = Callable[[Floats, Floats, Shapes], Floats]


def limits_on_scale(scale: str, values: Floats, reach: Floats) -> tuple[Floats, Floats]:
    """Wald limits on a scale without ends; ``reach`` is their half-width on the values' own."""
    sides = np.array([[-1.0], [1.0]])
    with np.errstate(all="ignore"):
        if scale == "identity":
            ends = values + sides * reach
        elif scale == "log":
            ends = values * np.exp(sides * reach / values)
        elif scale == "logit":
            ends = special.expit(special.logit(values) + sides * reach / (values * (1 - values)))
        elif scale == "probit":
            z = special.ndtri(values)
            ends = special.ndtr(z + sides * reach * np.sqrt(2 * np.pi) * np.exp(z**2 / 2))
        else:  # the log of minus the log, for a survival probability
            ends = values ** np.exp(sides * reach / (values * np.log(values)))
    lower, upper = np.where(reach == 0, values, ends)
    return lower, upper


@dataclass(frozen=True)
class RowEstimate:
    """The effects of ``known`` terms are at their modes, ``averaged`` ones vary, the rest are 0."""

    fit: Fit
    rows: Rows
    quantity: Quantity
    known: tuple[int, ...] = ()
    averaged: tuple[int, ...] = ()

    def _columns(self, term: int) -> Floats:
        return self.rows.designs[term] @ self.fit.design.terms[term].covariance.whiten

    @cached_property
    def effects(self) -> Floats:
        """The part of each predictor that the known terms give."""
        return self.fit.random_part(self.rows, self.known)

    def at(self, point: Floats, shift: float = 0.0) -> Floats:
        """The values at a point, with the modes held still."""
        fit, rows = self.fit, self.rows
        eta = fit.fixed_part(rows, point) + self.effects + shift
        spread = np.zeros(eta.size)
        if self.averaged:
            spread = fit.variances(rows, point)[list(self.averaged)].sum(axis=0)
        return self.quantity(eta, spread, fit.shapes_at(rows, point))

    @cached_property
    def estimate(self) -> Floats:
        return self.at(self.fit.point)

    @cached_property
    def _slopes(self) -> tuple[Floats, Floats]:
        return delta.slopes(self.fit, self.at, self.fit.point)

    def _effect_derivatives(self) -> Floats:
        """Of `effects` in the likelihood's parameters, as (rows, parameters)."""
        if not self.known:
            return np.zeros((self.rows.offset.size, self.fit.point.size))
        return self.fit.posterior.random_part_derivatives(self.rows, self.known)

    @cached_property
    def gradient(self) -> Floats:
        """The total derivative in the point, as (rows, coordinates)."""
        fit = self.fit
        in_eta, gradient = self._slopes
        moves = self._effect_derivatives() * fit.coordinates.squaring_derivatives(fit.point)
        moves[:, fit.coordinates.fixed] += self.rows.exog @ fit.coordinates.whiten
        return gradient + in_eta[:, None] * moves

    @cached_property
    def conditional_variances(self) -> Floats:
        """Of `effects`, given the data and the parameters."""
        return self.fit.posterior.random_part_variances(self.rows, self.known)

    def se(self, covariance: Floats | None = None) -> Floats:
        """By the point's own covariance, or by another."""
        covariance = self.fit.optimum.covariance if covariance is None else covariance
        variances = delta.variances(self.gradient, covariance)
        if self.known:
            variances += self._slopes[0] ** 2 * self.conditional_variances
        return np.sqrt(variances)
