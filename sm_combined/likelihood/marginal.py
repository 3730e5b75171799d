"""The marginal log-likelihood of a model with one grouping factor or none."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from sm_combined.arrays import Floats, Ints
from sm_combined.covariance.blocks import BlockCovariance
from sm_combined.families.base import Family, Response, Shapes
from sm_combined.likelihood.blocks import Block
from sm_combined.likelihood.modes import Peaks, describe_peaks, find_modes, follow_peaks
from sm_combined.likelihood.quadrature import differentiate, integrate
from sm_combined.likelihood.rules import gauss_hermite

_BLOCK_ROWS = 8192
_BLOCK_CELLS = 2**18  # rows times nodes
#: A group is integrated in one piece, which takes up to 150 bytes for each row and node.
MOST_GROUP_CELLS = 2 * 10**7


@dataclass(frozen=True)
class Grouping:
    """The normal effects of one grouping factor."""

    codes: Ints
    design: Floats
    covariance: BlockCovariance


@dataclass(frozen=True)
class Evaluation:
    """The log-likelihood at ``params``, by independent unit: a group, or else a row.

    ``modes`` and ``roots`` are the m and C of `modes`. Derivatives are empty unless asked for.
    """

    params: Floats
    values: Floats
    scores: Floats = field(default_factory=lambda: np.empty((0, 0)))
    hessian: Floats = field(default_factory=lambda: np.empty((0, 0)))
    modes: Floats = field(default_factory=lambda: np.empty((0, 0)))
    roots: Floats = field(default_factory=lambda: np.empty((0, 0, 0)))
    d_modes: Floats = field(default_factory=lambda: np.empty((0, 0, 0)))

    @property
    def value(self) -> float:
        total = float(self.values.sum())
        return total if np.isfinite(total) and np.isfinite(self.hessian).all() else -np.inf


class MarginalLikelihood:
    """A function of the fixed effects of ``exog @ whiten``, the shapes and the entries of L."""

    def __init__(
        self,
        family: Family,
        response: Response,
        exog: Floats,
        whiten: Floats,
        offset: Floats,
        centre: Floats,
        grouping: Grouping | None,
    ) -> None:
        self._family, self._response, self._grouping = family, response, grouping
        self._exog, self._whiten, self._offset, self._centre = exog, whiten, offset, centre
        self._shapes = slice(exog.shape[1], exog.shape[1] + len(family.symbols))
        self._order, self._starts = np.arange(offset.size), np.arange(offset.size + 1)
        self._d_factor = np.zeros((self._shapes.stop, 0, 0))
        if grouping is not None:
            sizes, basis = np.bincount(grouping.codes), grouping.covariance.basis
            # NumPy sorts 16-bit keys in linear time.
            keys = grouping.codes.astype(np.min_scalar_type(sizes.size))
            self._order = np.argsort(keys, kind="stable")
            self._starts = np.concatenate([[0], np.cumsum(sizes)])
            self._d_factor = np.concatenate(
                [np.zeros((self._shapes.stop, *basis.shape[1:])), basis]
            )
        self.n_rows, self.n_units = offset.size, self._starts.size - 1
        self.dimensions = self._d_factor.shape[1]
        self.largest_group = int(np.diff(self._starts).max())
        self._blocks_by_size: tuple[int, list[Block]] = (0, [])

    def _block(self, first: int, last: int) -> Block:
        rows = self._order[self._starts[first] : self._starts[last]]
        z = np.empty((0, rows.size))
        if self._grouping is not None:
            z = np.dot(self._grouping.covariance.whiten.T, self._grouping.design[rows].T)
        return Block(
            x=np.dot(self._whiten.T, self._exog.take(rows, axis=0).T),
            z=z,
            offset=self._offset[rows],
            density=self._family.density(self._response.take(rows), self._centre[rows]),
            symbols=self._family.symbols,
            starts=self._starts[first : last + 1] - self._starts[first],
            groups=slice(first, last),
            n_params=len(self._d_factor),
        )

    def _blocks(self, nodes: int) -> list[Block]:
        rows = _BLOCK_ROWS
        while rows > 1 and min(rows, self.n_rows) * nodes > _BLOCK_CELLS:
            rows //= 2
        size, blocks = self._blocks_by_size
        if size != rows:
            wanted = np.append(np.arange(0, self.n_rows, rows), self.n_rows)
            cuts = np.unique(np.searchsorted(self._starts, wanted)).tolist()
            blocks = [self._block(*pair) for pair in pairwise(cuts)]
            self._blocks_by_size = (rows, blocks)
        return blocks

    def evaluate(
        self, params: Floats, points: int, derivatives: bool, near: Evaluation | None = None
    ) -> Evaluation:
        """The log-likelihood by a rule of this many points; minus infinity where it has no value.

        ``near``, an earlier evaluation, says where to look for the modes.
        """
        shapes = Shapes(**dict(zip(self._family.symbols, params[self._shapes], strict=True)))
        found = None
        if shapes.r > 0 and shapes.k >= 0:
            with np.errstate(all="ignore"):
                if self._grouping is None:
                    found = self._independent(params, shapes, derivatives)
                else:
                    found = self._grouped(params, shapes, points, derivatives, near)
                    if found is None and near is not None:
                        found = self._grouped(params, shapes, points, derivatives, None)
        return found or Evaluation(params, np.full(self.n_units, -np.inf))

    def _blank(self, params: Floats, derivatives: bool) -> Evaluation:
        units, size, count = self.n_units, self.dimensions, params.size * derivatives
        return Evaluation(
            params,
            values=np.empty(units),
            scores=np.empty((count, units)),
            hessian=np.zeros((count, count)),
            modes=np.empty((size, units)),
            roots=np.empty((size, size, units)),
            d_modes=np.empty((count, size, units)),
        )

    def _add_constants(self, block: Block, shapes: Shapes, out: Evaluation) -> None:
        block.add_constants(
            shapes, out.values[block.groups], out.scores[:, block.groups], out.hessian
        )

    def _independent(self, params: Floats, shapes: Shapes, derivatives: bool) -> Evaluation:
        out = self._blank(params, derivatives)
        for block in self._blocks(1):
            order, symbols = (2, block.symbols) if derivatives else (0, "")
            table = block.density.terms(block.fixed_part(params)[None], shapes, order, symbols)
            out.values[block.groups] = table[""][0]
            if derivatives:
                out.scores[:, block.groups] = block.gradients(table)[:, 0]
                out.hessian[...] += block.hessian(table)
            self._add_constants(block, shapes, out)
        return out

    def _grouped(
        self,
        params: Floats,
        shapes: Shapes,
        points: int,
        derivatives: bool,
        near: Evaluation | None,
    ) -> Evaluation | None:
        out, grid = self._blank(params, derivatives), gauss_hermite(points, self.dimensions)
        factor = np.einsum("p,pij->ij", params, self._d_factor)
        start, settled = np.zeros(out.modes.shape), False
        if near is not None and near.modes.size:
            start, settled = near.modes, np.array_equal(params, near.params)
            if near.d_modes.size:
                start = start + np.einsum("p,pig->ig", params - near.params, near.d_modes)
        for block in self._blocks(grid.log_weights.size):
            fixed, groups = block.fixed_part(params), block.groups
            modes: Floats | None = start[:, groups]
            if not settled:
                modes = find_modes(block, fixed, shapes, factor, start[:, groups])
            if modes is None:
                return None
            if settled and near is not None and not derivatives and points > 1:
                peaks = Peaks(modes, near.roots[:, :, groups], {}, np.empty(0))
            else:
                peaks = describe_peaks(block, fixed, shapes, factor, modes, derivatives)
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
            self._add_constants(block, shapes, out)
        return out
