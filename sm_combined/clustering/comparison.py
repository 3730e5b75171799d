"""The two covariance models side by side."""

from __future__ import annotations

from typing import Any

import pandas as pd

from sm_combined.clustering.results import WardMLMResults
from sm_combined.clustering.summary import notes, statistic_rows, statistics
from sm_combined.results.text import Panel, Report


class CovarianceComparison:
    """What `WardMLM.compare` returns. Print it, or use the table.

    Attributes
    ----------
    results : dict
        The fits, under ``"homogeneous"`` and ``"heterogeneous"``.
    failures : dict
        Why a model is absent from ``results``.
    """

    def __init__(
        self, results: dict[str, WardMLMResults], failures: dict[str, str], known: Any
    ) -> None:
        self.results, self.failures = results, failures
        self._columns = {name: statistics(result, known) for name, result in results.items()}

    @property
    def best(self) -> str:
        """The covariance with the lower BIC."""
        return min(self.results, key=lambda name: self.results[name].bic)

    def to_frame(self) -> pd.DataFrame:
        """The statistics, with a column for each model.

        Returns
        -------
        DataFrame
            A model that could not be fitted has NaN.
        """
        return pd.DataFrame(self._columns, columns=[*self.results, *self.failures], dtype=float)

    def summary(self) -> Report:
        """The printed form, also as HTML and LaTeX.

        Returns
        -------
        statsmodels.iolib.summary.Summary
        """
        frame, first = self.to_frame(), self.results[self.best]
        rows = statistic_rows(first, [frame[name].to_dict() for name in frame])
        remarks = [f"No {name} fit. {reason}" for name, reason in self.failures.items()]
        if not self.failures:
            rand = self.results["homogeneous"].agreement(self.results["heterogeneous"].labels)[
                "rand"
            ]
            remarks.append(f"Lower BIC: {self.best}. Corrected Rand between the two: {rand:.4f}.")
        by_model = {name: notes(result) for name, result in self.results.items()}
        common = [note for note in notes(first) if all(note in own for own in by_model.values())]
        for name, own in by_model.items():
            remarks += [f"{name.capitalize()}: {note}" for note in own if note not in common]
        panel = Panel(rows, "lrr", ["", *frame.columns])
        return Report("Ward-MLM covariance models", [panel], [*remarks, *common])

    def __repr__(self) -> str:
        return self.summary().as_text()

    def _repr_html_(self) -> str:
        return self.summary().as_html()
