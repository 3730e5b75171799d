"""Tests of fixed effects in textbook designs, against the analysis of variance."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import special, stats

from sm_combined import BinomialBetaNormal, LinearMixed, PoissonGammaNormal, WeibullGammaNormal

RESPONSES = {
    LinearMixed: "height",
    PoissonGammaNormal: "count",
    WeibullGammaNormal: "time",
    BinomialBetaNormal: "cbind(sick, 30 - sick)",
}


@pytest.fixture(scope="module")
def field():
    """A synthetic split plot: 5 blocks, 3 levels of a on whole plots, and 4 of b within them."""
    rng = np.random.default_rng(1)
    block, a, b = np.indices((5, 3, 4)).reshape(3, -1)
    whole = 3 * block + a
    eta = 0.3 * a + 0.1 * b + rng.normal(0, 0.7, 5)[block] + rng.normal(0, 0.5, 15)[whole] - 0.5
    columns = {
        "block": block,
        "whole": whole,
        "a": np.array(list("pqr"))[a],
        "b": np.array(list("stuv"))[b],
        "cell": [f"T{number}" for number in 4 * a + b],
        "height": eta + rng.normal(0, 0.3, 60),
        "count": rng.poisson(np.exp(3 + eta) * rng.gamma(10, 0.1, 60)),
        "time": (rng.exponential(size=60) / np.exp(3 * eta)) ** (1 / 3),
        "sick": rng.binomial(30, special.expit(eta + rng.normal(0, 0.3, 60))),
    }
    return pd.DataFrame(columns)


def sum_of_squares(data, *factors):
    means = data.groupby(list(factors)).height.transform("mean")
    return ((means - data.height.mean()) ** 2).sum()


def split_plot_anova(data):
    """For a and b in the model without their interaction: F and its degrees of freedom."""
    block, a, b, whole, total = (
        sum_of_squares(data, *names.split()) for names in ("block", "a", "b", "whole", "whole b")
    )
    return {
        "a": (a / 2 / ((whole - block - a) / 8), 2, 8),
        "b": (b / 3 / ((total - whole - b) / 42), 3, 42),
    }


@pytest.mark.parametrize("cls", RESPONSES)
@pytest.mark.parametrize(
    ("terms", "wanted"),
    [
        ("cell + (1|block)", [11 * 4]),
        ("a * b + (1|block/a)", [2 * 4, 3 * 3 * 4, 3 * 3 * 4]),
        ("a * b + (1|block) + (1|whole)", [2 * 4, 3 * 3 * 4, 3 * 3 * 4]),
        ("a + (1|whole)", [3 * 4]),
    ],
    ids=["blocks", "split plot", "split plot with its own labels", "pens"],
)
def test_degrees_of_freedom_are_the_textbook_ones(field, cls, terms, wanted):
    options = {"overdispersion": False} if cls is WeibullGammaNormal else {}  # as they were drawn
    res = cls(f"{RESPONSES[cls]} ~ {terms}", field, **options).fit()
    # Those of measurements are Satterthwaite's, which are the textbook's at the exact maximum.
    assert_allclose(res.type3().den_df, wanted, rtol=1e-3)


def test_drop1_is_the_analysis_of_variance(field):
    table = LinearMixed("height ~ a + b + (1|block/a)", field).fit().drop1()
    for term, (f, *df) in split_plot_anova(field).items():
        found = table.loc[term, ["F", "df", "den_df", "p"]]
        assert_allclose(found, [f, *df, stats.f.sf(f, *df)], rtol=1e-3)  # of the search for REML


@pytest.mark.parametrize(("term", "rest"), ["ab", "ba"])
def test_compare_is_the_analysis_of_variance(field, term, rest):
    small, large = (
        LinearMixed(f"height ~ {fixed} + (1|block/a)", field).fit() for fixed in (rest, "a + b")
    )
    f, *df = split_plot_anova(field)[term]
    assert_allclose(large.compare(small).tests.p, stats.f.sf(f, *df), rtol=1e-3)


def test_drop1_of_counts_holds_the_gamma_variance(field):
    res = PoissonGammaNormal("count ~ a + C(block)", field).fit()
    family = sm.families.NegativeBinomial(alpha=res.gamma_variance)
    small, large = (
        smf.glm(f"count ~ {fixed} C(block)", field, family=family).fit() for fixed in ("", "a +")
    )
    f = (small.deviance - large.deviance) / 2
    wanted = [f, 53, stats.f.sf(f, 2, 53)]
    assert_allclose(
        res.drop1().loc["a", ["F", "den_df", "p"]], wanted, rtol=1e-4
    )  # of the searches
    reduced = PoissonGammaNormal("count ~ C(block)", field).fit()
    assert_allclose(res.compare(reduced).tests.p, wanted[2], rtol=1e-4)


def test_covtest_and_compare_agree_on_the_adjusted_likelihood(field):
    small, large = (PoissonGammaNormal(f"count ~ a {part}", field) for part in ("", "+ (1|whole)"))
    statistic = large.fit().covtest("whole").statistic.item()
    # Each integral is within 1e-4.
    assert_allclose(large.fit().compare(small.fit()).tests.statistic, statistic, atol=1e-3)
    assert statistic > large.fit(reml=False).covtest("whole").statistic.item() + 1
