"""The coordinates in which a fit moves, and their map to the parameters that are reported.

A point holds coefficients of the orthonormal design, the Weibull shape, the square root of the
gamma variance, and the entries of each Cholesky factor L. Log time enters less its least-squares
fit on the design. So there are no bounds but a positive shape, a boundary is an ordinary
stationary point, and neither units nor origins affect the path.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from sm_combined.arrays import Bools, Floats
from sm_combined.design.terms import RandomTerm
from sm_combined.families.base import PARAMETER_NAMES, Shapes


@dataclass(frozen=True)
class _Span:
    term: RandomTerm
    at: slice


class Coordinates:
    """The layout of a point. Reported parameters have the same positions."""

    def __init__(
        self,
        fixed_names: tuple[str, ...],
        whiten: Floats,
        tilt: Floats,
        symbols: str,
        terms: tuple[RandomTerm, ...],
    ) -> None:
        #: ``exog @ whiten`` is orthonormal, and ``tilt`` fits the shape covariate on it.
        self.whiten, self.tilt, self.symbols = whiten, tilt, symbols
        self.fixed = slice(0, len(fixed_names))
        self.position = {symbol: i for i, symbol in enumerate(symbols, len(fixed_names))}
        self.names = [*fixed_names, *(PARAMETER_NAMES[symbol] for symbol in symbols)]
        first = len(self.names)
        self.spans = []
        for term in terms:
            at = slice(len(self.names), len(self.names) + len(term.parameter_names))
            self.spans.append(_Span(term, at))
            self.names += term.parameter_names
        self.size = len(self.names)
        self.random = slice(first, self.size)
        #: The square roots of variances and of pivots: zero there is a boundary.
        self.is_root: Bools = self.mask("k")
        for span in self.spans:
            self.is_root[span.at] = span.term.covariance.is_variance
        self._floor = np.where(self.mask("r"), 0.0, 0.5)
        self._floor[self.fixed] = 1.0

    def mask(self, symbol: str) -> Bools:
        """True at this shape's position, if it is estimated."""
        return np.arange(self.size) == self.position.get(symbol, -1)

    def scale(self, point: Floats) -> Floats:
        """What counts as a long step in each coordinate."""
        return np.maximum(self._floor, abs(point))

    def squared(self, point: Floats) -> Floats:
        """The point with the gamma variance in place of its root, as likelihoods take it."""
        if "k" not in self.position:
            return point
        params = point.copy()
        params[self.position["k"]] **= 2
        return params

    def shapes(self, point: Floats) -> Shapes:
        params = self.squared(point)
        return Shapes(**{symbol: float(params[i]) for symbol, i in self.position.items()})

    def coefficients(self, point: Floats) -> Floats:
        """The fixed effects, in the units of the data."""
        return self.whiten @ (point[self.fixed] - self.shapes(point).r * self.tilt)

    def reported(self, point: Floats) -> Floats:
        params = self.squared(point).copy()
        params[self.fixed] = self.coefficients(point)
        for span in self.spans:
            covariance = span.term.covariance
            params[span.at] = covariance.matrix(point[span.at])[covariance.rows, covariance.columns]
        return params

    def jacobian(self, point: Floats, in_root: bool = True) -> Floats:
        """The derivatives of the reported parameters (rows) in the point, or in its `squared`."""
        jacobian = np.eye(self.size)
        jacobian[self.fixed, self.fixed] = self.whiten
        if "r" in self.position:
            jacobian[self.fixed, self.position["r"]] = -self.whiten @ self.tilt
        if "k" in self.position and in_root:
            jacobian[self.position["k"]] *= 2 * point[self.position["k"]]
        for span in self.spans:
            jacobian[span.at, span.at] = span.term.covariance.jacobian(point[span.at])
        return jacobian

    def locate(self, params: Floats, smallest_pivot: float = 0.0) -> Floats | None:
        """The point with these reported parameters; None if they are out of range."""
        shapes = Shapes(**{symbol: params[i] for symbol, i in self.position.items()})
        if not (np.isfinite(params).all() and shapes.r > 0 and shapes.k >= 0):
            return None
        point = params.copy()
        if self.whiten.size:
            point[self.fixed] = linalg.lu_solve(linalg.lu_factor(self.whiten), params[self.fixed])
        point[self.fixed] += shapes.r * self.tilt
        point[self.mask("k")] = np.sqrt(shapes.k)
        for span in self.spans:
            entries = span.term.covariance.entries(params[span.at], smallest_pivot)
            if entries is None:
                return None
            point[span.at] = entries
        return point

    def point_of(self, params: Floats, what: str) -> Floats:
        """Like `locate`, but parameters out of range are an error."""
        point = self.locate(params)
        if point is None:
            raise ValueError(
                f"{what} are out of range: values must be finite, variances not negative, the "
                "Weibull shape positive, and covariances those of a valid matrix."
            )
        return point

    def report_derivatives(
        self, point: Floats, scores: Floats, hessian: Floats
    ) -> tuple[Floats, Floats]:
        """Turn a likelihood's scores and Hessian into those in the reported parameters."""
        inverse = np.linalg.inv(self.jacobian(point, in_root=False))
        scores, hessian = inverse.T @ scores, hessian.copy()
        for span in self.spans:
            hessian[span.at, span.at] -= span.term.covariance.curvature(scores[span.at].sum(axis=1))
        return scores, inverse.T @ hessian @ inverse

    def on_boundary(self, point: Floats) -> Bools:
        """The reported parameters that sit on the edge of their range."""
        flagged = self.mask("k") & (point == 0)
        for span in self.spans:
            covariance, entries = span.term.covariance, point[span.at]
            vanishes = covariance.matrix(entries).diagonal() == 0
            singular = covariance.factor(entries).diagonal() == 0
            perfect = singular[covariance.rows] & ~covariance.is_variance
            flagged[span.at] = vanishes[covariance.rows] | vanishes[covariance.columns] | perfect
        return flagged
