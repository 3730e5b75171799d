import pickle

import negative_components
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sm_combined import (
    DataError,
    ExponentialGammaNormal,
    NotEstimableError,
    PoissonGammaNormal,
    WeibullGammaNormal,
    closed_form,
)


def sample_moments(y, size):
    """The mean, variance and intraclass correlation of equal groups, in order."""
    deviations = np.reshape(y - np.mean(y), (-1, size))
    pairs = (deviations.sum(axis=1) ** 2 - (deviations**2).sum(axis=1)).mean() / (size * (size - 1))
    return np.mean(y), np.var(y), pairs / np.var(y)


@pytest.mark.parametrize(
    "case", ["underdispersed, negative ICC", "kernel rows", "overdispersed, positive ICC"]
)
def test_equal_groups_give_the_closed_form(case):
    res = negative_components.draw(case, 0).fit("moments")
    m, v, r = sample_moments(res.model.endog, 10)
    q = m**2 + r * v
    wanted = [np.log(m**2 / np.sqrt(q)), (v - m - r * v) / q, np.log(1 + r * v / m**2)]
    assert_allclose(res.params, wanted, atol=1e-9)
    assert_allclose(float(res.icc()), r)
    intercept, genetic, gamma = closed_form.invert_counts(m, v, r)
    assert_allclose([intercept, gamma, genetic], wanted)


def test_the_equations_hold_with_covariates_nesting_and_unequal_groups(trial):
    res = PoissonGammaNormal("y ~ x + (1|block/plot)", trial, offset=trial.x**2 / 9).fit("moments")
    k, outer, inner = res.params[2:]
    mean = res.predict(effects="population").to_numpy()
    block, plot = (
        np.equal.outer(g, g)
        for g in (trial.block.to_numpy(), (4 * trial.block + trial["plot"]).to_numpy())
    )
    sigma = np.expm1(outer * block + inner * plot) + np.diag(1 / mean + k * np.exp(outer + inner))
    inverse = np.linalg.inv(sigma)
    scaled = inverse @ (trial.y / mean - 1)
    assert_allclose(res.model.exog.T @ scaled, 0, atol=1e-6)
    for part in (np.eye(300), block, plot):
        assert_allclose(scaled @ part @ scaled, np.trace(inverse @ part), rtol=1e-7)


def test_the_jackknife_is_close_to_refitting_without_each_group(counts):
    res = PoissonGammaNormal("y ~ x + (1|g)", counts[5:], exposure="n").fit("moments")
    refits = [
        PoissonGammaNormal("y ~ x + (1|g)", counts[5:].query("g != @g"), exposure="n")
        .fit("moments")
        .params
        for g in counts.g.unique()
    ]
    # One Newton step with the weights held stands in for each refit.
    assert_allclose(res.bse, np.std(refits, axis=0) * np.sqrt(29), rtol=0.15)


@pytest.mark.parametrize("overdispersion", [True, False])
def test_large_samples_recover_counts_and_times(overdispersion):
    rng = np.random.default_rng(0)
    plot = rng.integers(0, 8000, 60_000)
    data = pd.DataFrame({"family": plot // 4, "plot": plot, "x": rng.normal(size=plot.size)})
    eta = 1 + 0.3 * data.x + rng.normal(0, 0.4, 2000)[plot // 4] + rng.normal(0, 0.3, 8000)[plot]
    rate = np.exp(eta) * (rng.gamma(10, 0.1, plot.size) if overdispersion else 1)
    data["y"], data["t"] = rng.poisson(rate), rng.exponential(size=plot.size) / rate
    for cls, response in [(PoissonGammaNormal, "y"), (ExponentialGammaNormal, "t")]:
        res = cls(f"{response} ~ x + (1|family/plot)", data, overdispersion=overdispersion).fit(
            "moments"
        )
        truth = [1, 0.3, *[0.1] * overdispersion, 0.16, 0.09]
        assert (abs(res.params - truth) < 3.5 * res.bse).all()
        assert (res.bse < 0.02).all()


def test_times_take_their_shape_from_the_likelihood_and_the_icc_does_not():
    model = negative_components.draw("times, negative ICC", 0)
    res, data = model.fit("moments"), pd.DataFrame({"t": model.endog, "g": np.arange(500) // 10})
    other = ExponentialGammaNormal("t ~ (1|g)", data).fit("moments")
    m, v, r = sample_moments(model.endog, 10)
    assert_allclose(res.weibull_shape, model.fit(reml=False).weibull_shape, rtol=1e-10)
    assert "it is the likelihood's" in " ".join(str(res.summary()).split())
    assert_allclose([float(res.icc()), float(other.icc())], r)
    assert_allclose(res.icc().to_frame(), other.icc().to_frame(), rtol=1e-4)
    assert_allclose(
        [res.predict(effects="population", which=w)[0] for w in ("mean", "variance")], [m, v]
    )
    with pytest.raises(NotEstimableError, match="moments only"):
        res.predict(effects="typical", which="quantile")
    assert str(pickle.loads(pickle.dumps(res)).summary()) == str(res.summary())


def test_blups_by_moments_are_close_to_the_likelihoods(counts, times):
    for model in (
        PoissonGammaNormal("y ~ x + (1|g)", counts),
        WeibullGammaNormal("t ~ x + (1|g)", times),
    ):
        by_moments, by_likelihood = (model.fit(method).blups() for method in ("moments", "auto"))
        assert np.corrcoef(by_moments.estimate, by_likelihood.estimate)[0, 1] > 0.9
        assert_allclose(by_moments.se.mean(), by_likelihood.se.mean(), rtol=0.2)


def test_intervals_cover():
    case = "underdispersed, positive ICC, unbalanced"
    found = np.array(
        [
            negative_components.estimate(negative_components.draw(case, s), "moments")
            for s in range(150)
        ]
    )
    assert np.mean((found[:, 1] < 0.297) & (found[:, 2] > 0.297)) > 0.89  # 95% less 3 errors


def test_what_moments_cannot_do_is_named(trial, times):
    with pytest.raises(ValueError, match="one random intercept or nested ones"):
        PoissonGammaNormal("y ~ (1|gen) + (1|block)", trial).fit("moments")
    with pytest.raises(DataError, match="needs exact times"):
        WeibullGammaNormal("Surv(time, status) ~ (1|g)", times).fit("moments")


def test_closed_forms_invert_each_other():
    for mean, variance, correlation in [(16, 10, 0.2), (5, 30, -0.05), (16, 16, 0.2)]:
        for moments in (
            closed_form.counts(*closed_form.invert_counts(mean, variance, correlation)),
            closed_form.times(*closed_form.invert_times(mean, variance, correlation, 3.0), 3.0),
        ):
            assert_allclose(
                [moments.mean, moments.variance, moments.icc], [mean, variance, correlation]
            )
    assert_allclose(closed_form.invert_counts(16, 16, 0.2).gamma_variance, -0.2 / 16.2)
    with pytest.raises(NotEstimableError, match="No parameters give these moments"):
        closed_form.invert_counts(1, 20, -0.1)


def test_closed_forms_match_simulation_with_another_term_and_a_negative_gamma_variance():
    # The corrected equation 3.6 of Oliveira (2014); a large simulation gave 0.391.
    assert_allclose(
        closed_form.counts(1, 0.2, 0.25, other_variance=0.3).heritability(), 0.390, atol=6e-4
    )
    # With k < 0 a time has the survival (1 + k t^2)^(-1/k), up to where that is zero.
    t = np.sqrt((np.random.default_rng(0).random(10**6) ** 0.3 - 1) / -0.3)
    moments = closed_form.times(0, 0, -0.3, 2)
    assert_allclose([moments.mean, moments.variance], [t.mean(), t.var()], rtol=4e-3)


def test_rows_without_variance_leave_the_icc_of_the_average_row():
    rng = np.random.default_rng(1)
    g, x = np.repeat(np.arange(49), 10), rng.normal(size=490)
    mean = 13.7 * np.exp(0.3 * x + rng.normal(0, 0.045, 49)[g])
    data = pd.DataFrame({"g": g, "x": x, "y": 2 * np.rint(rng.normal(mean, 0.85) / 2)})
    res = PoissonGammaNormal("y ~ x + (1|g)", data).fit("moments")
    icc, central = res.icc(), res.icc(at={"x": x.mean()})
    assert_allclose([icc.estimate, icc.se], [central.estimate, central.se], rtol=1e-6)
    assert "fitted variance is not positive" in " ".join(res.summary().as_text().split())
    assert np.isnan(res.gamma_shape)
    with pytest.raises(NotEstimableError, match="at="):
        res.icc(at={"x": 3})


@pytest.mark.parametrize("checks", [1, 2])
def test_a_check_variety_is_tested_at_its_level(checks):
    rng, g, rejected = np.random.default_rng(0), np.repeat(np.arange(50), 10), []
    for _ in range(200):
        y = rng.poisson(5 * np.exp(rng.normal(0, 0.4, 50))[g] * rng.gamma(5, 0.2, 500))
        model = PoissonGammaNormal(y, np.column_stack([g >= 0, g < checks]) * 1.0, groups=g)
        rejected.append(model.fit("moments").pvalues[1] < 0.05)
    assert 0.01 < np.mean(rejected) < 0.1


@pytest.mark.parametrize("variances", [(0.1, -0.1), (-0.05, 0)])
def test_the_closed_form_gives_no_impossible_correlation(variances):
    with pytest.raises(NotEstimableError, match="correlation"):
        closed_form.counts(2.79, *variances)
