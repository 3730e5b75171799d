"""Moments, heritability and intraclass correlation from given parameters, and the way back.

No data are needed. Fitted models compute their ratios with the same code.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sm_combined.errors import NotEstimableError
from sm_combined.families.base import DEFINITIONS
from sm_combined.families.counts import Poisson
from sm_combined.families.log_link import LogLinkFamily
from sm_combined.families.parameters import Role, Shapes
from sm_combined.families.times import Weibull

__all__ = ["Moments", "Parameters", "counts", "invert_counts", "invert_times", "times"]


class Parameters(NamedTuple):
    """The parameters of a model with one random intercept, in the order of `counts`."""

    intercept: float
    genetic_variance: float
    gamma_variance: float


@dataclass(frozen=True, repr=False)
class Moments:
    """What `counts` and `times` return."""

    _family: LogLinkFamily
    _intercept: float
    _genetic: float
    _other: float
    _shapes: Shapes

    def __post_init__(self) -> None:
        overdispersion = self._family.value(self._shapes, Role.OVERDISPERSION)
        power = self._family.value(self._shapes, Role.POWER)
        given = [self._intercept, self._genetic, self._other, overdispersion, power]
        if any(map(np.ndim, given)):
            raise TypeError("Each parameter must be a single number.")
        if not np.isfinite(given).all() or power <= 0:
            raise ValueError("The parameters must be finite, and the Weibull shape positive.")
        if not self.variance > 0:
            raise NotEstimableError("These negative components leave the outcome no variance.")
        if np.isfinite(self.variance) and abs(self.icc) > 1 + 1e-9:
            raise NotEstimableError(
                f"No outcome has these components: they give a correlation of {self.icc:.3g}."
            )

    @property
    def _at(self) -> tuple[np.ndarray, np.ndarray]:
        """The fixed part and the variance of the normal part, as arrays of one row."""
        return np.array([self._intercept], float), np.array([self._genetic + self._other], float)

    @property
    def mean(self) -> float:
        """The population mean; infinite if there is none."""
        return float(self._family.mean(*self._at, self._shapes)[0])

    @property
    def variance(self) -> float:
        """The population variance; infinite if there is none."""
        return float(self._family.variance(*self._at, self._shapes)[0])

    @property
    def covariance(self) -> float:
        """The covariance of two outcomes that share the genetic effect only."""
        return self.icc * self.variance

    @property
    def icc(self) -> float:
        """The correlation of two outcomes that share the genetic effect only."""
        return self.heritability("observed")

    def heritability(self, definition: str = "combined") -> float:
        """The heritability.

        Parameters
        ----------
        definition : {"combined", "observed", "narrow", "latent"}
            As for a fitted model.

        Returns
        -------
        float
        """
        if definition not in DEFINITIONS:
            raise ValueError(f"definition must be one of {DEFINITIONS}, not {definition!r}.")
        genetic = np.array([self._genetic], float)
        return float(self._family.share(definition, *self._at, genetic, self._shapes)[0])

    def __repr__(self) -> str:
        icc = f", icc={self.icc:.4g}" if np.isfinite(self.variance) else ""
        return f"Moments(mean={self.mean:.6g}, variance={self.variance:.6g}{icc})"


def counts(
    intercept: float,
    genetic_variance: float,
    gamma_variance: float = 0.0,
    *,
    other_variance: float = 0.0,
) -> Moments:
    """The moments of a Poisson-gamma-normal count. Variances may be negative.

    Parameters
    ----------
    intercept : float
        The fixed part of the log mean, with any covariates and offset.
    genetic_variance, other_variance : float
        Of the genetic normal effect, and of all the other normal effects together.
    gamma_variance : float
        The reciprocal of the gamma shape.

    Returns
    -------
    Moments

    Examples
    --------
    >>> from sm_combined import closed_form
    >>> round(closed_form.counts(2.793, 0.005).heritability(), 4)
    0.0781
    """
    family = Poisson(overdispersion=True)
    shapes = family.shapes_by_role({Role.OVERDISPERSION: gamma_variance})
    return Moments(family, intercept, genetic_variance, other_variance, shapes)


def times(
    intercept: float,
    genetic_variance: float,
    gamma_variance: float = 0.0,
    weibull_shape: float = 1.0,
    *,
    other_variance: float = 0.0,
) -> Moments:
    """The moments of a Weibull-gamma-normal time. Variances may be negative.

    Parameters
    ----------
    intercept : float
        The fixed part of the log hazard. The ratios do not depend on it.
    genetic_variance, gamma_variance, other_variance : float
        As in `counts`.
    weibull_shape : float
        1 is the exponential.

    Returns
    -------
    Moments
    """
    family = Weibull(overdispersion=True)
    shapes = family.shapes_by_role({Role.POWER: weibull_shape, Role.OVERDISPERSION: gamma_variance})
    return Moments(family, intercept, genetic_variance, other_variance, shapes)


def _invert(
    family: LogLinkFamily, mean: float, variance: float, correlation: float, shape: float
) -> Parameters:
    if not (0 < mean < np.inf and 0 < variance < np.inf and -1 <= correlation <= 1 and shape > 0):
        raise ValueError(
            "The mean, variance and shape must be positive, and the correlation in [-1, 1]."
        )
    log_mean = np.log([mean])
    relative_variance = variance / mean**2
    phi = relative_variance * (1 - correlation) - family.known_share(log_mean, Shapes())[0]
    tau = correlation * relative_variance
    genetic, shapes = family.invert(phi, np.array([tau]), shape)
    log_mean_at_zero = family.log_mean(np.zeros(1), genetic, shapes)
    intercept = (log_mean - log_mean_at_zero) / family.mean_slope(shapes)
    gamma_variance = family.value(shapes, Role.OVERDISPERSION)
    return Parameters(float(intercept[0]), float(genetic[0]), float(gamma_variance))


def invert_counts(mean: float, variance: float, correlation: float) -> Parameters:
    """The parameters of the count with these moments: Oliveira's (2014) equations 4.6 to 4.9.

    Parameters
    ----------
    mean, variance, correlation : float
        The last is the intraclass correlation. ``mean**2 + correlation * variance`` must be
        positive.

    Returns
    -------
    parameters : Parameters
        The genetic variance has the sign of the correlation. The gamma variance is negative if
        ``variance * (1 - correlation)`` is below the mean.
    """
    return _invert(Poisson(overdispersion=True), mean, variance, correlation, 1.0)


def invert_times(
    mean: float, variance: float, correlation: float, weibull_shape: float
) -> Parameters:
    """The parameters of the time with these moments.

    Parameters
    ----------
    mean, variance, correlation : float
        As in `invert_counts`.
    weibull_shape : float
        It must be given, since two moments cannot tell it from the gamma variance.

    Returns
    -------
    parameters : Parameters
    """
    return _invert(Weibull(overdispersion=True), mean, variance, correlation, weibull_shape)
