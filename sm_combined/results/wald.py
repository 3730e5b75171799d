"""statsmodels' Wald tests, with the degrees of freedom of each hypothesis."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import patsy
from statsmodels.base.model import LikelihoodModelResults
from statsmodels.stats.contrast import (
    ContrastResults,
    MultiCompResult,
    WaldTestResults,
    t_test_multi,
)

from sm_combined.arrays import Bools, Floats
from sm_combined.design.formula import quote
from sm_combined.design.hypotheses import factor_coding
from sm_combined.errors import NotEstimableError, listing
from sm_combined.estimation.fit import Fit
from sm_combined.inference.wald import independent_rows
from sm_combined.results.context import Context


class _TestedEstimates(LikelihoodModelResults):
    """The estimates as plain statsmodels results, whose tests all use ``df``."""

    def __init__(self, context: Context, df: float | Floats) -> None:
        fit = context.fit
        super().__init__(context.model, fit.params, fit.cov_params, use_t=context.use_t)
        self.df_resid = df


def pad_fixed_weights(fit: Fit, weights: Floats) -> Floats:
    """From weights of shape (functions, fixed effects) to (functions, parameters), with zeros."""
    n_others = fit.params.size - len(fit.design.exog_names)
    return np.pad(weights, [(0, 0), (0, n_others)])


def _on_all_parameters(fit: Fit, hypothesis: Any) -> Any:
    """As in ``MixedLM``, a matrix may have columns for the fixed effects only."""
    if isinstance(hypothesis, tuple) and len(hypothesis) == 2 and np.ndim(hypothesis[0]):
        matrix, values = hypothesis
        return _on_all_parameters(fit, matrix), values
    if isinstance(hypothesis, str | dict) or np.asarray(hypothesis).dtype.kind in "OU":
        return hypothesis
    matrix = np.atleast_2d(hypothesis)
    is_of_fixed_effects = matrix.shape[1] == len(fit.design.exog_names)
    return pad_fixed_weights(fit, matrix) if is_of_fixed_effects else matrix


def _constraints(fit: Fit, hypothesis: Any) -> tuple[Floats, Floats]:
    """R and q of ``R params = q``, as (constraints, parameters) and (constraints, 1)."""
    parser = patsy.DesignInfo(fit.coordinates.names)
    parsed = parser.linear_constraint(_on_all_parameters(fit, hypothesis))
    return parsed.coefs, parsed.constants


def _lacks_error(fit: Fit, matrix: Floats) -> Bools:
    """Whether each constraint involves a parameter that has no standard error."""
    return np.asarray(matrix[:, np.isnan(fit.standard_errors)].any(axis=1))


def t_test(
    context: Context, hypothesis: Any, cov_p: Any = None, use_t: bool | None = None
) -> ContrastResults:
    """A test of each constraint on its own."""
    matrix, values = _constraints(context.fit, hypothesis)
    df = context.degrees.of_rows(matrix)
    estimates = _TestedEstimates(context, df[0] if np.ptp(df) == 0 else df)
    test = estimates.t_test((matrix, values), cov_p, use_t)
    untestable = _lacks_error(context.fit, matrix)
    if cov_p is None and untestable.any():
        for name in ("sd", "tvalue", "statistic", "pvalue"):
            value = getattr(test, name)
            setattr(test, name, np.where(untestable.reshape(np.shape(value)), np.nan, value))
    return test


def wald_test(
    context: Context,
    hypothesis: Any,
    cov_p: Any = None,
    invcov: Any = None,
    use_f: bool | None = None,
    df_constraints: int | None = None,
    scalar: bool = True,
) -> ContrastResults:
    """A joint test of the constraints. The arguments are statsmodels'."""
    fit = context.fit
    degrees = context.degrees
    matrix, values = _constraints(fit, hypothesis)
    if cov_p is None and invcov is None:
        if _lacks_error(fit, matrix).any():
            raise NotEstimableError(
                "The hypothesis involves a parameter without a standard error, so it has no "
                "Wald test. For a variance at zero use covtest(), and otherwise see failure."
            )
        df, factor_on_f = degrees.of_joint(matrix[independent_rows(matrix, degrees)])
        is_f_test = context.use_t if use_f is None else use_f
        cov_p = fit.cov_params / factor_on_f if is_f_test else fit.cov_params
    else:
        df = float(degrees.of_rows(matrix).min())
    estimates = _TestedEstimates(context, df)
    return estimates.wald_test((matrix, values), cov_p, invcov, use_f, df_constraints, scalar)


def term_tests(
    context: Context,
    skip_single: bool,
    extra_constraints: Sequence[tuple[str, Any]],
    combine_terms: Sequence[str],
) -> WaldTestResults:
    """A joint test of each fixed term's coefficients."""
    fit = context.fit
    identity = np.eye(fit.params.size)
    terms = {name: identity[columns] for name, columns in fit.design.fixed_terms.items()}
    fewest_columns = 2 if skip_single else 1
    hypotheses = [(name, rows) for name, rows in terms.items() if len(rows) >= fewest_columns]
    for part in combine_terms:
        combined = np.vstack([rows for name, rows in terms.items() if part in name])
        hypotheses.append((part, combined))
    hypotheses.extend(extra_constraints)

    table_rows = []
    for _, hypothesis in hypotheses:
        test = wald_test(context, hypothesis)
        # statsmodels keeps a chi-square's degrees of freedom in df_denom.
        df = [int(test.df_num), test.df_denom] if context.use_t else [int(test.df_denom)]
        table_rows.append([float(test.statistic), float(test.pvalue), *df])
    columns = ["statistic", "pvalue", "df_constraint"]
    if context.use_t:
        columns.append("df_denom")
    table = pd.DataFrame(table_rows, [name for name, _ in hypotheses], columns)
    return WaldTestResults(None, "F" if context.use_t else "chi2", None, table=table)


def pairwise_tests(
    context: Context,
    term_name: str,
    method: str | list[str],
    alpha: float,
    factor_labels: Sequence[str] | None,
) -> MultiCompResult:
    """Tests of the differences between one factor's coefficients."""
    design = context.fit.design
    quoted = quote(term_name.strip("`"))
    if term_name not in design.fixed_terms and quoted in design.fixed_terms:
        term_name = quoted
    levels, coding = factor_coding(design, term_name)
    if factor_labels is not None and len(factor_labels) != len(levels):
        raise ValueError(f"factor_labels needs a name for each of {listing(levels)}.")
    names = levels if factor_labels is None else list(factor_labels)
    first, second = np.triu_indices(len(levels), 1)
    contrasts = np.zeros((first.size, context.fit.params.size))
    contrasts[:, design.fixed_terms[term_name]] = coding[second] - coding[first]
    labels = [f"{names[b]}-{names[a]}" for a, b in zip(first, second, strict=True)]
    # statsmodels asks for results, and calls only their t_test.
    tester = SimpleNamespace(t_test=partial(t_test, context))
    return MultiCompResult(
        result_frame=t_test_multi(tester, contrasts, method, alpha, contrast_names=labels),
        contrasts=contrasts,
        term=term_name,
        contrast_labels=labels,
        term_encoding_matrix=coding,
    )
