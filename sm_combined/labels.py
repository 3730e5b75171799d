"""When two labels name the same thing, however pandas happened to read them."""

import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from sm_combined.arrays import Ints
from sm_combined.errors import DataError, LabelWarning, listing

#: What a spreadsheet writes where a formula failed.
CELL_ERRORS = frozenset({"#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"})
_WHOLE_FLOAT = re.compile(r"-?\d+\.0")


def clean_text(label: str) -> str:
    """Without what cannot be seen: the kind and number of spaces, and how accents are encoded."""
    return unicodedata.normalize("NFC", " ".join(label.split()))


def plain_label(label: Any) -> Any:
    """12.0 as 12: pandas reads whole numbers as floats once one of them is missing."""
    if type(label) in (str, int):
        return label
    label = label.item() if isinstance(label, np.number | np.bool_ | np.str_) else label
    is_whole = isinstance(label, float) and label.is_integer() and abs(label) < 2**53
    return int(label) if is_whole else label


def clean_label(label: Any) -> Any:
    """An identifier as it is kept: `clean_text` for text, `plain_label` for the rest."""
    return plain_label(clean_text(label) if isinstance(label, str) else label)


def label_key(label: Any) -> str:
    """What must agree for two labels to be the same, so that 12, 12.0 and "12" match."""
    return clean_text(label if type(label) is str else str(plain_label(label)))


def warn_of_case_twins(name: str, levels: Sequence[Any]) -> None:
    """Genotypes "Aa" and "aa" do differ, so labels that differ only in case are never merged."""
    text = [level for level in levels if isinstance(level, str)]
    keys = [unicodedata.normalize("NFKC", level).casefold().rstrip(".") for level in text]
    if len(set(keys)) == len(text):
        return
    spellings = defaultdict(list)
    for key, level in zip(keys, text, strict=True):
        spellings[key].append(level)
    twins = listing(tuple(found) for found in spellings.values() if len(found) > 1)
    warnings.warn(
        f"Column {name!r} has labels that differ only in case, width or a final full stop, "
        f"which count as different levels: {twins}. If they are one level, recode the column.",
        LabelWarning,
        stacklevel=2,
    )


def _loosely(key: str) -> str:
    digits = key[:-2] if _WHOLE_FLOAT.fullmatch(key) else key
    return digits.lstrip("0") or "0" if digits.isdigit() else digits


def _refuse_lost_zeros(keys: list[str], known: Mapping[str, int]) -> None:
    """A column read as numbers cannot say whether it meant "12" or "012"."""
    padded = {_loosely(key): key for key in known if key[:1] == "0" and key[1:].isdigit()}
    for key in (key for key in keys if key in padded and key in known):
        raise DataError(
            f"The number {key} could be the label {key!r} or {padded[key]!r}, and both exist. Read "
            "the identifiers with dtype=str."
        )


def match_labels(labels: Sequence[Any], among: Sequence[Any]) -> Ints:
    """The position of each label among others, or -1.

    "012" and "12.0" match 12 too, since that is what pandas makes of them in a numeric column, but
    only where that leaves no doubt.
    """
    position = {label_key(label): i for i, label in enumerate(among)}
    keys = [label_key(label) for label in labels]
    found = np.array([position.get(key, -1) for key in keys], np.intp)
    if any(type(label) is not str for label in labels):
        _refuse_lost_zeros(keys, position)
    if (found < 0).any():
        loose = {_loosely(key): i for key, i in position.items()}
        rivals = Counter(map(_loosely, position))
        spellings = Counter(map(_loosely, set(keys)))
        for i in np.flatnonzero(found < 0):
            key = _loosely(keys[i])
            if rivals[key] == spellings[key] == 1:
                found[i] = loose[key]
    return found


def as_list(given: Any) -> list[Any]:
    """An argument that names none, one or several things."""
    if given is None:
        return []
    if isinstance(given, str) or not isinstance(given, Iterable):
        return [given]
    return sorted(given, key=str) if isinstance(given, set | frozenset) else list(given)
