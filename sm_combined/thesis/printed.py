"""What the thesis prints. Numbers are kept as text, so that their last digit is known."""

from __future__ import annotations

import json
from decimal import Decimal
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np

#: The thesis's symbols, where they differ from this package's names.
NAMES = {
    "xi0": "Intercept",
    "rho": "weibull_shape",
    "alpha_shape": "gamma_shape",
    "alpha_var": "gamma_variance",
    "d": "genetic_variance",
    "resid_var": "residual_variance",
}


@cache
def transcript() -> dict[str, Any]:
    """The printed fits and heritabilities."""
    return json.loads(files(__package__).joinpath("tables.json").read_text("utf-8"))


def find(table: str, trait: str, environment: Any, model: str) -> dict[str, Any]:
    """One column of a printed table; empty if the thesis has none."""
    wanted = (table, trait, str(environment), model)
    fits = transcript()["fits"]
    return next(
        (f for f in fits if (f["table"], f["trait"], str(f["env"]), f["model"]) == wanted), {}
    )


def cells(column: dict[str, Any]) -> dict[str, str | None]:
    """Its cells by quantity."""
    pairs = {NAMES.get(name, name): pair for name, pair in column.get("params", {}).items()}
    found = {"-2 log L": column.get("m2ll"), "AIC": column.get("aic")}
    for name, pair in (pairs | {"icc": column.get("icc")}).items():
        found[name], found[f"se({name})"] = pair or (None, None)
    return found


def remark(column: dict[str, Any], quantity: str) -> str:
    """Why a printed cell should not be reproduced, if it should not."""
    if column.get("blank"):
        return "no fit is printed"
    if column.get("note") == "not converged":
        return "the printed fit had not converged"
    if column.get("m2ll_omits_log_y_factorial"):
        if quantity in ("-2 log L", "AIC"):
            return "printed without the constant 2 sum(log y!)"
        if "gamma_shape" in quantity:
            return "printed where the optimiser stopped; the optimum is at infinity"
    return ""


def units_off(printed: str | None, computed: float) -> float:
    """The difference, in units of the last printed digit."""
    if printed in (None, "."):
        return np.nan
    return (computed - float(str(printed))) / 10.0 ** int(Decimal(str(printed)).as_tuple().exponent)
