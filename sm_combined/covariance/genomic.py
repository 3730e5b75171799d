"""VanRaden's (2008) first genomic relationship matrix: ``G = Z Z' / (2 sum p (1 - p))``."""

from typing import Any

import numpy as np
import pandas as pd

from sm_combined.arrays import Bools
from sm_combined.errors import DataError, listing
from sm_combined.frames import to_pandas
from sm_combined.identifiers import require_intact
from sm_combined.labels import READ_AS_TEXT
from sm_combined.memory import require_memory

# For each code: the doses, a working copy of them, and masks of the missing ones.
_BYTES_PER_CODE = 19


def _is_nameless(index: pd.Index) -> Bools:
    return index.to_frame().isna().all(axis=1).to_numpy()


def _without_blank_rows(markers: pd.DataFrame) -> pd.DataFrame:
    """A spreadsheet's blank rows are no individuals."""
    is_blank = _is_nameless(markers.index).copy()
    is_blank[is_blank] = markers[is_blank].isna().all(axis=1)
    return markers[~is_blank] if is_blank.any() else markers


def _require_individuals(index: pd.Index) -> None:
    require_intact(index, "The index of the markers")
    if (nameless := _is_nameless(index)).any():
        positions = listing(np.flatnonzero(nameless))
        raise DataError(f"The markers have codes but no individual in rows {positions}.")
    if index.dtype.kind in "iuf" and index.has_duplicates:
        twice = listing(index[index.duplicated()].unique())
        raise DataError(
            f"The markers have more than one row for {twice}. The index must name the individuals, "
            f"and as numbers '012' and '12' are the same. {READ_AS_TEXT}"
        )


def _doses(markers: pd.DataFrame, ploidy: int) -> np.ndarray:
    for name in markers.columns[[dtype.kind not in "biuf" for dtype in markers.dtypes]]:
        column = markers[name].dropna()
        if (text := pd.to_numeric(column, errors="coerce").isna()).any():
            raise DataError(
                f"Marker {name!r} has {column[text].iloc[0]!r} for {column.index[text][0]!r}. "
                "Codes must be allele counts, with the individuals in the index and NaN where "
                "missing."
            )
    doses = markers.to_numpy(np.float64, copy=True, na_value=np.nan)
    low, high = np.nanmin(doses), np.nanmax(doses)
    if ploidy == 2 and -1 <= low < 0 and high <= 1:
        return doses + 1
    if ploidy == 2 and low >= 0 and high <= 1:
        raise DataError(
            "The marker codes are only 0 and 1. For inbred lines, double them; for haploids or "
            "presence and absence, pass ploidy=1."
        )
    if low < 0 or high > ploidy:
        row, column = np.argwhere((doses < 0) | (doses > ploidy))[0]
        raise DataError(
            f"Marker {markers.columns[column]!r} has {doses[row, column]:g} for "
            f"{markers.index[row]!r}. Codes run from 0 to {ploidy}, with NaN where missing."
        )
    return doses


def genomic_matrix(markers: Any, frequencies: Any = None, ploidy: int = 2) -> pd.DataFrame:
    """VanRaden's genomic relationship matrix, ready for ``relationships=``.

    Parameters
    ----------
    markers : DataFrame
        A row for each individual, labelled by the index, and a column for each marker. Codes are
        allele counts or dosages from 0 to ``ploidy``; -1, 0, 1 also works for diploids. A missing
        code counts as the marker's mean.
    frequencies : array_like, optional
        The counted allele's frequency at each marker in the base population. By default it is that
        of these individuals, which makes the matrix singular; the models accept that.
    ploidy : int
        Copies of each chromosome.

    Returns
    -------
    DataFrame
        Square, with the individuals as index and columns.

    Raises
    ------
    DataError
        For a code out of range, labels that were damaged by being read as numbers, or a matrix
        that would not fit in memory.

    References
    ----------
    VanRaden, P. M. (2008). Efficient methods to compute genomic predictions. Journal of Dairy
    Science 91, 4414-4423.
    """
    markers = to_pandas(markers)
    n_individuals, n_markers = markers.shape
    require_memory(
        8 * n_individuals**2 + _BYTES_PER_CODE * markers.size,
        f"The genomic matrix of {n_individuals:,} individuals at {n_markers:,} markers",
        "The individuals must be the rows. If they are, take fewer of them or fewer markers.",
    )
    markers = _without_blank_rows(markers)
    _require_individuals(markers.index)
    if not markers.notna().any(axis=None):
        raise DataError("There are no marker codes.")
    doses = _doses(markers, ploidy)
    called = ~np.isnan(doses)
    if frequencies is None:
        p = np.nansum(doses, axis=0) / (ploidy * called.sum(axis=0).clip(1))
    else:
        if isinstance(frequencies, pd.Series):
            frequencies = frequencies.reindex(markers.columns)
        p = np.broadcast_to(np.asarray(frequencies, float), doses.shape[1])
        if (bad := ~((p >= 0) & (p <= 1))).any():
            raise DataError(f"Marker {markers.columns[bad][0]!r} needs a frequency from 0 to 1.")
    divisor = ploidy * (p * (1 - p))[called.any(axis=0)].sum()
    if divisor == 0:
        raise DataError("No marker varies among these individuals.")
    doses -= ploidy * p
    doses[~called] = 0
    matrix = doses @ doses.T
    matrix /= divisor
    return pd.DataFrame(matrix, markers.index, markers.index, copy=False)
