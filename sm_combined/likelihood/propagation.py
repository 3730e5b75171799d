"""Expectation propagation (Minka 2001), where quadrature is impossible and Laplace is biased.

Each row's density is replaced by a normal site ``t(eta) = nu eta - tau eta^2 / 2``, chosen so that
the row's predictor keeps its mean and variance when the site is swapped back for the density. With
q the resulting normal posterior::

    F = log integral exp(sum_i t_i) dN(u) + sum_i log E_q[exp(l_i - t_i)]

Laplace's method takes each site at the mode, which fails when one record informs each effect. This
is exact for independent effects with one record each. F is stationary in the sites, so its gradient
holds them still.

To second order it lacks one term, ``sum_{i != j} l'''_i l'''_j S_ij^3 / 12`` for S the covariance
of the predictors (Opper, Paquet and Winther 2013). Most of that comes from rows that share a level,
so `shared_levels` adds it for those, at the mode.
"""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.families.base import Density, Shapes
from sm_combined.families.derivatives import Table, key
from sm_combined.likelihood.base import Detail, Evaluation, Setting
from sm_combined.likelihood.laplace import Frozen, Slopes, SparseLaplace, Summit
from sm_combined.likelihood.rules import gauss_hermite
from sm_combined.likelihood.shared_levels import shared_level_term
from sm_combined.likelihood.system import MixedSystem

_CHUNK_ROWS = 2048
_MOST_SWEEPS = 80
# The largest variance of a predictor for which so many points give its moments to about 1e-7.
_POINTS = ((0.02, 6), (0.1, 10), (0.4, 16), (1.2, 30), (4.0, 70), (np.inf, 160))
_MOST_DIFFERENCED = 20_000  # rows times coefficients


class _Agreement(NamedTuple):
    """Sites that agree with their densities, and what follows from them."""

    sites: Floats
    variances: Floats
    value: float
    summit: Summit


class Propagation(SparseLaplace):
    """BLUPs remain the conditional modes, at this likelihood's estimates."""

    def __init__(self, setting: Setting, system: MixedSystem) -> None:
        super().__init__(setting, system)
        self._relative_step = 1e-3
        self._has_pairs = any(term.sizes.max() > 1 for term in system.terms)

    @cached_property
    def _chunks(self) -> list[tuple[slice, Density]]:
        spans = [slice(start, start + _CHUNK_ROWS) for start in range(0, self.rows, _CHUNK_ROWS)]
        rows = np.arange(self.rows)
        return [(span, self.setting.density(rows[span])) for span in spans]

    def _tilt(self, shapes: Shapes, mean: Floats, sd: Floats, sites: Floats, points: int) -> Table:
        """Moments of each predictor with its density in place of its site, in units of ``sd``."""
        (_, z), log_weights = gauss_hermite(points, 1)
        powers, symbols = np.array([z**0, z, z**2]), self.setting.family.symbols
        names = ["", "shift", "spread", "e", "ee", *symbols, *("e" + symbol for symbol in symbols)]
        out = {name: np.empty(self.rows) for name in names}
        for rows, density in self._chunks:
            (nu, tau), width = sites[:, rows], sd[rows]
            table = density.terms(mean[rows] + z[:, None] * width, shapes, 2, symbols)
            site = np.array([(nu - tau * mean[rows]) * width, (1 - tau * width**2) / 2])
            heights = table[""] - powers[1:].T @ site + log_weights[:, None]
            top = heights.max(axis=0)
            share = np.exp(heights - top, out=heights)
            total, shift, square = powers @ share
            slope, cross = powers[:2] @ (share * table["e"]) / total
            shift, square = shift / total, square / total
            out[""][rows], out["shift"][rows] = top + np.log(total), shift
            out["spread"][rows], out["e"][rows] = square - shift**2, slope
            # By Stein's identity, this regression of the slope on the predictor is minus tau.
            out["ee"][rows] = (cross - slope * shift) / ((square - shift**2) * width)
            for name in names[5:]:
                out[name][rows] = np.einsum("kn,kn->n", share, table[name]) / total
        return out

    def _propagate(self, at: Frozen, sites: Floats, tolerance: float) -> _Agreement | None:
        """Update all sites at once, less boldly whenever that makes things worse."""
        damping, last, points = 1.0, np.inf, 0
        for _ in range(_MOST_SWEEPS):
            nu, tau = sites
            curvature = self._curvature(at, tau)
            if curvature is None:
                return None
            u = curvature.factor.solve(self._collect(at, nu - tau * at.fixed))
            mean = at.fixed + self._spread(at, u)
            variances = np.maximum(curvature.row_variances(self.rows), 1e-10)
            points = max(points, next(n for most, n in _POINTS if not variances.max() > most))
            table = self._tilt(at.shapes, mean, np.sqrt(variances), sites, points)
            precision = -table["ee"]
            centre = mean + table["shift"] * np.sqrt(variances)
            change = np.array([table["e"] + precision * centre, precision]) - sites
            # Relative to the site too, since many weak sites can act on one effect.
            scale = np.sqrt(abs(tau) + abs(tau).mean() + 1e-12)
            miss = max(
                abs((change[0] - change[1] * mean) / scale).max(), abs(change[1] / scale**2).max()
            )
            if not np.isfinite(miss):
                return None
            if miss < tolerance or (last < 100 * tolerance and miss > last):
                value = (
                    table[""].sum()
                    - (u @ self.system.prior_times(u) + curvature.log_determinant) / 2
                )
                return _Agreement(sites, variances, value, Summit(u, table, curvature))
            damping = (
                max(damping / 2, 0.2)
                if (miss > 0.7 * last and damping > 0.5) or miss > last
                else damping
            )
            sites, last = sites + damping * change, miss
        return None

    def _pair_term(self, at: Frozen, summit: Summit) -> tuple[float, Floats]:
        """The term for rows that share a level, and its gradient."""
        table = summit.table
        parts = [
            shared_level_term(term, factor, -table["ee"], table["eee"])
            for term, factor in zip(self.system.terms, at.factors, strict=True)
        ]
        in_third = np.sum([part.in_third for part in parts], axis=0)
        in_bend = -np.sum([part.in_weights for part in parts], axis=0)
        in_eta = in_third * table["eeee"]
        in_shapes = [in_third * table[key("eee" + s)] for s in self.setting.family.symbols]
        pairs = zip(parts, self._in_factors(in_eta, summit.modes), strict=True)
        in_factors = [part.in_factor + through_eta for part, through_eta in pairs]
        slopes = Slopes(in_eta, in_shapes, in_factors, self._collect(at, in_eta), in_bend)
        return sum(part.value for part in parts), self._gradient(at, summit, slopes)

    def joint_modes(self, evaluation: Evaluation) -> tuple[Floats, bool]:
        # Without the pair term an evaluation holds the means, and never looks for the modes.
        return evaluation.modes, self._has_pairs

    def _stationary_gradient(self, at: Frozen, found: _Agreement) -> Floats:
        u, table, curvature = found.summit
        nu, tau = found.sites
        slope = nu - tau * (at.fixed + self._spread(at, u))
        pairs = zip(self._in_factors(slope, u), curvature.half_log_slopes(), strict=True)
        in_shapes = [table[symbol] for symbol in self.setting.family.symbols]
        return self._assemble(slope, in_shapes, [a - b for a, b in pairs])

    def _solve(
        self, params: Floats, points: int, derivatives: bool, near: Evaluation | None
    ) -> Evaluation | None:
        at, summit = self._freeze(params), None
        sites = near.sites if near is not None and near.sites.size else None
        if sites is None or self._has_pairs:
            if (summit := self._reach_summit(params, True, near)) is None:
                return None
            eta, table = at.fixed + self._spread(at, summit.modes), summit.table
            at_mode = np.array([table["e"] - table["ee"] * eta, -table["ee"]])
            sites = at_mode if sites is None else sites
        found = self._propagate(at, sites, 1e-7 if derivatives else 1e-5)
        if found is None:
            return None
        value, scores = found.value + self._constant(at), self._stationary_gradient(at, found)
        d_modes, hessian = self._tangent(at, found.summit, params.size)
        modes = found.summit.modes
        if summit is not None and self._has_pairs:
            extra, slope = self._pair_term(at, summit)
            value, scores = value + extra, scores + slope
            modes, d_modes = summit.modes, self._tangent(at, summit, params.size)[0]
        scores = (scores + self._constant_gradient(at, params.size))[:, None]
        parts = (np.array([value]), Detail.GUIDE, scores, hessian, modes, d_modes)
        return Evaluation(params, *parts, roots=np.sqrt(found.variances), sites=found.sites)

    def _gradient_beside(self, base: Evaluation, params: Floats, points: int) -> Floats | None:
        at = self._freeze(params)
        found = self._propagate(at, base.sites, 3e-7)
        if found is None:
            return None
        gradient = self._stationary_gradient(at, found) + self._constant_gradient(at, params.size)
        if not self._has_pairs:
            return gradient
        summit = self._summit_beside(base, params)
        return None if summit is None else gradient + self._pair_term(at, summit)[1]

    def _differenced(self, params: Floats) -> range:
        # In a large model the sites' own curvature serves for the block of the coefficients.
        width = len(self.x)
        return range(width if width * self.rows > _MOST_DIFFERENCED else 0, params.size)
