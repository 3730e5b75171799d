"""A covariance that the package does not have, written as a new one would be."""

import numpy as np

from sm_combined.covariance.base import FactoredCovariance
from sm_combined.covariance.parameters import Kind, Parameter


class Exchangeable(FactoredCovariance):
    """A variance that all of a level's effects share, and one that each has alone.

    Its factor is the symmetric root, in terms of the variance of contrasts and the log ratio of the
    two eigenvalues, so it is not linear in theta.
    """

    keyword = "exchangeable"

    def __init__(self, columns, sizes):
        size = columns.shape[1]
        super().__init__(size, [Parameter("var({})", Kind.VARIANCE), Parameter("log_ratio({})")])
        self._mean = np.full((size, size), 1 / size)

    def _unit(self, theta):
        return np.eye(self.size) + np.expm1(theta[1] / 2) * self._mean

    def factor(self, theta):
        return theta[0] * self._unit(theta)

    def factor_derivatives(self, theta):
        return np.array([self._unit(theta), theta[0] * np.exp(theta[1] / 2) / 2 * self._mean])
