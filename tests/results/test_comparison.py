import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import chi2

from sm_combined import ComparisonError, PoissonGammaNormal, WeibullGammaNormal, compare


def fit(formula, data, method="auto", **options):
    return PoissonGammaNormal(formula, data, **options).fit(method, reml=False)


def test_the_submodels_are_the_separate_fits(counts):
    table = fit("y ~ x + (1|g)", counts, exposure="n").compare()
    frame = table.to_frame()
    assert list(frame.columns) == ["P--", "PG-", "P-N", "PGN"]
    assert table.best == frame.loc["AIC"].idxmin()
    separate = fit("y ~ x", counts, exposure="n")
    assert_allclose(
        frame.loc[["x", "se(x)", "AIC"], "PG-"], [separate.params.x, separate.bse.x, separate.aic]
    )
    assert_allclose(table.results["PG-"].predict(counts[["x", "n"]]), separate.fittedvalues)
    assert "PG- vs P-N" not in table.tests.index
    assert len(table.tests) == 5


def test_a_weibull_model_gets_the_exponential_ones(times):
    table = WeibullGammaNormal("Surv(time, status) ~ x + (1|g)", times).fit().compare()
    assert list(table.results) == ["E--", "EG-", "E-N", "EGN", "W--", "WG-", "W-N", "WGN"]
    assert type(table.results["E-N"].model).__name__ == "ExponentialGammaNormal"
    assert table.tests.loc["E-N vs W-N", "distribution"] == "chi2(1)"


@pytest.mark.parametrize(
    ("small", "large", "weights"),
    [
        ("x + (1|g)", "x + f + (1|g)", {2: 1}),
        ("offset(log(n))", "log(n)", {1: 1}),
        ("x + (1|g)", "x + (x||g)", {0: 0.5, 1: 0.5}),
        ("x + (1|g)", "x + (x|g)", {1: 0.5, 2: 0.5}),
        ("x + (x||g)", "x + (x|g)", {1: 1}),
        ("x + (1|g)", "x + (0 + f|g)", {4: 0.5, 5: 0.5}),
        ("1", "x + (1|g)", {1: 0.5, 2: 0.5}),
    ],
)
def test_nested_pairs_get_their_mixture(counts, small, large, weights):
    small, large = fit(f"y ~ {small}", counts), fit(f"y ~ {large}", counts)
    (test,) = large.compare(small).tests.itertuples()
    statistic = 2 * (large.llf - small.llf)
    assert_allclose([test.statistic, test.df], [statistic, max(weights)])
    assert_allclose(test.p, sum(w * chi2.sf(statistic, df) for df, w in weights.items() if df))


@pytest.mark.parametrize(
    ("one", "other"),
    [("x", "f"), ("(1|f)", "x + (1|g)"), ("offset(log(n))", "x"), ("(0 + x|g)", "x + (1|g)")],
)
def test_models_that_are_not_nested_are_not_tested(counts, one, other):
    assert compare([fit(f"y ~ {one}", counts), fit(f"y ~ {other}", counts)]).tests.empty


def test_no_gain_has_a_p_value_of_one(maize):
    tests = fit("ntb ~ 1 + (1|genotype)", maize).compare().tests
    assert tests.loc["P-N vs PGN", ["statistic", "p"]].tolist() == [0, 1]


def test_different_rows_or_responses_are_refused(counts):
    whole = fit("y ~ x", counts)
    with pytest.raises(ComparisonError, match="different rows"):
        whole.compare(fit("y ~ x", counts[1:]))
    with pytest.raises(ComparisonError, match="different rows"):
        fit("y ~ x", counts[:-1]).compare(fit("y ~ x", counts[1:]))
    with pytest.raises(ComparisonError, match="different responses"):
        whole.compare(fit("n ~ x", counts))
    shuffled = fit("y ~ x + (1|g)", counts.sample(frac=1, random_state=0))
    assert len(whole.compare(shuffled).tests) == 1


def test_fits_by_different_rules_are_refitted(counts):
    laplace, full = fit("y ~ 1 + (1|g)", counts, "laplace"), fit("y ~ x + (1|g)", counts)
    table = compare({"null": laplace, "slope": full})
    assert table.refitted == ["null"]
    assert_allclose(table.tests.statistic, 2 * (full.llf - fit("y ~ 1 + (1|g)", counts).llf))
    assert laplace.n_points == 1
    assert not laplace.compare(fit("y ~ x + (1|g)", counts, "laplace")).refitted


def test_the_test_of_a_variance_has_its_size():
    rng, g = np.random.default_rng(0), np.arange(400) // 5
    p = []
    for _ in range(200):
        model = PoissonGammaNormal(rng.poisson(4, 400), groups=g, overdispersion=False)
        p.append(model.fit().compare().tests.p.iloc[0])
    assert 0.04 < np.mean(np.array(p) < 0.1) < 0.16  # three standard errors
