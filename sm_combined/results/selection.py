"""Genotypes on the scale of the trait: their ranking, and the gain from selecting the best."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from sm_combined.arrays import Floats
from sm_combined.design.columns import as_labels
from sm_combined.design.conditions import implied_by, unordered_factors
from sm_combined.design.design import NewData
from sm_combined.design.formula_rows import FormulaEncoder
from sm_combined.design.frame import as_frame
from sm_combined.errors import DataError, NotEstimableError, choose, listing
from sm_combined.estimation.fit import Fit
from sm_combined.inference.diagnostics import normal_scores
from sm_combined.inference.effects import reliability
from sm_combined.inference.genotypes import (
    Genotypes,
    Interaction,
    has_own_effects,
    interactions,
    rows_by_level,
)
from sm_combined.inference.heritability import genetic_terms
from sm_combined.labels import match_labels, plain_label
from sm_combined.results.genetics import Genetics
from sm_combined.results.prediction import Prediction, Terms, row_estimate
from sm_combined.results.scope import Scope, given_scope


def _require_levels_named(fit: Fit, position: int, at: Any) -> None:
    """Refuse to average over traits or sites unless ``at`` says which."""
    term = fit.design.terms[position]
    named = set() if at is None else set(as_frame(at).columns)
    factors = [name for name in unordered_factors(fit.design, position) if name not in named]
    if factors and not has_own_effects(term):
        levels = as_labels(fit.design.encoder.fitted_table()[factors[0]]).levels
        example = {factors[0]: plain_label(levels[0])}
        raise ValueError(
            f"Each level of {term.name!r} has an effect for each {factors[0]!r}, and those may be "
            f"in different units. Choose one, as in at={example}, or list those to average, of "
            f"{listing(levels)}."
        )


class Selection(Genetics):
    """What a breeder selects on."""

    def _genotypes(self, term: str | None, at: Any, which: str, times: Any, q: Any) -> Genotypes:
        """Each level's value, with its own effect known and those of other terms averaged over."""
        choose("which", which, ("mean", "linear", "survival", "quantile"))
        fit, design = self._fit, self._fit.design
        if term is None and len(design.terms) > 1:
            position = genetic_terms(fit, "ranking(")[0]
        else:
            position = self._term(term, "ranking")
        fit.require_maximum("ranking")
        has_formula = isinstance(design.encoder, FormulaEncoder)
        if has_formula:
            _require_levels_named(fit, position, at)
        scope = Scope(design.own_rows(), True, fitted=np.arange(self.nobs))
        shared: tuple[Interaction, ...] = ()
        if has_formula and isinstance(at, Mapping) and len(as_frame(at)):
            conditions = [implied_by(design, row) for row in as_frame(at).to_dict("records")]
            at = pd.DataFrame(conditions).to_dict("list")
        if at is not None:
            scope = given_scope(fit, (), NewData(at))
            if has_formula:
                shared = interactions(design, position, as_frame(at).to_dict("records"))
        rows = rows_by_level(fit, position, scope.rows, scope.fitted, scope.cells)
        known = (position, *(part.position for part in shared))
        averaged = tuple(t for t in range(len(design.terms)) if t not in known)
        plain = row_estimate(fit, rows, which, Terms((position,), averaged), times, q)
        values = Genotypes(fit, rows, plain.quantity, (position,), averaged, shared)
        if np.isinf(values.estimate).any():
            raise NotEstimableError(
                "The time has no finite mean. Pass which='quantile' for medians."
            )
        return values

    def _merit(self, values: Genotypes, best: str, which: str) -> Floats:
        """The predictors, with the sign that makes the best one largest."""
        choose("best", best, ("high", "low"))
        falls = self._fit.family.is_time and which != "linear"
        return values.values * (1 if falls == (best == "low") else -1)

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
            The conditions at which to predict, averaged if there are several. Variables that are
            not named are at the average of the fitted rows. Naming an environment adds the
            genotype's interaction with it. A term such as ``us(trait|g)`` needs its factor named.
        which, times, q : optional
            As in `predict`: for times, a quantile or the survival at a time can replace the mean.
        alpha : float
            The test level of the limits.

        Returns
        -------
        DataFrame
            By level: ``rank``, ``estimate, se, lower, upper``, the ``blup`` on the scale of the
            predictor with its ``reliability``, and the number of ``records``. A check that has a
            fixed effect is ranked with that, and has no reliability.
        """
        values = self._genotypes(term, at, which, times, q)
        merit = self._merit(values, best, which)
        df = np.full(merit.size, np.inf)
        if self.use_t:
            df = values.df(self._degrees.of_rows(self._padded(values.rows.exog)))
        found = Prediction(values, which, df)
        lower, upper = found.conf_int(alpha=alpha).T
        errors = values.on_link_scale(with_fixed=False).se(self._fit.covariance_given_variances)
        has_effect = values.rows.designs[values.known[0]].any(axis=1)
        columns = {
            "rank": pd.Series(-merit).rank(method="min").to_numpy(int),
            "estimate": found.predicted,
            "se": found.se,
            "lower": lower,
            "upper": upper,
            "blup": values.effects,
            "reliability": np.where(
                has_effect, reliability(errors**2, values.prior_variances), np.nan
            ),
            "records": values.term.sizes,
        }
        table = pd.DataFrame(columns, values.rows.index)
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
            The candidates. The default is every level with a record and a random effect.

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
        values = self._genotypes(term, at, which, times, q)
        random = values.term
        if among is None:
            pool = np.flatnonzero(random.informative)
        else:
            pool = match_labels(list(among), random.levels)
        if among is not None and ((pool < 0).any() or not pool.size):
            unknown = (label for label, place in zip(among, pool, strict=True) if place < 0)
            raise DataError(
                f"among= must list levels of {random.name!r}, not {listing(unknown) or 'none'}."
            )
        pool, merit = np.unique(pool), self._merit(values, best, which)
        count = max(int(fraction * pool.size + 0.5), 1)
        kept = pool[np.argsort(-merit[pool], kind="stable")[:count]]
        # An effect is not known, so the trait is averaged over what it may be.
        spread = values.conditional_variances
        means = replace(
            values, quantity=lambda eta, s, shapes: values.quantity(eta, s + spread, shapes)
        ).estimate
        variance = values.prior_variances[pool].mean()
        accuracy = np.sqrt(max(1 - spread[pool].mean() / variance, 0)) if variance else 0.0
        if random.relationship is not None and random.relationship.between_unrelated != 0:
            variance, accuracy = values.among_relatives(pool)
        intensity = normal_scores(pool.size)[-count:].mean()
        gain, on_link = (x[kept].mean() - x[pool].mean() for x in (means, values.values))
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
