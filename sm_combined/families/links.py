"""The logit and probit links, through the log of the success probability p."""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np
from scipy import special

from sm_combined.arrays import Floats
from sm_combined.families.derivatives import Table, keys
from sm_combined.families.gamma import gamma_term


class Link(ABC):
    """A symmetric link: the failure probability at eta is the success probability at -eta."""

    #: The variance of the liability whose crossing of a threshold is a success.
    latent_variance: float

    @abstractmethod
    def probability(self, eta: np.ndarray) -> np.ndarray:
        """The success probability, for a real or complex predictor."""

    @abstractmethod
    def predictor(self, p: Floats) -> Floats:
        """The inverse of `probability`."""

    @abstractmethod
    def binomial(self, eta: Floats, successes: Floats, failures: Floats, order: int) -> Table:
        """The table of ``successes log(p) + failures log(1 - p)``.

        ``eta`` has the shape (nodes, rows), and the counts (rows,).
        """

    def log_probabilities(self, eta: Floats, order: int) -> tuple[Table, Table]:
        """The tables of ``log(p)`` and ``log(1 - p)``."""
        ones = np.ones(eta.shape[1])
        zeros = np.zeros(eta.shape[1])
        return self.binomial(eta, ones, zeros, order), self.binomial(eta, zeros, ones, order)


class Logit(Link):
    """Log odds."""

    latent_variance = np.pi**2 / 3

    def probability(self, eta: np.ndarray) -> np.ndarray:
        return 1 / (1 + np.exp(-eta)) if np.iscomplexobj(eta) else special.expit(eta)

    def predictor(self, p: Floats) -> Floats:
        return special.logit(p)

    def binomial(self, eta: Floats, successes: Floats, failures: Floats, order: int) -> Table:
        # y eta - n log(1 + exp(eta)) is the gamma term at k = 1.
        return gamma_term(eta, successes, 1.0, order, False, failures)


def log_normal_cdf(x: Floats, order: int) -> list[Floats]:
    """``log Phi(x)`` and its first ``order`` derivatives, for an order of 0, 2 or 4."""
    found = [special.log_ndtr(x)]
    if order >= 2:
        # The density over the distribution function, in a form that holds far into the left tail.
        ratio = np.sqrt(2 / np.pi) / special.erfcx(-x / np.sqrt(2))
        second = -ratio * (x + ratio)
        found += [ratio, second]
    if order == 4:
        third = -second * (x + 2 * ratio) - ratio
        found += [third, -third * (x + 2 * ratio) - 2 * second * (1 + second)]
    return found


class Probit(Link):
    """The normal quantile."""

    latent_variance = 1.0

    def probability(self, eta: np.ndarray) -> np.ndarray:
        return special.ndtr(eta)

    def predictor(self, p: Floats) -> Floats:
        return special.ndtri(p)

    def binomial(self, eta: Floats, successes: Floats, failures: Floats, order: int) -> Table:
        table = {name: np.zeros(eta.shape) for name in keys(order, "")}
        for sign, counts in ((1, successes), (-1, failures)):
            rows = np.flatnonzero(counts)
            for n, part in enumerate(log_normal_cdf(sign * eta.take(rows, axis=1), order)):
                table["e" * n][:, rows] += sign**n * counts[rows] * part
        return table


LINKS = {"logit": Logit(), "probit": Probit()}
