"""Measurements: ``Y | b ~ N(eta, v)``, with a residual variance v that may vary by row."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sm_combined.arrays import Floats, Ints
from sm_combined.families.base import Family, Guess, Shapes, Uncensored
from sm_combined.families.parameters import Role, Shape

_RESIDUAL_VARIANCE = Shape(
    "v",
    "var(residual)",
    Role.RESIDUAL,
    can_vanish=True,
    argument="dispersion",
    level_name="var(residual, {label})",
    coefficient_name="log_residual_variance({label})",
)


@dataclass(frozen=True)
class Measurements(Uncensored):
    """Real numbers."""

    @property
    def drift(self) -> Floats:
        return np.zeros(self.y.size)


@dataclass(frozen=True)
class Gaussian(Family[Measurements]):
    """Normal outcomes with the identity link. Their integral is exact, so they need no density."""

    residual: bool = True  # whether there is white noise

    name = "Linear"

    is_linear = True

    def declare(self) -> list[Shape]:
        return [_RESIDUAL_VARIANCE] if self.residual else []

    def contains(self, other: Family) -> bool:
        """Whether a model without noise has one with it as a special case depends on its terms."""
        return isinstance(other, Gaussian)

    def code(self, mixed: bool) -> str:
        return "LMM" if mixed else "LM"

    def title(self, mixed: bool) -> str:
        return "Linear Mixed" if mixed else "Linear"

    def shape_covariate(self, response: Measurements) -> Floats:
        return -response.y

    def crude_predictor(self, response: Measurements) -> Floats:
        return np.zeros(response.y.size)

    def guess(self, response: Measurements, centre: Floats, eta: Floats, groups: Ints) -> Guess:
        errors, sizes = response.y + centre - eta, np.bincount(groups)
        means = np.bincount(groups, errors) / sizes
        within = errors - means[groups]
        variance = (within @ within + errors.var()) / (groups.size - sizes.size + 1)
        return Guess(Shapes(v=variance), means, variance / sizes, variance)

    def mean(self, eta: Floats, s: Floats, shapes: Shapes) -> Floats:
        return eta

    def variance(self, eta: Floats, s: Floats, shapes: Shapes) -> Floats:
        return s + shapes.v

    def share(self, definition: str, eta: Floats, s: Floats, g: Floats, shapes: Shapes) -> Floats:
        return g / (s + shapes.v)

    def draw(
        self, rng: np.random.Generator, eta: Floats, shapes: Shapes, like: Measurements | None
    ) -> np.ndarray:
        return rng.normal(eta, np.sqrt(shapes.v))
