"""Counts: ``Y | b, theta ~ Poisson(theta exp(eta))``, negative binomial given b.

Moments are those of Oliveira (2014), chapter 3::

    m = exp(eta + s/2),        V = m + m^2 ((1 + k) exp(s) - 1)
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import special

from sm_combined.arrays import Floats, Ints
from sm_combined.families.base import Density, Guess, Shapes, Uncensored
from sm_combined.families.derivatives import Table
from sm_combined.families.gamma import draw_gamma, gamma_term, log_rising
from sm_combined.families.log_link import LogLinkFamily


@dataclass(frozen=True)
class Counts(Uncensored):
    """Whole numbers from zero up."""

    @property
    def drift(self) -> Floats:
        return np.where(self.y == 0, -1.0, 0.0)


class _CountDensity(Density):
    def __init__(self, y: Floats) -> None:
        self._y = y
        self._distinct = np.unique(y)
        self._position = np.searchsorted(self._distinct, y)
        self._log_factorial = special.gammaln(self._distinct + 1)

    def terms(self, eta: Floats, shapes: Shapes, order: int, symbols: str) -> Table:
        return gamma_term(eta, self._y, shapes.k, order, "k" in symbols)

    def constants(self, shapes: Shapes, symbols: str) -> Table:
        value, first, second = log_rising(self._distinct, shapes.k)
        table = {"": value - self._log_factorial}
        if "k" in symbols:
            table.update(k=first, kk=second)
        return {name: part[self._position] for name, part in table.items()}


class Poisson(LogLinkFamily[Counts]):
    """Poisson counts with a log link."""

    name = "Poisson"
    quiet_rows = "only zeros"

    def density(self, response: Counts, centre: Floats) -> Density:
        return _CountDensity(response.y)

    def linearise(self, response: Counts, eta: Floats) -> tuple[Floats, Floats]:
        known = self.known_share(eta, Shapes())
        return eta + response.y * known - 1, known

    def crude_predictor(self, response: Counts) -> Floats:
        return np.log(response.y + 0.5)

    def guess(self, response: Counts, centre: Floats, eta: Floats, groups: Ints) -> Guess:
        y, mean = response.y, np.exp(np.clip(eta, -40, 40))
        totals, sizes = np.bincount(groups, y) + 0.5, np.bincount(groups)
        ratios = totals / np.bincount(groups, mean)
        k = 0.0
        if self.overdispersion:
            mean *= ratios[groups]
            # Each row counts by its information on k, so that a few large means do not decide.
            weight = 1 / (1 + mean) ** 2
            inflation = y.size / max(y.size - sizes.size, 1)
            information = weight @ mean**2
            k = float(weight @ (inflation * (y - mean) ** 2 - y) / information)
            k = float(np.clip(k, 0.3 / (1 + mean.mean()) / np.sqrt(1 + information), 10))
        return Guess(Shapes(k=k), np.log(ratios), 1 / totals + k / sizes)

    def rounding_error(self, response: Counts) -> float:
        return float(1e-15 * np.linalg.norm(response.y) * np.log(response.y.max() + 1))

    def mean_slope(self, shapes: Shapes) -> float:
        return 1.0

    def log_mean(self, eta: Floats, s: Floats, shapes: Shapes) -> Floats:
        return eta + s / 2

    def known_share(self, log_mean: Floats, shapes: Shapes) -> Floats:
        return shapes.p * np.exp(np.minimum(-log_mean, 700))

    def excess(self, shapes: Shapes) -> float:
        return shapes.p * shapes.k

    def gamma_variance_for(self, excess: float, r: float) -> float:
        return excess

    def latent_variance(self, eta: Floats, s: Floats, shapes: Shapes) -> Floats:
        return np.log1p(
            self.known_share(self.log_mean(eta, s, shapes), shapes) + self.excess(shapes)
        )

    def draw(
        self, rng: np.random.Generator, eta: Floats, shapes: Shapes, like: Counts | None
    ) -> np.ndarray:
        return rng.poisson(draw_gamma(rng, shapes.k, eta.shape) * np.exp(eta))
