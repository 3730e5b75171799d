"""Synthetic trajectories, and their covariances written out from the definitions.

Nothing here uses the package, so the tests also take it as their oracle.
"""

import numpy as np
import pandas as pd
from scipy import special


def rescale(times, ends):
    return 2 * (np.asarray(times, float) - min(ends)) / (max(ends) - min(ends)) - 1


def log_linear(variance, slopes, x):
    return variance * np.exp(sum(c * x**power for power, c in enumerate(slopes, 1)) + 0 * x)


def sad(times, variance, slopes, phi):
    """By the recursion itself: each row of ``weights`` gives a value from the innovations."""
    weights = np.eye(len(times))
    for j in range(len(times)):
        for lag, coefficient in enumerate(phi[:j], 1):
            weights[j] += coefficient * weights[j - lag]
    return weights * log_linear(variance, slopes, rescale(times, times)) @ weights.T


def ar1(times, variance, log_ratios, rho):
    at = np.arange(len(times))
    sd = np.sqrt(variance * np.exp([0, *log_ratios] if len(log_ratios) else 0 * at))
    return np.outer(sd, sd) * rho ** abs(at[:, None] - at)


def cp(times, variance, slopes, rho, power=None, ends=None):
    times = np.asarray(times, float)
    sd = np.sqrt(log_linear(variance, slopes, rescale(times, times if ends is None else ends)))
    clock = times if power is None else (times**power - 1) / power
    return np.outer(sd, sd) * rho ** abs(clock[:, None] - clock)


def rr(times, matrix, ends=None):
    x = rescale(times, times if ends is None else ends)
    basis = np.column_stack([special.eval_legendre(k, x) for k in range(len(matrix))])
    return basis @ np.asarray(matrix) @ basis.T


def draw(rng, covariance, count):
    return rng.multivariate_normal(np.zeros(len(covariance)), covariance, count, method="eigh")


def lactations(seed, sires, cows, times, genetic, individual, noise):
    """Daughters of unrelated sires, in families of unequal size, each recorded at all times."""
    rng, times = np.random.default_rng(seed), np.asarray(times)
    extra = rng.choice(sires, cows - 2 * sires, p=rng.dirichlet(np.full(sires, 4.0)))
    sire = np.sort(np.concatenate([np.arange(sires), np.arange(sires), extra]))
    y = draw(rng, genetic, sires)[sire] + draw(rng, individual, cows)
    y += rng.normal(0, np.sqrt(noise), y.shape) + 25 - 6 * rescale(times, times)
    columns = {"sire": sire.repeat(times.size), "cow": np.arange(cows).repeat(times.size)}
    return pd.DataFrame(columns | {"t": np.tile(times, cows), "y": y.ravel()})
