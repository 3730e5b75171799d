"""A family that the package does not have, written as a new one would be."""

import numpy as np
from scipy import special

from sm_combined.families.base import Family
from sm_combined.families.parameters import Role, Shape
from sm_combined.models.standard import StandardModel


class GammaOutcome(Family):
    """Positive outcomes with the mean exp(eta) and the squared coefficient of variation d."""

    name = "Gamma"
    mean_scale = "log"

    def declare(self):
        return [Shape("d", "squared_cv", Role.DISPERSION, argument="dispersion")]

    def read(self, parts):
        parts.refuse("y", parts.values["y"] <= 0, "be positive")
        return super().read(parts)

    def log_density(self, response, eta, shapes):
        shape = 1 / shapes.d
        scaled = shape * response.y * np.exp(-eta)
        log_scaled = np.log(shape * response.y) - eta
        return shape * log_scaled - scaled - special.gammaln(shape) - np.log(response.y)

    def conditional_variance(self, eta, shapes):
        return shapes.d * np.exp(2 * eta)

    def draw(self, rng, eta, shapes, like):
        return rng.gamma(1 / shapes.d, shapes.d * np.exp(eta))


class GammaNormal(StandardModel):
    _family_type = GammaOutcome
