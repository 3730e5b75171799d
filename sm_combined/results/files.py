"""Reading and writing the file of a fit. A failure leaves the earlier file as it was."""

from __future__ import annotations

import errno
import os
import pickle
import shutil
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from statsmodels.iolib.smpickle import load_pickle

# Fixed, so that a later Python does not write what an earlier one cannot read.
_PROTOCOL = 5
_UNPICKLABLE = (pickle.PicklingError, AttributeError, TypeError)


def save(results: Any, fname: Any, formula_names: Mapping[str, Any]) -> None:
    """Pickle to a path or an open file. ``formula_names`` are those that the formula looks up."""
    try:
        content = pickle.dumps(results, _PROTOCOL)
    except _UNPICKLABLE as error:
        raise pickle.PicklingError(_why_not(error, formula_names)) from error
    if formula_names:  # these can have changed since the fit, and the file would never open
        _require_loadable(content)
    if hasattr(fname, "write"):
        fname.write(content)
    else:
        _replace(Path(os.fsdecode(fname)), content)


def load(fname: Any) -> Any:
    """Unpickle from a path or an open file."""
    try:
        return load_pickle(fname)
    except (pickle.UnpicklingError, EOFError) as error:
        raise ValueError(
            f"The file is incomplete, or is not a saved fit ({error}). A copy or a download may "
            "have been cut short: copy it again, or fit and save the model again."
        ) from error


def _why_not(error: Exception, formula_names: Mapping[str, Any]) -> str:
    for name, value in formula_names.items():
        try:
            if not isinstance(value, ModuleType):  # a module is saved by its name
                pickle.dumps(value, _PROTOCOL)
        except _UNPICKLABLE as cause:
            return (
                f"Nothing was saved: the formula uses {name!r}, which cannot be pickled ({cause}). "
                "A function must be defined with def at the top level of a module, and not have "
                "been defined again since the fit. Or compute the column before the fit."
            )
    return f"Nothing was saved: the data hold a value that cannot be pickled ({error})."


def _require_loadable(content: bytes) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the user has seen those of the fit
        try:
            pickle.loads(content)
        except ValueError as error:
            raise ValueError(f"Nothing was saved, as the file would not open. {error}") from None


def _replace(path: Path, content: bytes) -> None:
    """Write beside the file, and put the result in its place in one step."""
    if path.exists() and not path.is_file():  # a pipe or a device holds nothing to lose
        path.write_bytes(content)
        return
    path = path.resolve()  # a link keeps pointing at the file
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such directory", str(path.parent))
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    # In a folder of its own, because a temporary file would be readable by its owner only.
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
