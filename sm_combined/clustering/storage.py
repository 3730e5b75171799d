"""How collections and their fits reach the saved formats."""

from __future__ import annotations

from typing import Any

from sm_combined.models import storage

#: Classifications of format 1 name this function, so it must never move.
restore = storage.restore


def reduce(model: Any, **records: Any) -> tuple[Any, ...]:
    """What pickle needs of a collection, or with the records of a fit, of a classification."""
    if records:
        return storage.reduce("classification", model, records)
    return storage.reduce("collection", model)
