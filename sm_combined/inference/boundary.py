"""Upper limits for variances estimated at zero, where a standard error says nothing."""

from __future__ import annotations

from scipy import special

from sm_combined.arrays import Floats
from sm_combined.estimation.fit import Fit
from sm_combined.inference.profile import Walk, parameter_target


def profile_end(fit: Fit, position: int, alpha: float) -> Floats | None:
    """The point where the profile likelihood of a zero variance has fallen to its limit.

    None if it never falls that far.
    """
    if (position, alpha) not in fit.profile_ends:
        walk, root = Walk(fit, parameter_target(fit, position), 1), -special.ndtri(alpha / 2)
        walk.reach(root, 1e-4)
        last = walk.stations[-1]
        fit.profile_ends[position, alpha] = last.point if last.root > root - 0.05 else None
    return fit.profile_ends[position, alpha]
