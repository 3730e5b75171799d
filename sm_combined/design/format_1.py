"""The rules by which formulas were read when fits were saved in format 1.

Loading builds a model again, so it must read the formula as it was read at the time:

- Operators between terms were the engine's, so ``x + x**2`` was ``x``.
- Operators within a term were Python's, and patsy's ``scale()`` divided by n.
- formulaic took a condition for a number.
- ``ar1`` and ``sad`` closed up occasions without a record.
- A level of a dispersion or an inflation was named after its first row.

No rewriting of the formula keeps both its meaning and the names of its parameters. So a mark among
the formula's outside names selects these rules. It is saved with those names, and so stays with the
fit when that is saved again or sent to a worker.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from sm_combined.design.engines import engine_names
from sm_combined.design.r_syntax import without_braces
from sm_combined.design.tokens import bracketed, split_at

#: The outside name that selects the old rules. Its value lists the saved parameters.
OLD_RULES = "_format_1_parameters"


def with_old_rules(inputs: dict[str, Any], parameters: Sequence[str] = ()) -> dict[str, Any]:
    """The constructor's arguments from a file of format 1, marked to be read as they were then.

    Parameters
    ----------
    inputs : dict
        The saved arguments, unpacked. Those of a model without a formula are returned unchanged.
    parameters : sequence of str
        The names of the saved parameters, if the file holds a fit.

    Returns
    -------
    dict
    """
    if "formula" not in inputs:
        return inputs
    # As a tuple, since a list with one item for each row would be taken for a column.
    return inputs | {"eval_env": {**inputs["eval_env"], OLD_RULES: tuple(parameters)}}


def has_old_rules(context: Mapping[str, Any]) -> bool:
    """Whether a formula with these outside names comes from a file of format 1."""
    return OLD_RULES in context


def was_linked(context: Mapping[str, Any], what: str, columns: Sequence[str]) -> bool:
    """Whether the saved fit has a coefficient for each column of a dispersion or an inflation.

    Rounding could then hide that the columns amount to a value for each level.
    """
    link = "logit" if what == "inflation" else "log"
    matches = (re.fullmatch(rf"{link}_\w+\((.*)\)", name) for name in context.get(OLD_RULES, ()))
    return {match[1] for match in matches if match}.issuperset(columns)


@cache
def old_names(engine: str) -> dict[str, Any]:
    """The functions that come before R's. ``C`` and ``I`` have not changed."""
    names = {name: f for name, f in engine_names(engine).items() if name not in ("C", "I", "Q")}
    python = {function.__name__: function for function in (abs, round, min, max, sum, range)}
    return {**names, **python, "log": np.log, "exp": np.exp, "sqrt": np.sqrt}


def replace_variables(text: str, replacement: Callable[[str], str]) -> str:
    """The terms with each variable replaced, and the operators left for the engine to read."""
    pieces = []
    for mark, piece in split_at(text, "+", "-", "*", "/", ":", "**", "^", "%in%"):
        # statsmodels read formulaic's braces as brackets around terms.
        inside = without_braces(piece) if piece.startswith("{") else bracketed(piece)
        if inside is not None:
            piece = f"({replace_variables(inside, replacement)})"
        elif piece and not piece[0].isdigit():
            piece = replacement(piece)
        pieces += [mark, piece]
    return " ".join(pieces).strip()
