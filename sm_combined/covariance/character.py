"""The character process: ``v(s) v(t) rho^|f(s) - f(t)|``, at any times.

``log v^2`` is a polynomial in rescaled time. f is time itself, or ``(t^lambda - 1) / lambda``.
Inside the fit f is scaled to run from 0 to 1, and the correlation is
``exp(-theta^2 |f(s) - f(t)|)``, so that theta is the root of a rate of decay.

Its rows are coded by their weights in a linear interpolation between the knots. At a knot that is
an indicator, and anywhere it gives back the time.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import special

from sm_combined.arrays import Bools, Floats, Ints
from sm_combined.covariance.base import ContinuousCovariance, Covariance
from sm_combined.covariance.occasions import Autoregression
from sm_combined.covariance.parameters import Kind, Parameter
from sm_combined.covariance.processes import (
    Process,
    neighbour_correlations,
    powers,
    rescaled,
    trend_names,
)
from sm_combined.covariance.relationship import Relationship

# A start takes neighbours' correlations within this range, whose logs are finite and not zero.
_STARTING_CORRELATIONS = (0.1, 0.995)
# Below this the closed form of a derivative cancels, and three terms of its series are exact.
_SERIES_BELOW = 1e-2


class _Pairs(NamedTuple):
    """The pairs of times that a matrix is for: ``times[first]`` with ``times[second]``."""

    times: Floats
    first: Ints
    second: Ints


def _log_exprel_derivative(z: Floats) -> Floats:
    is_small = abs(z) < _SERIES_BELOW
    safe = np.where(is_small, 1.0, z)
    return 0.5 + np.where(is_small, z / 12 - z**3 / 720, 0.5 / np.tanh(safe / 2) - 1 / safe)


class CharacterProcess(Process, ContinuousCovariance):
    """``gap`` is the least distance between two of the fitted times."""

    def __init__(
        self, knots: Floats, gap: float, degree: int, stationary: bool, pairs: _Pairs | None = None
    ) -> None:
        dependence = [Parameter("rho({})", Kind.CORRELATION)]
        if not stationary:
            dependence.append(Parameter("lambda({})"))
        trend_columns = powers(rescaled(knots, knots), degree)
        super().__init__(knots, trend_columns, trend_names(degree), dependence)
        self._gap = gap
        self._degree = degree
        self._is_stationary = stationary
        self.can_be_constant = stationary  # lambda would mean nothing there
        positions = np.arange(self.size)
        self._pairs = pairs or _Pairs(knots, positions[:, None], positions)

    def between(self, times: Floats, first: Ints, second: Ints) -> CharacterProcess:
        pairs = _Pairs(times, first, second)
        return CharacterProcess(self.knots, self._gap, self._degree, self._is_stationary, pairs)

    def variances(self, design: Floats, theta: Floats) -> Floats:
        if not self.is_off_knots(design):
            return super().variances(design, theta)
        return self._scale(theta)[0] * self._deviations(theta, design @ self.knots) ** 2

    def is_off_knots(self, design: Floats) -> bool:
        """A row with weight on knots that are not neighbours is an average of the effects."""
        is_used = design != 0
        widths = self.size - is_used[:, ::-1].argmax(axis=1) - is_used.argmax(axis=1)
        return bool(widths.max(initial=0) == 2)

    def saturated(self, theta: Floats) -> Bools:
        """A correlation that has died out between knots may be alive between closer times."""
        times = np.append(self.knots, self.knots[0] + self._gap)
        positions = np.arange(times.size)
        return Process.saturated(self.between(times, positions[:, None], positions), theta)

    def contains(self, other: Covariance) -> bool:
        if isinstance(other, Autoregression):  # which it is, if the occasions are evenly spaced
            if other.is_heterogeneous or not np.array_equal(other.knots, self.knots):
                return False
            spacings = np.diff(self.knots) / other.steps
            return np.allclose(spacings, spacings[0])
        return (
            isinstance(other, CharacterProcess)
            and other._degree <= self._degree
            and other._is_stationary >= self._is_stationary
        )

    def _root_of_decay(self, theta: Floats) -> float:
        return theta[self._dependence.start]

    def _deviations(self, theta: Floats, times: Floats) -> Floats:
        logs = theta[self._trend] @ powers(rescaled(times, self.knots), self._degree)
        return np.exp((logs - self._log_largest(theta)) / 2)

    def _scaled_time(self, theta: Floats, times: Floats) -> Floats:
        """f, scaled to run from 0 at the first knot to 1 at the last."""
        if self._is_stationary:
            return (rescaled(times, self.knots) + 1) / 2
        power = theta[-1]
        return self._box_cox(power, times) / self._box_cox(power, self.knots[-1])

    def _box_cox(self, power: float, times: Floats) -> Floats:
        """f, of the times over the first knot."""
        logs = np.log(times / self.knots[0])
        return logs * special.exprel(power * logs)

    def _log_box_cox_derivative(self, power: float, times: Floats) -> Floats:
        """The derivative of the log of `_box_cox` in the power."""
        logs = np.log(times / self.knots[0])
        return logs * _log_exprel_derivative(power * logs)

    def _differences(self, values: Floats) -> Floats:
        """For each pair of times, the value at the first less that at the second."""
        return values[self._pairs.first] - values[self._pairs.second]

    def _unscaled(self, theta: Floats) -> Floats:
        times, first, second = self._pairs
        deviations = self._deviations(theta, times)
        lags = abs(self._differences(self._scaled_time(theta, times)))
        correlations = np.exp(-(self._root_of_decay(theta) ** 2) * lags)
        return deviations[first] * deviations[second] * correlations

    def _unscaled_derivatives(self, theta: Floats, unscaled: Floats) -> list[Floats]:
        times, first, second = self._pairs
        halves = powers(rescaled(times, self.knots), self._degree) / 2
        found = [unscaled * (half[first] + half[second]) for half in halves]
        root = self._root_of_decay(theta)
        scaled = self._scaled_time(theta, times)
        lags = self._differences(scaled)
        found.append(-2 * root * abs(lags) * unscaled)
        if not self._is_stationary:
            at_times = self._log_box_cox_derivative(theta[-1], times)
            at_end = self._log_box_cox_derivative(theta[-1], self.knots[-1])
            of_lags = self._differences(scaled * (at_times - at_end))
            found.append(-(root**2) * np.sign(lags) * of_lags * unscaled)
        return found

    def _time_unit(self, dependence: Floats) -> float:
        """How far the scaled f moves for each unit of the reported one."""
        first, last = self.knots[[0, -1]]
        if self._is_stationary:
            return 1 / (last - first)
        power = dependence[1]
        return float(first**-power / self._box_cox(power, last))

    def _report_dependence(self, dependence: Floats) -> tuple[Floats, Floats]:
        unit = self._time_unit(dependence)
        root = dependence[0]
        rho = np.exp(-unit * root**2)
        jacobian = np.eye(dependence.size)
        jacobian[0, 0] = -2 * rho * unit * root
        if not self._is_stationary:
            at_end = self._log_box_cox_derivative(dependence[1], self.knots[-1])
            jacobian[0, 1] = rho * unit * root**2 * (np.log(self.knots[0]) + at_end)
        return np.append(rho, dependence[1:]), jacobian

    def _locate_dependence(self, reported: Floats, least: float) -> Floats | None:
        if not 0 < reported[0] <= 1:
            return None
        root = np.sqrt(abs(np.log(reported[0])) / self._time_unit(reported))
        return np.append(max(root, least), reported[1:])

    def _correlation_limits(self, correlation: float, half_width: float) -> Floats:
        # On the log of the decay, unless that is so near zero that its error is the better scale.
        decay = -np.log(correlation)
        in_decay = half_width / correlation
        scale = max(decay, in_decay)
        decays = decay + scale * np.expm1(np.array([in_decay, -in_decay]) / scale)
        return np.exp(-np.maximum(decays, 0))

    def approximate(self, matrix: Floats) -> Floats:
        correlations = neighbour_correlations(matrix).clip(*_STARTING_CORRELATIONS)
        root = np.sqrt(-np.log(correlations).sum())
        dependence = [root] if self._is_stationary else [root, 1.0]
        return np.append(self._fit_trend(matrix.diagonal()), dependence)

    def draw(
        self,
        theta: Floats,
        design: Floats,
        codes: Ints,
        relationship: Relationship | None,
        rng: np.random.Generator,
        count: int,
    ) -> Floats:
        """It is a Markov process, so each level steps from one of its times to the next."""
        times = design @ self.knots
        n_levels = len(relationship.labels) if relationship else codes.max(initial=0) + 1
        decayed = self._root_of_decay(theta) ** 2 * self._scaled_time(theta, times)
        state = np.zeros((n_levels, count))
        last_decayed = np.full(n_levels, -np.inf)
        drawn = np.empty((times.size, count))
        order = np.argsort(times)
        firsts = np.unique(times[order], return_index=True)[1]
        for rows in np.split(order, firsts)[1:]:
            levels = np.arange(n_levels) if relationship else np.unique(codes[rows])
            innovations = rng.standard_normal((levels.size, count))
            if relationship:
                innovations = relationship.root_times(innovations)
            kept = np.exp(last_decayed[levels] - decayed[rows[0]])[:, None].clip(max=1)
            state[levels] = kept * state[levels] + np.sqrt(1 - kept**2) * innovations
            last_decayed[levels] = decayed[rows[0]]
            drawn[rows] = state[codes[rows]]
        return np.sqrt(self._scale(theta)[0]) * self._deviations(theta, times) * drawn.T
