"""The object that ``heritability()`` and ``icc()`` return."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import pandas as pd

from sm_combined.arrays import Floats
from sm_combined.errors import NotEstimableError
from sm_combined.inference.dispersion import underdispersion_note
from sm_combined.inference.heritability import RatioEstimate
from sm_combined.results.bootstrap import Bootstrap
from sm_combined.results.text import Panel, Report, limit_headings, number

_MEANINGS = {
    "combined": "Oliveira's H2, not a share of variance",
    "observed": "share of the observed variance",
    "narrow": "additive share of the observed variance",
    "latent": "share on the link scale",
    "mean": "of the genotypes' means in this trial, by Cullis's formula",
}


class Ratio:
    """A heritability or an intraclass correlation, with its uncertainty.

    Values are floats. With several rows in ``at=`` they are Series, one value to a row.

    Attributes
    ----------
    name : str
        "heritability" or "icc".
    definition : str
        "combined", "observed", "narrow", "latent" or "mean".
    term : str
        The random terms in the numerator.
    ci : str
        "delta", "profile" or "bootstrap".
    bootstrap : Bootstrap or None
        The refits behind bootstrap limits, with those that failed.
    """

    def __init__(
        self,
        name: str,
        source: RatioEstimate,
        ci: str | Bootstrap,
        recipe: Any = None,
        row_names: list[str] | None = None,
    ) -> None:
        self.ci = ci if isinstance(ci, str) else "bootstrap"
        self.bootstrap = None if isinstance(ci, str) else ci
        self._row_names = row_names or [
            f"row {label}" for label in source.rows.index[: 0 if source.averaged else None]
        ]
        self._limits = cache(self._limits_at)
        self.name, self.definition = name, source.definition
        self.term = " + ".join(source.fit.design.terms[t].name for t in source.terms)
        self._source, self._recipe = source, recipe
        self._estimate = source.estimate  # now, so that a ratio that does not exist raises
        limit = 1 + 1e-9 if source.definition == "observed" else np.inf
        if not (abs(self._estimate) <= limit).all():
            raise NotEstimableError(
                f"There is no {source.definition} {name} here: at so large a mean, the negative "
                "components leave too little variance. Ask for a smaller mean with at=."
            )

    def _like(self, **changes: Any) -> Ratio:
        """Another ratio of the same fit, with limits of the same kind."""
        return Ratio(self.name, replace(self._source, **changes), self.bootstrap or self.ci)

    @cached_property
    def _refits(self) -> Floats:
        assert self.bootstrap is not None
        return self._source.of_refits(self.bootstrap.params.to_numpy())

    @property
    def _se(self) -> Floats:
        return self._source.se if self.bootstrap is None else self._refits.std(axis=0, ddof=1)

    def _limits_at(self, alpha: float) -> tuple[Floats, Floats]:
        if self.ci == "bootstrap":
            return self._source.bootstrap_limits(self._refits, alpha)
        if self.ci == "profile":
            return self._source.profile_limits(alpha)
        return self._source.delta_limits(alpha)

    def _labelled(self, values: Floats) -> Any:
        if values.size == 1:
            return float(values[0])
        return pd.Series(values, index=self._source.rows.index, name=self.name)

    @property
    def estimate(self) -> Any:
        """The mean over the fitted rows, or the value at the rows given."""
        return self._labelled(self._estimate)

    @property
    def se(self) -> Any:
        """By the bootstrap, or by the delta method, which gives NaN at a zero variance."""
        return self._labelled(self._se)

    @property
    def range(self) -> tuple[float, float]:
        """The lowest and highest value over the rows."""
        return float(self._source.by_row.min()), float(self._source.by_row.max())

    def conf_int(self, alpha: float = 0.05) -> tuple[Any, Any]:
        """Confidence limits, which lie in [0, 1] unless the variance may be negative.

        Parameters
        ----------
        alpha : float
            The test level: 0.05 gives 95% limits.

        Returns
        -------
        lower, upper : float or Series
        """
        lower, upper = self._limits(alpha)
        return self._labelled(lower), self._labelled(upper)

    def to_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """A table of ``estimate, se, lower, upper``; for a mean, also ``min`` and ``max``.

        Parameters
        ----------
        alpha : float
            The test level of the limits.

        Returns
        -------
        DataFrame
            One row, named for the definition, or one for each row of ``at=``.
        """
        source = self._source
        lower, upper = self._limits(alpha)
        columns = {"estimate": self._estimate, "se": self._se, "lower": lower, "upper": upper}
        if not source.averaged:
            return pd.DataFrame(columns, index=source.rows.index)
        extremes = dict(zip(("min", "max"), self.range, strict=True))
        return pd.DataFrame(columns | extremes, index=[self.definition])

    def __reduce__(self) -> Any:
        return self._recipe  # the fit, which knows how to be saved, and the call that gave this

    def __float__(self) -> float:
        if self._estimate.size > 1:
            raise TypeError(f"There is a {self.name} for each row of at=. Use .estimate.")
        return float(self._estimate[0])

    def __format__(self, spec: str) -> str:
        return format(float(self), spec) if spec else str(self)

    def summary(self, alpha: float = 0.05) -> Report:
        """The printed form. A heritability is shown beside its other definitions.

        Parameters
        ----------
        alpha : float
            The test level of the limits.

        Returns
        -------
        statsmodels.iolib.summary.Summary
        """
        source, fit = self._source, self._source.fit
        others = [d for d in fit.family.definitions if d != self.definition and self.name != "icc"]
        exists = fit.family.has_variance(fit.shapes)
        others *= self.definition != "mean"
        if source.multiple > 1:
            others = [d for d in others if d in ("narrow", "latent")]
        shown = [self.definition, *(others if exists and not fit.problem.is_gaussian else [])]
        rows = []
        for definition in shown:
            ratio = self if definition == self.definition else self._like(definition=definition)
            for place, values in enumerate(ratio.to_frame(alpha).to_numpy()[:, :4]):
                stub = self.name if fit.problem.is_gaussian else definition
                stub += "" if source.averaged else f" at {self._row_names[place]}"
                rows.append([stub, *map(number, values)])
        notes = ["; ".join(f"{d}: {_MEANINGS[d]}" for d in shown) + "."]
        if fit.problem.is_gaussian and self.definition != "mean":
            notes = ["A share of the variance of single records. All definitions agree here."]
        if source.rows.trials is not None and self.definition != "mean":
            notes.append(
                "The observed scale is that of each row's proportion, out of its own trials. The "
                "link scale is that of the liability."
            )
        if self.definition not in (*fit.family.definitions, "mean"):
            notes.append(
                "This definition does not suit proportions: near a half it is about 0, however "
                "large the genetic variance."
            )
        if source.multiple > 1:
            notes.append(
                f"The additive variance is taken as {source.multiple} times that of {self.term}."
            )
        if (
            source.in_base
            and self.definition != "mean"
            and any(abs(t.mean_diagonal - 1) > 0.02 for t in fit.design.terms)
        ):
            recorded = number(replace(source, in_base=False).by_row.mean())
            notes.append(
                "This is for a base population whose relationship matrix has a diagonal of 1. For "
                f"the recorded individuals (population='recorded') it is {recorded}."
            )
        if (self._estimate > 1).any():
            notes.append("A value above 1 is sampling error, or families share more than genes.")
        low, high = self.range
        if source.averaged and high - low > 1e-12:
            notes.append(
                f"Each value is a mean over the {source.by_row.size} fitted rows, each at its own "
                f"covariates. Over them, {self.definition} runs from {number(low)} to "
                f"{number(high)}."
            )
        else:
            notes.append("Fixed effects are held constant: their variance is in no denominator.")
        notes += filter(None, [underdispersion_note(fit)])
        if not exists:
            notes.append("The time has no finite variance, so no observed-scale ratio exists.")
        if self.bootstrap is not None:
            notes += [
                f"Limits are from a parametric bootstrap. {note}" for note in self.bootstrap.notes()
            ]
        elif self.ci == "profile":
            notes.append("Limits are from the profile likelihood.")
        elif np.isnan(source.se).any():
            notes.append("A variance is at zero, so the limits are from the profile likelihood.")
        header = ["", "estimate", "std err", *limit_headings(alpha)]
        quantity = "Heritability" if self.name == "heritability" else "Intraclass correlation"
        title = f"{quantity} of {fit.design.response_name} by {self.term} ({self.definition})"
        return Report(title, [Panel(rows, "lrrrr", header)], notes)

    def __repr__(self) -> str:
        return self.summary().as_text()

    def _repr_html_(self) -> str:
        return self.summary().as_html()
