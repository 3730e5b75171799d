"""What statsmodels users expect, and every member that is inherited from it."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from statsmodels.base import model as base
from statsmodels.discrete.discrete_model import CountResults
from statsmodels.genmod.generalized_linear_model import GLMResults
from statsmodels.iolib.summary2 import summary_col
from statsmodels.regression.mixed_linear_model import MixedLMResults
from statsmodels.tools.numdiff import approx_fprime

from sm_combined import BinomialBetaNormal, LinearMixed, NotEstimableError, PoissonGammaNormal


def on_params(name):
    return lambda res: getattr(res.model, name)(res.params)


def close(*values, **options):
    return all(np.allclose(value, values[0], **options) for value in values)


def numerically(function, res):
    return approx_fprime(res.params.to_numpy(), function, centered=True)


# For each member, a check on a mixed fit, or what its refusal says.
MODEL = {
    "endog_names": lambda res: res.model.endog_names == "y",
    "exog_names": lambda res: res.model.exog_names == list(res.fe_params.index),
    "expandparams": "held fixed",
    "reduceparams": "held fixed",
    "hessian_factor": "Use hessian",
    "fit": lambda res: close(res.model.fit().llf, res.llf),
    "from_formula": lambda res: res.model.from_formula("y ~ 1", {"y": [1, 5]}).nparams == 2,
    "initialize": lambda res: res.model.initialize() is None and res.model.df_model == 3,
    "loglike": lambda res: close(on_params("loglike")(res), res.llf, rtol=1e-12),
    "nloglike": lambda res: close(on_params("nloglike")(res), -res.llf, rtol=1e-12),
    "loglikeobs": lambda res: close(on_params("loglikeobs")(res).sum(), res.llf),
    "score": lambda res: close(on_params("score")(res), 0, atol=1e-3),
    "score_obs": lambda res: close(
        on_params("score_obs")(res), numerically(res.model.loglikeobs, res), atol=1e-5
    ),
    "hessian": lambda res: close(
        on_params("hessian")(res), numerically(res.model.score, res), atol=1e-3
    ),
    "information": lambda res: close(
        np.linalg.inv(on_params("information")(res)), res.cov_params(), atol=1e-6
    ),
    "predict": lambda res: close(on_params("predict")(res), res.predict(effects="typical")),
}
RESULTS = {
    "bse": lambda res: close(res.bse**2, np.diag(res.cov_params())),
    "cov_params": lambda res: list(res.cov_params()) == list(res.params.index),
    "normalized_cov_params": lambda res: close(res.normalized_cov_params, res.cov_params()),
    "tvalues": lambda res: close(res.tvalues, res.params / res.bse),
    "pvalues": lambda res: close(res.pvalues[:4], res.fixed_effects().p),
    "conf_int": lambda res: close(res.conf_int()[:4], res.fixed_effects()[["lower", "upper"]]),
    "t_test": lambda res: close(res.t_test("x").pvalue, res.pvalues["x"]),
    "f_test": lambda res: close(res.f_test("x").pvalue, res.pvalues["x"]),
    "wald_test": lambda res: close(res.wald_test("x", use_f=False).statistic, res.tvalues.x**2),
    "wald_test_terms": lambda res: close(res.wald_test_terms().pvalues[1:], res.type3().p),
    "t_test_pairwise": lambda res: close(
        res.t_test_pairwise("f").result_frame.coef, -res.pairwise("f").estimate
    ),
    "llf": lambda res: close(res.aic, 12 - 2 * res.llf),
    "use_t": lambda res: res.use_t,
    "predict": lambda res: close(res.predict(), res.fittedvalues),
    "summary": lambda res: "var(g)" in str(res.summary()),
    "initialize": lambda res: res.initialize(res.model, res.params.to_numpy()) is None,
    "save": lambda res: not res.save("fit.pickle") and close(res.load("fit.pickle").llf, res.llf),
    "load": lambda res: RESULTS["save"](res),
    "remove_data": "cannot be removed",
}


def test_every_inherited_member_is_listed():
    def public(*classes):
        return {name for cls in classes for name in dir(cls) if not name.startswith("_")}

    assert public(base.GenericLikelihoodModel) == MODEL.keys()
    assert public(base.LikelihoodModelResults, base.LikelihoodResultsWrapper) == RESULTS.keys()


@pytest.mark.parametrize("members", [MODEL, RESULTS], ids=["model", "results"])
def test_each_inherited_member_is_right_or_says_why_not(members, counts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    res = PoissonGammaNormal("y ~ f + x + (1|g)", counts).fit(reml=False)
    for name, check in members.items():
        if callable(check):
            assert check(res), name
            continue
        with pytest.raises(NotImplementedError, match=check):
            on_params(name)(res) if members is MODEL else getattr(res, name)()


SAME = ["params", "bse", "tvalues", "pvalues", "llf", "aic", "df_model", "df_resid", "nobs"]


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC0", "cluster"])
def test_without_random_terms_it_is_poisson_and_glm(counts, engine, cov_type):
    options = {"cov_type": cov_type}
    if cov_type == "cluster":
        options["cov_kwds"] = {"groups": pd.factorize(counts.g)[0]}
    formula = "y ~ f * x"
    ours = PoissonGammaNormal(formula, counts, overdispersion=False, exposure=counts.n)
    ours = ours.fit(use_t=False, **options)
    poisson = smf.poisson(formula, counts, exposure=counts.n).fit(disp=False, **options)
    glm = smf.glm(formula, counts, family=sm.families.Poisson(), exposure=counts.n).fit(**options)
    for theirs, names in ((poisson, ["bic", "resid"]), (glm, ["fittedvalues", "resid_response"])):
        for name in [*SAME, *names, "resid_pearson"]:
            assert_allclose(
                getattr(ours, name), getattr(theirs, name), rtol=1e-5, atol=1e-5, err_msg=name
            )
    pd.testing.assert_frame_equal(ours.conf_int(), glm.conf_int(), atol=1e-6)
    expected = glm.get_prediction(counts, exposure=counts.n).summary_frame()
    assert_allclose(ours.get_prediction(counts).summary_frame(), expected, rtol=1e-5)
    terms = {"combine_terms": ["x"], "scalar": True}
    assert_allclose(
        ours.wald_test_terms(**terms).table,
        glm.wald_test_terms(**terms).table.astype(float),
        1e-4,
        1e-9,
    )
    pairs = (res.t_test_pairwise("f").result_frame for res in (ours, glm))
    pd.testing.assert_frame_equal(*pairs, atol=1e-5)


def test_without_random_terms_it_is_negative_binomial_and_logit(counts):
    ours = PoissonGammaNormal("y ~ f + x", counts).fit(use_t=False)
    theirs = smf.negativebinomial("y ~ f + x", counts).fit(method="newton", disp=False)
    for name in ["params", "bse", "llf", "aic", "bic", "df_model", "df_resid", "resid_pearson"]:
        assert_allclose(
            getattr(ours, name), getattr(theirs, name), rtol=1e-5, atol=1e-6, err_msg=name
        )
    data = counts.assign(y=1 * (counts.y > 3))
    ours = BinomialBetaNormal("y ~ f + x", data).fit(use_t=False)
    theirs = smf.glm("y ~ f + x", data, family=sm.families.Binomial()).fit(tol=1e-12)
    for name in [*SAME, "resid_pearson"]:
        assert_allclose(
            getattr(ours, name), getattr(theirs, name), rtol=1e-5, atol=1e-6, err_msg=name
        )


@pytest.mark.parametrize("reml", [True, False])
def test_linear_mixed_has_mixedlms_estimates(trial, reml):
    ours = LinearMixed("height ~ x + (x|gen)", trial).fit(reml=reml)
    theirs = smf.mixedlm("height ~ x", trial, groups="gen", re_formula="x").fit(
        reml=reml, gtol=1e-9
    )
    for name in ("fe_params", "cov_re", "scale", "llf"):
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-4, err_msg=name)


def test_summary2_and_summary_col(counts):
    data = counts.assign(f=counts.f.replace("b", "b<b>"))
    res = PoissonGammaNormal("y ~ f + (1|g)", data).fit()
    assert_allclose(res.summary2().tables[1]["Coef."], res.params)
    assert "&lt;b&gt;" in res.summary2().as_html()
    table = summary_col([res, LinearMixed("y ~ f + (1|g)", data).fit()], include_r2=False).tables[0]
    assert table.loc["var(g)"].iloc[0] == f"{res.params['var(g)']:.4f}"


def test_a_polars_frame_is_a_pandas_frame(counts):
    data = counts.assign(
        x=counts.x.mask(counts.index == 3), f=pd.Categorical(counts.f, list("cab"))
    )
    frame = pl.DataFrame({name: column.tolist() for name, column in data.items()})
    frame = frame.with_columns(pl.col("x").fill_nan(None), pl.col("f").cast(pl.Enum(list("cab"))))
    ours, expected = (
        PoissonGammaNormal("y ~ f + x + (1|g)", d, exposure=d["n"]).fit() for d in (frame, data)
    )
    pd.testing.assert_series_equal(ours.params, expected.params)
    assert_allclose(ours.predict(frame[:5], exposure=frame["n"][:5]), expected.predict(data[:5]))


def test_every_member_of_statsmodels_results_works_or_says_why_not(counts):
    classes = (base.GenericLikelihoodModelResults, MixedLMResults, CountResults, GLMResults)
    names = {name for cls in classes for name in dir(cls) if not name.startswith("_")}
    model = PoissonGammaNormal("y ~ x + (1|g)", counts)
    for res in (model.fit(), model.fit("moments"), LinearMixed("y ~ x + (1|g)", counts).fit()):
        for name in [*names, "mle_settings", "mle_retvals"]:
            try:
                getattr(res, name)
            except (NotImplementedError, NotEstimableError) as error:
                assert ". " in str(error), name  # the reason, and then the advice
    assert not hasattr(res, "get_margeff")


def test_covariances_from_scores_are_those_of_a_generic_likelihood_model(counts):
    class Numerical(base.GenericLikelihoodModel):
        def loglikeobs(self, params):
            return res.model.loglikeobs(params)

    res = PoissonGammaNormal("y ~ x + (1|g)", counts).fit()
    theirs = base.ResultMixin()
    theirs.model, theirs.params = Numerical(counts.y), res.params.to_numpy()
    for name in ("score_obsv", "hessv", "covjac", "covjhj", "bsejac", "bsejhj"):
        # statsmodels differences the likelihood.
        assert_allclose(getattr(res, name), getattr(theirs, name), 1e-3, 1e-4, err_msg=name)
    few = PoissonGammaNormal("y ~ x + f + (1|g)", counts[:24]).fit()
    with pytest.raises(NotEstimableError, match="singular"):
        _ = few.bsejac


def test_the_null_model_is_that_of_the_discrete_models(counts):
    ours = PoissonGammaNormal("y ~ f + x", counts, exposure=counts.n).fit()
    theirs = smf.negativebinomial("y ~ f + x", counts, exposure=counts.n).fit(disp=False)
    for name in ("llnull", "llr", "llr_pvalue", "prsquared"):
        assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-4, err_msg=name)
    assert_allclose(ours.info_criteria("bic", 1), theirs.info_criteria("bic", 1), rtol=1e-6)


def test_the_null_model_keeps_the_random_terms_and_is_never_restricted(trial):
    full, null = (
        smf.mixedlm(formula, trial, groups="gen").fit(reml=False, gtol=1e-9).llf
        for formula in ("height ~ x", "height ~ 1")
    )
    model = LinearMixed("height ~ x + (1|gen)", trial)
    assert_allclose(model.fit(reml=False).llnull, null, rtol=1e-6)
    assert_allclose(model.fit().llr, 2 * (full - null), rtol=1e-5)
    with pytest.raises(NotEstimableError, match="reml=False"):
        _ = model.fit().llnull


def test_the_effects_covariances_are_mixedlms_and_bse_re_is_of_cov_re(trial):
    ours = LinearMixed("height ~ x + (x|gen)", trial).fit(reml=False)
    theirs = smf.mixedlm("height ~ x", trial, groups="gen", re_formula="x")
    theirs = theirs.fit(reml=False, gtol=1e-9)
    for level, matrix in theirs.random_effects_cov.items():
        assert_allclose(ours.random_effects_cov[level], matrix, atol=1e-4)
    # In a balanced one-way design, from the variances of the two mean squares.
    data = trial.assign(g=np.arange(300) // 10, y=trial.height + np.arange(300) // 10 % 3)
    table = data.y.to_numpy().reshape(30, 10)
    within, between = table.var(axis=1, ddof=1).mean(), 10 * table.mean(axis=1).var(ddof=1)
    expected = np.sqrt(2 * between**2 / 29 + 2 * within**2 / 270) / 10
    assert_allclose(LinearMixed("y ~ (1|g)", data).fit().bse_re, [expected], rtol=1e-4)


@pytest.mark.parametrize("cls", [LinearMixed, PoissonGammaNormal])
def test_full_output_is_accepted_and_changes_nothing(counts, cls):
    model = cls("y ~ x + (1|g)", counts)
    res = model.fit(full_output=False)
    assert res.mle_retvals["converged"]
    assert_allclose(res.params, model.fit(full_output=True).params, rtol=1e-10)
