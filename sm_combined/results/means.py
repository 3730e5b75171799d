"""Least-squares means and their differences: SAS's LSMEANS."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from sm_combined.arrays import Floats, Ints
from sm_combined.design.grid import Grid
from sm_combined.errors import choose, listing
from sm_combined.inference import delta
from sm_combined.inference.degrees import Degrees
from sm_combined.inference.infinite import infinite_part, vanished_levels
from sm_combined.inference.limits import critical_value
from sm_combined.inference.multiplicity import ADJUSTMENTS, adjusted, letters
from sm_combined.inference.prediction import RowEstimate, limits_on_scale
from sm_combined.labels import as_list, match_labels
from sm_combined.results.statements import Statements
from sm_combined.results.tables import wald_table

_MOST_PAIRS = 2 * 10**6


class _Cells:
    """The means of a grid. Those of one slice of ``by`` are neighbours, and form a family."""

    def __init__(
        self, results: Statements, term: Any, by: Any, at: Any, weights: str, df: Any
    ) -> None:
        choose("weights", weights, ("equal", "proportional"))
        self.fit = fit = results._fit
        fit.require_maximum("least-squares means")
        self.degrees: Degrees = results._degrees_by(df)
        self._use_t, fixed = results.use_t or df is not None, fit.coordinates.fixed
        grid_at = partial(Grid, fit.design, as_list(term), as_list(by))
        self.grid = grid_at(at or {}, weights == "proportional")
        # An average over a level of zeros would be infinite in every cell, so it is left out.
        finite_levels = {
            name: list(compress(fit.design.factors[name].levels, ~vanished))
            for name, vanished in vanished_levels(fit).items()
            if name not in self.grid.wanted and name not in (at or {})
        }
        if finite_levels:
            self.grid = grid_at({**finite_levels, **(at or {})}, weights == "proportional")
        self.weights, self.index = self.grid.weights(), self.grid.index
        self.estimate = self.weights @ fit.params[fixed]
        #: 0 for the finite means, and the limit of the others.
        self.infinite = infinite_part(fit, self.weights)
        self._half = self.weights @ self.degrees.covariance[fixed, fixed]
        variances = np.einsum("ij,ij->i", self._half, self.weights)
        self.se = np.sqrt(np.where(self.infinite == 0, variances, np.nan))
        self.families = np.arange(len(self.index)).reshape(-1, self.grid.family_size)
        self.df = self._df(results._padded(self.weights))

    def _df(self, weights: Floats) -> Floats:
        """As in SAS, a rule that goes by terms gives all means those of their own term."""
        design, wanted = self.fit.design, self.grid.columns
        if not self._use_t:
            return np.full(len(weights), np.inf)
        if self.degrees.is_estimated:
            return self.degrees.of_rows(weights)
        used = {name: design.encoder.variables(name) for name in design.fixed_terms}
        own = [name for name in used if used[name] == wanted]
        own = own or [name for name in used if used[name] and used[name] <= wanted] or list(used)
        df = min(self.degrees.by_parameter[design.fixed_terms[name]].min() for name in own)
        return np.full(len(weights), df)

    def differences(
        self, cells: Ints, first: Ints, second: Ints, adjust: str, alpha: float
    ) -> dict[str, Floats]:
        """The columns of a table; ``first`` and ``second`` count within ``cells``."""
        if first.size * len(self.families) > _MOST_PAIRS:
            raise ValueError(f"There are over {_MOST_PAIRS:,} pairs. Choose some levels with at=.")
        # What the means share is taken out first, since it can be far larger than what they do not.
        half, weights = (x[cells] - x[cells[second[0]]] for x in (self._half, self.weights))
        covariance, df = half @ weights.T, self.df[cells[first]]
        estimate = self.estimate[cells[first]] - self.estimate[cells[second]]
        variances = covariance[first, first] + covariance[second, second]
        se = np.sqrt((variances - 2 * covariance[first, second]).clip(0))
        finite = np.ones(first.size, bool)
        if (self.infinite[cells] != 0).any():
            limits = infinite_part(self.fit, weights[first] - weights[second])
            finite = limits == 0
            estimate = estimate + limits
            se[~finite] = np.nan
        if self._use_t and self.degrees.is_estimated:
            df = self.degrees.of_pairs(weights, first, second)
        p, critical = np.full((2, first.size), np.nan)
        if finite.any():  # the family is that of the differences that have a test
            tested, correlation = first[finite], None
            if adjust == "dunnett":
                correlation = covariance[np.ix_(tested, tested)] / np.outer(se[finite], se[finite])
            count = np.union1d(tested, second[finite]).size
            p[finite], critical[finite] = adjusted(
                adjust, (estimate / se)[finite], df[finite], alpha, count, correlation
            )
        columns = {"estimate": estimate, "se": se, "df": df, "t": estimate / se, "p": p}
        return columns | {"lower": estimate - critical * se, "upper": estimate + critical * se}

    def letters(self, adjust: str, alpha: float) -> list[str]:
        """The letter "a" goes to the largest mean of the response."""
        found = np.where(self.infinite == 0, "a", "").astype(object)
        falls = self.fit.family.is_time
        families = (cells[self.infinite[cells] == 0] for cells in self.families)
        for cells in (cells for cells in families if cells.size > 1):
            cells = cells[np.argsort(self.estimate[cells] * (1 if falls else -1), kind="stable")]
            pairs, alike = np.triu_indices(cells.size, 1), np.eye(cells.size, dtype=bool)
            alike[pairs] = self.differences(cells, *pairs, adjust, alpha)["p"] >= alpha
            found[cells] = letters(alike | alike.T)
        return found.tolist()

    def response_scale(self, effects: str, alpha: float) -> dict[str, Floats]:
        """The columns of the means themselves."""
        fit, (rows, shares) = self.fit, self.grid.rows(self.weights)
        averaged = tuple(range(len(fit.design.terms))) if effects == "population" else ()
        means = RowEstimate(fit, rows, fit.family.mean, averaged=averaged)
        mean = means.estimate.reshape(-1, shares.size) @ shares
        gradient = shares @ means.gradient.reshape(mean.size, shares.size, -1)
        se = np.sqrt(delta.variances(gradient, fit.optimum.covariance))
        if (lost := self.infinite != 0).any():
            mean[lost] = fit.family.limiting_mean(self.infinite[lost])
            se[lost] = np.nan
        ends = limits_on_scale(fit.family.mean_scale, mean, critical_value(alpha, self.df) * se)
        return dict(
            zip(("mean", "se_mean", "lower_mean", "upper_mean"), (mean, se, *ends), strict=True)
        )


class Means(Statements):
    """Means of the fixed factors' levels."""

    def lsmeans(
        self,
        term: str | Sequence[str] | None = None,
        *,
        by: str | Sequence[str] | None = None,
        at: Mapping[str, Any] | None = None,
        effects: str = "typical",
        weights: str = "equal",
        letters: bool = False,
        adjust: str = "tukey",
        df: float | str | None = None,
        alpha: float = 0.05,
    ) -> pd.DataFrame:
        """Least-squares means, as SAS's LSMEANS with ILINK.

        Other factors are averaged over, covariates are at their means, and offsets are zero. A
        level with only zeros has an infinite estimate, and is left out of those averages.

        Parameters
        ----------
        term : str or list of str, optional
            The factors, such as ``"variety"`` or ``"variety:site"``. The default is the overall
            mean.
        by : str or list of str, optional
            Factors within whose levels the means are compared.
        at : dict, optional
            Values of covariates, or levels of factors, to use in place of the usual ones.
        effects : {"typical", "population"}
            For the ``mean`` columns, put the normal effects at zero, as SAS does, or average over
            them.
        weights : {"equal", "proportional"}
            Of the other factors' levels. The second is their share of the rows, as in SAS's OM.
        letters : bool
            Add ``letters``: two means share one just if they do not differ at the level ``alpha``.
        adjust : str
            The adjustment behind the letters; see `pairwise`.
        df : float or str, optional
            As in `fixed_effects`.
        alpha : float
            The test level.

        Returns
        -------
        DataFrame
            By level, ``estimate, se, df, t, p, lower, upper`` on the scale of the predictor, then
            ``mean, se_mean, lower_mean, upper_mean`` on that of the response, if that is another.
        """
        choose("effects", effects, ("typical", "population"))
        choose("adjust", adjust, tuple(name for name in ADJUSTMENTS if name != "dunnett"))
        cells = _Cells(self, term, by, at, weights, df)
        table = wald_table(cells.estimate + cells.infinite, cells.se, cells.df, alpha, cells.index)
        extra: dict[str, Any] = (
            {} if self._fit.family.is_linear else cells.response_scale(effects, alpha)
        )
        return table.assign(
            **extra | ({"letters": cells.letters(adjust, alpha)} if letters else {})
        )

    def pairwise(
        self,
        term: str | Sequence[str],
        *,
        control: Any = None,
        adjust: str | None = None,
        by: str | Sequence[str] | None = None,
        at: Mapping[str, Any] | None = None,
        weights: str = "equal",
        df: float | str | None = None,
        alpha: float = 0.05,
    ) -> pd.DataFrame:
        """Differences of least-squares means, as SAS's LSMEANS with DIFF and ADJUST.

        Parameters
        ----------
        term, by, at, weights, df, alpha
            As in `lsmeans`. Each slice of ``by`` is adjusted on its own.
        control : optional
            A level, or a tuple of one for each factor, to subtract from each of the others. The
            default is all pairs.
        adjust : {"tukey", "dunnett", "bonferroni", "sidak", "holm", "scheffe", "fdr", "none"}
            The default is Tukey-Kramer, or with a control Dunnett-Hsu. "holm" and "fdr" have
            Bonferroni's limits.

        Returns
        -------
        DataFrame
            By pair, ``estimate, se, df, t, p, lower, upper``, with p and the limits adjusted. Under
            the log and logit links, ``ratio, lower_ratio, upper_ratio`` are those exponentiated.
        """
        adjust = adjust or ("tukey" if control is None else "dunnett")
        choose("adjust", adjust, ADJUSTMENTS)
        if adjust == "dunnett" and control is None:
            raise ValueError("adjust='dunnett' needs control=, the level to compare with.")
        cells = _Cells(self, term, by, at, weights, df)
        size, slices = cells.families.shape[1], cells.grid.slices
        if size < 2:
            raise ValueError("There is one mean, and so no difference. Name a factor.")
        own = cells.index[:size].droplevel(slices) if slices else cells.index
        labels = [":".join(map(str, level)) if own.nlevels > 1 else str(level) for level in own]
        first, second = np.triu_indices(size, 1)
        if control is not None:
            name = ":".join(map(str, control)) if isinstance(control, tuple) else control
            if (position := match_labels([name], labels)[0]) < 0:
                raise ValueError(f"The control {control!r} is not among {listing(labels)}.")
            first, second = np.delete(np.arange(size), position), np.full(size - 1, position)
        parts = [cells.differences(own, first, second, adjust, alpha) for own in cells.families]
        pairs = [
            f"{labels[a]} - {labels[b]}"
            for a, b in zip(first.tolist(), second.tolist(), strict=True)
        ]
        index = pd.Index(pairs * len(parts), name="contrast")
        if slices:
            outer = [cells.index.get_level_values(n)[::size].repeat(len(pairs)) for n in slices]
            index = pd.MultiIndex.from_arrays([*outer, index])
        columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        if self._fit.family.mean_scale in ("log", "logit"):
            ratios = {"ratio": "estimate", "lower_ratio": "lower", "upper_ratio": "upper"}
            with np.errstate(over="ignore"):
                columns |= {name: np.exp(columns[source]) for name, source in ratios.items()}
        return pd.DataFrame(columns, index)
