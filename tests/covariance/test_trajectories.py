"""Trajectory fits against dense algebra on covariances written out from their definitions."""

import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import trajectories_data as synthetic
from numpy.testing import assert_allclose
from scipy import linalg, special

from sm_combined import LinearMixed, Pedigree

OCCASIONS = np.array([1.0, 2, 4, 5, 8])


def unstructured(values):
    size = int(np.sqrt(2 * len(values)))
    lower = np.zeros((size, size))
    lower[np.tril_indices(size)] = values
    return lower + np.tril(lower, -1).T


def at_occasions(matrix):
    def function(values, times, ends):
        at = np.searchsorted(OCCASIONS, times)
        return matrix(values)[np.ix_(at, at)]

    return function


# Each term's number of parameters, and its covariance at some times.
STRUCTURES = {
    "us(t|{})": (15, at_occasions(unstructured)),
    "ar1(t|{})": (2, at_occasions(lambda p: synthetic.ar1(OCCASIONS, p[0], [], p[1]))),
    "ar1(t|{}, heterogeneous=True)": (
        6,
        at_occasions(lambda p: synthetic.ar1(OCCASIONS, p[0], p[1:5], p[5])),
    ),
    "sad(t|{})": (4, at_occasions(lambda p: synthetic.sad(OCCASIONS, p[0], p[1:3], p[3:]))),
    "sad(t|{}, order=2)": (
        5,
        at_occasions(lambda p: synthetic.sad(OCCASIONS, p[0], p[1:3], p[3:])),
    ),
    "rr(t|{}, degree=1)": (3, lambda p, t, ends: synthetic.rr(t, unstructured(p), ends)),
    "cp(t|{})": (3, lambda p, t, ends: synthetic.cp(t, p[0], p[1:2], p[2], ends=ends)),
    "cp(t|{}, degree=0, stationary=False)": (
        3,
        lambda p, t, ends: synthetic.cp(t, p[0], [], p[1], p[2], ends),
    ),
    "(1|{})": (1, lambda p, t, ends: np.full((len(t), len(t)), p[0])),
}
US, AR1, ARH, SAD1, SAD2, RR, CP, TRANSFORMED, INTERCEPT = STRUCTURES
CASES = {
    "sires": ([(SAD1, "sire"), (SAD2, "cow")], {}),
    "no noise": ([(AR1, "sire"), (US, "cow")], {"residual": False}),
    "maximum likelihood": ([(ARH, "cow"), (RR, "sire")], {"residual": False, "reml": False}),
    "crossed": ([(INTERCEPT, "day"), (CP, "sire"), (TRANSFORMED, "cow")], {}),
    "noise by group": ([(RR, "sire"), (AR1, "cow")], {"dispersion": "~ side"}),
    "families alone": ([(SAD1, "sire")], {}),
    "pedigree": ([(CP, "animal"), (SAD1, "cow")], {"residual": False}),
    "matrix": ([(AR1, "animal"), (RR, "cow")], {"matrix": True}),
    "relatives alone": ([(SAD1, "animal")], {"residual": False}),
    "continuous": ([(RR, "sire"), (TRANSFORMED, "cow"), (INTERCEPT, "day")], {"jitter": True}),
    "continuous sires": ([(CP, "sire"), (CP, "cow")], {"jitter": True}),
    "continuous pedigree": ([(CP, "animal"), (CP, "cow")], {"jitter": True, "residual": False}),
}


def herd_of(jitter, seed=3):
    """Synthetic: 64 daughters of 16 sires, in shuffled rows, with a fifth of the records lost."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"cow": np.arange(64).repeat(5), "t": np.tile(OCCASIONS, 64)})
    data = data.assign(sire=data.cow // 4, animal=data.cow + 16, day=rng.integers(0, 9, 320))
    data = data.assign(x=rng.normal(size=320), side=rng.choice(["left", "right"], 320))
    data["t"] += jitter * rng.uniform(-0.45, 0.45, 320)
    covariance = synthetic.cp(data.t, 1, [0.4], 0.8) * np.equal.outer(*[data.sire.to_numpy()] * 2)
    covariance += synthetic.cp(data.t, 2, [0.5], 0.7) * np.equal.outer(*[data.cow.to_numpy()] * 2)
    root = np.linalg.cholesky(covariance + 0.4 * np.eye(320))
    data["y"] = (
        0.5 * data.t + data.x + rng.normal(0, 0.5, 9)[data.day] + root @ rng.normal(size=320)
    )
    return data.sample(frac=0.8, random_state=1)


class Dense:
    """The same model in full matrices, at reported parameters."""

    def __init__(self, data, terms, options):
        self.data, self.terms, self.reml = data, terms, options.get("reml", True)
        self.x = np.column_stack([np.ones(len(data)), data.t, data.x])
        self.noise = np.ones((len(data), int(options.get("residual", True))))
        if "dispersion" in options:
            self.noise = pd.get_dummies(data.side).to_numpy(float)
        descent = np.eye(80)
        descent[16:, :16] = 0.5 * np.eye(16).repeat(4, axis=0)
        self.a = descent * np.where(np.arange(80) < 16, 1, 0.75) @ descent.T

    def kinship(self, grouping, first, second):
        pair = np.ix_(np.asarray(first), np.asarray(second))
        return (self.a if grouping == "animal" else np.eye(80))[pair]

    def function(self, params, position, times):
        counts = [STRUCTURES[structure][0] for structure, _ in self.terms]
        start = 3 + self.noise.shape[1] + sum(counts[:position])
        values = np.asarray(params)[start : start + counts[position]]
        return STRUCTURES[self.terms[position][0]][1](values, np.asarray(times), self.data.t)

    def random(self, params, rows):
        return sum(
            self.function(params, position, rows.t) * self.kinship(name, rows[name], rows[name])
            for position, (_, name) in enumerate(self.terms)
        )

    def v(self, params):
        noise = self.noise @ np.asarray(params)[3 : 3 + self.noise.shape[1]]
        return self.random(params, self.data) + np.diag(noise)

    def loglike(self, params):
        root = np.linalg.cholesky(self.v(params))
        errors = self.data.y.to_numpy() - self.x @ params[:3]
        scaled = linalg.solve_triangular(root, np.column_stack([errors, self.x]), lower=True)
        deviance = np.log(2 * np.pi * root.diagonal() ** 2).sum() + scaled[:, 0] @ scaled[:, 0]
        information = scaled[:, 1:].T @ scaled[:, 1:] / (2 * np.pi)
        return -(deviance + self.reml * np.linalg.slogdet(information)[1]) / 2

    def fixed_covariance(self, params):
        return np.linalg.inv(self.x.T @ np.linalg.solve(self.v(params), self.x))

    def projection(self, params):
        inverse = np.linalg.inv(self.v(params))
        return inverse - inverse @ self.x @ self.fixed_covariance(params) @ self.x.T @ inverse

    def blups(self, params, position, levels, times):
        """Predictions and their errors, by level and then time."""
        name, count = self.terms[position][1], len(times)
        both = self.function(params, position, np.append(times, self.data.t))
        cross = self.kinship(name, levels, self.data[name])[:, None] * both[:count, count:]
        cross = cross.reshape(-1, len(self.data))
        prior = np.outer(self.kinship(name, levels, levels).diagonal(), both.diagonal()[:count])
        weights = cross @ self.projection(params)
        return weights @ self.data.y.to_numpy(), prior.ravel() - (weights * cross).sum(axis=1)


def slopes(function, params, step=1e-5):
    return np.array(
        [
            (function(params + h) - function(params - h)) / (2 * step)
            for h in step * np.eye(len(params))
        ]
    )


@pytest.fixture(scope="module", params=CASES)
def case(request):
    terms, options = CASES[request.param]
    data = herd_of(options.get("jitter", False))
    dense = Dense(data, terms, options)
    arguments = {name: options[name] for name in ("residual", "dispersion") if name in options}
    if any(name == "animal" for _, name in terms):
        sires = np.append(np.full(16, np.nan), np.arange(16).repeat(4))
        pedigree = Pedigree(
            pd.DataFrame({"id": np.arange(80), "sire": sires, "dam": np.nan}), unknown=()
        )
        related = pd.DataFrame(dense.a) if "matrix" in options else pedigree
        arguments["relationships"] = {"animal": related}
    formula = "y ~ t + x + " + " + ".join(structure.format(name) for structure, name in terms)
    res = LinearMixed(formula, data, **arguments).fit(dense.reml)
    trajectories = [
        (t, name) for t, (structure, name) in enumerate(terms) if structure != INTERCEPT
    ]
    return SimpleNamespace(
        res=res, dense=dense, data=data, params=res.params.to_numpy(), trajectories=trajectories
    )


def times_for(case, position):
    is_continuous = case.dense.terms[position][0] in (RR, CP, TRANSFORMED)
    return np.array([0.5, 2, 3.3, 9]) if is_continuous else OCCASIONS[[3, 0, 1]]


def test_the_estimate_is_a_maximum_of_the_dense_likelihood(case):
    res, dense = case.res, case.dense
    assert res.converged
    assert_allclose(res.llf, dense.loglike(case.params), atol=1e-6)
    assert_allclose(res.cov_params().iloc[:3, :3], dense.fixed_covariance(case.params), rtol=1e-4)
    gradient = slopes(dense.loglike, case.params)
    assert gradient @ res.cov_params() @ gradient < 1e-6  # squared standard errors from the top


def test_the_hessian_keeps_its_digits_where_the_residual_variance_is_zero():
    terms, options = CASES["matrix"]
    data = herd_of(False)
    dense, formula = Dense(data, terms, options), "y ~ t + x + ar1(t|animal) + rr(t|cow, degree=1)"
    errors = []
    for seed in range(3):  # only the rounding depends on the order of the rows
        rows = data.sample(frac=1, random_state=seed)
        res = LinearMixed(formula, rows, relationships={"animal": pd.DataFrame(dense.a)}).fit()
        assert res.params["var(residual)"] == 0
        errors.append(res.bse)
    assert_allclose(errors[1:], [errors[0]] * 2, rtol=0.02)

    def on_the_boundary(free):  # the cows' covariance has rank one
        a, b = free[5:]
        return dense.loglike(np.array([*free[:3], 0, *free[3:5], a * a, a * b, b * b]))

    params = res.params.to_numpy()
    free = np.array([*params[:3], *params[4:6], np.sqrt(params[6]), params[7] / np.sqrt(params[6])])
    hessian = slopes(lambda at: slopes(on_the_boundary, at, 1e-3), free, 1e-3)
    expected = np.sqrt(np.linalg.inv(-hessian).diagonal())
    assert_allclose(res.bse[["var(animal)", "rho(animal)"]], expected[3:5], rtol=0.02)


def test_the_score_and_hessian_are_those_of_the_dense_likelihood(case):
    model, names = case.res.model, case.res.params.index
    params = np.where(names.str.startswith(("cov", "rho")), 0.9, 1) * case.params
    params += 0.1 * names.str.contains("var")
    assert_allclose(model.loglike(params), case.dense.loglike(params), atol=1e-8)
    assert_allclose(model.score(params), slopes(case.dense.loglike, params), rtol=1e-5, atol=1e-5)
    way = 1e-4 * np.random.default_rng(0).normal(size=params.size)
    second = sum(w * case.dense.loglike(params + k * way) for k, w in [(-1, 1), (0, -2), (1, 1)])
    assert_allclose(way @ model.hessian(params) @ way, second, rtol=1e-3)


def test_covariance_functions_and_curves_are_the_dense_ones(case):
    # Under df="subjects" the errors of BLUPs are taken at the estimates, as the dense ones are.
    res = case.res.model.fit(case.dense.reml, start_params=case.params, df="subjects")
    params = res.params.to_numpy()
    for position, name in case.trajectories:
        times = times_for(case, position)
        curve = res.trajectory(name, times)
        assert_allclose(curve.covariance, case.dense.function(params, position, times), 1e-9)
        table = curve.blups()
        modes, errors = case.dense.blups(params, position, table.index.unique(0), times)
        assert_allclose(table.estimate, modes, atol=1e-5)
        assert_allclose(table.se**2, errors, atol=1e-5)
        if case.dense.terms[position][0] != RR:  # its effects are the values at the default times
            assert_allclose(
                case.res.blups(name).iloc[:, :2] ** 2,
                case.res.trajectory(name).blups().iloc[:, :2] ** 2,
                atol=1e-7,
            )


def new_rows(case):
    rows = case.data.sort_values(["cow", "t"]).iloc[[0, 1, 2, 5, 6, 30]]
    kinds = {structure for structure, _ in case.dense.terms}
    return rows.assign(t=rows.t + 0.3 * (kinds <= {RR, CP, TRANSFORMED, INTERCEPT}))


def test_predictions_are_the_dense_ones(case):
    res, dense, count = case.res, case.dense, len(case.data)
    rows = pd.concat([case.data, new_rows(case)], ignore_index=True)
    covariance = dense.random(case.params, rows)
    fixed = np.column_stack([np.ones(len(rows)), rows.t, rows.x]) @ case.params[:3]
    wanted = fixed + covariance[:, :count] @ dense.projection(case.params) @ case.data.y.to_numpy()
    assert_allclose(res.fittedvalues, wanted[:count], atol=1e-5)
    assert_allclose(res.predict(rows[count:]), wanted[count:], atol=1e-5)
    inverse, cross = np.linalg.inv(dense.v(case.params)), covariance[:, :count]
    left = np.column_stack([np.ones(len(rows)), rows.t, rows.x]) - cross @ inverse @ dense.x
    errors = covariance - cross @ inverse @ cross.T
    errors = (errors + left @ dense.fixed_covariance(case.params) @ left.T).diagonal()
    assert_allclose(res.get_prediction().se ** 2, errors[:count], atol=1e-5)
    assert_allclose(res.get_prediction(rows[count:]).se ** 2, errors[count:], atol=1e-5)
    variances = res.predict(which="variance", effects="population")
    assert_allclose(variances, dense.v(case.params).diagonal())


def test_quantile_residuals_leave_out_each_row(case):
    inverse = np.linalg.inv(case.dense.v(case.params))
    errors = inverse @ (case.data.y - case.dense.x @ case.params[:3]) / np.sqrt(inverse.diagonal())
    found = case.res.quantile_residuals(4000, seed=0)
    assert_allclose(special.ndtr(found), special.ndtr(errors), atol=4.5 * 0.5 / np.sqrt(4000))


def test_simulations_have_the_fitted_covariance(case):
    rows = new_rows(case)
    wanted = case.dense.random(case.params, rows)
    wanted += np.diag(case.res.predict(rows, which="variance", effects="typical"))
    found = np.cov(case.res.simulate(20_000, seed=1, exog=rows))
    errors = np.sqrt((np.outer(wanted.diagonal(), wanted.diagonal()) + wanted**2) / 20_000)
    assert (abs(found - wanted) < 4.5 * errors).all()


def test_heritability_and_correlations_have_delta_method_errors(case):
    res, dense = case.res, case.dense
    position, name = min(case.trajectories, key=lambda pair: pair[1] == "cow")
    times = np.unique(new_rows(case).t)

    def ratios(params):
        parts = [dense.function(params, t, times) for t in range(len(dense.terms))]
        total = sum(parts).diagonal() + (params[3] if dense.noise.size else 0)
        own = parts[position]
        return np.append(own.diagonal() / total, own[0, 1] / np.sqrt(own[0, 0] * own[1, 1]))

    gradient, curve = slopes(ratios, case.params), res.trajectory(name, times)
    errors = np.sqrt((res.cov_params().to_numpy() @ gradient * gradient).sum(axis=0).clip(0))
    table = pd.concat([curve.heritability(at={"side": "left"}), curve.correlations()[:1]])
    assert_allclose(table.estimate, ratios(case.params), rtol=1e-8)
    assert_allclose(table.se.fillna(0), errors, rtol=1e-4, atol=1e-7)
    assert not ((table.lower > table.estimate) | (table.upper < table.estimate)).any()


def test_degrees_of_freedom_are_the_dense_ones(case):
    res, dense, params = case.res, case.dense, case.params
    gradient = slopes(lambda p: dense.fixed_covariance(p).diagonal(), params)
    spread = (res.cov_params().to_numpy() @ gradient * gradient).sum(axis=0)
    assert_allclose(res.fixed_effects().df, 2 * res.bse_fe**4 / spread, rtol=1e-3)
    if dense.reml and not res.at_boundary:
        moves, p = slopes(dense.v, params)[3:], dense.projection(params)
        weights = np.linalg.solve(dense.v(params), dense.x) @ dense.fixed_covariance(params)
        expected = np.einsum("rij,sji->rs", p @ moves, p @ moves) / 2
        pulled = moves @ weights
        extra = np.einsum("rs,rik,sik->k", np.linalg.inv(expected), pulled, p @ pulled)
        assert_allclose(res.fixed_effects("kenward-roger").se ** 2, res.bse_fe**2 + 2 * extra, 1e-4)


def test_a_fit_is_summarised_and_saved(case):
    res, name = case.res, case.trajectories[0][1]
    limits = res.conf_int().drop(res.at_boundary)
    assert limits.notna().all(axis=None) and (limits[0] < limits[1]).all()
    assert (abs(limits[limits.index.str.startswith("rho")]) <= 1).all(axis=None)
    copy = pickle.loads(pickle.dumps(res.trajectory(name)))
    assert_allclose(copy.blups(), res.trajectory(name).blups(), atol=1e-7)
    assert res.params.index[-1] in pickle.loads(pickle.dumps(res)).summary().as_text()
