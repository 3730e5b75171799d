"""Predictions, simulations and residuals of a fit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from sm_combined.arrays import Floats
from sm_combined.design.design import NewData, Rows
from sm_combined.design.from_arrays import matrix_rows
from sm_combined.errors import NotEstimableError, choose
from sm_combined.families.parameters import Role
from sm_combined.inference.diagnostics import quantile_residuals
from sm_combined.inference.prediction import RowEstimate
from sm_combined.inference.replicates import require_simulable, simulate
from sm_combined.results import prediction
from sm_combined.results.means import Means
from sm_combined.results.prediction import EFFECTS, SUBMODELS, Prediction, Terms, on_all_rows


class Forecasts(Means):
    """What a fit says of rows."""

    @property
    def fittedvalues(self) -> Floats:
        """Each row's mean given its group's predicted effects, or without if there are none."""
        return np.array(
            self.predict(effects="population" if self._fit.negative_terms else "conditional")
        )

    @property
    def resid(self) -> Floats:
        """The response less `fittedvalues`; NaN for a censored time."""
        return self._fit.design.response.exact - self.fittedvalues

    resid_response = resid

    @property
    def resid_pearson(self) -> Floats:
        """`resid` over each row's standard deviation, given the same effects."""
        if self._fit.family.is_linear and not self._fit.family.shape(Role.RESIDUAL):
            raise NotEstimableError("With residual=False the predicted effects leave no residuals.")
        effects = "population" if self._fit.negative_terms else "conditional"
        variances = np.asarray(self.predict(which="variance", effects=effects))
        return self.resid / np.sqrt(np.where(np.isfinite(variances), variances, np.nan))

    def quantile_residuals(self, nsim: int = 250, seed: Any = None) -> Any:
        """Residuals that are standard normal if the model holds, whatever the family.

        Each is the rank of its outcome among draws from what the other rows predict for it. Ties
        and censoring are broken at random.

        Parameters
        ----------
        nsim : int
            The draws for each row. More of them resolve outliers better.
        seed : int or numpy.random.Generator, optional
            For reproducible residuals.

        Returns
        -------
        Series or ndarray
        """
        require_simulable(self._fit)
        values = quantile_residuals(self._fit, nsim, np.random.default_rng(seed))
        return self._shaped(pd.Series(values, self._fit.design.index, name="residual"), None)

    def _shaped(self, result: Any, exog: Any) -> Any:
        labelled = self.model._labelled if exog is None else not isinstance(exog, np.ndarray | list)
        return result if labelled else result.to_numpy(copy=True)

    def predict(
        self,
        exog: Any = None,
        transform: bool = True,
        *,
        which: str = "mean",
        effects: str | Sequence[str] = "conditional",
        times: Any = None,
        q: Any = None,
        offset: Any = None,
        exposure: Any = None,
        groups: Any = None,
        exog_re: Any = None,
        trials: Any = None,
    ) -> Any:
        """Predict for the fitted rows or for new ones.

        Parameters
        ----------
        exog : DataFrame, dict or array_like, optional
            New rows: the formula's columns, or a matrix like the model's. Rows with missing values
            get NaN.
        transform : bool
            False if ``exog`` is a design matrix although the model has a formula.
        which : {"mean", "linear", "variance", "survival", "quantile"}
            What to predict; "linear" is the predictor with its offset. The last two are for
            times. A mean or variance that does not exist is infinite.
        effects : {"conditional", "typical", "population"} or list of str
            Put the normal effects at their predictions for each row's group, put them at zero, or
            average over them. A list of terms puts those at their predictions, and
            averages over the others. The gamma effect is always averaged over.
        times, q : float or array_like, optional
            The times of a survival curve; the shares of quantiles, by default the median.
        offset, exposure, groups, exog_re : array_like, optional
            For the new rows, if the model was given them as arrays.
        trials : array_like, optional
            For new rows of proportions that lack the response, where their variance matters.

        Returns
        -------
        Series, DataFrame or ndarray
            A value for each row, with a column for each of several times or shares.
        """
        arguments = {"offset": offset, "exposure": exposure, "groups": groups, "exog_re": exog_re}
        terms = self._effects(effects)
        rows = self._rows(exog, transform, which, terms, arguments, trials)
        label = effects if isinstance(effects, str) else "conditional"
        return self._shaped(
            prediction.predict(self._fit, rows, which, terms, times, q, label), exog
        )

    def get_prediction(
        self,
        exog: Any = None,
        transform: bool = True,
        *,
        which: str = "mean",
        effects: str | Sequence[str] = "conditional",
        times: Any = None,
        q: Any = None,
        offset: Any = None,
        exposure: Any = None,
        groups: Any = None,
        exog_re: Any = None,
        trials: Any = None,
    ) -> Prediction:
        """Predictions with standard errors and limits, as SAS's PREDICT.

        Parameters
        ----------
        exog, transform, which, effects, times, q, offset, exposure, groups, exog_re, trials
            As in `predict`, with one time or share.

        Returns
        -------
        Prediction
            Its ``summary_frame()`` is the table. Errors cover all the parameters, and for
            conditional predictions the effects too.
        """
        self._fit.require_maximum("standard errors of predictions")
        arguments = {"offset": offset, "exposure": exposure, "groups": groups, "exog_re": exog_re}
        terms = self._effects(effects)
        rows = self._rows(exog, transform, which, terms, arguments, trials)
        estimate = prediction.row_estimate(self._fit, rows, which, terms, times, q)
        return Prediction(estimate, which, self._df_of_rows(estimate))

    def _df_of_rows(self, values: RowEstimate) -> Floats:
        count = values.rows.offset.size
        if not self.use_t:
            return np.full(count, np.inf)
        if values.known and self._degrees.is_estimated:  # they rest on the residual variance
            return np.full(count, float(self.df_resid))
        return self._degrees.of_rows(self._padded(values.rows.exog))

    def _effects(self, effects: str | Sequence[str]) -> Terms:
        every = tuple(range(len(self._fit.design.terms)))
        if isinstance(effects, str):
            choose("effects", effects, EFFECTS)
            return Terms(every * (effects == "conditional"), every * (effects == "population"))
        known = self._terms(effects, "predicted effects")
        return Terms(known, tuple(t for t in every if t not in known))

    def _rows(
        self, exog: Any, transform: bool, which: str, terms: Terms, arguments: Any, trials: Any
    ) -> Rows:
        needed: tuple[str, ...] = () if which == "linear" else SUBMODELS
        if which == "mean" and not self._fit.family.is_time:
            needed = ("inflation",)  # only the mean of a time depends on the dispersion
        spreads_matter = which == "variance" or not self._fit.family.is_linear
        new = NewData(
            exog,
            arguments,
            submodels=needed,
            with_trials=which == "variance",
            trials=trials,
            groups="known" if terms.known else "ignored",
            terms=terms.known,
            with_random=bool(terms.known or (terms.averaged and spreads_matter)),
        )
        design = self._fit.design
        return design.rows(new) if transform or exog is None else matrix_rows(design, new)

    def simulate(
        self,
        nsim: int | None = None,
        seed: Any = None,
        *,
        exog: Any = None,
        effects: str = "population",
        offset: Any = None,
        exposure: Any = None,
        groups: Any = None,
        exog_re: Any = None,
        trials: Any = None,
    ) -> Any:
        """Draw new responses from the fitted model.

        Parameters
        ----------
        nsim : int, optional
            How many sets to draw. The default is one, as a Series.
        seed : int or numpy.random.Generator, optional
            For reproducible draws.
        exog, offset, exposure, groups, exog_re, trials : optional
            New rows, as in `predict`. Their groups may be new too.
        effects : {"population", "conditional", "typical"}
            Draw new normal effects for each group, keep the predicted ones, or put them at zero.

        Returns
        -------
        Series, DataFrame or ndarray
            A column for each set. Proportions are given as successes. Times are not censored, and
            exceed any delayed entry.
        """
        choose("effects", effects, EFFECTS)
        if nsim is not None and not (isinstance(nsim, int | np.integer) and nsim > 0):
            raise ValueError(f"nsim must be a positive whole number, not {nsim!r}.")
        arguments = {"offset": offset, "exposure": exposure, "groups": groups, "exog_re": exog_re}
        use = {"population": "new", "conditional": "known", "typical": "ignored"}[effects]
        design = self._fit.design
        rows = design.rows(
            NewData(
                exog, arguments, submodels=SUBMODELS, with_trials=True, trials=trials, groups=use
            )
        )
        like = design.response if exog is None else None
        draws = pd.DataFrame(
            on_all_rows(rows, simulate(self._fit, rows, like, effects, nsim or 1, seed).T),
            rows.index,
        )
        return self._shaped(draws if nsim else draws[0].rename(design.response_name), exog)
