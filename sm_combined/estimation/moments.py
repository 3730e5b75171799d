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
from sm_combined.families.log_link import LogLinkFamily
from sm_combined.families.parameters import Shapes
from sm_combined.likelihood.kernels import group_products
from sm_combined.linalg.nested import NestedMatrix, Tree

#: W keeps at least this share of each row's known variance, and of each pivot.
FLOOR = 0.05
_MOST_CELLS = 4 * 10**6  # of the groups' own matrices that the jackknife holds at once
_TOLERANCE = 1e-10  # on the change between passes, in units near the standard errors
# A coefficient that one group decides to this share rests on too few groups for a jackknife.
_MOST_LEVERAGE = 0.3


class _Pass(NamedTuple):
    """The parts of the equations at one estimate. Traces have the outermost groups last."""

    errors: Floats  # e, as (rows,)
    weights: NestedMatrix  # W
    scaled: Floats  # W^-1 e
    traces: Floats  # tr(W^-1 A_r W^-1 A_s), as (components, components, groups)
    known_traces: Floats  # the diagonal of W^-1 A_r W^-1 times `known`: (components, rows)


class MomentEquations:
    """The equations of one model, with its rows in the order of the tree.

    An estimate holds the coefficients of log m on the orthonormal design, and then the components:
    phi and the taus.
    """

    def __init__(self, problem: Problem, family: LogLinkFamily, tree: Tree, shapes: Shapes) -> None:
        design = problem.design
        order = tree.order
        self._family = family
        self._tree = tree
        self._shapes = shapes
        self._x = np.dot(problem.coordinates.whiten.T, design.exog[order].T)  # (coefficients, rows)
        self._y = design.response.recorded[order]
        self._offset = family.mean_slope(shapes) * design.offset[order]
        self._n_fixed = len(self._x)
        size = tree.depth + 1
        # The components are `base + basis @ free`. Without a gamma effect, phi follows from the
        # taus.
        self._base = np.zeros(size)
        self._basis = np.eye(size)
        if not family.overdispersion:
            self._base[0] = self._basis[0] = family.excess(shapes)
            self._basis = self._basis[:, 1:]

    def _by_group(self, x: Floats, level: int = 0) -> Floats:
        """Sums over each outermost group, of values by row or by the units of another level."""
        return self._tree.up(x, level, self._tree.depth)

    def _levels(self, x: Floats) -> list[Floats]:
        """``Z' x`` for the rows themselves and for each level."""
        return [self._tree.up(x, 0, level) for level in range(self._tree.depth + 1)]

    def _evaluate(self, estimate: Floats) -> _Pass:
        log_mean = estimate[: self._n_fixed] @ self._x + self._offset
        errors = self._y * np.exp(-log_mean) - 1
        known = self._family.known_share(log_mean, self._shapes)
        phi, *taus = estimate[self._n_fixed :]
        floor = FLOOR * (known if known.any() else max(np.mean(errors**2) * FLOOR, 1e-100))
        weights = NestedMatrix(self._tree, np.maximum(known + phi, floor), np.array(taus), FLOOR)
        diagonals = [weights.sandwich_diagonals(r) for r in range(len(self._base))]
        traces = np.array([[self._by_group(d, s) for s, d in enumerate(row)] for row in diagonals])
        known_traces = np.array([row[0] * known for row in diagonals])
        return _Pass(errors, weights, weights.solve(errors), traces, known_traces)

    def _components(self, traces: Floats, sides: Floats) -> Floats:
        """Solve the second equations; both arguments may be stacks."""
        basis = self._basis
        sides = sides - traces @ self._base
        free = np.linalg.solve(basis.T @ traces @ basis, (sides @ basis)[..., None])[..., 0]
        return self._base + free @ basis.T

    def _update(self, estimate: Floats) -> Floats:
        """One scoring step for the coefficients, and the components that solve their equations."""
        found = self._evaluate(estimate)
        x = self._x
        step = np.linalg.solve(x @ found.weights.solve(x).T, x @ found.scaled)
        step /= max(1, abs(step @ x).max())  # no log mean changes by more than 1
        forms = np.array([part @ part for part in self._levels(found.scaled)])
        components = self._components(
            found.traces.sum(axis=-1), forms - found.known_traces.sum(axis=1)
        )
        return np.concatenate([estimate[: self._n_fixed] + step, components])

    def _starting_coefficients(self) -> Floats:
        """Least squares on log y, and then three Poisson steps from the mean log to the mean."""
        x = self._x
        y = self._y
        shift = 0.5 if y.min() == 0 else 0.0
        coefficients = x @ (np.log(y + shift) - self._offset) / y.size
        for _ in range(3):
            mean = np.exp(coefficients @ x + self._offset)
            coefficients += x.mean(axis=1) * np.log(y.sum() / mean.sum())
            mean *= y.sum() / mean.sum()
            step = np.linalg.solve(x * mean @ x.T, x @ (y - mean))
            coefficients += step / max(1, abs(step @ x).max())
        return coefficients

    def solve(self, most: int) -> tuple[Floats, int, bool]:
        """The estimate, the number of passes, and whether they settled within ``most``."""
        coefficients = self._starting_coefficients()
        log_mean = coefficients @ self._x + self._offset
        variance = np.mean((self._y * np.exp(-log_mean) - 1) ** 2) + 1e-100
        # In these units every part of an estimate counts about as much as its error.
        units = np.r_[
            np.full(self._n_fixed, min(np.sqrt(variance), 1)), np.full(len(self._base), variance)
        ]
        last = np.r_[coefficients, variance, np.zeros(self._tree.depth)]

        def update(scaled: Floats) -> Floats:
            last[:] = self._update(scaled * units)
            return last / units

        count, settled = fixed_point(update, last / units, _TOLERANCE, most)
        return last, count, settled

    def _shifts_without_each_group(self, found: _Pass, jacobian: Floats) -> tuple[Floats, float]:
        """The changes (groups, coefficients), by one Newton step with W held, and the top leverage.

        ``jacobian`` is minus the derivative of ``W^-1 e``, as (coefficients, rows).
        """
        x = self._x
        starts = np.append(0, np.cumsum(self._by_group(np.ones(self._y.size, np.intp))))
        scores = self._by_group(x * found.scaled).T
        whole = x @ jacobian.T
        inverse = np.linalg.inv(whole)
        shifts = np.empty(scores.shape)
        leverage = 0.0
        batch = max(_MOST_CELLS // whole.size, 1)
        for first in range(0, len(scores), batch):
            groups = slice(first, first + batch)
            own = group_products(x, jacobian, starts[first : first + batch + 1]).transpose(2, 0, 1)
            # The trace bounds the largest eigenvalue, so few groups need theirs.
            heavy = own[np.einsum("pq,gqp->g", inverse, own) > _MOST_LEVERAGE]
            leverage = np.linalg.eigvals(inverse @ heavy).real.max(initial=leverage)
            # The small excess holds still a coefficient that belongs to the group left out.
            rest = (1 + 1e-7) * whole - own
            shifts[groups] = -np.linalg.solve(rest, scores[groups, :, None])[..., 0]
        return shifts, leverage

    def _sides_without_each_group(self, found: _Pass, jacobian: Floats, shifts: Floats) -> Floats:
        """The right sides (groups, components) of the second equations, at the shifted means."""
        row_shifts = self._tree.down(shifts.T, 0, self._tree.depth)  # each row's own group's
        own_scaled = found.scaled - np.einsum("pn,pn->n", row_shifts, jacobian)
        own_known = found.known_traces * (1 - np.einsum("pn,pn->n", row_shifts, self._x))
        known_gradients = found.known_traces @ self._x.T
        sides = shifts @ known_gradients.T - found.known_traces.sum(axis=1)
        sides += self._by_group(own_known).T
        by_level = zip(*map(self._levels, (found.scaled, jacobian, own_scaled)), strict=True)
        for level, (scaled, derivative, own) in enumerate(by_level):
            linear = shifts @ (derivative @ scaled)
            quadratic = np.einsum("gp,gp->g", shifts @ (derivative @ derivative.T), shifts)
            all_groups = scaled @ scaled - 2 * linear + quadratic
            sides[:, level] += all_groups - self._by_group(own**2, level)
        return sides

    def jackknife(self, estimate: Floats) -> tuple[Floats, Floats]:
        """The estimate without each outermost group in turn, and the covariance of the estimate.

        It costs about one pass: the errors are linearised in the coefficients, and the sums are
        reduced by the group's part.
        """
        found = self._evaluate(estimate)
        fixed = slice(self._n_fixed)
        jacobian = found.weights.solve(self._x * (1 + found.errors))
        shifts, leverage = self._shifts_without_each_group(found, jacobian)
        sides = self._sides_without_each_group(found, jacobian, shifts)
        traces = found.traces.sum(axis=-1) - found.traces.transpose(2, 0, 1)
        left_out = np.hstack([estimate[fixed] + shifts, self._components(traces, sides)])
        deviations = left_out - left_out.mean(axis=0)
        covariance = deviations.T @ deviations * (1 - 1 / len(left_out))
        if leverage > _MOST_LEVERAGE:
            covariance[fixed] = covariance[:, fixed] = 0
            covariance[fixed, fixed] = np.linalg.inv(self._x @ found.weights.solve(self._x).T)
        return left_out, covariance
