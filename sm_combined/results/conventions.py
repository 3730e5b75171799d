"""What the results of statsmodels' other likelihood models have: scores, and the null model.

A member that has no meaning for a mixed model says so, and what to use in its place.
"""

from __future__ import annotations

from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from sm_combined.arrays import Bools, Floats
from sm_combined.errors import NotEstimableError, choose
from sm_combined.estimation.estimate import MOST_STEPS, estimate
from sm_combined.estimation.fit import Fit
from sm_combined.estimation.problem import Problem
from sm_combined.inference.held_variances import with_fixed_part
from sm_combined.results.wald import WaldResults

# The scores add up to zero only as nearly as the search converged.
_SINGULAR = 1e-8


class UnavailableError(NotImplementedError, AttributeError):
    """A member does not apply. As an AttributeError, it lets ``hasattr`` say so too."""


class _Unavailable:
    """A member of statsmodels' results that raises an error with this advice."""

    def __init__(self, advice: str) -> None:
        self._advice = advice
        self.__doc__ = f"Not available. {advice}"

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, results: Any, owner: type | None = None) -> Any:
        if results is None:
            return self
        raise UnavailableError(f"A mixed fit has no {self._name}. {self._advice}")


_NO_SATURATED_MODEL = (
    "With random effects there is no saturated model to measure from. Use llf, compare() or "
    "diagnose(), or QuasiGLM for a model without them."
)
_ROWS_ARE_DEPENDENT = "Its rows are not independent. Use diagnose(), or plot_qq()."
_NO_PARTIAL_PLOTS = "Plot resid_pearson against the covariate."


class Conventions(WaldResults):
    """The members of ``GenericLikelihoodModelResults`` and of the discrete models' results."""

    @property
    def mle_settings(self) -> dict[str, Any]:
        """How the fit was made. Whichever optimiser runs first, Newton's steps end the search."""
        rule = self._fit.plan.request
        optimizer = "moments" if rule.method == "moments" else "newton"
        return {"optimizer": optimizer, **asdict(rule), "cov_type": self.cov_type}

    @property
    def score_obsv(self) -> Floats:
        """The gradient of each independent unit's log-likelihood, as (units, parameters)."""
        return self.model.score_obs(self._fit.params)

    @property
    def hessv(self) -> Floats:
        """The Hessian of the log-likelihood at the estimates."""
        return self.model.hessian(self._fit.params)

    def _outer_product(self) -> tuple[Floats, Bools]:
        """The scores' cross products, for the parameters that have a standard error; and those."""
        scores = self.score_obsv
        self._fit.require_maximum("covariance from scores")
        free = ~np.isnan(self._fit.standard_errors)
        return scores[:, free].T @ scores[:, free], free

    def _padded_with_nan(self, covariance: Floats, free: Bools) -> Floats:
        whole = np.full((free.size, free.size), np.nan)
        whole[np.ix_(free, free)] = covariance
        return whole

    @property
    def covjac(self) -> Floats:
        """The covariance from the outer product of the scores; NaN for a variance at zero."""
        product, free = self._outer_product()
        # In standard errors, so that the units of the covariates do not decide the rank.
        errors = self._fit.standard_errors[free]
        if np.linalg.matrix_rank(product * np.outer(errors, errors), _SINGULAR) < errors.size:
            raise NotEstimableError(
                "The outer product of the scores is singular, as it is with no more groups than "
                "parameters. Use cov_params() and bse."
            )
        return self._padded_with_nan(np.linalg.inv(product).astype(float), free)

    @property
    def covjhj(self) -> Floats:
        """The sandwich of the scores' outer product between inverse Hessians."""
        product, free = self._outer_product()
        bread = np.linalg.inv(self.hessv[np.ix_(free, free)])
        return self._padded_with_nan(bread @ product @ bread, free)

    @property
    def bsejac(self) -> Floats:
        """The standard errors of `covjac`."""
        return np.sqrt(self.covjac.diagonal())

    @property
    def bsejhj(self) -> Floats:
        """The standard errors of `covjhj`."""
        return np.sqrt(self.covjhj.diagonal())

    def _by_likelihood(self, problem: Problem) -> Fit:
        """A fit by this one's rule of integration, and never by REML."""
        if not self._fit.plan.has_likelihood:
            raise NotEstimableError(
                "This fit has no likelihood to set against a null model's. Use f_test()."
            )
        self._fit.require_maximum("comparison with a null model")
        request = replace(self._fit.request, reml=False)
        fit = estimate(problem, request, None, MOST_STEPS)
        if not fit.is_usable:
            raise NotEstimableError(f"The null model cannot be compared. {fit.optimum.failure}")
        return fit

    @cached_property
    def _null_llf(self) -> float:
        problem = self.model._problem
        ones = np.ones((problem.n_rows, 1))
        return self._by_likelihood(with_fixed_part(problem, ones)).llf

    @property
    def llnull(self) -> float:
        """The log-likelihood with an intercept as the only fixed effect, and all else refitted."""
        if self._fit.plan.is_reml:
            raise NotEstimableError(
                "Restricted likelihoods with different fixed effects cannot be compared, so a REML "
                "fit has no llnull. Fit with reml=False, or use llr, which does so."
            )
        return self._null_llf

    @cached_property
    def llr(self) -> float:
        """The likelihood-ratio statistic of all the fixed effects but the intercept, by ML."""
        if not self.model.k_constant:
            raise NotEstimableError(
                "The fixed effects span no intercept, so the null model is not nested in this one."
            )
        null_llf = self._null_llf
        is_restricted = self._fit.plan.is_reml
        llf = self._by_likelihood(self.model._problem).llf if is_restricted else self.llf
        return max(2 * (llf - null_llf), 0.0)

    @property
    def llr_pvalue(self) -> float:
        """The p-value of `llr` on ``df_model`` degrees of freedom; NaN if those are 0."""
        return float(special.chdtrc(self.df_model, self.llr)) if self.df_model else np.nan

    @property
    def prsquared(self) -> float:
        """McFadden's pseudo R-squared of counts or proportions, ``1 - llf / llnull``."""
        if self._fit.family.is_linear or self._fit.family.is_time:
            raise NotEstimableError(
                "McFadden's R-squared is for counts and proportions. For a continuous response it "
                "would change with the unit. Use llr, or variance_shares()."
            )
        return 1 - self.llf / self.llnull

    def info_criteria(self, crit: str, dk_params: int = 0) -> float:
        """Akaike's or Schwarz's criterion, with a correction to the number of parameters.

        Parameters
        ----------
        crit : {"aic", "bic"}
            The criterion.
        dk_params : int
            How many more parameters to count.

        Returns
        -------
        float
        """
        choose("crit", crit.lower(), ("aic", "bic"))
        if crit.lower() == "aic":
            return self.aic + 2 * dk_params
        return self.bic + dk_params * float(np.log(self.nobs))

    # Of GenericLikelihoodModelResults and MixedLMResults.
    get_nlfun = _Unavailable("Use estimate(), which takes any function of the parameters.")
    profile_re = _Unavailable("Use profile(), as in profile('var(group)').")
    vcomp = _Unavailable("Use variance_components, which has a matrix for each random term.")
    cov_re_unscaled = _Unavailable("Variances are not ratios to the scale here. Use cov_re.")

    # Of the discrete models' results.
    get_diagnostic = _Unavailable("Use diagnose().")
    get_distribution = _Unavailable("Use simulate(), or predict(which='variance').")
    get_influence = _Unavailable(_ROWS_ARE_DEPENDENT)
    get_margeff = _Unavailable("Use lsmeans(), or differences of predict(effects='population').")
    im_ratio = _Unavailable("Compare covjhj with cov_params().")
    score_test = _Unavailable("Fit the larger model, and use compare().")
    set_null_options = _Unavailable("The null model of llnull is fitted as this one was.")

    # Of GLMResults.
    deviance = _Unavailable(_NO_SATURATED_MODEL)
    null_deviance = _Unavailable(_NO_SATURATED_MODEL)
    resid_deviance = _Unavailable(_NO_SATURATED_MODEL)
    bic_deviance = _Unavailable("Use bic.")
    bic_llf = _Unavailable("Use bic, which is from the likelihood.")
    llf_scaled = _Unavailable("Its likelihood has no scale to set. Use llf.")
    mu = _Unavailable("Use fittedvalues.")
    null = _Unavailable("Fit the model with an intercept alone, or see llnull.")
    pearson_chi2 = _Unavailable("Use diagnose(), which tests the dispersion by simulation.")
    pseudo_rsquared = _Unavailable("Use prsquared, which is McFadden's.")
    get_hat_matrix_diag = _Unavailable(_ROWS_ARE_DEPENDENT)
    resid_anscombe = _Unavailable("Use resid_pearson.")
    resid_anscombe_scaled = _Unavailable("Use resid_pearson.")
    resid_anscombe_unscaled = _Unavailable("Use resid_pearson.")
    resid_working = _Unavailable("Use resid_pearson or resid_response.")
    plot_added_variable = _Unavailable(_NO_PARTIAL_PLOTS)
    plot_ceres_residuals = _Unavailable(_NO_PARTIAL_PLOTS)
    plot_partial_residuals = _Unavailable(_NO_PARTIAL_PLOTS)
