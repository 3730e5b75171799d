"""A family and a design, joined into a log-likelihood of the fit's own coordinates."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.covariance.unbounded import UnboundedCovariance
from sm_combined.design.design import Design
from sm_combined.design.separation import find_separation
from sm_combined.errors import DataError
from sm_combined.estimation.coordinates import Coordinates
from sm_combined.families.base import Family
from sm_combined.families.gaussian import Gaussian
from sm_combined.likelihood.absorbed import Absorption, absorbed_terms
from sm_combined.likelihood.adjustment import Adjustment, CoxReid
from sm_combined.likelihood.base import Detail, Evaluation, Likelihood, Setting
from sm_combined.likelihood.correlated import CorrelatedResiduals
from sm_combined.likelihood.gaussian import EstimatedResiduals, PseudoResiduals
from sm_combined.likelihood.grouped import GroupedLikelihood
from sm_combined.likelihood.laplace import SparseLaplace
from sm_combined.likelihood.nested import NestedQuadrature, nesting
from sm_combined.likelihood.propagation import Propagation
from sm_combined.likelihood.system import MixedSystem
from sm_combined.linalg.whitening import invert_triangular


@dataclass(frozen=True)
class State:
    """The log-likelihood and its derivatives at a point, by a rule of ``points`` points."""

    point: Floats
    points: int
    value: float
    gradient: Floats
    hessian: Floats
    evaluation: Evaluation  # of the plain likelihood
    adjustment: Adjustment | None = None

    @property
    def is_exact(self) -> bool:
        """Whether the Hessian is the true one, and not only a guide."""
        is_exact = self.evaluation.detail == Detail.EXACT
        return is_exact and (self.adjustment is None or self.adjustment.is_exact)

    @property
    def likelihood(self) -> float:
        """The log-likelihood with any adjustment. A profile's ``value`` has a penalty too."""
        return self.evaluation.value + (self.adjustment.value if self.adjustment else 0.0)


class Problem:
    """What is to be maximised.

    ``criterion`` is "ml", "reml", "ep" (expectation propagation), a pseudo-likelihood or "moments".
    Problems with the same random terms can share a ``system``, so that it is ordered only once.
    """

    def __init__(
        self, family: Family, design: Design, system: Callable[[], MixedSystem] | None = None
    ) -> None:
        self.family, self.design, self.criterion = family, design, "ml"
        self.adjusted = False  # for the fixed effects, which only `state` takes into account
        self.expansion: Floats | None = None  # the predictor that it is linearised about
        self.system = system or cache(lambda: MixedSystem(design.terms))
        self.n_rows, self.is_gaussian = len(design.index), isinstance(family, Gaussian)
        #: The positions of the terms that are part of the residual covariance.
        self.absorbed = absorbed = absorbed_terms(design.terms, "v" in family.symbols)
        self._absorption = cache(lambda: Absorption(design.terms, absorbed))
        whiten = invert_triangular(design.exog_factor)
        self.separation = find_separation(design, whiten)
        self._whiten = whiten if self.separation is None else whiten @ self.separation.rotation
        covariate = family.shape_covariate(design.response)
        tilt = np.zeros(len(whiten)) if covariate is None else self.project(covariate)
        self.centre = self.predictor(tilt)
        self.setting = Setting(family, design, self._whiten, self.centre, self._unit())
        self.coordinates = Coordinates(self.setting, tilt)
        #: False for the coordinates that have no finite optimum, and are held far out.
        self.finite = np.ones(self.coordinates.size, bool)
        if self.separation is not None:
            self.finite[len(whiten) - self.separation.count : len(whiten)] = False
        self.rounding_error = self.setting.rounding_error

    def _unit(self) -> float:
        if not self.is_gaussian:
            return 1.0
        y = self.design.response.recorded
        errors = y + self.centre - self.design.offset
        unit = float(np.sqrt(np.mean((errors - self.predictor(self.project(errors))) ** 2)))
        if unit <= 1e-13 * abs(y).max():
            raise DataError(
                f"The fixed effects fit {self.design.response_name!r} exactly, so there is no "
                "variance to estimate. Check that it varies, and is not among the terms."
            )
        return unit

    def project(self, values: Floats) -> Floats:
        """The least-squares coefficients of these values on the orthonormal design."""
        return values @ self.design.exog @ self._whiten / self.n_rows

    @cached_property
    def level(self) -> Floats:
        """The coefficients that come closest to a predictor of 1 in every row."""
        return self.project(np.ones(self.n_rows))

    @property
    def has_constant(self) -> bool:
        """Whether the fixed effects span an intercept."""
        return bool(self.level @ self.level > 1 - 1e-6)

    def predictor(self, coefficients: Floats) -> Floats:
        """The orthonormal design times these coefficients."""
        return self.design.exog @ (self._whiten @ coefficients)

    def using(self, criterion: str) -> Problem:
        """The same problem under another criterion."""
        return self if criterion == self.criterion else self._changed(criterion)

    def _changed(self, criterion: str, **changes: Any) -> Problem:
        other = copy.copy(self)
        other.criterion, other.setting = criterion, replace(self.setting, **changes)
        other.design, other.coordinates = (
            other.setting.design,
            Coordinates(other.setting, self.coordinates.tilt),
        )
        other.__dict__.pop("likelihood", None)
        other.__dict__.pop("_cox_reid", None)
        return other

    def with_adjustment(self) -> Problem:
        """The same problem, with its likelihood adjusted for the fixed effects."""
        other = copy.copy(self)
        other.adjusted = True
        return other

    @cached_property
    def _cox_reid(self) -> CoxReid:
        count = int(self.finite[self.coordinates.fixed].sum())
        return CoxReid(self.likelihood, self.system(), count)

    def unbounded(self) -> Problem:
        """The same problem with covariances that may be negative."""
        terms = tuple(replace(term, structure=UnboundedCovariance) for term in self.design.terms)
        return self._changed(self.criterion, design=replace(self.design, terms=terms))

    def with_lowest_gamma(self, lowest: float) -> Problem:
        """The same problem with another bound on the gamma variance."""
        return self._changed(self.criterion, lowest_gamma=lowest)

    def linearised(self, method: str, eta: Floats, nobound: bool) -> Problem:
        """The pseudo-likelihood about this predictor."""
        working, known = self.family.linearise(self.design.response, eta)
        other = self._changed(
            method, lowest_gamma=-known.min() * (nobound and self.family.overdispersion)
        )
        other.expansion = eta
        other.likelihood = PseudoResiduals(
            other.setting, self.system(), working, known, method[0] == "r"
        )
        return other

    @property
    def is_linear(self) -> bool:
        """Whether the likelihood is a linear mixed model's, if only for a working response."""
        return self.is_gaussian or self.expansion is not None

    @cached_property
    def likelihood(self) -> Likelihood:
        setting, terms = self.setting, self.design.terms
        if self.absorbed:
            return CorrelatedResiduals(setting, self._absorption(), self.criterion == "reml")
        if self.is_gaussian:
            return EstimatedResiduals(setting, self.system(), self.criterion == "reml")
        if self.criterion == "ep" and terms:
            return Propagation(setting, self.system())
        if len(terms) <= 1 and not any(term.relationship for term in terms):
            return GroupedLikelihood(setting)
        if (positions := nesting(terms)) is not None:
            return NestedQuadrature(setting, self.system(), positions)
        return SparseLaplace(setting, self.system())

    def values(self, point: Floats, points: int, near: Evaluation | None = None) -> Evaluation:
        """The plain log-likelihood, without derivatives."""
        return self.likelihood.evaluate(self.coordinates.squared(point), points, Detail.VALUE, near)

    def state(
        self, point: Floats, points: int, near: State | None = None, exact: bool = False
    ) -> State:
        """The log-likelihood with its gradient and a Hessian, which may be ``exact`` unasked."""
        params, detail = self.coordinates.squared(point), Detail.EXACT if exact else Detail.GUIDE
        if near is not None and _serves(near, point, points, detail):
            evaluation = near.evaluation
        else:
            evaluation = self.likelihood.evaluate(
                params, points, detail, near.evaluation if near else None
            )
        nowhere = State(
            point, points, -np.inf, np.zeros(point.size), np.diag(0 * point), evaluation
        )
        value = evaluation.value
        if value == -np.inf:
            return nowhere
        gradient = evaluation.scores.sum(axis=1)
        hessian = evaluation.hessian
        adjustment = None
        if self.adjusted:
            earlier = near.adjustment if near is not None else None
            is_current = near is not None and evaluation is near.evaluation
            adjustment = self._cox_reid.evaluate(evaluation, points, exact, earlier, is_current)
            if adjustment is None:
                return nowhere
            value += adjustment.value
            gradient = gradient + adjustment.gradient
            hessian = hessian + adjustment.hessian
        slopes = self.coordinates.squaring_slopes(point)
        hessian = hessian * slopes * slopes[:, None]
        hessian += np.diag(2 * gradient * self.coordinates.is_squared)
        return State(point, points, value, gradient * slopes, hessian, evaluation, adjustment)


def _serves(state: State, point: Floats, points: int, detail: Detail) -> bool:
    """Whether an adjusted state's plain evaluation is already the one that is wanted."""
    if state.adjustment is None or state.points != points or state.evaluation.detail < detail:
        return False
    return np.array_equal(state.point, point)
