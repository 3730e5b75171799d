import copy
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sm_combined import (
    CombinedResults,
    LinearMixed,
    PoissonGammaNormal,
    WeibullGammaNormal,
    datasets,
)
from sm_combined.clustering import WardMLM

FORMULA = "y ~ center(x) + np.sqrt(n) + f + (x|g)"


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda res: pickle.loads(pickle.dumps(res))])
def test_a_fit_comes_back_whole(counts, engine, clone):
    data = counts.convert_dtypes().set_index(["g", "n"], drop=False)
    res = PoissonGammaNormal(FORMULA, data, exposure=data.n).fit()
    again = clone(res)
    pd.testing.assert_series_equal(again.params, res.params, check_exact=True)
    pd.testing.assert_series_equal(again.predict(counts[:9]), res.predict(counts[:9]))
    pd.testing.assert_series_equal(again.resid, res.resid, check_index_type=False)
    pd.testing.assert_frame_equal(again.blups(), res.blups())
    assert str(again.summary()) == str(res.summary())
    assert again.model.loglike(again.params) == res.llf
    assert_allclose(clone(res.model).fit().params, res.params)


def test_array_fits_and_submodels_come_back(times):
    res = WeibullGammaNormal(
        times.time.to_numpy(), status=times.status.to_numpy(), groups=times.g.to_numpy()
    ).fit()
    for fit in res.compare().results.values():
        assert str(pickle.loads(pickle.dumps(fit)).summary()) == str(fit.summary())


def test_a_saved_fit_is_plain_data_and_opens_in_a_new_process(counts, engine, tmp_path):
    res = PoissonGammaNormal(FORMULA, counts.assign(secret="not in use")).fit()
    res.save(tmp_path / "fit.pickle")
    words = {
        arg
        for _, arg, _ in pickletools.genops((tmp_path / "fit.pickle").read_bytes())
        if isinstance(arg, str)
    }
    assert not any(word.startswith(("pandas", "patsy.", "formulaic.", "secret")) for word in words)
    assert {word for word in words if word.startswith("sm_combined")} == {
        "sm_combined.models.storage"
    }
    row = {"x": 1, "n": 2, "f": "b", "g": "G01"}
    code = f"import pickle; print(pickle.load(open('fit.pickle', 'rb')).predict({row})[0])"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)
    assert_allclose(float(output), res.predict(row)[0])


def test_a_file_of_format_1_opens():
    # Never regenerate this file: it stands for those that users have saved.
    res = CombinedResults.load(Path(__file__).parent / "saved" / "format_1.pickle")
    fresh = WeibullGammaNormal(res.model.formula, datasets.load_kidney()).fit()
    assert_allclose(res.params, fresh.params, rtol=1e-5)
    assert_allclose(res.blups().se, fresh.blups().se, rtol=1e-4)
    assert np.isclose(float(res.heritability()), float(fresh.heritability()), rtol=1e-4)


@pytest.mark.parametrize("random", ["(1|gen) + (1|block)", "(1|block/plot)"])
def test_a_loaded_fit_has_the_same_errors_everywhere(trial, random):
    res = PoissonGammaNormal(f"y ~ x + {random}", trial).fit()
    again = pickle.loads(pickle.dumps(res))
    assert_allclose(again.blups("block"), res.blups("block"), rtol=1e-4)
    assert_allclose(again.icc().se, res.icc().se)
    assert_allclose(
        again.model.hessian(res.params), res.model.hessian(res.params), rtol=1e-2, atol=0.05
    )


def fits_with_options():
    trial = datasets.load_field_trial()[::3]
    counts = PoissonGammaNormal("pods ~ site + (1|genotype)", trial, exposure="plants")
    visits = LinearMixed("sqrt(seizures) ~ ar1(visit|patient)", datasets.load_epilepsy())
    groups = WardMLM(trial, ["pods", "branches"], ["site"], weights={"site": 0.2})
    return [counts.fit(cov_type="sandwich", df="between-within"), visits.fit(df="kr"), groups.fit()]


def test_files_of_format_1_with_options_trajectories_and_groups_open():
    # Never regenerate this file either.
    saved = (Path(__file__).parent / "saved" / "format_1_options.pickle").read_bytes()
    words = {arg for _, arg, _ in pickletools.genops(saved) if isinstance(arg, str)}
    assert all(
        word.endswith(".storage") for word in words if word.startswith(("sm_comb", "pandas"))
    )
    (*fits, groups), (*fresh, regrouped) = pickle.loads(saved), fits_with_options()
    for res, expected in zip(fits, fresh, strict=True):
        assert_allclose(res.fixed_effects(), expected.fixed_effects(), rtol=1e-3, atol=1e-9)
        assert_allclose(res.blups().se, expected.blups().se, rtol=1e-3)
    assert groups.labels.tolist() == regrouped.labels.tolist()
    assert_allclose(
        groups.predict(datasets.load_field_trial()), regrouped.predict(datasets.load_field_trial())
    )
