"""The heritabilities that the thesis quotes in its text."""

from __future__ import annotations

from typing import Any

import pandas as pd

from sm_combined import closed_form
from sm_combined.thesis import printed
from sm_combined.thesis.tables import table_2_2, table_3_1, table_3_2


def _heritability(model: str, values: dict[str, Any]) -> float:
    """The combined heritability, from a column's estimates."""
    genetic = float(values["genetic_variance"])
    if model == "LMM":
        return genetic / (genetic + float(values["residual_variance"]))
    intercept, gamma = float(values["Intercept"]), 1 / float(values.get("gamma_shape", "inf"))
    if model.startswith("P"):
        return closed_form.counts(intercept, genetic, gamma).heritability()
    return closed_form.times(
        intercept, genetic, gamma, float(values["weibull_shape"])
    ).heritability()


def heritabilities(
    maize: pd.DataFrame | None = None, cattle: pd.DataFrame | None = None
) -> pd.DataFrame:
    """The quoted heritabilities, recomputed from the printed estimates and from our own fits.

    Parameters
    ----------
    maize, cattle : DataFrame, optional
        Data with the columns of the synthetic ones, which are the default.

    Returns
    -------
    DataFrame
        ``printed`` is the quoted text. ``from_printed_estimates`` tests the formula alone, and
        ``from_fit`` is NaN for kernel rows, which have no stand-in.
    """
    return quoted_beside(table_2_2(cattle), table_3_1(maize), table_3_2(maize))


def quoted_beside(times: pd.DataFrame, linear: pd.DataFrame, counts: pd.DataFrame) -> pd.DataFrame:
    """`heritabilities`, from Tables 2.2, 3.1 and 3.2 as they have been fitted already."""
    fitted = {"2.2": times.assign(environment=None), "3.1": linear, "3.2": counts}
    rows = []
    for quoted in printed.transcript()["heritabilities"]:
        table, trait, environment, model = (
            quoted[key] for key in ("table", "trait", "env", "model")
        )
        row = {
            "table": table,
            "trait": trait,
            "environment": environment,
            "model": model,
            "printed": quoted["h2"],
        }
        row["from_printed_estimates"] = _heritability(
            model, printed.cells(printed.find(table, trait, environment, model))
        )
        if table in fitted:
            own = fitted[table]
            own = own[(own.model == model) & (own.environment.map(str) == str(environment))]
            if len(own) and own.computed.notna().any():
                row["from_fit"] = _heritability(
                    model, dict(zip(own.quantity, own.computed, strict=True))
                )
        rows.append(row)
    return pd.DataFrame(rows).astype({"environment": "Int64"})
