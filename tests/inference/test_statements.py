"""ESTIMATE, CONTRAST, COVTEST, PREDICT, EMPIRICAL, degrees of freedom and profiles."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from statsmodels.tools.numdiff import approx_fprime

from sm_combined import (
    BinomialBetaNormal,
    LinearMixed,
    NotEstimableError,
    Pedigree,
    PoissonGammaNormal,
    WeibullGammaNormal,
    datasets,
)


@pytest.fixture(scope="module")
def pumps():
    """Failures of ten pumps and their thousands of hours (Gaver and O'Muircheartaigh 1987)."""
    hours = [94.32, 15.72, 62.88, 125.76, 5.24, 31.44, 1.048, 1.048, 2.096, 10.48]
    data = {"y": [5, 1, 5, 14, 3, 19, 1, 1, 4, 22], "use": list("abaababbbb"), "pump": range(10)}
    data = pd.DataFrame(data | {"t": np.log(hours) - 2.45649})
    model = PoissonGammaNormal("y ~ 0 + use + use:t + (1|pump)", data, overdispersion=False)
    return model.fit(n_points="nlmixed", start_params=np.ones(5))


def test_nlmixeds_rule_gives_the_sas_example(pumps):
    assert pumps.n_points == 5
    assert_allclose(-pumps.model.loglike(np.ones(5)), 32.861461, atol=1e-6)  # as SAS prints it


def test_nlmixeds_rule_needs_a_likelihood(counts):
    with pytest.raises(ValueError, match="n_points goes with quadrature"):
        PoissonGammaNormal("y ~ (1|g)", counts).fit("pql", n_points="nlmixed")


def test_estimate_is_the_delta_method_in_every_spelling(counts):
    res = PoissonGammaNormal("y ~ x + f + (x|g)", counts).fit()
    p, cov = res.params, res.cov_params()
    names = ["cov(g, Intercept, x)", "var(g)", "var(g, x)"]
    r = p[names[0]] / np.sqrt(p[names[1]] * p[names[2]])
    slope = r * np.array([1, -0.5, -0.5]) / p[names]
    expected = [r, np.sqrt(slope @ cov.loc[names, names] @ slope), 28]
    for function in (
        "cov(g, Intercept, x) / sqrt(var(g) * var(g, x))",
        lambda q: q[names[0]] / (q[names[1]] * q[names[2]]) ** 0.5,
    ):
        assert_allclose(res.estimate(function).iloc[0, :3], expected, rtol=1e-6)
    test = res.t_test("f[T.b] - f[T.c]")
    forms = {"text": "f[T.b] - f[T.c]", "named": {"f[T.b]": 1, "f[T.c]": -1}, "row": [0, 1, -1, 0]}
    table = res.estimate(forms)
    assert list(table.index) == list(forms)
    assert_allclose(table[["se", "p"]], [[test.sd.item(), test.pvalue.item()]] * 3, rtol=1e-6)
    assert_allclose(res.estimate("gamma_shape").se, res.bse["gamma_variance"] * res.gamma_shape**2)
    with pytest.raises(ValueError, match="'slope' is no parameter"):
        res.estimate("x / slope")


def test_contrast_is_the_f_test_and_skips_what_is_implied(counts):
    res = PoissonGammaNormal("y ~ x + f + (1|g)", counts).fit(df="subjects")
    test = res.f_test("f[T.b] = 0, f[T.c] = 0")
    given = {"a": "f[T.b], f[T.c]", "b": "f[T.b] = f[T.c] = 0, f[T.c]", "c": np.eye(4)[1:3]}
    assert_allclose(res.contrast(given), [[2, 29, test.fvalue, test.pvalue]] * 3, rtol=1e-6)
    assert res.contrast("x = 0.3", df=7).den_df.item() == 7


def test_covtest_is_the_comparison_with_the_smaller_model(counts):
    def fit(random, **options):
        return PoissonGammaNormal(f"y ~ x{random}", counts, **options).fit()

    res = fit(" + (x|g)")
    nulls = {
        "gamma_variance": fit(" + (x|g)", overdispersion=False),
        "var(g, x)": fit(" + (1|g)"),
        "var(g)": fit(" + (0 + x|g)"),
        "diagg": fit(" + (x||g)"),
        "ZeroG": fit(""),
    }
    for name, null in nulls.items():
        found, expected = res.covtest(name).iloc[0], res.compare(null).tests.iloc[0]
        assert found.distribution == expected.distribution
        assert_allclose([found.statistic, found.p], [expected.statistic, expected.p], rtol=1e-3)
    assert list(res.covtest().index) == ["gamma_variance", "g", "var(g, x)"]
    assert res.covtest(["gamma_variance", "g"]).df.item() == 4
    with pytest.raises(ValueError, match="'h'"):
        res.covtest("h")


def test_covtest_of_the_rats_and_of_a_value(rats):
    res = WeibullGammaNormal(
        "Surv(time, tumor) ~ rx + (1|litter)", rats, overdispersion=False
    ).fit()
    assert_allclose(res.covtest().iloc[0][["statistic", "p"]].tolist(), [1.47, 0.112], atol=5e-3)
    exponential = res.compare().tests.loc["E-N vs W-N"]
    assert_allclose(res.covtest({"weibull_shape": 1}).statistic, exponential.statistic, rtol=1e-4)
    assert_allclose(res.covtest({"var(litter)": 0}).p, res.covtest().p, rtol=1e-10)


def test_covtest_of_linear_models(trial):
    formula = "height ~ x + (1|gen) + (1|block)"
    res = LinearMixed(formula, trial, dispersion="~ site").fit()
    equal = LinearMixed(formula, trial).fit()
    test = res.covtest("homogeneity").iloc[0]
    assert test.distribution == "chi2(1)"
    assert_allclose(test.statistic, 2 * (res.llf - equal.llf))
    assert (
        LinearMixed(formula, trial).fit(nobound=True).covtest("block").distribution.item()
        == "chi2(1)"
    )


def test_a_variance_at_zero_has_p_1_and_no_wald_test(maize):
    res = PoissonGammaNormal("ntb ~ 1 + (1|genotype)", maize).fit()
    assert res.covtest("gamma_variance").p.item() == 1
    assert np.isnan(res.t_test("gamma_variance = 0").pvalue)
    for test in (res.f_test, res.contrast):
        with pytest.raises(NotEstimableError, match="covtest"):
            test("gamma_variance = 0")


def brute_profile(res, position, value):
    """Twice the fall in log-likelihood, by a general optimiser on the model's own function."""
    params, bse = res.params.to_numpy(), res.bse.fillna(0.1).to_numpy()
    others = np.arange(params.size) != position

    def fall(z):
        moved = np.where(others, params + bse * np.insert(z, position, 0), value)
        moved[res.k_fe :] = abs(moved[res.k_fe :])
        return 2 * (res.llf - res.model.loglike(moved))

    return optimize.minimize(fall, np.full(params.size - 1, 0.01), method="SLSQP", tol=1e-9).fun


def test_profile_limits_are_where_the_deviance_is_critical():
    formula = "Surv(time, status) ~ sex + (1|patient)"
    res = WeibullGammaNormal(formula, datasets.load_kidney(), overdispersion=False).fit(
        n_points=15, reml=False
    )
    limits = res.conf_int(0.1, method="profile").to_numpy()
    for (position, _), value in np.ndenumerate(limits):
        deviance = brute_profile(res, position, value)
        assert deviance < 2.7055 if value == 0 else abs(deviance - 2.7055) < 2e-3


def test_profiles_of_a_boundary_and_of_functions(maize):
    res = PoissonGammaNormal("ntb ~ 1 + (1|genotype)", maize).fit()
    limits = res.profile().conf_int()
    assert limits.lower["gamma_variance"] == 0
    assert_allclose(brute_profile(res, 1, limits.upper["gamma_variance"]), 3.8415, atol=2e-3)
    functions = res.profile(
        ["exp(Intercept)", "sqrt(var(genotype))", "2 * gamma_variance"]
    ).conf_int()
    expected = [np.exp(limits.iloc[0]), np.sqrt(limits.iloc[2]), 2 * limits.iloc[1]]
    assert_allclose(functions, expected, rtol=2e-4, atol=1e-7)
    curve = res.profile("Intercept").to_frame()
    assert_allclose(brute_profile(res, 0, curve.value.iloc[2]), curve.deviance.iloc[2], atol=1e-3)


def test_predictions_of_new_combinations_are_hendersons(trial):
    res = LinearMixed("height ~ x + (x|gen) + (1|block)", trial).fit()
    new = pd.DataFrame({"x": [0.5, np.nan, -2], "gen": [3, 4, 5], "block": [1, 1, 4]})
    found = res.get_prediction(new).summary_frame()
    assert found.iloc[1].isna().all()
    for row in (0, 2):
        exact = res.predictable(new.loc[[row]], space="narrow").iloc[0]
        assert_allclose(found.loc[row, ["mean", "mean_se"]], exact[["estimate", "se"]], rtol=1e-6)
    assert_allclose(res.get_prediction().se[:5], res.get_prediction(trial[:5]).se, rtol=1e-6)
    width = stats.t.isf(0.025, 298) * np.sqrt(found.mean_se**2 + res.scale)
    assert_allclose(found.obs_ci_upper - found["mean"], width)


@pytest.mark.parametrize("random", ["(1|gen)", "(1|gen) + (1|block)", "(1|block/plot)"])
def test_prediction_errors_are_booth_and_hoberts(trial, random):
    res = PoissonGammaNormal(f"y ~ x + {random}", trial, overdispersion=False).fit("laplace")
    terms = res._fit.design.terms
    z = np.hstack([np.eye(len(term.levels))[term.codes] for term in terms])

    def conditional(params):
        prior = np.repeat(1 / params[2:], [len(term.levels) for term in terms])
        fixed, u = res.model.exog @ params[:2], np.zeros(prior.size)
        for _ in range(40):
            mean = np.exp(fixed + z @ u)
            precision = z.T * mean @ z + np.diag(prior)
            u += np.linalg.solve(precision, z.T @ (trial.y - mean) - prior * u).clip(-1, 1)
        return np.log(mean), np.linalg.inv(precision)

    eta, spread = conditional(res.params.to_numpy())
    slopes = approx_fprime(res.params.to_numpy(), lambda p: conditional(p)[0], centered=True)
    se = np.sqrt(np.diag(z @ spread @ z.T + slopes @ res.cov_params().to_numpy() @ slopes.T))
    for rows in (None, trial):
        assert_allclose(res.get_prediction(rows, which="linear").se, se, rtol=1e-5)
        assert_allclose(res.get_prediction(rows).se, np.exp(eta) * se, rtol=1e-5)


def test_population_predictions_count_the_variance(times):
    res = WeibullGammaNormal("Surv(time, status) ~ x + (1|g)", times).fit()
    found = res.get_prediction({"x": 1}, which="survival", times=2, effects="typical")
    hazard = "exp(Intercept + x) * 2 ** weibull_shape"
    exact = res.estimate(f"(1 + gamma_variance * {hazard}) ** -gamma_shape").iloc[0]
    assert_allclose([found.predicted[0], found.se[0]], exact[:2], rtol=1e-6)
    lower, upper = res.get_prediction(times[:9], effects="population").conf_int().T
    mean = res.predict(times[:9], effects="population")
    assert_allclose(np.sqrt(lower * upper), mean)


def test_the_sandwich_of_a_likelihood(counts):
    model = PoissonGammaNormal("y ~ x + (1|g)", counts)
    res, robust = model.fit(), model.fit(cov_type="sandwich")
    scores = approx_fprime(res.params.to_numpy(), res.model.loglikeobs, centered=True)
    half = res.cov_params().to_numpy() @ scores.T
    assert_allclose(robust.cov_params(), half @ half.T, rtol=1e-4)
    assert robust.icc().se != res.icc().se
    again = pickle.loads(pickle.dumps(robust))
    assert (again.cov_type, again.icc().se) == ("sandwich", pytest.approx(robust.icc().se))
    assert "Sandwich, 30 clusters" in str(again.summary())


def test_the_sandwich_of_nested_terms(trial):
    formula = "y ~ x + (1|gen/plot)"
    res = PoissonGammaNormal(formula, trial, overdispersion=False).fit(
        n_points=9, cov_type="sandwich", reml=False
    )
    plain = PoissonGammaNormal(formula, trial, overdispersion=False).fit(n_points=9, reml=False)
    scores = []
    for gen in range(25):  # each family's score, as what the others lack
        rest = PoissonGammaNormal(formula, trial[trial.gen != gen], overdispersion=False)
        scores.append(-rest.score(plain.params))
    half = plain.cov_params().to_numpy() @ np.transpose(scores)
    assert_allclose(res.bse, np.sqrt(np.diag(half @ half.T)), rtol=2e-3)


def test_the_sandwich_of_a_linear_model(trial):
    res = LinearMixed("height ~ x + (1|gen)", trial).fit(cov_type="empirical")
    x, same = res.model.exog, np.equal.outer(trial.gen.to_numpy(), trial.gen.to_numpy())
    weights = np.linalg.inv(res.cov_re.iloc[0, 0] * same + res.scale * np.eye(300))
    errors, bread = (
        trial.height - x @ res.fe_params,
        np.linalg.inv(x.T @ weights @ x) @ x.T @ weights,
    )
    assert_allclose(
        res.cov_params().iloc[:2, :2], bread @ (np.outer(errors, errors) * same) @ bread.T, 1e-6
    )
    assert (res.fixed_effects().df == 24).all()


def test_there_is_no_sandwich_without_independent_subjects(trial, herd):
    with pytest.raises(NotEstimableError, match="independent clusters"):
        PoissonGammaNormal("y ~ (1|gen) + (1|block)", trial).fit(cov_type="sandwich")
    related = {"animal": Pedigree(herd.frame)}
    with pytest.raises(NotEstimableError, match="'animal'"):
        LinearMixed("weight ~ (1|animal)", herd.records, relationships=related).fit(cov_type="HC0")


def test_degrees_of_freedom_by_each_rule():
    data = datasets.load_epilepsy().eval("bad = seizures > 4")
    model = BinomialBetaNormal("bad ~ treatment + C(visit) + (1|patient)", data)
    rules = {
        "between-within": [57, 174],
        "residual": [231, 231],
        "subjects": [58, 58],
        12: [12, 12],
    }
    for rule, expected in rules.items():
        res = pickle.loads(pickle.dumps(model.fit(df=rule)))
        assert res.type3().den_df.tolist() == model.fit().type3(df=rule).den_df.tolist() == expected
        assert_allclose(res.pvalues.iloc[1], 2 * stats.t.sf(abs(res.tvalues.iloc[1]), expected[0]))
    with pytest.raises(ValueError, match="LinearMixed"):
        model.fit(df="satterthwaite")


def test_a_treatment_is_tested_against_its_plots_however_they_are_named():
    rng, plot = np.random.default_rng(0), np.arange(120) // 10
    data = pd.DataFrame({"plot": plot, "block": plot // 3, "trt": np.array(list("abc"))[plot % 3]})
    data["y"] = rng.poisson(np.exp(rng.normal(2, 0.3, 12)[plot]))
    named, plain = (
        PoissonGammaNormal(f"y ~ trt + {random}", data, overdispersion=False).fit()
        for random in ("(1|block/trt)", "(1|block) + (1|plot)")
    )
    assert_allclose([named.type3().den_df.item(), plain.type3().den_df.item()], 6)
    assert plain.type3(df="containment").den_df.item() == 108
