"""Formulas of fits in format 1 are read as they were when saved. All data are synthetic."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sm_combined import LinearMixed
from sm_combined.design.format_1 import with_old_rules


def old_model(formula, data, parameters=(), **options):
    inputs = {"formula": formula, "data": data, "eval_env": {}, **options}
    return LinearMixed(**with_old_rules(inputs, parameters))


@pytest.mark.parametrize(
    ("terms", "wanted"),
    [
        ("x + x**2", lambda d: d.x),
        ("x - n", lambda d: d.x),
        ("I((x > 0) ^ (n > 2))", lambda d: (d.x > 0) != (d.n > 2)),
        ("I((x > 0) + (n > 2))", lambda d: (d.x > 0) | (d.n > 2)),
    ],
)
def test_operators(counts, engine, terms, wanted):
    model = pickle.loads(pickle.dumps(old_model(f"y ~ {terms}", counts)))
    assert_allclose(model.exog[:, 1:], wanted(counts).to_numpy(float)[:, None])


def test_scale(counts, engine):
    column = old_model("y ~ scale(x)", counts).exog[:, 1]
    assert_allclose(column.std(ddof=0 if engine == "patsy" else 1), 1)


def test_occasions_without_a_record_are_closed_up(counts):
    data = counts.assign(t=np.arange(240) % 8)
    data["y"] = data.y.mask(data.t == 3)
    closed = LinearMixed("y ~ ar1(t|g)", data.dropna()).fit()
    assert_allclose(old_model("y ~ ar1(t|g)", data).fit().llf, closed.llf)


def test_a_dispersion_that_was_saved_on_the_log_scale(counts):
    saved = [f"log_residual_variance({name})" for name in ("Intercept", "f[T.b]", "f[T.c]")]
    assert old_model("y ~ 1", counts, saved, dispersion="~ f").data.param_names[1:] == saved
