"""The mode of each group's integrand, its width there, and their derivatives in the parameters.

With f the log-density of a group's rows and b = L u, the integrand is exp(h) for
``h(u) = f(L u) - u'u / 2``. Its mode m and the upper triangular root C satisfy::

    L' f_b = m,        C' (I - L' f_bb L) C = I
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy import einsum

from sm_combined.arrays import Floats
from sm_combined.families.base import Shapes
from sm_combined.families.derivatives import Table
from sm_combined.likelihood.blocks import Block
from sm_combined.likelihood.kernels import advance_modes, inverse_roots

_MOST_STEPS = 300
_CLOSE_ENOUGH = 1e-10  # squared distance in standard deviations, before one more Newton step
# An exponential mean makes Newton's method overshoot, so a step's length has a limit that grows.
_FIRST_REACH = 3.0
_REACH_GROWTH = 1.5


class Modes(NamedTuple):
    """The modes m, roots C and the density's table there."""

    modes: Floats  # (effects, groups)
    roots: Floats  # (effects, effects, groups)
    table: Table
    f_bb: Floats  # (effects, effects, groups)


class ModeDerivatives(NamedTuple):
    """Derivatives of f at the modes and total derivatives (``d_``) in the parameters.

    The parameters are the first axis of a total derivative, and the groups are the last of all.
    """

    f_b: Floats
    f_bbb: Floats
    d_f_b: Floats
    d_f_bb: Floats
    d_placement: Floats  # of [m, C]
    d_effects: Floats  # of L [m, C]
    d_log_diagonal: Floats  # of log C_jj


def _second_derivatives(block: Block, table: Table) -> Floats:
    size = len(block.z)
    return block.products(block.zz, table["ee"]).reshape(size, size, -1)


def find_modes(
    block: Block, fixed: Floats, shapes: Shapes, factor: Floats, start: Floats
) -> Floats | None:
    """Each group's mode by safeguarded Newton steps from ``start``; None if one is not found."""
    modes = start.copy()
    steps = np.zeros(start.shape)
    best = np.full(start.shape[1], -np.inf)
    for count in range(_MOST_STEPS):
        table = block.terms(fixed, (factor @ modes)[:, None], shapes, 2)
        value = block.total(table[""][0])
        f_b = block.products(block.z, table["e"])[:, 0]
        roots = inverse_roots(_second_derivatives(block, table), factor)
        reach = _FIRST_REACH * _REACH_GROWTH ** min(count, 60)
        if advance_modes(value, f_b, roots, factor, reach, modes, steps, best) < _CLOSE_ENOUGH:
            return modes
    return None


def describe_modes(
    block: Block, fixed: Floats, shapes: Shapes, factor: Floats, modes: Floats, derivatives: bool
) -> Modes:
    """The roots at the modes, with the higher derivatives there if they are wanted."""
    order, symbols = (4, block.symbols) if derivatives else (2, "")
    table = block.terms(fixed, (factor @ modes)[:, None], shapes, order, symbols)
    f_bb = _second_derivatives(block, table)
    return Modes(modes, inverse_roots(f_bb, factor), table, f_bb)


def differentiate_modes(
    block: Block, found: Modes, factor: Floats, d_factor: Floats
) -> ModeDerivatives:
    """Differentiate the two equations that define m and C; ``d_factor`` is the derivative of L."""
    modes, roots, table, f_bb = found
    size = len(modes)
    count = block.n_params
    f_b = block.products(block.z, table["e"])[:, 0]
    f_bbb = block.products(block.zz, block.z * table["eee"]).reshape(size, size, size, -1)
    widths = einsum("ij,jkg->ikg", factor, roots)

    through_factor = d_factor @ modes
    d_f_b = block.gradients(table, "e", block.z) + einsum("ijg,pjg->pig", f_bb, through_factor)
    d_gradient = d_factor.swapaxes(1, 2) @ f_b + factor.T @ d_f_b
    d_modes = einsum("ijg,pjg->pig", roots, einsum("ijg,pig->pjg", roots, d_gradient))
    through_modes = factor @ d_modes
    d_f_b += einsum("ijg,pjg->pig", f_bb, through_modes)
    d_b = through_factor + through_modes
    d_f_bb = block.gradients(table, "ee", block.zz).reshape(count, size, size, -1)
    d_f_bb += einsum("ijkg,pkg->pijg", f_bbb, d_b)

    # dC = C X, where X is upper triangular and X + X' = C' d(L' f_bb L) C.
    d_factor_roots = einsum("pij,jkg->pikg", d_factor, roots)
    half = einsum("ijg,pjkg->pikg", f_bb, d_factor_roots)
    half += 0.5 * einsum("pijg,jkg->pikg", d_f_bb, widths)
    half = einsum("ijg,pikg->pjkg", widths, half)
    triangle = (np.tri(size).T - 0.5 * np.eye(size))[:, :, None]
    relative = (half + half.swapaxes(1, 2)) * triangle
    d_roots = einsum("ijg,pjkg->pikg", roots, relative)
    d_widths = d_factor_roots + einsum("ijg,pjkg->pikg", widths, relative)
    return ModeDerivatives(
        f_b,
        f_bbb,
        d_f_b,
        d_f_bb,
        np.concatenate([d_modes[:, :, None], d_roots], axis=2),
        np.concatenate([d_b[:, :, None], d_widths], axis=2),
        einsum("piig->pig", relative),
    )
