"""The tree, the likelihood profile and the canonical axes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import scipy  # which loads scipy.cluster on first use

from sm_combined.arrays import Floats, Ints
from sm_combined.clustering.separation import CanonicalAxes
from sm_combined.plotting import axes, literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PROFILE_TITLES = {
    "llf": "Log-likelihood",
    "aic": "AIC",
    "bic": "BIC",
    "criterion": "Criterion (lowest is best)",
}
_MARKERS = "osD^v"


def _colour(group: int) -> str:
    return f"C{group % 10}"


def dendrogram(tree: Floats, groups: Ints, index: pd.Index, leaves: int, ax: Axes | None) -> Figure:
    """The top of the tree, coloured below the cut that gives these groups."""
    figure, ax = axes(ax)
    n, n_groups = groups.size, int(groups.max()) + 1
    group_of = groups.tolist()
    for left in tree[:, 0].astype(int):
        group_of.append(group_of[left])
    shown = min(max(leaves, n_groups, 2), n)
    scipy.cluster.hierarchy.dendrogram(
        tree,
        shown,
        "lastp",
        link_color_func=lambda k: _colour(group_of[k]) if k < 2 * n - n_groups else "0.3",
        leaf_label_func=lambda k: literal(index[k]) if k < n else f"({tree[k - n, 3]:.0f})",
        leaf_rotation=90,
        leaf_font_size=min(9, 350 / shown),
        ax=ax,
    )
    if n_groups > 1:
        heights = np.append(0, tree[:, 2])
        ax.axhline(heights[n - n_groups : n - n_groups + 2].mean(), color="0.5", linestyle=":")
    ax.set(xlabel="Accession, or (number of accessions)" if shown < n else "Accession")
    ax.set(ylabel="Ward's height on Gower's distance")
    return figure


def profile(values: pd.Series, fitted: int, upper_tail: int, ax: Axes | None) -> Figure:
    """One column of the profile, with the number fitted and that of the upper-tail rule."""
    figure, ax = axes(ax)
    ax.plot(values.index, values.to_numpy(), marker="o")
    limits = ax.get_xlim()  # a line far outside the profile would squeeze it against one side
    ax.axvline(fitted, color="C1", linestyle="--", label=f"This fit: {fitted}")
    ax.axvline(upper_tail, color="0.3", linestyle=":", label=f"Upper-tail rule: {upper_tail}")
    ax.set(xlim=limits, xlabel="Number of groups", ylabel=PROFILE_TITLES[values.name])
    ax.locator_params(axis="x", integer=True)
    ax.legend()
    return figure


def canonical(found: CanonicalAxes, labels: Ints, ax: Axes | None) -> Figure:
    """Accessions by group, with each group's number at its centre."""
    figure, ax = axes(ax)
    scores, groups = found.scores.to_numpy(), np.unique(labels)
    titles = [f"Canonical axis {k} ({share:.0%})" for k, share in enumerate(found.explained, 1)]
    if scores.shape[1] == 1:
        jitter = np.random.default_rng(0).uniform(-0.3, 0.3, labels.size)
        scores, titles = np.column_stack([scores, labels + jitter]), [*titles, "Group"]
        ax.set_yticks(groups)
    size = float(np.clip(6000 / labels.size, 3, 25))
    badge = {"boxstyle": "circle", "facecolor": "white", "alpha": 0.85, "linewidth": 1.5}
    for group in groups:
        x, y = scores[labels == group, :2].T
        colour, marker = _colour(group), _MARKERS[group // 10 % len(_MARKERS)]
        ax.scatter(x, y, size, colour, marker=marker, alpha=0.7, lw=0, label=f"Group {group}")
        if len(found.explained) > 1:
            box = badge | {"edgecolor": colour}
            ax.text(x.mean(), y.mean(), str(group), ha="center", va="center", bbox=box)
    ax.set(xlabel=titles[0], ylabel=titles[1])
    return figure
