"""Processes that step from one occasion to the next: autoregression and antedependence."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy import linalg

from sm_combined.arrays import Bools, Floats, Ints
from sm_combined.covariance.base import Covariance
from sm_combined.covariance.parameters import Kind, Parameter
from sm_combined.covariance.processes import (
    Process,
    Schedule,
    neighbour_correlations,
    powers,
    rescaled,
    trend_names,
)

# A start stays off a correlation of one, which a search could not leave.
_LARGEST_START = 0.99


def _typical_correlation(matrix: Floats, lags: Ints) -> float:
    """That over one occasion, for a covariance whose occasions are ``lags`` apart."""
    correlations = neighbour_correlations(matrix)
    signs = np.where(lags % 2, np.sign(correlations), 1)
    per_occasion = signs * abs(correlations) ** (1 / lags)
    return float(per_occasion.mean().clip(-_LARGEST_START, _LARGEST_START))


class Autoregression(Process):
    """``rho^lag`` in occasions, with ``rho = cos(theta)``.

    The variance is constant, or each of the occasions named ``later`` has its own.
    """

    can_be_diagonal = True
    can_be_constant = True

    def __init__(
        self, knots: Floats, later: Sequence[str] = (), schedule: Schedule | None = None
    ) -> None:
        trend = [f"log_var_ratio({{}}, {name})" for name in later]
        indicators = np.eye(knots.size)[1 : 1 + len(later)]
        super().__init__(knots, indicators, trend, [Parameter("rho({})", Kind.CORRELATION)])
        self.is_heterogeneous = bool(later)
        recorded = Schedule.of(knots, schedule).recorded
        #: How many occasions each knot is from the next.
        self.steps = np.diff(recorded)
        self._lags = abs(recorded[:, None] - recorded)

    def _deviation_products(self, theta: Floats) -> Floats:
        deviations = np.sqrt(self._relative_variances(theta))
        return np.outer(deviations, deviations)

    def _unscaled(self, theta: Floats) -> Floats:
        return self._deviation_products(theta) * np.cos(theta[-1]) ** self._lags

    def _unscaled_derivatives(self, theta: Floats, unscaled: Floats) -> list[Floats]:
        in_rho = self._lags * np.cos(theta[-1]) ** (self._lags - 1).clip(0)
        in_trend = [unscaled * (column[:, None] + column) / 2 for column in self._trend_columns]
        return [*in_trend, -np.sin(theta[-1]) * self._deviation_products(theta) * in_rho]

    def _report_dependence(self, dependence: Floats) -> tuple[Floats, Floats]:
        return np.cos(dependence), -np.sin(dependence)[None]

    def _locate_dependence(self, reported: Floats, least: float) -> Floats | None:
        return np.arccos(reported).clip(least, np.pi - least) if abs(reported[0]) <= 1 else None

    def approximate(self, matrix: Floats) -> Floats:
        rho = _typical_correlation(matrix, self.steps)
        return np.append(self._fit_trend(matrix.diagonal()), np.arccos(rho))

    def contains(self, other: Covariance) -> bool:
        return (
            isinstance(other, Autoregression)
            and np.array_equal(other.steps, self.steps)
            and other.is_heterogeneous <= self.is_heterogeneous
        )


class Antedependence(Process):
    """``g_j = sum_m phi_m g_(j-m) + w_j``, with a polynomial for ``log var(w_j)``.

    So ``C = U diag(var w) U'``, where the inverse of U has ``-phi_m`` on subdiagonal m. The process
    runs through every occasion of the schedule, and C keeps those that have records.
    """

    can_be_diagonal = True
    _variance_name = "innovation_var({})"

    def __init__(
        self, knots: Floats, order: int, degree: int, schedule: Schedule | None = None
    ) -> None:
        times, self._recorded = Schedule.of(knots, schedule)
        lags = range(1, order + 1)
        super().__init__(
            knots,
            powers(rescaled(times, times), degree),
            trend_names(degree, "log_innovation_var"),
            [Parameter(f"phi{lag}({{}})") for lag in lags],
        )
        self._order = order
        self._degree = degree
        self._n_occasions = times.size
        self._shifts = np.array([np.eye(times.size, k=-lag) for lag in lags])

    def last_added(self, free: Bools) -> Bools:
        higher_orders = np.flatnonzero(free[self._dependence])[1:]
        return np.isin(np.arange(self.count), self._dependence.start + higher_orders[-1:])

    def _differences(self, phi: Floats) -> Floats:
        """The inverse of U, which takes the process to its innovations."""
        return np.eye(self._n_occasions) - np.tensordot(phi, self._shifts, 1)

    def _decomposition(self, theta: Floats) -> tuple[Floats, Floats]:
        """U, and the variances of the innovations."""
        sums = linalg.lapack.dtrtri(self._differences(theta[self._dependence]), lower=1)[0]
        return sums, self._relative_variances(theta)

    def _unscaled(self, theta: Floats) -> Floats:
        sums, innovations = self._decomposition(theta)
        kept = sums[self._recorded]
        return kept * innovations @ kept.T

    def _unscaled_derivatives(self, theta: Floats, unscaled: Floats) -> list[Floats]:
        sums, innovations = self._decomposition(theta)
        kept = sums[self._recorded]
        # The covariances of all occasions with the recorded ones.
        cross = unscaled if self._n_occasions == self.size else sums * innovations @ kept.T
        in_trend = [kept * (innovations * column) @ kept.T for column in self._trend_columns]
        return [*in_trend, *(half + half.T for half in kept @ self._shifts @ cross)]

    def _filled(self, matrix: Floats) -> Floats:
        """A covariance of all occasions that is like this one of the recorded occasions."""
        if self._n_occasions == self.size:
            return matrix
        occasions = np.arange(self._n_occasions)
        deviations = np.interp(occasions, self._recorded, np.sqrt(matrix.diagonal()))
        rho = _typical_correlation(matrix, np.diff(self._recorded))
        return linalg.toeplitz(rho**occasions) * np.outer(deviations, deviations)

    def approximate(self, matrix: Floats) -> Floats:
        matrix = self._filled(matrix)
        phi = np.zeros(self._order)
        phi[0] = matrix.diagonal(1).sum() / matrix.diagonal()[:-1].sum()
        differences = self._differences(phi)
        innovations = (differences @ matrix @ differences.T).diagonal()
        return np.append(self._fit_trend(innovations), phi)

    def contains(self, other: Covariance) -> bool:
        return (
            isinstance(other, Antedependence)
            and np.array_equal(other._recorded, self._recorded)
            and other._order <= self._order
            and other._degree <= self._degree
        )
