"""The linear mixed model whose residual covariance R has absorbed some random terms.

The equations are Henderson's, with ``W = R^-1`` block diagonal. The derivative of the
log-likelihood in R is ``(a a' - P) / 2`` with ``a = V^-1 e``, and is needed within blocks only.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from sm_combined.arrays import Floats
from sm_combined.errors import NotEstimableError
from sm_combined.likelihood.absorbed import Absorption
from sm_combined.likelihood.base import Evaluation, Posterior, Setting, TermPosterior
from sm_combined.likelihood.gaussian import EstimatedResiduals
from sm_combined.likelihood.henderson import Equations, Slopes, Solved
from sm_combined.likelihood.system import cell_sums

# The least share of the variance at which R can be inverted without much loss.
_FLOOR = 1e-5


@dataclass(frozen=True)
class CorrelatedEquations(Equations):
    """``weights`` and ``matrix`` are W and R on the links, and ``moves`` has every term.

    ``ridge`` was added to the diagonal of R to keep it regular. The likelihood takes it out again
    along its tangent.
    """

    absorption: Absorption
    matrix: Floats
    log_determinant: float
    ridge: Floats

    def weigh(self, y: Floats, overwrite: bool = False) -> Floats:
        return self.absorption.layout.times(self.weights, y)

    def _residual_deviance(self) -> float:
        return self.errors.size * np.log(2 * np.pi) + self.log_determinant

    def _residual_form(self, scaled: Floats) -> float:
        return float(scaled @ self.absorption.layout.times(self.matrix, scaled))

    def _in_order(self, kept: Sequence[Floats], absorbed: Sequence[Floats]) -> list[Floats]:
        positions = [*self.absorption.kept, *self.absorption.parts]
        return [[*kept, *absorbed][at] for at in np.argsort(positions)]

    def form_slopes(self, solved: Solved) -> Slopes:
        in_residuals, kept = super().form_slopes(solved)
        layout, parts = self.absorption.layout, self.absorption.parts.values()
        products = (a[layout.first] * a[layout.second] for a in np.atleast_2d(solved.scaled))
        by_vector = [[part.collect(product) for part in parts] for product in products]
        absorbed = [
            np.reshape(forms, (*solved.scaled.shape[:-1], *forms[0].shape))
            for forms in zip(*by_vector, strict=True)
        ]
        return Slopes(in_residuals, self._in_order(kept, absorbed))

    def _cross_by_term(self, solved: Solved) -> list[Floats]:
        kept = self._cross_in_system(solved, [self.moves[t] for t in self.absorption.kept])
        absorbed = []
        for t, part in self.absorption.parts.items():
            absorbed.append(np.empty((len(self.moves[t]), len(solved.u), len(solved.u))))
            for row, a in enumerate(solved.scaled):
                absorbed[-1][:, row] = part.times(self.moves[t], a) @ solved.scaled.T
        return self._in_order(kept, absorbed)

    def working_vectors(self, solved: Solved) -> Floats:
        related, kept = self._related(solved), []
        for at, t in enumerate(self.absorption.kept):
            kept.append(np.zeros((len(self.moves[t]), self.errors.size)))
            self.system.add_term_to_rows(at, related[at] @ self.moves[t], kept[-1])
        parts = self.absorption.parts.items()
        absorbed = [part.times(self.moves[t], solved.scaled) for t, part in parts]
        noise = self.residual_moves * solved.scaled
        return np.concatenate([noise, *self._in_order(kept, absorbed)])

    @cached_property
    def precision(self) -> Floats:
        """``V^-1`` on the links."""
        return self.absorption.system.marginal_precision(self.curvature, self.weights)

    def _in_links(self, stack: Solved) -> Floats:
        return (self.absorption.layout.outer(stack.scaled) - self.precision) / 2

    def log_likelihood(self, restricted: bool) -> float:
        value = super().log_likelihood(restricted)
        if self.ridge.any():
            slopes = self._in_links(self._stack(restricted))
            value -= float(self.ridge @ slopes[self.absorption.layout.diagonal])
        return value

    def _stack(self, restricted: bool) -> Solved:
        """The vectors whose quadratic forms make up the slopes."""
        if not restricted:
            return Solved(*(part[None] for part in self.of_errors))
        pairs = zip(self.of_errors, self.of_design, strict=True)
        return Solved(*(np.vstack([own, self.covariance_root @ x]) for own, x in pairs))

    def slopes(self, restricted: bool) -> Slopes:
        stack = self._stack(restricted)
        in_links = self._in_links(stack)
        kept = self._term_slopes([form.sum(axis=0) for form in self._term_forms(stack.u)])
        absorbed = [part.collect(in_links) for part in self.absorption.parts.values()]
        in_noise = self.residual_moves @ in_links[self.absorption.layout.diagonal]
        return Slopes(in_noise, self._in_order(kept, absorbed))


class CorrelatedResiduals(EstimatedResiduals):
    """The white noise, if there is any, is the diagonal that the absorbed terms are added to."""

    def __init__(self, setting: Setting, absorption: Absorption, restricted: bool) -> None:
        super().__init__(setting, absorption.system, restricted)
        self.absorption, self.kept, self._floors = absorption, absorption.kept, -np.inf
        for t, part in absorption.parts.items():
            self.covariances[t] = part.view(self.covariances[t])
        if self._sizes:  # near the floor, V^-1 is a difference of large numbers
            self._relative_step = 1e-4

    @cached_property
    def _sizes(self) -> dict[int, Floats]:
        """For each absorbed term, the variance of the response at its occasions.

        There are none unless the other terms have enough effects for R to become singular.
        """
        if self.system.size < self.rows - len(self.x):
            return {}
        errors = self.setting.errors
        terms = {t: self.setting.design.terms[t] for t in self.absorption.parts}
        return {t: term.by_knot(errors**2) for t, term in terms.items() if not term.is_off_knots}

    def _ridge(self, params: Floats, noise: Floats) -> Floats:
        ridges = []
        for t, sizes in self._sizes.items():
            term = self.setting.design.terms[t]
            matrix = term.covariance.matrix(params[self.setting.term_slices[t]])
            least = np.linalg.eigvalsh(matrix / np.sqrt(np.outer(sizes, sizes)))[0]
            ridges.append(((_FLOOR - least) * (term.design @ sizes) - noise).clip(0))
        return np.min(ridges, axis=0) if ridges else np.zeros(self.rows)

    def equations(self, params: Floats) -> Equations | None:
        absorption, layout = self.absorption, self.absorption.layout
        entries = [params[at] for at in self.setting.term_slices]
        noise, slopes = self._residuals(params[self.setting.shape_slice])
        matrix = np.zeros(layout.first.size)
        for t, part in absorption.parts.items():
            matrix += part.spread(self.covariances[t].whitened(entries[t]))
        if not np.isfinite(matrix).all():
            return None
        ridge = self._ridge(params, noise)
        matrix[layout.diagonal] += noise + ridge
        weights, log_determinant = layout.invert(matrix)
        if not np.isfinite(log_determinant):
            return None
        products = self.system.cross_products(weights)
        curvature = self._factorise(params, products, matrix[layout.diagonal].min())
        if curvature is None:
            return None
        errors = self._response - params[: len(self.x)] @ self.x
        common = (curvature, self.x, errors, weights, slopes, self._moves(params))
        return CorrelatedEquations(*common, absorption, matrix, log_determinant, ridge)

    def in_system(self, weights: sparse.csr_array) -> sparse.csr_array:
        terms = self.setting.design.terms
        owners = np.repeat(range(len(terms)), [len(t.levels) * len(t.effects) for t in terms])
        if stray := set(owners[weights.nonzero()[1]]) - set(self.kept):
            name = terms[stray.pop()].name
            raise NotEstimableError(
                f"The trajectory of {name!r} is part of the residual covariance, so contrasts "
                f"cannot be narrow in it. Leave it out, or see trajectory({name!r}).blups()."
            )
        return weights[:, np.flatnonzero(np.isin(owners, self.kept))]

    def absorbed_posterior(
        self, equations: Equations, position: int, cross: Floats, prior: Floats
    ) -> TermPosterior:
        """For some effects of an absorbed term, which have the covariance ``prior``.

        ``cross`` is their covariance with the term's value in each row, were it of their level.
        """
        assert isinstance(equations, CorrelatedEquations)
        term, layout = self.setting.design.terms[position], self.absorption.layout
        count, vectors = (
            len(term.levels),
            np.vstack([equations.of_errors.scaled, -equations.of_design.scaled]),
        )
        sums = cell_sums(term.codes, count, vectors, cross)
        if term.relationship:
            kinship = term.kinship(np.arange(count))
            sums, reached = kinship @ sums, (cross * row[term.codes] for row in kinship)
            known = np.array([layout.times(equations.precision, c) @ c.T for c in reached])
            prior = prior * term.own_kinship[:, None, None]
        else:
            within = equations.precision * (term.codes[layout.first] == term.codes[layout.second])
            known = cell_sums(term.codes, count, layout.times(within, cross), cross).swapaxes(0, 1)
        d_modes = np.zeros((self.setting.term_slices[-1].stop, *sums.shape[1:]))
        d_modes[: len(self.x)] = sums[1:]
        return TermPosterior(sums[0], prior - known, d_modes)

    def posterior(self, evaluation: Evaluation) -> Posterior:
        equations, setting = self.equations(evaluation.params), self.setting
        assert isinstance(equations, CorrelatedEquations)
        found = dict(zip(self.kept, self._kept_posteriors(equations, evaluation), strict=True))
        for t in self.absorption.parts:
            term, entries = setting.design.terms[t], evaluation.params[setting.term_slices[t]]
            prior, cross = term.covariance.whitened(entries), term.knots_with_rows(entries)
            found[t] = self.absorbed_posterior(equations, t, cross, prior)
        # Given the data, the random part of a row is as uncertain as its white noise.
        noise = self._residuals(evaluation.params[setting.shape_slice])[0]
        left = noise - noise**2 * equations.precision[self.absorption.layout.diagonal]
        return Posterior([found[t] for t in sorted(found)], left.clip(0))
