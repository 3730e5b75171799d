"""Fixed terms that can be left out of a model, and likelihood-ratio tests of them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import special

from sm_combined.design.design import Design
from sm_combined.design.formula import factors_of
from sm_combined.errors import NotEstimableError
from sm_combined.estimation.fit import Fit
from sm_combined.estimation.methods import estimate, rule_as_used
from sm_combined.estimation.problem import Problem
from sm_combined.linalg.whitening import triangular_factor


def droppable(design: Design) -> dict[str, np.ndarray]:
    """For each term that no other contains, the columns that are left without it."""
    names = [name for name in design.fixed_terms if design.encoder.variables(name)]
    factors, columns = {name: factors_of(name) for name in names}, np.arange(len(design.exog_names))
    return {
        name: np.delete(columns, design.fixed_terms[name])
        for name in names
        if not any(factors[name] < others for others in factors.values())
    }


def _with_columns(design: Design, columns: np.ndarray) -> Design:
    exog, names = design.exog[:, columns], tuple(design.exog_names[i] for i in columns)
    return replace(
        design, exog=exog, exog_names=names, exog_factor=triangular_factor(exog), fixed_terms={}
    )


def drop_one(fit: Fit, problem: Problem, most_steps: int) -> pd.DataFrame:
    """Refit without each droppable term, by the fit's own integration rule and never by REML."""
    if not fit.optimum.rule.has_likelihood:
        raise NotEstimableError(
            "This fit has no likelihood to compare. Use f_test(), or fit by ML."
        )
    fit.require_maximum("likelihood-ratio tests")
    rule = rule_as_used(fit)
    if rule.method == "reml":
        rule = replace(rule, method="ml")
        fit = estimate(problem, rule, None, most_steps)
    rows = {"<none>": (np.nan, fit.llf, -2 * fit.llf + 2 * fit.params.size, np.nan, np.nan)}
    for name, columns in droppable(problem.design).items():
        smaller = Problem(problem.family, _with_columns(problem.design, columns), problem.system)
        refit = estimate(smaller, rule, None, most_steps)
        llf, df = (
            np.nan if refit.optimum.failure else refit.llf,
            fit.params.size - refit.params.size,
        )
        statistic = np.maximum(2 * (fit.llf - llf), 0)
        rows[name] = (
            df,
            llf,
            -2 * llf + 2 * refit.params.size,
            statistic,
            special.chdtrc(df, statistic),
        )
    return pd.DataFrame(rows, index=["df", "llf", "aic", "statistic", "p"]).T
