"""The second-order term that expectation propagation lacks, for the rows that share a level.

With t the third derivative of each row's log-density, z its design, and S the covariance of a
level's effects given that level's rows alone::

    sum over levels of  sum_{i != j} t_i t_j (z_i' S z_j)^3 / 12,        S^-1 = G^-1 + Z'WZ

It uses the whole of S, so it does not depend on the order or the coding of the effects.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy import einsum

from sm_combined.arrays import Floats
from sm_combined.design.terms import RandomTerm
from sm_combined.solvers.cells import cell_sums


class SharedLevelTerm(NamedTuple):
    """The value, and its partial derivatives."""

    value: float
    in_third: Floats  # (rows,)
    in_weights: Floats  # (rows,)
    in_factor: Floats  # (effects, effects)


def _eigen(matrices: Floats) -> tuple[Floats, Floats]:
    """Of a stack. One effect is the usual case, and needs no call of LAPACK for each level."""
    if matrices.shape[1] == 1:
        return matrices[:, 0], np.ones(matrices.shape)
    return np.linalg.eigh(matrices)


def shared_level_term(
    term: RandomTerm, factor: Floats, weights: Floats, third: Floats
) -> SharedLevelTerm:
    """For one term whose covariance is ``factor @ factor.T``."""
    codes = term.codes
    size = len(factor)

    def by_level(left: Floats, right: Floats) -> Floats:
        """Sums of outer products, as (levels, left, right)."""
        return cell_sums(codes, len(term.levels), left, right).swapaxes(0, 1)

    def by_row(matrices: Floats, vectors: Floats) -> Floats:
        return einsum("nab,bn->an", matrices[codes], vectors, order="C")

    z = np.dot(term.covariance.whiten.T, term.design.T)  # (effects, rows)
    # A density that is not log-concave can give a level negative information, which counts as 0.
    values, axes = _eigen(by_level(z * weights, z))
    positive = values.clip(0)
    information = einsum("gak,gk,gbk->gab", axes, positive, axes)
    roots = np.sqrt(term.own_kinship)[:, None, None] * factor
    shrinkage, directions = _eigen(einsum("gak,gab,gbl->gkl", roots, information, roots))
    half = einsum("gak,gkl,gl->gal", roots, directions, (1 + shrinkage) ** -0.5)
    covariances = einsum("gak,gbk->gab", half, half)

    # `others` is the sum over the level's other rows j of t_j (z_i' S z_j)^2 z_j.
    v = by_row(covariances, z)
    others = -third * einsum("an,an->n", z, v) ** 2 * z
    for effect in range(size):
        moments = by_level(z * (third * z[effect]), z)
        others[effect] += einsum("an,an->n", by_row(moments, v), v)
    in_third = einsum("an,an->n", others, v) / 6

    in_covariances = by_level(z * third, others) / 4
    in_information = -einsum("gab,gbc,gcd->gad", covariances, in_covariances, covariances)
    # The derivative of a matrix's positive part, by Daleckii and Krein's formula.
    kept = (positive[:, :, None] + positive[:, None]) / np.maximum(
        abs(values)[:, :, None] + abs(values)[:, None], 1e-300
    )
    rotated = einsum("gak,gab,gbl->gkl", axes, in_information, axes) * kept
    in_information = einsum("gak,gkl,gbl->gab", axes, rotated, axes)
    left = np.eye(size) - einsum("gab,gbc->gac", information, covariances)
    in_prior = einsum("g,gab,gbc,gdc->ad", term.own_kinship, left, in_covariances, left)
    return SharedLevelTerm(
        value=float(third @ in_third) / 2,
        in_third=in_third,
        in_weights=einsum("an,an->n", by_row(in_information, z), z),
        in_factor=2 * in_prior @ factor,
    )
