"""The entry point of saved files. Each of them names `restore`, so it must never move.

The formats are in ``sm_combined.saved``. That package knows every class that can be saved, and so
lies above this one, and is looked up only when it is needed.
"""

from __future__ import annotations

import importlib
from typing import Any


def reduce(kind: str, *parts: Any) -> tuple[Any, ...]:
    """What pickle needs of an object, given its kind and the parts that describe it."""
    return restore, (importlib.import_module("sm_combined.saved").write(kind, *parts),)


def restore(saved: dict[str, Any]) -> Any:
    """The object that was saved."""
    return importlib.import_module("sm_combined.saved").read(saved)
