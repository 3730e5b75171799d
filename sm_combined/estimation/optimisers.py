"""Run one of statsmodels' optimisers on a likelihood, in the fit's own coordinates."""

from __future__ import annotations

import warnings
from contextlib import suppress

import numpy as np
from statsmodels.base.model import LikelihoodModel

from sm_combined.arrays import Floats
from sm_combined.estimation.points import choose_points
from sm_combined.estimation.problem import Problem, State

OPTIMISERS = ("newton", "bfgs", "lbfgs", "nm", "powell")
# Stands in for minus infinity, so that an optimiser's arithmetic stays finite.
_LOWEST_LOGLIKE = -1e100


class _InCoordinates(LikelihoodModel):
    """A `Problem` as a statsmodels model, which remembers the best state that it has evaluated."""

    def __init__(self, problem: Problem, state: State) -> None:
        super().__init__(np.zeros(problem.n_rows))
        self._problem = problem
        self.best = self._last = state

    def _state_at(self, point: Floats) -> State:
        if not np.array_equal(point, self._last.point):
            self._last = self._problem.state(np.array(point), self.best.points, self.best)
            self.best = max(self.best, self._last, key=lambda state: state.value)
        return self._last

    def loglike(self, params: Floats) -> float:
        return max(self._state_at(params).value, _LOWEST_LOGLIKE)

    def score(self, params: Floats) -> Floats:
        return self._state_at(params).gradient

    def hessian(self, params: Floats) -> Floats:
        return self._state_at(params).hessian


def run_optimiser(problem: Problem, start: Floats, method: str, maxiter: int) -> Floats:
    """The best point that the optimiser visits, of shape (coordinates,)."""
    n_points = choose_points(problem, start).points
    model = _InCoordinates(problem, problem.state(start, n_points))
    # Convergence is judged afterwards, so the optimiser's own complaints say nothing.
    # Plain Newton steps can also land where the Hessian is singular.
    with warnings.catch_warnings(), np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
        warnings.simplefilter("ignore")
        model.fit(start, method=method, maxiter=maxiter, disp=False, skip_hessian=True)
    return model.best.point
