"""A classification, with its labelled tables."""

from __future__ import annotations

from functools import cached_property
from itertools import compress
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from sm_combined.arrays import Floats, Ints
from sm_combined.clustering import plots, separation, storage
from sm_combined.clustering.core import ALLOCATIONS, SELECTIONS, draw_core
from sm_combined.clustering.mixture import Maximum, frequencies, posterior, reordered
from sm_combined.clustering.partitions import agreement, renumber_like
from sm_combined.clustering.search import Choice, Method
from sm_combined.clustering.smoothing import hold_out, log_frequencies_of_new
from sm_combined.clustering.summary import DOUBTFUL, summarise
from sm_combined.clustering.traits import read_new
from sm_combined.clustering.tree import cut, largest_first
from sm_combined.design.frame import as_frame
from sm_combined.errors import DataError, NotEstimableError, choose, listing
from sm_combined.labels import as_list, match_labels
from sm_combined.results.text import Report

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class WardMLMResults:
    """What `WardMLM.fit` returns. Groups are numbered from 0, the largest first.

    Attributes
    ----------
    labels : Series
        The most probable group of each accession.
    probabilities : DataFrame
        The probability of each group, for each accession.
    ward_labels : Series
        Ward's groups, each under the number of the final group that it matches.
    n_moved : int
        How many accessions left their Ward group.
    sizes, shares : Series
        The accessions in each group, and the estimated share of the group in the mixture.
    means : DataFrame
        Of the continuous traits, by group.
    llf, aic, bic : float
    n_groups, n_parameters, nobs, n_iter : int
    covariance, start : str
    converged : bool
    model : WardMLM
    """

    def __init__(self, model: Any, maximum: Maximum, method: Method, choice: Choice | None) -> None:
        self.model, self.nobs, self._choice = model, model.nobs, choice
        self._records = {"maximum": maximum, "method": method, "choice": choice}
        self.covariance, self.start = method.covariance, method.start
        self.converged, self.n_iter = maximum.converged, maximum.steps
        self._sample = sample = model._sample
        self._fell_back = method.smooths(sample) and not maximum.is_smoothed
        self._traits, weights = sample.traits, maximum.mixture.weights
        self.n_groups = g = len(weights)
        self._groups = pd.RangeIndex(g, name="group")
        self._mixture = mixture = reordered(maximum.mixture, largest_first(weights.argmax(0), g))
        self._labels = labels = mixture.weights.argmax(axis=0)
        self.labels = self._by_accession(labels)
        self.probabilities = self._memberships(mixture.weights, self._traits.index)
        self.ward_labels = self._by_accession(renumber_like(cut(model._tree, g), labels, g))
        self.n_moved = int((self.ward_labels.to_numpy() != labels).sum())
        self.sizes = pd.Series(np.bincount(labels, minlength=g), self._groups, name="size")
        self.shares = pd.Series(mixture.normals.shares, self._groups, name="share", copy=True)
        means = sample.centre + mixture.normals.means @ sample.root.T
        self.means = pd.DataFrame(means, self._groups, self._traits.continuous)
        self.llf, self.n_parameters = mixture.llf, sample.count_parameters(g, method.pooled)
        self.aic = -2 * self.llf + 2 * self.n_parameters
        self.bic = -2 * self.llf + float(np.log(self.nobs)) * self.n_parameters

    def __reduce__(self) -> tuple[Any, ...]:
        return storage.reduce(self.model, **self._records)

    def _by_accession(self, labels: Ints) -> pd.Series:
        return pd.Series(labels, self._traits.index, name="group", copy=True)

    def _memberships(self, weights: Floats, index: pd.Index) -> pd.DataFrame:
        return pd.DataFrame(weights.T, index, self._groups, copy=True)

    @property
    def _shares_no_cell(self) -> bool:
        return self.n_groups > 1 and (self._mixture.cell_frequencies > 0).sum(axis=0).max() == 1

    @cached_property
    def held_out_probabilities(self) -> pd.DataFrame:
        """Membership when an accession's own categories do not count towards the frequencies.

        An accession that is alone in its combination of categories has a probability of 1 in
        ``probabilities``, whatever its traits. These show how sure its group really is.
        """
        state = hold_out(self._sample, self._mixture.weights, self._mixture.normals)
        return self._memberships(state.weights, self._traits.index)

    @cached_property
    def covariances(self) -> dict[int, pd.DataFrame]:
        """The covariance matrix of the continuous traits in each group."""
        roots, names = self._sample.root @ self._mixture.normals.roots, self._traits.continuous
        roots = np.broadcast_to(roots, (self.n_groups, *roots.shape[1:]))
        return {i: pd.DataFrame(root @ root.T, names, names) for i, root in enumerate(roots)}

    @cached_property
    def frequencies(self) -> dict[Any, pd.DataFrame]:
        """For each categorical trait, the share of each level in each group."""
        traits, weights = self._traits, self._mixture.weights
        columns = zip(traits.categorical, traits.codes.T, traits.levels, strict=True)
        return {
            name: pd.DataFrame(frequencies(weights, codes), self._groups, levels)
            for name, codes, levels in columns
        }

    @cached_property
    def mahalanobis(self) -> pd.DataFrame:
        """Squared distances between the means of groups, in the covariance of the row's group."""
        distances = separation.mahalanobis(self._mixture.normals)
        return pd.DataFrame(distances, self._groups, self._groups)

    @cached_property
    def krzanowski(self) -> pd.DataFrame:
        """Distances between groups on the categorical traits, from 0 to 1 (nothing shared)."""
        distances = separation.krzanowski(self._mixture.cell_frequencies)
        return pd.DataFrame(distances, self._groups, self._groups)

    def profiles(self) -> pd.DataFrame:
        """What each group is like.

        Returns
        -------
        DataFrame
            A column for each group. The rows, indexed by trait and statistic, are the fitted
            ``mean`` and ``sd`` of each continuous trait and the share of each categorical level.
        """
        deviations = np.sqrt([np.diag(matrix) for matrix in self.covariances.values()])
        rows = {}
        for k, name in enumerate(self._traits.continuous):
            rows[name, "mean"], rows[name, "sd"] = self.means.to_numpy()[:, k], deviations[:, k]
        for name, table in self.frequencies.items():
            rows.update({(name, level): shares.to_numpy() for level, shares in table.items()})
        index = pd.MultiIndex.from_tuples(list(rows), names=["trait", "statistic"])
        return pd.DataFrame(list(rows.values()), index, self._groups)

    def quality(self) -> pd.Series:
        """How well the groups are separated.

        Returns
        -------
        Series
            ``mahalanobis`` and ``krzanowski``, as means over the pairs of groups; ``membership``,
            the mean probability of an accession's own group; ``doubtful``, the number with 0.75 or
            less; and the same two from `held_out_probabilities`.
        """
        values = {
            "mahalanobis": separation.mean_over_pairs(self.mahalanobis.to_numpy()),
            "krzanowski": separation.mean_over_pairs(self.krzanowski.to_numpy()),
        }
        for prefix, table in [("", self.probabilities), ("held_out_", self.held_out_probabilities)]:
            own = table.to_numpy()[np.arange(self.nobs), self._labels]
            values[f"{prefix}membership"] = own.mean()
            values[f"{prefix}doubtful"] = (own <= DOUBTFUL).sum()
        return pd.Series(values, dtype=float)

    def agreement(self, known: Any) -> pd.Series:
        """The corrected Rand and Jaccard indices against other groups.

        Parameters
        ----------
        known : array_like
            A group for each accession. A Series is matched by its index, and may cover only some.
            Accessions left out for missing values may be in it or not.

        Returns
        -------
        Series
        """
        kept, index = self._traits.kept, self.model._data_index
        if isinstance(known, pd.Series):
            if known.index.equals(index):
                known = known[kept]
            elif self.model.n_dropped:
                known = known[~known.index.isin(index[~kept]) | known.index.isin(index[kept])]
        elif np.ndim(known) == 1 and len(known) == kept.size:
            known = list(compress(known, kept))
        return agreement(self.labels, known)

    def predict(self, data: Any = None, which: str = "labels") -> pd.Series | pd.DataFrame:
        """Classify accessions by the fitted groups.

        Parameters
        ----------
        data : DataFrame, optional
            With the same traits. By default the collection itself.
        which : {"labels", "probabilities"}

        Returns
        -------
        Series or DataFrame

        Notes
        -----
        A combination of categories that the collection lacks takes the product of the frequencies
        of its levels. A level that it lacks is left out of that product, with a `LabelWarning`.
        """
        choose("which", which, ("labels", "probabilities"))
        new = self._traits if data is None else read_new(as_frame(data), self._traits)
        log_joint = self._mixture.normals.log_joint(self._sample.whiten(new.values))
        log_joint += log_frequencies_of_new(self._sample, self._mixture, new.codes)
        weights, _ = posterior(log_joint)
        if which == "probabilities":
            return self._memberships(weights, new.index)
        return pd.Series(weights.argmax(axis=0), new.index, name="group")

    def canonical(self) -> separation.CanonicalAxes:
        """The combinations of continuous traits that separate the groups best.

        Returns
        -------
        CanonicalAxes
            A named tuple of ``scores`` of the accessions, which have unit variance within groups;
            ``loadings``, the correlations of traits with scores; and each axis's share of the
            variance between groups, ``explained``.
        """
        if self.n_groups < 2 or not self._traits.continuous:
            raise NotEstimableError("Canonical axes need two groups and a continuous trait.")
        return separation.canonical_axes(self._sample, self._mixture.normals)

    def core_subset(
        self,
        size: float = 0.1,
        *,
        allocation: str = "distance",
        selection: str = "diverse",
        include: Any = None,
        seed: Any = None,
    ) -> pd.Series:
        """Draw a core subset, with at least one accession of every group.

        Parameters
        ----------
        size : int or float
            The number of accessions, or below 1 their share of the collection.
        allocation : {"distance", "proportional", "logarithmic", "equal"}
            A group gives accessions in proportion to the mean Gower distance within it, to its
            size, to the logarithm of its size, or like any other.
        selection : {"diverse", "random"}
            ``"diverse"`` takes a group's most central accession, and then each time the one
            farthest from those taken. ``"random"`` keeps the frequencies of the group.
        include : list, optional
            Accessions that must be in the core, by their index.
        seed : int or numpy.random.Generator, optional
            For random selection.

        Returns
        -------
        Series
            The ``labels`` of the accessions drawn.
        """
        choose("allocation", allocation, ALLOCATIONS)
        choose("selection", selection, SELECTIONS)
        value = float(size) if isinstance(size, Real) else np.nan
        if not (0 < value < 1 or (1 <= value <= self.nobs and value.is_integer())):
            raise ValueError(
                f"size must be a share below 1, or a whole number up to {self.nobs}; not {size!r}."
            )
        count = round(value * self.nobs if value < 1 else value)
        wanted, required = as_list(include), np.zeros(self.nobs, bool)
        if wanted:
            found = match_labels(wanted, self._traits.index.tolist())
            if strangers := [name for name, at in zip(wanted, found, strict=True) if at < 0]:
                lost = self.model._data_index[~self._traits.kept].tolist()
                is_lost = np.asarray(match_labels(strangers, lost)) >= 0
                if is_lost.any():
                    raise DataError(
                        f"include has {listing(compress(strangers, is_lost))}, left out for "
                        "missing values by missing='drop'. Fill the gaps, or add to the core later."
                    )
                raise DataError(f"include has {listing(strangers)}, not in the index of the data.")
            required[found] = True
        rng = np.random.default_rng(seed) if selection == "random" else None
        rows = draw_core(self.model._gower, self._labels, count, required, allocation, rng)
        return self.labels.iloc[rows]

    def summary(self) -> Report:
        """The fit, its quality and the profiles of the groups, as text, HTML or LaTeX.

        Returns
        -------
        statsmodels.iolib.summary.Summary
        """
        return summarise(self)

    def plot_dendrogram(self, *, leaves: int = 50, ax: Axes | None = None) -> Figure:
        """Draw Ward's tree, with each Ward group in the colour of the final group it matches.

        Parameters
        ----------
        leaves : int
            The most branches to show. One that holds several accessions is labelled by their count.
        ax : matplotlib.axes.Axes, optional

        Returns
        -------
        matplotlib.figure.Figure
        """
        groups = self.ward_labels.to_numpy()
        return plots.dendrogram(self.model._tree, groups, self._traits.index, leaves, ax)

    def plot_profile(
        self, n_groups: Any = None, which: str = "criterion", *, ax: Axes | None = None
    ) -> Figure:
        """Draw the criterion that chooses the number of groups, or the likelihood, fitting each.

        Parameters
        ----------
        n_groups : list of int, or int, optional
            As in `WardMLM.profile`. By default 1 to three more than this fit has, or all that
            `WardMLM.fit` searched.
        which : {"criterion", "llf", "aic", "bic"}
        ax : matplotlib.axes.Axes, optional

        Returns
        -------
        matplotlib.figure.Figure
        """
        choose("which", which, tuple(plots.PROFILE_TITLES))
        if n_groups is None:
            searched = self._choice.criteria if self._choice else [self.n_groups + 3]
            n_groups = max(self.n_groups, *searched)
        table = self.model.profile(n_groups, self.covariance, start=self.start)
        return plots.profile(table[which], self.n_groups, self.model.upper_tail(), ax)

    def plot_canonical(self, *, ax: Axes | None = None) -> Figure:
        """Draw the accessions on the first two canonical axes, or by group if there is only one.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional

        Returns
        -------
        matplotlib.figure.Figure
        """
        return plots.canonical(self.canonical(), self._labels, ax)

    def __repr__(self) -> str:
        sizes = ", ".join(map(str, self.sizes))
        return f"<WardMLMResults: {self.covariance}, groups of {sizes}; llf {self.llf:.4f}>"
