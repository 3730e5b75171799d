"""What a classification reports, predicts, draws and plots."""

import doctest
import pickle
from itertools import combinations

import numpy as np
import pytest
from clustering_data import collection, model_of
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from pandas.testing import assert_series_equal
from scipy import stats
from scipy.spatial.distance import mahalanobis

from sm_combined import DataError, LabelWarning, NotEstimableError, clustering
from sm_combined.clustering import WardMLM, agreement

Y = ["y0", "y1", "y2"]


@pytest.fixture(scope="module")
def data():
    table = collection(12, 150, 3, 3, 2, heterogeneous=True, concentration=2)
    return table.query("c0 != 'a' or c1 != 'a'").rename(index="A{}".format)


@pytest.fixture(scope="module")
def res(data):
    return model_of(data).fit(3, "heterogeneous")


def test_profiles_and_distances_are_those_of_the_weighted_groups(data, res):
    y, profiles = data[Y].to_numpy(), res.profiles()
    cells = res.probabilities.groupby(data.c0 + data.c1).sum() / res.probabilities.sum()
    for i, weights in res.probabilities.items():
        mean, sigma = np.average(y, 0, weights), np.cov(y.T, aweights=weights, bias=True)
        assert_allclose(res.covariances[i], sigma, atol=1e-4)
        assert_allclose(profiles.loc["y1", i], [mean[1], sigma[1, 1] ** 0.5], atol=1e-4)
        assert profiles.loc[("c0", "b"), i] == pytest.approx(np.average(data.c0 == "b", 0, weights))
        squares = [mahalanobis(mean, m, np.linalg.inv(sigma)) ** 2 for m in res.means.to_numpy()]
        assert_allclose(res.mahalanobis.loc[i], squares, rtol=1e-4, atol=1e-6)
        assert_allclose(res.krzanowski.loc[i], 1 - cells[i] ** 0.5 @ cells**0.5, atol=1e-4)
    assert res.quality()["mahalanobis"] == pytest.approx(res.mahalanobis.sum().sum() / 6)
    assert res.quality()["doubtful"] == (res.probabilities.max(axis=1) <= 0.75).sum()
    assert res.labels.equals(res.probabilities.idxmax(axis=1))
    assert res.labels.index.equals(data.index)
    assert res.sizes.is_monotonic_decreasing


def test_canonical_scores_are_white_within_groups_and_keep_the_distances(data):
    res = model_of(data).fit(3)
    scores, loadings, explained = res.canonical()
    centres = (res.probabilities / res.probabilities.sum()).T @ scores
    between = np.cov(centres.T, aweights=res.shares, bias=True)
    assert_allclose(scores.cov(ddof=0) - between, np.eye(2), atol=1e-4)
    assert_allclose(between / between.trace(), np.diag(explained), atol=1e-4)
    assert_allclose(((centres - centres.loc[0]) ** 2).sum(axis=1), res.mahalanobis[0], 1e-4)
    assert_allclose(loadings.canonical_2, data[Y].corrwith(scores.canonical_2))
    with pytest.raises(NotEstimableError, match="two groups"):
        model_of(data).fit(1).canonical()


def test_agreement_counts_pairs():
    a, b = np.random.default_rng(0).integers(0, [[3], [4]], (2, 40))
    b[:20] = a[:20]
    x, y = np.array([(a[i] == a[j], b[i] == b[j]) for i, j in combinations(range(40), 2)]).T
    chance = x.mean() * y.mean() + (1 - x.mean()) * (1 - y.mean())
    expected = [((x == y).mean() - chance) / (1 - chance), (x & y).sum() / (x | y).sum()]
    assert_allclose(agreement(a, b), expected)
    assert agreement([1, 1, 1], ["a", "a", "a"]).tolist() == [1, 1]


def test_known_groups_are_matched_by_accession(data, res):
    assert_series_equal(
        res.agreement(data.group[::-1]), res.agreement(data.group.to_numpy()), rtol=1e-12
    )
    some = data.group[:50]
    assert_series_equal(res.agreement(some), agreement(res.labels[:50], some), rtol=1e-12)
    with pytest.raises(DataError, match="by their index"):
        res.agreement(data.group.reset_index(drop=True))
    with pytest.raises(DataError, match=f"no group for row '{data.index[3]}'"):
        res.agreement(data.group.drop(data.index[3]).reindex(data.index))


def test_prediction_repeats_the_fit_on_its_own_accessions(data, res):
    assert res.predict().equals(res.labels)
    assert_allclose(res.predict(data[::-1], "probabilities"), res.probabilities[::-1], atol=1e-9)
    assert res.predict(data.iloc[5]).item() == res.labels.iloc[5]


def test_prediction_of_new_combinations_and_levels(data, res):
    new = data[Y].mean().to_dict() | {"c0": "a", "c1": "a"}
    normals = [stats.multivariate_normal(res.means.loc[i], res.covariances[i]) for i in range(3)]
    joint = res.shares * [normal.pdf(data[Y].mean()) for normal in normals]
    tau = res.probabilities
    c0, c1 = ((tau[data[c] == "a"].sum() + 0.5) / (tau.sum() + 1.5) for c in ("c0", "c1"))
    assert_allclose(
        res.predict(new, "probabilities").iloc[0], joint * c0 * c1 / (joint @ (c0 * c1))
    )
    with pytest.warns(LabelWarning, match="'c1' has 'z'"):
        found = res.predict(new | {"c1": "z"}, "probabilities")
    assert_allclose(found.iloc[0], joint * c0 / (joint @ c0))
    with pytest.raises(DataError, match="'y1' is missing"):
        res.predict(data.assign(y1=data.y1.shift()))


@pytest.mark.parametrize("allocation", ["distance", "proportional", "logarithmic", "equal"])
def test_groups_give_their_part_of_the_core(res, allocation):
    gower = res.model.gower()
    within = [gower.loc[res.labels == i, res.labels == i].sum().sum() for i in range(3)]
    claims = {
        "distance": within / (res.sizes * (res.sizes - 1)),
        "proportional": res.sizes,
        "logarithmic": np.log(res.sizes),
        "equal": res.sizes * 0 + 1,
    }[allocation]
    core = res.core_subset(45, allocation=allocation)
    assert core.size == core.index.nunique() == 45
    assert_allclose(core.value_counts().sort_index(), 45 * claims / claims.sum(), atol=0.7)
    assert res.core_subset(res.nobs, allocation=allocation).equals(res.labels)


def test_a_diverse_core_leaves_no_accession_as_far_away_as_a_random_one(res):
    gower = res.model.gower()
    draws = [res.core_subset(0.15, selection="random", seed=seed) for seed in range(10)]
    gaps = [gower[core.index].min(axis=1).max() for core in [res.core_subset(0.15), *draws]]
    assert np.argmin(gaps) == 0
    assert draws[0].size == round(0.15 * res.nobs)
    assert draws[0].equals(res.core_subset(0.15, selection="random", seed=0))


@pytest.mark.parametrize("selection", ["diverse", "random"])
def test_a_core_holds_every_group_and_what_it_must_include(res, selection):
    wanted = res.labels.index[res.labels == 0][:4]
    core = res.core_subset(6, include=wanted, selection=selection, seed=0)
    assert set(wanted) < set(core.index)
    assert core.nunique() == 3
    with pytest.raises(ValueError, match="it takes 6"):
        res.core_subset(5, include=wanted)
    with pytest.raises(DataError, match="'B1'"):
        res.core_subset(include="B1")
    with pytest.raises(ValueError, match="size must be"):
        res.core_subset(1000)


def test_the_summary_shows_the_fit_and_keeps_labels_as_text(data):
    odd = data.rename(columns={"y0": "a_b & c"}).replace({"c0": {"a": "<b>5%"}})
    res = WardMLM(odd, ["a_b & c", "y1"], "c0").fit(7)
    summary = res.summary()
    assert f"{res.llf:.4f}" in summary.as_text()
    assert "Group 6" in summary.as_text()
    assert max(map(len, summary.as_text().splitlines())) == 78
    assert "&lt;b&gt;5%" in summary.as_html()
    assert r"a\_b \& c" in summary.as_latex()


def test_a_comparison_has_both_fits_or_the_reason(data, res):
    both = res.model.compare(3)
    assert_allclose(both.to_frame().loc["llf"], [res.model.fit(3).llf, res.llf], rtol=1e-12)
    assert model_of(data[Y]).compare().to_frame().loc["groups"].nunique() == 1
    only = model_of(data[:30]).compare(9)
    assert only.best == "homogeneous"
    assert only.to_frame().heterogeneous.isna().all()
    assert "No heterogeneous fit" in str(only)


def test_results_survive_pickling(data, res):
    copy = pickle.loads(pickle.dumps(res))
    assert str(copy.summary()) == str(res.summary())
    assert copy.predict(data).equals(res.labels)


def test_plots_draw_the_fit_on_the_given_axes(res):
    figure = Figure()
    tree, profile, scatter = figure.subplots(1, 3)
    assert res.plot_dendrogram(leaves=20, ax=tree) is figure
    assert res.plot_profile(3, ax=profile) is res.plot_canonical(ax=scatter) is figure
    leaves = [label.get_text() for label in tree.get_xticklabels()]
    assert sum(int(x[1:-1]) if x[0] == "(" else 1 for x in leaves) == res.nobs
    assert (res.model.linkage[:, 2] > tree.lines[-1].get_ydata()[0]).sum() == 2
    assert_allclose(profile.lines[0].get_ydata(), res.model.profile(3, res.covariance).criterion)
    heights = res.plot_profile(3, "llf", ax=Figure().gca()).gca().lines[0].get_ydata()
    assert_allclose(heights[-1], res.llf, rtol=1e-12)
    assert_allclose(scatter.collections[1].get_offsets(), res.canonical().scores[res.labels == 1])


def test_the_summary_and_the_plot_show_what_chose_the_number_of_groups():
    res = model_of(collection(8, 150, 3, 2, 10, spread=2)).fit()
    groups, values = res.plot_profile(ax=Figure().gca()).gca().lines[0].get_data()
    assert groups[values.argmin()] == res.n_groups != res.model.profile(groups).bic.idxmin()
    text = " ".join(str(res.summary()).split())
    assert f"lowest criterion in model.profile({groups[-1]}). The criterion is a held-out" in text


def test_plots_take_two_groups_and_dollar_signs(data):
    res = model_of(data[:20].rename(index=r"$\{}$".format)).fit(2)
    figure = Figure()
    tree, scatter = figure.subplots(1, 2)
    res.model.plot_dendrogram(ax=tree)
    res.plot_canonical(ax=scatter).draw_without_rendering()
    assert len(tree.get_xticklabels()) == 20
    assert scatter.get_ylabel() == "Group"


@pytest.mark.parametrize("item", [WardMLM, agreement])
def test_the_examples_in_docstrings_hold(item):
    example = doctest.DocTestParser().get_doctest(item.__doc__, {}, clustering.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > failed == 0
