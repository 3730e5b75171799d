"""The bootstrap, limits of ratios, diagnostics, many fits, and their workers."""

import pickle

import joblib
import numpy as np
import pandas as pd
import pytest
import synthetic
from numpy.testing import assert_allclose
from scipy import optimize, stats

from sm_combined import (
    BinomialBetaNormal,
    FormulaError,
    LinearMixed,
    NotEstimableError,
    Pedigree,
    PoissonGammaNormal,
    WeibullGammaNormal,
    datasets,
    fit_many,
    parallel,
)
from sm_combined.families.censoring import empirical_survival
from sm_combined.families.times import Times


@pytest.fixture
def res(counts):
    return PoissonGammaNormal("y ~ x + (1|g)", counts, exposure="n").fit()


def test_a_refit_is_a_fit_to_a_simulation(res, counts):
    boot = res.bootstrap(40, seed=3)
    rng = np.random.default_rng(np.random.SeedSequence(3, spawn_key=(7,)))
    again = PoissonGammaNormal(
        "y ~ x + (1|g)", counts.assign(y=res.simulate(seed=rng)), exposure="n"
    )
    assert_allclose(boot.params.loc[7], again.fit().params, rtol=1e-4)
    mean, std, params = boot
    assert_allclose(std, res.bse, rtol=0.4)  # 3.5 standard errors of 40 refits
    assert_allclose(mean, params.mean())


def test_workers_and_a_dask_cluster_give_the_same_answers(res, counts):
    from distributed import Client, LocalCluster

    def work(**options):
        many = fit_many(PoissonGammaNormal, "~ (1|g)", counts, ["y", "n"], by="f", **options)
        return res.bootstrap(12, seed=1, **options).params, res.profile(**options).conf_int(), many

    alone, together = work(), work(n_jobs=2)
    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        LocalCluster(n_workers=2, **local) as cluster,
        Client(cluster),
        joblib.parallel_config("dask"),
    ):
        remote = work(n_jobs=-1)
    for expected, *others in zip(alone, together, remote, strict=True):
        for other in others:
            pd.testing.assert_frame_equal(other, expected, rtol=1e-6)


def test_long_work_shows_a_bar(res, capsys, monkeypatch):
    res.bootstrap(2, seed=1, progress=False)
    monkeypatch.setattr(parallel, "_PATIENCE", 0)
    assert not capsys.readouterr().err
    res.bootstrap(3, seed=1)
    assert "3/3" in capsys.readouterr().err


def test_boundary_refits_are_kept_and_failures_are_shown():
    rng = np.random.default_rng(2)
    data = pd.DataFrame(
        {"g": np.arange(60) // 5, "rare": np.arange(60) < 3, "y": rng.poisson(1.5, 60)}
    )
    data.loc[:2, "y"] = [1, 0, 0]
    res = PoissonGammaNormal("y ~ rare + (1|g)", data, overdispersion=False).fit()
    ratio = res.icc(ci="bootstrap", nrep=80, seed=1)
    boot = ratio.bootstrap
    assert 15 < boot.n_failed < 45  # the three rows are all zero with probability exp(-1)
    assert len(boot.params) == 80 - boot.n_failed
    assert boot.n_boundary == (boot.params["var(g)"] == 0).sum() > 5
    assert f"{boot.n_failed} of 80 refits failed" in " ".join(str(ratio).split())
    assert "rare" in boot.failures.iloc[0]


@pytest.mark.parametrize("reml", [True, False])
def test_default_limits_are_exact_for_balanced_measurements(maize, reml):
    res = LinearMixed("ntb ~ 1 + (1|genotype)", maize).fit(reml=reml)
    f = stats.f_oneway(*(group.ntb for _, group in maize.groupby("genotype"))).statistic
    ends = f / stats.f.ppf([0.975, 0.025], 48, 441)
    assert_allclose(res.icc().conf_int(), (ends - 1) / (ends + 9), rtol=1e-4)
    assert_allclose(res.heritability(definition="mean").conf_int(), 1 - 1 / ends, rtol=1e-4)


def test_profile_limits_of_a_ratio_are_a_constrained_maximum(counts):
    res = PoissonGammaNormal("y ~ 1 + (1|g)", counts).fit(n_points=9, reml=False)

    def icc(p):
        return np.expm1(p[2]) / (np.exp(-p[0] - p[2] / 2) + (1 + p[1]) * np.exp(p[2]) - 1)

    for limit in res.icc(ci="profile").conf_int():
        held = {"type": "eq", "fun": lambda p, limit=limit: icc(p) - limit}
        best = optimize.minimize(
            res.model.nloglike, res.params, bounds=[(0.01, 9)] * 3, constraints=held, tol=1e-10
        )
        assert_allclose(2 * (res.llf + best.fun), 3.8415, atol=2e-3)


def models(times, trial, herd):
    related = {"animal": Pedigree(herd.frame)}
    yield WeibullGammaNormal("Surv(lower, upper, type='interval2') ~ x + (1|g)", times[:200])
    yield BinomialBetaNormal("cbind(y, 40 - y) ~ (1|gen)", trial.assign(y=trial.y.clip(0, 40)))
    yield LinearMixed("weight ~ x + (1|animal)", herd.records, relationships=related)
    yield PoissonGammaNormal("y ~ (1|gen) + (1|block)", trial, overdispersion=False)


@pytest.mark.parametrize("number", range(4))
def test_the_three_kinds_of_limits_agree_roughly_in_every_family(number, times, trial, herd):
    model = list(models(times, trial, herd))[number]
    res = model.fit() if number < 3 else model.fit("laplace")
    boot, genetic = res.bootstrap(60, seed=0), res._fit.design.terms[0].name
    for definition in ("narrow", "latent", "mean"):
        ratios = [res.heritability(genetic, definition, ci=ci) for ci in ("delta", "profile", boot)]
        limits, se = np.array([ratio.conf_int() for ratio in ratios]), ratios[0].se
        assert (limits[:, 0] < float(ratios[0])).all() and (limits[:, 1] > float(ratios[0])).all()
        assert (abs(limits - limits[1]) < 1.6 * se).all(), definition
    loaded = pickle.loads(pickle.dumps(ratios[2]))
    assert_allclose(loaded.conf_int(), ratios[2].conf_int(), rtol=1e-10)  # rounding alone


@pytest.mark.parametrize("ci", ["delta", "profile", "bootstrap"])
@pytest.mark.parametrize("definition", ["combined", "mean"])
def test_an_estimate_at_zero_has_a_useful_upper_limit(ci, definition):
    data = pd.DataFrame(
        {"g": np.arange(200) // 10, "y": np.tile([2, 9, 4, 5, 0, 7, 3, 5, 6, 4], 20)}
    )
    data["y"] += np.random.default_rng(0).poisson(1, 200)
    ratio = (
        PoissonGammaNormal("y ~ (1|g)", data)
        .fit()
        .heritability(None, definition, ci=ci, nrep=80, seed=0)
    )
    lower, upper = ratio.conf_int()
    assert (float(ratio), lower) == (0, 0)
    assert 0.005 < upper < (0.2 if definition == "combined" else 0.7)


def test_new_times_are_censored_as_the_old_ones_were():
    rng = np.random.default_rng(0)

    def record(t, kind):
        end, floor, visit = rng.uniform([[0.5], [0], [0.2]], [[3], [0.6], [0.5]], (3, t.size))
        lower, upper = t, t
        if kind == "left":
            lower, upper = np.where(t < floor / 2, [0 * t, floor / 2], t)
        if kind == "visits":
            lower, end = visit * (t // visit), visit * (end // visit)
            upper = visit * (t // visit + 1)
        if kind == "once":
            lower, upper = 0 * t, end
        return Times(np.where(t > end, end, lower), np.where(t > end, np.inf, upper), 0 * t)

    for kind in ("right", "left", "visits", "once"):
        old, t = record(rng.exponential(size=20000), kind), rng.exponential(0.7, 20000)
        new, fresh = old.as_recorded(t, rng), record(t, kind)
        assert ((new.lower <= t) & (t <= new.upper)).all()
        assert new.tally().keys() == fresh.tally().keys()
        assert_allclose(list(new.tally().values()), list(fresh.tally().values()), atol=300)


def test_turnbulls_estimate_of_current_status_is_isotonic_regression():
    rng = np.random.default_rng(0)
    t, look = rng.exponential(size=300), np.sort(rng.uniform(0.1, 3, 300))
    steps, lasting = empirical_survival(
        np.where(t > look, look, 0), np.where(t > look, np.inf, look), 0 * t
    )
    exact = 1 - optimize.isotonic_regression(1.0 * (t <= look)).x
    assert_allclose(lasting, exact[np.searchsorted(look, steps)], atol=5e-3)


def test_quantile_residuals_are_normal_under_the_model(times, herd):
    related = {"animal": Pedigree(herd.frame)}
    for model in (
        WeibullGammaNormal("Surv(lower, upper, type='interval2', entry=entry) ~ x + (1|g)", times),
        PoissonGammaNormal("count ~ x + (1|animal)", herd.records, relationships=related),
        PoissonGammaNormal(
            "pods ~ site + (1|genotype)", datasets.load_field_trial(), exposure="plants"
        ),
    ):
        residuals = model.fit().quantile_residuals(seed=0)
        assert stats.kstest(residuals, "norm").pvalue > 0.05
        assert 0.85 < residuals.std() < 1.15


def test_quantile_residuals_of_measurements_leave_each_row_out(trial):
    res = LinearMixed("height ~ x + (1|gen)", trial).fit()
    same = np.equal.outer(trial.gen.to_numpy(), trial.gen.to_numpy())
    precision = np.linalg.inv(res.cov_re.iloc[0, 0] * same + res.scale * np.eye(300))
    exact = (
        precision @ (trial.height - res.predict(effects="typical")) / np.sqrt(precision.diagonal())
    )
    assert_allclose(
        stats.norm.cdf(res.quantile_residuals(20000, 0)), stats.norm.cdf(exact), atol=0.015
    )


def test_the_zeros_of_arabidopsis_are_flagged(arabidopsis):
    formula = "total.fruits ~ C(rack) + C(nutrient) + amd + (1|gen)"
    res = PoissonGammaNormal(formula, arabidopsis).fit()
    checks = res.diagnose(59, seed=0)
    assert checks.tests.observed["zeros"] == 126 > checks.tests.upper["zeros"]
    assert "zeros" in checks.flagged
    assert "inflation" in str(checks)


def test_other_misfits_are_flagged(maize):
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"g": np.arange(400) // 8})
    data["y"] = rng.poisson(
        np.exp(2 + rng.normal(0, 0.1, 50)[data.g] + (data.g < 4)) * rng.gamma(9, 1 / 9, 400)
    )
    checks = PoissonGammaNormal("y ~ (1|g)", data, overdispersion=False).fit().diagnose(59, seed=0)
    assert {"dispersion", "normality(g)"} <= set(checks.flagged)
    assert "vary less" in str(
        PoissonGammaNormal("ntb ~ (1|genotype)", maize).fit().diagnose(59, seed=0)
    )
    with pytest.raises(NotEstimableError, match="moments only"):
        PoissonGammaNormal("ntb ~ (1|genotype)", maize).fit("moments").diagnose()


def test_many_fits_are_the_separate_ones(counts):
    rng = np.random.default_rng(0)
    data = counts.assign(
        **{"y 2": rng.permutation(counts.y), "gaps": counts.y.mask(counts.index % 7 == 0)}
    )
    data = data.assign(
        zeros=0, halves=counts.y / 2, text=counts.y.astype(str), half=counts.index % 2
    )
    traits = ["y", "y 2", "zeros", "halves", "gaps", "text", "absent"]
    options = {"by": "half", "exposure": "n", "heritability": {"definition": "narrow"}}
    table = fit_many(PoissonGammaNormal, "~ x + (1|g)", data, traits, **options).set_index(
        ["half", "trait"]
    )
    assert len(table) == 14
    for trait in ("y", "y 2", "gaps", "text"):
        res = PoissonGammaNormal(f"`{trait}` ~ x + (1|g)", data[data.half == 1], exposure="n").fit()
        row, ratio = table.loc[1, trait], res.heritability(definition="narrow")
        expected = [res.nobs, res.llf, ratio.estimate, ratio.conf_int()[1], *res.params, res.bse.x]
        names = ["nobs", "llf", "heritability", "upper", *res.params.index, "se(x)"]
        assert_allclose(row[names].astype(float), expected, rtol=1e-9)
    failed = table.loc[1].query("status == 'failed'").reason
    assert list(failed.index) == ["zeros", "halves", "absent"]
    for reason, words in zip(failed, ["only zeros", "whole counts", "no column"], strict=True):
        assert words in reason


def test_many_fits_of_times_and_proportions(times):
    data = times.assign(a=times.time, a_seen=times.status, b=times.t, b_seen=1)
    table = fit_many(
        WeibullGammaNormal, "Surv({trait}, {trait}_seen) ~ x + (1|g)", data, ["a", "b"]
    )
    assert_allclose(table.llf[1], WeibullGammaNormal("t ~ x + (1|g)", data).fit().llf)
    data = data.assign(a=data.status, a_not=np.arange(400) % 3, b=data.status, b_not=2)
    table = fit_many(BinomialBetaNormal, "cbind({trait}, {trait}_not) ~ (1|g)", data, ["a", "b"])
    assert table.nobs.tolist() == [(data.a + data.a_not > 0).sum(), 400]
    with pytest.raises(FormulaError, match="leave out the response"):
        fit_many(LinearMixed, "t ~ (1|g)", data, ["a"])


def test_many_fits_keep_columns_that_are_named_like_their_own(counts):
    data = counts.assign(trait=counts.f, status=counts.index % 2)
    table = fit_many(
        PoissonGammaNormal, "y ~ (1|g)", data, by=["trait", "status"], exposure=counts.n + 0
    )
    assert table[["trait", "by(status)"]].to_numpy().tolist()[:3] == [["a", 0], ["a", 1], ["b", 0]]
    assert (table.definition == "observed").all()


def test_a_model_that_holds_is_flagged_at_the_nominal_rate():
    rng = np.random.default_rng(0)
    fits = (synthetic.draw("measurements", 8, 1, rng).model.fit() for _ in range(60))
    flags = pd.DataFrame(res.diagnose(9, seed=rng, alpha=0.2).tests.flagged for res in fits)
    assert all(stats.binomtest(count, 60, 0.2).pvalue > 0.01 for count in flags.sum())


def test_underdispersion_is_named_beside_each_ratio(maize):
    assert "underdispersed" in str(PoissonGammaNormal("ntb ~ (1|genotype)", maize).fit().icc())
    assert "underdispersed" in fit_many(PoissonGammaNormal, "ntb ~ (1|genotype)", maize).reason[0]
