"""Work that is sent to joblib's workers gives what it gives in one process."""

import multiprocessing
import warnings

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sm_combined import BinomialBetaNormal, LinearMixed, WeibullGammaNormal, fit_many

QUIET = {"progress": False}


@pytest.fixture(params=["threading", "multiprocessing"])
def backend(request):
    if request.param == "multiprocessing" and multiprocessing.get_start_method() != "fork":
        pytest.skip("Fresh processes take long to start")
    with joblib.parallel_config(request.param), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")
        yield


def test_each_backend_gives_the_same_refits_limits_and_tables(backend, trial):
    def squared(x):
        return x**2

    right = "np.abs(x) + squared(x) + (1|gen) + (1|block)"
    res = LinearMixed(f"height ~ {right}", trial).fit()
    found = []
    for n_jobs in (1, 2):
        many = fit_many(
            LinearMixed,
            f"~ {right}",
            trial,
            ["height", "y"],
            by="site",
            heritability={"genetic": "gen"},
            n_jobs=n_jobs,
            **QUIET,
        )
        refits = res.bootstrap(8, seed=1, n_jobs=n_jobs, **QUIET).params
        limits = res.profile("var(gen)", n_jobs=n_jobs, **QUIET).conf_int()
        found.append([many, refits, limits])
    for alone, shared in zip(*found, strict=True):
        pd.testing.assert_frame_equal(shared, alone, rtol=1e-4)


def test_fit_many_bootstraps_each_trait_with_its_own_censoring(backend):
    rng, g = np.random.default_rng(0), np.arange(10).repeat(10)
    # It takes this many traits for two to share a batch, and so a design.
    data, traits = pd.DataFrame({"g": g}), [f"t{j}" for j in range(9)]
    for j, name in enumerate(traits):
        time = (rng.exponential(size=g.size) / np.exp(rng.normal(0, 0.8, 10)[g])) ** 0.4
        end = 0.6 if j % 2 else 5
        data[name], data[f"{name}_seen"] = time.clip(max=end), 1 * (time < end)
    options = {"definition": "latent", "ci": "bootstrap", "nrep": 4, "seed": 1}
    table = fit_many(
        WeibullGammaNormal,
        "Surv({trait}, {trait}_seen) ~ (1|g)",
        data,
        traits,
        overdispersion=False,
        heritability=options | {"n_jobs": 2},
        **QUIET,
    )
    last = WeibullGammaNormal("Surv(t8, t8_seen) ~ (1|g)", data, overdispersion=False).fit()
    assert_allclose(table["se(heritability)"].iloc[-1], last.heritability(**options).se, rtol=1e-4)


def test_fit_many_reads_new_rows_with_each_traits_own_trials():
    rng, g = np.random.default_rng(0), np.arange(10).repeat(5)
    data, traits = pd.DataFrame({"g": g}), [f"t{j}" for j in range(9)]
    row = {}
    for j, name in enumerate(traits):
        data[name] = rng.binomial(5 + g % 2, rng.uniform(0.1, 0.9, 10)[g])
        data[f"{name}_well"] = 5 + g % 2 - data[name]
        row |= {name: [1], f"{name}_well": [j]}
    options = {"definition": "observed", "at": pd.DataFrame(row)}
    formula = "cbind({trait}, {trait}_well) ~ (1|g)"
    table = fit_many(
        BinomialBetaNormal, formula, data, traits, overdispersion=False, heritability=options
    )
    last = BinomialBetaNormal(formula.format(trait="t8"), data, overdispersion=False).fit()
    assert_allclose(table.heritability.iloc[-1], float(last.heritability(**options)), rtol=1e-5)
