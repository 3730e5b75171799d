"""The character process: ``v(s) v(t) rho^|f(s) - f(t)|``, at any times.

``log v^2`` is a polynomial in x. f is time itself, or ``(t^lambda - 1) / lambda``. Inside the fit,
f is scaled to run from 0 to 1, and the correlation is ``exp(-entry^2 |f(s) - f(t)|)``.

Its rows are coded by their weights in a linear interpolation between the knots. At a knot that is
an indicator, and anywhere it gives back the time.
"""

from __future__ import annotations

import copy

import numpy as np
from scipy import special

from sm_combined.arrays import Bools, Floats, Ints
from sm_combined.covariance.processes import (
    Process,
    neighbour_correlations,
    powers,
    rescaled,
    trend_names,
)
from sm_combined.covariance.relationship import Relationship


def _log_exprel_slope(z: Floats) -> Floats:
    small = abs(z) < 1e-2
    safe = np.where(small, 1.0, z)
    return 0.5 + np.where(small, z / 12 - z**3 / 720, 0.5 / np.tanh(safe / 2) - 1 / safe)


class CharacterProcess(Process):
    """Its matrices are at the knots, or at the pairs of times given to `between`.

    ``gap`` is the least distance between two of the fitted times.
    """

    def __init__(self, knots: Floats, gap: float, degree: int, stationary: bool) -> None:
        columns, dependence = powers(rescaled(knots, knots), degree), ["rho({})", "lambda({})"]
        super().__init__(knots, columns, trend_names(degree), dependence[: 2 - stationary])
        self.is_decay[degree + 1] = True
        self._degree, self.is_stationary, self._gap = degree, stationary, gap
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
        if not self.is_off_knots(design):
            return super().variances(design, entries)
        return self._level(entries)[0] * self._deviations(entries, design @ self.knots) ** 2

    def is_off_knots(self, design: Floats) -> bool:
        """A row with weight on knots that are not neighbours is an average of the effects."""
        used = design != 0
        widths = self.size - used[:, ::-1].argmax(axis=1) - used.argmax(axis=1)
        return bool(widths.max(initial=0) == 2)

    def saturated(self, entries: Floats) -> Bools:
        """A correlation that has died out between knots may be alive between closer times."""
        times = np.append(self.knots, self.knots[0] + self._gap)
        at = np.arange(times.size)
        return Process.saturated(self.between(times, at[:, None], at), entries)

    def _deviations(self, entries: Floats, times: Floats) -> Floats:
        return np.exp(entries[self._trend] @ powers(rescaled(times, self.knots), self._degree) / 2)

    def _clock(self, entries: Floats, times: Floats) -> Floats:
        if self.is_stationary:
            return (rescaled(times, self.knots) + 1) / 2
        return self._transformed(entries[-1], times) / self._transformed(
            entries[-1], self.knots[-1]
        )

    def _transformed(self, power: float, times: Floats) -> Floats:
        """f, of the times over the first knot."""
        logs = np.log(times / self.knots[0])
        return logs * special.exprel(power * logs)

    def _growth(self, power: float, times: Floats) -> Floats:
        """The derivative of the log of `_transformed` in the power."""
        logs = np.log(times / self.knots[0])
        return logs * _log_exprel_slope(power * logs)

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
        decay, clock = entries[self._degree + 1], self._clock(entries, self._times)
        lags, power = self._lags(clock), entries[-1]
        slopes.append(-2 * decay * abs(lags) * unit)
        if not self.is_stationary:
            in_power = clock * (
                self._growth(power, self._times) - self._growth(power, self.knots[-1])
            )
            slopes.append(-(decay**2) * np.sign(lags) * self._lags(in_power) * unit)
        return slopes

    def _pace(self, dependence: Floats) -> float:
        """How far the scaled f moves for each unit of the reported one."""
        first, last = self.knots[[0, -1]]
        if self.is_stationary:
            return 1 / (last - first)
        return float(first ** -dependence[1] / self._transformed(dependence[1], last))

    def _report(self, dependence: Floats) -> tuple[Floats, Floats]:
        pace, decay = self._pace(dependence), dependence[0]
        rho, jacobian = np.exp(-pace * decay**2), np.eye(dependence.size)
        jacobian[0, 0] = -2 * rho * pace * decay
        if not self.is_stationary:
            growth = np.log(self.knots[0]) + self._growth(dependence[1], self.knots[-1])
            jacobian[0, 1] = rho * pace * decay**2 * growth
        return np.append(rho, dependence[1:]), jacobian

    def _locate(self, reported: Floats, least: float) -> Floats | None:
        if not 0 < reported[0] <= 1:
            return None
        decay = np.sqrt(abs(np.log(reported[0])) / self._pace(reported))
        return np.append(max(decay, least), reported[1:])

    def rho_limits(self, rho: float, reach: float) -> Floats:
        # On the log of the decay, unless that is so near zero that its error is the better scale.
        decay, reach = -np.log(rho), reach / rho
        scale = max(decay, reach)
        return np.exp(-np.maximum(decay + scale * np.expm1(np.array([1, -1]) * reach / scale), 0))

    def approximate(self, matrix: Floats) -> Floats:
        decay = np.sqrt(-np.log(neighbour_correlations(matrix).clip(0.1, 0.995)).sum())
        dependence = [decay, 1.0][: 2 - self.is_stationary]
        return np.append(self._fit_trend(matrix.diagonal()), dependence)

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
        for rows in np.split(order, np.unique(times[order], return_index=True)[1])[1:]:
            moved = np.arange(levels) if relationship else np.unique(codes[rows])
            fresh = rng.standard_normal((moved.size, count))
            fresh = relationship.root_times(fresh) if relationship else fresh
            kept = np.exp(last[moved] - clock[rows[0]])[:, None].clip(max=1)
            state[moved] = kept * state[moved] + np.sqrt(1 - kept**2) * fresh
            drawn[rows], last[moved] = state[codes[rows]], clock[rows[0]]
        return np.sqrt(self._level(entries)[0]) * self._deviations(entries, times) * drawn.T
