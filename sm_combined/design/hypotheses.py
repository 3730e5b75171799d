"""Hypotheses on the fixed terms.

Those of Type III are each term's coefficients when factors are coded to sum to zero.

A term spans the products of its covariates with the contrasts of each subset of its factors. Each
such product belongs to the first term that has it, so the result does not depend on the coding.
The contrasts are orthonormal, so that Satterthwaite's degrees of freedom do not depend on the order
of the levels either.
"""

from __future__ import annotations

from functools import cache, reduce
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg

from sm_combined.arrays import Floats
from sm_combined.design.columns import as_labels
from sm_combined.design.design import Design
from sm_combined.design.formula import factors_of
from sm_combined.design.formula_rows import FormulaEncoder
from sm_combined.design.matrices import encode
from sm_combined.errors import NotEstimableError, listing
from sm_combined.linalg.whitening import invert_triangular


def _distinct_rows(matrix: Floats) -> tuple[np.ndarray, int]:
    """A code for each row, which equal rows share, and the number of codes."""
    key = np.zeros(len(matrix))
    for weight, column in zip(np.sqrt(np.arange(matrix.shape[1]) + np.pi), matrix.T, strict=True):
        key += weight * column
    codes, distinct = pd.factorize(key)
    return codes, distinct.size


def factor_coding(design: Design, term: str) -> tuple[list[Any], Floats]:
    """The levels of a factor's main effect, and the term's columns at each."""
    if term not in design.fixed_terms:
        raise ValueError(f"There is no term {term!r}. The model has {listing(design.fixed_terms)}.")
    table, names = design.encoder.fitted_table(), design.encoder.variables(term)
    columns = design.exog[:, design.fixed_terms[term]]
    if len(names) == 1:
        labels = as_labels(table[names.pop()])
        if len(labels.levels) <= columns.shape[1] + 1:
            return labels.levels, columns[np.unique(labels.codes, return_index=True)[1]]
    raise ValueError(f"{term!r} is not the main effect of a factor. For cells, use pairwise().")


def _row_products(left: Floats, right: Floats) -> Floats:
    return (left[:, :, None] * right[:, None]).reshape(len(left), -1)


def _sum_coded(design: Design, encoder: FormulaEncoder) -> dict[str, Floats]:
    """The columns of each term. Those of the constant are under the empty name."""

    @cache
    def columns(factor: str) -> tuple[bool, Floats]:
        matrix = encode(factor, encoder.fitted, encoder.source.engine)[1][:, 1:]
        if encode(f"0 + {factor}", encoder.fitted, encoder.source.engine)[1].shape == matrix.shape:
            return False, matrix
        codes, count = _distinct_rows(matrix)
        return True, linalg.helmert(count).T[codes]

    ones, taken = np.ones((len(design.index), 1)), set()
    found: dict[str, list[Floats]] = {}
    for name in sorted(design.fixed_terms, key=lambda name: len(factors_of(name))):
        factors = sorted(factors_of(name) - {"Intercept"})
        categorical = [factor for factor in factors if columns(factor)[0]]
        covariates = [factor for factor in factors if factor not in categorical]
        for size in range(len(categorical) + 1):
            for subset in combinations(categorical, size):
                if (product := frozenset([*subset, *covariates])) not in taken:
                    taken.add(product)
                    parts = (columns(factor)[1] for factor in sorted(product))
                    found.setdefault(name if product else "", []).append(
                        reduce(_row_products, parts, ones)
                    )
    return {name: np.hstack(parts) for name, parts in found.items()}


def _main_effect(design: Design, at: slice) -> Floats:
    """The hypothesis of a term in no interaction, which needs no other coding."""
    rows, columns = np.eye(len(design.exog_names))[at], design.exog[:, at]
    if len(rows) == 1:
        return rows
    codes, count = _distinct_rows(columns)
    if count > len(rows) + 1:
        return rows
    return linalg.helmert(count) @ columns[np.unique(codes, return_index=True)[1]] @ rows


def type3_hypotheses(design: Design) -> dict[str, Floats]:
    """For each term, the combinations of the coefficients that are zero if it has no effect."""
    encoder, width = design.encoder, len(design.exog_names)
    names = [name for name in design.fixed_terms if name not in ("Intercept", "const")]
    is_additive = all(len(factors_of(name)) == 1 for name in names)
    if not isinstance(encoder, FormulaEncoder) or (
        is_additive and "Intercept" in design.fixed_terms
    ):
        return {name: _main_effect(design, design.fixed_terms[name]) for name in names}
    blocks = _sum_coded(design, encoder)
    coded = np.hstack([*blocks.values(), np.empty((len(design.index), 0))])
    basis = design.exog @ invert_triangular(design.exog_factor)
    mapping = basis.T @ coded / len(coded)
    left = np.linalg.norm(coded - basis @ mapping, axis=0)
    if coded.shape[1] != width or (left > 1e-5 * np.linalg.norm(coded, axis=0)).any():
        raise NotEstimableError(
            "These terms have no Type III hypotheses, because a factor is coded with fewer "
            "contrasts than it has levels. Use wald_test_terms() or contrast()."
        )
    weights = np.linalg.solve(mapping, design.exog_factor)
    ends = np.cumsum([block.shape[1] for block in blocks.values()])
    hypotheses = dict(zip(blocks, np.split(weights, ends[:-1]), strict=True))
    return {name: hypotheses[name] for name in names if name in hypotheses}
