"""A change of structure changes no number: every fitting path against its stored figures."""

import json

import pytest
from numpy.testing import assert_allclose
from stored.catalogue import FIGURES, MODELS, figures

STORED = json.loads(FIGURES.read_text("utf-8"))
#: These need second derivatives, which most paths take from differences of the score.
FROM_THE_HESSIAN = {"bse", "type3", "errors of blups", "its limits"}


@pytest.mark.parametrize("name", MODELS)
def test_the_figures_are_as_stored(name):
    found = figures(name)
    assert found.keys() == STORED[name].keys()
    for key, values in STORED[name].items():
        tolerance = 1e-4 if key in FROM_THE_HESSIAN else 1e-6
        if "EP" in name:  # the manual gives its errors as good to 0.3%
            tolerance *= 30
        assert_allclose(found[key], values, rtol=tolerance, atol=tolerance, err_msg=key)
