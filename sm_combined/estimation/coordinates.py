"""The coordinates in which a fit moves, and their map to the parameters that are reported.

A point holds coefficients of the orthonormal design, the Weibull shape, the square roots of the
gamma and residual variances, and the entries of each Cholesky factor L. Log time enters less its
least-squares fit on the design. So there are no bounds but a positive shape, a boundary is an
ordinary stationary point, and neither units nor origins affect the path.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from sm_combined.arrays import Bools, Floats
from sm_combined.design.terms import RandomTerm
from sm_combined.families.base import Shapes
from sm_combined.likelihood.base import Setting


@dataclass(frozen=True)
class _Span:
    term: RandomTerm
    at: slice


class Coordinates:
    """The layout of a point. Reported parameters have the same positions."""

    def __init__(self, setting: Setting, tilt: Floats) -> None:
        design = setting.design
        #: ``exog @ whiten`` is orthonormal, and ``tilt`` fits the shape covariate on it.
        self.whiten, self.tilt, self._setting = setting.whiten, tilt, setting
        self.fixed = slice(0, len(design.exog_names))
        self.parts = setting.layout.parts
        #: Of the shapes that are one number.
        self.position = {s: part.at.start for s, part in self.parts.items() if not part.submodel}
        self.names = [*design.exog_names, *(n for part in self.parts.values() for n in part.names)]
        self._linked = [
            (p.at, p.submodel.transform) for p in self.parts.values() if p.submodel and p.is_linked
        ]
        self.spans = list(map(_Span, design.terms, setting.term_slices))
        self.names += [name for term in design.terms for name in term.parameter_names]
        self.size = len(self.names)
        self.random = slice(setting.shape_slice.stop, self.size)
        #: The roots that the likelihoods take as variances.
        self.is_squared: Bools = self.mask("k") | self.mask("p") | self.mask("v") | self.mask("z")
        self._lowest = setting.lowest_gamma * self.mask("k")
        #: The square roots of variances and of pivots: zero there is a boundary.
        self.is_root: Bools = self.is_squared.copy()
        self._floor = np.where(self.mask("r"), 0.0, 0.5 * setting.unit)
        self._floor[self.fixed] = setting.unit
        for at, _ in self._linked:
            self._floor[at] = 1.0
        for span in self.spans:
            covariance = span.term.covariance
            self.is_root[span.at] = covariance.is_variance & covariance.is_bounded
            self._floor[span.at] = covariance.step_scales(setting.unit)
        #: The reported parameters that cannot be negative, the Weibull shape aside.
        self.is_bounded: Bools = self.is_root & (self._lowest == 0)

    def mask(self, symbol: str) -> Bools:
        """True at this shape's positions, if it is estimated and not on a link scale."""
        mask = np.zeros(self.size, bool)
        if symbol in self.parts and not self.parts[symbol].is_linked:
            mask[self.parts[symbol].at] = True
        return mask

    def scale(self, point: Floats) -> Floats:
        """What counts as a long step in each coordinate."""
        return np.maximum(self._floor, abs(point))

    def squared(self, point: Floats) -> Floats:
        """The point with the shapes that are variances in place of their roots."""
        return np.where(self.is_squared, point**2 + self._lowest, point)

    def squaring_slopes(self, point: Floats) -> Floats:
        """The derivative of `squared`."""
        return np.where(self.is_squared, 2 * point, 1)

    def shapes(self, point: Floats) -> Shapes:
        return self._setting.shapes(self.squared(point))

    def coefficients(self, point: Floats) -> Floats:
        """The fixed effects, in the units of the data."""
        shape = point[self.position["r"]] if "r" in self.position else 1.0
        return self.whiten @ (point[self.fixed] - shape * self.tilt)

    def reported(self, point: Floats) -> Floats:
        params = self.squared(point)
        params[self.fixed] = self.coefficients(point)
        for at, transform in self._linked:
            params[at] = transform @ point[at]
        for span in self.spans:
            params[span.at] = span.term.covariance.reported(point[span.at])
        return params

    def jacobian(self, point: Floats, in_root: bool = True) -> Floats:
        """The derivatives of the reported parameters (rows) in the point, or in its `squared`."""
        jacobian = np.eye(self.size)
        jacobian[self.fixed, self.fixed] = self.whiten
        if "r" in self.position:
            jacobian[self.fixed, self.position["r"]] = -self.whiten @ self.tilt
        for at, transform in self._linked:
            jacobian[at, at] = transform
        if in_root:
            jacobian *= self.squaring_slopes(point)
        for span in self.spans:
            jacobian[span.at, span.at] = span.term.covariance.jacobian(point[span.at])
        return jacobian

    def locate(self, params: Floats, smallest_pivot: float = 0.0) -> Floats | None:
        """The point with these reported parameters; None if they are out of range."""
        if not np.isfinite(params).all():
            return None
        point = params.copy()
        for at, transform in self._linked:
            point[at] = linalg.solve_triangular(transform, params[at])
        shapes = self._setting.shapes(point)
        if not shapes.are_valid(self._setting.lowest_gamma):
            return None
        if self.whiten.size:
            point[self.fixed] = linalg.lu_solve(linalg.lu_factor(self.whiten), params[self.fixed])
        point[self.fixed] += shapes.r * self.tilt
        point[self.is_squared] = np.sqrt((params - self._lowest)[self.is_squared])
        for span in self.spans:
            entries = span.term.covariance.entries(
                params[span.at], smallest_pivot * self._setting.unit
            )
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
            hessian[span.at, span.at] -= span.term.covariance.curvature(
                point[span.at], scores[span.at].sum(axis=1)
            )
        return scores, inverse.T @ hessian @ inverse

    def on_boundary(self, point: Floats) -> Bools:
        """The reported parameters that sit on the edge of their range."""
        flagged = self.is_squared & (point == 0)
        for span in (span for span in self.spans if span.term.covariance.is_bounded):
            flagged[span.at] = span.term.covariance.on_boundary(point[span.at])
        return flagged
