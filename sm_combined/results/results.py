"""The results of a fit. Each method hands the work to the module that owns it."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
import pandas as pd
from statsmodels.base.model import LikelihoodResultsWrapper
from statsmodels.base.wrapper import populate_wrapper
from statsmodels.iolib.summary2 import summary_params

from sm_combined.inference.dropping import drop_one
from sm_combined.inference.effects import reported_effects
from sm_combined.inference.infinite import params_in_the_limit
from sm_combined.results.accelerated import accelerated_effects, accelerated_table
from sm_combined.results.bootstrap import Bootstrap
from sm_combined.results.comparison import Comparison, compare
from sm_combined.results.diagnostics import Diagnostics
from sm_combined.results.plots import Plots
from sm_combined.results.profile import Profile
from sm_combined.results.summary import summarise
from sm_combined.results.tables import (
    blup_table,
    fit_statistics,
    ratio_table,
    wald_table,
)
from sm_combined.results.text import FrameReport, Report
from sm_combined.results.trajectory import TrajectoryResults


class CombinedResults(Plots, TrajectoryResults):
    """What ``fit()`` returns. It has statsmodels' usual attributes and tests, and those below.

    Attributes
    ----------
    params : Series
        Fixed effects, then ``weibull_shape``, ``gamma_variance`` and the variances and covariances
        of the normal effects, as far as the model has them.
    converged : bool
        Whether the gradient vanishes and the curvature is that of a maximum.
    failure : str or None
        Why not, if not.
    at_boundary : list of str
        The parameters that are on the edge of their range.
    residual_scale : float
        Pseudo-likelihood's multiplier of the conditional variance; 1 unless it was freed.
    n_points : int
        Quadrature points for each normal effect.
    integration_error : float
        The estimated distance of ``llf`` from the integral; NaN if the points were fixed.
    n_dropped : int
        Rows left out for their missing values.
    df_resid : int
        With one grouping factor, NLMIXED's degrees of freedom, and otherwise the rows less the
        fixed effects. Each test has its own, which `fixed_effects` and `type3` show.
    reml : bool
        Whether the variances and shapes allow for the fixed effects having been estimated.
    """

    def fixed_effects(self, df: float | str | None = None, alpha: float = 0.05) -> pd.DataFrame:
        """The table of fixed effects.

        Parameters
        ----------
        df : float or str, optional
            Degrees of freedom to use in place of the fit's own: a number, "subjects" (NLMIXED's),
            "nesting", "containment", "between-within" or "residual". Linear models also take
            "satterthwaite" and "kenward-roger", which adjusts the standard errors too.
        alpha : float
            The test level of the limits.

        Returns
        -------
        DataFrame
            ``estimate, se, df, t, p, lower, upper`` by coefficient.
        """
        fit, fixed, degrees = self._fit, self._fit.coordinates.fixed, self._degrees_by(df)
        se = np.where(np.isnan(self.bse), np.nan, np.sqrt(degrees.covariance.diagonal().clip(0)))
        by_row = self._df if df is None else degrees.by_parameter
        return wald_table(
            params_in_the_limit(fit)[fixed], se[fixed], by_row[fixed], alpha, fit.design.exog_names
        )

    def accelerated(self, alpha: float = 0.05) -> pd.DataFrame:
        """A model of times on the accelerated-time scale, as in LIFEREG and R's ``survreg``.

        Parameters
        ----------
        alpha : float
            The test level of the limits.

        Returns
        -------
        DataFrame
            ``estimate, se, df, t, p, lower, upper`` by parameter. Coefficients and variances are
            those of log time, so a positive coefficient lengthens times by its ``time_ratio``.
        """
        return accelerated_table(self._fit, self._df, alpha)

    def profile(
        self, function: Any = None, *, n_jobs: int | None = None, progress: bool = True
    ) -> Profile:
        """The profile likelihood of parameters, or of any smooth functions of them.

        Parameters
        ----------
        function : optional
            Names of parameters, or anything that `estimate` takes. The default is every parameter.
            After REML, a function of the fixed effects is profiled by maximum likelihood.
        n_jobs : int, optional
            The number of joblib workers; -1 is one for each core.
        progress : bool
            Show a bar once the work has taken two seconds.

        Returns
        -------
        Profile
            With ``conf_int()``, ``to_frame()`` and ``plot()``.
        """
        return Profile(self, function, n_jobs, progress)

    def ratios(self, alpha: float = 0.05) -> pd.DataFrame:
        """Rate, odds or hazard ratios, given the random effects.

        Parameters
        ----------
        alpha : float
            The test level of the limits.

        Returns
        -------
        DataFrame
            ``ratio, lower, upper, p`` for each coefficient but the intercept.
        """
        return ratio_table(self.fixed_effects(alpha=alpha), self._fit.family.mean_scale)

    def drop1(self) -> pd.DataFrame:
        """Refit without each fixed term that no higher-order term contains.

        Returns
        -------
        DataFrame
            ``df, llf, aic`` and the likelihood-ratio ``statistic``, by maximum likelihood, and
            ``p``. A refit that does not converge gives NaN. That statistic is too large in a small
            trial, so after REML or ``reml="auto"`` has adjusted, ``p`` is that of an ``F`` on
            ``den_df`` degrees of freedom, with the variances held at the fit's own.
        """
        return drop_one(self._fit, self.model._problem, self._degrees)

    def fit_statistics(self) -> pd.Series:
        """SAS's table of fit statistics.

        Returns
        -------
        Series
            ``-2 log L``, ``AIC``, ``AICC`` and ``BIC``, the last with n the number of subjects.
            Pseudo-likelihood has its objective and the generalised chi-square instead.
        """
        return fit_statistics(self._fit)

    def summary(
        self,
        yname: str | None = None,
        xname: list[str] | None = None,
        title: str | None = None,
        alpha: float = 0.05,
    ) -> Report:
        """Dimensions, fit statistics, fixed effects, variance parts and notes.

        Parameters
        ----------
        yname, title : str, optional
            To replace the name of the response and the title.
        xname : list of str, optional
            To replace the names of the fixed effects.
        alpha : float
            The test level of the limits.

        Returns
        -------
        statsmodels.iolib.summary.Summary
            Print it, or call ``as_text``, ``as_html`` or ``as_latex``.
        """
        fixed = self.fixed_effects(alpha=alpha)
        if xname is not None:
            fixed = fixed.set_axis(xname)
        response = yname or self._fit.design.response_name
        return summarise(
            self._fit, fixed, self.conf_int(alpha), alpha, response, title, self._degrees.method
        )

    def summary2(
        self,
        yname: str | None = None,
        xname: list[str] | None = None,
        title: str | None = None,
        alpha: float = 0.05,
    ) -> FrameReport:
        """Like `summary`, with the same arguments, but its ``tables`` are DataFrames.

        Returns
        -------
        statsmodels.iolib.summary2.Summary
            The tables are the overview, and the estimates of all the parameters as numbers.
        """
        table = summary_params(self, alpha=alpha, use_t=self.use_t)
        table.index = [*(xname or table.index[: self.k_fe]), *table.index[self.k_fe :]]
        return FrameReport(self.summary(yname, xname, title, alpha), table)

    def blups(
        self, term: str | None = None, *, ascending: bool = False, accelerated: bool = False
    ) -> pd.DataFrame:
        """The predicted effects of each group, on the scale of the linear predictor.

        Parameters
        ----------
        term : str, optional
            The grouping, as named in the formula.
        ascending : bool
            Give rank 1 to the smallest effect.
        accelerated : bool
            For times, give the effects on log time, and not on the log hazard.

        Returns
        -------
        DataFrame
            By level, or by level and effect: ``estimate`` (the conditional mode), ``se`` (of
            prediction, with the uncertainty of the parameters, as in SAS), ``reliability``
            (with the variances taken as known) and ``rank`` (1 is the largest; on the hazard, the
            earliest). A variance below one standard error is raised to that for ``se``, unless
            the fit has NLMIXED's ``df="subjects"``. Levels that do not have the effect, as checks
            in ``(0 + new|entry)``, are left out.
        """
        position = self._term(term, "BLUPs")
        self._fit.require_maximum("BLUPs")
        effects = (accelerated_effects if accelerated else reported_effects)(self._fit, position)
        return blup_table(self._fit.design.terms[position], effects, ascending)

    def bootstrap(
        self,
        nrep: int = 1000,
        *,
        seed: Any = None,
        n_jobs: int | None = None,
        progress: bool = True,
    ) -> Bootstrap:
        """Refit to responses that are drawn from the fit, with new effects and the same censoring.

        Parameters
        ----------
        nrep : int
            How many refits.
        seed : int or numpy.random.Generator, optional
            The same seed gives the same refits with any number of workers.
        n_jobs, progress : optional
            As in `profile`.

        Returns
        -------
        Bootstrap
            It can be passed as ``ci=`` to `heritability` and `icc`.
        """
        return Bootstrap.of(self, nrep, seed, n_jobs, progress)

    def diagnose(
        self,
        nrep: int = 199,
        *,
        seed: Any = None,
        alpha: float = 0.05,
        n_jobs: int | None = None,
        progress: bool = True,
    ) -> Diagnostics:
        """Check the dispersion, the zeros, the residuals' law and the normality of the effects.

        Parameters
        ----------
        nrep, seed, n_jobs, progress : optional
            As in `bootstrap`, whose refits show what each statistic is when the model holds.
        alpha : float
            How often each check may flag a model that holds.

        Returns
        -------
        Diagnostics
        """
        return Diagnostics.of(self, nrep, seed, alpha, n_jobs, progress)

    def compare(self, *others: Any) -> Comparison:
        """Lay fits side by side, with likelihood-ratio tests between the nested ones.

        Parameters
        ----------
        *others : fitted models
            Fits to the same rows. With none, the sub-models of this one are fitted: with and
            without each random effect, and for a Weibull model the exponential ones too.

        Returns
        -------
        Comparison
        """
        if others:
            given = others[0] if isinstance(others[0], list | tuple) else others
            return compare(CombinedResultsWrapper(self), *given)
        fits = [
            model._fit_quietly(self._fit.plan.request, self.use_t, self._fit.reporting)
            for model in self.model._submodels()[:-1]
        ]
        return compare(*fits, CombinedResultsWrapper(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return self.model._reduce_fit(self._fit, self.use_t)


class CombinedResultsWrapper(LikelihoodResultsWrapper):
    """Puts pandas labels on the arrays of `CombinedResults`."""

    _wrap_attrs: ClassVar[dict[str, str]] = LikelihoodResultsWrapper._wrap_attrs | dict.fromkeys(
        ("resid_response", "resid_pearson"), "rows"
    )

    def __reduce__(self) -> tuple[Any, ...]:
        return self._results.__reduce__()

    def save(self, fname: Any, remove_data: bool = False) -> None:
        """As `CombinedResults.save`. statsmodels' wrapper would empty the file before it failed."""
        self._results.save(fname, remove_data)

    @classmethod
    def load(cls, fname: Any) -> Any:
        """As `CombinedResults.load`."""
        return CombinedResults.load(fname)


populate_wrapper(CombinedResultsWrapper, CombinedResults)
