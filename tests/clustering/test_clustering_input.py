"""Collections as people save them, and those that cannot be classified."""

import numpy as np
import pandas as pd
import polars
import pytest
from clustering_data import collection

from sm_combined import DataError, LabelWarning
from sm_combined.clustering import WardMLM

Y, C = ["y0", "y1", "y2"], ["c0", "c1"]


@pytest.fixture
def data():
    return collection(13, 60, 2, 3, 2, spread=3, concentration=3)


def at_row_7(column, value):
    return column.astype(object).where(column.index != 7, value)


@pytest.mark.parametrize(
    "saved",
    [
        lambda d: d.astype(str),
        lambda d: d.convert_dtypes(),
        lambda d: d.assign(c0=pd.Categorical(d.c0, ["c", "unused", "b", "a"])),
        lambda d: d.assign(c0=d.c0 + np.where(d.index % 2, " ", "")),
        lambda d: d.assign(c0=d.c0.map({"a": 1, "b": 2, "c": 9})),
        lambda d: d.set_axis(["same"] * len(d)),
        lambda d: d.to_dict("list"),
        lambda d: polars.DataFrame(d.to_dict("list")),
    ],
)
def test_other_ways_to_store_a_collection_give_the_same_groups(data, saved):
    clean, res = WardMLM(data, Y, C).fit(2), WardMLM(saved(data), Y, C).fit(2)
    assert res.llf == pytest.approx(clean.llf)
    assert res.labels.tolist() == res.predict(saved(data)).tolist() == clean.labels.tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y1": lambda d: at_row_7(d.y1, np.nan)}, "'y1' is missing in row 7"),
        ({"c1": lambda d: at_row_7(d.c1, " ")}, "'c1' is missing in row 7"),
        ({"y1": np.nan}, "no value at all of 'y1'"),
        ({"y1": lambda d: at_row_7(d.y1, ".")}, r"'y1' has '\.' in row 7"),
        ({"y1": lambda d: at_row_7(d.y1, "1,5")}, "'y1' should hold numbers.*decimal=','"),
        ({"y1": lambda d: at_row_7(d.y1, np.inf)}, "'y1' must be finite but is inf in row 7"),
        ({"y1": lambda d: d.c0}, "'y1' holds words.*categorical"),
        ({"y1": 0.1, "c0": "a"}, "constant.*'y1', 'c0'"),
        ({"y2": lambda d: d.y0 - 3 * d.y1 + 5}, "'y2' is a linear function of 'y0', 'y1'"),
        ({"y2": lambda d: 2.54 * d.y1}, r"'y2' is a linear function of 'y1'\."),
        ({"c1": lambda d: d.index}, "'c1' differs for every accession"),
    ],
)
def test_a_bad_trait_is_named(data, change, message):
    with pytest.raises(DataError, match=message):
        WardMLM(data.assign(**change), Y, C)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "Name the traits"),
        ({"continuous": ["Y0"]}, "no column 'Y0'.*Did you mean y0"),
        ({"continuous": Y, "categorical": ["y0"]}, "'y0' is repeated"),
        ({"continuous": Y, "weights": {"c0": 1}}, "weights has 'c0'"),
        ({"continuous": Y, "weights": {"y0": -1}}, "weight of 'y0'"),
        ({"continuous": "y0", "weights": {"y0": 0}}, "above 0"),
        ({"continuous": Y, "missing": "none"}, "missing must be"),
        ({"continuous": Y, "max_accessions": 59}, "limit is 59"),
    ],
)
def test_a_bad_argument_of_the_model_is_named(data, arguments, message):
    with pytest.raises(ValueError, match=message):
        WardMLM(data, **arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_groups": 0}, "n_groups must be"),
        ({"n_groups": 2.5}, "n_groups must be"),
        ({"n_groups": 58}, "need 61 accessions"),
        ({"covariance": "HET"}, "'homogeneous', 'heterogeneous'"),
        ({"start": "random"}, "'smoothed', 'ward'"),
        ({"tol": 0}, "tol must be"),
    ],
)
def test_a_bad_argument_of_the_fit_is_named(data, arguments, message):
    with pytest.raises(ValueError, match=message):
        WardMLM(data, Y, C).fit(**arguments)


def test_incomplete_and_empty_rows_can_be_dropped(data):
    gappy = data.assign(c0=at_row_7(data.c0, None)).reindex(range(62))
    res = WardMLM(gappy, Y, C, missing="drop").fit(2)
    assert res.labels.equals(WardMLM(data.drop(7), Y, C).fit(2).labels)
    assert "left out for missing values: 3" in str(res.summary())
    with pytest.raises(DataError, match="Only 0 accessions"):
        WardMLM(data[:0], Y, C)


@pytest.mark.parametrize("index", [range(60), [f"A{i // 2}" for i in range(60)]])
def test_known_groups_may_cover_the_dropped_accessions(data, index):
    gappy = data.assign(c0=at_row_7(data.c0, None), group=at_row_7(data.group, None))
    gappy, known = gappy.set_axis(index), data.group.drop(7).to_numpy()
    res = WardMLM(gappy, Y, C, missing="drop").fit(3)
    for given in (gappy.group, gappy.group.to_numpy(), data.group.tolist()):
        pd.testing.assert_series_equal(res.agreement(given), res.agreement(known), rtol=1e-12)
    with pytest.raises(DataError, match="59 accessions, and the other 58"):
        res.agreement(known[1:])


def test_a_dropped_accession_is_skipped_in_agreement_and_explained_in_a_core(data):
    res = WardMLM(data.assign(c0=at_row_7(data.c0, None)), Y, C, missing="drop").fit(3)
    some = data.group[:30]
    pd.testing.assert_series_equal(res.agreement(some), res.agreement(some.drop(7)), rtol=1e-12)
    with pytest.raises(DataError, match="include has 7, left out for missing values"):
        res.core_subset(10, include=[3, 7])


def test_levels_that_differ_by_case_are_pointed_out(data):
    with pytest.warns(LabelWarning, match="'c0'.*'A', 'a'"):
        WardMLM(data.assign(c0=at_row_7(data.c0, "A")), Y, C)


def test_a_group_too_small_for_its_covariance_is_named(data):
    data.loc[[4, 9], Y] += 200
    model = WardMLM(data, Y)
    with pytest.raises(DataError, match=r"group 2 \(accessions 4, 9\).*needs 4.*homogeneous"):
        model.fit(3, "heterogeneous", start="ward")
    assert model.fit(3).labels.eq(2).tolist() == data.index.isin([4, 9]).tolist()
    with pytest.raises(DataError, match="accessions 4, 9"):
        model.fit(covariance="heterogeneous", start="ward")
    assert model.compare(start="ward").best == model.compare().best == "homogeneous"


@pytest.mark.parametrize("categorical", [C, None])
@pytest.mark.parametrize(("rows", "value"), [([7], 142), ([7], -999), ([7, 30], -999)])
def test_a_mistyped_value_is_named_and_gets_no_heterogeneous_fit(data, categorical, rows, value):
    data.loc[rows, "y1"] = value
    model, named = WardMLM(data, Y, categorical), f"'y1' is {value} in row.*7.*far from the others"
    for n_groups in (None, 2):
        with pytest.raises(DataError, match=named):
            model.fit(n_groups, "heterogeneous")
        both = model.compare(n_groups)
        assert list(both.results) == ["homogeneous"]
        assert "Lower BIC" not in str(both)
    table = model.profile(3, "heterogeneous")
    assert table.note.str.contains(named).tolist() == table.llf.isna().tolist() == [0, 1, 1]
    assert "far from the others" in " ".join(str(model.fit(3).summary()).split())


@pytest.mark.parametrize("sign", [1, -1])
def test_the_tail_of_a_skewed_trait_is_not_wild(sign):
    for seed in range(10):
        values = sign * np.random.default_rng(seed).lognormal(size=(150, 3))
        model = WardMLM(pd.DataFrame(values, columns=Y), Y)
        published = model.fit(2, "heterogeneous", start="ward")
        assert model.fit(2, "heterogeneous").llf == pytest.approx(published.llf)


def test_a_code_for_a_gap_in_a_skewed_trait_is_wild():
    values = np.random.default_rng(0).lognormal(0, 0.5, (150, 3))
    values[7, 1] = 999
    with pytest.raises(DataError, match="'y1' is 999 in row 7"):
        WardMLM(pd.DataFrame(values, columns=Y), Y).fit(2, "heterogeneous")


def test_a_distant_group_that_can_have_a_covariance_is_no_wild_value(data):
    data.loc[:7, Y] += 200
    assert WardMLM(data, Y).fit(3, "heterogeneous").labels.eq(2).sum() == 8


def test_a_trait_that_is_constant_within_groups_is_named(data):
    with pytest.raises(DataError, match=r"In group \d \(accessions .*\) 'y1' does not vary"):
        WardMLM(data.assign(y1=(data.y1 + 50) * data.group), Y).fit(2, "heterogeneous")
    with pytest.raises(DataError, match="Within the 2 groups 'y1' does not vary"):
        WardMLM(data.assign(y1=data.group), Y).fit(2)


def test_duplicates_limit_the_number_of_groups(data):
    with pytest.raises(DataError, match="Only 3 accessions differ"):
        WardMLM(data, categorical="c0").fit(4)


def test_a_collection_too_large_for_memory_is_refused_before_any_distance():
    large = pd.DataFrame({"y": np.arange(200_000.0)})
    with pytest.raises(DataError, match=r"200,000 accessions needs 320\.0 GB.*25,000.*predict"):
        WardMLM(large, "y")
