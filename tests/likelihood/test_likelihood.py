import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

from sm_combined import (
    ExponentialGammaNormal,
    IntegrationWarning,
    PoissonGammaNormal,
    WeibullGammaNormal,
)
from sm_combined.estimation import points
from sm_combined.likelihood.rules import gauss_hermite

CENSORED = "Surv(lower, upper, type='interval2', entry=entry)"


def differences(function, params, step=1e-5):
    moves = step * np.eye(len(params))
    return np.array([function(params + h) - function(params - h) for h in moves]) / (2 * step)


@pytest.mark.parametrize("n_points", [1, 2, 5])
@pytest.mark.parametrize("random", ["", "+ (1|g)", "+ (x|g)", "+ (x||g)"])
@pytest.mark.parametrize("overdispersion", [True, False])
@pytest.mark.parametrize("cls", [PoissonGammaNormal, WeibullGammaNormal, ExponentialGammaNormal])
def test_derivatives_are_those_of_the_rule(counts, times, cls, overdispersion, random, n_points):
    response, data = ("y", counts) if cls is PoissonGammaNormal else (CENSORED, times)
    model = cls(f"{response} ~ x {random}", data, overdispersion=overdispersion)
    model = model.fit(n_points=n_points).model
    away = {"cov": 0.05, "var": 0.4, "gam": 0.3, "wei": 1.6}
    params = np.array([away.get(name[:3], 0.1) for name in model.data.param_names])
    assert_allclose(model.score(params), differences(model.loglike, params), 1e-6, 1e-5)
    assert_allclose(model.hessian(params), differences(model.score, params), 1e-6, 1e-5)
    assert_allclose(model.score_obs(params), differences(model.loglikeobs, params).T, 1e-6, 1e-5)


def test_derivatives_with_three_correlated_effects(counts):
    model = PoissonGammaNormal("y ~ 1 + (0 + f|g)", counts).fit(n_points=3).model
    params = np.array([1.5, 0.3, 0.5, 0.2, 0.4, 0.1, 0.15, 0.6])
    assert_allclose(model.score(params), differences(model.loglike, params), 1e-6, 1e-5)
    assert_allclose(model.hessian(params), differences(model.score, params), 1e-6, 1e-5)


def test_the_score_at_a_zero_variance_is_the_one_sided_limit(counts):
    model = PoissonGammaNormal("y ~ 1 + (1|g)", counts, overdispersion=False)
    groups = counts.assign(mean=np.exp(1.7)).groupby("g")[["y", "mean"]].sum()
    closed_form = ((groups.y - groups["mean"]) ** 2 - groups["mean"]).sum() / 2
    assert_allclose(model.score([1.7, 0.0])[1], closed_form, rtol=1e-6)


@pytest.mark.parametrize("overdispersion", [True, False])
def test_censoring_and_entry_with_random_parts_match_brute_force(times, overdispersion):
    res = WeibullGammaNormal(f"{CENSORED} ~ x + (1|g)", times, overdispersion=overdispersion).fit()
    ends = (times.lower, times.upper, times.entry)
    density = oracle.time_density(*ends, res.weibull_shape, res.gamma_variance)
    eta = res.model.exog @ res.fe_params.to_numpy()
    integral = oracle.random_intercept(density, eta, times.g, res.params["var(g)"])
    assert abs(res.llf - integral) < 1e-4


def test_random_slopes_match_brute_force(counts):
    res = PoissonGammaNormal("y ~ x + (x|g)", counts, exposure="n").fit(reml=False)
    density = oracle.count_density(counts.y, res.gamma_variance)
    eta = res.model.exog @ res.fe_params.to_numpy() + np.log(counts.n.to_numpy())
    groups = counts.g.to_numpy(str)
    assert (
        abs(res.llf - oracle.two_effects(density, eta, groups, res.model.exog, res.cov_re)) < 1e-4
    )


@pytest.mark.parametrize("n_points", [1, 2, 3])
def test_a_fixed_rule_is_the_textbook_one(counts, n_points):
    res = PoissonGammaNormal("y ~ 1 + (1|g)", counts, overdispersion=False).fit(
        n_points=n_points, reml=False
    )
    level, variance = res.params
    nodes, weights = np.polynomial.hermite.hermgauss(n_points)
    total = 0.0
    for _, y in counts.groupby("g").y:
        slope = lambda b, y=y: y.sum() - len(y) * np.exp(level + b) - b / variance  # noqa: E731
        mode = optimize.brentq(slope, -9, 9, xtol=1e-14)
        width = np.sqrt(2 / (len(y) * np.exp(level + mode) + 1 / variance))
        b = mode + width * nodes
        height = stats.poisson.logpmf(y.to_numpy()[:, None], np.exp(level + b)).sum(axis=0)
        height += stats.norm.logpdf(b, scale=np.sqrt(variance)) + nodes**2
        total += special.logsumexp(height, b=width * weights)
    assert_allclose(res.llf, total, atol=1e-8)
    assert abs(res.model.score(res.params)).max() < 1e-4
    assert_allclose(res.model.loglike(res.params), total, atol=1e-8)


@pytest.mark.parametrize("n_points", [7, 151, 2591])
def test_long_rules_integrate_a_wide_normal(n_points):
    nodes, log_weights = gauss_hermite(n_points, 1)
    sd = {7: 1.0, 151: 2.5, 2591: 11.0}[n_points]  # the last reaches past SciPy's underflow
    assert_allclose(np.exp(log_weights - (nodes[1] / sd) ** 2 / 2).sum(), sd, rtol=1e-10)


def test_large_data_in_many_blocks_match_brute_force():
    rng = np.random.default_rng(0)
    g, x = rng.integers(0, 300, 20_000), rng.normal(size=20_000)
    y = rng.poisson(np.exp(x / 3 + rng.normal(size=300)[g]) * rng.gamma(2, 0.5, g.size))
    res = PoissonGammaNormal(y, np.column_stack([np.ones(g.size), x]), groups=g).fit()
    density, eta = oracle.count_density(y, res.gamma_variance), res.model.exog @ res.fe_params
    integral = oracle.random_intercept(density, eta, g, res.params[-1], points=60)
    assert abs(res.llf - integral) < 1e-8 * abs(res.llf)


def test_parameters_out_of_range_have_no_likelihood(counts):
    model = PoissonGammaNormal("y ~ 1 + (x|g)", counts)
    for params in ([1, -0.1, 1, 0, 1], [1, 0.1, -1, 0, 1], [1, 0.1, 1, 2, 1], [1, 0.1, 0, 0.5, 1]):
        assert model.loglike(params) == -np.inf


def test_auto_warns_when_its_budget_stops_it_and_quad_goes_on(counts, monkeypatch):
    monkeypatch.setattr(points, "_SENSIBLE", 240 * 9)
    monkeypatch.setattr(points, "_CHEAP", 100)
    model = PoissonGammaNormal("y ~ x + (x|g)", counts)
    with pytest.warns(IntegrationWarning, match='method="quad"'):
        assert model.fit().n_points == 3
    assert model.fit(method="quad").integration_error < 1e-4


def test_a_rule_too_large_for_memory_is_refused(counts):
    with pytest.raises(ValueError, match="rows times nodes"):
        PoissonGammaNormal("y ~ x + (0 + f|g)", counts).fit(n_points=500)


@pytest.mark.parametrize("random", ["(1|g)", "(1|g/h)"])
def test_the_number_of_threads_changes_no_digit(random, monkeypatch):
    rng = np.random.default_rng(0)
    data = {"g": rng.integers(0, 300, 20_000), "h": rng.integers(0, 3, 20_000)}
    data["y"] = rng.poisson(np.exp(rng.normal(1, 0.5, (300, 3))[data["g"], data["h"]]))
    monkeypatch.setattr("sm_combined.likelihood.grouped._THREADED_CELLS", 0)
    fits = []
    for threads in (1, 3):
        monkeypatch.setattr("sm_combined.parallel.thread_count", lambda count=threads: count)
        fits.append(PoissonGammaNormal(f"y ~ {random}", data).fit(n_points=3))
    assert fits[0].llf == fits[1].llf
    assert fits[0].cov_params().equals(fits[1].cov_params())
