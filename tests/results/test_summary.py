import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.iolib.summary2 import summary_col

from sm_combined import PoissonGammaNormal, WeibullGammaNormal


def test_the_summary_has_the_content_of_nlmixed(times):
    formula = "Surv(lower, upper, type='interval2') ~ x + (1|g)"
    res = WeibullGammaNormal(formula, times.assign(x=times.x.mask(times.index < 3))).fit(
        df="subjects"
    )
    text = " ".join(str(res.summary()).split())
    deviance = -2 * res.llf
    for line in [
        "No. Observations: 397",
        "Obs. not used: 3",
        "Subjects: 40",
        "Max obs. per subject: 10",
        f"Left censored: {(times.lower[3:] == 0).sum()}",
        f"Quadrature points: {res.n_points}",
        f"-2 log L: {deviance:.1f}",
        f"AICC: {deviance + 2 * 5 * 397 / 391:.1f}",
        f"BIC (subjects): {deviance + 5 * np.log(40):.1f}",
        f" 39 {res.tvalues['x']:.2f} ",
        f"gamma_shape (1/variance) {res.gamma_shape:.4f}",
    ]:
        assert line in text


def test_tests_and_limits_use_subjects_less_effects(counts):
    res = PoissonGammaNormal("y ~ x + f + (x|g)", counts).fit(df="subjects")
    table = res.fixed_effects()
    assert (table.df == 28).all()
    assert_allclose(table.p, 2 * stats.t.sf(abs(res.fe_params / res.bse_fe), 28))
    assert_allclose(table[["lower", "upper"]], res.conf_int()[:4])
    assert_allclose(table.upper - table.estimate, stats.t.ppf(0.975, 28) * table.se)
    assert_allclose(res.t_test("x = 0").pvalue, table.p["x"])
    assert_allclose(res.f_test("x = 0").pvalue, table.p["x"])
    assert "P>|z|" in str(res.model.fit(use_t=False).summary())
    assert "var(g, x)" in str(summary_col([res]))


def test_limits_of_variances_stay_in_range_and_cover():
    rng, g = np.random.default_rng(0), np.arange(150) // 6
    limits = []
    for _ in range(200):
        y = rng.poisson(np.exp(1.5 + rng.normal(0, 0.4, 25)[g]) * rng.gamma(5, 0.2, 150))
        limits.append(PoissonGammaNormal(y, groups=g).fit().conf_int()[1:])
    lower, upper = np.transpose(limits, (2, 0, 1))
    assert (lower >= 0).all()
    assert np.isfinite(upper).all()
    assert (((lower <= [0.2, 0.16]) & (upper >= [0.2, 0.16])).mean(axis=0) > 0.9).all()


@pytest.mark.parametrize("part", ["summary", "compare", "heritability"])
def test_labels_stay_text_in_html_and_latex(counts, part):
    label = r"<b>&_%\x"
    data = counts.assign(f=counts.f.replace("c", f"c{label}"), **{label: counts.g})
    shown = getattr(PoissonGammaNormal(f"y ~ f + (1|`{label}`)", data).fit(), part)()
    report = shown if part == "summary" else shown.summary()
    assert label in str(shown)
    assert "<b>" not in shown._repr_html_()
    assert "&lt;b&gt;&amp;_%" in shown._repr_html_()
    assert r"\textless{}b\textgreater{}\&\_\%\textbackslash{}x" in report.as_latex()
    assert "&_" not in report.as_latex()
