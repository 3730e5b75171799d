import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, optimize

from sm_combined import DataError, LinearMixed, Pedigree, genomic_matrix


def pedigree(*rows, **options):
    return Pedigree(pd.DataFrame(rows, columns=["id", "sire", "dam"], dtype=object), **options)


def test_the_matrix_its_inverse_and_inbreeding_match_the_tabular_method(herd):
    built = Pedigree(herd.frame)
    pd.testing.assert_frame_equal(built.matrix(), herd.a, atol=1e-14)
    assert_allclose(built.inverse().toarray(), np.linalg.inv(herd.a), atol=1e-10)
    assert_allclose(built.inbreeding, np.diag(herd.a) - 1, atol=1e-14)
    assert built.inbreeding.max() > 0.5
    assert_allclose(built.matrix(["150", 102.0]), herd.a.loc[[150, 102], [150, 102]])


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda f: f.sample(frac=1, random_state=0),
        lambda f: f[10:],  # founders without a row
        lambda f: pd.concat([f, f[20:30]]),
        lambda f: f.fillna(0).astype(int),
        lambda f: f.convert_dtypes(),
        lambda f: f.astype(str),
        lambda f: pd.concat([f.fillna(0), pd.DataFrame({"id": [0, np.nan], "sire": 0, "dam": 0})]),
        *(
            lambda f, mark=mark: pd.read_csv(io.StringIO(f.convert_dtypes().to_csv(na_rep=mark)))
            for mark in (".", "*", "unknown", " ", "-9")
        ),
        lambda f: pd.read_csv(
            io.StringIO(f.map(lambda x: f"{x:05.0f}" if x > 0 else ".").to_csv())
        ),
    ],
)
def test_pedigrees_as_people_keep_them(herd, rewrite):
    built = Pedigree(rewrite(herd.frame))
    assert len(built.labels) <= 90
    ids = herd.frame.id[10:]
    assert_allclose(built.matrix(ids), herd.a.loc[ids, ids], atol=1e-14)


def test_repeated_selfing():
    assert np.diag(
        pedigree(("a", None, None), ("b", "a", "a"), ("c", "b", "b")).matrix()
    ).tolist() == pytest.approx([1, 1.5, 1.75])


def test_an_individual_can_be_called_zero():
    assert pedigree((0, None, None), (1, 0, None)).matrix().loc[0, 1] == pytest.approx(0.5)
    assert pedigree((1, 0, 0), (2, 0, 0)).matrix().loc[1, 2] == 0
    assert pedigree((1, 0, "x"), (2, 0, "x"), unknown="x").matrix().loc[1, 2] == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            [("z", "a", 0), ("a", "b", 0), ("b", 0, "c"), ("c", "a", 0)],
            "loop: 'a' is a child of 'b' is a child of 'c' is a child of 'a'",
        ),
        ([("a", "a", 0)], "loop: 'a' is a child of 'a'"),
        ([("a", "b", "c"), ("a", "b", "d")], "different parents for 'a'"),
        ([(12, "b", "c"), ("12", "b", None)], "different parents for .12"),
        ([("a", "b", "c"), ("a", "c", "b")], "different parents for 'a'"),
        ([("012", 0, 0), ("12", 0, 0), ("x", 12, 0)], "dtype=str"),
        ([(None, "b", "c")], "parents but no id in rows 0"),
    ],
)
def test_faults_name_the_individuals(rows, message):
    with pytest.raises(DataError, match=message):
        pedigree(*rows)


def test_identifiers_that_floats_have_damaged_are_refused():
    with pytest.raises(DataError, match="dtype=str"):
        Pedigree(pd.DataFrame({"id": [1, 2], "sire": [np.nan, 98200012345678901], "dam": np.nan}))


def test_vanradens_matrix():
    codes = pd.DataFrame([[0, 1, 2, 2], [2, 1, 0, 2], [1, np.nan, 2, 2]], index=list("abc"))
    centred = np.array([[-1, 0, 2 / 3, 0], [1, 0, -4 / 3, 0], [0, 0, 2 / 3, 0]])
    wanted = pd.DataFrame(centred @ centred.T / (1 / 2 + 1 / 2 + 4 / 9), list("abc"), list("abc"))
    pd.testing.assert_frame_equal(genomic_matrix(codes), wanted)
    pd.testing.assert_frame_equal(genomic_matrix(codes - 1), wanted)
    assert genomic_matrix(codes, frequencies=0.5).loc["a", "a"] == pytest.approx(3 / 2)
    for bad, message in [
        (codes.fillna(-9), "Marker 1 has -9 for 'c'"),
        (codes // 2, "double them"),
        (codes.astype(object).fillna("AT"), "'AT' for 'c'"),
    ]:
        with pytest.raises(DataError, match=message):
            genomic_matrix(bad)


def pairwise_complete(missing):
    """GCTA's matrix from synthetic markers with gaps, and a trait."""
    rng = np.random.default_rng(0)
    codes = rng.binomial(2, rng.uniform(0.1, 0.9, 300), (120, 300)).astype(float)
    y = (codes - codes.mean(axis=0)) @ rng.normal(0, 0.08, 300) + rng.normal(0, 0.8, 120)
    codes[rng.random(codes.shape) < missing] = np.nan
    p, called = np.nanmean(codes, axis=0) / 2, 1.0 * ~np.isnan(codes)
    z = np.nan_to_num((codes - 2 * p) / np.sqrt(2 * p * (1 - p)))
    return z @ z.T / (called @ called.T), y


def fit_with(kinship, y):
    data = pd.DataFrame({"g": range(len(y)), "y": y})
    return LinearMixed("y ~ (1|g)", data, relationships={"g": pd.DataFrame(kinship)}).fit()


@pytest.mark.parametrize("missing", [0.02, 0.1])
def test_a_pairwise_complete_matrix_gives_the_dense_fit_of_the_matrix_as_it_is(missing):
    kinship, y = pairwise_complete(missing)
    assert np.linalg.eigvalsh(kinship)[0] < -0.015
    contrasts = linalg.null_space(np.ones((1, len(y))))
    values, vectors = np.linalg.eigh(contrasts.T @ kinship @ contrasts)
    squares = (y @ contrasts @ vectors) ** 2

    def reml_deviance(variances):
        totals = variances[0] * values + variances[1]
        return (np.log(totals) + squares / totals).sum()

    wanted = optimize.minimize(reml_deviance, [0.7, 0.7], bounds=[(0.01, 5)] * 2).x
    res = fit_with(kinship, y)
    assert_allclose([res.params["var(g)"], res.scale], wanted, rtol=0.01)


def test_a_mistyped_relationship_is_named():
    kinship, y = pairwise_complete(0.02)
    kinship[3, 8] = kinship[8, 3] = 1.5
    with pytest.raises(DataError, match=r"no covariance matrix.*at [38]\."):
        fit_with(kinship, y)
