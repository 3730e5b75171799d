"""From the names that a user gives random terms to their positions in the design."""

from __future__ import annotations

from collections.abc import Sequence

from sm_combined.errors import NotEstimableError, listing
from sm_combined.estimation.fit import Fit


def all_terms(fit: Fit) -> tuple[int, ...]:
    """The position of every random term."""
    return tuple(range(len(fit.design.terms)))


def term_position(fit: Fit, name: str | None, wanted: str) -> int:
    """The position of this term, or of the only one. An error says that ``wanted`` is lacking."""
    names = [term.name for term in fit.design.terms]
    if not names:
        raise NotEstimableError(f"A model without a random term has no {wanted}. Add (1|group).")
    if name is None:
        if len(names) > 1:
            raise ValueError(
                f"The model has the random terms {listing(names)}. Name one, as in "
                f"blups({names[0]!r}) or variance_components[{names[0]!r}]."
            )
        return 0
    if name in names:
        return names.index(name)
    for position, candidate in enumerate(names):
        if set(candidate.split(":")) == set(str(name).split(":")):  # lme4 writes a/b as b:a
            return position
    raise ValueError(f"There is no random term {name!r}. The model has {listing(names)}.")


def term_positions(fit: Fit, names: str | Sequence[str], wanted: str) -> tuple[int, ...]:
    """The positions of one or several terms, in order and each once."""
    listed = [names] if isinstance(names, str) else names
    return tuple(sorted({term_position(fit, name, wanted) for name in listed}))
