"""Genotypes on the scale of the trait: their ranking, and the gain from selecting the best."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from sm_combined.arrays import Floats
from sm_combined.design.design import Rows
from sm_combined.errors import DataError, NotEstimableError, choose, listing
from sm_combined.inference.conditional import conditional_variances
from sm_combined.inference.diagnostics import normal_scores
from sm_combined.inference.effects import reliability
from sm_combined.inference.heritability import genetic_terms
from sm_combined.inference.prediction import RowEstimate
from sm_combined.labels import match_labels
from sm_combined.results.genetics import Genetics
from sm_combined.results.prediction import Prediction, row_estimate


def _for_each_level(rows: Rows, position: int, levels: pd.Index) -> Rows:
    """The average of these rows, once for each level of a term."""

    def repeated(values: Floats) -> Floats:
        return np.broadcast_to(values.mean(axis=0), (len(levels), *values.shape[1:]))

    codes = tuple(np.arange(len(levels) * (t == position)) for t in range(len(rows.designs)))
    submodels = {name: repeated(matrix) for name, matrix in rows.submodels.items()}
    parts = repeated(rows.exog), repeated(rows.offset), tuple(map(repeated, rows.designs))
    return Rows(levels, np.ones(len(levels), bool), *parts, codes, submodels)


class Selection(Genetics):
    """What a breeder selects on."""

    def _genotypes(self, term: str | None, at: Any, which: str, times: Any, q: Any) -> RowEstimate:
        """Each level's value, with its own effect known and those of other terms averaged over."""
        choose("which", which, ("mean", "linear", "survival", "quantile"))
        fit, terms = self._fit, self._fit.design.terms
        position = (
            genetic_terms(fit, "ranking(")[0]
            if term is None and len(terms) > 1
            else self._term(term, "ranking")
        )
        fit.require_maximum("ranking")
        rows = self._rows_at(at, {}, with_offset=True)
        levels = pd.Index(terms[position].levels, name=terms[position].name, tupleize_cols=False)
        rows = _for_each_level(rows, position, levels)
        values = row_estimate(fit, rows, which, self._effects([terms[position].name]), times, q)
        if np.isinf(values.estimate).any():
            raise NotEstimableError(
                "The time has no finite mean. Pass which='quantile' for medians."
            )
        return values

    def _merit(self, values: RowEstimate, best: str, which: str) -> Floats:
        """The effects, with the sign that makes the best one largest."""
        choose("best", best, ("high", "low"))
        falls = self._fit.family.is_time and which != "linear"
        return values.effects * (1 if falls == (best == "low") else -1)

    def _effect_errors(self, values: RowEstimate, covariance: Floats | None = None) -> Floats:
        """The prediction error variance of each level's effect at these rows."""
        rows = replace(values.rows, exog=0 * values.rows.exog)
        return (
            RowEstimate(self._fit, rows, lambda eta, s, shapes: eta, values.known).se(covariance)
            ** 2
        )

    def _effect_variances(self, values: RowEstimate) -> Floats:
        """The variance of each level's effect at these rows, before the data."""
        related = self._fit.design.terms[values.known[0]].relationship
        variances = self._fit.variances(values.rows, in_base=True)[values.known[0]]
        return variances * (related.diagonal if related else 1)

    def ranking(
        self,
        term: str | None = None,
        best: str = "high",
        *,
        at: Any = None,
        which: str = "mean",
        times: float | None = None,
        q: float | None = None,
        alpha: float = 0.05,
    ) -> pd.DataFrame:
        """Each genotype's prediction on the scale of the trait, with limits, the best first.

        Parameters
        ----------
        term : str, optional
            The genetic term. The effects of other terms are averaged over.
        best : {"high", "low"}
            Whether a large or a small value of the trait is wanted.
        at : DataFrame or dict, optional
            The covariates at which to predict. The default is the average of the fitted rows.
        which, times, q : optional
            As in `predict`: for times, a quantile or the survival at a time can replace the mean.
        alpha : float
            The test level of the limits.

        Returns
        -------
        DataFrame
            By level: ``rank``, ``estimate, se, lower, upper``, the ``blup`` on the scale of the
            predictor with its ``reliability``, and the number of ``records``.
        """
        values = self._genotypes(term, at, which, times, q)
        random, merit = self._fit.design.terms[values.known[0]], self._merit(values, best, which)
        found = Prediction(values, which, self._df_of_rows(values))
        columns = {"rank": pd.Series(-merit).rank(method="min").to_numpy(int)}
        columns |= {"estimate": found.predicted, "se": found.se}
        columns |= dict(zip(("lower", "upper"), found.conf_int(alpha=alpha).T, strict=True))
        columns |= {
            "blup": values.effects,
            "reliability": reliability(
                self._effect_errors(values, self._fit.covariance_given_variances),
                self._effect_variances(values),
            ),
        }
        table = pd.DataFrame(columns | {"records": random.sizes}, values.rows.index)
        return table.iloc[np.argsort(-merit, kind="stable")]

    def gain(
        self,
        fraction: float = 0.1,
        term: str | None = None,
        best: str = "high",
        *,
        among: Sequence[Any] | None = None,
        at: Any = None,
        which: str = "mean",
        times: float | None = None,
        q: float | None = None,
    ) -> pd.Series:
        """The expected gain from keeping the best of the genotypes, as `ranking` orders them.

        It is the gain in the term's own effects: in clones or lines, their value; in sires, that of
        their progeny.

        Parameters
        ----------
        fraction : float
            The share to keep. At least one is kept.
        term, best, at, which, times, q : optional
            As in `ranking`.
        among : list, optional
            The candidates. The default is every level with a record.

        Returns
        -------
        Series
            The numbers of ``candidates`` and ``selected``; on the scale of the trait,
            ``mean_candidates``, ``mean_selected``, the ``gain`` and the ``relative_gain`` (NaN
            unless the trait is positive); on that of the predictor, ``gain_link``; and
            ``intensity``, ``accuracy`` and ``breeders_equation``, the ``gain_link`` to expect of
            another trial like this one.
        """
        if not 0 < fraction <= 1:
            raise ValueError(
                f"fraction is the share to keep, such as 0.1, and cannot be {fraction}."
            )
        fit, values = self._fit, self._genotypes(term, at, which, times, q)
        random, rows = fit.design.terms[values.known[0]], values.rows
        pool = (
            np.flatnonzero(random.sizes)
            if among is None
            else match_labels(list(among), random.levels)
        )
        if among is not None and ((pool < 0).any() or not pool.size):
            unknown = (label for label, place in zip(among, pool, strict=True) if place < 0)
            raise DataError(
                f"among= must list levels of {random.name!r}, not {listing(unknown) or 'none'}."
            )
        pool, merit = np.unique(pool), self._merit(values, best, which)
        count = max(int(fraction * pool.size + 0.5), 1)
        kept = pool[np.argsort(-merit[pool], kind="stable")[:count]]
        # An effect is not known, so the trait is averaged over what it may be.
        spread = conditional_variances(fit, rows, values.known)
        means = replace(
            values, quantity=lambda eta, s, shapes: values.quantity(eta, s + spread, shapes)
        ).estimate
        variance = self._effect_variances(values)[pool].mean()
        accuracy = np.sqrt(max(1 - spread[pool].mean() / variance, 0)) if variance else 0.0
        intensity = normal_scores(pool.size)[-count:].mean()
        gain, on_link = (x[kept].mean() - x[pool].mean() for x in (means, values.effects))
        return pd.Series(
            {
                "candidates": pool.size,
                "selected": count,
                "mean_candidates": means[pool].mean(),
                "mean_selected": means[kept].mean(),
                "gain": gain,
                "relative_gain": gain / means[pool].mean() if (means[pool] > 0).all() else np.nan,
                "gain_link": on_link,
                "intensity": intensity,
                "accuracy": accuracy,
                "breeders_equation": np.copysign(intensity * accuracy * np.sqrt(variance), on_link),
            },
            name=random.name,
        )
