"""The reader of format 1, which release 0.1.0 wrote. The files in ``tests/saved`` hold it fixed.

That format covered models, fits and classifications. Other objects were pickled under their own
modules, with their attributes, so those names have to stay: `Bootstrap`, `Comparison`,
`CovarianceComparison`, `Diagnostics`, `Pedigree`, `Prediction`, `Profile`, `QuasiGLM` and
`Trajectory`.
"""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from sm_combined.clustering import WardMLMResults
from sm_combined.clustering.mixture import Maximum, Mixture, Normals
from sm_combined.clustering.search import Method
from sm_combined.covariance.pedigree import Pedigree
from sm_combined.design.format_1 import with_old_rules
from sm_combined.estimation.plan import Request
from sm_combined.estimation.problem import Problem
from sm_combined.saved.checks import Mismatch
from sm_combined.saved.classifications import read_choice, rebuild_collection
from sm_combined.saved.fits import rebuild_fit
from sm_combined.saved.models import build_model

_RELEASE = "0.1.0"


def read(saved: Mapping[str, Any]) -> Any:
    """The model, fit, collection or classification that was saved."""
    try:
        return _read_model(saved) if "class" in saved else _read_collection(saved)
    except Mismatch as mismatch:
        raise mismatch.explained(_RELEASE) from None


def _read_model(saved: Mapping[str, Any]) -> Any:
    inputs = with_old_rules(_unpack(saved["inputs"]), saved.get("fit", {}).get("names", ()))
    model = build_model(saved["class"], inputs)
    if "fit" not in saved:
        return model
    record = _as_record(saved["fit"])
    has_slopes = any(len(term.effects) > 1 for term in model._problem.design.terms)
    if saved["fit"]["criterion"] == "ep" and has_slopes:
        # Its value then depended on the order of the effects, so it cannot be computed again.
        record["objective"] = np.nan
    record["reporting"] = _with_old_df(model._problem, record)
    results = model._results(rebuild_fit(model, record), saved["fit"]["use_t"])
    return results.model if saved.get("model_only") else results


def _with_old_df(problem: Problem, record: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a fit, with NLMIXED's degrees of freedom where those were the default."""
    reporting = dict(record["reporting"])
    plan = problem.under(Request(**record["plan"]["request"])).plan
    had_subjects = plan.has_likelihood and not plan.is_linear and len(problem.design.terms) <= 1
    if had_subjects and reporting.get("df") is None and not reporting.get("corrected"):
        reporting["df"] = "subjects"
    return reporting


def _as_request(fit: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a `Request`. A linear model's method was "reml" or "ml"."""
    method = "ep" if fit["criterion"] == "ep" else fit["method"]
    return {
        "method": "auto" if method in ("reml", "ml") else method,
        "points": fit["fixed_points"],
        "reml": method == "reml",
        "nobound": fit["nobound"],
        "residual_scale": fit["residual_scale"],
    }


def _as_record(fit: Mapping[str, Any]) -> dict[str, Any]:
    """A fit in the terms of `describe_fit`. The earliest files lack a covariance and options."""
    return {
        **fit,
        "plan": {"request": _as_request(fit), "expansion": fit["expansion"]},
        "objective": fit["llf"],
        "reporting": fit.get("reporting", {}),
        "cache": {"version": 1, "point": fit["point"], "covariance": fit.get("covariance")},
    }


def _read_collection(saved: Mapping[str, Any]) -> Any:
    model = rebuild_collection({"inputs": _unpack(saved["inputs"]), "tree": saved["tree"]})
    if "maximum" not in saved:
        return model
    fields = saved["maximum"]["mixture"]
    mixture = Mixture(**fields | {"normals": Normals(**fields["normals"])})
    maximum = Maximum(**saved["maximum"] | {"mixture": mixture})
    return WardMLMResults(model, maximum, Method(**saved["method"]), read_choice(saved["choice"]))


def _unpack(packed: Any) -> Any:
    """The pandas objects, pedigrees and modules that tagged tuples stand for."""
    match packed:
        case "dict", items:
            return {name: _unpack(item) for name, item in items.items()}
        case "frame", columns, index:
            return pd.DataFrame({name: _unpack(column) for name, column in columns}, _unpack(index))
        case "pedigree", frame, unknown:
            return Pedigree(_unpack(frame), unknown=unknown)
        case "series", values, index, name:
            return pd.Series(_unpack(values), _unpack(index), name=name)
        case "range", start, stop, step, name:
            return pd.RangeIndex(start, stop, step, name=name)
        case "index", [level], [name]:
            return pd.Index(_unpack(level), name=name, tupleize_cols=False)
        case "index", levels, names:
            return pd.MultiIndex.from_arrays([_unpack(level) for level in levels], names=names)
        case "categorical", codes, categories, ordered:
            return pd.Categorical.from_codes(codes, _unpack(categories), ordered)
        case "module", name:
            return importlib.import_module(name)
    return packed[1]
