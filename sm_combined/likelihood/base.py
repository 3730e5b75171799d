"""What every marginal likelihood offers.

Its parameters are the coefficients of an orthonormal design, the family's shapes, and each random
term's entries. Effects are those of the term's orthonormal columns.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sm_combined.arrays import Floats, Ints
from sm_combined.design.design import Design
from sm_combined.families.base import Density, Family, Shapes
from sm_combined.families.parameters import Role
from sm_combined.likelihood.shapes import LinkedDensity, ShapeLayout


class Detail(IntEnum):
    """How much an evaluation holds."""

    VALUE = 0
    GUIDE = 1  # the exact gradient, and a Hessian that is good enough to steer by
    EXACT = 2


def _empty() -> Floats:
    return np.empty((0, 0))


@dataclass(frozen=True)
class Evaluation:
    """The log-likelihood at ``params``, by independent unit; a crossed design is one unit.

    The last five fields are for the likelihood that made it, to start the next one from.
    """

    params: Floats
    values: Floats
    detail: Detail = Detail.VALUE
    scores: Floats = field(default_factory=_empty)  # (parameters, units)
    hessian: Floats = field(default_factory=_empty)
    modes: Floats = field(default_factory=_empty)
    d_modes: Floats = field(default_factory=_empty)
    roots: Floats = field(default_factory=_empty)
    sites: Floats = field(default_factory=_empty)
    maker: tuple[type, int] | None = None  # the kind of likelihood, and its points

    @property
    def value(self) -> float:
        total = float(self.values.sum())
        return total if np.isfinite(total) and np.isfinite(self.hessian).all() else -np.inf


class TermPosterior(NamedTuple):
    """One term's effects given the data, to second order."""

    modes: Floats  # (levels, effects)
    covariances: Floats  # (levels, effects, effects)
    d_modes: Floats  # (parameters, levels, effects)


class Posterior(NamedTuple):
    """Every term's effects, and the variance that they leave in each row's predictor."""

    terms: list[TermPosterior]
    row_variances: Floats


@dataclass(frozen=True)
class Setting:
    """A model as the likelihoods take it.

    ``exog @ whiten`` is orthonormal, and ``centre`` is taken off the family's shape covariate.
    """

    family: Family
    design: Design
    whiten: Floats
    centre: Floats
    unit: float  # a typical size of the predictor's parts
    n_finite: int  # the first so many columns of ``whiten`` have finite coefficients
    lowest_overdispersion: float = 0.0

    @cached_property
    def layout(self) -> ShapeLayout:
        return ShapeLayout(self.family, self.design)

    @property
    def shape_slice(self) -> slice:
        return self.layout.at

    def density(self, rows: Ints) -> Density:
        """The density of these rows."""
        density = self.family.density(self.design.response.take(rows), self.centre[rows])
        return LinkedDensity(density, self.layout, rows) if self.design.submodels else density

    @cached_property
    def term_slices(self) -> list[slice]:
        counts = [len(term.parameter_names) for term in self.design.terms]
        ends = self.shape_slice.stop + np.cumsum(counts, dtype=int)
        return [slice(int(end) - count, int(end)) for end, count in zip(ends, counts, strict=True)]

    @cached_property
    def rounding_error(self) -> float:
        """How much of the log-likelihood is lost to rounding, beyond its own last digits."""
        related = (term.relationship for term in self.design.terms if term.relationship)
        own = self.family.rounding_error(self.design.response)
        return own + sum(relationship.rounding_error for relationship in related)

    @cached_property
    def errors(self) -> Floats:
        """Of measurements: what least squares on the fixed effects leaves."""
        exog, left = self.design.exog, self.design.response.recorded + self.centre
        left = left - self.design.offset
        return left - exog @ (self.whiten @ (left @ exog @ self.whiten)) / left.size

    def shapes(self, params: Floats) -> Shapes:
        return self.layout.shapes(params)

    def is_in_range(self, params: Floats) -> bool:
        """Whether the shapes of these parameters are all allowed."""
        shapes = self.shapes(params)
        for shape in self.family.parameters:
            lowest = self.lowest_overdispersion if shape.role is Role.OVERDISPERSION else 0.0
            if not shape.is_in_range(shapes[shape.symbol], lowest):
                return False
        return self.family.value(shapes, Role.SCALE) > 0


class Likelihood(ABC):
    """A marginal log-likelihood and its derivatives."""

    #: The dimension of each integral that quadrature takes; 0 if there is no quadrature.
    dimensions = 0
    #: The most rows that quadrature holds in memory for all its nodes at once.
    largest_group = 1
    #: The cost of a fit for each row and node, relative to that of one grouping factor.
    dearness = 1.0
    #: Whether evaluations have values and scores for each group or row.
    by_unit = False
    #: The relative step of a difference of gradients, which has to stand above their rounding.
    relative_step = 1e-8

    def __init__(self, setting: Setting) -> None:
        self.setting = setting

    def evaluate(
        self, params: Floats, points: int, detail: Detail, near: Evaluation | None = None
    ) -> Evaluation:
        """The log-likelihood by a rule of this many points; minus infinity where it has no value.

        ``near``, an earlier evaluation, says where to look for the modes.
        """
        found = None
        if self.setting.is_in_range(params):
            near = near if near is not None and near.value > -np.inf else None
            with np.errstate(all="ignore"):
                found = self._evaluate(params, points, detail, near)
                if found is None and near is not None:
                    found = self._evaluate(params, points, detail, None)
        return found or Evaluation(params, np.full(1, -np.inf))

    @abstractmethod
    def _evaluate(
        self, params: Floats, points: int, detail: Detail, near: Evaluation | None
    ) -> Evaluation | None:
        """None if the modes are not found."""

    def hessian_times(self, evaluation: Evaluation, vector: Floats, points: int) -> Floats | None:
        """The true Hessian times a vector of fixed effects; None if it cannot be had."""
        return evaluation.hessian @ vector

    def joint_modes(self, evaluation: Evaluation) -> tuple[Floats, bool]:
        """The standardised effects, level by level, and whether they are at their mode."""
        return evaluation.modes, True

    @abstractmethod
    def posterior(self, evaluation: Evaluation) -> Posterior:
        """The effects at an evaluation that has derivatives."""
