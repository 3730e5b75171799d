"""How far two partitions of the same accessions agree."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from sm_combined.arrays import Ints
from sm_combined.design.columns import as_labels, name_rows
from sm_combined.errors import DataError
from sm_combined.labels import warn_of_case_twins


def _codes(groups: pd.Series) -> Ints:
    labels = as_labels(groups)
    if (labels.codes < 0).any():
        raise DataError(
            f"There is no group for {name_rows(groups.index, labels.codes < 0)}. To compare the "
            "others, pass them as a Series without those rows, as dropna() gives."
        )
    warn_of_case_twins(str(groups.name or "groups"), labels.levels)
    return labels.codes


def _paired(first: Any, second: Any) -> tuple[pd.Series, pd.Series]:
    if np.ndim(first) != 1 or np.ndim(second) != 1:
        raise DataError("A partition is a Series, array or list with a group for each accession.")
    by_index = isinstance(first, pd.Series) and isinstance(second, pd.Series)
    first, second = (x if isinstance(x, pd.Series) else pd.Series(list(x)) for x in (first, second))
    if by_index and not first.index.equals(second.index):
        shared = first.index.intersection(second.index)
        is_clear = first.index.is_unique and second.index.is_unique
        if not is_clear or len(shared) < min(len(first), len(second)):
            raise DataError(
                "The two partitions cannot be matched by their index: it has repeats, or each has "
                "accessions that the other lacks. Pass .to_numpy() to match them by position."
            )
        return first.loc[shared], second.loc[shared]
    if len(first) != len(second):
        raise DataError(f"One partition has {len(first)} accessions, and the other {len(second)}.")
    return first, second


def _pairs_together(codes: Ints) -> int:
    sizes = np.unique(codes, return_counts=True)[1]
    return int((sizes * (sizes - 1) // 2).sum())


def agreement(first: Any, second: Any) -> pd.Series:
    """The corrected Rand and Jaccard indices of two partitions.

    Parameters
    ----------
    first, second : array_like
        A group for each accession, under any names. Two Series are matched by their index, and
        one may cover only some of the accessions.

    Returns
    -------
    Series
        ``rand`` is 0 on average for unrelated partitions. ``jaccard`` is the share of the pairs
        together in either partition that are together in both. Equal partitions give 1 for each.

    Examples
    --------
    >>> from sm_combined.clustering import agreement
    >>> agreement([0, 0, 1, 1], ["a", "a", "b", "c"]).round(3).to_dict()
    {'rand': 0.571, 'jaccard': 0.5}
    """
    one, other = (_codes(groups) for groups in _paired(first, second))
    if one.size < 2:
        raise DataError("Agreement is measured on pairs, so it needs two accessions or more.")
    a, b = _pairs_together(one), _pairs_together(other)
    both = _pairs_together(one.astype(np.int64) * (int(other.max()) + 1) + other)
    if a == b == both:
        return pd.Series({"rand": 1.0, "jaccard": 1.0})
    chance = a * b / (one.size * (one.size - 1) / 2)
    rand = (both - chance) / ((a + b) / 2 - chance)
    return pd.Series({"rand": rand, "jaccard": both / (a + b - both)})


def renumber_like(labels: Ints, target: Ints, n_groups: int) -> Ints:
    """The same partition, numbered so that most accessions have the number of the target."""
    overlap = np.bincount(labels * n_groups + target, minlength=n_groups**2)
    return linear_sum_assignment(overlap.reshape(n_groups, -1), maximize=True)[1][labels]
