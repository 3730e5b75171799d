"""statsmodels' standard attributes and Wald tests, with our degrees of freedom and limits."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import patsy
from statsmodels.base.model import LikelihoodModelResults

from sm_combined.arrays import Floats
from sm_combined.estimation.fit import Fit
from sm_combined.inference.degrees import Degrees
from sm_combined.inference.limits import parameter_limits, two_sided_p
from sm_combined.results.summary import method_name


class WaldResults(LikelihoodModelResults):
    """The part of a fit's results that statsmodels defines."""

    def __init__(self, model: Any, fit: Fit, use_t: bool) -> None:
        super().__init__(
            model, fit.params.copy(), fit.cov_params, cov_type="nonrobust", use_t=use_t
        )
        self._fit = fit
        optimum, design = fit.optimum, fit.design
        self.failure, self.converged = optimum.failure, optimum.failure is None
        self.at_boundary = [fit.coordinates.names[i] for i in np.flatnonzero(fit.on_boundary)]
        self.method = method_name(fit)
        self.n_points, self.integration_error = optimum.state.points, optimum.integration_error
        self.nobs, self.n_dropped = len(design.index), design.n_dropped
        self.k_fe = len(design.exog_names)
        by_subjects = len(design.terms) < 2 and not fit.problem.is_linear
        self.df_resid = fit.df if by_subjects else self.nobs - self.k_fe
        self.df_model, self.cov_params_default = self.k_fe - model.k_constant, fit.cov_params.copy()
        self.df_modelwc = fit.params.size
        self.residual_scale = fit.shapes.p
        self.mle_retvals = {"converged": self.converged, "iterations": optimum.iterations}

    @cached_property
    def _degrees(self) -> Degrees:
        return Degrees(self._fit)

    @property
    def _df(self) -> Floats:
        return self._degrees.by_parameter if self.use_t else np.full(self.df_modelwc, np.inf)

    def _constraints(self, hypothesis: Any) -> tuple[Floats, Floats]:
        parsed = patsy.DesignInfo(self._fit.coordinates.names).linear_constraint(
            self._padded(hypothesis)
        )
        return parsed.coefs, parsed.constants

    def _padded(self, hypothesis: Any) -> Any:
        """As in ``MixedLM``, a matrix may have columns for the fixed effects only."""
        if isinstance(hypothesis, tuple) and len(hypothesis) == 2 and np.ndim(hypothesis[0]):
            return self._padded(hypothesis[0]), hypothesis[1]
        if isinstance(hypothesis, str | dict) or np.asarray(hypothesis).dtype.kind in "OU":
            return hypothesis
        matrix = np.atleast_2d(hypothesis)
        lacking = (self.df_modelwc - self.k_fe) * (matrix.shape[1] == self.k_fe)
        return np.pad(matrix, [(0, 0), (0, lacking)])

    def _with_df(self, df: Any) -> WaldResults:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, df_resid_inference=df)
        return twin

    def t_test(self, r_matrix: Any, cov_p: Any = None, use_t: bool | None = None) -> Any:
        """Statsmodels' t test, with the degrees of freedom of each hypothesis."""
        matrix, values = self._constraints(r_matrix)
        df = self._degrees.of_rows(matrix)
        twin = self._with_df(df[0] if np.ptp(df) == 0 else df)
        return LikelihoodModelResults.t_test(twin, (matrix, values), cov_p, use_t)

    def wald_test(
        self,
        r_matrix: Any,
        cov_p: Any = None,
        invcov: Any = None,
        use_f: bool | None = None,
        df_constraints: int | None = None,
        scalar: bool = True,
    ) -> Any:
        """Statsmodels' Wald test, with the denominator degrees of freedom of the hypothesis."""
        matrix, values = self._constraints(r_matrix)
        twin = self._with_df(self._degrees.of_joint(matrix))
        return LikelihoodModelResults.wald_test(
            twin, (matrix, values), cov_p, invcov, use_f, df_constraints, scalar
        )

    @property
    def llf(self) -> float:
        """The log-likelihood with every constant, or the pseudo-likelihood; NaN for moments."""
        return self._fit.llf

    @property
    def _deviance(self) -> float:
        return -2 * self.llf if self._fit.optimum.rule.has_likelihood else np.nan

    @property
    def aic(self) -> float:
        """Akaike's criterion; NaN without a likelihood. Parameters on a boundary count."""
        return self._deviance + 2 * self.df_modelwc

    @property
    def bic(self) -> float:
        """Schwarz's criterion with n the number of rows; `fit_statistics` has SAS's."""
        return float(self._deviance + self.df_modelwc * np.log(self.nobs))

    @property
    def bse(self) -> Floats:
        """Standard errors from the joint observed information; NaN for a variance at zero."""
        return self._fit.standard_errors.copy()

    @property
    def tvalues(self) -> Floats:
        """Estimates over their standard errors."""
        return self._fit.params / self.bse

    @property
    def pvalues(self) -> Floats:
        """Wald p-values against zero, one-sided for variances that cannot be negative."""
        return two_sided_p(self.tvalues, self._df) / np.where(
            self._fit.coordinates.is_bounded, 2, 1
        )

    def conf_int(self, alpha: float = 0.05) -> Floats:
        """Confidence limits that stay within each parameter's range.

        Parameters
        ----------
        alpha : float
            The test level: 0.05 gives 95% limits.

        Returns
        -------
        DataFrame or ndarray
            The lower and upper limit of each parameter.
        """
        return parameter_limits(self._fit, alpha, self._df)

    def wald_test_terms(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Not available: the inherited method would test single columns, not terms."""
        raise NotImplementedError("Use f_test() on a term's coefficients, or drop1().")

    def t_test_pairwise(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Not available: the inherited method needs statsmodels' own record of the formula."""
        raise NotImplementedError("Use t_test() on the differences of coefficients.")

    def remove_data(self) -> NoReturn:
        """Not available: limits, BLUPs and heritability are computed from the data."""
        raise NotImplementedError("A fit needs its data, so they cannot be removed.")
