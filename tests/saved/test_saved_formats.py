"""The files of each format, which must open whole for ever. Never regenerate any of them."""

import copy
import datetime
import io
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from saved.freeze import reported_values, synthetic_trial
from scipy import special

import sm_combined
from sm_combined import LinearMixed
from sm_combined.saved.plain import pack, unpack

# Format 1 names NumPy 1's modules, which NumPy 2 keeps for pickles.
pytestmark = pytest.mark.filterwarnings("ignore:numpy.core:DeprecationWarning")

SAVED = Path(__file__).parent
EXPECTED = {
    folder: json.loads((SAVED / folder / "expected.json").read_text("utf-8"))
    for folder in ("format_1", "format_2")
}
FILES = [(folder, name) for folder, names in EXPECTED.items() for name in names]
FITS = [name for name, values in EXPECTED["format_1"].items() if {"llf", "bse"} <= values.keys()]


def load(folder, name):
    return pickle.loads((SAVED / folder / f"{name}.pickle").read_bytes())


def assert_reports(item, expected):
    found = reported_values(item)
    for name, values in expected.items():
        # Modes, refits and profiles are found again, to the tolerances of their searches.
        assert_allclose(found[name], values, rtol=1e-4, atol=1e-6, err_msg=name)


def names_in_pickle(item):
    """The classes and functions that a pickle of the item needs in order to load."""
    found = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            found.add(f"{module}.{name}")
            return super().find_class(module, name)

    return found, Recorder(io.BytesIO(pickle.dumps(item))).load()


def saved_form(res):
    restore, (saved,) = res.__reduce__()
    return restore, saved


@pytest.mark.parametrize(("folder", "name"), FILES)
def test_a_frozen_file_opens_whole(folder, name):
    assert_reports(load(folder, name), EXPECTED[folder][name])


@pytest.mark.parametrize("name", EXPECTED["format_1"])
def test_an_old_file_is_saved_again_with_one_entry_point_only(name):
    needed, again = names_in_pickle(load("format_1", name))
    assert needed == {"sm_combined.models.storage.restore"}
    assert_reports(again, EXPECTED["format_1"][name])


def test_summaries_and_canonical_axes_are_saved_likewise():
    res = load("format_1", "linear")
    for item in (res.summary(), res.summary2(), load("format_1", "classification").canonical()):
        needed, again = names_in_pickle(item)
        assert needed == {"sm_combined.models.storage.restore"}
        assert type(again) is type(item)
        assert str(again) == str(item)


@pytest.mark.parametrize("name", FITS)
def test_a_fit_needs_no_cache_of_its_coordinates(name):
    restore, saved = saved_form(load("format_1", name))
    assert saved["version"] == sm_combined.__version__
    saved["content"]["fit"]["cache"] = {"version": 0}
    assert_reports(restore(saved), EXPECTED["format_1"][name])


def test_parameters_are_matched_by_name():
    restore, saved = saved_form(load("format_1", "grouped"))
    fit = unpack(saved["content"]["fit"])
    for key in ("names", "params", "held"):
        fit[key].reverse()
    fit["cov_params"] = fit["cov_params"][::-1, ::-1]
    saved["content"]["fit"] = pack(fit)
    assert_reports(restore(saved), EXPECTED["format_1"]["grouped"])


@pytest.mark.parametrize("point", [lambda x: 1.01 * x, lambda x: np.append(x, 0)])
def test_a_correlation_of_zero_survives_a_change_of_coordinates(point):
    data = pd.DataFrame({"g": np.arange(60).repeat(4), "t": np.tile([1.0, 2, 3, 4], 60)})
    data["y"] = np.random.default_rng(1).normal(size=240)
    res = LinearMixed("y ~ 1 + cp(t|g, degree=0)", data, residual=False).fit()
    restore, saved = saved_form(res)
    cache = saved["content"]["fit"]["cache"]
    cache["point"] = pack(point(unpack(cache["point"])))
    assert_allclose(restore(saved).trajectory().correlation, np.eye(4), atol=1e-3)


@pytest.mark.parametrize("name", ["linear", "grouped", "propagation", "pseudo", "moments"])
def test_a_file_of_format_1_is_refused_if_its_likelihood_has_changed(name):
    class WithOtherData(pickle.Unpickler):
        def find_class(self, module, attribute):
            found = super().find_class(module, attribute)
            return (lambda saved: found(halved(saved))) if attribute == "restore" else found

    def halved(saved):
        saved = copy.deepcopy(saved)
        _, columns, _ = saved["inputs"][1]["data"]
        dict(columns)["x"][1][:] /= 2
        return saved

    file = io.BytesIO((SAVED / "format_1" / f"{name}.pickle").read_bytes())
    with pytest.raises(ValueError, match=r"no longer gives what was saved.* was .* and is now"):
        WithOtherData(file).load()


def test_a_later_format_asks_for_an_upgrade():
    restore, saved = saved_form(LinearMixed("height ~ (1|line)", synthetic_trial()))
    with pytest.raises(ValueError, match=r"format 3, from sm_combined 9\.0\. Upgrade"):
        restore(saved | {"format": 3, "version": "9.0"})


def test_every_kind_of_column_is_saved_in_built_in_types():
    days = pd.to_datetime(["2020-03-01", None, "2020-07-01"])
    columns = {
        "float32": np.array([1, np.nan, 3], "float32"),
        "nullable": pd.array([2**60 + 1, None, 3], "Int64"),
        "flags": pd.array([True, None, False], "boolean"),
        "mixed": np.array([np.int64(1), np.str_("a"), pd.NA], object),
        "stamps": np.array([days[0], "never", pd.NaT], object),
        "dates": [datetime.date(2020, 3, 1), None, datetime.date(2020, 7, 1)],
        "days": days,
        "zoned": days.tz_localize("Europe/Paris"),
        "months": days.to_period("M"),
        "ages": days - days[0],
        "binned": pd.cut([1, 5, 9], 2),
        "ordered": pd.Categorical(["b", None, "a"], ["b", "a"], ordered=True),
        7: [1, 2, 3],
    }
    frame = pd.DataFrame(columns).set_index(["days", "binned"], drop=False)
    others = {np.int64(1): {np.float32(2)}, "log": np.log, "link": special.expit, "np": np}
    needed, packed = names_in_pickle(pack([frame, others]))
    assert needed == {"datetime.date"}
    pd.testing.assert_frame_equal(unpack(packed)[0], frame)
    assert unpack(packed)[1] == others


@pytest.mark.parametrize("name", ["propagation_by_level", "level_of_zeros"])
def test_old_fits_open_where_the_method_has_changed_since(name):
    # Fits by expectation propagation to the synthetic trial: with (0 + block|line), whose term for
    # pairs of rows is now another, and with a time at which all counts are zero.
    expected = json.loads((SAVED / "format_1_changed" / "expected.json").read_text("utf-8"))[name]
    res = load("format_1_changed", name)
    for opened in (res, pickle.loads(pickle.dumps(res))):
        assert not opened.reml
        assert_allclose(opened.params, expected["params"], rtol=1e-10)
        assert_allclose(opened.llf, expected["llf"], rtol=1e-10)
        # Modes are found again, to the tolerance of their search.
        assert_allclose(opened.bse, expected["bse"], rtol=1e-4)
        assert_allclose(opened.predict(), expected["fitted"], rtol=1e-4, atol=1e-6)
        assert_allclose(opened.blups("line").estimate, expected["blups of line"], atol=1e-4)
        assert "expectation propagation" in str(opened.summary()).lower()
        assert np.isfinite(opened.heritability("line", "latent").estimate).all()
