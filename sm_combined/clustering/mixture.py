"""The modified location model, fitted by EM.

``l = sum_j log sum_i alpha_i pi_i(w_j) N(y_j; mu_i, Sigma_i)``, where ``y`` holds the continuous
traits and the cell ``w`` is the combination of the categorical ones. Arrays here have groups or
traits down the rows and accessions along the columns, which makes sums over groups fast.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sm_combined.arrays import Floats, Ints
from sm_combined.clustering.traits import Traits, redundancy
from sm_combined.errors import DataError, listing

# Within-group variance, as a share of the total, below which rounding decides the likelihood.
_SINGULAR = 1e-12
# Plain steps come first, so that the maximum is the one that the start leads to.
_PLAIN_STEPS = 100
_FEW_CATEGORIES = 12  # up to which a matrix product beats counting


class GroupError(DataError):
    """A group cannot have its parameters estimated."""


@dataclass(frozen=True)
class Sample:
    """A collection, with its continuous traits made uncorrelated: ``y = centre + root @ white``."""

    traits: Traits
    white: Floats
    centre: Floats
    root: Floats
    cells: Ints
    combinations: Ints

    @classmethod
    def of(cls, traits: Traits) -> Sample:
        centre, scale = traits.values.mean(axis=0), np.sqrt(len(traits.index))
        basis, triangle = np.linalg.qr(traits.values - centre)
        combinations, cells = np.unique(traits.codes, axis=0, return_inverse=True)
        white = np.ascontiguousarray(basis.T * scale)
        return cls(traits, white, centre, triangle.T / scale, cells.ravel(), combinations)

    @property
    def log_jacobian(self) -> float:
        """What whitening adds to the log-likelihood."""
        return float(self.cells.size * np.log(np.abs(self.root.diagonal())).sum())

    def whiten(self, values: Floats) -> Floats:
        return np.linalg.solve(self.root, (values - self.centre).T).astype(float, copy=False)

    def count_parameters(self, n_groups: int, pooled: bool, frequencies: int | None = None) -> int:
        """Free parameters, with this many frequencies in a group or else those of the cells."""
        p = len(self.white)
        frequencies = len(self.combinations) - 1 if frequencies is None else frequencies
        covariances = (1 if pooled else n_groups) * p * (p + 1) // 2
        return n_groups - 1 + n_groups * (frequencies + p) + covariances


@dataclass(frozen=True)
class Normals:
    """Shares, means and Cholesky factors of the groups, whitened. One factor may serve all."""

    shares: Floats
    means: Floats
    roots: Floats

    def log_joint(self, white: Floats) -> Floats:
        """``log alpha_i + log N(y_j; mu_i, Sigma_i)``."""
        inverses = np.linalg.inv(self.roots)
        constants = np.log(self.shares) - np.log(self.roots.diagonal(0, 1, 2)).sum(axis=1)
        constants -= len(white) / 2 * np.log(2 * np.pi)
        if len(inverses) == 1:
            rows, means = inverses[0] @ white, self.means @ inverses[0].T
            squares = _squares(rows) + _squares(means.T)[:, None] - (2 * means) @ rows
        else:
            pairs = zip(inverses, self.means, strict=True)
            squares = np.array([_squares(root @ (white - mean[:, None])) for root, mean in pairs])
        return constants[:, None] - squares / 2


def _squares(columns: Floats) -> Floats:
    return np.einsum("ij,ij->j", columns, columns)


def _describe(sample: Sample, weights: Floats, group: int) -> str:
    members = sample.traits.index[weights.argmax(axis=0) == group]
    return f"group {group}" + f" (accessions {listing(members)})" * bool(len(members))


def _root(sample: Sample, covariance: Floats, weights: Floats, group: int | None) -> Floats:
    """The Cholesky factor of one group's covariance, or of the pooled one."""
    try:
        root = np.linalg.cholesky(covariance).astype(float, copy=False)
        if (root.diagonal() ** 2 > _SINGULAR).all():
            return root
    except np.linalg.LinAlgError:
        pass
    scaled = sample.root / np.linalg.norm(sample.root, axis=1, keepdims=True)
    fault = redundancy(scaled @ covariance @ scaled.T, sample.traits.continuous, 10 * _SINGULAR)
    if group is None:
        raise GroupError(
            f"Within the {len(weights)} groups {fault}, so their covariance is singular. Fit fewer "
            "groups, list a score with few values as categorical, or look for a wild value."
        )
    raise GroupError(
        f"In {_describe(sample, weights, group)} {fault}, so its covariance is singular. Use "
        "covariance='homogeneous' or fewer groups, or list a score with few values as categorical."
    )


def fit_normals(sample: Sample, weights: Floats, pooled: bool) -> Normals:
    """The M step for the continuous traits."""
    white, sizes = sample.white, weights.sum(axis=1)
    (p, n), smallest = white.shape, int(sizes.argmin())
    if sizes[smallest] < 1e-100:
        raise GroupError(f"Group {smallest} of {sizes.size} lost every accession. Fit fewer.")
    if not pooled and p and sizes[smallest] < p + 0.5:
        raise GroupError(
            f"With {sizes.size} groups, {_describe(sample, weights, smallest)} comes to a size of "
            f"{sizes[smallest]:.3g}, and a covariance of its own for {p} traits needs {p + 1}. "
            "Use covariance='homogeneous', fewer groups or fewer continuous traits."
        )
    means = weights @ white.T / sizes[:, None]
    if pooled:
        roots = [_root(sample, np.eye(p) - (means.T * sizes) @ means / n, weights, None)]
    else:
        roots = []
        for i, mean in enumerate(means):
            deviations = white - mean[:, None]
            deviations *= np.sqrt(weights[i] / sizes[i])
            roots.append(_root(sample, deviations @ deviations.T, weights, i))
    return Normals(sizes / n, means, np.array(roots))


def totals(weights: Floats, codes: Ints) -> Floats:
    """The weight of each group in each category."""
    if (width := int(codes.max()) + 1) <= _FEW_CATEGORIES:
        return weights @ indicators(codes, width).T
    return np.array([np.bincount(codes, row) for row in weights])


def frequencies(weights: Floats, codes: Ints) -> Floats:
    """The share of each category in each group."""
    counts = totals(weights, codes)
    return counts / counts.sum(axis=1, keepdims=True)


def log_or_minus_infinity(values: Floats) -> Floats:
    """The logarithm, without a warning at 0."""
    with np.errstate(divide="ignore"):
        return np.log(values)


def posterior(log_joint: Floats) -> tuple[Floats, float]:
    """The E step: membership probabilities, and the log-likelihood."""
    top = log_joint.max(axis=0)
    weights = np.exp(log_joint - top)
    sums = weights.sum(axis=0)
    weights /= sums
    return weights, float((top + np.log(sums)).sum())


def indicators(labels: Ints, n_groups: int) -> Floats:
    """A partition as weights of 0 and 1."""
    return (np.arange(n_groups)[:, None] == labels).astype(float)


@dataclass(frozen=True)
class Mixture:
    """Parameters, with the membership probabilities and log-likelihood that they give."""

    normals: Normals
    cell_frequencies: Floats
    log_joint: Floats
    weights: Floats
    llf: float


def reordered(mixture: Mixture, order: Ints) -> Mixture:
    """The same mixture with its groups in this order."""
    shares, means, roots = mixture.normals.shares, mixture.normals.means, mixture.normals.roots
    normals = Normals(shares[order], means[order], roots if len(roots) == 1 else roots[order])
    tables = (mixture.cell_frequencies, mixture.log_joint, mixture.weights)
    in_cells, log_joint, weights = (table[order] for table in tables)
    return Mixture(normals, in_cells, log_joint, weights, mixture.llf)


@dataclass(frozen=True)
class Maximum:
    """Where EM ended."""

    mixture: Mixture
    steps: int
    converged: bool
    is_smoothed: bool = False


def _step(sample: Sample, weights: Floats, pooled: bool) -> Mixture:
    normals = fit_normals(sample, weights, pooled)
    log_joint, in_cells = normals.log_joint(sample.white), np.ones((len(weights), 1))
    if len(sample.combinations) > 1:
        in_cells = frequencies(weights, sample.cells)
        log_joint += log_or_minus_infinity(in_cells).take(sample.cells, axis=1)
    weights, llf = posterior(log_joint)
    return Mixture(normals, in_cells, log_joint, weights, llf - sample.log_jacobian)


def _leap(
    sample: Sample, path: list[Mixture], pooled: bool, longest: float
) -> tuple[Mixture, float]:
    """Varadhan and Roland's extrapolation of two EM steps, and the longest to try next.

    It works on the log weights, where every point gives valid parameters, and never lowers ``l``.
    """
    a, b, c = path
    bend = float(np.linalg.norm(a.weights - 2 * b.weights + c.weights))
    length = min(float(np.linalg.norm(b.weights - a.weights)) / max(bend, 1e-100), longest)
    if length <= 1:
        return c, longest
    with np.errstate(invalid="ignore"):
        target = (1 - length) ** 2 * a.log_joint + length**2 * c.log_joint
        target += 2 * length * (1 - length) * b.log_joint
    try:
        weights, _ = posterior(np.where(np.isfinite(target), target, c.log_joint))
        landing = _step(sample, _step(sample, weights, pooled).weights, pooled)
    except GroupError:
        landing = a
    if landing.llf < c.llf:
        return c, max(length / 4, 2)
    return landing, 2 * longest if length == longest else longest


def maximise(sample: Sample, weights: Floats, pooled: bool, tol: float, maxiter: int) -> Maximum:
    """EM from these weights, until a step gains less than ``tol``."""
    path, longest, steps = [_step(sample, weights, pooled)], 2.0, 1
    while steps < maxiter:
        path, steps = [*path[-2:], _step(sample, path[-1].weights, pooled)], steps + 1
        if path[-1].llf - path[-2].llf < tol:
            return Maximum(path[-1], steps, True)
        if len(path) == 3 and _PLAIN_STEPS <= steps <= maxiter - 2:
            landing, longest = _leap(sample, path, pooled, longest)
            path, steps = [landing], steps + 2
    return Maximum(path[-1], steps, False)
