"""The results of a quasi-likelihood fit: statsmodels' own, and the tables that R users expect."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from scipy import special
from statsmodels.iolib.summary2 import summary_params

from sm_combined.design.design import Design, NewData
from sm_combined.design.formula import factors_of
from sm_combined.errors import NotEstimableError, choose
from sm_combined.estimation.estimate import MOST_STEPS, estimate
from sm_combined.estimation.fit import Fit, Reporting
from sm_combined.estimation.plan import Request
from sm_combined.inference.dropping import droppable
from sm_combined.results import files
from sm_combined.results.conventions import UnavailableError
from sm_combined.results.prediction import on_all_rows
from sm_combined.results.summary import coefficient_panel
from sm_combined.results.tables import ratio_table, wald_table
from sm_combined.results.text import FrameReport, Panel, Report, number, probability

# The GLM has a matrix and no formula, so its own tests of terms would be of single columns.
_STATEMENTS = (
    "estimate",
    "contrast",
    "type3",
    "lsmeans",
    "pairwise",
    "wald_test_terms",
    "t_test_pairwise",
)


class QuasiResults:
    """What ``QuasiGLM.fit()`` returns.

    ``estimate``, ``contrast``, ``type3``, ``lsmeans`` and ``pairwise`` are those of
    `CombinedResults`. Any other attribute is that of ``glm``.

    Attributes
    ----------
    glm : statsmodels GLMResults
        The fit itself, with ``params``, ``bse``, ``conf_int()``, ``deviance``, ``null_deviance``,
        ``resid_pearson``, ``resid_deviance`` and the rest.
    pearson_dispersion, deviance_dispersion : float
        Pearson's chi-square and the deviance, each over the residual degrees of freedom.
    scale : float
        The dispersion that the standard errors use.
    converged, failure : bool, str or None
        Whether every estimate is finite and settled, and why not.
    llf, llnull, aic, bic : float
        Those of the binomial or Poisson likelihood. They are NaN unless the scale is 1, and so are
        ``pseudo_rsquared()`` and the other figures that need a likelihood.
    """

    def __init__(self, source: Any, glm: Any, scale: str | float, failure: str | None) -> None:
        self.failure = failure or (None if glm.converged else "The iteration did not settle.")
        self.converged = self.failure is None
        self.glm, self._source, self._scale = glm, source, scale
        self._design: Design = source._problem.design
        self._kind, self._refit = "fixed" if scale == 1 else str(scale), source._deviance
        df = glm.df_resid or np.nan
        self.pearson_dispersion, self.deviance_dispersion = glm.pearson_chi2 / df, glm.deviance / df

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "glm":
            raise AttributeError(name)
        if name in ("covtest", "profile", "fit_statistics", "bootstrap", "diagnose"):
            raise AttributeError(
                f"{name}() needs a likelihood, which a quasi fit has not. BinomialBetaNormal and "
                "PoissonGammaNormal have one for overdispersed data."
            )
        if name in ("score_obsv", "hessv", "covjac", "covjhj", "bsejac", "bsejhj"):
            raise UnavailableError(
                f"A quasi fit has no {name}. It has no likelihood to differentiate. Use "
                "cov_params() and bse."
            )
        if name in ("bse_re", "cov_re", "random_effects", "random_effects_cov"):
            raise UnavailableError(
                f"A quasi fit has no {name}. It has no random terms. BinomialBetaNormal and "
                "PoissonGammaNormal take them."
            )
        return getattr(self._as_combined if name in _STATEMENTS else self.glm, name)

    def save(self, fname: Any, remove_data: bool = False) -> None:
        """Pickle the fit with its data. If that fails, an earlier file is left as it was.

        Parameters
        ----------
        fname : str, Path or file
            Where to write.
        remove_data : bool
            Must be false: see `remove_data`.
        """
        if remove_data:
            self.remove_data()
        files.save(self, fname, self._source._model._inputs["eval_env"])

    @classmethod
    def load(cls, fname: Any) -> QuasiResults:
        """Open a saved fit. As with any pickle, load only files that you trust.

        Parameters
        ----------
        fname : str, Path or file
            What `save` wrote.

        Returns
        -------
        QuasiResults
        """
        return files.load(fname)

    def remove_data(self) -> NoReturn:
        """Not available: the tests of terms and the predictions are computed from the data."""
        raise NotImplementedError(
            "A quasi fit computes its tests and predictions from its data, so they cannot be "
            "removed. It keeps only the columns in use. To share only results, save the tables."
        )

    def fixed_effects(self, alpha: float = 0.05) -> pd.DataFrame:
        """The table of coefficients, with t on the residual degrees of freedom unless scale is 1.

        Parameters
        ----------
        alpha : float
            The test level of the limits.

        Returns
        -------
        DataFrame
            ``estimate, se, df, t, p, lower, upper``.
        """
        glm = self.glm
        df = glm.df_resid if glm.use_t else np.inf
        return wald_table(glm.params.to_numpy(), glm.bse.to_numpy(), df, alpha, glm.params.index)

    def ratios(self, alpha: float = 0.05) -> pd.DataFrame:
        """Odds ratios under the logit link, or rate ratios.

        Parameters
        ----------
        alpha : float
            The test level of the limits.

        Returns
        -------
        DataFrame
            ``ratio, lower, upper, p`` for each coefficient but the intercept.
        """
        return ratio_table(self.fixed_effects(alpha), type(self.glm.family.link).__name__.lower())

    def goodness_of_fit(self) -> float:
        """The p-value of the deviance as a chi-square, against a dispersion of 1.

        Returns
        -------
        float

        Raises
        ------
        NotEstimableError
            If most expected counts are below 2, as with 0/1 data, where that law does not hold.
        """
        mean, trials = self.glm.mu, self._design.response.trials
        expected = mean if trials is None else trials * np.minimum(mean, 1 - mean)
        if not self.glm.df_resid or np.median(expected) < 2:
            raise NotEstimableError(
                "The deviance is no test of fit here: the expected counts are too small, or no "
                "degrees of freedom are left."
            )
        return float(special.chdtrc(self.glm.df_resid, self.glm.deviance))

    def _tests(self, table: pd.DataFrame, change: pd.Series, divisor: str) -> pd.DataFrame:
        if self._kind == "fixed":
            return table.assign(statistic=change, p=special.chdtrc(table["df"], change))
        statistic = change / table["df"] / getattr(self, divisor)
        table = table.assign(
            F=statistic, p=special.fdtrc(table["df"], self.glm.df_resid, statistic)
        )
        return table.rename_axis(columns=f"F on the {divisor.replace('_', ' ')}")

    def deviance_table(self) -> pd.DataFrame:
        """The analysis of deviance, adding the terms in order, main effects first.

        Returns
        -------
        DataFrame
            ``df, deviance, df_resid, resid_deviance``, then ``F`` and ``p``. As in R's ``anova``, F
            is over the Pearson dispersion. With the scale fixed, it is a chi-square ``statistic``.
        """
        design, rows = self._design, {}
        ordered = sorted(design.fixed_terms, key=lambda name: len(factors_of(name)))
        terms = {n: design.fixed_terms[n] for n in ordered if design.encoder.variables(n)}
        kept = np.ones(len(design.exog_names), bool)
        for at in terms.values():
            kept[at] = False
        for name, at in {"<null>": slice(0), **terms}.items():
            kept[at] = True
            rows[name] = len(design.index) - kept.sum(), self._refit(np.flatnonzero(kept))
        table = pd.DataFrame(rows, index=["df_resid", "resid_deviance"]).T
        table = pd.concat([-table.diff().set_axis(["df", "deviance"], axis=1), table], axis=1)
        return self._tests(table, table["deviance"].clip(0), "pearson_dispersion")

    def drop1(self) -> pd.DataFrame:
        """Refit without each term that no higher-order term contains.

        Returns
        -------
        DataFrame
            ``df`` and the ``deviance`` without the term, then ``F`` and ``p``. As in R's ``drop1``,
            F is over the deviance dispersion. With the scale fixed, it is a chi-square
            ``statistic``.
        """
        rows, width = {"<none>": (np.nan, self.glm.deviance)}, len(self._design.exog_names)
        rows |= {
            n: (width - kept.size, self._refit(kept)) for n, kept in droppable(self._design).items()
        }
        table = pd.DataFrame(rows, index=["df", "deviance"]).T
        change = (table["deviance"] - self.glm.deviance).clip(0).where(table["df"].notna())
        return self._tests(table, change, "deviance_dispersion")

    def predict(
        self, exog: Any = None, *, which: str = "mean", offset: Any = None, exposure: Any = None
    ) -> pd.Series:
        """Probabilities or expected counts.

        Parameters
        ----------
        exog : DataFrame or dict, optional
            New rows; by default the fitted ones.
        which : {"mean", "linear"}
            The mean, or the linear predictor.
        offset, exposure : array_like, optional
            For the new rows, if the model was given them as arrays.

        Returns
        -------
        Series
        """
        choose("which", which, ("mean", "linear"))
        rows = self._design.rows(NewData(exog, {"offset": offset, "exposure": exposure}))
        values = self.glm.model.predict(self.glm.params, rows.exog, offset=rows.offset, which=which)
        return pd.Series(on_all_rows(rows, values), rows.index, name=which)

    def get_prediction(self, exog: Any = None, *, offset: Any = None, exposure: Any = None) -> Any:
        """Means with their standard errors and limits.

        Parameters
        ----------
        exog, offset, exposure : optional
            As in `predict`.

        Returns
        -------
        statsmodels PredictionResults
            Its ``summary_frame()`` is the table.
        """
        rows = self._design.rows(NewData(exog, {"offset": offset, "exposure": exposure}))
        matrix, offsets = on_all_rows(rows, rows.exog), on_all_rows(rows, rows.offset)
        return self.glm.get_prediction(
            matrix, offset=offsets, transform=False, row_labels=rows.index
        )

    @cached_property
    def _as_combined(self) -> Any:
        """The same estimates and covariance as a fit of ours, whose statements then apply."""
        model, glm = self._source._model, self.glm
        problem = model._problem
        optimum = estimate(problem, Request(), glm.params.to_numpy(), MOST_STEPS).optimum
        unwhiten = np.linalg.inv(problem.coordinates.whiten)
        optimum = replace(optimum, covariance=unwhiten @ glm.cov_params().to_numpy() @ unwhiten.T)
        fit = replace(Fit.of(problem, optimum), reporting=Reporting(float(glm.df_resid) or None))
        return model._results(fit, glm.use_t)

    def summary(
        self,
        alpha: float = 0.05,
        *,
        yname: str | None = None,
        xname: list[str] | None = None,
        title: str | None = None,
    ) -> Report:
        """The deviances, both dispersions and the coefficients.

        Parameters
        ----------
        alpha : float
            The test level of the limits.
        yname, title : str, optional
            To replace the name of the response and the title.
        xname : list of str, optional
            To replace the names of the coefficients.

        Returns
        -------
        statsmodels.iolib.summary.Summary
        """
        glm, design, is_fixed = self.glm, self._design, self._kind == "fixed"
        response = yname or design.response_name
        rows = [
            ["Dep. Variable:", response, " No. Observations:", str(len(design.index))],
            ["Link:", type(glm.family.link).__name__, " Obs. not used:", str(design.n_dropped)],
            ["Deviance:", number(glm.deviance), " Df Residuals:", f"{glm.df_resid:.0f}"],
            ["Pearson dispersion:", number(self.pearson_dispersion), " Scale:", self._kind],
            ["Deviance dispersion:", number(self.deviance_dispersion), " AIC:", number(self.aic)],
        ]
        try:
            notes = [
                "The deviance tests a dispersion of 1 with p = "
                f"{probability(self.goodness_of_fit())}."
            ]
        except NotEstimableError as reason:
            notes = [str(reason)]
        notes += [f"Not converged. {self.failure}"] * (not self.converged)
        prefix = "" if is_fixed else "Quasi-"
        title = title or f"{prefix}{type(glm.family).__name__} Model Results"
        fixed = self.fixed_effects(alpha)
        if xname is not None:
            fixed = fixed.set_axis(xname)
        return Report(title, [Panel(rows, "lrlr"), coefficient_panel(fixed, alpha)], notes)

    def summary2(
        self,
        yname: str | None = None,
        xname: list[str] | None = None,
        title: str | None = None,
        alpha: float = 0.05,
    ) -> FrameReport:
        """Like `summary`, but its ``tables`` are DataFrames.

        Parameters
        ----------
        yname, xname, title, alpha : optional
            As in `summary`.

        Returns
        -------
        statsmodels.iolib.summary2.Summary
            The tables are the overview, and the coefficients as numbers.
        """
        table = summary_params(self.glm, alpha=alpha, use_t=self.glm.use_t)
        if xname is not None:
            table = table.set_axis(xname)
        return FrameReport(self.summary(alpha, yname=yname, xname=xname, title=title), table)
