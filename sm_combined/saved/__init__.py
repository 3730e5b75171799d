"""Saved files: the format that is written, and a reader for each that ever was.

A pickle of any of our objects is a call of ``sm_combined.models.storage.restore`` on a dict of
built-in values, which arrives here at `read`.
"""

from __future__ import annotations

import copyreg
from collections.abc import Callable
from functools import partial
from typing import Any

from sm_combined.models import storage
from sm_combined.saved import format_1, format_2
from sm_combined.saved.format_2 import write
from sm_combined.trust import trusted_input

__all__ = ["read", "write"]

_READERS: dict[int, Callable[[dict[str, Any]], Any]] = {1: format_1.read, 2: format_2.read}


def read(saved: dict[str, Any]) -> Any:
    """The object that was saved, in whichever format."""
    if saved["format"] not in _READERS:
        raise ValueError(
            f"This file has format {saved['format']}, from sm_combined "
            f"{saved.get('version', 'of a later version')}. Upgrade sm_combined to open it."
        )
    with trusted_input():
        return _READERS[saved["format"]](saved)


# Models and fits have a __reduce__, which serves their subclasses too. The other classes are
# registered here, so that they need know nothing of files.
for _name, _kind in format_2.KINDS.items():
    if _kind.registered is not None:
        copyreg.pickle(_kind.registered, partial(storage.reduce, _name))
