"""Tell a code for unknown parents, or for a group of them, from a parent who has no row.

Taken for an individual, such a code would make relatives of all its offspring. Nothing here
changes how a pedigree is read: a suspect label is refused, and the user says which it is.
"""

import re
from typing import Any

import numpy as np

from sm_combined.arrays import Bools, Ints
from sm_combined.labels import label_key

_WORDS = re.compile(
    r"""
    [\W_]+ | x{2,} | 0+[.,]0+
    | \#? n [./]? [adkr] \.? | nan | <na> | nil | null | none | miss(ing)? | blank | empty
    | (not|no|un) [ _-]? (known|recorded|available|determined|identified|data|record|sire|dam)
    | ((sire|dam|[sdmf]) [ _-])? (unk|ukn|unkn|unknown|upg) ([ _.-].* | \d+ | sire | dam)?
    | (missing|metafounder|genetic [ _]? group) ([ _.-].* | \d+)?
    | (phantom|group) ([_.-].* | [ ]? (\d+|sire|dam|parent|group) .*)
    | inconnue? | desconocid[oa] | desconhecid[oa] | unbekannt | onbekend | sconosciut[oa]
    | op | open ([ _-]? pollinated)? | self(ed)?
    """,
    re.IGNORECASE | re.VERBOSE,
)
# Spellings that individuals have too, so that they count only along with the label's use.
_PLACEHOLDERS = re.compile(
    r"""
    [a-z]* [ _-]? (0{3,} | 9{3,} \d?) | (?P<digit>\d) (?P=digit){2,}
    | u+ | x | z+ | (g|gg|pg) [ _-]? \d{1,2} | phantom | group | base | founder
    """,
    re.IGNORECASE | re.VERBOSE,
)
# The one plant from which a whole population descends, by selfing.
_FIRST_GENERATION = re.compile(r"(.*[ _-])?(F1|S0)([ _-].*)?", re.IGNORECASE)
_NEGATIVE = re.compile(r"-\d+(\.0)?")
_NINES = re.compile(r"9{2,}")
# A code stands out if it is this many spacings of the other numbers away from them, or if it is
# used this many times as often as any other label.
_FAR = 10
_OUTSIZED = 3
# Fewer selfed offspring than this are too few to be the founders of a population.
_FEWEST_FOUNDERS = 3
# A pedigree lists its parents if it has this many with a row for each one without.
_LISTED_PER_UNLISTED = 3
# Numbers of offspring alone make a label suspect only where nearly all parents have rows. With
# fewer than this for each one without, a cross of a few named lines would look the same.
_NEARLY_ALL_LISTED = 10


def is_code_word(key: str) -> bool:
    """Whether a label says in words or punctuation that there is no known individual."""
    return bool(_WORDS.fullmatch(key))


def is_negative(key: str) -> bool:
    """Whether a label is a negative whole number, as codes for genetic groups are."""
    return bool(_NEGATIVE.fullmatch(key))


def is_stray_nines(keys: list[str], uses: Ints, at: int) -> bool:
    """Whether a label is 99, 999 and so on, and stands out from the others in its value or use."""
    if not _NINES.fullmatch(keys[at]):
        return False
    nines = int(keys[at])
    others = {int(key) for key in keys if key.isdecimal()} - {nines}
    if not others:
        return True
    distance = min(abs(other - nines) for other in others)
    mean_spacing = (max(others) - min(others) + 1) / len(others)
    return distance > _FAR * mean_spacing or (distance > 1 and is_outsized(uses, at))


def is_outsized(uses: Ints, at: int) -> bool:
    """Whether one label is used far more often than any other."""
    return bool(uses[at] > _OUTSIZED * np.delete(uses, at).max(initial=0))


def _spelled_as_codes(keys: list[str], parents: Ints, has_row: Bools) -> list[int]:
    uses = np.bincount(parents[parents >= 0], minlength=len(keys))
    # A label that is used once makes no relatives, whatever it means.
    shared = np.flatnonzero(~has_row & (uses > 1)).tolist()
    negatives = [i for i in shared if is_negative(keys[i])]
    if negatives and any(is_negative(keys[i]) for i in np.flatnonzero(has_row)):
        negatives = []
    uses[has_row] = 0  # a real parent may be as popular as any code
    return negatives + [
        i
        for i in shared
        if is_code_word(keys[i])
        or is_stray_nines(keys, uses, i)
        or (keys[i] == "0" and (parents == i).any(axis=0).all())
    ]


def _lists_its_parents(used: Ints, has_row: Bools) -> bool:
    return has_row[used].sum() >= _LISTED_PER_UNLISTED * (~has_row[used]).sum()


def _selfed_in_place_of_founders(parents: Ints, has_row: Bools) -> list[int]:
    """Both parents of the first generation, in a population that is otherwise crossed."""
    sires, dams = parents[has_row].T
    if ((sires < 0) & (dams < 0)).any():
        return []
    is_selfed = sires == dams
    is_later = (sires >= 0) & has_row[sires]
    if not is_later.any() or is_selfed[is_later].mean() > 0.5:  # inbred lines
        return []
    selfings = np.bincount(sires[is_selfed & ~is_later], minlength=has_row.size)
    if not _lists_its_parents(np.unique(parents[parents >= 0]), has_row):
        return []
    return np.flatnonzero(selfings >= _FEWEST_FOUNDERS).tolist()


def _text_in_place_of_gaps(keys: list[str], parents: Ints, has_row: Bools) -> list[int]:
    """Among numbered individuals, the few texts in which every line of sires, or of dams, ends."""
    if not all(keys[i].isdecimal() for i in np.flatnonzero(has_row)):
        return []
    sires, dams = parents[has_row].T
    if _is_mostly_selfed(parents[has_row]):  # inbred lines
        return []
    found = []
    for column in (sires, dams):
        if (column < 0).any():
            continue
        used, uses = np.unique(column, return_counts=True)
        is_text = not any(keys[i].isdecimal() for i in used[~has_row[used]])
        if is_text and _lists_its_parents(used, has_row):
            found += used[~has_row[used] & (uses > 1)].tolist()
    return found


def _is_mostly_selfed(parents: Ints) -> bool:
    sires, dams = parents.T
    return bool(((sires == dams) & (sires >= 0)).mean() > 0.5)


def _has_unrecorded_mates(label: int, column: Ints, mates: Ints, has_row: Bools) -> bool:
    """Whether a parent's offspring lack their other parent far more often than the rest do.

    A code stands in the rows of founders, whose other parent is unknown too.
    """
    is_unrecorded = (mates < 0) | ~has_row[mates]
    own = is_unrecorded[column == label]
    others = is_unrecorded[(column >= 0) & has_row[column]]
    return bool(own.sum() >= _FEWEST_FOUNDERS and own.mean() > _OUTSIZED * others.mean())


def _codes_by_use(keys: list[str], column: Ints, mates: Ints, has_row: Bools) -> list[int]:
    """The sires, or the dams, that lack a row where the others have one, and are used as codes are.

    ``column`` and ``mates``, of shape (rows,), hold the positions of that parent and of the other.
    """
    offspring = np.bincount(column[column >= 0], minlength=has_row.size)
    n_listed = np.count_nonzero(offspring[has_row])
    unlisted = np.flatnonzero(~has_row & (offspring > 0)).tolist()
    if n_listed < _LISTED_PER_UNLISTED * len(unlisted):
        return []
    shared = [i for i in unlisted if offspring[i] > 1]
    placeholders = [i for i in shared if _PLACEHOLDERS.fullmatch(keys[i])]
    has_gaps = (column < 0).any()
    if not has_gaps and placeholders == shared:
        return placeholders
    largest_family = offspring[has_row].max(initial=0)
    outsized = [i for i in shared if offspring[i] > _OUTSIZED * largest_family]
    found = [i for i in outsized if i in placeholders]
    if n_listed >= _NEARLY_ALL_LISTED * len(unlisted):
        found += [
            i for i in outsized if not has_gaps or _has_unrecorded_mates(i, column, mates, has_row)
        ]
    return found


def _used_as_codes(keys: list[str], parents: Ints, has_row: Bools) -> list[int]:
    if _is_mostly_selfed(parents[has_row]):  # inbred lines, which all descend from a few plants
        return []
    sires, dams = parents[has_row].T
    return _codes_by_use(keys, sires, dams, has_row) + _codes_by_use(keys, dams, sires, has_row)


def suspected_codes(labels: list[Any], parents: Ints, has_row: Bools) -> list[Any]:
    """The parents without a row that are probably no individuals.

    Parameters
    ----------
    labels : list
        The individuals.
    parents : ndarray of shape (len(labels), 2)
        The positions of each one's sire and dam, and -1 where unknown.
    has_row : ndarray of bool
        Which have a row of their own, and so are individuals beyond doubt.

    Returns
    -------
    list
        Labels that are spelled as codes are, or that stand where a pedigree has its gaps.
    """
    if has_row.all():
        return []
    keys = list(map(label_key, labels))
    found = {
        *_spelled_as_codes(keys, parents, has_row),
        *_selfed_in_place_of_founders(parents, has_row),
        *_text_in_place_of_gaps(keys, parents, has_row),
        *_used_as_codes(keys, parents, has_row),
    }
    return [labels[i] for i in sorted(found) if not _FIRST_GENERATION.fullmatch(keys[i])]
