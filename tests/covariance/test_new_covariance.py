"""A covariance from outside the package works with every engine and every result."""

import pickle

import compound_symmetry  # noqa: F401
import numpy as np
import oracle
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize
from statsmodels.tools.numdiff import approx_fprime

from sm_combined import LinearMixed, PoissonGammaNormal


@pytest.fixture(scope="module")
def trial():
    """Synthetic: 40 genotypes at two sites, with four plots at each."""
    rng = np.random.default_rng(0)
    gen = np.arange(40).repeat(8)
    site = np.tile(np.arange(2).repeat(4), 40)
    day = rng.integers(0, 6, gen.size)
    eta = 1.5 + rng.normal(0, 0.4, 40)[gen] + rng.normal(0, 0.3, (40, 2))[gen, site]
    eta += rng.normal(0, 0.2, 6)[day]
    data = pd.DataFrame({"gen": gen, "site": np.array(["east", "west"])[site], "day": day})
    return data.assign(count=rng.poisson(np.exp(eta)), y=eta + rng.normal(0, 0.5, gen.size))


def variances(res):
    """Those of the equivalent model with (1|gen) and (1|gen:site)."""
    alone = res.params["var(gen)"]
    return alone * np.expm1(res.params["log_ratio(gen)"]) / 2, alone


def counts(random, trial):
    return PoissonGammaNormal(f"count ~ site + {random}", trial, overdispersion=False)


FITS = {
    "quadrature": (counts, "", {"method": "quad", "reml": False}),
    "adjusted": (counts, "", {"method": "quad", "reml": True}),
    "laplace by group": (counts, "", {"method": "laplace", "reml": False}),
    "sparse laplace": (counts, "+ (1|day)", {"method": "laplace", "reml": False}),
    "propagation": (counts, "+ (1|day)", {"method": "ep", "reml": False}),
    "pseudo-likelihood": (counts, "+ (1|day)", {"method": "pql"}),
    "reml": (lambda random, data: LinearMixed(f"y ~ site + {random}", data), "+ (1|day)", {}),
}


@pytest.mark.parametrize("name", FITS)
def test_it_fits_as_its_equivalent_does_and_answers(trial, name):
    make, more, options = FITS[name]
    res = make(f"exchangeable(site|gen) {more}", trial).fit(**options)
    same = make(f"(1|gen) + (1|gen:site) {more}", trial).fit(**options)
    # Propagation's second-order term goes by levels, which differ between the two forms.
    rtol = 2e-2 if name == "propagation" else 1e-3
    assert res.converged
    assert_allclose(variances(res), same.params[["var(gen)", "var(gen:site)"]], rtol=rtol)
    assert_allclose(res.bse.iloc[:2], same.bse.iloc[:2], rtol=rtol)
    assert_allclose(res.predict(), same.predict(), rtol=rtol)
    assert "log_ratio(gen)" in str(res.summary())
    wanted = same.icc(["gen", "gen:site"], at={"site": "east"})
    found = res.heritability(genetic="gen", at={"site": "east"})
    assert_allclose(found.estimate, wanted.estimate, rtol=rtol)
    drawn = np.asarray(res.simulate(200, seed=0))
    assert_allclose(drawn.mean(), res.predict(effects="population").mean(), rtol=0.05)


def test_quadrature_has_the_integral_and_its_exact_hessian(trial):
    model = counts("exchangeable(site|gen)", trial)
    res = model.fit(reml=False)
    shared, alone = variances(res)
    wanted = oracle.two_effects(
        oracle.count_density(trial["count"].to_numpy(), 0),
        model.exog @ res.params.to_numpy()[:2],
        trial.gen.to_numpy(),
        pd.get_dummies(trial.site).to_numpy(float),
        shared + alone * np.eye(2),
    )
    assert_allclose(res.llf, wanted, atol=1e-4)
    away = res._fit.point + 0.1  # where the factor's second derivatives count
    differenced = approx_fprime(
        away, lambda at: model._problem.state(at, 5).gradient, centered=True
    )
    assert_allclose(model._problem.state(away, 5).hessian, differenced, rtol=1e-5, atol=1e-5)


def test_it_is_tested_compared_and_saved(trial):
    res = counts("exchangeable(site|gen)", trial).fit(reml=False)
    without = counts("1", trial).fit(reml=False)
    assert_allclose(res.covtest("gen").statistic, 2 * (res.llf - without.llf), rtol=1e-6)
    assert_allclose(pickle.loads(pickle.dumps(res)).blups(), res.blups(), rtol=1e-5)
    shared, alone = variances(res)
    assert_allclose(res.genetic_correlation().estimate, shared / (shared + alone))
    with pytest.raises(ValueError, match="nobound=True does not go with the covariance of 'gen'"):
        res.model.fit("pql", nobound=True)


@pytest.mark.parametrize("name", ["quadrature", "sparse laplace", "pseudo-likelihood", "reml"])
def test_us_and_a_factor_without_intercept_are_one_model(trial, name):
    make, more, options = FITS[name]
    first, second = (
        make(f"{term} {more}", trial).fit(**options) for term in ("us(site|gen)", "(0 + site|gen)")
    )
    assert list(first.params.index) == list(second.params.index)
    assert_allclose(first.params, second.params, rtol=1e-4)
    assert_allclose(first.blups("gen"), second.blups("gen"), rtol=1e-3, atol=1e-6)
    assert_allclose(first.genetic_correlation(), second.genetic_correlation(), rtol=1e-3)
    heritabilities = [res.heritability(genetic="gen").to_frame() for res in (first, second)]
    assert_allclose(*heritabilities, rtol=1e-3)
    assert list(heritabilities[0].index) == ["east", "west"]


def test_its_ratios_are_by_level_and_so_are_those_of_numbered_traits(trial):
    numbered = trial.assign(site=trial.site.map({"east": 1, "west": 2}))
    for term, data in [("exchangeable(site|gen)", trial), ("us(C(site)|gen)", numbered)]:
        assert len(LinearMixed(f"y ~ C(site) + {term}", data).fit().heritability().estimate) == 2


@pytest.mark.parametrize("seed", range(8))
def test_limits_of_a_correlation_are_where_the_profile_has_fallen(seed):
    rng = np.random.default_rng(seed)
    gen, trait = np.arange(20).repeat(6), np.tile([0, 1], 60)
    effects = rng.multivariate_normal([0, 0], [[1, -0.6], [-0.6, 1]], 20)
    y = effects[gen, trait] + rng.normal(0, 0.7, gen.size)
    data = pd.DataFrame({"gen": gen, "trait": np.array(["a", "b"])[trait], "y": y})
    res = LinearMixed("y ~ trait + us(trait|gen)", data).fit()

    def deviance(logs, r):
        deviations = np.exp(logs[trait])
        genetic = np.where(trait[:, None] == trait, 1, r) * np.outer(deviations, deviations)
        v = (gen[:, None] == gen) * genetic + np.exp(logs[2]) * np.eye(gen.size)
        return 2 * (res.llf - oracle.gaussian(y, res.model.exog, v, True)[0])

    lower, upper = res.genetic_correlation().iloc[0][["lower", "upper"]]
    assert -1 <= lower < upper
    assert_allclose(optimize.minimize(deviance, np.zeros(3), (upper,)).fun, 3.84146, atol=1e-3)


def test_limits_of_a_correlation_of_counts_are_those_of_a_plain_search(trial):
    model = counts("us(site|gen)", trial)
    res = model.fit(reml=False)

    def deviance(free, r):
        first, second = np.exp(free[2:])
        params = [*free[:2], first**2, r * first * second, second**2]
        return 2 * (res.llf - model.loglike(params))

    start = [*res.fe_params, -0.7, -0.7]
    for limit in res.genetic_correlation().iloc[0][["lower", "upper"]]:
        lowest = optimize.minimize(deviance, start, (limit,), options={"eps": 1e-5}, tol=1e-3).fun
        assert_allclose(lowest, 3.84146, atol=1e-3)
