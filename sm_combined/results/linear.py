"""What a linear mixed model adds to the results: contrasts of fixed effects and BLUPs together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from sm_combined.arrays import Floats
from sm_combined.design.columns import name_rows
from sm_combined.design.design import NewData, Rows
from sm_combined.design.frame import as_frame
from sm_combined.errors import DataError, listing
from sm_combined.families.parameters import Role
from sm_combined.inference.small_sample import satterthwaite
from sm_combined.labels import match_labels
from sm_combined.results.results import CombinedResults
from sm_combined.results.tables import wald_table


class LinearMixedResults(CombinedResults):
    """What ``LinearMixed.fit()`` returns: `CombinedResults`, and the members below.

    Attributes
    ----------
    llf : float
        The restricted likelihood, if ``reml`` is true.
    scale : float
        The residual variance; with ``dispersion``, its mean over the rows. It is 0 with
        ``residual=False``.
    """

    def __init__(self, model: Any, fit: Any, use_t: bool) -> None:
        super().__init__(model, fit, use_t)
        self.scale = float(np.mean(fit.shape_value(Role.RESIDUAL)))

    @property
    def residual_variances(self) -> pd.Series:
        """The residual variance of each level of ``dispersion``, or of each row if it has none."""
        fit, part = self._fit, self._fit.coordinates.part(Role.RESIDUAL)
        if part is None:
            return pd.Series(0.0, ["residual"], name="variance")
        if part.is_linked:
            return pd.Series(fit.shape_value(Role.RESIDUAL), fit.design.index, name="variance")
        levels = part.submodel.levels if part.submodel else ["residual"]
        return pd.Series(fit.params[part.at], levels, name="variance")

    def _table(
        self, fixed: Floats, random: Any, index: Any, alpha: float, extra: float = 0.0
    ) -> pd.DataFrame:
        self._fit.require_maximum("contrasts")
        self._fit.require_normal_effects("predictions of effects")
        estimate, variance, df = satterthwaite(self._fit, fixed, random)
        df = np.where(self.use_t, df, np.inf)
        return wald_table(estimate, np.sqrt(variance.clip(0) + extra), df, alpha, index)

    def _first_effects(self) -> list[int]:
        sizes = (len(term.levels) * len(term.effects) for term in self._fit.design.terms)
        return np.cumsum([0, *sizes]).tolist()

    def blup_contrast(
        self,
        fixed: Mapping[str, float] | Sequence[float] | None = None,
        random: Mapping[str, Mapping[Any, float]] | None = None,
        alpha: float = 0.05,
    ) -> pd.DataFrame:
        """Predict a weighted sum of fixed and random effects, as SAS's ESTIMATE does with a bar.

        Parameters
        ----------
        fixed : dict or array_like, optional
            Weights by coefficient name, or for all coefficients in order.
        random : dict, optional
            For each term, weights by level, or by ``(level, effect)`` if it has several effects.
        alpha : float
            The test level of the limits.

        Returns
        -------
        DataFrame
            One row of ``estimate, se, df, t, p, lower, upper``. The error is that of prediction,
            from Henderson's equations, with Satterthwaite's degrees of freedom.
        """
        design, starts = self._fit.design, self._first_effects()
        names, weights = design.exog_names, np.zeros((1, starts[-1]))
        fixed = {} if fixed is None else fixed
        if isinstance(fixed, Mapping | pd.Series):
            if stray := [name for name in fixed.keys() if name not in names]:  # noqa: SIM118
                raise ValueError(f"There is no coefficient {listing(stray)}. See fe_params.")
            fixed = [fixed.get(name, 0.0) for name in names]
        if np.shape(fixed) != (len(names),):
            raise ValueError(f"fixed needs a weight for each of {', '.join(names)}.")
        for name, given in (random or {}).items():
            position = self._term(name, "BLUPs")
            term, keys = design.terms[position], list(given.keys())
            pairs = [key if isinstance(key, tuple) else (key, term.effects[0]) for key in keys]
            levels = match_labels([level for level, _ in pairs], term.levels)
            for key, level, (_, effect) in zip(keys, levels, pairs, strict=True):
                vague = len(term.effects) > 1 and not isinstance(key, tuple)
                if level < 0 or vague or effect not in term.effects:
                    raise ValueError(f"{name!r} has no effect {key!r}. See blups({name!r}).index.")
                place = starts[position] + level * len(term.effects) + term.effects.index(effect)
                weights[0, place] += given[key]
        return self._table(np.array([fixed], float), sparse.csr_array(weights), ["contrast"], alpha)

    def _space(self, space: str | Sequence[str]) -> tuple[int, ...]:
        if isinstance(space, str) and space in ("narrow", "broad"):
            return tuple(range(len(self._fit.design.terms))) if space == "narrow" else ()
        if isinstance(space, str) and space == "intermediate":
            raise ValueError("For the intermediate space, list the terms to be narrow in.")
        return self._terms(space, "BLUPs")

    def _complete_rows(self, data: Any, terms: tuple[int, ...]) -> Rows:
        rows = self._fit.design.rows(NewData(data, groups="known", with_offset=False, terms=terms))
        if not rows.complete.all() or not rows.complete.size:
            raise DataError(
                f"The rows must be complete, and {name_rows(rows.index, ~rows.complete)}."
            )
        return rows

    def _random_weights(self, rows: Rows, terms: tuple[int, ...]) -> sparse.csr_array:
        """The rows of Z, with the other terms left at zero."""
        starts, count = self._first_effects(), len(rows.index)
        matrix = sparse.csr_array((count, starts[-1]))
        for position in terms:
            design = rows.designs[position]
            width = design.shape[1]
            columns = starts[position] + width * rows.codes[position][:, None] + np.arange(width)
            places = (np.arange(count).repeat(width), columns.ravel())
            matrix += sparse.csr_array((design.ravel(), places), shape=matrix.shape)
        return matrix

    def predictable(
        self,
        rows: pd.DataFrame,
        minus: pd.DataFrame | None = None,
        *,
        space: str | Sequence[str] = "broad",
        alpha: float = 0.05,
    ) -> pd.DataFrame:
        """Predict the mean of some rows, or the difference of two means, in an inference space.

        Parameters
        ----------
        rows, minus : DataFrame
            The rows to average, and those whose average to subtract. Offsets are left out.
        space : {"broad", "narrow"} or list of str
            "broad" speaks of all possible levels of the random terms, and "narrow" of the very
            levels in these rows. A list of terms is the intermediate space: narrow in those, and
            broad in the others.
        alpha : float
            The test level of the limits.

        Returns
        -------
        DataFrame
            As `blup_contrast`.
        """
        terms, fixed, random = self._space(space), 0.0, 0.0
        for sign, data in ((1, rows), (-1, minus)):
            if data is not None:
                found = self._complete_rows(data, terms)
                fixed += sign * found.exog.mean(axis=0)
                random += sign * self._random_weights(found, terms).mean(axis=0)
        weights = sparse.csr_array(np.atleast_2d(random))
        return self._table(
            np.atleast_2d(fixed), weights, ["mean" if minus is None else "difference"], alpha
        )

    def level_contrasts(
        self,
        term: str,
        treatment: Mapping[str, Any],
        control: Mapping[str, Any],
        *,
        new_level: bool = False,
        alpha: float = 0.05,
    ) -> pd.DataFrame:
        """Test a difference within each level of a term, as of transgenic and null plants by line.

        Parameters
        ----------
        term : str
            The grouping, such as "line" in ``y ~ type + (0 + type|line)``.
        treatment, control : dict
            The two settings, such as ``{"type": "transgenic"}`` and ``{"type": "null"}``. Other
            variables are averaged over the fitted rows, and other terms are in the broad space.
        new_level : bool
            Give the difference in an untested level instead, whose error includes the variance of
            the difference between levels. Its degrees of freedom are those of the mean difference.
        alpha : float
            The test level of the limits.

        Returns
        -------
        DataFrame
            By level: ``raw``, the difference of its observed means, then the predicted difference
            with the columns of `blup_contrast`.
        """
        fit, position = self._fit, self._term(term, "BLUPs")
        random, data = fit.design.terms[position], fit.design.encoder.fitted_table()
        fixed, effects, raw = 0.0, 0.0, 0.0
        for sign, setting in ((1, treatment), (-1, control)):
            if stray := [name for name in setting if name not in data.columns]:
                raise ValueError(f"The model does not use {listing(stray)}.")
            rows = self._complete_rows(data.assign(**as_frame(setting).iloc[0]), ())
            fixed += sign * rows.exog.mean(axis=0)
            effects += sign * rows.designs[position].mean(axis=0)
            chosen = np.logical_and.reduce([data[name] == value for name, value in setting.items()])
            sums = (
                np.bincount(random.codes, chosen * x, len(random.levels))
                for x in (fit.design.response.recorded, 1)
            )
            with np.errstate(invalid="ignore"):
                raw += sign * np.divide(*sums)
        if new_level:
            between = float(effects @ self.variance_components[random.name].to_numpy() @ effects)
            return self._table(np.atleast_2d(fixed), None, ["new level"], alpha, between)
        count, starts = len(random.levels), self._first_effects()
        own = sparse.kron(sparse.eye_array(count), np.atleast_2d(effects), format="csr")
        weights = sparse.csr_array(
            (own.data, own.indices + starts[position], own.indptr), (count, starts[-1])
        )
        table = self._table(
            np.tile(fixed, (count, 1)), weights, pd.Index(random.levels, name=random.name), alpha
        )
        table.insert(0, "raw", raw)
        return table
