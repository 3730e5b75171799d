"""Fixed effects with no finite estimate, such as that of a cell with only zeros.

They exist when some direction of the coefficients leaves every ordinary row's predictor alone and
moves the others only the way that raises their likelihood (Santos Silva and Tenreyro 2010).
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy import optimize, sparse, special

from sm_combined.arrays import Bools, Floats
from sm_combined.design.columns import name_rows
from sm_combined.design.design import Design
from sm_combined.errors import listing
from sm_combined.labels import plain_label

_NEGLIGIBLE = 1e-6  # on the scale of orthonormal columns


@dataclass(frozen=True)
class Separation:
    """Rows that can be fitted perfectly, in terms of the orthonormal design.

    The last ``count`` columns of ``rotation`` move only those rows, and ``escape`` moves each of
    them by at least one in the direction of its drift.
    """

    rows: Bools
    rotation: Floats
    count: int
    escape: Floats


def _null_space(design: Design, whiten: Floats, rows: Bools) -> tuple[Floats, int]:
    """An orthogonal basis, and how many of its last columns leave these rows unmoved."""
    gram = np.zeros(whiten.shape)
    for start in range(0, rows.size, 8192):
        chunk = design.exog[start : start + 8192][rows[start : start + 8192]] @ whiten
        gram += chunk.T @ chunk
    values, vectors = np.linalg.eigh(gram)
    return vectors[:, ::-1], int((values < _NEGLIGIBLE**2 * rows.size).sum())


def _is_mixed(moves: Floats) -> bool:
    """Whether every direction takes some row the wrong way: logistic regression then converges."""
    point = np.zeros(moves.shape[1])
    for _ in range(15):
        wrong = special.expit(-moves @ point)
        information = moves.T * (wrong * (1 - wrong)) @ moves
        if np.linalg.eigvalsh(information)[0] < 1e-6:
            return False
        step = np.linalg.solve(information, wrong @ moves)
        if abs(moves @ step).max() < 0.01:
            return True
        point += step
    return False


def find_separation(design: Design, whiten: Floats) -> Separation | None:
    """The largest set of rows whose likelihood can go to one at no cost to the others."""
    drift = design.response.drift
    if not drift.any() or not whiten.size:
        return None
    basis, count = _null_space(design, whiten, drift == 0)
    if count == 0:
        return None
    directions = basis[:, -count:]
    moves = drift[:, None] * (design.exog @ (whiten @ directions))
    if _is_mixed(moves[:: 1 + len(moves) // (200 * count)]) or _is_mixed(moves):
        return None
    moves[abs(moves) < _NEGLIGIBLE] = 0
    distinct, position = np.unique(moves.round(9), axis=0, return_inverse=True)
    # Maximise the sum of gains, each at most 1 and at most its row's move.
    solution = optimize.linprog(
        np.r_[np.zeros(count), -np.ones(len(distinct))],
        A_ub=sparse.hstack([sparse.csr_array(-distinct), sparse.eye_array(len(distinct))]),
        b_ub=np.zeros(len(distinct)),
        bounds=[(None, None)] * count + [(0, 1)] * len(distinct),
    ).x
    if solution is None or not (solution[count:] > 0.5).any():
        return None
    rows = (solution[count:] > 0.5)[position.ravel()]
    rotation, free = _null_space(design, whiten, ~rows)
    return Separation(rows, rotation, free, directions @ solution[:count]) if free else None


def name_cells(design: Design, rows: Bools) -> str:
    """The levels, or pairs or triples of levels, that lie wholly within these rows."""
    cells, left = [], rows.copy()
    for size in (1, 2, 3):
        for names in combinations(design.factors, size):
            factors = [design.factors[name] for name in names]
            shape = [len(factor.levels) for factor in factors]
            codes = np.ravel_multi_index([factor.codes for factor in factors], shape)
            found = np.setdiff1d(codes[left], codes[~rows])
            left &= ~np.isin(codes, found)
            for cell in zip(*np.unravel_index(found, shape), strict=True):
                levels = (plain_label(f.levels[i]) for f, i in zip(factors, cell, strict=True))
                cells.append(", ".join(f"{n} = {v}" for n, v in zip(names, levels, strict=True)))
    where = name_rows(design.index, rows)
    return f"the cell{'s' * (len(cells) > 1)} {listing(cells)} ({where})" if cells else where
