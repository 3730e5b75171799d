"""Estimating variances and shapes from the adjusted likelihood, and when that is worth doing."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.design.terms import RandomTerm
from sm_combined.estimation.convergence import is_usable
from sm_combined.estimation.correction import integrate_and_maximise
from sm_combined.estimation.fit import Fit
from sm_combined.estimation.points import Rule
from sm_combined.estimation.problem import Problem
from sm_combined.estimation.search import Optimum, maximise
from sm_combined.estimation.start import off_the_boundary
from sm_combined.likelihood.system import cell_sums

# Maximum likelihood stands while it shrinks no variance by more than this share of itself, ...
_TOLERATED_SHARE = 0.03
# ... or by more than this many standard errors, which costs an interval 0.7 points of coverage.
_TOLERATED_ERRORS = 0.25


def _shrinks(n_fixed: float, n_units: int) -> bool:
    """Whether so many fixed effects matter to a variance that is estimated from so many units."""
    share = n_fixed / n_units
    return bool(share > _TOLERATED_SHARE or share > _TOLERATED_ERRORS * np.sqrt(2 / n_units))


def _fixed_between(problem: Problem, term: RandomTerm) -> float:
    """How many fixed effects are estimated between a term's levels, for each of its effects.

    It is the trace of the product of the two projections: a column that is constant within levels
    counts as 1, and one that is balanced within them as 0.
    """
    z = np.dot(term.covariance.whiten.T, term.design.T)  # (effects, rows)
    sums = cell_sums(term.codes, len(term.levels), problem.design.exog.T, z)
    sums = np.tensordot(problem.coordinates.whiten.T, sums, 1)  # (coefficients, levels, effects)
    squares = cell_sums(term.codes, len(term.levels), np.ones((1, problem.n_rows)), z**2)[0]
    shares = (sums**2).sum(axis=0) / np.maximum(squares, 1e-300) / problem.n_rows
    return float(shares.sum(axis=0).max())


def adjustment_matters(problem: Problem) -> bool:
    """Whether ``reml="auto"`` adjusts. It goes by the design alone, never by the outcomes."""
    n_fixed = len(problem.design.exog_names)
    if problem.family.symbols and _shrinks(n_fixed, problem.n_rows):
        return True
    for term in problem.design.terms:
        # Relatives can be a few large families, and only the adjusted likelihood stays the same
        # when a constant is added to their matrix.
        if term.relationship is not None:
            return True
        n_levels = term.n_informative
        if _shrinks(n_fixed, n_levels) and _shrinks(_fixed_between(problem, term), n_levels):
            return True
    return False


def _from_plain(problem: Problem, rule: Rule, plain: Optimum, most_steps: int) -> Optimum:
    """Climb from the plain maximum, or from our own guess if that is far out or missing."""
    adjusted = problem.with_adjustment()
    if is_usable(problem, plain.failure):
        # A variance that vanished under maximum likelihood may not under the adjustment.
        start = off_the_boundary(problem, plain.state.point)
        optimum = maximise(adjusted, rule, start, most_steps, thorough=False, near=plain.state)
        if is_usable(problem, optimum.failure) or optimum.iterations >= most_steps:
            return optimum
    return maximise(adjusted, rule, None, most_steps, thorough=False)


def adjusted_fit(
    problem: Problem, rule: Rule, start: Floats | None, most_steps: int, thorough: bool
) -> Fit:
    """The adjusted estimates, with the ``llf`` of the plain maximum.

    The plain fit chooses the integrator, and searches for rival maxima. A fit that is not
    ``thorough`` does without it, and so has no ``llf``.
    """
    if not thorough:
        problem = problem.using("ep" if rule.method == "ep" else "ml").with_adjustment()
        optimum = maximise(problem, replace(rule, reml=True), start, most_steps, thorough=False)
        return replace(Fit.of(problem, optimum), llf=np.nan)
    problem, plain = integrate_and_maximise(
        problem, replace(rule, reml=False), start, most_steps, height_only=True
    )
    optimum = _from_plain(problem, replace(plain.rule, reml=True), plain, most_steps)
    if rule.reml is True or is_usable(problem, optimum.failure):
        optimum = replace(optimum, iterations=plain.iterations + optimum.iterations)
        return replace(Fit.of(problem.with_adjustment(), optimum), llf=plain.state.value)
    # Under "auto", too few groups can leave only the plain likelihood a maximum.
    if is_usable(problem, plain.failure):
        plain = maximise(problem, plain.rule, plain.state.point, most_steps, thorough=False)
    return Fit.of(problem, plain)
