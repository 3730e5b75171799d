"""Checks of a fit, each set against refits to data that are drawn from it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sm_combined.inference.diagnostics import check_statistics
from sm_combined.inference.replicates import require_simulable
from sm_combined.results.bootstrap import failure_notes, replicate, whole_seed
from sm_combined.results.context import HasContext
from sm_combined.results.text import Panel, Report, number, probability

_COLUMNS = ["observed", "lower", "upper", "p", "flagged"]
# What it means if a statistic is too low, and if it is too high.
_ADVICE = {
    "dispersion": (
        "The outcomes vary less than the model allows. For counts, see method='moments'.",
        "The outcomes vary more than the model allows. Try overdispersion, or a missing term.",
    ),
    "zeros": (
        "There are fewer zeros than the model expects.",
        "There are more zeros than the model expects. For counts, try inflation='~ 1'.",
    ),
    "distribution": ("", "The residuals do not have the model's distribution. See plot_qq()."),
    "normality": (
        "",
        "These effects are not normal: look for outliers or clusters in plot_qq(term).",
    ),
}


def _test(name: str, seen: float, expected: float, gaps: np.ndarray, alpha: float) -> list[Any]:
    """Set the gap between what is seen and expected against those of the refits."""
    gaps, sides = gaps[~np.isnan(gaps)], 1 + bool(_ADVICE[name.split("(")[0]][0])
    if np.isnan(seen) or not gaps.size:
        return [seen, np.nan, np.nan, np.nan, False]
    counts = [(gaps >= seen - expected).sum(), (gaps <= seen - expected).sum()][:sides]
    p = min(sides * (1 + min(counts)) / (1 + gaps.size), 1)
    lower, upper = expected + np.quantile(gaps, [alpha / 2, 1 - alpha / sides])
    return [seen, max(lower, 0) * (sides - 1), upper, p, p <= alpha]


@dataclass(frozen=True, repr=False, eq=False)
class Diagnostics:
    """What ``diagnose()`` returns. Print it, or use the table.

    Attributes
    ----------
    tests : DataFrame
        By check: the ``observed`` statistic, the ``lower`` and ``upper`` ends of what the model
        gives, ``p``, and whether it is ``flagged``.
    failures : Series
        Why each refit that is left out did not converge.
    nrep : int
        How many refits were tried.
    """

    tests: pd.DataFrame
    failures: pd.Series
    nrep: int

    @classmethod
    def of(
        cls,
        results: HasContext,
        nrep: int,
        seed: Any,
        alpha: float,
        n_jobs: int | None,
        progress: bool,
    ) -> Diagnostics:
        if (nrep + 1) * alpha < 2 - 1e-9:
            raise ValueError(
                f"With {nrep} refits no two-sided check can be flagged. It takes "
                f"{2 / alpha - 1:.0f}."
            )
        seed = whole_seed(seed)
        fit = results._context.fit
        fit.require_maximum("checks")
        require_simulable(fit)
        seen = check_statistics(fit, np.random.default_rng(seed))
        found, failures = replicate(results, check_statistics, nrep, seed, n_jobs, progress)
        rows = {}
        for name, pair in seen.items():
            gaps = np.array([np.subtract(*refit[name]) for refit in found.values()])
            rows[name] = _test(name, *pair, gaps, alpha)
        return cls(pd.DataFrame(list(rows.values()), list(rows), _COLUMNS), failures, nrep)

    @property
    def flagged(self) -> list[str]:
        """The checks that the fit fails."""
        return [name for name, is_flagged in self.tests.flagged.items() if is_flagged]

    def summary(self) -> Report:
        """The printed form, also as HTML and LaTeX.

        Returns
        -------
        statsmodels.iolib.summary.Summary
        """
        rows, notes = [], []
        for name, seen, lower, upper, p, flagged in self.tests.itertuples():
            show = (lambda x: f"{x:.0f}") if name == "zeros" else number
            rows.append([name, *map(show, (seen, lower, upper)), probability(p), "*" * flagged])
            if flagged:
                notes.append(
                    f"{name}: {_ADVICE[name.split('(')[0]][int(2 * seen > lower + upper)]}"
                )
        if self.tests.p.isna().any():
            notes.append("Effects whose variance is zero have no distribution to check.")
        header = ["", "observed", "expected from", "to", "p", ""]
        notes = (notes or ["No check is flagged."]) + failure_notes(self.failures, self.nrep)
        rows = rows or [["0/1 records without groups leave nothing to check", *[""] * 5]]
        return Report("Checks by simulation", [Panel(rows, "lrrrrr", header)], notes)

    def __repr__(self) -> str:
        return self.summary().as_text()

    def _repr_html_(self) -> str:
        return self.summary().as_html()
