"""Pseudo-likelihood as in SAS GLIMMIX (Wolfinger and O'Connell 1993).

The model is linearised about the current predictor, which gives a working response with a known
residual variance (1/mu for counts). A linear mixed model is fitted to that, with the gamma variance
k as one more component, and the two steps are repeated until nothing moves.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.estimation.convergence import diagnose
from sm_combined.estimation.fixed_point import fixed_point
from sm_combined.estimation.local import local_maximum
from sm_combined.estimation.newton import Effort, climb
from sm_combined.estimation.problem import Problem
from sm_combined.estimation.search import Optimum, record
from sm_combined.estimation.start import starting_point
from sm_combined.families.parameters import Role

_TOLERANCE = 1e-8
_AT_THE_BOUND = (
    "Pseudo-likelihood has no optimum here: the gamma variance k runs into the bound 1/mu + k > 0, "
    'where the variance of the largest count reaches zero. Use method="moments".'
)
_CONFOUNDED = (
    "The residual scale and the gamma variance cannot be told apart, as when the means barely "
    "vary. Pass overdispersion=False, which leaves GLIMMIX's `random _residual_`."
)


class _Passes:
    """Each call fits the model linearised about a predictor, and gives the next predictor."""

    def __init__(self, problem: Problem, point: Floats) -> None:
        self._plain = problem
        self.problem, self.point, self.count = problem, point, 0

    def __call__(self, eta: Floats) -> Floats:
        plain, request = self._plain, self._plain.plan.request
        gamma = plain.coordinates.mask(Role.OVERDISPERSION)
        k = self.problem.coordinates.shape_value(self.point, Role.OVERDISPERSION)
        # The first pass expands about the data themselves, which says little about the bound.
        self.problem = problem = plain.linearised(eta, is_bounded=self.count == 0)
        self.count += 1
        lowest = problem.setting.lowest_overdispersion
        room = max(k - lowest, -1e-2 * lowest * (k - lowest < -1e-4 * lowest))
        point = np.where(gamma, np.sqrt(room), self.point)
        for _ in range(30):  # negative components that suited the last pass may not suit this one
            if (state := problem.state(point, 1)).value > -np.inf:
                break
            point[problem.coordinates.random] *= 0.7
        state = climb(
            problem, state, problem.finite, 1e-17 * problem.n_rows, Effort(30), share=1e-5
        )
        self.point = state.point
        if state.value == -np.inf:
            return np.full(eta.size, np.nan)
        fitted = problem.predictor(state.point[problem.coordinates.fixed]) + problem.design.offset
        if request.method in ("rspl", "mspl"):  # the marginal methods expand about zero effects
            fitted += problem.system().to_rows(state.evaluation.modes, eta.size)
        return eta + np.clip(fitted - eta, -3, 3)


def _start(model: Problem, problem: Problem, start: Floats | None) -> Floats:
    """The first point, from any reported parameters of the model itself."""
    bounded = model.under(replace(problem.plan.request, nobound=False))
    if start is None:
        params = bounded.coordinates.reported(starting_point(bounded))
    else:
        params = np.ones(bounded.coordinates.size)  # which is where a residual scale starts
        params[~bounded.coordinates.mask(Role.SCALE)] = start
    is_variance = bounded.coordinates.is_squared
    params[is_variance] = params[is_variance].clip(0)
    return problem.coordinates.point_of(params, "start_params")


def pseudo_likelihood(
    model: Problem, problem: Problem, start: Floats | None, most_passes: int
) -> tuple[Problem, Optimum]:
    """The last linearised problem and its optimum. ``start`` holds reported parameters."""
    request = problem.plan.request
    passes = _Passes(problem, _start(model, problem, start))
    eta = problem.family.crude_predictor(problem.design.response)
    most = min(most_passes, 12) if problem.separation else most_passes
    count, settled = fixed_point(passes, eta, _TOLERANCE, max(most, 1))
    problem = passes.problem
    peak = local_maximum(problem, passes.point, problem.finite, Effort(50))
    failure = diagnose(problem, peak, False)
    lowest = problem.setting.lowest_overdispersion
    k = problem.coordinates.shape_value(peak.state.point, Role.OVERDISPERSION)
    scale = problem.coordinates.shape_value(peak.state.point, Role.SCALE)
    if problem.separation is not None:
        return problem, record(problem, peak, count, failure)
    if lowest < 0 and k - lowest < -lowest * (1e-5 if settled else 0.1):
        failure = _AT_THE_BOUND
    elif request.residual_scale and k > 0 and (failure or scale < 1e-2 < 100 < k):
        failure = _CONFOUNDED
    elif failure is None and not settled:
        other = (
            'method="moments", which needs no such iteration'
            if request.nobound
            else "the likelihood"
        )
        failure = f"Pseudo-likelihood had not settled after {count} passes. Use {other}."
    elif failure and request.nobound:
        failure += ' Or, for counts with nested intercepts, use method="moments".'
    return problem, record(problem, peak, count, failure)
