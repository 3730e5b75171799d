"""A trajectory at chosen times: its covariances, its correlations and its predicted curves."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import optimize, special

from sm_combined.arrays import Floats
from sm_combined.covariance.character import CharacterProcess
from sm_combined.covariance.processes import Process
from sm_combined.design.terms import RandomTerm
from sm_combined.estimation.fit import Fit
from sm_combined.estimation.local import local_maximum
from sm_combined.estimation.newton import Effort
from sm_combined.estimation.problem import Problem
from sm_combined.inference.effects import Effects, with_cautious_errors, with_errors
from sm_combined.inference.limits import critical_value
from sm_combined.likelihood.base import TermPosterior
from sm_combined.likelihood.correlated import CorrelatedResiduals

_TIMES_AT_ONCE = 12
_PERFECT = 1 - 1e-10


@dataclass(frozen=True)
class Curves:
    """The term at this position, at these times of its axis."""

    fit: Fit
    position: int
    times: Floats

    @property
    def term(self) -> RandomTerm:
        return self.fit.design.terms[self.position]

    @property
    def _at(self) -> slice:
        return self.fit.coordinates.spans[self.position].at

    @cached_property
    def _loadings(self) -> Floats:
        assert self.term.axis is not None
        return self.term.axis.design(self.times) @ self.term.covariance.whiten

    @cached_property
    def _with_slopes(self) -> tuple[Floats, Floats]:
        covariance, entries = self.term.covariance, self.fit.point[self._at]
        if isinstance(covariance, CharacterProcess):
            at = np.arange(self.times.size)
            pairs = covariance.between(self.times, at[:, None], at)
            return pairs.matrix(entries), pairs.derivatives(entries)
        z = self._loadings
        return z @ covariance.whitened(entries) @ z.T, z @ covariance.derivatives(entries) @ z.T

    @property
    def covariance(self) -> Floats:
        matrix = self._with_slopes[0]
        return (matrix + matrix.T) / 2

    @cached_property
    def _deviations(self) -> Floats:
        variances = self.covariance.diagonal()
        return np.sqrt(np.where(variances > 0, variances, np.nan))

    @cached_property
    def correlation(self) -> Floats:
        """NaN where there is no variance."""
        matrix = self.covariance / np.outer(self._deviations, self._deviations)
        is_perfect = abs(abs(matrix) - 1) < 1 - _PERFECT
        return np.where(is_perfect, np.sign(matrix), matrix)

    @cached_property
    def correlation_errors(self) -> Floats:
        """By the delta method; NaN at a correlation of 1 or -1, or if rho is at an end."""
        process = self.term.covariance
        if isinstance(process, Process) and self.fit.on_boundary[self._at][process.is_decay].any():
            return np.full(self.correlation.shape, np.nan)
        slopes = self._with_slopes[1] / np.outer(self._deviations, self._deviations)
        own = slopes.diagonal(axis1=1, axis2=2)
        slopes = slopes - self.correlation * (own[:, :, None] + own[:, None]) / 2
        spread = self.fit.optimum.covariance[self._at, self._at]
        variances = (np.tensordot(spread, slopes, 1) * slopes).sum(axis=0)
        return np.where(abs(self.correlation) == 1, np.nan, np.sqrt(variances.clip(0)))

    def correlation_limits(self, alpha: float, use_t: bool) -> Floats:
        """The lower and the upper matrix: from the profile for two traits, else on Fisher's z."""
        r, axis = self.correlation, self.term.axis
        reach = critical_value(alpha, self.term.df if use_t else np.inf) * self.correlation_errors
        sides = np.array([-1, 1])[:, None, None]
        if not self.term.covariance.is_bounded:
            return r + sides * reach
        with np.errstate(all="ignore"):
            limits = np.tanh(np.arctanh(r) + sides * reach / (1 - r**2))
        assert axis is not None
        if axis.structure.kind == "us" and axis.knots.size == 2:
            differ = self.times[:, None] != self.times
            ends = _profile_limits(self.fit, self.position, alpha)
            limits = np.where(differ, ends[:, None, None], limits)
        return limits

    def _posterior(self) -> TermPosterior:
        fit, term, entries = self.fit, self.term, self.fit.point[self._at]
        process, likelihood = term.covariance, fit.problem.likelihood
        z, own = self._loadings, term.own_kinship[:, None, None]
        unexplained = np.zeros((self.times.size,) * 2)
        if isinstance(process, CharacterProcess):
            if (
                isinstance(likelihood, CorrelatedResiduals)
                and self.position in fit.problem.absorbed
            ):
                equations = likelihood.equations(fit.coordinates.squared(fit.point))
                assert equations is not None
                cross = process.cross(entries, self.times, term.times)
                return likelihood.absorbed_posterior(
                    equations, self.position, cross, self.covariance
                )
            # All records are at the knots, so other times are predicted from the values there.
            cross, matrix = (
                process.cross(entries, self.times, process.knots),
                process.matrix(entries),
            )
            scale = np.sqrt(matrix.diagonal() + (entries[0] == 0))
            z = cross / scale @ np.linalg.pinv(matrix / np.outer(scale, scale), 1e-12) / scale
            unexplained = self.covariance - z @ cross.T
        modes, covariances, d_modes = fit.posterior.terms[self.position]
        return TermPosterior(modes @ z.T, z @ covariances @ z.T + own * unexplained, d_modes @ z.T)

    def predictions(self) -> Effects:
        """Each level's deviation from the fixed part, with a column for each time."""
        self.fit.require_normal_effects("predicted curves")
        return with_cautious_errors(
            self.fit, self.position, lambda fit: replace(self, fit=fit)._predictions()
        )

    def _predictions(self) -> Effects:
        parts, prior = [], np.outer(self.term.own_kinship, self.covariance.diagonal())
        for start in range(0, self.times.size, _TIMES_AT_ONCE):
            at = slice(start, start + _TIMES_AT_ONCE)
            modes, covariances, d_modes = replace(self, times=self.times[at])._posterior()
            conditional = covariances.diagonal(axis1=1, axis2=2)
            parts.append(with_errors(self.fit, modes, conditional, d_modes, prior[:, at]))
        return Effects(*map(np.hstack, zip(*parts, strict=True)))


def _with_correlation(fit: Fit, position: int) -> tuple[Problem, Floats]:
    """The same model and estimate, with two traits' correlation as a coordinate of its own.

    On two occasions, an autoregression with two variances is unstructured.
    """
    terms, at = list(fit.design.terms), fit.coordinates.spans[position].at
    axis, matrix = terms[position].axis, terms[position].covariance.matrix(fit.point[at])
    assert axis is not None
    structure = replace(axis.structure, kind="ar1", heterogeneous=True)
    terms[position] = replace(terms[position], axis=replace(axis, structure=structure))
    problem = Problem.of(fit.family, replace(fit.design, terms=tuple(terms)))
    point = fit.point.copy()
    point[at] = terms[position].covariance.approximate(matrix)
    return problem.under(fit.request), point


def _profile_limits(fit: Fit, position: int, alpha: float) -> Floats:
    """Where the likelihood, at its best for each correlation of two traits, has fallen enough.

    The general profile cannot follow a correlation to where a variance is zero, so here it is held.
    """
    span = fit.coordinates.spans[position]
    matrix = span.term.covariance.matrix(fit.point[span.at])
    if not matrix.diagonal().all():
        return np.array([-1.0, 1.0])
    estimate = np.clip(matrix[0, 1] / np.sqrt(matrix.diagonal().prod()), -1, 1)
    problem, start = _with_correlation(fit, position)
    free = np.arange(start.size) != span.at.stop - 1
    start[(start == 0) & problem.coordinates.is_root] = 1e-2 * problem.setting.unit

    def excess(r: float) -> float:
        """The root of the likelihood-ratio statistic, less its critical value."""
        point = np.where(free, start, np.arccos(r))
        peak = local_maximum(problem, point, free, Effort(60), scouting=True)
        statistic = np.clip(2 * (fit.llf - peak.state.value), 0, 1e6)
        return float(np.sqrt(statistic) + special.ndtri(alpha / 2))

    def end(side: float) -> float:
        if side * estimate > _PERFECT:
            return side
        near = estimate
        for share in (0.1, 0.3, 0.6, 0.9, 0.99, 1):
            far = estimate + share * (side - estimate)
            if excess(far) > 0:
                return float(optimize.brentq(excess, near, far, xtol=1e-6))
            near = far
        return side

    return np.array([end(-1.0), end(1.0)])
