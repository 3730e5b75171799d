"""Estimating variances and shapes from the adjusted likelihood.

Cox and Reid's adjustment is the counterpart of REML for outcomes that are not normal. The "plain"
likelihood is the one without it.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.estimation.convergence import is_usable
from sm_combined.estimation.correction import integrate_and_maximise
from sm_combined.estimation.fit import Fit
from sm_combined.estimation.problem import Problem
from sm_combined.estimation.search import Optimum, maximise
from sm_combined.estimation.start import off_the_boundary


def _from_plain(
    adjusted: Problem, plain: Optimum, most_steps: int, is_same_engine: bool = True
) -> Optimum:
    """Maximise from the unadjusted maximum, or from the default start if that fails."""
    if is_usable(adjusted, plain.failure):
        # A variance that vanished under maximum likelihood may not under the adjustment.
        start = off_the_boundary(adjusted, plain.state.point)
        near = plain.state if is_same_engine else None
        optimum = maximise(adjusted, start, most_steps, thorough=False, near=near)
        if is_usable(adjusted, optimum.failure) or optimum.iterations >= most_steps:
            return optimum
    return maximise(adjusted, None, most_steps, thorough=False)


def _checked_by_propagation(
    adjusted: Problem, optimum: Optimum, most_steps: int
) -> tuple[Problem, Optimum]:
    """Where the plain likelihood had no maximum, Laplace's method has not been checked yet."""
    if adjusted.plan.is_propagation:
        return adjusted, optimum
    corrected = adjusted.under(replace(adjusted.plan.request, method="ep"))
    better = _from_plain(corrected, optimum, most_steps, is_same_engine=False)
    return (corrected, better) if is_usable(corrected, better.failure) else (adjusted, optimum)


def adjusted_fit(problem: Problem, start: Floats | None, most_steps: int, thorough: bool) -> Fit:
    """The adjusted estimates, with the ``llf`` of the plain maximum.

    The plain fit settles the integrator, and searches for rival maxima. A fit that is not
    ``thorough`` does without it, and so has no ``llf``.
    """
    request = problem.plan.request
    if not thorough:
        optimum = maximise(problem, start, most_steps, thorough=False)
        return replace(Fit.of(problem, optimum), llf=np.nan)
    plain, plain_optimum = integrate_and_maximise(
        problem.under(replace(request, reml=False)), start, most_steps, height_only=True
    )
    adjusted = plain.under(replace(plain.plan.request, reml=True))
    optimum = _from_plain(adjusted, plain_optimum, most_steps)
    if problem.plan.is_provisional and not is_usable(plain, plain_optimum.failure):
        adjusted, optimum = _checked_by_propagation(adjusted, optimum, most_steps)
    if request.reml is True or is_usable(adjusted, optimum.failure):
        optimum = replace(optimum, iterations=plain_optimum.iterations + optimum.iterations)
        return replace(Fit.of(adjusted, optimum), llf=plain_optimum.state.value)
    # Under "auto", too few groups can leave only the plain likelihood a maximum.
    if is_usable(plain, plain_optimum.failure):
        plain_optimum = maximise(plain, plain_optimum.state.point, most_steps, thorough=False)
    return Fit.of(plain, plain_optimum)
