"""Where each group's integrand peaks, how wide it is there, and how both follow the parameters.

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


class Peaks(NamedTuple):
    """The modes m, roots C and the density's table there."""

    modes: Floats
    roots: Floats
    table: Table
    f_bb: Floats


class Motion(NamedTuple):
    """Derivatives of f at the peaks and total derivatives (``d_``) in the parameters."""

    f_bbb: Floats
    d_f_b: Floats
    d_f_bb: Floats
    d_placement: Floats  # of [m, C]
    d_effects: Floats  # of L [m, C]
    d_log_diagonal: Floats  # of log C_jj


def _curvature(block: Block, table: Table) -> Floats:
    size = len(block.z)
    return block.products(block.zz, table["ee"]).reshape(size, size, -1)


def find_modes(
    block: Block, fixed: Floats, shapes: Shapes, factor: Floats, start: Floats
) -> Floats | None:
    """Each group's mode by safeguarded Newton steps from ``start``; None if one is not found."""
    modes, steps = start.copy(), np.zeros(start.shape)
    best = np.full(start.shape[1], -np.inf)
    for count in range(_MOST_STEPS):
        table = block.terms(fixed, (factor @ modes)[:, None], shapes, 2)
        value, slope = block.total(table[""][0]), block.products(block.z, table["e"])[:, 0]
        roots = inverse_roots(_curvature(block, table), factor)
        reach = 3.0 * 1.5 ** min(count, 60)
        if advance_modes(value, slope, roots, factor, reach, modes, steps, best) < _CLOSE_ENOUGH:
            return modes
    return None


def describe_peaks(
    block: Block, fixed: Floats, shapes: Shapes, factor: Floats, modes: Floats, derivatives: bool
) -> Peaks:
    """The roots at the modes, with the higher derivatives there if they are wanted."""
    order, symbols = (4, block.symbols) if derivatives else (2, "")
    table = block.terms(fixed, (factor @ modes)[:, None], shapes, order, symbols)
    f_bb = _curvature(block, table)
    return Peaks(modes, inverse_roots(f_bb, factor), table, f_bb)


def follow_peaks(block: Block, peaks: Peaks, factor: Floats, d_factor: Floats) -> Motion:
    """Differentiate the two equations that define m and C; ``d_factor`` is the derivative of L."""
    modes, roots, table, f_bb = peaks
    size, count = len(modes), block.n_params
    f_b = block.products(block.z, table["e"])[:, 0]
    f_bbb = block.products(block.zz, block.z * table["eee"]).reshape(size, size, size, -1)
    widths = einsum("ij,jkg->ikg", factor, roots)

    carried = d_factor @ modes
    d_f_b = block.gradients(table, "e", block.z) + einsum("ijg,pjg->pig", f_bb, carried)
    pull = d_factor.swapaxes(1, 2) @ f_b + factor.T @ d_f_b
    d_modes = einsum("ijg,pjg->pig", roots, einsum("ijg,pig->pjg", roots, pull))
    shift = factor @ d_modes
    d_f_b += einsum("ijg,pjg->pig", f_bb, shift)
    d_b = carried + shift
    d_f_bb = block.gradients(table, "ee", block.zz).reshape(count, size, size, -1)
    d_f_bb += einsum("ijkg,pkg->pijg", f_bbb, d_b)

    # dC = C X, where X is upper triangular and X + X' = C' d(L' f_bb L) C.
    stretched = einsum("pij,jkg->pikg", d_factor, roots)
    half = einsum("ijg,pjkg->pikg", f_bb, stretched)
    half += 0.5 * einsum("pijg,jkg->pikg", d_f_bb, widths)
    half = einsum("ijg,pikg->pjkg", widths, half)
    triangle = (np.tri(size).T - 0.5 * np.eye(size))[:, :, None]
    relative = (half + half.swapaxes(1, 2)) * triangle
    d_roots = einsum("ijg,pjkg->pikg", roots, relative)
    d_widths = stretched + einsum("ijg,pjkg->pikg", widths, relative)
    return Motion(
        f_bbb,
        d_f_b,
        d_f_bb,
        np.concatenate([d_modes[:, :, None], d_roots], axis=2),
        np.concatenate([d_b[:, :, None], d_widths], axis=2),
        einsum("piig->pig", relative),
    )
