"""Estimating equations on the exact marginal mean and covariance, for nested random intercepts.

With m the marginal mean, ``e = y / m - 1`` has the covariance::

    Sigma = diag(known + phi) + sum_l tau_l Z_l Z_l'

where ``known`` is 1/m for counts and 0 for times. W is Sigma, kept positive definite. For A the
identity and each ``Z_l Z_l'``, the estimates solve::

    X' W^-1 e = 0,        e' W^-1 A W^-1 e = tr(W^-1 A W^-1 Sigma)

The equations are unbiased whatever W is, and ask nothing of the signs of phi and tau.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.estimation.fixed_point import fixed_point
from sm_combined.estimation.problem import Problem
from sm_combined.families.base import Shapes
from sm_combined.families.log_link import LogLinkFamily
from sm_combined.likelihood.kernels import group_products
from sm_combined.linalg.nested import NestedMatrix, Tree

#: W keeps at least this share of each row's known variance, and of each pivot.
FLOOR = 0.05
_MOST_CELLS = 4 * 10**6
# A coefficient that one group decides to this share rests on too few groups for a jackknife.
_MOST_LEVERAGE = 0.3


class _Pass(NamedTuple):
    """The parts of the equations at one estimate. Traces have the outermost groups last."""

    errors: Floats
    weights: NestedMatrix
    scaled: Floats  # W^-1 e
    traces: Floats  # tr(W^-1 A_r W^-1 A_s)
    known_traces: Floats  # the diagonal of W^-1 A_r W^-1 times `known`, by row


class MomentEquations:
    """An estimate holds the coefficients of log m on the orthonormal design, phi and the taus."""

    def __init__(self, problem: Problem, family: LogLinkFamily, tree: Tree, shapes: Shapes) -> None:
        design, order = problem.design, tree.order
        self._family, self._tree, self._shapes = family, tree, shapes
        self._x = np.dot(problem.coordinates.whiten.T, design.exog[order].T)
        self._y = design.response.recorded[order]
        self._offset = family.mean_slope(shapes) * design.offset[order]
        self._width, size = len(self._x), tree.depth + 1
        # The components are `base + basis @ free`. Without a gamma effect, phi follows from the
        # taus.
        self._base, self._basis = np.zeros(size), np.eye(size)
        if not family.overdispersion:
            self._base[0] = self._basis[0] = family.excess(shapes)
            self._basis = self._basis[:, 1:]

    def _by_group(self, x: Floats, level: int = 0) -> Floats:
        return self._tree.up(x, level, self._tree.depth)

    def _levels(self, x: Floats) -> list[Floats]:
        """``Z' x`` for the rows themselves and for each level."""
        return [self._tree.up(x, 0, level) for level in range(self._tree.depth + 1)]

    def _survey(self, estimate: Floats) -> _Pass:
        log_mean = estimate[: self._width] @ self._x + self._offset
        errors, known = (
            self._y * np.exp(-log_mean) - 1,
            self._family.known_share(log_mean, self._shapes),
        )
        phi, *taus = estimate[self._width :]
        floor = FLOOR * (known if known.any() else max(np.mean(errors**2) * FLOOR, 1e-100))
        weights = NestedMatrix(self._tree, np.maximum(known + phi, floor), np.array(taus), FLOOR)
        diagonals = [weights.sandwich_diagonals(r) for r in range(len(self._base))]
        traces = np.array([[self._by_group(d, s) for s, d in enumerate(row)] for row in diagonals])
        known_traces = np.array([row[0] * known for row in diagonals])
        return _Pass(errors, weights, weights.solve(errors), traces, known_traces)

    def _components(self, traces: Floats, sides: Floats) -> Floats:
        """Solve the second equations; both arguments may be stacks."""
        basis, sides = self._basis, sides - traces @ self._base
        free = np.linalg.solve(basis.T @ traces @ basis, (sides @ basis)[..., None])[..., 0]
        return self._base + free @ basis.T

    def _update(self, estimate: Floats) -> Floats:
        found, x = self._survey(estimate), self._x
        step = np.linalg.solve(x @ found.weights.solve(x).T, x @ found.scaled)
        step /= max(1, abs(step @ x).max())
        forms = np.array([part @ part for part in self._levels(found.scaled)])
        components = self._components(
            found.traces.sum(axis=-1), forms - found.known_traces.sum(axis=1)
        )
        return np.concatenate([estimate[: self._width] + step, components])

    def solve(self, most: int) -> tuple[Floats, int, bool]:
        """The estimate, the number of passes, and whether they settled."""
        x, y, width = self._x, self._y, self._width
        coefficients = x @ (np.log(y + 0.5 * (y.min() == 0)) - self._offset) / y.size
        for _ in range(3):  # a start on the scale of the mean, not of the mean log
            mean = np.exp(coefficients @ x + self._offset)
            coefficients += x.mean(axis=1) * np.log(y.sum() / mean.sum())
            mean *= y.sum() / mean.sum()
            step = np.linalg.solve(x * mean @ x.T, x @ (y - mean))
            coefficients += step / max(1, abs(step @ x).max())
        log_mean = coefficients @ x + self._offset
        spread = np.mean((y * np.exp(-log_mean) - 1) ** 2) + 1e-100
        # In these units every part of an estimate counts about as much as its error.
        units = np.r_[np.full(width, min(np.sqrt(spread), 1)), np.full(len(self._base), spread)]
        last = np.r_[coefficients, spread, np.zeros(self._tree.depth)]

        def update(scaled: Floats) -> Floats:
            last[:] = self._update(scaled * units)
            return last / units

        count, settled = fixed_point(update, last / units, 1e-10, most)
        return last, count, settled

    def _shifts_without_each_group(self, found: _Pass, slopes: Floats) -> tuple[Floats, float]:
        """The change in the coefficients, by one Newton step with W held, and the top leverage."""
        x, rows, leverage = self._x, self._y.size, 0.0
        starts = np.append(0, np.cumsum(self._by_group(np.ones(rows, np.intp))))
        scores, whole = self._by_group(x * found.scaled).T, x @ slopes.T
        shifts, size = np.empty(scores.shape), max(_MOST_CELLS // whole.size, 1)
        inverse = np.linalg.inv(whole)
        for first in range(0, len(scores), size):
            own = group_products(x, slopes, starts[first : first + size + 1]).transpose(2, 0, 1)
            heavy = own[np.einsum("pq,gqp->g", inverse, own) > _MOST_LEVERAGE]
            leverage = np.linalg.eigvals(inverse @ heavy).real.max(initial=leverage)
            # The ridge holds still a coefficient that belongs to the group left out.
            part, rest = slice(first, first + size), (1 + 1e-7) * whole - own
            shifts[part] = -np.linalg.solve(rest, scores[part, :, None])[..., 0]
        return shifts, leverage

    def jackknife(self, estimate: Floats) -> tuple[Floats, Floats]:
        """The estimate without each outermost group in turn, and the covariance of the estimate.

        It costs about one pass: the errors are linearised in the coefficients, and the sums are
        reduced by the group's part.
        """
        found, tree = self._survey(estimate), self._tree
        slopes = found.weights.solve(self._x * (1 + found.errors))  # minus the derivative of W^-1 e
        shifts, leverage = self._shifts_without_each_group(found, slopes)
        moved = np.einsum("pn,pn->n", tree.down(shifts.T, 0, tree.depth), slopes)
        known_slopes = found.known_traces @ self._x.T
        own_known = found.known_traces * (
            1 - np.einsum("pn,pn->n", tree.down(shifts.T, 0, tree.depth), self._x)
        )
        sides = (
            shifts @ known_slopes.T - found.known_traces.sum(axis=1) + self._by_group(own_known).T
        )
        parts = zip(*map(self._levels, (found.scaled, slopes, found.scaled - moved)), strict=True)
        for r, (scaled, slope, own) in enumerate(parts):
            bent = np.einsum("gp,gp->g", shifts @ (slope @ slope.T), shifts)
            sides[:, r] += (
                scaled @ scaled - 2 * shifts @ (slope @ scaled) + bent - self._by_group(own**2, r)
            )
        traces = found.traces.sum(axis=-1) - found.traces.transpose(2, 0, 1)
        left_out = np.hstack([estimate[: self._width] + shifts, self._components(traces, sides)])
        deviations, fixed = left_out - left_out.mean(axis=0), slice(self._width)
        covariance = deviations.T @ deviations * (1 - 1 / len(left_out))
        if leverage > _MOST_LEVERAGE:
            covariance[fixed] = covariance[:, fixed] = 0
            covariance[fixed, fixed] = np.linalg.inv(self._x @ found.weights.solve(self._x).T)
        return left_out, covariance
