"""Predictions of a character process at times that are not among its effects.

A level's value at a time is predicted by ``c' V^-1 e``, where c is its covariance with the rows.
"""

from __future__ import annotations

import numpy as np
from scipy import sparse

from sm_combined.arrays import Floats, Ints
from sm_combined.covariance.character import CharacterProcess
from sm_combined.estimation.problem import Problem
from sm_combined.likelihood.gaussian import GaussianLikelihood

_MOST_PAIRS = 4 * 10**6  # of a new row and a fitted one, at a time


def process_modes(
    problem: Problem, point: Floats, position: int, design: Floats, codes: Ints
) -> Floats:
    """The predicted value of the term at this position, in rows with this design and codes."""
    term, likelihood = problem.design.terms[position], problem.likelihood
    process, rows, levels = term.covariance, term.codes.size, len(term.levels)
    assert isinstance(process, CharacterProcess) and isinstance(likelihood, GaussianLikelihood)
    equations = likelihood.equations(problem.coordinates.squared(point))
    assert equations is not None
    entries, modes = point[problem.setting.term_slices[position]], np.empty(codes.size)
    scaled = sparse.csr_array(
        (equations.of_errors.scaled, (term.codes, np.arange(rows))), (levels, rows)
    )
    size = max(_MOST_PAIRS // (max(rows, levels) if term.relationship else term.sizes.max()), 1)
    for start in range(0, codes.size, size):
        at = slice(start, start + size)
        pairs = sparse.coo_array(
            term.kinship(codes[at]).T @ scaled if term.relationship else scaled[codes[at]]
        )
        times = np.append(term.times, design[at] @ process.knots)
        shared = process.between(times, rows + pairs.row, pairs.col).matrix(entries)
        modes[at] = np.bincount(pairs.row, shared * pairs.data, codes[at].size)
    return modes
