"""Collections and their fits as plain data, so that a later release can open them.

Saved files name `restore`, so it must never move.
"""

from __future__ import annotations

import importlib
from dataclasses import asdict
from typing import Any

from sm_combined.clustering.mixture import Maximum, Mixture, Normals
from sm_combined.clustering.search import Choice, Method
from sm_combined.models.storage import pack, unpack

FORMAT = 1


def reduce(model: Any, **fit: Any) -> tuple[Any, ...]:
    """What pickle needs of a model, and of the records of one of its fits."""
    saved = {"format": FORMAT, "inputs": pack(model._inputs), "tree": vars(model).get("_tree")}
    return restore, (saved | {name: record and asdict(record) for name, record in fit.items()},)


def restore(saved: dict[str, Any]) -> Any:
    """The model or the fit that was saved."""
    if saved["format"] > FORMAT:
        raise ValueError(f"This file has format {saved['format']}. Upgrade sm_combined to open it.")
    package = importlib.import_module("sm_combined.clustering")
    model = package.WardMLM(**unpack(saved["inputs"]))
    if saved["tree"] is not None:
        model._tree = saved["tree"]
    if "maximum" not in saved:
        return model
    mixture, choice = saved["maximum"]["mixture"], saved["choice"]
    mixture = Mixture(**mixture | {"normals": Normals(**mixture["normals"])})
    choice = choice and Choice(**choice | {"method": Method(**choice["method"])})
    maximum = Maximum(**saved["maximum"] | {"mixture": mixture})
    return package.WardMLMResults(model, maximum, Method(**saved["method"]), choice)
