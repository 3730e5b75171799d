"""Models and fits as plain data, so that a later release, or another pandas, can open them.

A pickle holds a call to `restore` and a dict of built-in values and NumPy arrays: the format
version, the class name, the constructor's arguments and the estimates. Saved files name that
function, so it must never move.
"""

from __future__ import annotations

import importlib
from dataclasses import asdict, replace
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from sm_combined.covariance.pedigree import Pedigree
from sm_combined.estimation.fit import Fit, Reporting
from sm_combined.estimation.local import Peak
from sm_combined.estimation.methods import MOST_STEPS, estimate
from sm_combined.estimation.points import Rule
from sm_combined.estimation.problem import Problem
from sm_combined.estimation.pseudo import freed
from sm_combined.estimation.search import record
from sm_combined.inference.reporting import reported

FORMAT = 1


def pack(value: Any) -> Any:
    """Replace pandas objects and modules by tagged tuples of plain data."""
    if isinstance(value, dict):
        return "dict", {name: pack(item) for name, item in value.items()}
    if isinstance(value, Pedigree):
        return "pedigree", pack(value.to_frame()), value.unknown
    if isinstance(value, pd.DataFrame):
        return "frame", [(name, pack(c.array)) for name, c in value.items()], pack(value.index)
    if isinstance(value, pd.Series):
        return "series", pack(value.array), pack(value.index), value.name
    if isinstance(value, pd.RangeIndex):
        return "range", value.start, value.stop, value.step, value.name
    if isinstance(value, pd.Index):
        levels = [pack(value.get_level_values(i).array) for i in range(value.nlevels)]
        return "index", levels, list(value.names)
    if isinstance(value, pd.Categorical):
        return "categorical", np.array(value.codes), pack(value.categories.array), value.ordered
    if isinstance(value, pd.api.extensions.ExtensionArray):
        is_plain = isinstance(value, pd.arrays.NumpyExtensionArray) and value.dtype.kind != "O"
        is_plain |= isinstance(value.dtype, np.dtype)
        return "plain", np.asarray(value) if is_plain else value.to_numpy(object, na_value=None)
    if isinstance(value, ModuleType):
        return "module", value.__name__
    return "plain", value


def unpack(packed: Any) -> Any:
    """The inverse of `pack`."""
    match packed:
        case "dict", items:
            return {name: unpack(item) for name, item in items.items()}
        case "frame", columns, index:
            return pd.DataFrame({name: unpack(column) for name, column in columns}, unpack(index))
        case "pedigree", frame, unknown:
            return Pedigree(unpack(frame), unknown=unknown)
        case "series", values, index, name:
            return pd.Series(unpack(values), unpack(index), name=name)
        case "range", start, stop, step, name:
            return pd.RangeIndex(start, stop, step, name=name)
        case "index", [level], [name]:
            return pd.Index(unpack(level), name=name, tupleize_cols=False)
        case "index", levels, names:
            return pd.MultiIndex.from_arrays([unpack(level) for level in levels], names=names)
        case "categorical", codes, categories, ordered:
            return pd.Categorical.from_codes(codes, unpack(categories), ordered)
        case "module", name:
            return importlib.import_module(name)
    return packed[1]


def describe_fit(fit: Fit, use_t: bool) -> dict[str, Any]:
    """The estimates and the verdict on them."""
    optimum = fit.optimum
    return {
        "names": list(fit.coordinates.names),
        "params": fit.params,
        "cov_params": fit.cov_params,
        "llf": fit.llf,
        "point": fit.point,
        "covariance": optimum.covariance,
        "held": ~optimum.free,
        "points": optimum.state.points,
        "fixed_points": optimum.rule.points,
        "method": optimum.rule.method,
        "nobound": optimum.rule.nobound,
        "residual_scale": optimum.rule.residual_scale,
        "criterion": fit.problem.criterion,
        "expansion": fit.problem.expansion,
        "integration_error": float(optimum.integration_error),
        "iterations": optimum.iterations,
        "failure": optimum.failure,
        "use_t": use_t,
        "reporting": asdict(fit.reporting),
    }


def _resume(problem: Problem, rule: Rule, saved: dict[str, Any]) -> Fit:
    """Evaluate the saved optimum afresh."""
    problem = freed(problem, rule).using(saved["criterion"])
    if saved["expansion"] is not None:
        problem = problem.linearised(rule.method, saved["expansion"], rule.nobound)
    coordinates, params, point = problem.coordinates, saved["params"], saved["point"]
    # The point and its covariance keep digits that the reported scale can lose, and spare an exact
    # Hessian. But only the reported scale is promised to keep its meaning.
    covariance = saved.get("covariance")
    if not np.allclose(coordinates.reported(point), params, rtol=1e-6, atol=1e-12):
        point, covariance = coordinates.point_of(params, "The saved params"), None
        point[saved["held"] & problem.finite] = 0
    state = problem.state(point, saved["points"], exact=covariance is None)
    peak = Peak(state, ~saved["held"], saved["integration_error"])
    optimum = record(problem, rule, peak, saved["iterations"], saved["failure"])
    if covariance is None:
        return reported(Fit.of(problem, optimum), _reporting(saved))
    return Fit.of(problem, replace(optimum, covariance=covariance))


def _reporting(saved: dict[str, Any]) -> Reporting:
    return Reporting(**saved.get("reporting", {}))


def _rebuild_fit(problem: Problem, saved: dict[str, Any]) -> Fit:
    rule = Rule(saved["method"], saved["fixed_points"], saved["nobound"], saved["residual_scale"])
    if rule.method == "moments":  # its jackknife is cheaper to redo than to store
        fit = estimate(
            problem, rule, None, saved["iterations"] + MOST_STEPS * (saved["failure"] is None)
        )
    else:
        fit = _resume(problem, rule, saved)
    if fit.coordinates.names != saved["names"]:
        raise ValueError(f"The saved parameters {saved['names']} are not {fit.coordinates.names}.")
    fit = replace(fit, reporting=_reporting(saved))
    return replace(fit, params=saved["params"], cov_params=saved["cov_params"], llf=saved["llf"])


def restore(saved: dict[str, Any]) -> Any:
    """The model or the fit that was saved."""
    if saved["format"] > FORMAT:
        raise ValueError(f"This file has format {saved['format']}. Upgrade sm_combined to open it.")
    cls = getattr(importlib.import_module("sm_combined"), saved["class"])
    model = cls._from_inputs(unpack(saved["inputs"]))
    if "fit" not in saved:
        return model
    results = model._results(_rebuild_fit(model._problem, saved["fit"]), saved["fit"]["use_t"])
    return results.model if saved.get("model_only") else results
