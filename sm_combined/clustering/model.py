"""The model class: a collection, its tree, and the fits that can be asked of them."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.spatial.distance import squareform
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from sm_combined.arrays import Floats
from sm_combined.clustering import plots, storage, tree
from sm_combined.clustering.comparison import CovarianceComparison
from sm_combined.clustering.mixture import GroupError, Sample
from sm_combined.clustering.results import WardMLMResults
from sm_combined.clustering.search import Choice, Method, choose_number, criterion, fit_groups
from sm_combined.clustering.summary import empty_groups
from sm_combined.clustering.traits import read_traits, read_weights
from sm_combined.design.frame import as_frame
from sm_combined.errors import DataError, choose
from sm_combined.memory import require_memory

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COVARIANCES = ("homogeneous", "heterogeneous")


def _positive_whole(name: str, value: Any) -> int:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or value < 1 or not float(value).is_integer():
        raise ValueError(f"{name} must be a whole number, 1 or more; not {value!r}.")
    return int(value)


def _method(covariance: str, start: str, **stopping: Any) -> Method:
    choose("covariance", covariance, _COVARIANCES)
    choose("start", start, ("smoothed", "ward"))
    return Method(covariance, start, **stopping)


class WardMLM:
    """Groups of accessions from continuous and categorical traits together.

    Ward's method on Gower's distance gives the first groups. The modified location model, a
    mixture in which each group has normal continuous traits and its own frequencies of the
    combinations of categories, then refines them.

    Parameters
    ----------
    data : DataFrame
        A row for each accession. Its index names them in every result.
    continuous, categorical : list of str
        The columns that hold each kind of trait. One list may be left out.
    weights : dict, optional
        The weight of a trait in Gower's distance, if not 1. The mixture does not use them.
    missing : {"raise", "drop"}
        Whether to refuse accessions that lack a trait, or to leave them out.
    max_accessions : int
        A larger collection is refused. The tree of ``n`` accessions takes ``8 n**2`` bytes, which
        is 5 GB at the default.

    Attributes
    ----------
    nobs : int
        The number of accessions.
    n_dropped : int
        The number left out by ``missing="drop"``.

    Raises
    ------
    DataError
        If a trait has gaps, is constant or is collinear with others, or there are too many rows.

    References
    ----------
    The method is that of Franco, Crossa and co-authors (Crop Science, 2002).

    Examples
    --------
    >>> import numpy as np, pandas as pd
    >>> from sm_combined.clustering import WardMLM
    >>> rng = np.random.default_rng(0)
    >>> synthetic = pd.DataFrame({
    ...     "height": rng.normal(np.repeat([150, 220], [60, 40]), 10),
    ...     "colour": rng.choice(["white", "yellow"], 100),
    ... })
    >>> res = WardMLM(synthetic, continuous=["height"], categorical=["colour"]).fit()
    >>> res.sizes.tolist()
    [60, 40]
    """

    def __init__(
        self,
        data: Any,
        continuous: Iterable[Any] | None = None,
        categorical: Iterable[Any] | None = None,
        *,
        weights: Mapping[Any, float] | None = None,
        missing: str = "raise",
        max_accessions: int = 25_000,
    ) -> None:
        choose("missing", missing, ("raise", "drop"))
        data = as_frame(data)
        traits = read_traits(data, continuous, categorical, drop=missing == "drop")
        self._data_index = data.index
        self.nobs, self.n_dropped = len(traits.index), len(data) - len(traits.index)
        if self.nobs > _positive_whole("max_accessions", max_accessions):
            raise DataError(
                f"The tree of {self.nobs:,} accessions needs {tree.gigabytes(self.nobs):,.1f} GB "
                f"of memory, and the limit is {max_accessions:,} accessions. Fit a random sample "
                "and classify the rest with predict(), or raise max_accessions."
            )
        self._sample = Sample.of(traits)
        self._gower = tree.Gower.of(traits, read_weights(weights, traits.names))
        names = [*traits.continuous, *traits.categorical]
        self._inputs = {
            "data": data[names].copy(),
            "continuous": traits.continuous,
            "categorical": traits.categorical,
            "weights": None if weights is None else dict(weights),
            "missing": missing,
            "max_accessions": max_accessions,
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return storage.reduce(self)

    @cached_property
    def _tree(self) -> Floats:
        return tree.ward_tree(self._gower)

    @property
    def linkage(self) -> Floats:
        """Ward's tree as a SciPy linkage matrix, with the heights of R's ``"ward.D"``."""
        return self._tree.copy()

    def gower(self) -> pd.DataFrame:
        """Gower's distance between every two accessions.

        Returns
        -------
        DataFrame
        """
        require_memory(
            12 * self.nobs**2,  # 8 bytes for each cell of the square, and of the triangle before it
            f"The table of distances between {self.nobs:,} accessions",
            "Take a sample of the accessions.",
        )
        index = self._sample.traits.index
        return pd.DataFrame(squareform(self._gower.distances()), index, index, copy=False)

    def upper_tail(self, deviations: float = 2.75) -> int:
        """The number of groups by Mojena's upper-tail rule.

        Parameters
        ----------
        deviations : float
            Merging stops below the mean height plus this many standard deviations.

        Returns
        -------
        int
        """
        return tree.upper_tail(self._tree, deviations)

    def _count(self, n_groups: Any) -> int:
        n_groups, p = _positive_whole("n_groups", n_groups), len(self._sample.white)
        if n_groups > self.nobs - p:
            raise GroupError(
                f"{n_groups} groups with {p} continuous traits need {n_groups + p} accessions, and "
                f"there are {self.nobs}."
            )
        if n_groups > (distinct := tree.distinct_accessions(self._tree)):
            raise GroupError(f"Only {distinct} accessions differ: too few for {n_groups} groups.")
        return n_groups

    def _fit(self, n_groups: Any, method: Method, choice: Choice | None = None) -> WardMLMResults:
        if n_groups is None:
            choice = choice or choose_number(self._sample, self._tree, method)
            *better, n_groups = choice.preferences
            for preferred in better:
                with suppress(GroupError):
                    return self._fit(preferred, method, choice)
        n_groups = self._count(n_groups)
        maximum = fit_groups(self._sample, self._tree, n_groups, method)
        return WardMLMResults(self, maximum, method, choice)

    def fit(
        self,
        n_groups: int | None = None,
        covariance: str = "homogeneous",
        *,
        start: str = "smoothed",
        tol: float = 1e-10,
        maxiter: int = 10_000,
    ) -> WardMLMResults:
        """Classify the accessions.

        Parameters
        ----------
        n_groups : int, optional
            By default the number with the lowest ``criterion`` in `profile`. If that is 1, it is
            the number of the upper-tail rule, up to 12.
        covariance : {"homogeneous", "heterogeneous"}
            One covariance matrix of the continuous traits for all groups, or one for each.
        start : {"smoothed", "ward"}
            ``"ward"`` is the published method, in which a combination of categories that a Ward
            group lacks can never enter it. ``"smoothed"`` first lets every accession move.
            Without categorical traits they give the same fit.
        tol : float
            EM stops when a step raises the log-likelihood by less than this.
        maxiter : int
            The most steps of EM.

        Returns
        -------
        WardMLMResults

        Raises
        ------
        DataError
            If a group is too small for its own covariance, or a covariance is singular. Unless
            ``start="ward"``, heterogeneous covariance also refuses a value far from all others.
        """
        if not isinstance(tol, Real) or not float(tol) > 0:
            raise ValueError(f"tol must be above 0; not {tol!r}.")
        method = _method(covariance, start, tol=tol, maxiter=_positive_whole("maxiter", maxiter))
        result = self._fit(n_groups, method)
        if not result.converged:
            message = (
                f"EM was still rising after {maxiter} steps. Raise maxiter or fit fewer groups."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        if empty := empty_groups(result):
            warnings.warn(empty, stacklevel=2)
        if start == "ward" and result._shares_no_cell:
            warnings.warn(
                "No combination of categories is in two of Ward's groups, so EM could move nobody. "
                "Use start='smoothed', or give the categorical traits smaller weights.",
                stacklevel=2,
            )
        return result

    def profile(
        self,
        n_groups: Iterable[int] | int | None = None,
        covariance: str = "homogeneous",
        *,
        start: str = "smoothed",
    ) -> pd.DataFrame:
        """The likelihood for each number of groups.

        Parameters
        ----------
        n_groups : list of int, or int, optional
            The numbers to fit, or the largest. By default 1 to two more than the upper-tail rule
            gives, but at least to 6 and at most to 12.
        covariance, start : str
            As in `fit`.

        Returns
        -------
        DataFrame
            ``llf``; its ``jump``, twice the gain over one group fewer; ``parameters``, ``aic`` and
            ``bic``; the ``criterion`` that `fit` minimises; the accessions ``moved``; and a
            ``note`` where there is no fit or a group is empty. The jump has no chi-square law, so
            there is no p-value.
        """
        method = _method(covariance, start)
        if n_groups is None:
            n_groups = int(np.clip(self.upper_tail() + 2, 6, 12))
        if not isinstance(n_groups, Iterable):
            n_groups = range(1, _positive_whole("n_groups", n_groups) + 1)
        rows: dict[int, dict[str, Any]] = {}
        for g in sorted({_positive_whole("n_groups", g) for g in n_groups}):
            try:
                res = self._fit(g, method)
                score = criterion(self._sample, self._tree, g, method)
            except GroupError as error:
                rows[g] = {"note": str(error)}
                continue
            rows[g] = {
                "llf": res.llf,
                "jump": 2 * (res.llf - rows.get(g - 1, {}).get("llf", np.nan)),
                "parameters": res.n_parameters,
                "aic": res.aic,
                "bic": res.bic,
                "criterion": score,
                "moved": res.n_moved,
                "note": empty_groups(res) if res.converged else "EM did not converge.",
            }
        columns = ["llf", "jump", "parameters", "aic", "bic", "criterion", "moved", "note"]
        return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="n_groups"), columns)

    def compare(
        self, n_groups: int | None = None, known: Any = None, *, start: str = "smoothed"
    ) -> CovarianceComparison:
        """Homogeneous and heterogeneous covariance side by side.

        Parameters
        ----------
        n_groups : int, optional
            For both models. By default the number that `fit` chooses under the one with the lower
            criterion.
        known : array_like, optional
            Known groups, such as races or origins, to measure agreement with.
        start : str
            As in `fit`.

        Returns
        -------
        CovarianceComparison
        """
        methods, choice = [_method(covariance, start) for covariance in _COVARIANCES], None
        if n_groups is None:
            choices = [choose_number(self._sample, self._tree, methods[0])]
            with suppress(GroupError):
                choices.append(choose_number(self._sample, self._tree, methods[1]))
            choice = min(choices, key=lambda found: found.lowest)
            n_groups = self._fit(None, choice.method, choice).n_groups
        results, failures = {}, {}
        for method in methods:
            try:
                results[method.covariance] = self._fit(n_groups, method, choice)
            except GroupError as error:
                failures[method.covariance] = str(error)
        if not results:
            raise GroupError(failures["homogeneous"])
        return CovarianceComparison(results, failures, known)

    def plot_dendrogram(
        self, n_groups: int | None = None, *, leaves: int = 50, ax: Axes | None = None
    ) -> Figure:
        """Draw Ward's tree, cut into groups.

        Parameters
        ----------
        n_groups : int, optional
            By default the number of the upper-tail rule.
        leaves : int
            The most branches to show. One that holds several accessions is labelled by their count.
        ax : matplotlib.axes.Axes, optional

        Returns
        -------
        matplotlib.figure.Figure
        """
        count = self.upper_tail() if n_groups is None else self._count(n_groups)
        groups, index = tree.cut(self._tree, count), self._sample.traits.index
        return plots.dendrogram(self._tree, groups, index, _positive_whole("leaves", leaves), ax)
