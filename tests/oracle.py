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
    if a > 1e3:  # where betaln loses the digits that a second difference needs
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


def nested_intercepts(density, eta, outer, inner, variances, points=161):
    """The marginal log-likelihood with an intercept for each outer and each inner group."""
    u = np.linspace(-7, 7, points)
    prior = np.log((u[1] - u[0]) / np.sqrt(2 * np.pi)) - u**2 / 2
    sums = np.add.outer(*(np.sqrt(variance) * u for variance in variances))
    rows = density(eta[:, None] + sums.ravel()).reshape(-1, points, points)
    total = 0.0
    for family in np.unique(outer):
        plots = (rows[inner == plot].sum(axis=0) for plot in np.unique(inner[outer == family]))
        total += special.logsumexp(sum(special.logsumexp(p + prior, axis=1) for p in plots) + prior)
    return total


def tabular_relationships(parents):
    """The additive relationship matrix by the tabular method; parents come first, -1 if unknown."""
    size = len(parents)
    a = np.zeros((size + 1, size + 1))
    for i, (sire, dam) in enumerate(parents):
        a[i, :i] = a[:i, i] = (a[sire, :i] + a[dam, :i]) / 2
        a[i, i] = 1 + a[sire, dam] / 2
    return a[:size, :size]


def gaussian(y, x, v, reml):
    """From a dense V: the profiled log-likelihood, the coefficients and their covariance."""
    inverse = np.linalg.inv(v)
    covariance = np.linalg.inv(x.T @ inverse @ x)
    beta = covariance @ x.T @ inverse @ y
    errors = y - x @ beta
    deviance = np.linalg.slogdet(2 * np.pi * v)[1] + errors @ inverse @ errors
    if reml:
        deviance -= np.linalg.slogdet(2 * np.pi * covariance)[1]
    return -deviance / 2, beta, covariance


def _summit(density, eta, covariance):
    """A root R of the predictors' covariance, and the mode and curvature of u in eta + R u."""
    values, vectors = np.linalg.eigh(covariance)
    root = (vectors * np.sqrt(values.clip(0)))[:, values > 1e-12 * values[-1]]
    u = np.zeros(root.shape[1])
    for _ in range(60):
        near = density((eta + root @ u)[:, None] + 0.01 * np.arange(-2, 3))
        slope, bend = near @ [1, -8, 0, 8, -1] / 0.12, near @ [-1, 16, -30, 16, -1] / 12e-4
        curvature = np.eye(u.size) - root.T * bend @ root
        step = np.linalg.solve(curvature, root.T @ slope - u)
        u = u + step / max(1, abs(root @ step).max())
    return root, u, curvature


def dense_laplace(density, eta, covariance):
    """Laplace's approximation, from the dense covariance of the rows' predictors."""
    root, u, curvature = _summit(density, eta, covariance)
    height = density((eta + root @ u)[:, None]).sum() - u @ u / 2
    return height - np.linalg.slogdet(curvature)[1] / 2


def importance_sampling(density, eta, covariance, draws=400_000):
    """The same integral by Monte Carlo, with its standard error."""
    root, mode, curvature = _summit(density, eta, covariance)
    spread = 1.08 * np.linalg.cholesky(np.linalg.inv(curvature))
    z = np.random.default_rng(0).standard_normal((mode.size, draws))
    u = mode[:, None] + spread @ z
    logs = density(eta[:, None] + root @ u).sum(axis=0) + (z**2 - u**2).sum(axis=0) / 2
    weights = np.exp(logs - logs.max())
    value = logs.max() + np.log(weights.mean()) + np.log(spread.diagonal()).sum()
    return value, weights.std() / weights.mean() / np.sqrt(draws)
