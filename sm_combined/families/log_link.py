"""Moments and heritability of families whose log mean is linear in the predictor.

Let s be the variance of a row's normal effects, g its genetic part, V(s) the variance of the
outcome, m its mean, and c the slope of log m in the predictor::

    combined   1 - V(s - g) / V(s)              Oliveira (2014)
    observed   m^2 (exp(c^2 g) - 1) / V(s)      de Villemereuil et al. (2016); also the ICC
    narrow     m^2 c^2 g / V(s)                 its additive part
    latent     g / (s + the family's variance on the scale of the predictor)
"""

from abc import abstractmethod
from typing import Any

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.errors import NotEstimableError
from sm_combined.families.base import Family, R
from sm_combined.families.parameters import Shapes


def log_expm1(x: Floats) -> Floats:
    """``log|exp(x) - 1|`` without overflow; minus infinity at 0."""
    with np.errstate(divide="ignore"):
        return np.maximum(x, 0) + np.log(-np.expm1(-abs(x)))


class LogLinkFamily(Family[R]):
    """A family with closed forms for its moments, which the method of moments can invert.

    They are worked in logs throughout, so that a large variance cannot overflow.
    The variance over the squared mean is ``known_share + (1 + excess) exp(c^2 s) - 1``. As a
    description of moments this holds for negative s and gamma variances too.
    """

    @property
    def mean_scale(self) -> str:
        return "log"

    @abstractmethod
    def mean_slope(self, shapes: Shapes) -> float:
        """The derivative of the log mean in ``eta``."""

    @abstractmethod
    def log_mean(self, eta: Floats, s: Floats, shapes: Shapes) -> Floats:
        """The log of the mean; infinite if there is none."""

    @abstractmethod
    def known_share(self, log_mean: Floats, shapes: Shapes) -> Floats:
        """The part of the relative variance that depends on the mean."""

    @abstractmethod
    def excess(self, shapes: Shapes) -> Any:
        """The rest of the relative variance, given the normal effects."""

    @abstractmethod
    def gamma_variance_for(self, excess: float, r: float) -> float:
        """The inverse of `excess`, at the Weibull shape r."""

    def log_relative_variance(self, eta: Floats, s: Floats, shapes: Shapes) -> Floats:
        """The log of the variance over the squared mean; NaN if negative components use it up."""
        excess = self.excess(shapes)
        normal = self.mean_slope(shapes) ** 2 * s
        known = self.known_share(self.log_mean(eta, s, shapes), shapes)
        with np.errstate(invalid="ignore", divide="ignore"):
            return normal + np.log(known * np.exp(-normal) + excess - np.expm1(-normal))

    def invert(self, phi: float, taus: Floats, r: float) -> tuple[Floats, Shapes]:
        """The variances of nested normal effects, the finest first, and the shapes.

        Two rows that share level l have the relative covariance ``sum(taus[l:])``. A row's relative
        variance is ``known_share + phi + sum(taus)``.
        """
        shared = np.cumsum(taus[::-1])[::-1]
        if not (shared > -1).all():
            raise NotEstimableError(
                "No parameters give these moments: the covariance within groups is as negative as "
                "the squared mean. In data, that is when no group has two counts above zero."
            )
        k = self.gamma_variance_for(phi / (1 + taus.sum()), r) if self.overdispersion else 0.0
        shapes = Shapes(r=r, k=k)
        variances = -np.diff(np.log1p(shared), append=0) / self.mean_slope(shapes) ** 2
        return variances, shapes

    def conditional_mean(self, eta: np.ndarray, shapes: Shapes) -> np.ndarray:
        return self.mean(eta, np.zeros(eta.shape), shapes)

    def conditional_variance(self, eta: np.ndarray, shapes: Shapes) -> np.ndarray:
        return self.variance(eta, np.zeros(eta.shape), shapes)

    def mean(self, eta: Floats, s: Floats, shapes: Shapes) -> Floats:
        with np.errstate(over="ignore"):
            return np.exp(self.log_mean(eta, s, shapes))

    def variance(self, eta: Floats, s: Floats, shapes: Shapes) -> Floats:
        if not self.has_variance(shapes):
            return np.full(eta.shape, np.inf)
        with np.errstate(over="ignore"):
            return np.exp(
                2 * self.log_mean(eta, s, shapes) + self.log_relative_variance(eta, s, shapes)
            )

    def share(self, definition: str, eta: Floats, s: Floats, g: Floats, shapes: Shapes) -> Floats:
        if definition == "latent":
            return g / (s + self.latent_variance(eta, s, shapes))
        log_total = self.log_relative_variance(eta, s, shapes)
        genetic = self.mean_slope(shapes) ** 2 * g
        if definition == "observed":
            return np.sign(genetic) * np.exp(log_expm1(genetic) - log_total)
        if definition == "narrow":
            return genetic * np.exp(-log_total)
        # Taking g away also lowers the squared mean, by the factor exp(-c^2 g).
        log_without_genes = self.log_relative_variance(eta, s - g, shapes) - genetic
        return 0 - np.expm1(log_without_genes - log_total)  # a plain minus would give -0.0
