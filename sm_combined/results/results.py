"""The results of a fit. Each method hands the work to the module that owns it."""

from __future__ import annotations

from collections.abc import Sequence
from operator import methodcaller
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.base.model import LikelihoodResultsWrapper
from statsmodels.base.wrapper import populate_wrapper

from sm_combined.arrays import Floats
from sm_combined.design.columns import name_rows
from sm_combined.design.design import NewData
from sm_combined.design.from_arrays import matrix_rows
from sm_combined.errors import DataError
from sm_combined.estimation.methods import MOST_STEPS
from sm_combined.estimation.points import Rule
from sm_combined.families.base import DEFINITIONS
from sm_combined.inference.degrees import Degrees
from sm_combined.inference.dropping import drop_one
from sm_combined.inference.heritability import (
    FAMILY_MULTIPLES,
    RatioEstimate,
    genetic_terms,
    require_replication,
    shared_terms,
)
from sm_combined.inference.small_sample import kenward_roger
from sm_combined.results import prediction
from sm_combined.results.comparison import Comparison, compare
from sm_combined.results.estimates import Estimates
from sm_combined.results.prediction import EFFECTS, choose
from sm_combined.results.ratio import Ratio
from sm_combined.results.summary import summarise
from sm_combined.results.tables import (
    blup_table,
    fit_statistics,
    ratio_table,
    wald_table,
)
from sm_combined.results.text import Report

_SUBMODELS = ("dispersion", "inflation")


class CombinedResults(Estimates):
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
        With one grouping factor, the degrees of freedom of tests and limits by NLMIXED's rule.
        Otherwise the rows less the fixed effects, and `fixed_effects` has each coefficient's.
    """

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

    def fixed_effects(self, df: float | str | None = None, alpha: float = 0.05) -> pd.DataFrame:
        """The table of fixed effects.

        Parameters
        ----------
        df : float or {"containment", "residual", "satterthwaite", "kenward-roger"}, optional
            Degrees of freedom to use in place of the fit's own. The last two are for linear
            models, and Kenward and Roger's method also adjusts the standard errors.
        alpha : float
            The test level of the limits.

        Returns
        -------
        DataFrame
            ``estimate, se, df, t, p, lower, upper`` by coefficient.
        """
        fit, width = self._fit, self.k_fe
        estimate, se = fit.params[:width], self.bse[:width]
        method = df.lower().replace("_", "-") if isinstance(df, str) else None
        degrees: Any = df
        if method == "kenward-roger" and fit.problem.is_gaussian:
            _, variance, degrees = kenward_roger(fit, np.eye(width))
            se = np.sqrt(variance)
        elif method or df is None:
            degrees = (Degrees(fit, method).by_parameter if method else self._df)[:width]
        elif not degrees > 0:
            raise ValueError(f"df must be positive, not {df!r}.")
        return wald_table(estimate, se, degrees, alpha, fit.design.exog_names)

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
        link = getattr(
            self._fit.family, "link", "identity" if self._fit.problem.is_gaussian else "log"
        )
        return ratio_table(self.fixed_effects(alpha=alpha), link)

    def drop1(self) -> pd.DataFrame:
        """Likelihood-ratio tests of each fixed term that no higher-order term contains.

        Returns
        -------
        DataFrame
            ``df, llf, aic, statistic, p`` for the model without each term. A REML fit is compared
            by maximum likelihood. A refit that does not converge gives NaN.
        """
        return drop_one(self._fit, self.model._problem, MOST_STEPS)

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

    def blups(self, term: str | None = None) -> pd.DataFrame:
        """The predicted effects of each group, on the scale of the linear predictor.

        Parameters
        ----------
        term : str, optional
            The grouping, as named in the formula.

        Returns
        -------
        DataFrame
            By level, or by level and effect: ``estimate`` (the conditional mode), ``se`` (of
            prediction, with the uncertainty of the parameters, as in SAS), ``reliability``
            (1 - se^2 / variance) and ``rank`` (1 is the largest; for times, the earliest).
        """
        position = self._term(term, "BLUPs")
        if self._fit.problem.separation is None:
            self._fit.require_maximum("BLUPs")
        return blup_table(self._fit, position)

    def _ratio(
        self,
        name: str,
        terms: tuple[int, ...],
        definition: str,
        multiple: int,
        call: dict[str, Any],
    ) -> Ratio:
        fit = self._fit
        choose("ci", call["ci"], ("delta",))
        choose("population", call["population"], ("base", "recorded"))
        fit.require_maximum(name)
        require_replication(fit, terms)
        arguments = {key: call[key] for key in ("offset", "exposure", "exog_re")}
        # An offset only rescales a time or shifts a measurement, so their ratios need none.
        with_offset = fit.family.shape_covariate(fit.design.response) is None
        rows = fit.design.rows(
            NewData(
                call["at"],
                arguments,
                with_offset,
                _SUBMODELS,
                definition != "latent",
                call["trials"],
            )
        )
        if not rows.complete.size:
            raise DataError("at= has no rows.")
        if not rows.complete.all():
            raise DataError(f"at= has missing values in {name_rows(rows.index, ~rows.complete)}.")
        source = RatioEstimate(
            fit, rows, terms, definition, call["at"] is None, multiple, call["population"] == "base"
        )
        recipe = methodcaller(name, **{key: value for key, value in call.items() if key != "self"})
        return Ratio(name, source, self.use_t, (recipe, (self,)))

    def heritability(
        self,
        genetic: str | Sequence[str] | None = None,
        definition: str | None = None,
        design: str | None = None,
        at: Any = None,
        ci: str = "delta",
        *,
        population: str = "base",
        offset: Any = None,
        exposure: Any = None,
        exog_re: Any = None,
        trials: Any = None,
    ) -> Ratio:
        """How much of the variation is genetic.

        Parameters
        ----------
        genetic : str or list of str, optional
            The random terms that are genetic; the others count as non-genetic variance. It is
            needed unless there is one term, or just one with relationships.
        definition : {"combined", "observed", "narrow", "latent"}, optional
            Oliveira's H2; the share of the observed variance between genetic groups; its additive
            part, which belongs in the breeder's equation; or the share on the link scale, which
            for proportions is also called "liability". The default is "combined", but for
            proportions "observed".
        design : {"half_sib", "full_sib"}, optional
            The term is a family effect, whose variance is a quarter or half of the additive one.
            The result is then the narrow-sense value, unless the definition is "latent".
        at : DataFrame or dict, optional
            Rows of covariates at which to give it. The default is the mean over the fitted rows.
        ci : {"delta"}
            How to get the limits.
        population : {"base", "recorded"}
            With relationships: individuals whose diagonal entry is 1, such as a pedigree's base
            population, or the recorded ones, with their mean diagonal (near 2 for inbred lines).
        offset, exposure, exog_re : array_like, optional
            For the rows of ``at``, if the model was given them as arrays.
        trials : array_like, optional
            For new rows of proportions that lack the response, where their variance matters.

        Returns
        -------
        Ratio

        Raises
        ------
        NotEstimableError
            If the fit did not converge or has no random term, or if the definition needs the
            variance of a time and that does not exist.
        """
        call = dict(locals())
        is_default = definition is None
        definition = self._fit.family.definitions[0] if definition is None else definition
        definition = "latent" if definition == "liability" else definition
        choose("definition", definition, DEFINITIONS)
        choose("design", design, tuple(FAMILY_MULTIPLES))
        if genetic is None and len(self._fit.design.terms) > 1:
            terms = genetic_terms(self._fit)
        else:
            terms = self._terms([None] if genetic is None else genetic, "heritability")  # type: ignore[list-item]
        if design is not None:
            if (definition == "observed" and not is_default) or (
                design == "half_sib" and len(terms) > 1
            ):
                raise ValueError(
                    "design= scales one family variance to the additive one, so it does not go "
                    "with definition='observed'. For a sire and a dam term together, use "
                    "'full_sib'."
                )
            definition = "latent" if definition == "latent" else "narrow"
        return self._ratio("heritability", terms, definition, FAMILY_MULTIPLES[design], call)

    def icc(
        self,
        term: str | Sequence[str] | None = None,
        at: Any = None,
        ci: str = "delta",
        *,
        definition: str = "observed",
        population: str = "base",
        offset: Any = None,
        exposure: Any = None,
        exog_re: Any = None,
        trials: Any = None,
    ) -> Ratio:
        """The correlation of two outcomes with the same group and covariates.

        Parameters
        ----------
        term : str or list of str, optional
            The groupings that the two share, and so also any that those are nested in. By default
            they share all.
        at, ci, population, offset, exposure, exog_re, trials
            As in `heritability`.
        definition : {"observed", "latent"}
            Of the outcomes themselves, or on the link scale.

        Returns
        -------
        Ratio
        """
        call = dict(locals())
        choose("definition", definition, ("observed", "latent"))
        names = [random.name for random in self._fit.design.terms] or [""]
        terms = shared_terms(self._fit, self._terms(names if term is None else term, "ICC"))
        return self._ratio("icc", terms, definition, 1, call)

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
        rule = Rule("ep") if self._fit.problem.criterion == "ep" else self._fit.optimum.rule
        fits = [model._fit_quietly(rule, self.use_t) for model in self.model._submodels()[:-1]]
        return compare(*fits, CombinedResultsWrapper(self))

    def _shaped(self, result: Any, exog: Any) -> Any:
        labelled = self.model._labelled if exog is None else not isinstance(exog, np.ndarray | list)
        return result if labelled else result.to_numpy(copy=True)

    def predict(
        self,
        exog: Any = None,
        transform: bool = True,
        *,
        which: str = "mean",
        effects: str = "conditional",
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
        effects : {"conditional", "typical", "population"}
            Put the normal effects at their predictions for each row's group, put them at zero, or
            average over them. The gamma effect is always averaged over.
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
        choose("effects", effects, EFFECTS)
        arguments = {"offset": offset, "exposure": exposure, "groups": groups, "exog_re": exog_re}
        needed: tuple[str, ...] = () if which == "linear" else _SUBMODELS
        if which == "mean" and not hasattr(self._fit.family, "survival"):
            needed = ("inflation",)  # only the mean of a time depends on the dispersion
        new = NewData(
            exog,
            arguments,
            submodels=needed,
            with_trials=which == "variance",
            trials=trials,
            groups="known" if effects == "conditional" else "ignored",
        )
        design = self._fit.design
        rows = design.rows(new) if transform or exog is None else matrix_rows(design, new)
        return self._shaped(prediction.predict(self._fit, rows, which, effects, times, q), exog)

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
                exog, arguments, submodels=_SUBMODELS, with_trials=True, trials=trials, groups=use
            )
        )
        like = design.response if exog is None else None
        draws = pd.DataFrame(
            prediction.simulate(self._fit, rows, like, effects, nsim or 1, seed), rows.index
        )
        return self._shaped(draws if nsim else draws[0].rename(design.response_name), exog)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.model._reduce_fit(self._fit, self.use_t)


class CombinedResultsWrapper(LikelihoodResultsWrapper):
    """Puts pandas labels on the arrays of `CombinedResults`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return self._results.__reduce__()


populate_wrapper(CombinedResultsWrapper, CombinedResults)
