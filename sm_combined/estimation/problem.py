"""A family and a design, joined into a log-likelihood of the fit's own coordinates."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.design.design import Design
from sm_combined.design.separation import find_separation
from sm_combined.estimation.coordinates import Coordinates
from sm_combined.families.base import Family
from sm_combined.likelihood.marginal import Evaluation, Grouping, MarginalLikelihood
from sm_combined.linalg.whitening import invert_triangular


@dataclass(frozen=True)
class State:
    """The log-likelihood and its derivatives at a point, by a rule of ``points`` points."""

    point: Floats
    points: int
    value: float
    gradient: Floats
    hessian: Floats
    evaluation: Evaluation


class Problem:
    """What is to be maximised."""

    def __init__(self, family: Family, design: Design) -> None:
        self.family, self.design = family, design
        self.n_rows = len(design.index)
        whiten = invert_triangular(design.exog_factor)
        self.separation = find_separation(design, whiten)
        self._whiten = whiten if self.separation is None else whiten @ self.separation.rotation
        covariate = family.shape_covariate(design.response)
        tilt = np.zeros(len(whiten)) if covariate is None else self.project(covariate)
        self.centre = self.predictor(tilt)
        self.coordinates = Coordinates(
            design.exog_names, self._whiten, tilt, family.symbols, design.terms
        )
        #: False for the coordinates that have no finite optimum, and are held far out.
        self.finite = np.ones(self.coordinates.size, bool)
        if self.separation is not None:
            self.finite[len(whiten) - self.separation.count : len(whiten)] = False
        self.rounding_error = family.rounding_error(design.response)

    def project(self, values: Floats) -> Floats:
        """The least-squares coefficients of these values on the orthonormal design."""
        return values @ self.design.exog @ self._whiten / self.n_rows

    def predictor(self, coefficients: Floats) -> Floats:
        """The orthonormal design times these coefficients."""
        return self.design.exog @ (self._whiten @ coefficients)

    @cached_property
    def likelihood(self) -> MarginalLikelihood:
        design, grouping = self.design, None
        if design.terms:
            (term,) = design.terms
            grouping = Grouping(term.codes, term.design, term.covariance)
        return MarginalLikelihood(
            self.family,
            design.response,
            design.exog,
            self._whiten,
            design.offset,
            self.centre,
            grouping,
        )

    def values(self, point: Floats, points: int, near: Evaluation | None = None) -> Evaluation:
        """The log-likelihood without derivatives."""
        return self.likelihood.evaluate(self.coordinates.squared(point), points, False, near)

    def state(self, point: Floats, points: int, near: State | None = None) -> State:
        """The log-likelihood with its gradient and Hessian."""
        params = self.coordinates.squared(point)
        evaluation = self.likelihood.evaluate(
            params, points, True, near.evaluation if near else None
        )
        value = evaluation.value
        if value == -np.inf:
            return State(point, points, value, np.zeros(point.size), np.diag(0 * point), evaluation)
        gradient, hessian = evaluation.scores.sum(axis=1), evaluation.hessian.copy()
        if (k := self.coordinates.position.get("k")) is not None:
            hessian[k] *= 2 * point[k]
            hessian[:, k] *= 2 * point[k]
            hessian[k, k] += 2 * gradient[k]
            gradient[k] *= 2 * point[k]
        return State(point, points, value, gradient, hessian, evaluation)
