"""Upper limits for variances estimated at zero, where a standard error says nothing."""

from __future__ import annotations

import numpy as np
from scipy import special

from sm_combined.arrays import Bools, Floats
from sm_combined.estimation.fit import Fit
from sm_combined.estimation.local import local_maximum
from sm_combined.estimation.newton import Effort
from sm_combined.estimation.pareto import runaway

_LARGEST_ROOT = 30.0


def _ray(fit: Fit, position: int) -> tuple[Floats, Bools]:
    """The direction that raises this variance, and the coordinates held while it is profiled."""
    direction, held = np.zeros(fit.point.size), np.arange(fit.point.size) == position
    direction[position] = 1
    for span in fit.coordinates.spans:
        if held[span.at].any():
            covariance = span.term.covariance
            effect = covariance.rows[position - span.at.start]
            direction[span.at] = covariance.ray(effect)
            held[span.at] = covariance.block_of[covariance.rows] == covariance.block_of[effect]
    return direction, held


def profile_end(fit: Fit, position: int, alpha: float) -> Floats | None:
    """The point where the profile likelihood of a zero variance has fallen to its limit.

    Other variances and covariances of the same block stay where they are. None if it never falls
    that far.
    """
    problem, state = fit.problem, fit.optimum.state
    direction, held = _ray(fit, position)
    target = special.ndtri(alpha / 2) ** 2 / 2
    unit = problem.setting.unit
    bend = abs(direction @ state.hessian @ direction)
    length, low, high = (
        min(np.sqrt(2 * target / max(bend, 1e-8 / unit**2)), 0.5 * unit),
        0.0,
        np.inf,
    )
    # Another variance at zero may well rise once this one is forced up, so give it room.
    others = ~held & ~fit.optimum.free & fit.coordinates.is_root
    point, points = state.point, state.points
    for _ in range(40):
        start = np.where(held, fit.point + length * direction, point)
        start[others & (start == 0)] = 1e-3 * length
        peak = local_maximum(
            problem,
            fit.optimum.rule,
            start,
            ~held,
            Effort(50),
            runaway(problem),
            points=points,
            scouting=True,
        )
        if peak.halted:
            return None
        drop, point, points = fit.llf - peak.state.value, peak.state.point, peak.state.points
        if abs(drop - target) < 1e-4:
            break
        low, high = (length, high) if drop < target else (low, length)
        if low > _LARGEST_ROOT * unit:
            return None
        # Locally the drop is a power of the length.
        power = -length * (peak.state.gradient @ direction) / drop if drop > 0 else 0
        length *= np.clip((target / drop) ** (1 / max(power, 0.5)), 0.2, 3) if drop > 0 else 3
        if not low < length < high:
            length = (low + high) / 2
    return point
