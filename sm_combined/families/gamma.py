"""What is left of a gamma effect of mean 1 and variance k once it is integrated out.

Counts and times share one term (Oliveira 2014, chapters 2 and 3)::

    y x - (1 + k y) A,        A = log(1 + k exp(x)) / k

with y a count or an event indicator. It is smooth at k = 0, where A = exp(x). With
w = 1 / (1 + k exp(x)), v = w exp(x) and s = k v, everything that would divide by k is written
through the remainder ``R = sum_j s^j / (j + 3)``::

    A = v (1 + s/2 + s^2 R),    dA/dk = -v^2 (1/2 + s R),    d2A/dk2 = 2 v^3 R
"""

import math

import numpy as np
from scipy import special

from sm_combined.arrays import Floats
from sm_combined.compilation import compiled
from sm_combined.families.derivatives import Table

# Past this the term continues in a straight line: exactly so for k > 0, and for k = 0 at a
# depth where the likelihood is zero anyway. Sixth powers of exp(x) stay finite.
LARGEST_EXPONENT = 100.0
_SERIES_BELOW = 0.05  # where the remainder's closed form starts to cancel, and 12 terms suffice
_KEYS = ("", "e", "ee", "k", "ek", "kk", "eee", "eeee", "eek", "ekk", "eeek", "eekk")

_compiled = compiled(error_model="numpy", fastmath={"contract"})


# The system's exp and log take one number at a time, and were a third of a fit. These two can be
# vectorised, and are as accurate over the range that is needed. They are in this file because
# numba's cache does not see edits to a function in another one.
_LOG2_HIGH, _LOG2_LOW = 0.6931471803691238, 1.9082149292705877e-10
_ROUNDER = 1.5 * 2.0**52  # adding this leaves the nearest integer in a double's last bits
_EXP_SERIES = tuple(1 / math.factorial(j) for j in range(16))
_LOG_SERIES = tuple(2 / (2 * j + 1) for j in range(12))
_REMAINDER_SERIES = tuple(1 / (j + 3) for j in range(12))
_ROOT_HALF_BITS, _ROUNDER_BITS = (int(np.float64(x).view(np.int64)) for x in (0.5**0.5, _ROUNDER))


@compiled(inline="always")
def _polynomial(coefficients: tuple[float, ...], x: float) -> float:
    """Horner's rule on four terms at a time, which the processor can overlap."""
    square, total = x * x, 0.0
    for j in range(len(coefficients) - 4, -1, -4):
        low = coefficients[j] + coefficients[j + 1] * x
        high = coefficients[j + 2] + coefficients[j + 3] * x
        total = total * (square * square) + (low + high * square)
    return total


@_compiled
def _exp(x: float) -> float:
    """exp(x) for |x| < 700, as 2^n exp(r) with |r| <= log(2) / 2."""
    rounded = np.float64(x * (1 / math.log(2)) + _ROUNDER)
    n = rounded - _ROUNDER
    r = x - n * _LOG2_HIGH - n * _LOG2_LOW
    power = np.int64((rounded.view(np.int64) + 1023) << 52).view(np.float64)
    return power * _polynomial(_EXP_SERIES, r)


@_compiled
def _log(x: float) -> float:
    """log(x) for finite x >= 1, as n log(2) + 2 artanh((m - 1) / (m + 1)) with m near 1."""
    bits = np.float64(x).view(np.int64)
    n = np.int64(np.uint64(bits - _ROOT_HALF_BITS) >> np.uint64(52))
    m = np.int64(bits - (n << 52)).view(np.float64)
    f = (m - 1) / (m + 1)
    whole = np.int64(n + _ROUNDER_BITS).view(np.float64) - _ROUNDER
    return whole * math.log(2) + f * _polynomial(_LOG_SERIES, f * f)


@_compiled
def _remainder(s: float, log_term: float) -> float:
    """R, given ``log_term = -log(1 - s)``."""
    series = _polynomial(_REMAINDER_SERIES, s)
    closed = (log_term - s - 0.5 * s * s) / (s * s * s)
    return series if abs(s) < _SERIES_BELOW else closed


@_compiled
def _fill(x: Floats, y: Floats, own: Floats, k: Floats, out: Floats) -> None:
    """Write the first ``len(out)`` of ``_KEYS``, in loops simple enough to be vectorised.

    ``out`` has the shape (keys, nodes, rows), x (nodes, rows), and the others (rows,).
    """
    wanted, nodes, rows = out.shape
    w, v, remainder = np.ones(rows), np.empty(rows), np.full(rows, 1 / 3)
    mixed = False
    for i in range(rows):
        mixed |= k[i] > 0
    for node in range(nodes):
        for i in range(rows):
            v[i] = _exp(min(max(x[node, i], -2 * LARGEST_EXPONENT), LARGEST_EXPONENT))
        if mixed:
            for i in range(rows):
                remainder[i] = _log(1 + k[i] * v[i])
            for i in range(rows):
                w[i] = 1 / (1 + k[i] * v[i])
                v[i] *= w[i]
                remainder[i] = _remainder(k[i] * v[i], remainder[i])
        for i in range(rows):
            s = k[i] * v[i]
            excess = max(x[node, i] - LARGEST_EXPONENT, 0.0)
            cumulant = v[i] * (1 + s * (0.5 + s * remainder[i]) + excess)
            out[0, node, i] = y[i] * x[node, i] - (own[i] + k[i] * y[i]) * cumulant
        if wanted == 1:
            continue
        e, ee = out[1, node], out[2, node]
        for i in range(rows):
            e[i] = y[i] * w[i] - own[i] * v[i]
            ee[i] = -(own[i] + k[i] * y[i]) * v[i] * w[i]
        if wanted == 3:
            continue
        for i in range(rows):
            r = remainder[i]
            beyond = k[i] * max(x[node, i] - LARGEST_EXPONENT, 0.0) * v[i] ** 3
            out[3, node, i] = v[i] * (v[i] * (0.5 + k[i] * v[i] * r) - y[i]) + beyond
            out[4, node, i] = -e[i] * v[i]
            out[5, node, i] = v[i] * (v[i] * (y[i] - 2 * v[i] * r) - 2 * beyond)
        if wanted == 6:
            continue
        for i in range(rows):
            out[6, node, i] = ee[i] * (2 * w[i] - 1)
            out[7, node, i] = ee[i] * (6 * w[i] * (w[i] - 1) + 1)
            out[8, node, i] = -v[i] * (ee[i] + e[i] * w[i])
        for i in range(rows):
            out[9, node, i] = 2 * e[i] * v[i] ** 2
            out[10, node, i] = -v[i] * (ee[i] * (4 * w[i] - 1) + e[i] * w[i] * (2 * w[i] - 1))
            out[11, node, i] = 2 * v[i] ** 2 * (ee[i] + 2 * e[i] * w[i])


def gamma_term(
    x: Floats, y: Floats, k: float | Floats, order: int, in_k: bool, own: Floats | None = None
) -> Table:
    """The shared term and its derivatives, for ``x`` of shape (nodes, rows).

    ``order`` is 0, 2 or 4. Derivatives in k are left out unless ``in_k``. Without them, ``own`` may
    replace the 1 in ``1 + k y``.
    """
    wanted = {0: 1, 2: 6 if in_k else 3, 4: 12}[order]
    out = np.empty((wanted, *x.shape))
    _fill(x, y, np.ones(y.size) if own is None else own, np.full(y.size, k, float), out)
    return {name: part for name, part in zip(_KEYS, out, strict=False) if in_k or "k" not in name}


def log_gamma_moment(power: float, k: Floats) -> Floats:
    """``log E[theta^power]`` for the gamma effect theta, which needs ``1 + k power > 0``."""

    def tail(r: Floats) -> Floats:  # of Stirling's series at 1 / r
        return r * np.polyval([-1 / 1680, 1 / 1260, -1 / 360, 1 / 12], r * r)

    k = np.maximum(k, 1e-300)
    a = 1 / k
    with np.errstate(all="ignore"):
        series = (
            (1 / k + power - 0.5) * np.log1p(k * power)
            - power
            + tail(k / (1 + k * power))
            - tail(k)
        )
        direct = special.gammaln(a + power) - special.gammaln(a) - power * np.log(a)
    # At a large gamma shape the direct form cancels, and Stirling's series has all the digits.
    return np.where(k * (10 + abs(power)) < 0.3, series, direct)


def draw_gamma(rng: np.random.Generator, k: float | Floats, size: tuple[int, ...]) -> Floats:
    """Gamma effects of mean 1 and variance k."""
    if not np.any(k):
        return np.ones(size)
    k = np.maximum(k, 1e-30)
    return rng.gamma(1 / k, k, size)
