"""Starting values for the covariances over occasions, from moments of the residuals."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.covariance.processes import Process
from sm_combined.design.terms import RandomTerm, individual_term
from sm_combined.estimation.problem import Problem
from sm_combined.families.parameters import Role
from sm_combined.likelihood.system import cell_sums


def _moments(term: RandomTerm, errors: Floats) -> tuple[float, Floats]:
    """The term's share of the variance, and the correlations of its means by level and knot."""
    standard = errors / np.sqrt(term.design @ term.by_knot(errors**2))
    both = np.array([standard, np.ones(errors.size)])
    sums, sizes = cell_sums(term.codes, len(term.levels), both, term.design.T.copy())
    seen = sizes > 0
    means = sums / np.where(seen, sizes, 1)
    squares = (means**2).T @ seen
    correlations = means.T @ means / np.maximum(np.sqrt(squares * squares.T), 1e-12)
    # Occasions that few levels have in common lean on a gentle decay.
    lags = abs(np.subtract.outer(*[np.linspace(0, 1, len(squares))] * 2))
    trust = 1 - 1 / (1 + seen.T.astype(float) @ seen)
    values, vectors = np.linalg.eigh(trust * correlations + (1 - trust) * np.exp(-lags))
    pairs = (sizes * (sizes - 1))[sizes > 1].sum()
    share = (sums**2 - sizes)[sizes > 1].sum() / pairs if pairs > len(term.levels) else 0.3
    return float(np.clip(share, 0.03, 0.8)), vectors * values.clip(0.02) @ vectors.T


def place_trajectories(problem: Problem, point: Floats) -> None:
    """Put better values into a starting point, for the terms over occasions and the noise."""
    coordinates, errors = problem.coordinates, problem.setting.errors
    own, left = individual_term(problem.design.terms), 1.0
    noise = coordinates.part(Role.RESIDUAL)
    spans = [span for span in coordinates.spans if span.term.is_by_occasion]
    for span in sorted(spans, key=lambda span: span.term is own):
        share, correlations = _moments(span.term, errors)
        if span.term is own:
            share, left = left, left * 0.5 * np.linalg.eigvalsh(correlations)[0]
        else:
            left = max(left - share, 0.2)
        deviations = np.sqrt(share * span.term.by_knot(errors**2))
        target = correlations * np.outer(deviations, deviations)
        point[span.at] = span.term.covariance.approximate(target)
    if noise is not None and not noise.is_linked:
        levels = noise.submodel.matrix if noise.submodel else np.ones((errors.size, 1))
        point[noise.at] = np.sqrt(left * errors**2 @ levels / levels.sum(axis=0))


def process_rivals(problem: Problem, start: Floats, peak: Floats) -> Iterator[Floats]:
    """Starts that make each process in turn smooth or rough, and one with much white noise.

    A process whose variance has gone to zero may yet have one under another dependence.
    """
    spans = [s for s in problem.coordinates.spans if isinstance(s.term.covariance, Process)]
    noise, held = problem.coordinates.mask(Role.RESIDUAL), problem.coordinates.on_boundary(peak)
    restart = noise | (peak == 0)
    for span in spans:
        restart[span.at] = held[span.at].any()
    for span in spans:
        covariance, size = span.term.covariance, len(span.term.effects)
        lags = abs(np.subtract.outer(np.arange(size), np.arange(size)))
        deviations = np.sqrt(covariance.matrix(start[span.at]).diagonal())
        for rho in (0.98, 0.1):
            rival = np.where(restart, start, peak)
            rival[span.at] = covariance.approximate(rho**lags * np.outer(deviations, deviations))
            yield rival
    if spans and noise.any():
        yield np.where(noise, 0.7 * problem.setting.unit, start)
