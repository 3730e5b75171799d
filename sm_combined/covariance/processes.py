"""What the covariances over time with few parameters share (Jaffrezic and Thompson's structures).

Each is ``s^2 C / m``. Theta holds s, then the coefficients of a trend in the log variance, then
those of the dependence. As with a Cholesky factor, a variance of zero and a correlation of one are
ordinary points, where a theta is zero. m is the mean over time of the variance that the trend
gives. So s stays finite when the trend runs off to put all the variance on one or two occasions.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sm_combined.arrays import Bools, Floats, Ints
from sm_combined.covariance.base import Covariance
from sm_combined.covariance.parameters import SATURATED, Kind, Parameter

# A start is kept this far from a correlation of one, which a search could not leave.
_LEAST_DECAY = 1e-4
# Variances can change a hundredfold over a lactation, so a log variance takes long steps.
_TREND_STEP = 2.0
# The correlations of neighbours in a smooth and in a rough process. Either can be a local maximum.
_RIVAL_CORRELATIONS = (0.98, 0.1)


class Schedule(NamedTuple):
    """The times of all occasions, and the positions among them of those that have records."""

    times: Floats
    recorded: Ints

    @staticmethod
    def of(knots: Floats, schedule: Schedule | None) -> Schedule:
        """The schedule given, or else that in which every occasion has records."""
        return schedule or Schedule(knots, np.arange(knots.size))


def rescaled(times: Floats, knots: Floats) -> Floats:
    """Time as x, which is -1 at the first knot and 1 at the last."""
    return 2 * (times - knots[0]) / (knots[-1] - knots[0]) - 1


def powers(x: Floats, degree: int) -> Floats:
    """x, x^2 and so on, along a new first axis."""
    return np.array([x**power for power in range(1, degree + 1)]).reshape(degree, *x.shape)


def trend_names(degree: int, stem: str = "log_var") -> list[str]:
    """The names of the coefficients of x, x^2 and so on."""
    terms = ["x" if power == 1 else f"x^{power}" for power in range(1, degree + 1)]
    return [f"{stem}({{}}, {term})" for term in terms]


def neighbour_correlations(matrix: Floats) -> Floats:
    """The correlation of each occasion with the next, from their covariance matrix."""
    deviations = np.sqrt(matrix.diagonal())
    return matrix.diagonal(1) / (deviations[1:] * deviations[:-1])


class Process(Covariance):
    """The covariance of a process at its ``knots``, whose values there are the effects.

    ``trend_columns`` has a row for each name in ``trend``: what that coefficient multiplies in the
    log variance at each occasion. A correlation among the ``dependence`` is 1 where its theta is 0.
    """

    _variance_name = "var({})"

    def __init__(
        self,
        knots: Floats,
        trend_columns: Floats,
        trend: Sequence[str],
        dependence: Sequence[Parameter],
    ) -> None:
        variance = Parameter(self._variance_name, Kind.VARIANCE)
        super().__init__(knots.size, [variance, *map(Parameter, trend), *dependence])
        self.knots = knots
        self._trend_columns = trend_columns
        self._trend = slice(1, 1 + len(trend))
        self._dependence = slice(self._trend.stop, self.count)

    @abstractmethod
    def _unscaled(self, theta: Floats) -> Floats:
        """The matrix C, which the first theta scales."""

    @abstractmethod
    def _unscaled_derivatives(self, theta: Floats, unscaled: Floats) -> list[Floats]:
        """The derivative of C in each theta after the first."""

    @abstractmethod
    def approximate(self, matrix: Floats) -> Floats:
        """A theta whose covariance is like this positive definite one."""

    def _report_dependence(self, dependence: Floats) -> tuple[Floats, Floats]:
        """The dependence as it is reported, and the Jacobian of that."""
        return dependence, np.eye(dependence.size)

    def _locate_dependence(self, reported: Floats, least: float) -> Floats | None:
        """The inverse of `_report_dependence`, keeping ``least`` away from a boundary."""
        return reported

    @property
    def n_subject_effects(self) -> int:
        return 1

    def _log_largest(self, theta: Floats) -> float:
        """The log of the largest variance of the trend. C and m are both divided by that."""
        return (theta[self._trend] @ self._trend_columns).max()

    def _relative_variances(self, theta: Floats) -> Floats:
        """Those of the trend at each occasion, over the largest, so that none overflows."""
        logs = theta[self._trend] @ self._trend_columns
        return np.exp(logs - logs.max())

    def _scale(self, theta: Floats) -> tuple[float, Floats]:
        """``s^2 / m``, and its derivatives in s and the trend."""
        variances = self._relative_variances(theta)
        scale = theta[0] ** 2 / variances.mean()
        in_trend = -scale * (self._trend_columns @ variances) / variances.sum()
        return scale, np.append(2 * theta[0] / variances.mean(), in_trend)

    def _with_scale(self, scale: float, trend: Floats) -> Floats:
        """Theta, up to the dependence, that gives this ``s^2 / m``."""
        return np.append(np.sqrt(scale * np.exp(trend @ self._trend_columns).mean()), trend)

    def _fit_trend(self, variances: Floats) -> Floats:
        """Theta, up to the dependence, by least squares on the logs of these variances."""
        design = np.column_stack([np.ones(variances.size), self._trend_columns.T])
        found = np.linalg.lstsq(design, np.log(variances), rcond=None)[0]
        return self._with_scale(np.exp(found[0]), found[1:])

    def whitened(self, theta: Floats) -> Floats:
        return self._scale(theta)[0] * self._unscaled(theta)

    def matrix(self, theta: Floats) -> Floats:
        return self.whitened(theta)

    def derivatives(self, theta: Floats) -> Floats:
        unscaled = self._unscaled(theta)
        scale, of_scale = self._scale(theta)
        found = np.array([np.zeros(unscaled.shape), *self._unscaled_derivatives(theta, unscaled)])
        found *= scale
        found[: of_scale.size] += of_scale[:, None, None] * unscaled
        return found

    def reported(self, theta: Floats) -> Floats:
        dependence = self._report_dependence(theta[self._dependence])[0]
        variance = self._scale(theta)[0] * np.exp(-self._log_largest(theta))
        return np.concatenate([[variance], theta[self._trend], dependence])

    def jacobian(self, theta: Floats) -> Floats:
        dependence = self._dependence
        jacobian = np.eye(self.count)
        jacobian[0, : dependence.start] = self._scale(theta)[1] * np.exp(-self._log_largest(theta))
        jacobian[dependence, dependence] = self._report_dependence(theta[dependence])[1]
        return jacobian

    def locate(self, reported: Floats, least_deviation: float = 0.0) -> Floats | None:
        least = _LEAST_DECAY if least_deviation > 0 else 0.0
        dependence = self._locate_dependence(reported[self._dependence], least)
        if reported[0] < 0 or dependence is None:
            return None
        scale = max(reported[0], least_deviation**2)
        return np.append(self._with_scale(scale, reported[self._trend]), dependence)

    def start(self, deviation: float) -> Floats:
        x = rescaled(self.knots, self.knots)
        return self.approximate(deviation**2 * np.exp(-abs(x[:, None] - x) / 2))

    def rival_starts(self, start: Floats) -> list[Floats]:
        lags = abs(np.subtract.outer(np.arange(self.size), np.arange(self.size)))
        deviations = np.sqrt(self.matrix(start).diagonal())
        scales = np.outer(deviations, deviations)
        return [self.approximate(rho**lags * scales) for rho in _RIVAL_CORRELATIONS]

    def step_scales(self, unit: float) -> Floats:
        scales = super().step_scales(unit)
        scales[self._trend] = _TREND_STEP
        return scales

    def saturated(self, theta: Floats) -> Bools:
        found = np.zeros(self.count, bool)
        if theta[0] == 0 or not np.isfinite(theta).all():
            return found
        theta = np.append(1.0, theta[1:])
        changes = self.derivatives(theta).reshape(self.count, -1) / self.matrix(theta).max()
        changes *= np.maximum(abs(theta), 1)[:, None]
        for i, change in enumerate(changes):  # what is left once the earlier ones have acted
            length = np.linalg.norm(change)
            found[i] = length < SATURATED
            if not found[i]:
                changes[i + 1 :] -= np.outer(changes[i + 1 :] @ change, change) / length**2
        return found

    def held_with(self, is_zero: Bools, is_negligible: Bools) -> Bools:
        """Without a variance nothing else matters, and at a correlation of one nothing after it."""
        is_perfect = self.is_correlation & (is_zero | is_negligible)
        return is_zero[0] | np.logical_or.accumulate(is_perfect)
