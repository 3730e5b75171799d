"""A formula and arrays give one design, and one encoding of new rows. All data are synthetic."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sm_combined import BinomialBetaNormal, DataError, LinearMixed, PoissonGammaNormal


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"g": np.arange(20).repeat(10), "h": np.tile(np.arange(10), 20)})
    table["Intercept"] = 1.0
    table["x"] = rng.normal(size=200)
    table["days"] = rng.uniform(1, 2, 200)
    effects = rng.normal(0, 0.5, 20)[table.g] + rng.normal(0, 0.5, 10)[table.h]
    table["y"] = rng.poisson(table.days * np.exp(1 + 0.3 * table.x + effects))
    table["failed"] = rng.poisson(4, 200) + 1
    return table


def test_both_drop_the_rows_that_lack_any_variable(data):
    for row, name in enumerate(["y", "x", "g", "days"]):
        data[name] = data[name].mask(data.index == row)
    exog = data[["Intercept", "x"]]
    formula = PoissonGammaNormal("y ~ x + (1|g)", data, exposure="days").fit()
    arrays = PoissonGammaNormal(data.y, exog, groups=data.g, exposure=data.days).fit()
    assert formula.nobs == arrays.nobs == 196
    assert_allclose(arrays.params, formula.params)
    predicted = arrays.predict(exog, groups=data.g, exposure=data.days)
    assert np.flatnonzero(predicted.isna()).tolist() == [1, 2, 3]
    assert_allclose(predicted, formula.predict(data))


def test_both_drop_the_rows_without_trials(data):
    data.loc[:4, ["y", "failed"]] = 0
    formula = BinomialBetaNormal("cbind(y, failed) ~ (1|g)", data).fit()
    arrays = BinomialBetaNormal(data[["y", "failed"]], groups=data.g).fit()
    assert formula.nobs == arrays.nobs == 195
    assert_allclose(arrays.params, formula.params)


def test_a_column_of_exog_may_be_named_like_the_grouping(data):
    exog = pd.DataFrame({"const": 1.0, "g": data.x.mask(data.index == 7)})
    assert LinearMixed(data.y, exog, groups=data.g).fit().nobs == 199
    with pytest.raises(DataError, match="'g' is missing in row 7"):
        LinearMixed(data.y, exog, groups=data.g, missing="raise")


def test_both_need_only_the_groups_of_the_terms_that_are_asked_for(data):
    exog = data[["Intercept", "x"]]
    formula = LinearMixed("y ~ x + (1|g) + (1|h)", data).fit()
    arrays = LinearMixed(data.y, exog, groups=data[["g", "h"]]).fit()
    new = data.assign(h=data.h + 100)
    assert_allclose(
        arrays.predict(exog, groups=new[["g", "h"]], effects=["g"]),
        formula.predict(new, effects=["g"]),
    )


def test_a_fit_has_a_model_of_its_own(data):
    model = PoissonGammaNormal("y ~ x + (1|g)", data, overdispersion=False)
    names = list(model.data.param_names)
    res = model.fit(method="pql", residual_scale=True)
    assert res.model.data.param_names == list(res.params.index) != names
    assert model.data.param_names == names
