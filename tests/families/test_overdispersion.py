"""Linear overdispersion (NB1), dispersion formulas and zero inflation."""

import mpmath
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special

from sm_combined import LinearMixed, PoissonGammaNormal, WeibullGammaNormal
from sm_combined.families.rising import rising

# From glmmTMB 1.1.5 in R 4.2.2, on the synthetic data below. A key holds the arguments of
#     m <- glmmTMB(formula, data, family = , dispformula = , ziformula = )
# and its value logLik(m), fixef(m)$cond, sqrt(diag(vcov(m)$cond)), unlist(VarCorr(m)$cond),
# fixef(m)$disp and fixef(m)$zi.
GLMMTMB = {
    ("nb1 ~ x + (1|g)", "nbinom1", "~1", "~0"): (
        -1289.403742, [1.536064, 0.334029], [0.086609, 0.041723],
        [0.205554], [1.278177], []
    ),
    ("nb1 ~ x + (1|g)", "nbinom1", "~env", "~0"): (
        -1275.389221, [1.513967, 0.328084], [0.086910, 0.040226],
        [0.216434], [0.330884, 1.144198, 1.253430], []
    ),
    ("nb1 ~ x + (1|g)", "nbinom1", "~x", "~0"): (
        -1286.624168, [1.526730, 0.364692], [0.084560, 0.043828],
        [0.196076], [1.237582, 0.235468], []
    ),
    ("nb2 ~ x + (1|g)", "nbinom2", "~env", "~0"): (
        -1258.261061, [1.477526, 0.330128], [0.091661, 0.041222],
        [0.272675], [1.284378, -0.453967, -1.009973], []
    ),
    ("nb2 ~ x + (1|g)", "nbinom2", "~x", "~0"): (
        -1264.586925, [1.484630, 0.345227], [0.091261, 0.042190],
        [0.269086], [0.763113, -0.193334], []
    ),
    ("zip ~ x + (1|g)", "poisson", "~1", "~1"): (
        -1065.575769, [1.432377, 0.311202], [0.083445, 0.027120],
        [0.244431], [], [-1.272839]
    ),
    ("zip ~ x + (1|g)", "poisson", "~1", "~x"): (
        -1058.102583, [1.421424, 0.323593], [0.084327, 0.027234],
        [0.249711], [], [-1.435731, 0.519183]
    ),
    ("zinb2 ~ x + (1|g)", "nbinom2", "~1", "~1"): (
        -1162.899984, [1.539140, 0.363965], [0.103981, 0.048037],
        [0.340579], [0.956249], [-1.147893]
    ),
    ("zinb2 ~ x + (1|g)", "nbinom2", "~1", "~x"): (
        -1159.079370, [1.520299, 0.391519], [0.105390, 0.049244],
        [0.347984], [0.917872], [-1.292189, 0.394412]
    ),
    ("zinb1 ~ x + (1|g) + (1|block)", "nbinom1", "~x", "~x"): (
        -1122.330851, [1.502209, 0.392576], [0.131152, 0.060423],
        [0.238935, 0.087138], [0.878753, 0.334790], [-1.118146, 0.336235]
    ),
    ("zinb2 ~ x + (1|g) + (1|block)", "nbinom2", "~env", "~1"): (
        -1147.611579, [1.461868, 0.347635], [0.126615, 0.044690],
        [0.326935, 0.068118], [2.569662, -1.541232, -2.203970], [-1.238053]
    ),
}  # fmt: skip


@pytest.fixture(scope="module")
def synthetic():
    """Synthetic responses of 40 genotypes crossed with 12 blocks."""
    rng = np.random.RandomState(1)  # The legacy stream is frozen, as R's stored numbers need.
    g, block = np.divmod(np.arange(480), 12)
    x, env = rng.normal(size=480), rng.randint(3, size=480)
    eta = 1.5 + 0.3 * x + rng.normal(0, 0.5, 40)[g] + rng.normal(0, 0.3, 12)[block]
    mean, k = np.exp(eta), np.array([0.2, 0.4, 0.7])[env] * np.exp(0.3 * x)
    kept = rng.uniform(size=480) > special.expit(-1.2 + 0.6 * x)
    data = pd.DataFrame({"g": g, "block": block, "x": x, "env": np.array(list("abc"))[env]})
    data["nb1"] = rng.poisson(rng.gamma(mean / (5 * k), 5 * k))
    data["nb2"] = rng.poisson(rng.gamma(1 / k, k * mean))
    data["zip"] = kept * rng.poisson(mean)
    data["zinb1"], data["zinb2"] = kept * data.nb1, kept * data.nb2
    data["time"] = (rng.exponential(size=480) / rng.gamma(1 / k, k * mean)) ** (1 / 1.5)
    data["normal"] = eta + rng.normal(0, np.sqrt(k))
    return data


def count_model(data, formula, family, dispersion, inflation):
    """The model that glmmTMB fits with these arguments."""
    return PoissonGammaNormal(
        formula,
        data,
        overdispersion={"poisson": False, "nbinom1": "linear", "nbinom2": True}[family],
        dispersion=None if dispersion == "~1" else dispersion,
        inflation=None if inflation == "~0" else inflation,
    )


@pytest.mark.parametrize("call", GLMMTMB, ids=" ".join)
def test_fits_agree_with_glmmtmb(synthetic, call):
    _, family, dispersion, _ = call
    llf, beta, bse, variances, log_dispersion, logit = GLMMTMB[call]
    res = count_model(synthetic, *call).fit(method="laplace", reml=False)
    assert_allclose(res.llf, llf, rtol=0, atol=1e-5)
    assert_allclose(res.fe_params, beta, atol=1e-4)
    assert_allclose(res.bse_fe, bse, rtol=1e-3)
    found = [res.variance_components[name].iloc[0, 0] for name in ("g", "block")[: len(variances)]]
    assert_allclose(found, variances, atol=1e-4)
    if log_dispersion:
        sign = -1 if family == "nbinom2" else 1  # Its theta is the reciprocal gamma variance.
        found = np.log(res.gamma_variance) if dispersion == "~1" else res.dispersion_params
        assert_allclose(sign * found, log_dispersion, atol=1e-4)
    if logit:
        assert_allclose(res.inflation_params, logit, atol=1e-4)
        wanted = special.expit(np.polyval(logit[::-1], synthetic.x))
        assert_allclose(res.zero_inflation, wanted, atol=1e-4)


def test_arabidopsis_fruits_favour_linear_overdispersion(arabidopsis):
    # glmmTMB(total.fruits ~ factor(rack) + factor(nutrient) + amd + (1|gen), Arabidopsis,
    #         family = nbinom1), and with nbinom2.
    data = arabidopsis.rename(columns={"total.fruits": "fruits"})
    formula = "fruits ~ C(rack) + C(nutrient) + amd + (1|gen)"
    nb1, nb2 = (
        PoissonGammaNormal(formula, data, overdispersion=kind).fit(method="laplace")
        for kind in ("linear", True)
    )
    assert_allclose([nb1.llf, nb2.llf], [-2434.150659, -2490.633031], rtol=0, atol=1e-5)
    assert_allclose(nb2.aic - nb1.aic, 112.96475, atol=1e-4)


@pytest.mark.parametrize(
    "call",
    [
        ("nb1 ~ x + (1|g)", "nbinom1", "~1", "~0"),
        ("zip ~ x + (1|g)", "poisson", "~1", "~1"),
        ("zinb2 ~ x + (1|g)", "nbinom2", "~1", "~x"),
        ("zinb1 ~ x + (1|g) + (1|block)", "nbinom1", "~x", "~x"),
    ],
    ids=" ".join,
)
def test_moments_and_ratios_agree_with_a_simulation(synthetic, call):
    res = count_model(synthetic, *call).fit(method="laplace")
    row = synthetic.x.sub(1).abs().idxmin()
    at, rng, shape = synthetic.loc[[row]], np.random.default_rng(3), (2, 50, 20_000)
    k, z = (
        np.broadcast_to(v, len(synthetic))[row] for v in (res.gamma_variance, res.zero_inflation)
    )
    sd = {name: np.sqrt(table.iloc[0, 0]) for name, table in res.variance_components.items()}

    # Pairs share a genotype and nothing else; 50 batches give the simulation's standard errors.
    eta = res.fe_params @ [1, at.x.item()] + rng.normal(0, sd["g"], shape[1:])
    rate = np.exp(eta + rng.normal(0, sd.get("block", 0), shape))
    if call[1] != "poisson":
        rate = rng.gamma(rate / k, k) if call[1] == "nbinom1" else rng.gamma(1 / k, k * rate)
    y = rng.poisson(rate) * (rng.random(shape) >= z)
    mean, variance = y.mean(axis=(0, 2)), y.var(axis=(0, 2))
    correlation = ((y[0] * y[1]).mean(axis=1) - mean**2) / variance

    for found, batches in [
        (res.predict(at, effects="population"), mean),
        (res.predict(at, which="variance", effects="population"), variance),
        (res.heritability("g", "observed", at=at).estimate, correlation),
        (res.icc("g", at=at).estimate, correlation),
    ]:
        assert_allclose(found, batches.mean(), atol=4 * batches.std(ddof=1) / np.sqrt(50))


@pytest.mark.parametrize(
    ("groups", "method"), [("(1|g)", "auto"), ("(1|g) + (1|block)", "laplace")]
)
@pytest.mark.parametrize(
    ("model", "response", "options"),
    [
        (PoissonGammaNormal, "nb1", {"overdispersion": "linear"}),
        (PoissonGammaNormal, "nb1", {"overdispersion": "linear", "dispersion": "~ env"}),
        (PoissonGammaNormal, "nb2", {"dispersion": "~ x"}),
        (PoissonGammaNormal, "zip", {"overdispersion": False, "inflation": "~ 1"}),
        (PoissonGammaNormal, "zinb2", {"dispersion": "~ env", "inflation": "~ x"}),
        (
            PoissonGammaNormal,
            "zinb1",
            {"overdispersion": "linear", "dispersion": "~ x", "inflation": "~ env"},
        ),
        (WeibullGammaNormal, "time", {"dispersion": "~ env"}),
        (WeibullGammaNormal, "time", {"dispersion": "~ x"}),
        (LinearMixed, "normal", {"dispersion": "~ x"}),
    ],
)
def test_score_and_hessian_agree_with_differences(
    synthetic, model, response, options, groups, method
):
    unfitted = model(f"{response} ~ x + {groups}", synthetic, **options)
    res = unfitted.fit() if model is LinearMixed else unfitted.fit(method)
    # Away from the maximum, where the score is not zero. Steps and errors are in standard errors.
    scale, loglike = np.asarray(res.bse), res.model.loglike
    point, h = np.asarray(res.params) + 0.5 * scale, 2e-3
    steps = h * np.diag(scale)

    def slope(centre, step):
        return (loglike(centre + step) - loglike(centre - step)) / (2 * h)

    score = [slope(point, a) for a in steps]
    hessian = [
        [(slope(point + a, b) - slope(point - a, b)) / (2 * h) for b in steps] for a in steps
    ]
    assert_allclose(res.model.score(point) * scale, score, atol=1e-5)
    assert_allclose(res.model.hessian(point) * np.outer(scale, scale), hessian, atol=1e-4)


def test_the_rising_factorial_with_a_variance_for_each_node_and_row():
    # Sums give way to an integral above 48 terms, and its series to a closed form near y k = 0.43.
    y = np.array([0, 1, 2, 24, 48, 49, 50, 1000, 1e6])
    k = np.outer([1e-12, 4e-7, 4e-4, 0.006, 0.0065, 0.02, 0.9, 1e3, 1e12], 1 + np.arange(9) / 10)
    found = rising(y, k)
    with mpmath.workdps(120):
        for (node, row), kappa in np.ndenumerate(k):

            def exact(k, n=int(y[row])):
                return mpmath.loggamma(1 / k + n) - mpmath.loggamma(1 / k) + n * mpmath.log(k)

            wanted = [float(part) for part in mpmath.diffs(exact, mpmath.mpf(kappa), 4)]
            assert_allclose(found[0, node, row], wanted[0], rtol=1e-11, atol=1e-13)
            assert_allclose(found[1:, node, row], wanted[1:], rtol=1e-10, atol=1e-60)
