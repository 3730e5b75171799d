"""Joint Wald tests."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from sm_combined.arrays import Floats
from sm_combined.errors import NotEstimableError
from sm_combined.inference.degrees import Degrees


class FTest(NamedTuple):
    """With an infinite ``den_df``, F is a chi-square over its degrees of freedom."""

    num_df: int
    den_df: float
    F: float
    p: float


def independent_rows(jacobian: Floats, degrees: Degrees | None = None) -> np.ndarray:
    """The positions of a largest set of rows in which none follows from the others.

    With ``degrees``, each column is measured in its parameter's standard error.
    """
    scaled = jacobian
    if degrees is not None:
        scaled = jacobian * np.sqrt(degrees.covariance.diagonal().clip(0))
    scaled = scaled / np.linalg.norm(scaled, axis=1, keepdims=True).clip(1e-300)
    factor, order = linalg.qr(scaled.T, mode="r", pivoting=True)
    return np.sort(order[: (abs(factor.diagonal()) > 1e-7).sum()])


def f_test(
    values: Floats, jacobian: Floats, degrees: Degrees, use_t: bool, term: slice | None = None
) -> FTest:
    """Test that these functions are all zero. A rule that goes by terms gives those of ``term``."""
    kept = independent_rows(jacobian, degrees)
    values, jacobian, count = values[kept], jacobian[kept], kept.size
    covariance = jacobian @ degrees.covariance @ jacobian.T
    errors = np.sqrt(covariance.diagonal())
    spreads, axes = np.linalg.eigh(covariance / np.outer(errors, errors))
    if not count or spreads[0] < 1e-14 * count:
        raise NotEstimableError(
            "The hypothesis has no Wald test: it involves no parameter with a standard error, or "
            "has more parts than a sandwich has clusters. For a variance at zero, use covtest()."
        )
    statistic = float(((values / errors @ axes) ** 2 / spreads).sum() / count)
    if not use_t:
        return FTest(count, np.inf, statistic, special.chdtrc(count, count * statistic))
    df, factor = degrees.of_joint(jacobian)
    if term is not None and not degrees.is_estimated:
        df = float(degrees.by_parameter[term].min())
    statistic *= factor
    p = (
        special.fdtrc(count, df, statistic)
        if df < 1e12
        else special.chdtrc(count, count * statistic)
    )
    return FTest(count, df, statistic, p)
