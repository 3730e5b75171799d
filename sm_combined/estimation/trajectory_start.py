"""Starting values for the covariances over occasions, from moments of the residuals."""

from __future__ import annotations

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.design.terms import RandomTerm, individual_term
from sm_combined.estimation.problem import Problem
from sm_combined.families.parameters import Role
from sm_combined.solvers.cells import cell_sums

# A start stays inside the range: no eigenvalue of its correlations is below the first, a term's
# share of the variance is within the second, and the third share is left for the other terms.
_LEAST_EIGENVALUE = 0.02
_SHARES = (0.03, 0.8)
_LEAST_LEFT = 0.2
_SHARE_WITHOUT_REPEATS = 0.3  # a middling heritability


def _moments(term: RandomTerm, residuals: Floats) -> tuple[float, Floats]:
    """The term's share of the variance, and the correlations of its means by level and knot."""
    standard = residuals / np.sqrt(term.design @ term.by_knot(residuals**2))
    both = np.array([standard, np.ones(residuals.size)])
    sums, sizes = cell_sums(term.codes, len(term.levels), both, term.design.T.copy())
    seen = sizes > 0
    means = sums / np.where(seen, sizes, 1)
    squares = (means**2).T @ seen
    correlations = means.T @ means / np.maximum(np.sqrt(squares * squares.T), 1e-12)
    # Occasions that few levels have in common are drawn towards a gentle decay.
    lags = abs(np.subtract.outer(*[np.linspace(0, 1, len(squares))] * 2))
    trust = 1 - 1 / (1 + seen.T.astype(float) @ seen)
    values, vectors = np.linalg.eigh(trust * correlations + (1 - trust) * np.exp(-lags))
    pairs = (sizes * (sizes - 1))[sizes > 1].sum()
    share = (
        (sums**2 - sizes)[sizes > 1].sum() / pairs
        if pairs > len(term.levels)
        else _SHARE_WITHOUT_REPEATS
    )
    return float(np.clip(share, *_SHARES)), vectors * values.clip(_LEAST_EIGENVALUE) @ vectors.T


def place_trajectories(problem: Problem, point: Floats) -> None:
    """Put better values into a starting point, for the terms over occasions and the residuals."""
    coordinates = problem.coordinates
    residuals = problem.setting.least_squares_residuals
    own = individual_term(problem.design.terms)
    left = 1.0
    residual = coordinates.part(Role.RESIDUAL)
    spans = [span for span in coordinates.spans if span.term.is_by_occasion]
    for span in sorted(spans, key=lambda span: span.term is own):
        share, correlations = _moments(span.term, residuals)
        if span.term is own:
            share = left
            left *= np.linalg.eigvalsh(correlations)[0] / 2
        else:
            left = max(left - share, _LEAST_LEFT)
        deviations = np.sqrt(share * span.term.by_knot(residuals**2))
        target = correlations * np.outer(deviations, deviations)
        point[span.at] = span.term.covariance.approximate(target)
    if residual is not None and not residual.is_linked:
        levels = residual.submodel.matrix if residual.submodel else np.ones((residuals.size, 1))
        point[residual.at] = np.sqrt(left * residuals**2 @ levels / levels.sum(axis=0))
