"""The character process: ``v(s) v(t) rho^|f(s) - f(t)|``, at any times.

``log v^2`` is a polynomial in x. f is time itself, or ``(t^lambda - 1) / lambda``. Inside the fit,
f is scaled to span about 1, and the correlation is ``exp(-entry^2 |f(s) - f(t)|)``.

Its rows are coded by their weights in a linear interpolation between the knots. At a knot that is
an indicator, and anywhere it gives back the time.
"""

from __future__ import annotations

import copy

import numpy as np
from scipy import special

from sm_combined.arrays import Floats, Ints
from sm_combined.covariance.processes import (
    Process,
    neighbour_correlations,
    powers,
    rescaled,
    trend_names,
)
from sm_combined.covariance.relationship import Relationship


def _exprel_slope(z: Floats) -> Floats:
    small = abs(z) < 1e-4
    safe = np.where(small, 1.0, z)
    return np.where(small, 0.5 + z / 3 + z**2 / 8, (np.exp(safe) - special.exprel(safe)) / safe)


class CharacterProcess(Process):
    """Its matrices are at the knots, or at the pairs of times given to `between`."""

    def __init__(self, knots: Floats, degree: int, stationary: bool) -> None:
        super().__init__(knots, trend_names(degree), ["rho({})", "lambda({})"][: 2 - stationary])
        self.is_decay[degree + 1] = True
        self._degree, self.is_stationary = degree, stationary
        self._span = knots[-1] - knots[0]
        self._middle = 1.0 if stationary else np.sqrt(knots[0] * knots[-1])
        self._times = knots
        self._first, self._second = np.arange(self.size)[:, None], np.arange(self.size)

    def between(self, times: Floats, first: Ints, second: Ints) -> CharacterProcess:
        """The same process, for pairs of these times. The two indices are broadcast."""
        other = copy.copy(self)
        other._times, other._first, other._second = times, first, second
        return other

    def cross(self, entries: Floats, first: Floats, second: Floats) -> Floats:
        """The covariance of each of some times with each of others."""
        at = np.arange(first.size + second.size)
        pairs = self.between(np.append(first, second), at[: first.size, None], at[first.size :])
        return pairs.matrix(entries)

    def variances(self, design: Floats, entries: Floats) -> Floats:
        return entries[0] ** 2 * self._deviations(entries, design @ self.knots) ** 2

    def is_off_knots(self, design: Floats) -> bool:
        return np.count_nonzero(design) > len(design)

    def _deviations(self, entries: Floats, times: Floats) -> Floats:
        return np.exp(entries[self._trend] @ powers(rescaled(times, self.knots), self._degree) / 2)

    def _clock(self, entries: Floats, times: Floats) -> Floats:
        if self.is_stationary:
            return (times - self.knots[0]) / self._span
        logs = np.log(times / self._middle)
        return logs * special.exprel(entries[-1] * logs) * self._middle / self._span

    def _lags(self, clock: Floats) -> Floats:
        return clock[self._first] - clock[self._second]

    def _unit(self, entries: Floats) -> Floats:
        deviations = self._deviations(entries, self._times)
        lags = abs(self._lags(self._clock(entries, self._times)))
        correlations = np.exp(-(entries[self._degree + 1] ** 2) * lags)
        return deviations[self._first] * deviations[self._second] * correlations

    def _unit_slopes(self, entries: Floats, unit: Floats) -> list[Floats]:
        halves = powers(rescaled(self._times, self.knots), self._degree) / 2
        slopes = [unit * (half[self._first] + half[self._second]) for half in halves]
        decay, lags = entries[self._degree + 1], self._lags(self._clock(entries, self._times))
        slopes.append(-2 * decay * abs(lags) * unit)
        if not self.is_stationary:
            logs = np.log(self._times / self._middle)
            in_power = logs**2 * _exprel_slope(entries[-1] * logs) * self._middle / self._span
            slopes.append(-(decay**2) * np.sign(lags) * self._lags(in_power) * unit)
        return slopes

    def _pace(self, dependence: Floats) -> float:
        """How far the scaled f moves for each unit of the reported one."""
        power = 1.0 if self.is_stationary else dependence[1]
        return float(self._middle ** (1 - power) / self._span)

    def _report(self, dependence: Floats) -> tuple[Floats, Floats]:
        pace, decay = self._pace(dependence), dependence[0]
        rho, jacobian = np.exp(-pace * decay**2), np.eye(dependence.size)
        slopes = rho * pace * decay * np.array([-2, decay * np.log(self._middle)])
        jacobian[0] = slopes[: dependence.size]
        return np.append(rho, dependence[1:]), jacobian

    def _locate(self, reported: Floats, least: float) -> Floats | None:
        if not 0 < reported[0] <= 1:
            return None
        decay = np.sqrt(abs(np.log(reported[0])) / self._pace(reported))
        return np.append(max(decay, least), reported[1:])

    def rho_limits(self, rho: float, reach: float) -> Floats:
        return rho ** np.exp(np.array([-1, 1]) * reach / (rho * np.log(rho)))

    def approximate(self, matrix: Floats) -> Floats:
        decay = np.sqrt(-np.log(neighbour_correlations(matrix).clip(0.1, 0.995)).sum())
        columns = powers(rescaled(self.knots, self.knots), self._degree)
        dependence = [decay, 1.0][: 2 - self.is_stationary]
        return np.append(self._fit_trend(columns, matrix.diagonal()), dependence)

    def draw(
        self,
        entries: Floats,
        design: Floats,
        codes: Ints,
        relationship: Relationship | None,
        rng: np.random.Generator,
        count: int,
    ) -> Floats:
        """New values of the process in each row, as (count, rows). It is a Markov process."""
        times = design @ self.knots
        levels = len(relationship.labels) if relationship else codes.max(initial=0) + 1
        clock = entries[self._degree + 1] ** 2 * self._clock(entries, times)
        state, last = np.zeros((levels, count)), np.full(levels, -np.inf)
        drawn, order = np.empty((times.size, count)), np.argsort(times)
        for rows in np.split(order, np.flatnonzero(np.diff(times[order])) + 1):
            moved = np.arange(levels) if relationship else np.unique(codes[rows])
            fresh = rng.standard_normal((moved.size, count))
            fresh = relationship.root_times(fresh) if relationship else fresh
            kept = np.exp(last[moved] - clock[rows[0]])[:, None].clip(max=1)
            state[moved] = kept * state[moved] + np.sqrt(1 - kept**2) * fresh
            drawn[rows], last[moved] = state[codes[rows]], clock[rows[0]]
        return entries[0] * self._deviations(entries, times) * drawn.T
