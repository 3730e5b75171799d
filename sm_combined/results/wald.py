"""statsmodels' standard attributes and Wald tests, with our degrees of freedom and limits."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import patsy
from statsmodels.base.model import LikelihoodModelResults
from statsmodels.stats.contrast import MultiCompResult, WaldTestResults, t_test_multi

from sm_combined.arrays import Bools, Floats
from sm_combined.design.formula import quote
from sm_combined.design.hypotheses import factor_coding
from sm_combined.errors import NotEstimableError, choose, listing
from sm_combined.estimation.fit import Fit
from sm_combined.families.parameters import Role
from sm_combined.inference.degrees import Degrees
from sm_combined.inference.limits import parameter_limits, two_sided_p
from sm_combined.inference.wald import independent_rows
from sm_combined.results.profile import profile_limits
from sm_combined.results.summary import method_name


class WaldResults(LikelihoodModelResults):
    """The part of a fit's results that statsmodels defines."""

    def __init__(self, model: Any, fit: Fit, use_t: bool) -> None:
        super().__init__(
            model, fit.params.copy(), fit.cov_params, cov_type="nonrobust", use_t=use_t
        )
        self.cov_type = fit.reporting.cov_type
        self._fit = fit
        optimum, design = fit.optimum, fit.design
        self.failure, self.converged = optimum.failure, optimum.failure is None
        self.at_boundary = [fit.coordinates.names[i] for i in np.flatnonzero(fit.on_boundary)]
        self.method = method_name(fit)
        self.reml = fit.plan.is_restricted
        self.n_points, self.integration_error = optimum.state.points, optimum.integration_error
        self.nobs, self.n_dropped = len(design.index), design.n_dropped
        self.k_fe = len(design.exog_names)
        by_subjects = len(design.terms) < 2 and not fit.plan.is_linear
        by_subjects &= use_t or bool(design.terms)
        self.df_resid = fit.df if by_subjects else self.nobs - self.k_fe
        self.df_model, self.cov_params_default = self.k_fe - model.k_constant, fit.cov_params.copy()
        self.df_modelwc = fit.params.size
        self.residual_scale = fit.shape_value(Role.SCALE)
        self.mle_retvals = {"converged": self.converged, "iterations": optimum.iterations}

    @cached_property
    def _degrees(self) -> Degrees:
        return Degrees(self._fit)

    def _degrees_by(self, df: float | str | None) -> Degrees:
        return self._degrees if df is None else Degrees(self._fit, df)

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
        test = LikelihoodModelResults.t_test(twin, (matrix, values), cov_p, use_t)
        if cov_p is None and (lacking := self._lack_errors(matrix)).any():
            for name in ("sd", "tvalue", "statistic", "pvalue"):
                value = getattr(test, name)
                setattr(test, name, np.where(lacking.reshape(np.shape(value)), np.nan, value))
        return test

    def _lack_errors(self, matrix: Floats) -> Bools:
        return np.asarray(matrix[:, np.isnan(self._fit.standard_errors)].any(axis=1))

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
        if cov_p is None and invcov is None:
            if self._lack_errors(matrix).any():
                raise NotEstimableError(
                    "The hypothesis involves a parameter without a standard error, so it has no "
                    "Wald test. For a variance at zero use covtest(), and otherwise see failure."
                )
            df, factor = self._degrees.of_joint(matrix[independent_rows(matrix, self._degrees)])
            cov_p = self._fit.cov_params / (
                factor if (self.use_t if use_f is None else use_f) else 1
            )
        else:
            df = float(self._degrees.of_rows(matrix).min())
        return LikelihoodModelResults.wald_test(
            self._with_df(df), (matrix, values), cov_p, invcov, use_f, df_constraints, scalar
        )

    @property
    def llf(self) -> float:
        """The log-likelihood with every constant, or the pseudo-likelihood; NaN for moments.

        For counts, times and proportions it is the plain maximum, whatever ``reml`` was.
        """
        return self._fit.llf

    @property
    def _deviance(self) -> float:
        return -2 * self.llf if self._fit.plan.has_likelihood else np.nan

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

    def conf_int(
        self, alpha: float = 0.05, *, method: str = "wald", n_jobs: int | None = None
    ) -> Floats:
        """Confidence limits that stay within each parameter's range.

        Parameters
        ----------
        alpha : float
            The test level: 0.05 gives 95% limits.
        method : {"wald", "profile"}
            From the standard errors, or from the profile likelihood.
        n_jobs : int, optional
            The number of joblib workers for profiles.

        Returns
        -------
        DataFrame or ndarray
            The lower and upper limit of each parameter.
        """
        choose("method", method, ("wald", "profile"))
        if method == "profile":
            return profile_limits(self, None, alpha, n_jobs, True).to_numpy()
        return parameter_limits(self._fit, alpha, self._df)

    def wald_test_terms(
        self,
        skip_single: bool = False,
        extra_constraints: Sequence[tuple[str, Any]] | None = None,
        combine_terms: Sequence[str] | None = None,
        scalar: bool = True,
    ) -> WaldTestResults:
        """Statsmodels' tests of each term's coefficients. Unlike `type3`, they follow the coding.

        Parameters
        ----------
        skip_single : bool
            Leave out the terms with one column.
        extra_constraints : list of (name, hypothesis), optional
            More tests.
        combine_terms : list of str, optional
            For each, test together the terms whose names contain it.
        scalar : bool
            Ignored: the table always holds numbers.

        Returns
        -------
        statsmodels WaldTestResults
            Its ``table`` is a DataFrame.
        """
        identity = np.eye(self.df_modelwc)
        terms = {name: identity[at] for name, at in self._fit.design.fixed_terms.items()}
        tests = [(name, rows) for name, rows in terms.items() if len(rows) > skip_single]
        for part in combine_terms or []:
            tests.append((part, np.vstack([rows for name, rows in terms.items() if part in name])))
        tests, table_rows = [*tests, *(extra_constraints or [])], []
        for _, hypothesis in tests:
            test = self.wald_test(hypothesis)
            df = [int(test.df_num), test.df_denom] if self.use_t else [int(test.df_denom)]
            table_rows.append([float(test.statistic), float(test.pvalue), *df])
        columns = ["statistic", "pvalue", "df_constraint", "df_denom"][: 3 + self.use_t]
        table = pd.DataFrame(table_rows, [name for name, _ in tests], columns)
        return WaldTestResults(None, "F" if self.use_t else "chi2", None, table=table)

    def t_test_pairwise(
        self,
        term_name: str,
        method: str | list[str] = "hs",
        alpha: float = 0.05,
        factor_labels: Sequence[str] | None = None,
    ) -> MultiCompResult:
        """Statsmodels' differences of one factor's coefficients. `pairwise` compares means.

        Parameters
        ----------
        term_name : str
            A factor's main effect, as the formula has it.
        method : str or list of str
            The adjustments, as in statsmodels' ``multipletests``.
        alpha : float
            The test level.
        factor_labels : list of str, optional
            Other names for the levels.

        Returns
        -------
        statsmodels MultiCompResult
            Its ``result_frame`` is the table.
        """
        terms, quoted = self._fit.design.fixed_terms, quote(term_name.strip("`"))
        if term_name not in terms and quoted in terms:
            term_name = quoted
        levels, coding = factor_coding(self._fit.design, term_name)
        if factor_labels is not None and len(factor_labels) != len(levels):
            raise ValueError(f"factor_labels needs a name for each of {listing(levels)}.")
        names = levels if factor_labels is None else list(factor_labels)
        first, second = np.triu_indices(len(levels), 1)
        contrasts = np.zeros((first.size, self.df_modelwc))
        contrasts[:, self._fit.design.fixed_terms[term_name]] = coding[second] - coding[first]
        labels = [f"{names[b]}-{names[a]}" for a, b in zip(first, second, strict=True)]
        table = t_test_multi(self, contrasts, method, alpha, contrast_names=labels)
        return MultiCompResult(
            result_frame=table,
            contrasts=contrasts,
            term=term_name,
            contrast_labels=labels,
            term_encoding_matrix=coding,
        )

    def remove_data(self) -> NoReturn:
        """Not available: limits, BLUPs, heritability and predictions are computed from the data."""
        raise NotImplementedError(
            "A mixed fit computes its limits, BLUPs, heritability and predictions from its data, "
            "so they cannot be removed. It keeps only the columns in use. To share the results "
            "alone, save the tables."
        )
