"""What the likelihoods on the sparse system share: their Hessians come from their gradients.

An exact Hessian would need the whole inverse of H. The gradient needs only the selected one, so it
is differenced, and only where a search cannot do with less.
"""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import replace
from functools import cached_property

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.likelihood.base import Detail, Evaluation, Likelihood, Setting
from sm_combined.solvers.system import MixedSystem

# Relative steps of a difference. The longer is for a likelihood that loses digits to rounding.
_STEP = 1e-6
LONG_STEP = 1e-4
_NOTICEABLE_ROUNDING = 1e-9
# A parameter near zero is stepped as if it had this share of its typical size.
LEAST_SIZE = 0.1
# One that the data fix closely is stepped as if its size were so many standard errors.
_MOST_ERRORS = 30


class SparseLikelihood(Likelihood):
    """A likelihood for any set of random terms."""

    def __init__(self, setting: Setting, system: MixedSystem) -> None:
        super().__init__(setting)
        self.system = system
        self.fixed = setting.fixed
        self.n_rows = setting.design.offset.size
        self.relative_step = LONG_STEP if setting.rounding_error > _NOTICEABLE_ROUNDING else _STEP

    @cached_property
    def shape_columns(self) -> dict[str, Floats]:
        """The design of each shape, as (columns, rows)."""
        return self.setting.layout.columns(np.arange(self.n_rows))

    @abstractmethod
    def _solve(
        self, params: Floats, n_points: int, derivatives: bool, near: Evaluation | None
    ) -> Evaluation | None:
        """The value, with the gradient and as much of a Hessian as comes cheaply."""

    @abstractmethod
    def _gradient_beside(self, base: Evaluation, params: Floats, n_points: int) -> Floats | None:
        """The gradient a tiny step away from ``base``."""

    def _complete_hessian(
        self, found: Evaluation, n_points: int, near: Evaluation | None
    ) -> Evaluation | None:
        """Complete the cheap Hessian, so that it can guide a search."""
        return found

    def _differenced(self, params: Floats) -> range:
        """The columns of an exact Hessian that have to come from differences."""
        return range(params.size)

    def _step(self, params: Floats) -> float:
        """The relative step of a difference, which has to stand above the gradient's rounding."""
        return self.relative_step

    def _units(self, params: Floats) -> Floats:
        """A typical size of each parameter."""
        setting = self.setting
        units = np.full(params.size, setting.unit)
        for block, at in setting.parameter_blocks:
            if block.is_bounded:  # a long step is half the typical size
                units[at] = 2 * block.step_scales(setting.unit)
        return units

    def _difference(
        self, base: Evaluation, n_points: int, columns: range, known: Floats
    ) -> Evaluation | None:
        """Replace these rows and columns of the Hessian. ``known`` sets the steps' scales."""
        hessian = base.hessian.copy()
        params = base.params
        sizes = np.maximum(abs(params), LEAST_SIZE * self._units(params))
        errors = 1 / np.sqrt(abs(known.diagonal()) + np.finfo(float).tiny)
        steps = self._step(params) * np.clip(_MOST_ERRORS * errors, _STEP * sizes, sizes)
        for j in columns:
            moved = params.copy()
            moved[j] += steps[j]
            gradient = self._gradient_beside(base, moved, n_points)
            if gradient is None:
                return None
            hessian[:, j] = (gradient - base.scores[:, 0]) / (moved[j] - params[j])
        return replace(base, hessian=symmetric_from_columns(hessian, columns.start))

    def hessian_times(self, evaluation: Evaluation, vector: Floats, n_points: int) -> Floats | None:
        if not vector.any():
            return np.zeros(vector.size)
        step = LEAST_SIZE * self.relative_step / np.linalg.norm(vector)
        gradient = self._gradient_beside(evaluation, evaluation.params + step * vector, n_points)
        return None if gradient is None else (gradient - evaluation.scores[:, 0]) / step

    def gradient(self, params: Floats, near: Evaluation) -> Floats | None:
        """The gradient alone; None if there is none."""
        with np.errstate(all="ignore"):
            found = self._solve(params, 1, True, near)
        return found.scores[:, 0] if found else None

    def _evaluate(
        self, params: Floats, n_points: int, detail: Detail, near: Evaluation | None
    ) -> Evaluation | None:
        maker = (type(self), n_points)
        is_here = near is not None and near.maker == maker and (params == near.params).all()
        if is_here and detail == Detail.EXACT:
            found = near
        else:
            found = self._solve(params, n_points, detail > Detail.VALUE, near)
        if found is None or detail == Detail.VALUE:
            return found
        found = replace(found, maker=maker)
        if detail == Detail.GUIDE:
            return self._complete_hessian(found, n_points, near)
        known = near.hessian if near is not None and near.detail else found.hessian
        exact = self._difference(found, n_points, self._differenced(params), known)
        return exact and replace(exact, detail=Detail.EXACT)


def symmetric_from_columns(hessian: Floats, first: int) -> Floats:
    """The Hessian, given its leading block and its columns from ``first`` on."""
    hessian[first:, :first] = hessian[:first, first:].T
    return (hessian + hessian.T) / 2
