"""A Ward-MLM classification as its parameters in the units of the data, and back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.clustering import WardMLM, WardMLMResults
from sm_combined.clustering.mixture import (
    Maximum,
    Mixture,
    Normals,
    Sample,
    log_or_minus_infinity,
    posterior,
)
from sm_combined.clustering.search import Choice, Method
from sm_combined.estimation.points import accuracy_goal
from sm_combined.saved.checks import Mismatch


def describe_collection(model: WardMLM) -> dict[str, Any]:
    """The constructor's arguments, and Ward's tree if it has been grown."""
    return {"inputs": model._inputs, "tree": vars(model).get("_tree")}


def rebuild_collection(saved: Mapping[str, Any]) -> WardMLM:
    """The inverse of `describe_collection`."""
    model = WardMLM(**saved["inputs"])
    if saved["tree"] is not None:
        model._tree = saved["tree"]
    return model


def _with_positive_diagonals(roots: Floats) -> Floats:
    """Cholesky factors in their usual form. The signs of a whitening differ between libraries."""
    return roots * np.sign(roots.diagonal(0, 1, 2))[:, None, :]


def describe_classification(model: WardMLM, records: Mapping[str, Any]) -> dict[str, Any]:
    """The collection, the mixture's parameters, and how they were found."""
    sample, maximum, choice = model._sample, records["maximum"], records["choice"]
    normals = maximum.mixture.normals
    return {
        "collection": describe_collection(model),
        "shares": normals.shares,
        "means": sample.centre + normals.means @ sample.root.T,
        "covariance_roots": _with_positive_diagonals(sample.root @ normals.roots),
        "cell_frequencies": maximum.mixture.cell_frequencies,
        "llf": float(maximum.mixture.llf),
        "steps": maximum.steps,
        "converged": maximum.converged,
        "is_smoothed": maximum.is_smoothed,
        "method": asdict(records["method"]),
        "choice": None if choice is None else asdict(choice),
    }


def _mixture(sample: Sample, saved: Mapping[str, Any]) -> Mixture:
    """The memberships that the saved parameters give, if they give the saved likelihood too."""
    roots = _with_positive_diagonals(np.linalg.solve(sample.root, saved["covariance_roots"]))
    normals = Normals(saved["shares"], sample.whiten(saved["means"]).T, roots)
    in_cells, then = saved["cell_frequencies"], saved["llf"]
    if in_cells.shape[1] != len(sample.combinations):
        raise Mismatch("it has other combinations of categories")
    log_joint = normals.log_joint(sample.white) + log_or_minus_infinity(in_cells)[:, sample.cells]
    weights, whitened_llf = posterior(log_joint)
    now = whitened_llf - sample.log_jacobian
    if not abs(now - then) <= accuracy_goal(then):
        raise Mismatch(f"its log-likelihood was {then:.4f} and is now {now:.4f}")
    return Mixture(normals, in_cells, log_joint, weights, then)


def read_choice(saved: Mapping[str, Any] | None) -> Choice | None:
    """How the number of groups was chosen; None if it was given."""
    return None if saved is None else Choice(**{**saved, "method": Method(**saved["method"])})


def rebuild_classification(saved: Mapping[str, Any]) -> WardMLMResults:
    """The inverse of `describe_classification`."""
    model = rebuild_collection(saved["collection"])
    mixture = _mixture(model._sample, saved)
    maximum = Maximum(mixture, saved["steps"], saved["converged"], saved["is_smoothed"])
    return WardMLMResults(model, maximum, Method(**saved["method"]), read_choice(saved["choice"]))
