"""The heritability of means, rankings, the gain from selection, and the plots."""

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

from sm_combined import (
    BinomialBetaNormal,
    DataError,
    LinearMixed,
    NotEstimableError,
    Pedigree,
    PoissonGammaNormal,
    WeibullGammaNormal,
    datasets,
)

matplotlib.use("agg")


def cullis(res, weights, covariances):
    """From dense mixed-model equations; the genetic term is the first."""
    terms, x = res._fit.design.terms, res.model.exog
    w = np.hstack([*(np.eye(len(term.levels))[term.codes] for term in terms), x])
    matrix, start = w.T * weights @ w, 0
    for covariance in covariances:
        own = slice(start, start := start + len(covariance))
        matrix[own, own] += np.linalg.inv(covariance)
    recorded = np.ix_(*[np.flatnonzero(terms[0].sizes)] * 2)

    def of_differences(c):
        return (c.diagonal() + c.diagonal()[:, None] - 2 * c).sum()

    return 1 - of_differences(np.linalg.inv(matrix)[recorded]) / of_differences(
        covariances[0][recorded]
    )


def test_the_heritability_of_means_is_cullis(trial, herd):
    res = LinearMixed("height ~ x + (1|gen) + (1|block)", trial).fit()
    parts = [res.params["var(gen)"] * np.eye(25), res.params["var(block)"] * np.eye(6)]
    assert_allclose(float(res.heritability("gen", "mean")), cullis(res, 1 / res.scale, parts))
    res = PoissonGammaNormal("y ~ x + (1|gen)", trial, overdispersion=False).fit()
    expected = cullis(res, res.fittedvalues.to_numpy(), [res.params["var(gen)"] * np.eye(25)])
    assert_allclose(float(res.heritability(definition="mean")), expected)
    res = LinearMixed(
        "weight ~ x + (1|animal)", herd.records, relationships={"animal": herd.a}
    ).fit()
    expected = cullis(res, 1 / res.scale, [res.params["var(animal)"] * herd.a.to_numpy()])
    assert_allclose(float(res.heritability(definition="mean")), expected)
    with pytest.raises(ValueError, match="whole trial"):
        res.heritability(definition="mean", at={"x": 1})


def test_a_ranking_is_the_prediction_of_the_average_row(counts):
    res = PoissonGammaNormal("y ~ x + (1|g)", counts).fit(df="subjects")
    table, blups = res.ranking(), res.blups()
    rows = {"g": table.index, "x": counts.x.mean()}
    assert_allclose(table.iloc[:, 1:5], res.get_prediction(rows).summary_frame(), rtol=1e-6)
    assert_allclose(
        table[["rank", "blup", "reliability"]],
        blups.loc[table.index, ["rank", "estimate", "reliability"]],
    )
    assert table["rank"].tolist() == list(range(1, 31))
    assert list(res.ranking(best="low").index) == list(table.index[::-1])
    assert (res.blups(ascending=True)["rank"] == 31 - blups["rank"]).all()


def test_a_ranking_averages_over_other_terms_and_follows_the_trait(trial, times, herd):
    res = PoissonGammaNormal("y ~ x + (1|gen) + (1|block)", trial).fit("laplace")
    table = res.ranking("gen", at={"x": 0})
    assert_allclose(
        table.estimate, np.exp(res.params.Intercept + table.blup + res.params["var(block)"] / 2)
    )
    res = WeibullGammaNormal("Surv(time, status) ~ x + (1|g)", times).fit()
    for options in ({}, {"which": "quantile"}, {"which": "survival", "times": 2}):
        assert res.ranking(best="low", **options).estimate.is_monotonic_increasing
    related = {"animal": Pedigree(herd.frame)}
    res = LinearMixed("weight ~ (1|animal) + (1|own)", herd.records, relationships=related).fit()
    assert_allclose(
        res.ranking().reliability.sort_index(), res.blups("animal").reliability.sort_index()
    )
    assert (res.gain(0.5).candidates, res.gain(0.5, among=herd.frame.id).candidates) == (70, 90)
    with pytest.raises(DataError, match="7"):
        res.gain(among=[7])


@pytest.mark.parametrize("best", ["high", "low"])
def test_the_gain_is_that_of_simulated_selection(best):
    rng, data, found = np.random.default_rng(0), pd.DataFrame({"g": np.arange(600) // 4}), []
    for _ in range(60):
        b = rng.normal(0, 0.4, 150)
        data["y"] = rng.poisson(np.exp(1 + b[data.g]) * rng.gamma(5, 0.2, 600))
        res = PoissonGammaNormal("y ~ (1|g)", data).fit()
        kept, gain = res.ranking(best=best).index[:30], res.gain(0.2, best=best)
        on_link, on_trait = (x[kept].mean() - x.mean() for x in (b, np.exp(1 + b)))
        found.append(
            gain[["gain", "gain_link", "breeders_equation"]] - [on_trait, on_link, on_link]
        )
    errors = pd.DataFrame(found)
    assert (abs(errors.mean()) < 3 * errors.sem()).all()


def test_variance_shares_add_up(trial):
    res = PoissonGammaNormal("y ~ (1|gen) + (1|block)", trial).fit("laplace")
    for definition in ("latent", "observed"):
        shares = res.variance_shares(definition)
        assert_allclose(
            [shares.sum(), shares["gen"]], [1, float(res.heritability("gen", definition))]
        )


def on_new_axes(plot, *arguments, **options):
    ax = Figure().subplots()
    assert plot(*arguments, ax=ax, **options) is ax.figure
    ax.figure.draw_without_rendering()
    return ax


def test_plots_draw_the_numbers_of_the_tables(counts):
    res = PoissonGammaNormal("y ~ x + f + (1|g)", counts.assign(g=counts.g + "$\\bad$")).fit()
    assert_allclose(on_new_axes(res.plot_blups).lines[0].get_ydata(), res.ranking().estimate)
    assert_allclose(
        on_new_axes(res.plot_blups, scale="link").lines[0].get_ydata(), res.ranking().blup
    )
    x, y = on_new_axes(res.plot_heritability, "x").lines[0].get_data()
    assert any(np.allclose(y, res.heritability(at={"x": x, "f": f}).estimate) for f in "abc")
    assert_allclose(
        on_new_axes(res.plot_heritability).lines[0].get_ydata()[[0, -1]], res.heritability().range
    )
    assert len(on_new_axes(res.plot_heritability, "f").get_xticklabels()) == 3
    assert_allclose(
        [bar.get_width() for bar in on_new_axes(res.plot_variance_shares).patches],
        res.variance_shares(),
    )
    ax = on_new_axes(res.plot_rootogram, seed=0)
    assert_allclose(
        [sum(bar.get_height() ** 2 for bar in ax.patches), (ax.lines[0].get_ydata() ** 2).sum()],
        240,
    )
    assert_allclose(
        on_new_axes(res.plot_qq, seed=0).lines[1].get_ydata(),
        np.sort(res.quantile_residuals(seed=0)),
    )
    assert on_new_axes(res.plot_qq, "g").lines[1].get_ydata().size == 30
    assert_allclose(
        [line.get_xdata()[0] for line in on_new_axes(res.plot_profile).lines[2:]],
        res.conf_int(method="profile").iloc[-1],
    )
    assert isinstance(res.plot_variance_shares(), Figure)
    with pytest.raises(NotEstimableError, match="times"):
        res.plot_survival()


def test_fitted_survival_lies_on_the_kaplan_meier_steps(times):
    from statsmodels.duration.survfunc import SurvfuncRight

    res = WeibullGammaNormal("Surv(time, status) ~ x + (1|g)", times).fit()
    fitted, steps = on_new_axes(res.plot_survival).lines[:2]
    expected = SurvfuncRight(times.time, times.status)
    assert_allclose(steps.get_ydata()[1:-1], expected.surv_prob)
    assert_allclose(
        np.interp(expected.surv_times, *fitted.get_data()), expected.surv_prob, atol=0.06
    )
    res = WeibullGammaNormal("Surv(time, status) ~ sex + (1|patient)", datasets.load_kidney()).fit()
    assert len(on_new_axes(res.plot_survival, "sex").lines) == 5


def test_plots_of_proportions_and_of_a_variance_at_zero():
    seeds = datasets.load_orobanche().assign(rack=lambda data: data.index % 5)
    res = BinomialBetaNormal(
        "cbind(germinated, seeds - germinated) ~ extract + (1|rack)", seeds
    ).fit()
    assert "var(rack)" in res.at_boundary
    for name in ("blups", "heritability", "variance_shares", "rootogram", "qq", "profile"):
        assert on_new_axes(getattr(res, f"plot_{name}")).has_data()


def test_the_best_genotypes_are_no_less_reliable_than_the_others():
    formula = "Surv(time, status) ~ sex + (1|patient)"
    res = WeibullGammaNormal(formula, datasets.load_kidney(), overdispersion=False).fit()
    reliabilities = res.blups().reliability
    assert reliabilities.min() > 0
    assert_allclose(reliabilities.mean(), float(res.heritability(definition="mean")), atol=0.03)


def test_requests_that_would_mislead_are_refused(herd):
    related = {"animal": Pedigree(herd.frame)}
    res = LinearMixed(
        "weight ~ x + (1|animal) + (1|own)", herd.records, relationships=related
    ).fit()
    with pytest.raises(ValueError, match="additive one already"):
        res.heritability(design="half_sib")
    with pytest.raises(ValueError, match="'typo'"):
        res.ranking(at={"x": 1, "typo": 2})
    with pytest.raises(ValueError, match="It takes 39"):
        res.diagnose(19)


def test_survival_can_be_drawn_by_family(times):
    res = WeibullGammaNormal("Surv(time, status) ~ (1|g)", times[:50], overdispersion=False).fit()
    line = on_new_axes(res.plot_survival, "g").lines[4]
    assert_allclose(
        line.get_ydata(), res.predict({"g": 2}, which="survival", times=line.get_xdata()).iloc[0]
    )
    assert len(on_new_axes(res.plot_survival, times.x[:50] > 0).lines) == 5
