"""The term that expectation propagation gains for pairs of rows in one level."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from statsmodels.tools.numdiff import approx_fprime

from sm_combined import PoissonGammaNormal
from sm_combined.likelihood.shared_levels import shared_level_term


@pytest.fixture(params=["(1|animal)", "(x|animal)", "(0 + f|animal)", "(0 + f|own)"])
def inputs(request, herd):
    """A term with synthetic derivatives by row. The animals are related, and their own are not."""
    rng = np.random.default_rng(0)
    data = herd.records.iloc[rng.integers(0, 24, 60)].reset_index(drop=True)
    data = data.assign(x=rng.normal(size=60), f=rng.choice(list("abc"), 60))
    related = {"animal": herd.a} if "animal" in request.param else None
    model = PoissonGammaNormal(f"count ~ {request.param}", data, relationships=related)
    (term,) = model._problem.design.terms
    size = len(term.effects)
    factor = np.tril(rng.normal(0, 0.3, (size, size))) + 0.6 * np.eye(size)
    return term, factor, rng.uniform(0.2, 2, 60), rng.normal(size=60)


def test_the_value_is_the_double_sum(inputs):
    term, factor, weights, third = inputs
    root, total = term.covariance.whiten @ factor, 0.0
    for level in np.unique(term.codes):
        rows = term.codes == level
        z, t = term.design[rows], third[rows]
        prior = term.own_kinship[level] * root @ root.T
        given_rows = np.linalg.inv(np.linalg.inv(prior) + z.T * weights[rows] @ z)
        pairs = np.outer(t, t) * (z @ given_rows @ z.T) ** 3
        total += (pairs.sum() - pairs.trace()) / 12
    assert_allclose(shared_level_term(*inputs).value, total, rtol=1e-9)


@pytest.mark.parametrize("lowered", [0, 0.9], ids=["log-concave", "some negative information"])
def test_the_derivatives_are_those_of_the_value(inputs, lowered):
    term, factor, weights, third = inputs
    given = {"factor": factor, "weights": weights - lowered, "third": third}
    found = shared_level_term(term, **given)
    for name, values in given.items():

        def value(flat, name=name, shape=values.shape):
            return shared_level_term(term, **given | {name: flat.reshape(shape)}).value

        wanted = approx_fprime(values.ravel(), value, centered=True).ravel()
        # Central differences are good to about eight digits of the value.
        assert_allclose(getattr(found, f"in_{name}").ravel(), wanted, 1e-5, 1e-7, err_msg=name)
