"""Synthetic one-way designs with known parameters, for the studies of intervals and tests."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from sm_combined import BinomialBetaNormal, LinearMixed, PoissonGammaNormal, WeibullGammaNormal

SIZE = 8  # records in a group


class Case(NamedTuple):
    model: object
    params: np.ndarray  # the true ones


def draw(family, groups, variance, rng):
    """Counts near 5, times of which a quarter are censored, 10 trials, 0/1 or measurements."""
    data = pd.DataFrame({"g": np.repeat(np.arange(groups), SIZE)})
    b, rows = rng.normal(0, np.sqrt(variance), groups)[data.g], len(data)
    if family == "counts":
        data["y"] = rng.poisson(np.exp(1.5 + b) * rng.gamma(5, 0.2, rows))
        return Case(PoissonGammaNormal("y ~ (1|g)", data), np.array([1.5, 0.2, variance]))
    if family in ("times", "gamma times"):
        with_gamma = family != "times"
        hazard = np.exp(b) * (rng.gamma(4, 0.25, rows) if with_gamma else 1)
        time, end = (rng.exponential(size=rows) / hazard) ** (1 / 3), rng.uniform(0.6, 2, rows)
        data["y"], data["seen"] = np.minimum(time, end), time < end
        model = WeibullGammaNormal("Surv(y, seen) ~ (1|g)", data, overdispersion=with_gamma)
        return Case(model, np.array([0, 3, *[0.25] * with_gamma, variance]))
    if family == "measurements":
        data["y"] = b + rng.normal(size=rows)
        return Case(LinearMixed("y ~ (1|g)", data), np.array([0, 1, variance]))
    p = special.expit(b - 0.5)
    if family == "0/1":
        data["y"] = rng.random(rows) < p
        return Case(BinomialBetaNormal("y ~ (1|g)", data), np.array([-0.5, variance]))
    data["y"] = rng.binomial(10, rng.beta(10 * p, 10 - 10 * p))
    return Case(
        BinomialBetaNormal("cbind(y, 10 - y) ~ (1|g)", data), np.array([-0.5, 0.1, variance])
    )
