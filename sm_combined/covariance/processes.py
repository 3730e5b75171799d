"""Covariances over time that have few parameters (Jaffrezic and Thompson's structures).

Each is ``s^2 C / m``. The entries are s, the coefficients of a log variance in x, which is time
rescaled to [-1, 1], and those of the dependence. As with a Cholesky factor, a variance of zero and
a correlation of one are ordinary points, where an entry is zero. m is the mean over time of the
variance that the coefficients give. So s stays finite when they run off to put all the variance on
one or two occasions.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg

from sm_combined.arrays import Bools, Floats, Ints
from sm_combined.covariance.blocks import BlockCovariance

_STEP = 1e-7
# An entry that moves the covariance by less than this share has reached a limit.
_SATURATED = 1e-6


class Schedule(NamedTuple):
    """The times of all occasions, and the positions among them of those that have records."""

    times: Floats
    recorded: Ints

    @staticmethod
    def of(knots: Floats, schedule: Schedule | None) -> Schedule:
        """The schedule given, or else that in which every occasion has records."""
        return schedule or Schedule(knots, np.arange(knots.size))


def rescaled(times: Floats, knots: Floats) -> Floats:
    """x, which is -1 at the first knot and 1 at the last."""
    return 2 * (times - knots[0]) / (knots[-1] - knots[0]) - 1


def _jacobian_of(gradient: Callable[[Floats], Floats], entries: Floats) -> Floats:
    steps = _STEP * np.maximum(abs(entries), 1e-2)
    moved = np.array([gradient(entries + step) for step in np.diag(steps)])
    hessian = (moved - gradient(entries)) / steps[:, None]
    return (hessian + hessian.T) / 2


class Process(BlockCovariance, ABC):
    """The covariance of a process at its ``knots``, whose values there are the effects.

    ``trends`` and ``dependence`` name the parameters after the first, with ``{}`` for the term.
    ``columns`` has a row for each trend: what it multiplies in the log variance at each knot.
    """

    _variance_name = "var({})"

    def __init__(
        self, knots: Floats, columns: Floats, trends: Sequence[str], dependence: Sequence[str]
    ) -> None:
        self.knots, self.size, self._trend_columns = knots, knots.size, columns
        self._names = [self._variance_name, *trends, *dependence]
        self._trend, self._dependence = slice(1, 1 + len(trends)), slice(1 + len(trends), None)
        self.whiten, self.block_of = np.eye(self.size), np.zeros(self.size, np.intp)
        self.rows = self.columns = np.zeros(len(self._names), np.intp)
        self.is_variance = np.arange(len(self._names)) == 0
        #: The entry that is zero when all correlations are one, if there is one.
        self.is_decay: Bools = np.zeros(len(self._names), bool)

    @abstractmethod
    def _unit(self, entries: Floats) -> Floats:
        """C."""

    @abstractmethod
    def _unit_slopes(self, entries: Floats, unit: Floats) -> list[Floats]:
        """The derivative of C in each entry after the first."""

    @abstractmethod
    def approximate(self, matrix: Floats) -> Floats:
        """Entries whose covariance is like this positive definite one."""

    def _report(self, dependence: Floats) -> tuple[Floats, Floats]:
        """The dependence as it is reported, and the Jacobian of that."""
        return dependence, np.eye(dependence.size)

    def _locate(self, reported: Floats, least: float) -> Floats | None:
        """The inverse of `_report`, keeping ``least`` away from a boundary."""
        return reported

    def rho_limits(self, rho: float, reach: float) -> Floats:
        """Limits within the range of the correlation, given the half width of Wald's."""
        return np.tanh(np.arctanh(rho) + np.array([-1, 1]) * reach / (1 - rho**2))

    def names(self, term: str, effects: Sequence[str]) -> list[str]:
        return [name.replace("{}", term, 1) for name in self._names]

    def _level(self, entries: Floats) -> tuple[float, Floats]:
        """``s^2 / m``, and its derivatives in s and the coefficients."""
        weights = np.exp(entries[self._trend] @ self._trend_columns)
        level = entries[0] ** 2 / weights.mean()
        in_trend = -level * (self._trend_columns @ weights) / weights.sum()
        return level, np.append(2 * entries[0] / weights.mean(), in_trend)

    def _with_level(self, level: float, trend: Floats) -> Floats:
        """The entries, up to those of the dependence, that give this ``s^2 / m``."""
        return np.append(np.sqrt(level * np.exp(trend @ self._trend_columns).mean()), trend)

    def whitened(self, entries: Floats) -> Floats:
        return self._level(entries)[0] * self._unit(entries)

    def matrix(self, entries: Floats) -> Floats:
        return self.whitened(entries)

    def derivatives(self, entries: Floats) -> Floats:
        unit, (level, in_level) = self._unit(entries), self._level(entries)
        slopes = np.array([np.zeros(unit.shape), *self._unit_slopes(entries, unit)])
        slopes *= level
        slopes[: in_level.size] += in_level[:, None, None] * unit
        return slopes

    def bend(self, entries: Floats, slope: Floats) -> Floats:
        return _jacobian_of(lambda at: np.tensordot(self.derivatives(at), slope, 2), entries)

    def directions(self) -> Floats:
        """Those at a point with nothing special about it."""
        return self.derivatives(self.start(1.0) + 0.1 / np.arange(1, self.rows.size + 1))

    def reported(self, entries: Floats) -> Floats:
        dependence = self._report(entries[self._dependence])[0]
        return np.concatenate([self._level(entries)[:1], entries[self._trend], dependence])

    def jacobian(self, entries: Floats) -> Floats:
        jacobian, at = np.eye(entries.size), self._dependence
        jacobian[0, : at.start] = self._level(entries)[1]
        jacobian[at, at] = self._report(entries[at])[1]
        return jacobian

    def curvature(self, entries: Floats, weights: Floats) -> Floats:
        return _jacobian_of(lambda at: weights @ self.jacobian(at), entries)

    def entries(self, values: Floats, smallest_pivot: float = 0.0) -> Floats | None:
        dependence = self._locate(values[self._dependence], 1e-4 * (smallest_pivot > 0))
        if values[0] < 0 or dependence is None:
            return None
        level = max(values[0], smallest_pivot**2)
        return np.append(self._with_level(level, values[self._trend]), dependence)

    def start(self, deviation: float) -> Floats:
        x = rescaled(self.knots, self.knots)
        return self.approximate(deviation**2 * np.exp(-abs(x[:, None] - x) / 2))

    def step_scales(self, unit: float) -> Floats:
        scales = np.where(self.is_variance, 0.5 * unit, 0.5)
        scales[self._trend] = 2.0
        return scales

    def saturated(self, entries: Floats) -> Bools:
        found = np.zeros(entries.size, bool)
        if entries[0] == 0 or not np.isfinite(entries).all():
            return found
        entries = np.append(1.0, entries[1:])
        moves = self.derivatives(entries).reshape(entries.size, -1) / self.matrix(entries).max()
        moves *= np.maximum(abs(entries), 1)[:, None]
        for i in range(entries.size):  # what is left once the earlier entries have done their part
            length = np.linalg.norm(moves[i])
            found[i] = length < _SATURATED
            if not found[i]:
                moves[i + 1 :] -= np.outer(moves[i + 1 :] @ moves[i], moves[i]) / length**2
        return found

    def on_boundary(self, entries: Floats) -> Bools:
        return self.idle(entries == 0, np.zeros(entries.size, bool)) | self.saturated(entries)

    def idle(self, zero: Bools, negligible: Bools) -> Bools:
        """Without a variance nothing else matters, and without decay nothing after it."""
        return zero[0] | np.logical_or.accumulate(self.is_decay & (zero | negligible))

    def _fit_trend(self, variances: Floats) -> Floats:
        """The entry s and the coefficients, by least squares on the log scale."""
        design = np.column_stack([np.ones(variances.size), self._trend_columns.T])
        found = np.linalg.lstsq(design, np.log(variances), rcond=None)[0]
        return self._with_level(np.exp(found[0]), found[1:])


def trend_names(degree: int, stem: str = "log_var") -> list[str]:
    """Of the coefficients of x, x^2 and so on."""
    return [f"{stem}({{}}, x{f'^{power}' * (power > 1)})" for power in range(1, degree + 1)]


def powers(x: Floats, degree: int) -> Floats:
    """x, x^2 and so on, along a new first axis."""
    return np.array([x**power for power in range(1, degree + 1)]).reshape(degree, *x.shape)


def neighbour_correlations(matrix: Floats) -> Floats:
    """Those of each occasion with the next."""
    deviations = np.sqrt(matrix.diagonal())
    return matrix.diagonal(1) / (deviations[1:] * deviations[:-1])


def _per_occasion(coefficients: Floats, lags: Ints) -> Floats:
    """The coefficients over one occasion that compound to these over ``lags`` occasions."""
    signs = np.where(lags % 2, np.sign(coefficients), 1)
    return signs * abs(coefficients) ** (1 / lags)


class Autoregression(Process):
    """``rho^lag`` in occasions, with ``rho = cos(entry)``.

    The variance is constant, or each of the occasions named ``later`` has its own.
    """

    def __init__(
        self, knots: Floats, later: Sequence[str] = (), schedule: Schedule | None = None
    ) -> None:
        trends = [f"log_var_ratio({{}}, {name})" for name in later]
        super().__init__(knots, np.eye(knots.size)[1 : 1 + len(later)], trends, ["rho({})"])
        self.is_decay[-1] = True
        recorded = Schedule.of(knots, schedule).recorded
        self._lags = abs(recorded[:, None] - recorded)

    def _spread(self, entries: Floats) -> Floats:
        deviations = np.exp(entries[self._trend] @ self._trend_columns / 2)
        return np.outer(deviations, deviations)

    def _unit(self, entries: Floats) -> Floats:
        return self._spread(entries) * np.cos(entries[-1]) ** self._lags

    def _unit_slopes(self, entries: Floats, unit: Floats) -> list[Floats]:
        in_rho = self._lags * np.cos(entries[-1]) ** (self._lags - 1).clip(0)
        in_trend = [unit * (column[:, None] + column) / 2 for column in self._trend_columns]
        return [*in_trend, -np.sin(entries[-1]) * self._spread(entries) * in_rho]

    def _report(self, dependence: Floats) -> tuple[Floats, Floats]:
        return np.cos(dependence), -np.sin(dependence)[None]

    def _locate(self, reported: Floats, least: float) -> Floats | None:
        return np.arccos(reported).clip(least, np.pi - least) if abs(reported[0]) <= 1 else None

    def approximate(self, matrix: Floats) -> Floats:
        rho = _per_occasion(neighbour_correlations(matrix), self._lags.diagonal(1)).mean()
        rho = rho.clip(-0.99, 0.99)
        return np.append(self._fit_trend(matrix.diagonal()), np.arccos(rho))


class Antedependence(Process):
    """``g_j = sum_m phi_m g_(j-m) + w_j``, with a polynomial for ``log var(w_j)``.

    So ``C = U diag(var w) U'``, where the inverse of U has ``-phi_m`` on subdiagonal m. The process
    runs through every occasion of the schedule, and C keeps those that have records.
    """

    _variance_name = "innovation_var({})"

    def __init__(
        self, knots: Floats, order: int, degree: int, schedule: Schedule | None = None
    ) -> None:
        lags = range(1, order + 1)
        trends = trend_names(degree, "log_innovation_var")
        self._times, self._recorded = Schedule.of(knots, schedule)
        columns = powers(rescaled(self._times, self._times), degree)
        super().__init__(knots, columns, trends, [f"phi{lag}({{}})" for lag in lags])
        self._shifts = np.array([np.eye(self._times.size, k=-lag) for lag in lags])

    def last_added(self, free: Bools) -> Bools:
        later = np.flatnonzero(free[self._dependence])[1:]
        return np.isin(np.arange(free.size), self._dependence.start + later[-1:])

    def _differences(self, phi: Floats) -> Floats:
        return np.eye(self._times.size) - np.tensordot(phi, self._shifts, 1)

    def _parts(self, entries: Floats) -> tuple[Floats, Floats]:
        differences = self._differences(entries[self._dependence])
        sums = linalg.lapack.dtrtri(differences, lower=1)[0]
        return sums, np.exp(entries[self._trend] @ self._trend_columns)

    def _unit(self, entries: Floats) -> Floats:
        sums, innovations = self._parts(entries)
        kept = sums[self._recorded]
        return kept * innovations @ kept.T

    def _unit_slopes(self, entries: Floats, unit: Floats) -> list[Floats]:
        sums, innovations = self._parts(entries)
        kept = sums[self._recorded]
        # The covariances of all occasions with the recorded ones.
        cross = unit if self._times.size == self.size else sums * innovations @ kept.T
        in_trend = [kept * (innovations * column) @ kept.T for column in self._trend_columns]
        return [*in_trend, *(half + half.T for half in kept @ self._shifts @ cross)]

    def _filled(self, matrix: Floats) -> Floats:
        """A covariance of all occasions that is like this one of the recorded occasions."""
        if self._times.size == self.size:
            return matrix
        occasions = np.arange(self._times.size)
        deviations = np.interp(occasions, self._recorded, np.sqrt(matrix.diagonal()))
        rho = _per_occasion(neighbour_correlations(matrix), np.diff(self._recorded)).mean()
        correlations = linalg.toeplitz(rho.clip(-0.99, 0.99) ** occasions)
        return correlations * np.outer(deviations, deviations)

    def approximate(self, matrix: Floats) -> Floats:
        matrix = self._filled(matrix)
        phi = np.zeros(len(self._shifts))
        phi[0] = matrix.diagonal(1).sum() / matrix.diagonal()[:-1].sum()
        differences = self._differences(phi)
        innovations = (differences @ matrix @ differences.T).diagonal()
        return np.append(self._fit_trend(innovations), phi)
