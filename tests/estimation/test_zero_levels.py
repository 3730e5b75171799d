"""A level with only zeros has an infinite coefficient. The other answers are those without it."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from sm_combined import BinomialBetaNormal, PoissonGammaNormal, WeibullGammaNormal, fit_many

RESPONSES = {
    PoissonGammaNormal: "count",
    BinomialBetaNormal: "cbind(sick, 10 - sick)",
    WeibullGammaNormal: "Surv(time, seen)",
}
# The two fits end their searches at slightly different points, and choose their own quadrature.
CLOSE = {"rtol": 2e-3, "atol": 1e-4}


def synthetic_sprays(immune):
    """16 lines under 4 sprays, twice each. Nothing happens under the ``immune`` spray."""
    rng = np.random.default_rng(6)
    line, spray, _ = np.indices((16, 4, 2)).reshape(3, -1)
    x = rng.normal(size=line.size)
    eta = 0.3 * x + 0.2 * spray + rng.normal(0, 0.7, 16)[line] + rng.normal(0, 0.5, line.size)
    time = (rng.exponential(size=line.size) / np.exp(eta)) ** 0.5
    names = np.array(list("abcd"))[spray]
    open_to = names != immune
    columns = {
        "count": rng.poisson(np.exp(1 + eta)) * open_to,
        "sick": rng.binomial(10, 1 / (1 + np.exp(-eta))) * open_to,
        "time": np.where(open_to, time, 2),
        "seen": open_to,
    }
    return pd.DataFrame({"line": line, "spray": names, "x": x} | columns)


@pytest.fixture(
    scope="module",
    params=[*((cls, "d") for cls in RESPONSES), (PoissonGammaNormal, "a")],
    ids=["counts", "proportions", "times", "the reference level"],
)
def case(request):
    cls, immune = request.param
    data, formula = synthetic_sprays(immune), f"{RESPONSES[cls]} ~ spray + x + (1|line)"
    with pytest.warns(ConvergenceWarning, match="no finite estimate"):
        whole = cls(formula, data).fit()
    others = data[data.spray != immune]
    return whole, cls(formula, others).fit(), immune, others


def test_variances_and_finite_coefficients(case):
    whole, rest, _, _ = case
    assert_allclose(whole.params["x":], rest.params["x":], **CLOSE)
    assert_allclose(whole.bse["x":], rest.bse["x":], **CLOSE)
    columns = ["estimate", "se"]
    assert_allclose(whole.estimate("exp(x)")[columns], rest.estimate("exp(x)")[columns], **CLOSE)


def test_means(case):
    whole, rest, immune, _ = case
    found, wanted = (res.lsmeans("spray", at={"x": 0}) for res in (whole, rest))
    assert_allclose(found.drop(immune), wanted, **CLOSE)
    assert np.isinf(found.estimate[immune])


def test_differences(case):
    found, wanted = (res.pairwise("spray", adjust="none") for res in case[:2])
    assert_allclose(found.loc[wanted.index], wanted, **CLOSE)
    assert np.isinf(found.estimate.drop(wanted.index)).all()


def test_type3(case):
    found, wanted = (res.type3() for res in case[:2])
    assert_allclose(found.loc["x"], wanted.loc["x"], **CLOSE)
    assert found.num_df["spray"] == 3
    assert found.p["spray"] < 1e-10


def test_heritability(case):
    assert_allclose(*(res.heritability().to_frame() for res in case[:2]), **CLOSE)


def test_rankings(case):
    found, wanted = (res.ranking(at={"spray": "b", "x": 0}) for res in case[:2])
    assert_allclose(found.drop(columns="records"), wanted.drop(columns="records"), **CLOSE)
    found, wanted = (res.ranking() for res in case[:2])
    assert found.index.equals(wanted.index)
    assert_allclose(found.blup, wanted.blup, **CLOSE)
    assert np.isfinite(found.estimate).all()


def test_predictions(case):
    whole, rest, immune, others = case
    assert_allclose(whole.predict(others), rest.predict(others), **CLOSE)
    assert_allclose(*(res.get_prediction(others).summary_frame() for res in case[:2]), **CLOSE)
    means = whole.predict(others.assign(spray=immune))
    is_time = isinstance(whole.model, WeibullGammaNormal)
    assert_allclose(
        1 / means if is_time else means, 0, atol=1e-6
    )  # a search stops short of infinity


def test_the_bootstrap(case):
    boots = [res.bootstrap(12, seed=0, n_jobs=1, progress=False) for res in case[:2]]
    assert boots[0].n_failed == 0
    # The draws differ, so the means differ by about 0.4 standard errors.
    for name in ("x", "var(line)"):
        assert abs(boots[0].params[name].mean() - boots[1].params[name].mean()) < case[1].bse[name]


def test_many_fits():
    data = synthetic_sprays("d")
    both = pd.concat([data.assign(rows="all"), data[data.spray != "d"].assign(rows="others")])
    formula = "count ~ spray + x + (1|line)"
    table = fit_many(PoissonGammaNormal, formula, both, by="rows", n_jobs=1, progress=False)
    assert np.isfinite(table.heritability).all()
    assert_allclose(*table.heritability, **CLOSE)
