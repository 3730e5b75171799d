"""The marginal log-likelihood of independent groups, or of independent rows."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.families.base import Shapes
from sm_combined.likelihood.base import (
    Detail,
    Evaluation,
    Likelihood,
    Posterior,
    Setting,
    TermPosterior,
)
from sm_combined.likelihood.blocks import Block
from sm_combined.likelihood.modes import Peaks, describe_peaks, find_modes, follow_peaks
from sm_combined.likelihood.quadrature import differentiate, integrate
from sm_combined.likelihood.rules import gauss_hermite
from sm_combined.parallel import in_threads

_BLOCK_ROWS = 8192
_BLOCK_CELLS = 2**18  # rows times nodes
_THREADED_CELLS = 2**21  # with fewer, threads lose more on fresh memory than they gain


class GroupedLikelihood(Likelihood):
    """For one random term whose levels are unrelated, or for none. Hessians are always exact."""

    by_unit = True

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._term = term = next(iter(setting.design.terms), None)
        rows = setting.design.offset.size
        self._order, self._starts = np.arange(rows), np.arange(rows + 1)
        self._d_factor = np.zeros((setting.shape_slice.stop, 0, 0))
        if term is not None:
            basis = term.covariance.basis
            # NumPy sorts 16-bit keys in linear time.
            keys = term.codes.astype(np.min_scalar_type(len(term.levels)))
            self._order = np.argsort(keys, kind="stable")
            self._starts = np.concatenate([[0], np.cumsum(term.sizes[term.sizes > 0])])
            self._d_factor = np.concatenate(
                [np.zeros((len(self._d_factor), *basis.shape[1:])), basis]
            )
            self.dimensions, self.largest_group = basis.shape[1], int(term.sizes.max())
        self._blocks_by_size: tuple[int, list[Block]] = (0, [])

    def _block(self, first: int, last: int) -> Block:
        setting, design, term = self.setting, self.setting.design, self._term
        rows = self._order[self._starts[first] : self._starts[last]]
        z = np.empty((0, rows.size))
        if term is not None:
            z = np.dot(term.covariance.whiten.T, term.design[rows].T)
        return Block(
            x=np.dot(setting.whiten.T, design.exog.take(rows, axis=0).T),
            z=z,
            offset=design.offset[rows],
            density=setting.density(rows),
            shape_columns=setting.layout.columns(rows),
            starts=self._starts[first : last + 1] - self._starts[first],
            groups=slice(first, last),
            n_params=len(self._d_factor),
        )

    def _blocks(self, nodes: int) -> list[Block]:
        rows, total = _BLOCK_ROWS, self._order.size
        while rows > 1 and min(rows, total) * nodes > _BLOCK_CELLS:
            rows //= 2
        size, blocks = self._blocks_by_size
        if size != rows:
            wanted = np.append(np.arange(0, total, rows), total)
            cuts = np.unique(np.searchsorted(self._starts, wanted)).tolist()
            blocks = [self._block(*pair) for pair in pairwise(cuts)]
            self._blocks_by_size = (rows, blocks)
        return blocks

    def _evaluate(
        self, params: Floats, points: int, detail: Detail, near: Evaluation | None
    ) -> Evaluation | None:
        derivatives, shapes = detail > Detail.VALUE, self.setting.shapes(params)
        units, size, count = self._starts.size - 1, self.dimensions, params.size * derivatives
        out = Evaluation(
            params,
            values=np.empty(units),
            detail=Detail.EXACT if derivatives else Detail.VALUE,
            scores=np.empty((count, units)),
            hessian=np.zeros((count, count)),
            modes=np.empty((size, units)),
            roots=np.empty((size, size, units)),
            d_modes=np.empty((count, size, units)),
        )

        def add(block: Block) -> Floats | None:
            """Fill in the block's own groups, and give its part of the Hessian."""
            own, groups = replace(out, hessian=np.zeros((count, count))), block.groups
            if self._term is None:
                self._add_rows(block, shapes, own)
            elif not self._add_groups(block, shapes, points, near, own):
                return None
            block.add_constants(shapes, own.values[groups], own.scores[:, groups], own.hessian)
            return own.hessian

        # The blocks and the order of the sum are fixed, so the number of threads changes no digit.
        blocks = self._blocks(points**size)
        for hessian in in_threads(add, blocks, self._order.size * points**size > _THREADED_CELLS):
            if hessian is None:
                return None
            out.hessian[...] += hessian
        return out

    def _add_rows(self, block: Block, shapes: Shapes, out: Evaluation) -> None:
        order, symbols = (2, block.symbols) if out.detail else (0, "")
        table = block.density.terms(block.fixed_part(out.params)[None], shapes, order, symbols)
        out.values[block.groups] = table[""][0]
        if out.detail:
            out.scores[:, block.groups] = block.gradients(table)[:, 0]
            out.hessian[...] += block.hessian(table)

    def _add_groups(
        self, block: Block, shapes: Shapes, points: int, near: Evaluation | None, out: Evaluation
    ) -> bool:
        params, groups, derivatives = out.params, block.groups, bool(out.detail)
        fixed, factor = block.fixed_part(params), np.einsum("p,pij->ij", params, self._d_factor)
        settled = near is not None and np.array_equal(params, near.params)
        start = np.zeros(out.modes[:, groups].shape) if near is None else near.modes[:, groups]
        if near is not None and near.detail and not settled:
            start = start + np.einsum("p,pig->ig", params - near.params, near.d_modes[:, :, groups])
        modes = start if settled else find_modes(block, fixed, shapes, factor, start)
        if modes is None:
            return False
        if settled and near is not None and not derivatives and points > 1:
            peaks = Peaks(modes, near.roots[:, :, groups], {}, np.empty(0))
        else:
            peaks = describe_peaks(block, fixed, shapes, factor, modes, derivatives)
        grid = gauss_hermite(points, self.dimensions)
        integral = integrate(block, fixed, shapes, factor, peaks, grid, derivatives)
        out.values[groups] = integral.values
        out.modes[:, groups], out.roots[:, :, groups] = modes, peaks.roots
        if derivatives:
            motion = follow_peaks(block, peaks, factor, self._d_factor)
            out.scores[:, groups], hessian = differentiate(
                block, factor, self._d_factor, peaks, motion, integral, grid
            )
            out.hessian[...] += hessian
            out.d_modes[:, :, groups] = motion.d_placement[:, :, 0]
        return True

    def random_part(self, evaluation: Evaluation) -> Floats:
        """What the modes add to each row's predictor."""
        assert self._term is not None
        term, factor = self._term, np.einsum("p,pij->ij", evaluation.params, self._d_factor)
        effects = (term.covariance.whiten @ factor @ evaluation.modes).T
        return np.einsum(
            "ij,ij->i", term.design, effects[(np.cumsum(term.sizes > 0) - 1)[term.codes]]
        )

    def joint_modes(self, evaluation: Evaluation) -> tuple[Floats, bool]:
        if self._term is None:
            return np.empty(0), True
        modes = np.zeros((len(self._term.levels), self.dimensions))
        modes[self._term.sizes > 0] = evaluation.modes.T
        return modes.ravel(), True

    def posterior(self, evaluation: Evaluation) -> Posterior:
        term = self._term
        if term is None:
            return Posterior([], np.zeros(self._order.size))
        factor, recorded = np.einsum("p,pij->ij", evaluation.params, self._d_factor), term.sizes > 0
        widths = np.einsum("ij,jkg->gik", factor, evaluation.roots)
        moves = factor @ evaluation.d_modes + self._d_factor @ evaluation.modes
        # A level without records keeps its prior.
        modes = np.zeros((recorded.size, self.dimensions))
        covariances = np.tile(factor @ factor.T, (recorded.size, 1, 1))
        d_modes = np.zeros((len(moves), *modes.shape))
        modes[recorded], d_modes[:, recorded] = (factor @ evaluation.modes).T, moves.swapaxes(1, 2)
        covariances[recorded] = np.einsum("gik,gjk->gij", widths, widths)
        z = term.design @ term.covariance.whiten
        by_row = np.einsum("ni,nij,nj->n", z, covariances[term.codes], z)
        return Posterior([TermPosterior(modes, covariances, d_modes)], by_row)
