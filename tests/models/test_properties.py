"""What must hold for any data and any formula, on examples that Hypothesis draws from a seed."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special

from sm_combined import (
    BinomialBetaNormal,
    DataError,
    FormulaError,
    LinearMixed,
    Pedigree,
    PoissonGammaNormal,
    WeibullGammaNormal,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore::statsmodels.tools.sm_exceptions.ConvergenceWarning"
)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=15)
RESPONSES = {
    PoissonGammaNormal: "count",
    WeibullGammaNormal: "Surv(time, seen)",
    BinomialBetaNormal: "cbind(wins, 12 - wins)",
    LinearMixed: "height",
}
models = st.sampled_from(list(RESPONSES))
random_parts = st.sampled_from(["(1|g)", "(1|g)", "(1|g) + (1|h)", "(1|g/h)", "(x|g)"])
sizes = st.floats(-6, 6).map(lambda power: 10.0**power)


@st.composite
def tables(draw):
    """Synthetic unbalanced data with every kind of response."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    groups, spread = draw(st.integers(8, 20)), draw(st.sampled_from([0, 0.3, 1]))
    g = np.repeat(np.arange(groups), rng.integers(4, 14, groups))
    data = pd.DataFrame({"g": g, "h": rng.integers(0, 4, g.size), "x": rng.normal(size=g.size)})
    data["f"] = rng.permutation(np.array(list("abc"))[np.arange(g.size) % 3])
    eta = 0.4 * data.x + spread * rng.normal(size=groups)[g] + rng.normal(0, 0.3, g.size)
    time = (rng.exponential(size=g.size) / np.exp(eta)) ** 0.5
    return data.assign(
        count=rng.poisson(np.exp(1.3 + eta)),
        time=np.minimum(time, 1.8),
        seen=time < 1.8,
        wins=rng.binomial(12, special.expit(eta)),
        height=eta + rng.normal(size=g.size),
    )


def fit(model, data, random, fixed="f + x", **options):
    built = model(f"{RESPONSES[model]} ~ {fixed} + {random}", data, **options)
    return built.fit(reml=False) if model is LinearMixed else built.fit("laplace")


def assert_same(first, second, shift=0):
    assert first.converged == second.converged
    assume(first.converged)
    assert_allclose(first.llf, second.llf + shift, atol=1e-5)
    ratios = (float(res.heritability("g", "latent")) for res in (first, second))
    assert_allclose(*ratios, atol=5e-4)  # a flat top leaves the estimate the root of the tolerance


@seeded
@given(tables(), models, random_parts, st.randoms())
def test_the_order_and_labels_of_rows_and_groups_do_not_matter(data, model, random, shuffler):
    names = shuffler.sample([f"é {i}" for i in range(40)], 20)
    other = data.iloc[shuffler.sample(range(len(data)), len(data))]
    other = other.assign(
        g=[names[g] for g in other.g], f=other.f.map({"a": "z", "b": "y", "c": "x"})
    )
    first, second = fit(model, data, random), fit(model, other, random)
    assert_same(first, second)
    assert_allclose(first.fittedvalues, second.fittedvalues[data.index], rtol=1e-3, atol=1e-3)


# An adjusted fit reports the plain maximum as its llf, so it tests both likelihoods.
WAYS = {
    "REML": (LinearMixed, {}),
    "EP": (BinomialBetaNormal, {"method": "ep", "reml": False}),
    "adjusted": (WeibullGammaNormal, {"method": "laplace", "reml": True}),
    "adjusted EP": (PoissonGammaNormal, {"method": "ep", "reml": True}),
}
ANY_FAMILY = ["(0 + f|g)", "(f|g)", "(x||g)", "(1|g/h)", "(1|g) + (1|h)", "rr(t|g, degree=1)"]
ANY_FAMILY += ["pedigree", "matrix"]
TERMS = [(term, way) for term in ANY_FAMILY for way in ("REML", "EP", "adjusted")]
TERMS += [(term, "REML") for term in ("us(f|g)", "ar1(t|g)", "sad(t|g)", "cp(t|g)")]
TERMS += [(term, "adjusted EP") for term in ("(0 + f|g)", "pedigree")]


@pytest.fixture(scope="module")
def families():
    """Synthetic records of 24 offspring of 6 sires, with effects for every kind of term."""
    rng = np.random.default_rng(1)
    g, f, t = np.indices((24, 3, 4)).reshape(3, -1)
    h, x = rng.integers(0, 4, g.size), rng.normal(size=g.size)
    eta = rng.normal(0, 0.5, 24)[g] + rng.normal(0, 0.5, (24, 3))[g, f] + rng.normal(0, 0.3, 4)[h]
    eta += rng.normal(0, 0.35, (24, 4)).cumsum(axis=1)[g, t] + rng.normal(0.3, 0.3, 24)[g] * x
    time = (rng.exponential(size=g.size) / np.exp(eta)) ** 0.5
    columns = {
        "count": rng.poisson(np.exp(0.5 + eta)),
        "time": np.minimum(time, 1.8),
        "seen": time < 1.8,
        "wins": rng.binomial(12, special.expit(eta)),
        "height": eta + rng.normal(0, 0.5, g.size),
    }
    data = pd.DataFrame({"g": g + 1, "f": np.array(list("abc"))[f], "t": t + 1, "h": h, "x": x})
    parents = pd.DataFrame({"id": np.arange(1, 25), "sire": 101 + np.arange(24) // 4, "dam": 0})
    return data.assign(**columns).sample(frac=0.85, random_state=0).sort_index(), parents


@pytest.mark.parametrize(("term", "way"), TERMS)
def test_no_kind_of_term_depends_on_the_order_of_rows_or_levels(families, term, way):
    (data, parents), (model, options) = families, WAYS[way]
    renamed = {"f": {"a": "z", "b": "x", "c": "y"}, "h": {0: 2, 1: 0, 2: 3, 3: 1}}
    other = data.sample(frac=1, random_state=1).replace(renamed).eval("g = 25 - g")
    other_parents = parents.eval("id = 25 - id").sample(frac=1, random_state=2)

    def fitted(rows, pedigree):
        related = {"pedigree": {"g": pedigree}, "matrix": {"g": pedigree.matrix()}}.get(term)
        formula = f"{RESPONSES[model]} ~ f + x + {'(1|g)' if related else term}"
        return model(formula, rows, relationships=related).fit(**options)

    first, second = fitted(data, Pedigree(parents)), fitted(other, Pedigree(other_parents))
    assert first.converged and second.converged
    assert_allclose(first.llf, second.llf, atol=1e-5)
    # A flat top leaves the estimates the root of that tolerance.
    assert_allclose(first.bse["x"], second.bse["x"], rtol=1e-3)
    assert_allclose(first.fittedvalues, second.fittedvalues[data.index], rtol=1e-3, atol=1e-3)


@seeded
@given(tables(), models, random_parts, sizes, st.floats(-1000, 1000))
def test_the_unit_and_origin_of_a_covariate_do_not_matter(data, model, random, unit, origin):
    other = data.assign(x=unit * (data.x + origin))
    assert_same(fit(model, data, random), fit(model, other, random))


@seeded
@given(tables(), random_parts, sizes)
def test_the_unit_of_the_response_moves_only_the_constant(data, random, unit):
    other = data.assign(time=unit * data.time, height=unit * data.height)
    for model, exact in ((WeibullGammaNormal, data.seen.sum()), (LinearMixed, len(data))):
        assert_same(fit(model, data, random), fit(model, other, random), exact * np.log(unit))


@seeded
@given(
    tables(),
    models,
    st.sampled_from(["int8", "uint16", "float32", "Int64", "Float64", "object", "str"]),
    st.sampled_from(["object", "category", "string"]),
)
def test_dtypes_do_not_matter(data, model, whole, text):
    data = data.assign(count=data["count"].clip(0, 127))
    dtypes = {
        "count": whole,
        "wins": whole,
        "g": whole,
        "f": text,
        "x": "Float64",
        "seen": "boolean",
    }
    assert_same(fit(model, data, "(1|g)"), fit(model, data.astype(dtypes), "(1|g)"))


@pytest.mark.skipif(not hasattr(statsmodels.formula, "options"), reason="0.14 has only patsy")
@seeded
@given(
    tables(),
    models,
    st.sampled_from(["f * x", "0 + f + I(x**2)", "C(h) + f:x", "center(x) + (f + x):seen"]),
)
def test_the_formula_engine_does_not_matter(data, model, fixed):
    fits = []
    for engine in ("patsy", "formulaic"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(statsmodels.formula.options, "formula_engine", engine)
            fits.append(
                fit(
                    model,
                    data,
                    "(1|g)",
                    fixed.replace("seen", "height" if model is not LinearMixed else "wins"),
                )
            )
    assert_same(*fits)


@seeded
@given(tables(), models, st.sampled_from(["(1|g) + (1|h)", "(1|g/h)", "(x|g)"]))
def test_a_larger_model_never_has_a_lower_likelihood(data, model, random):
    plain = {} if model is LinearMixed else {"overdispersion": False}
    steps = [
        ("(1|g)", "x", plain),
        ("(1|g)", "f + x", plain),
        ("(1|g)", "f + x", {}),
        (random, "f + x", {}),
    ]
    fits = [fit(model, data, part, fixed, **options) for part, fixed, options in steps]
    assert (np.diff([res.llf for res in fits if res.converged]) > -1e-6).all()


PIECES = ["y", "x", "f", "g", "nope", "1", "0", "2.5", " ", "`a b`", "'", '"', "`", "é", "\\", "\n"]
PIECES += [*"~+-*/:|()[]{},.=^#", "||", "**", "(1|g)", "(x|", "C(", "I(", "log(", "offset(", "Q("]
PIECES += ["Surv(", "cbind(", "rr(x|g", "us(", "ar1(f|g)", ", degree=", " + ", "~ "]
strings = st.lists(st.sampled_from(PIECES), max_size=9).map("".join)


@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")
@settings(seeded, max_examples=1500)
@given(
    st.one_of(
        st.text(),
        strings,
        strings.map("y ~ {}".format),
        strings.map("{} ~ x".format),
        strings.map("y ~ ({})".format),
    ),
    models,
)
def test_any_string_gives_a_model_or_a_clear_error(text, model):
    rows = np.arange(24)
    data = {"y": rows % 2 + (model is WeibullGammaNormal), "x": np.sqrt(rows + 1), "g": rows // 4}
    data |= {"f": np.array(list("abc"))[rows % 3], "a b": np.cos(rows)}
    try:
        assert model(text, data, eval_env={}).nparams >= 0
    except (FormulaError, DataError) as error:
        assert str(error)
