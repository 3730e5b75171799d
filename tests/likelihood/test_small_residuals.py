"""Linear models at extremes of scale, against the closed forms of balanced designs.

A mean square on d degrees of freedom has the variance 2 MS^2 / d, and at REML's optimum the
observed information gives just that (Searle, Casella and McCulloch 1992).
"""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sm_combined import LinearMixed

GROUPS, SIZE = 20, 6


def synthetic(ratio, crossed=False):
    """A table with a row for each group, and the same as records."""
    rng = np.random.default_rng(1)
    table = 5 + rng.normal(size=(GROUPS, 1)) + ratio * rng.normal(size=(GROUPS, SIZE))
    if crossed:
        table += rng.normal(size=SIZE)
    g, h = np.indices(table.shape).reshape(2, -1)
    return table, pd.DataFrame({"y": table.ravel(), "g": g, "h": h})


def closed_form_errors(within, df_within, between, df_between):
    of_group = np.sqrt(2 * between**2 / df_between + 2 * within**2 / df_within) / SIZE
    return [within * np.sqrt(2 / df_within), of_group]


@pytest.mark.parametrize("reml", [True, False])
@pytest.mark.parametrize(
    ("ratio", "unit"), [*((10.0**-power, 1) for power in range(2, 8)), (0.02, 1e-10), (1e-5, 1e4)]
)
def test_one_way_errors_at_any_ratio_and_unit(ratio, unit, reml):
    table, data = synthetic(ratio)
    res = LinearMixed("y ~ 1 + (1|g)", data.assign(y=unit * data.y)).fit(reml=reml)
    df_between = GROUPS - 1 if reml else GROUPS
    within = table.var(axis=1, ddof=1).mean()
    between = SIZE * GROUPS * table.mean(axis=1).var() / df_between
    expected = closed_form_errors(within, GROUPS * (SIZE - 1), between, df_between)
    assert res.converged
    assert_allclose(res.params.iloc[1:] / unit**2, [within, (between - within) / SIZE], rtol=1e-4)
    # At a ratio of 1e-7 the information spans all sixteen digits of a float.
    assert_allclose(res.bse.iloc[1:] / unit**2, expected, rtol=1e-3 if ratio > 2e-7 else 0.05)
    assert_allclose(res.bse.iloc[0] / unit, np.sqrt(between / table.size), rtol=1e-4)


@pytest.mark.parametrize("ratio", [1e-3, 1e-4, 1e-5])
def test_two_way_errors(ratio):
    table, data = synthetic(ratio, crossed=True)
    res = LinearMixed("y ~ 1 + (1|g) + (1|h)", data).fit()
    centred = table - table.mean(axis=1, keepdims=True)
    df_within = (GROUPS - 1) * (SIZE - 1)
    within = ((centred - centred.mean(axis=0)) ** 2).sum() / df_within
    between = SIZE * table.mean(axis=1).var(ddof=1)
    expected = closed_form_errors(within, df_within, between, GROUPS - 1)
    assert_allclose(res.bse[["var(residual)", "var(g)"]], expected, rtol=3e-3)


def test_kenward_roger_without_fixed_effects():
    res = LinearMixed("y ~ 0 + (1|g)", synthetic(1)[1]).fit()
    assert res.fixed_effects("kr").empty
    assert_allclose(res.model.fit(df="kr").bse, res.bse)
