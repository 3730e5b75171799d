import copy
import io
import os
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
    BinomialBetaNormal,
    CombinedResults,
    LinearMixed,
    PoissonGammaNormal,
    QuasiGLM,
    WeibullGammaNormal,
    datasets,
)
from sm_combined.clustering import WardMLM

FORMULA = "y ~ center(x) + np.sqrt(n) + f + (x|g)"
CUT = 0.0
written_under_numpy_2 = pytest.mark.skipif(
    np.__version__.startswith("1."), reason="Format 1 names the modules of the NumPy that wrote it"
)


def above(x):
    return 1.0 * (x > CUT)


def capped(x):
    return np.minimum(x, CUT + 8)


def signed(x):
    return -x if CUT else x


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda res: pickle.loads(pickle.dumps(res))])
def test_a_fit_comes_back_whole(counts, engine, clone):
    data = counts.convert_dtypes().set_index(["g", "n"], drop=False)
    res = PoissonGammaNormal(FORMULA, data, exposure=data.n).fit()
    again = clone(res)
    pd.testing.assert_series_equal(again.params, res.params, rtol=1e-12)
    pd.testing.assert_series_equal(again.predict(counts[:9]), res.predict(counts[:9]))
    pd.testing.assert_series_equal(again.resid, res.resid, check_index_type=False)
    pd.testing.assert_frame_equal(again.blups(), res.blups())
    assert str(again.summary()) == str(res.summary())
    assert_allclose(again.llf, res.llf, rtol=1e-12)
    height = res.model.loglike(res.params)
    assert_allclose(again.model.loglikeobs(again.params).sum(), height, rtol=1e-10)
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
    assert not any(
        word.startswith(("numpy.", "pandas", "patsy.", "formulaic.", "secret")) for word in words
    )
    assert {word for word in words if word.startswith("sm_combined")} == {
        "sm_combined.models.storage"
    }
    row = {"x": 1, "n": 2, "f": "b", "g": "G01"}
    code = f"import pickle; print(pickle.load(open('fit.pickle', 'rb')).predict({row})[0])"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)
    assert_allclose(float(output), res.predict(row)[0])


@written_under_numpy_2
def test_a_file_of_format_1_opens():
    # Never regenerate this file: it stands for those that users have saved.
    res = CombinedResults.load(Path(__file__).parent / "format_1.pickle")
    fresh = WeibullGammaNormal(res.model.formula, datasets.load_kidney())
    fresh = fresh.fit(reml=False, df="subjects")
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
    return [
        counts.fit(cov_type="sandwich", df="between-within", reml=False),
        visits.fit(df="kr"),
        groups.fit(),
    ]


@written_under_numpy_2
def test_files_of_format_1_with_options_trajectories_and_groups_open():
    # Never regenerate this file either.
    saved = (Path(__file__).parent / "format_1_options.pickle").read_bytes()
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


def change_the_cut(monkeypatch):
    monkeypatch.setitem(globals(), "CUT", 1.0)


# For each place where a function can stand, and each way of fitting, a maker of something to save.
USING_A_FUNCTION = {
    "quadrature": lambda d: PoissonGammaNormal("y ~ above(x) + (1|g)", d).fit(),
    "linear": lambda d: LinearMixed("y ~ above(x) + (1|g)", d).fit(),
    "pql": lambda d: PoissonGammaNormal("y ~ above(x) + (1|g)", d).fit(method="pql"),
    "moments": lambda d: PoissonGammaNormal("y ~ above(x) + (1|g)", d).fit(method="moments"),
    "quasi": lambda d: QuasiGLM("y ~ above(x)", d, "poisson").fit(),
    "response": lambda d: BinomialBetaNormal("above(x) ~ (1|g)", d).fit(),
    "offset": lambda d: PoissonGammaNormal("y ~ offset(above(x)) + (1|g)", d).fit(),
    "dispersion": lambda d: LinearMixed("y ~ (1|g)", d, dispersion="~ n + above(x)").fit(),
    "unfitted": lambda d: LinearMixed("y ~ above(x) + (1|g)", d),
    "inside a ratio": lambda d: LinearMixed("y ~ above(x) + (1|g)", d).fit().icc(),
    # These two leave the likelihood as it was.
    "beyond the data": lambda d: LinearMixed("y ~ capped(x) + (1|g)", d).fit(),
    "sign of a slope": lambda d: LinearMixed("y ~ (0 + signed(x)|g)", d).fit(),
}


@pytest.mark.parametrize("make", USING_A_FUNCTION.values(), ids=USING_A_FUNCTION)
def test_a_changed_function_is_refused_by_name(make, counts, monkeypatch):
    saved = pickle.dumps(make(counts))
    pickle.loads(saved)
    change_the_cut(monkeypatch)
    with pytest.raises(ValueError, match=r"Most likely '(above|capped|signed)'.* has changed"):
        pickle.loads(saved)


def test_a_list_that_changes_after_the_fit_is_saved_as_it_was(counts):
    early = [1, 2]
    res = LinearMixed("y ~ np.isin(n, early) + (1|g)", counts).fit()
    early.append(3)
    assert_allclose(res.predict(counts), res.fittedvalues)
    assert_allclose(pickle.loads(pickle.dumps(res)).predict(counts), res.fittedvalues)


def test_a_ratio_keeps_its_definition_and_its_refits(counts):
    res = PoissonGammaNormal("y ~ x + (1|g)", counts).fit()
    ratio = res.heritability(ci="bootstrap", nrep=5, seed=np.random.default_rng(0))
    assert b"numpy" not in pickle.dumps(ratio)
    assert ratio.definition.encode() in pickle.dumps(ratio)
    assert_allclose(pickle.loads(pickle.dumps(ratio)).se, ratio.se, rtol=1e-8)


@pytest.mark.parametrize("model", [LinearMixed, QuasiGLM])
def test_a_failed_save_keeps_the_earlier_file(model, counts, tmp_path, monkeypatch):
    def local(x):
        return x**2

    names = {"local": local, "unnamed": lambda x: x, "above": above}

    def fit(term):
        if model is LinearMixed:
            return LinearMixed(f"y ~ {term} + (1|g)", counts, eval_env=names).fit()
        return QuasiGLM(f"y ~ {term}", counts, "poisson", eval_env=names).fit()

    def full_disk(descriptor):
        raise OSError("No space left on device")

    path, good, stale = tmp_path / "fit.pickle", fit("x"), fit("above(x)")
    good.save(str(path))
    for name in ("local", "unnamed"):
        with pytest.raises(pickle.PicklingError, match=f"the formula uses '{name}'"):
            fit(f"{name}(x)").save(path)
    with pytest.raises(NotImplementedError, match="cannot be removed"):
        stale.save(path, remove_data=True)
    change_the_cut(monkeypatch)
    with pytest.raises(ValueError, match=r"Nothing was saved.*'above'"):
        stale.save(path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        fit("n").save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert_allclose(good.load(path).params, good.params)


def test_save_takes_an_open_file_and_keeps_a_files_permissions(counts, tmp_path):
    res, file, path = LinearMixed("y ~ (1|g)", counts).fit(), io.BytesIO(), tmp_path / "fit.pickle"
    res.save(file)
    assert_allclose(pickle.loads(file.getvalue()).params, res.params)
    path.touch(0o640)
    before = path.stat().st_mode
    res.save(path)
    assert path.stat().st_mode == before
