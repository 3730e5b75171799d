"""Newton's method in a trust region (More and Sorensen 1983), with exact Hessians."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from sm_combined.arrays import Bools, Floats
from sm_combined.estimation.problem import Problem, State

#: Says whether a climb should be given up.
Halt = Callable[[State], bool]


class Quadratic:
    """The local model of the log-likelihood in the ``free`` coordinates, each over its scale."""

    def __init__(self, problem: Problem, state: State, free: Bools) -> None:
        self._free = free
        self._scale = scale = problem.coordinates.scale(state.point)[free]
        information = state.hessian[free][:, free] * -np.outer(scale, scale)
        self.curvatures, self.axes = np.empty(0), information
        if scale.size:
            self.curvatures, self.axes, _ = lapack.dsyevd(information)
        self._slopes = state.gradient[free] * scale @ self.axes
        self.is_concave = bool((self.curvatures > 0).all())
        self.newton = self._slopes / np.maximum(abs(self.curvatures), 1e-100)
        #: The squared distance to the optimum, in standard errors; twice the gain that is left.
        self.decrement = float(self._slopes @ self.newton)

    def step(self, radius: float) -> tuple[Floats, float, float]:
        """The best step within the radius: in coordinates, its scaled length, its promised gain."""
        curvatures, slopes, along = self.curvatures, self._slopes, self.newton
        if not self.is_concave or along @ along > radius**2:
            lifted = curvatures - min(curvatures[0], 0)
            # From below, Newton's method on 1/length rises to the right shift without passing it.
            shift = max(float((abs(slopes) / radius - lifted).max()), 1e-12)
            for _ in range(20):
                along = slopes / (lifted + shift)
                length = np.sqrt(along @ along)
                if length < 1.05 * radius:
                    break
                shift += length**2 / (along**2 / (lifted + shift)).sum() * (length / radius - 1)
            if curvatures[0] < 0 and length < 0.9 * radius:  # a saddle, with no slope to follow
                along[0] = np.copysign(np.sqrt(radius**2 - along[1:] @ along[1:]), along[0])
        step = np.zeros(self._free.size)
        step[self._free] = self._scale * (self.axes @ along)
        return step, float(np.sqrt(along @ along)), float(along @ (slopes - curvatures * along / 2))

    def covariance(self) -> Floats:
        """The inverse information, with zeros for the coordinates that are held."""
        spread = np.zeros((self._free.size, self._scale.size))
        spread[self._free] = self._scale[:, None] * self.axes
        return spread / self.curvatures @ spread.T


@dataclass
class Effort:
    """How many more Newton steps may be taken, and how many have been."""

    allowed: int
    taken: int = 0


def climb(
    problem: Problem,
    state: State,
    free: Bools,
    tolerance: float,
    effort: Effort,
    halt: Halt | None = None,
    share: float = 0.0,
) -> State:
    """Go uphill until the decrement is below ``tolerance`` or this ``share`` of its first value."""
    if state.value == -np.inf or not free.any():
        return state
    radius, model = 1.0, Quadratic(problem, state, free)
    tolerance = max(tolerance, share * min(model.decrement, 100))
    noise = problem.rounding_error + 1e-14 * (abs(state.value) + problem.n_rows)
    while effort.taken < effort.allowed and radius > 1e-10:
        if model.decrement < tolerance and model.curvatures[0] > -1e-8:
            break
        step, length, promised = model.step(radius)
        effort.taken += 1
        trial = problem.state(state.point + step, state.points, state, state.is_exact)
        gain = trial.value - state.value
        if promised < 10 * noise:  # the value cannot judge so small a step, but the gradient can
            following = Quadratic(problem, trial, free)
            if not (gain > -100 * noise and following.decrement < model.decrement):
                break
            state, model = trial, following
            continue
        if gain < 0.25 * promised:
            radius = length / 3
        elif gain > 0.75 * promised:
            radius = max(radius, 2 * length)
        if gain > 0:
            state, model = trial, Quadratic(problem, trial, free)
            if halt is not None and halt(state):
                break
    return state
