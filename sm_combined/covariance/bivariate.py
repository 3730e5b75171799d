"""The unstructured covariance of two effects, with their correlation as a theta of its own.

In a Cholesky factor the correlation has no value where a variance is zero, and a profile likelihood
of the correlation has to pass there. On two occasions an autoregression with two variances is
unstructured, and has no such gap.
"""

from __future__ import annotations

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.covariance.base import FactoredCovariance
from sm_combined.covariance.occasions import Autoregression


class Bivariate(Autoregression, FactoredCovariance):
    """Theta is a standard deviation, the log of the variances' ratio, and ``arccos(rho)``."""

    def __init__(self) -> None:
        super().__init__(np.arange(2.0), later=["second"])

    def _relative_deviations(self, theta: Floats) -> Floats:
        variances = self._relative_variances(theta)
        return np.sqrt(variances / variances.mean())[:, None]

    def _unit_factor(self, theta: Floats) -> Floats:
        angle = theta[2]
        return self._relative_deviations(theta) * [[1, 0], [np.cos(angle), np.sin(angle)]]

    def factor(self, theta: Floats) -> Floats:
        return theta[0] * self._unit_factor(theta)

    def factor_derivatives(self, theta: Floats) -> Floats:
        deviations = self._relative_deviations(theta)
        second_share = deviations[1, 0] ** 2 / 2
        in_ratio = self.factor(theta) * [[-second_share / 2], [(1 - second_share) / 2]]
        in_angle = theta[0] * deviations * [[0, 0], [-np.sin(theta[2]), np.cos(theta[2])]]
        return np.array([self._unit_factor(theta), in_ratio, in_angle])
