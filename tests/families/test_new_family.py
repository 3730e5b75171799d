"""A family of one class, which only the tests have, under every engine."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from gamma_outcome import GammaNormal, GammaOutcome
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

from sm_combined import DataError, FormulaError, Pedigree
from sm_combined.estimation.plan import Integrator, Solver
from sm_combined.families.parameters import Shape
from sm_combined.models.standard import StandardModel

# The trapezoid rule on this grid of standard deviations is exact to rounding for these integrands.
GRID = np.linspace(-7, 7, 141)
LOG_WEIGHTS = stats.norm.logpdf(GRID) + np.log(GRID[1] - GRID[0])


@cache
def trial():
    """Synthetic: 24 genotypes in 2 plots of 4 rows, crossed with 6 blocks."""
    rng = np.random.default_rng(3)
    g, plot, _ = np.indices((24, 2, 4)).reshape(3, -1)
    data = pd.DataFrame({"g": g + 1, "plot": 2 * g + plot, "block": rng.integers(0, 6, g.size)})
    data["x"] = rng.normal(size=g.size)
    data["f"] = rng.choice(["a", "b"], g.size)
    effects = rng.normal(size=(3, 48))
    eta = 1 + 0.4 * data.x + 0.5 * effects[0, g] + 0.3 * effects[1, data["plot"]]
    eta += 0.3 * effects[2, data.block]
    return data.assign(y=rng.gamma(5, np.exp(eta) / 5))


def pedigree():
    """Four unrelated founders, and four full-sib families of them, with the matrix A."""
    ids = np.arange(24)
    sire = np.where(ids < 4, -1, ids % 2)
    dam = np.where(ids < 4, -1, 2 + ids // 2 % 2)
    genes = np.eye(24)[:, :4]
    genes[4:] = (genes[sire[4:]] + genes[dam[4:]]) / 2
    a = genes @ genes.T
    np.fill_diagonal(a, 1)
    frame = pd.DataFrame({"id": ids + 1, "sire": sire + 1, "dam": dam + 1})
    return Pedigree(frame.mask(frame == 0)), a


ML = {"reml": False}
ONE, NESTED, CROSSED = "y ~ x + (1|g)", "y ~ x + (1|g) + (1|plot)", "y ~ x + (1|g) + (1|block)"
#: By engine: the formula, the arguments of the fit, and the plan that they should lead to.
ENGINES = {
    "quadrature": (ONE, ML, Integrator.QUADRATURE, Solver.BY_GROUP),
    "nested": (NESTED, ML, Integrator.QUADRATURE, Solver.NESTED),
    "crossed": (CROSSED, {"method": "laplace", **ML}, Integrator.LAPLACE, Solver.SPARSE_CHOLESKY),
    "pedigree": (ONE, {"method": "laplace", **ML}, Integrator.LAPLACE, Solver.SPARSE_CHOLESKY),
    "EP": (ONE, {"method": "ep", **ML}, Integrator.PROPAGATION, Solver.SPARSE_CHOLESKY),
    "adjusted": (ONE, {"reml": True}, Integrator.QUADRATURE, Solver.BY_GROUP),
    "pql": (ONE, {"method": "pql"}, Integrator.CLOSED_FORM, Solver.SPARSE_CHOLESKY),
}


@cache
def fitted(engine):
    formula, options, *_ = ENGINES[engine]
    related = {"g": pedigree()[0]} if engine == "pedigree" else None
    return GammaNormal(formula, trial(), relationships=related).fit(**options)


def log_density(params, effects):
    """SciPy's gamma density of every row, for effects whose last axis is the rows."""
    data, d = trial(), params["squared_cv"]
    eta = params["Intercept"] + params["x"] * data.x.to_numpy() + effects
    return stats.gamma.logpdf(data.y.to_numpy(), 1 / d, scale=d * np.exp(eta))


def integrated(params):
    """The log-likelihood of one intercept for each genotype, by brute force."""
    rows = log_density(params, np.sqrt(params["var(g)"]) * GRID[:, None])
    groups = rows.reshape(GRID.size, 24, 8).sum(axis=2)
    return special.logsumexp(groups + LOG_WEIGHTS[:, None], axis=0).sum()


def dense_laplace(params, loadings):
    """Laplace's approximation, when the effects are ``loadings`` times standard normals."""
    data, d = trial(), params["squared_cv"]
    fixed = params["Intercept"] + params["x"] * data.x.to_numpy()
    u = np.zeros(loadings.shape[1])
    for _ in range(50):
        ratio = data.y.to_numpy() * np.exp(-fixed - loadings @ u)
        information = loadings.T * ratio / d @ loadings + np.eye(u.size)
        u += np.linalg.solve(information, loadings.T @ (ratio - 1) / d - u)
    at_mode = log_density(params, loadings @ u).sum() - u @ u / 2
    return at_mode - np.linalg.slogdet(information)[1] / 2


def indicators(name):
    return pd.get_dummies(trial()[name]).to_numpy(float)


def test_without_random_terms_it_is_the_gamma_glm():
    data = trial()
    res = GammaNormal("y ~ x", data).fit(reml=False)
    family = sm.families.Gamma(sm.families.links.Log())
    glm = sm.GLM.from_formula("y ~ x", data, family=family).fit(tol=1e-13)
    best = optimize.minimize_scalar(
        lambda d: -family.loglike(data.y, glm.mu, scale=d), bounds=(0.1, 3), options={"xatol": 1e-9}
    )
    assert_allclose(res.params, [*glm.params, best.x], rtol=1e-6)
    assert_allclose(res.llf, -best.fun, rtol=1e-10)
    assert_allclose(res.predict(), glm.mu, rtol=1e-6)
    assert "squared_cv" in str(res.summary())
    arrays = GammaNormal(data.y, sm.add_constant(data.x)).fit(reml=False)
    assert_allclose(arrays.params, res.params, rtol=1e-8)


def test_quadrature_maximises_the_integral():
    res = fitted("quadrature")
    assert_allclose(res.llf, integrated(res.params), atol=1e-4)  # the accuracy that fit() states
    for step in np.diag(0.05 * res.bse):
        assert max(integrated(res.params + step), integrated(res.params - step)) < res.llf


def test_nested_quadrature_gives_the_double_integral():
    res = fitted("nested")
    outer, inner = (np.sqrt(res.params[name]) * GRID for name in ("var(g)", "var(plot)"))
    rows = log_density(res.params, np.add.outer(inner, outer)[..., None])
    plots = rows.reshape(GRID.size, GRID.size, 24, 2, 4).sum(axis=-1)
    groups = special.logsumexp(plots + LOG_WEIGHTS[:, None, None, None], axis=0).sum(axis=-1)
    wanted = special.logsumexp(groups + LOG_WEIGHTS[:, None], axis=0).sum()
    assert_allclose(res.llf, wanted, atol=1e-4)


def test_sparse_laplace_with_crossed_terms_is_the_dense_one():
    res = fitted("crossed")
    loadings = [np.sqrt(res.params[f"var({name})"]) * indicators(name) for name in ("g", "block")]
    assert_allclose(res.llf, dense_laplace(res.params, np.hstack(loadings)), atol=1e-7)


def test_sparse_laplace_with_a_pedigree_is_the_dense_one():
    res = fitted("pedigree")
    root = np.linalg.cholesky(res.params["var(g)"] * pedigree()[1])
    assert_allclose(res.llf, dense_laplace(res.params, indicators("g") @ root), atol=1e-7)


def test_expectation_propagation_is_nearer_the_integral_than_laplaces_method():
    res = fitted("EP")
    exact = integrated(res.params)
    laplace = dense_laplace(res.params, np.sqrt(res.params["var(g)"]) * indicators("g"))
    assert abs(res.llf - exact) < abs(laplace - exact) / 2


def test_the_adjustment_gives_back_the_degree_of_freedom_of_the_intercept():
    # In a balanced linear model, REML's variance of the group means is 24/23 of ML's.
    def between(res):
        return res.params["var(g)"] + res.params["squared_cv"] / 8

    gain = between(fitted("adjusted")) / between(fitted("quadrature")) - 1
    assert_allclose(gain, 1 / 23, rtol=0.1)


def test_pseudo_likelihood_is_reml_on_its_own_working_response():
    res, data = fitted("pql"), trial()
    mean = res.predict(effects="conditional")
    # Under the log link a gamma outcome's working weights are all 1.
    working = data.assign(z=np.log(mean) + data.y / mean - 1)
    linear = sm.MixedLM.from_formula("z ~ x", working, groups="g").fit(method="bfgs", gtol=1e-8)
    wanted = [*linear.fe_params, linear.scale, linear.cov_re.iloc[0, 0]]
    assert_allclose(res.params, wanted, rtol=1e-5)


@pytest.mark.parametrize("engine", ENGINES)
def test_every_engine_answers_with_the_closed_forms_of_the_lognormal(engine):
    res, (*_, integrator, solver) = fitted(engine), ENGINES[engine]
    plan = res._fit.problem.plan
    assert res.converged
    assert (plan.integrator, plan.solver) == (integrator, solver)
    assert plan.is_adjusted == (engine == "adjusted")
    assert "Gamma-Normal" in str(res.summary())

    d, g = res.params["squared_cv"], res.params["var(g)"]
    s = res.params.filter(like="var(").sum()
    relative_variance = (1 + d) * np.exp(s) - 1
    wanted = {
        "observed": np.expm1(g) / relative_variance,
        "narrow": g / relative_variance,
        "latent": g / (s + d),
        "combined": 1 - np.exp(-g) * ((1 + d) * np.exp(s - g) - 1) / relative_variance,
    }
    for definition, value in wanted.items():
        ratio = res.heritability("g", definition=definition, population="base")
        assert_allclose(ratio.estimate, value, rtol=1e-7, err_msg=definition)
    lower, upper = np.ravel(ratio.conf_int())
    assert 0 < lower < value < upper < 1

    mean = np.exp(res.params["Intercept"] + res.params["x"] * trial().x + s / 2)
    assert_allclose(res.predict(effects="population"), mean, rtol=1e-9)
    drawn = np.asarray(res.simulate(2000, seed=1, effects="population"))
    by_replicate = (drawn.T / mean.to_numpy()).mean(axis=1)
    assert abs(by_replicate.mean() - 1) < 4 * stats.sem(by_replicate)


def test_a_dispersion_by_level_is_that_of_separate_fits():
    data = trial()
    joint = GammaNormal("y ~ f * x", data, dispersion="~ f").fit(reml=False)
    for level, rows in data.groupby("f"):
        alone = GammaNormal("y ~ x", rows).fit(reml=False)
        assert_allclose(joint.params[f"squared_cv({level})"], alone.params["squared_cv"], rtol=1e-6)


def test_it_refuses_what_it_cannot_take():
    data = trial()
    with pytest.raises(DataError, match=r"'y' must be positive, but has 0.* in row 3"):
        GammaNormal(ONE, data.assign(y=data.y.mask(data.index == 3, 0)))
    with pytest.raises(FormulaError, match="is a time"):
        GammaNormal("Surv(y, x > 0) ~ 1", data)
    with pytest.raises(ValueError, match="not fitted by method='moments'"):
        GammaNormal(ONE, data).fit(method="moments")
    with pytest.raises(ValueError, match="squared_cv multiplies the variance already"):
        GammaNormal(ONE, data).fit(method="pql", residual_scale=True)


def test_a_shape_without_a_role_needs_the_likelihood():
    class Unexplained(GammaOutcome):
        def declare(self):
            return [Shape("d", "squared_cv")]

    class Model(StandardModel):
        _family_type = Unexplained

    model = Model(ONE, trial())
    assert_allclose(model.fit(reml=False).params, fitted("quadrature").params, rtol=1e-4)
    with pytest.raises(ValueError, match="cannot estimate squared_cv"):
        model.fit(method="pql")
    with pytest.raises(ValueError, match="takes no dispersion formula"):
        Model(ONE, trial(), dispersion="~ f")
