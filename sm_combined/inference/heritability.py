"""Heritability and intraclass correlation, with delta-method standard errors.

The family gives each ratio for a row. Here they are averaged, differentiated and given limits.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sm_combined.arrays import Floats, Ints
from sm_combined.design.design import Rows
from sm_combined.errors import NotEstimableError, listing
from sm_combined.estimation.fit import Fit
from sm_combined.inference.boundary import profile_end
from sm_combined.inference.limits import critical_value

#: The additive variance over the variance between families of each kind.
FAMILY_MULTIPLES = {None: 1, "half_sib": 4, "full_sib": 2}
_STEP = 1e-5


def genetic_terms(fit: Fit) -> tuple[int, ...]:
    """Of several terms, the genetic one where that is plain: the only one with relationships."""
    terms = fit.design.terms
    related = tuple(t for t, term in enumerate(terms) if term.relationship)
    if len(related) != 1:
        raise NotEstimableError(
            f"Say which of the random terms {listing(term.name for term in terms)} is genetic, as "
            f"in heritability(genetic={terms[related[0] if related else 0].name!r})."
        )
    return related


def shared_terms(fit: Fit, given: tuple[int, ...]) -> tuple[int, ...]:
    """The terms that two rows share if they share these: a plot brings its block with it."""
    terms = fit.design.terms
    return tuple(t for t, term in enumerate(terms) if any(terms[g].determines(term) for g in given))


def require_replication(fit: Fit, positions: tuple[int, ...]) -> None:
    """Refuse a term that is only overdispersion under another name."""
    for term in (fit.design.terms[t] for t in positions):
        if term.relationship is None and term.sizes.max() == 1:
            raise NotEstimableError(
                f"Each level of {term.name!r} has one record and no relatives, so its variance "
                "cannot be told from noise. Group by family, or give relationships=."
            )


def _telling_size(sizes: Ints, correlation: float) -> float:
    """The mean group size, weighted by what each group tells of this correlation."""
    weights = sizes * (sizes - 1 + 1e-9) / np.maximum(1 + (sizes - 1) * correlation, 0.2) ** 2
    size = float(np.average(sizes, weights=weights))
    # Fisher's z needs a correlation above -1 / (size - 1).
    return min(size, 1 - 0.9 / correlation) if correlation < 0 else size


def _fisher(correlation: Floats, size: float) -> Floats:
    return np.log1p((size - 1) * correlation) - np.log1p(-correlation)


@dataclass(frozen=True)
class RatioEstimate:
    """A ratio at each of some rows, or its mean over them. ``terms`` are in its numerator."""

    fit: Fit
    rows: Rows
    terms: tuple[int, ...]
    definition: str
    averaged: bool
    multiple: int = 1
    in_base: bool = True

    def _central(self, by_row: Floats) -> Floats:
        """A negative gamma variance leaves the largest means almost no variance, or none.

        Their ratios would swamp an average, so the ratio is then that of the average predictor.
        """
        if self.averaged and self.fit.has_negative_gamma:
            return np.broadcast_to(by_row.mean(axis=0), by_row.shape)
        return by_row

    def _by_row(self, point: Floats, shift: float = 0.0) -> Floats:
        fit = self.fit
        eta = self._central(fit.fixed_part(self.rows, point)) + shift
        parts = fit.variances(self.rows, point, self.in_base)
        total, genetic = parts.sum(axis=0), parts[list(self.terms)].sum(axis=0)
        return fit.family.share(
            self.definition, eta, total, genetic, fit.shapes_at(self.rows, point)
        )

    def _reduce(self, by_row: Floats) -> Floats:
        return by_row.mean(axis=0, keepdims=True) if self.averaged else by_row

    @cached_property
    def by_row(self) -> Floats:
        return self.multiple * self._by_row(self.fit.point)

    @cached_property
    def estimate(self) -> Floats:
        return self._reduce(self.by_row)

    @cached_property
    def se(self) -> Floats:
        """NaN where the ratio is on its boundary."""
        fit, point, fixed = self.fit, self.fit.point, self.fit.coordinates.fixed
        # Fixed effects act through the predictor alone, so one difference serves them all.
        in_eta = (self._by_row(point, _STEP) - self._by_row(point, -_STEP)) / (2 * _STEP)
        gradient = np.zeros((self.estimate.size, point.size))
        in_beta = self._reduce(in_eta[:, None] * self._central(self.rows.exog))
        gradient[:, fixed] = in_beta @ fit.coordinates.whiten
        for i in range(fixed.stop, point.size):
            if fit.optimum.free[i]:
                step = _STEP * (abs(point[i]) or fit.problem.setting.unit) * np.eye(point.size)[i]
                change = self._by_row(point + step) - self._by_row(point - step)
                gradient[:, i] = self._reduce(change) / (2 * step[i])
        variance = np.einsum("ri,ri->r", gradient @ fit.optimum.covariance, gradient)
        return np.where(variance > 0, self.multiple * np.sqrt(variance.clip(0)), np.nan)

    def _jackknifed(self, size: float) -> tuple[Floats, Floats] | None:
        """Fisher's z with its bias taken out, and its standard error, from a fit's replicates."""
        replicates = self.fit.optimum.replicates
        if replicates is None:
            return None
        with np.errstate(invalid="ignore"):
            z = _fisher(np.array([self._reduce(self._by_row(point)) for point in replicates]), size)
        whole, count = _fisher(self.estimate / self.multiple, size), len(replicates)
        found = whole - (count - 1) * (z.mean(axis=0) - whole), z.std(axis=0) * np.sqrt(count - 1)
        return found if np.isfinite(found).all() else None

    def limits(self, alpha: float, use_t: bool) -> tuple[Floats, Floats]:
        """Wald limits on Fisher's z for a mean group size; a profile limit at a boundary."""
        fit, share = self.fit, np.minimum(self.estimate / self.multiple, 1 - 1e-16)
        term = max((fit.design.terms[t] for t in self.terms), key=lambda term: term.n_recorded)
        size = _telling_size(term.sizes[term.sizes > 0], float(share.min()))
        critical, se = critical_value(alpha, term.df if use_t else np.inf), self.se / self.multiple
        by_delta = _fisher(share, size), se * size / ((1 + (size - 1) * share) * (1 - share))
        z, spread = self._jackknifed(size) or by_delta
        odds = np.exp(np.minimum(z + np.outer([-1, 1], critical * spread), 500))
        ends = (odds - 1) / (odds + size - 1)
        if term.relationship:  # relatives inform the ratio, not groups, so z is not the scale
            ends = share + np.outer([-1, 1], critical * se)
        lower, upper = np.clip(ends, 0 if term.covariance.is_bounded else -1, 1)
        if (stuck := np.isnan(self.se)).any():
            zeros = np.flatnonzero(fit.coordinates.is_bounded & (fit.params == 0))
            at_ends = [share, *(self._at_profile_end(int(i), alpha) for i in zeros)]
            lower[stuck], upper[stuck] = np.min(at_ends, 0)[stuck], np.max(at_ends, 0)[stuck]
            lower[share == 0] = 0
        ceiling = np.where(self.estimate > 1, np.inf, 1)  # a scaled family variance can pass 1
        lower, upper = np.minimum(self.multiple * np.array([lower, upper]), ceiling)
        return np.minimum(lower, self.estimate), np.maximum(upper, self.estimate)

    def _at_profile_end(self, position: int, alpha: float) -> Floats:
        point = profile_end(self.fit, position, alpha)
        if point is not None:
            shapes = self.fit.coordinates.shapes(point)
            if self.definition == "latent" or self.fit.family.has_variance(shapes):
                return self._reduce(self._by_row(point))
        return np.ones(self.estimate.size)
