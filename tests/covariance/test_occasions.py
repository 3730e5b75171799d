"""Occasions without a record keep their distance in ar1 and sad. All data are synthetic."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from sm_combined import LinearMixed

SCORED = np.array([2, 3, 6, 7, 9, 10])


@pytest.fixture
def weeks():
    """Weeks 1 to 11 of 80 animals, of which the first, the last and three between have no score."""
    rng, week = np.random.default_rng(0), np.arange(1, 12)
    factor = np.linalg.cholesky(0.8 ** abs(week[:, None] - week))
    y = rng.normal(size=(80, 11)) @ factor.T
    table = pd.DataFrame({"g": np.arange(80).repeat(11), "week": np.tile(week, 80), "y": y.ravel()})
    return table.assign(y=table.y.where(table.week.isin(SCORED)))


def dense_llf(table, mean, covariance):
    scores = table.y.dropna().to_numpy().reshape(-1, SCORED.size)
    return stats.multivariate_normal(np.full(SCORED.size, mean), covariance).logpdf(scores).sum()


def assert_is_the_maximum(res, llf):
    best = res.params.to_numpy()
    assert res.converged
    assert_allclose(res.llf, llf(best), rtol=1e-9)
    for step in 1e-5 * np.eye(best.size):
        assert abs(llf(best + step) - llf(best - step)) / 2e-5 < 1e-2


@pytest.mark.parametrize("form", ["numbers", "categories", "labels", "labels without rows"])
def test_ar1(weeks, form):
    table = weeks
    if form == "categories":
        table = weeks.assign(week=pd.Categorical(weeks.week, ordered=True))
    elif form != "numbers":
        labels = pd.Categorical.from_codes(weeks.week - 1, list("kjihgfedcba"), ordered=True)
        table = weeks.assign(week=labels)
    if form == "labels without rows":
        table = table.dropna()
    res = LinearMixed("y ~ 1 + ar1(week|g)", table, residual=False).fit(reml=False)
    lags = abs(SCORED[:, None] - SCORED)
    assert_is_the_maximum(res, lambda p: dense_llf(weeks, p[0], p[1] * p[2] ** lags))


def test_sad(weeks):
    def llf(params):
        mean, variance, trend, phi1, phi2 = params
        sums = np.linalg.inv(np.eye(9) - phi1 * np.eye(9, k=-1) - phi2 * np.eye(9, k=-2))
        whole = sums * variance * np.exp(trend * np.linspace(-1, 1, 9)) @ sums.T
        return dense_llf(weeks, mean, whole[np.ix_(SCORED - 2, SCORED - 2)])

    res = LinearMixed("y ~ 1 + sad(week|g, order=2, degree=1)", weeks, residual=False).fit(
        reml=False
    )
    assert_is_the_maximum(res, llf)
    assert list(res.trajectory().times) == list(SCORED)


def test_ar1_is_nested_in_a_character_process(weeks):
    small, large = (
        LinearMixed(f"y ~ 1 + {term}(week|g)", weeks, residual=False).fit()
        for term in ("ar1", "cp")
    )
    assert list(large.compare(small).tests.df) == [1]
