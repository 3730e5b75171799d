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
from sm_combined.likelihood.system import MixedSystem


class SparseLikelihood(Likelihood):
    """A likelihood for any set of random terms."""

    def __init__(self, setting: Setting, system: MixedSystem) -> None:
        super().__init__(setting)
        self.system, self.rows = system, setting.design.offset.size
        self._relative_step = 1e-4 if setting.rounding_error > 1e-9 else 1e-6

    @property
    def relative_step(self) -> float:  # type: ignore[override]
        return self._relative_step

    @cached_property
    def x(self) -> Floats:
        """The orthonormal design, as (columns, rows)."""
        return np.dot(self.setting.whiten.T, self.setting.design.exog.T)

    @cached_property
    def shape_columns(self) -> dict[str, Floats]:
        """The design of each shape, as (columns, rows)."""
        return self.setting.layout.columns(np.arange(self.rows))

    @abstractmethod
    def _solve(
        self, params: Floats, points: int, derivatives: bool, near: Evaluation | None
    ) -> Evaluation | None:
        """The value, with the gradient and as much of a Hessian as comes cheaply."""

    @abstractmethod
    def _gradient_beside(self, base: Evaluation, params: Floats, points: int) -> Floats | None:
        """The gradient a tiny step away from ``base``."""

    def _steer(self, found: Evaluation, points: int, near: Evaluation | None) -> Evaluation | None:
        """Complete the cheap Hessian, so that it can guide a search."""
        return found

    def _differenced(self, params: Floats) -> range:
        """The columns of an exact Hessian that have to come from differences."""
        return range(params.size)

    def _step(self, params: Floats) -> float:
        """The relative step of a difference, which has to stand above the gradient's rounding."""
        return self._relative_step

    def _units(self, params: Floats) -> Floats:
        """A typical size of each parameter."""
        return np.full(params.size, self.setting.unit)

    def _difference(
        self, base: Evaluation, points: int, columns: range, known: Floats
    ) -> Evaluation | None:
        """Replace these rows and columns of the Hessian. ``known`` sets the steps' scales."""
        hessian, params = base.hessian.copy(), base.params
        sizes = np.maximum(abs(params), 0.1 * self._units(params))
        for term, at in zip(self.setting.design.terms, self.setting.term_slices, strict=True):
            if term.is_by_occasion:  # most entries of a process have no unit
                least = 0.2 * term.covariance.step_scales(self.setting.unit)
                sizes[at] = np.maximum(abs(params[at]), least)
        sizes = np.clip(30 / np.sqrt(abs(known.diagonal()) + 1e-300), 1e-6 * sizes, sizes)
        steps = self._step(params) * sizes
        for j in columns:
            moved = params.copy()
            moved[j] += steps[j]
            gradient = self._gradient_beside(base, moved, points)
            if gradient is None:
                return None
            hessian[:, j] = (gradient - base.scores[:, 0]) / (moved[j] - params[j])
        hessian[columns.start :, : columns.start] = hessian[: columns.start, columns.start :].T
        return replace(base, hessian=(hessian + hessian.T) / 2)

    def hessian_times(self, evaluation: Evaluation, vector: Floats, points: int) -> Floats | None:
        if not vector.any():
            return np.zeros(vector.size)
        step = 0.1 * self._relative_step / np.linalg.norm(vector)
        gradient = self._gradient_beside(evaluation, evaluation.params + step * vector, points)
        return None if gradient is None else (gradient - evaluation.scores[:, 0]) / step

    def gradient(self, params: Floats, near: Evaluation) -> Floats | None:
        """The gradient alone; None if there is none."""
        with np.errstate(all="ignore"):
            found = self._solve(params, 1, True, near)
        return found.scores[:, 0] if found else None

    def _evaluate(
        self, params: Floats, points: int, detail: Detail, near: Evaluation | None
    ) -> Evaluation | None:
        maker, found = (type(self), points), near
        if (
            near is None
            or detail < Detail.EXACT
            or near.maker != maker
            or (params != near.params).any()
        ):
            found = self._solve(params, points, detail > Detail.VALUE, near)
        if found is None or detail == Detail.VALUE:
            return found
        found = replace(found, maker=maker)
        if detail == Detail.GUIDE:
            return self._steer(found, points, near)
        known = near.hessian if near is not None and near.detail else found.hessian
        exact = self._difference(found, points, self._differenced(params), known)
        return exact and replace(exact, detail=Detail.EXACT)
