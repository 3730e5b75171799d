"""The profile likelihood of any smooth function g of the parameters.

A maximum of ``l - w (g - t)^2 / 2`` is exactly a point of the profile, where its slope in g is
``w (g - t)``. So the ordinary trust-region climb serves, with no constraint to solve for, and
boundaries need no care. The signed root of the deviance is nearly linear in g, and Newton's method
on it reaches a limit in two or three climbs.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.errors import NotEstimableError
from sm_combined.estimation.fit import Fit
from sm_combined.estimation.local import local_maximum
from sm_combined.estimation.newton import Effort
from sm_combined.estimation.problem import Problem, State
from sm_combined.estimation.ridge import runaway

_STIFFNESS = 20.0  # of the penalty, over the profile's own curvature
_LARGEST_ROOT = 30.0  # of a variance, in the fit's units: beyond it a limit is infinite


@dataclass(frozen=True)
class Target:
    """A function of the point that gives its value and gradient, and the ends of its range."""

    at: Callable[[Floats], tuple[float, Floats]]
    lowest: float = -np.inf
    highest: float = np.inf


def parameter_target(fit: Fit, position: int) -> Target:
    """A reported parameter."""
    coordinates = fit.coordinates

    def at(point: Floats) -> tuple[float, Floats]:
        return coordinates.reported(point)[position], coordinates.jacobian(point)[position]

    is_positive = (coordinates.is_bounded | coordinates.is_positive)[position]
    return Target(at, 0 if is_positive else -np.inf, coordinates.highest[position])


class Station(NamedTuple):
    """A point of the profile: g, the root of the deviance, and its rise with the distance in g."""

    value: float
    root: float
    rise: float
    point: Floats
    points: int


class _Penalised:
    """Stands in for a problem, with the penalty in its states."""

    def __init__(self, problem: Problem, target: Target, weight: float, goal: float) -> None:
        self._problem, self._target, self._weight, self._goal = problem, target, weight, goal
        self._bend: tuple[Floats, Floats] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._problem, name)

    def _curvature(self, point: Floats, gradient: Floats) -> Floats:
        """Of g. It only steers, so it is kept nearby, and left out between fixed effects."""
        coordinates = self._problem.coordinates
        scale, first = coordinates.scale(point), coordinates.fixed.stop
        if self._bend is None or (abs(point - self._bend[0]) > 0.1 * scale).any():
            bend = np.zeros((point.size,) * 2)
            for i in range(first, point.size):
                step = 1e-3 * scale[i] * (np.arange(point.size) == i)
                bend[i] = (self._target.at(point + step)[1] - gradient) / step[i]
            bend[:first] = bend[:, :first].T
            self._bend = point, np.nan_to_num(bend + bend.T) / 2
        return self._bend[1]

    def state(
        self, point: Floats, points: int, near: State | None = None, exact: bool = False
    ) -> State:
        state = self._problem.state(point, points, near, exact)
        if state.value == -np.inf:
            return state
        value, gradient = self._target.at(point)
        if not np.isfinite([value, *gradient]).all():
            return replace(state, value=-np.inf)
        pull = self._weight * (value - self._goal)
        bend = self._weight * np.outer(gradient, gradient) + pull * self._curvature(point, gradient)
        return replace(
            state,
            value=state.value - pull * (value - self._goal) / 2,
            gradient=state.gradient - pull * gradient,
            hessian=state.hessian - bend,
        )


class Walk:
    """One side of a profile, outwards from the estimate; ``side`` is -1 or 1."""

    def __init__(self, fit: Fit, target: Target, side: int) -> None:
        if fit.plan.is_by_moments:
            raise NotEstimableError("A fit by moments has no likelihood to profile.")
        self._fit, self._target, self._side = fit, target, side
        self._end = target.highest if side > 0 else target.lowest
        value, gradient = target.at(fit.point)
        state, unit = fit.optimum.state, fit.problem.setting.unit
        # A root at zero has no error, but its curvature says how far it can go.
        room = np.minimum(abs(state.hessian.diagonal() + 1e-300) ** -0.5, 0.5 * unit)
        self._room = room * (~fit.optimum.free & fit.problem.finite)
        spread = np.sqrt(abs(gradient @ fit.optimum.covariance @ gradient))
        spread += abs(np.nan_to_num(target.at(fit.point + self._room)[0] - value))
        # An adjustment's Hessian is learnt along the way, so each climb takes over the last one's.
        self._last = state if fit.plan.is_adjusted else None
        self.stations = [Station(value, 0.0, 1 / float(spread or 1), fit.point, state.points)]

    def _climb(self, start: Station, wanted: float, slope: float, rise: float) -> Station | None:
        """Aim at g = ``wanted``, where the log-likelihood should fall with this slope."""
        fit, weight, problem = self._fit, _STIFFNESS * rise**2, self._fit.problem
        goal = wanted + self._side * slope / weight
        penalised = cast(Problem, _Penalised(problem, self._target, weight, goal))
        origin = np.where(start.point == 0, 0.1 * self._room, start.point)
        peak = local_maximum(
            penalised,
            origin,
            problem.finite,
            Effort(100),
            runaway(problem),
            start.points,
            True,
            self._last,
        )
        state = peak.state
        roots = abs(state.point[fit.coordinates.is_root]) - 3 * abs(
            fit.point[fit.coordinates.is_root]
        )
        if (
            peak.halted
            or state.value == -np.inf
            or (roots > _LARGEST_ROOT * problem.setting.unit).any()
        ):
            return None
        self._last = state if problem.plan.is_adjusted else None
        value = self._target.at(state.point)[0]
        root = np.sqrt(2 * max(fit.objective - state.likelihood, 0))
        slope = weight * self._side * (goal - value)
        rise = slope / root if root > 1e-3 and slope > 0 else rise / 3
        self.stations.append(Station(value, root, rise, state.point, state.points))
        return self.stations[-1]

    def reach(self, root: float, tolerance: float = 2e-3) -> float:
        """The g at which the root of the deviance has this size, or the end of the range.

        NaN if the search does not settle, as it may not where g has no value.
        """
        side, origin = self._side, self.stations[0]

        def far(station: Station) -> float:
            return side * (station.value - origin.value)

        room, slack = side * (self._end - origin.value), 1e-6 / origin.rise
        for _ in range(40):
            inner = max((s for s in self.stations if s.root < root), key=far)
            outer = min((s for s in self.stations if s.root >= root), key=far, default=None)
            if room - far(inner) < slack:
                return self._end
            best = min((s for s in (inner, outer) if s), key=lambda s: abs(s.root - root))
            distance = far(best) + (root - best.root) / best.rise
            if abs(best.root - root) < tolerance:
                return origin.value + side * min(distance, room)
            if outer is not None and not far(inner) < distance < far(outer):
                distance = (far(inner) + far(outer)) / 2
            elif outer is None and far(inner) > 0:
                distance = min(distance, 4 * far(inner))
            distance = min(distance, room)
            rise = max(best.rise, 0.3 * root / distance) if outer or distance == room else best.rise
            found = self._climb(best, origin.value + side * distance, root * rise, rise)
            if found is None:
                return self._end if outer is None else outer.value
            if outer is None and found.root < root and far(found) - far(inner) < slack:
                is_extreme = room - far(found) > 10 * slack and self._is_level(found)
                return found.value if is_extreme else self._end
        return self._end if outer is None else np.nan

    def _is_level(self, station: Station) -> bool:
        """Whether g itself goes no further. Otherwise a climb that stalls has met a singularity."""
        slopes = self._target.at(station.point)[1] * self._fit.coordinates.scale(station.point)
        return bool(abs(slopes).max() * self.stations[0].rise < 10)

    def at(self, value: float) -> float:
        """The root of the deviance at this g; NaN if the likelihood has no maximum there."""
        best: Station | None = self.stations[-1]
        for _ in range(40):
            assert best is not None
            root = best.root + best.rise * self._side * (value - best.value)
            if abs(root - best.root) < 1e-4:
                return root
            if (best := self._climb(best, value, max(root, 0) * best.rise, best.rise)) is None:
                break
        return np.nan
