from dataclasses import replace

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from sm_combined.families.counts import Counts, Poisson
from sm_combined.families.derivatives import keys
from sm_combined.families.gamma import gamma_term, log_gamma_moment
from sm_combined.families.parameters import Shapes
from sm_combined.families.proportions import Binomial, Proportions
from sm_combined.families.rising import rising
from sm_combined.families.time_records import Times
from sm_combined.families.times import Weibull

mpmath.mp.dps = 60


def log_survival(t, eta, r, k):
    return -mpmath.log1p(k * mpmath.exp(eta) * mpmath.mpf(t) ** r) / k


def time_formula(lower, upper, entry):
    def loglike(eta, r, k):
        below = log_survival(lower, eta, r, k)
        if lower == upper:
            value = mpmath.log(r * mpmath.mpf(lower) ** (r - 1)) + eta + (1 + k) * below
        elif np.isinf(upper):
            value = below
        else:
            value = below + mpmath.log(-mpmath.expm1(log_survival(upper, eta, r, k) - below))
        return value - log_survival(entry, eta, r, k)

    return Weibull(True), Times(*(np.array([t], float) for t in (lower, upper, entry))), loglike


def count_formula(y):
    def loglike(eta, r, k):
        rising = mpmath.fsum(mpmath.log1p(j * k) for j in range(y)) - mpmath.loggamma(y + 1)
        return rising + y * eta - (y + 1 / k) * mpmath.log1p(k * mpmath.exp(eta))

    return Poisson(True), Counts(np.array([float(y)])), loglike


def linear_count_formula(y):
    def loglike(eta, r, k):
        return count_formula(y)[2](eta, r, k / mpmath.exp(eta))

    return Poisson(True, linear=True), Counts(np.array([float(y)])), loglike


def inflated(family, response, formula):
    def loglike(eta, z, k):
        return mpmath.log(z * (response.y[0] == 0) + (1 - z) * mpmath.exp(formula(eta, 1, k)))

    return replace(family, inflated=True), response, loglike


def proportion_formula(y, n, link):
    def loglike(eta, r, k):
        p, q = (
            1 / (1 + mpmath.exp(-x)) if link == "logit" else mpmath.ncdf(x) for x in (eta, -eta)
        )
        ratio = mpmath.rf(p / k, y) * mpmath.rf(q / k, n - y) / mpmath.rf(1 / k, n)
        return mpmath.log(mpmath.binomial(n, y) * ratio)

    return (
        Binomial(True, link=link),
        Proportions(np.array([y], float), np.array([n - y], float)),
        loglike,
    )


OTHER_ROWS = {
    "linear zero": linear_count_formula(0),
    "linear count": linear_count_formula(70),
    "inflated zero": inflated(*count_formula(0)),
    "inflated count": inflated(*count_formula(3)),
    "inflated linear zero": inflated(*linear_count_formula(0)),
    "logit": proportion_formula(4, 70, "logit"),
    "probit": proportion_formula(3, 5, "probit"),
    "all successes": proportion_formula(6, 6, "probit"),
}
ROWS = {
    "zero": count_formula(0),
    "count": count_formula(7),
    "exact": time_formula(1.3, 1.3, 0),
    "right": time_formula(1.3, np.inf, 0),
    "left": time_formula(0, 0.8, 0),
    "interval": time_formula(0.6, 1.4, 0),
    "delayed": time_formula(1.3, 1.3, 0.4),
    "delayed interval": time_formula(0.6, 1.4, 0.4),
}


@pytest.mark.parametrize(
    ("row", "eta", "k"),
    [
        *((row, *at) for row in ROWS | OTHER_ROWS for at in [(0.4, 0.7), (1.0, 1e-7), (0.2, 0.04)]),
        *((row, *at) for row in ROWS for at in [(130, 9), (-150, 1)]),
        *((row, *at) for row in OTHER_ROWS for at in [(5, 0.3), (-7, 0.3)]),
    ],
)
def test_every_derivative_matches_high_precision_differences(row, eta, k):
    family, response, formula = (ROWS | OTHER_ROWS)[row]
    # A formula's second argument is the inflation if there is one, and else the Weibull shape.
    letters, other = ("ezk", 0.2) if "z" in family.symbols else ("erk", 1.7)
    density, shapes = family.density(response, np.zeros(1)), Shapes(k=k, **{letters[1]: other})
    table = density.terms(np.array([[eta]], float), shapes, 4, family.symbols)
    constants = density.constants(shapes, family.symbols)
    assert set(table) == set(keys(4, family.symbols))
    for name, part in table.items():
        wanted = mpmath.diff(formula, (eta, other, k), [name.count(letter) for letter in letters])
        assert_allclose(part[0] + constants.get(name, 0), float(wanted), 1e-9, 1e-9, err_msg=name)


def test_the_compiled_exp_and_log_are_as_good_as_numpys():
    x = np.linspace(-190, 99, 20001)[None]
    for k in (0.0, 1e-9, 0.3, 50.0):
        wanted = np.log1p(k * np.exp(x)) / k if k else np.exp(x)
        assert_allclose(-gamma_term(x, np.zeros(x.size), k, 0, False)[""], wanted, rtol=1e-14)


def log_rising(y, k):
    return mpmath.loggamma(1 / k + y) - mpmath.loggamma(1 / k) + y * mpmath.log(k)


@pytest.mark.parametrize("k", [1e-9, 1e-6, 0.004, 0.02, 0.4, 1e9])
@pytest.mark.parametrize("y", [0, 1, 3, 48, 49, 300, 10**6])
def test_the_rising_factorial_holds_its_digits_down_to_the_poisson_limit(k, y):
    with mpmath.workdps(120):
        wanted = [
            float(mpmath.diff(lambda k: log_rising(y, k), mpmath.mpf(k), n)) for n in range(5)
        ]
    found = rising(np.array([y], float), np.array([[k]])).ravel()
    assert_allclose(found[0], wanted[0], rtol=1e-11, atol=1e-13)
    assert_allclose(found[1:], wanted[1:], rtol=1e-10, atol=1e-60)


@pytest.mark.parametrize("k", [1e-12, 1e-4, 0.024, 0.031, 0.4])
@pytest.mark.parametrize("power", [-2.0, -0.05, 1.5])
def test_moments_of_the_gamma_effect(k, power):
    wanted = float(log_rising(power, mpmath.mpf(k)))
    assert_allclose(log_gamma_moment(power, np.array(k)), wanted, atol=1e-13)


def simulate(family, eta, b, shapes, rng):
    """Outcomes from the model's definition, without the package's sampler."""
    rate = np.exp(eta + b) * (rng.gamma(1 / shapes.k, shapes.k, b.shape) if shapes.k else 1)
    if isinstance(family, Poisson):
        return rng.poisson(rate)
    return (rng.exponential(size=b.shape) / rate) ** (1 / shapes.r)


MOMENT_CASES = [
    (Poisson(True), 1.6, 0.25, Shapes(k=0.5)),
    (Poisson(False), -0.5, 0.4, Shapes()),
    (Weibull(True), 0.3, 0.25, Shapes(r=2.0, k=0.2)),
    (Weibull(False), 0.3, 0.15, Shapes(r=1.0, k=0.0)),
    (Weibull(True), -110.0, 0.21, Shapes(r=38.0, k=0.66)),
]


@pytest.mark.parametrize(("family", "eta", "d", "shapes"), MOMENT_CASES)
def test_moments_and_ratios_match_a_large_simulation(family, eta, d, shapes):
    rng = np.random.default_rng(1)
    b = rng.normal(0, np.sqrt(d), 2_000_000)
    first, second = (simulate(family, eta, b, shapes, rng) for _ in range(2))
    without_genes = simulate(family, eta, 0 * b, shapes, rng)
    at = (np.array([eta]), np.array([d]))
    mean = np.exp(family.log_mean(*at, shapes))
    assert_allclose(mean, first.mean(), rtol=4e-3)  # four standard errors in the worst case
    variance = mean**2 * np.exp(family.log_relative_variance(*at, shapes))
    assert_allclose(variance, first.var(), rtol=0.015)
    simulated = {
        "combined": 1 - without_genes.var() / first.var(),
        "observed": np.corrcoef(first, second)[0, 1],
        "narrow": np.corrcoef(first, b)[0, 1] ** 2,
    }
    if isinstance(family, Weibull):
        simulated["latent"] = np.corrcoef(np.log(first), b)[0, 1] ** 2
    for definition, value in simulated.items():
        assert_allclose(family.share(definition, *at, at[1], shapes), value, atol=0.006)


@pytest.mark.parametrize(("family", "eta", "d", "shapes"), MOMENT_CASES)
def test_the_sampler_draws_from_the_model(family, eta, d, shapes):
    rng = np.random.default_rng(2)
    drawn = family.draw(rng, np.full((1, 50_000), eta), shapes, None)[0]
    assert stats.ks_2samp(drawn, simulate(family, eta, np.zeros(50_000), shapes, rng)).pvalue > 1e-3


@pytest.mark.parametrize(
    ("family", "eta", "d", "shapes", "printed"),
    [
        (Weibull(True), 0.0, 0.21, Shapes(r=37.88, k=1 / 1.52), 0.0770),
        (Weibull(False), 0.0, 0.09, Shapes(r=25.5), 0.0549),
        (Poisson(False), 2.793, 0.005, Shapes(), 0.0781),
        (Poisson(False), 2.800, 0.016, Shapes(), 0.2172),
    ],
)
def test_the_thesis_estimates_give_its_heritabilities(family, eta, d, shapes, printed):
    eta, d = np.array([eta]), np.array([d])
    assert_allclose(family.share("combined", eta, d, d, shapes), printed, atol=1e-4)
