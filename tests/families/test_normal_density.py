"""A normal outcome under the integrators of the other families, against its closed form."""

import pytest
from numpy.testing import assert_allclose

from sm_combined import LinearMixed, Pedigree
from sm_combined.families.gaussian import Gaussian
from sm_combined.models.standard import StandardModel


class IntegratedGaussian(Gaussian):
    """It hides that the integral has a closed form."""

    is_linear = False


class Integrated(StandardModel):
    _family_type = IntegratedGaussian


def assert_same_fit(formula, data, fit_options, **options):
    closed = LinearMixed(formula, data, **options).fit(reml=False)
    model = Integrated(formula, data, **options)
    res = model.fit(reml=False, **fit_options)
    assert not res._fit.problem.plan.is_linear
    # Every integrator is exact for a normal integrand, so only the optimisers' tolerances remain.
    assert_allclose(res.model.loglike(closed.params), closed.llf, atol=1e-7)
    assert_allclose(res.llf, closed.llf, atol=1e-6)
    assert_allclose(res.params, closed.params, atol=1e-4)


@pytest.mark.parametrize(
    ("terms", "fit_options"),
    [
        ("1", {}),
        ("(1|gen)", {"method": "laplace"}),
        ("(1|gen)", {"n_points": 5}),
        ("(x|gen)", {"n_points": 3}),
        ("(1|block/plot)", {"n_points": 3}),
        ("(x|gen) + (1|block)", {"method": "laplace"}),
        ("(1|gen) + (1|block)", {"method": "ep"}),
    ],
)
@pytest.mark.parametrize("dispersion", [None, "~ site"])
def test_the_integrators_reproduce_maximum_likelihood(trial, terms, fit_options, dispersion):
    assert_same_fit(f"height ~ x + {terms}", trial, fit_options, dispersion=dispersion)


def test_laplaces_method_reproduces_the_animal_model(herd):
    related = {"animal": Pedigree(herd.frame)}
    formula = "weight ~ x + (1|animal)"
    assert_same_fit(formula, herd.records, {"method": "laplace"}, relationships=related)


def test_the_adjusted_likelihood_reproduces_reml(trial):
    formula = "height ~ x + site + (1|gen) + (1|block)"
    adjusted = Integrated(formula, trial).fit(method="laplace", reml=True)
    assert_allclose(adjusted.params, LinearMixed(formula, trial).fit().params, atol=1e-4)
