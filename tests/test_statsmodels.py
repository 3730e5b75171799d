"""What statsmodels users expect, and every member that is inherited from it."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from statsmodels.base import model as base
from statsmodels.iolib.summary2 import summary_col
from statsmodels.tools.numdiff import approx_fprime

from sm_combined import BinomialBetaNormal, LinearMixed, PoissonGammaNormal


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
    "fit": lambda res: res.model.fit().llf == res.llf,
    "from_formula": lambda res: res.model.from_formula("y ~ 1", {"y": [1, 5]}).nparams == 2,
    "initialize": lambda res: res.model.initialize() is None and res.model.df_model == 3,
    "loglike": lambda res: on_params("loglike")(res) == res.llf,
    "nloglike": lambda res: on_params("nloglike")(res) == -res.llf,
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
    "save": lambda res: res.save("fit.pickle") is None and res.load("fit.pickle").llf == res.llf,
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
    res = PoissonGammaNormal("y ~ f + x + (1|g)", counts).fit()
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
