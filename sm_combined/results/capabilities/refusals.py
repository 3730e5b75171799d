"""The members of statsmodels' other results that have no meaning for a mixed model."""

from __future__ import annotations

from sm_combined.results.unavailable import Unavailable

_NO_SATURATED_MODEL = (
    "With random effects there is no saturated model to measure from. Use llf, compare() or "
    "diagnose(), or QuasiGLM for a model without them."
)
_ROWS_ARE_DEPENDENT = "Its rows are not independent. Use diagnose(), or plot_qq()."
_NO_PARTIAL_PLOTS = "Plot resid_pearson against the covariate."


class Refusals:
    """Each says so, and what to use in its place."""

    # Of GenericLikelihoodModelResults and MixedLMResults.
    get_nlfun = Unavailable("Use estimate(), which takes any function of the parameters.")
    profile_re = Unavailable("Use profile(), as in profile('var(group)').")
    vcomp = Unavailable("Use variance_components, which has a matrix for each random term.")
    cov_re_unscaled = Unavailable("Variances are not ratios to the scale here. Use cov_re.")

    # Of the discrete models' results.
    get_diagnostic = Unavailable("Use diagnose().")
    get_distribution = Unavailable("Use simulate(), or predict(which='variance').")
    get_influence = Unavailable(_ROWS_ARE_DEPENDENT)
    get_margeff = Unavailable("Use lsmeans(), or differences of predict(effects='population').")
    im_ratio = Unavailable("Compare covjhj with cov_params().")
    score_test = Unavailable("Fit the larger model, and use compare().")
    set_null_options = Unavailable("The null model of llnull is fitted as this one was.")

    # Of GLMResults.
    deviance = Unavailable(_NO_SATURATED_MODEL)
    null_deviance = Unavailable(_NO_SATURATED_MODEL)
    resid_deviance = Unavailable(_NO_SATURATED_MODEL)
    bic_deviance = Unavailable("Use bic.")
    bic_llf = Unavailable("Use bic, which is from the likelihood.")
    llf_scaled = Unavailable("Its likelihood has no scale to set. Use llf.")
    mu = Unavailable("Use fittedvalues.")
    null = Unavailable("Fit the model with an intercept alone, or see llnull.")
    pearson_chi2 = Unavailable("Use diagnose(), which tests the dispersion by simulation.")
    pseudo_rsquared = Unavailable("Use prsquared, which is McFadden's.")
    get_hat_matrix_diag = Unavailable(_ROWS_ARE_DEPENDENT)
    resid_anscombe = Unavailable("Use resid_pearson.")
    resid_anscombe_scaled = Unavailable("Use resid_pearson.")
    resid_anscombe_unscaled = Unavailable("Use resid_pearson.")
    resid_working = Unavailable("Use resid_pearson or resid_response.")
    plot_added_variable = Unavailable(_NO_PARTIAL_PLOTS)
    plot_ceres_residuals = Unavailable(_NO_PARTIAL_PLOTS)
    plot_partial_residuals = Unavailable(_NO_PARTIAL_PLOTS)
