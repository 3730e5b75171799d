"""Log-likelihoods by brute force, sharing no code with the package.

Densities are written from their textbook forms, and each group's integral is a trapezoid rule on
a grid that closes in on where the integrand lives.
"""

import mpmath
import numpy as np
from scipy import special


def count_density(y, k):
    """The negative binomial log-probability, as a function of the predictor."""
    y = np.asarray(y, float)[:, None]
    if k < 1e-12:
        return lambda eta: y * eta - np.exp(np.minimum(eta, 300)) - special.gammaln(y + 1)
    a = 1 / k
    constant = -special.betaln(a, y + 1) - np.log(a + y)
    if a > 1e5:  # where betaln loses the digits that a second difference needs
        with mpmath.workdps(40):
            exact = [
                mpmath.log(mpmath.binomial(mpmath.mpf(a) + n - 1, n)) for n in y[:, 0].tolist()
            ]
        constant = np.array(exact, float)[:, None]

    def density(eta):
        odds = eta + np.log(k)
        return constant - y * np.logaddexp(0, -odds) - a * np.logaddexp(0, odds)

    return density


def time_density(lower, upper, entry, shape, k):
    """The log-likelihood of exact, censored and truncated Weibull-gamma times."""
    lower, upper, entry = (np.asarray(t, float)[:, None] for t in (lower, upper, entry))

    def log_survival(eta, time):
        x = eta + shape * np.log(time)
        return -np.exp(np.minimum(x, 300)) if k < 1e-12 else -np.logaddexp(0, x + np.log(k)) / k

    def density(eta):
        with np.errstate(all="ignore"):
            below = log_survival(eta, lower)
            hazard = np.log(shape / lower) + eta + shape * np.log(lower) + k * below
            inside = np.log(-np.expm1(log_survival(eta, upper) - below))
            part = np.where(lower == upper, hazard, np.where(np.isinf(upper), 0, inside))
            return below + part - log_survival(eta, entry)

    return density


def random_intercept(density, eta, groups, variance, points=300):
    """The marginal log-likelihood with one normal intercept for each group."""
    if variance == 0:
        return density(eta[:, None]).sum()
    groups = np.unique(groups, return_inverse=True)[1]
    member = np.equal.outer(np.arange(groups.max() + 1), groups).astype(float)
    low, high = np.full(len(member), -12.0), np.full(len(member), 12.0)
    for count in (41, 41, 41, 41, points):
        u = np.linspace(low, high, count, axis=1)
        rows = density(eta[:, None] + np.sqrt(variance) * u[groups])
        height = member @ np.nan_to_num(rows, nan=-1e250, neginf=-1e250) - u**2 / 2
        step = u[:, 1] - u[:, 0]
        alive = height > height.max(axis=1, keepdims=True) - 30
        low = np.where(alive, u, np.inf).min(axis=1) - step
        high = np.where(alive, u, -np.inf).max(axis=1) + step
    return (special.logsumexp(height, axis=1) + np.log(step / np.sqrt(2 * np.pi))).sum()


def two_effects(density, eta, groups, design, covariance, points=121):
    """The marginal log-likelihood with two correlated normal effects for each group."""
    axis = np.linspace(-7, 7, points)
    u = np.array(np.meshgrid(axis, axis)).reshape(2, -1)
    rows = density(eta[:, None] + design @ np.linalg.cholesky(covariance) @ u)
    prior = np.log((axis[1] - axis[0]) ** 2 / (2 * np.pi)) - (u**2).sum(axis=0) / 2
    return sum(special.logsumexp(rows[groups == g].sum(axis=0) + prior) for g in np.unique(groups))


def hessian(function, point, axes):
    """Central second differences along the columns of ``axes``, in the original coordinates."""
    count = axes.shape[1]
    bend = np.empty((count, count))
    for i in range(count):
        for j in range(i + 1):
            plus, minus = axes[:, i] + axes[:, j], axes[:, i] - axes[:, j]
            ends = function(point + plus) + function(point - plus)
            bend[i, j] = bend[j, i] = (ends - function(point + minus) - function(point - minus)) / 4
    return bend
