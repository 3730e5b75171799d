"""Adaptive quadrature for two nested random intercepts, such as plots within families.

Given its family's effect, each plot is a separate integral, so a row costs the square of the
points. The nodes come from the normal approximation at the joint mode (Pinheiro and Chao 2006)::

    u0 = m0 + c0 z_a,        u_j = m_j + lean_j c0 z_a + c_j z_b
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy import sparse, special

from sm_combined.arrays import Floats
from sm_combined.design.terms import RandomTerm
from sm_combined.likelihood.base import Setting
from sm_combined.likelihood.laplace import Frozen, Slopes, SparseLaplace, Summit
from sm_combined.likelihood.rules import gauss_hermite
from sm_combined.likelihood.system import MixedSystem
from sm_combined.parallel import in_threads

_THREADED_CELLS = 30_000  # rows times nodes


def nesting(terms: Sequence[RandomTerm]) -> tuple[int, int] | None:
    """The positions of the outer and the inner term, if the terms are two nested intercepts."""
    if len(terms) != 2 or any(t.relationship or t.effects != ("Intercept",) for t in terms):
        return None
    return next(((o, i) for o, i in ((0, 1), (1, 0)) if terms[i].determines(terms[o])), None)


def _summing(codes: np.ndarray, count: int) -> sparse.csr_array:
    return sparse.csr_array(
        (np.ones(codes.size), (np.arange(codes.size), codes)), (codes.size, count)
    )


class NestedQuadrature(SparseLaplace):
    """One point is Laplace's method. Values are by family."""

    dimensions = 2
    dearness = 5.0

    def __init__(self, setting: Setting, system: MixedSystem, positions: tuple[int, int]) -> None:
        super().__init__(setting, system)
        self._outer, self._inner = positions
        outer, inner = (system.terms[position] for position in positions)
        self._plot, self._family = inner.codes, np.zeros(len(inner.levels), np.intp)
        self._family[inner.codes] = outer.codes
        self._by_plot = _summing(self._plot, len(inner.levels))
        self._by_family = _summing(self._family, len(outer.levels))

    def _plots(
        self, at: Frozen, shifted: Floats, sd: float, u: Floats, points: int, derivatives: bool
    ) -> dict[str, Floats]:
        """Integrate each plot over its nodes ``u``: the log sum, and posterior means."""
        (_, z), log_weights = gauss_hermite(points, 1)
        symbols = self.setting.family.symbols if derivatives else ""
        eta = shifted + (sd * u).take(self._plot, axis=1)
        table = self._density.terms(eta, at.shapes, 2 if derivatives else 0, symbols)
        heights = table[""] @ self._by_plot - u**2 / 2 + log_weights[:, None]
        top = heights.max(axis=0)
        share = np.exp(heights - top)
        total = share.sum(axis=0)
        found = {"log_sum": top + np.log(total)}
        if derivatives:
            share /= total
            f_b = table["e"] @ self._by_plot
            h_u = sd * f_b - u
            parts = {"f_b": f_b, "f_b u": f_b * u, "h_u": h_u, "h_u z": h_u * z[:, None]}
            found |= {name: np.einsum("bj,bj->j", share, part) for name, part in parts.items()}
            share = share.take(self._plot, axis=1)
            found["rows"] = np.array(
                [np.einsum("bn,bn->n", share, table[s]) for s in "e" + symbols]
            )
        return found

    def _integrate(
        self, at: Frozen, summit: Summit, points: int, derivatives: bool
    ) -> tuple[Floats, Slopes | None]:
        family, by_family, modes = self._family, self._by_family, self.system.split(summit.modes)
        m0, m = modes[self._outer][:, 0], modes[self._inner][:, 0]
        s0, s = at.factors[self._outer].item(), at.factors[self._inner].item()
        w = -summit.table["ee"] @ self._by_plot
        pivot = 1 + s**2 * w
        c, lean, passed = pivot**-0.5, -s0 * s * w / pivot, (w / pivot) @ by_family
        c0 = (1 + s0**2 * passed) ** -0.5

        (_, z), log_weights = gauss_hermite(points, 1)
        u0 = m0 + c0 * z[:, None]

        def plots_at(a: int) -> dict[str, Floats]:
            u = m + lean * c0[family] * z[a] + c * z[:, None]
            shifted = at.fixed + (s0 * u0[a])[family][self._plot]
            return self._plots(at, shifted, s, u, points, derivatives)

        inner = in_threads(plots_at, range(points), self.rows * points > _THREADED_CELLS)
        found = {name: np.array([part[name] for part in inner]) for name in inner[0]}
        heights = (found["log_sum"] + np.log(c)) @ by_family - u0**2 / 2 + log_weights[:, None]
        values = special.logsumexp(heights, axis=0)
        if not derivatives:
            return values + np.log(c0), None

        # Reverse differentiation; `in_x` is the derivative of F in x.
        share = special.softmax(heights, axis=0)  # sums to one however large the heights are
        mean = {name: part * share[:, family] for name, part in found.items() if name != "rows"}
        f_b = mean["f_b"] @ by_family
        h_u0 = s0 * f_b - share * u0
        in_lean = z @ mean["h_u"] * c0[family]
        in_c = 1 / c + mean["h_u z"].sum(axis=0)
        in_c0 = (1 + (in_lean * lean) @ by_family) / c0 + z @ h_u0
        in_schur = -0.5 * c0**3 * in_c0
        shared = in_schur[family] * s0**2 / pivot**2
        in_w = shared - 0.5 * in_c * c**3 * s**2 - in_lean * s0 * s / pivot**2
        in_s0 = (f_b * u0).sum() + 2 * s0 * in_schur @ passed - s * in_lean @ (w / pivot)
        in_s = mean["f_b u"].sum() - s * w @ (2 * shared * w + in_c * c**3)
        in_s -= s0 * in_lean @ (w * (2 - pivot) / pivot**2)
        in_eta, *in_shapes = np.einsum("an,asn->sn", share[:, family[self._plot]], found["rows"])
        step = 1 if self._outer == 0 else -1
        return values + np.log(c0), Slopes(
            in_eta=in_eta,
            in_shapes=in_shapes,
            in_factors=[np.array([[in_s0]]), np.array([[in_s]])][::step],
            in_modes=np.concatenate([h_u0.sum(axis=0), mean["h_u"].sum(axis=0)][::step]),
            in_bend=-in_w[self._plot],
        )
