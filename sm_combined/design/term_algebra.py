"""The terms that the right side of a formula stands for, by R's rules (Wilkinson and Rogers).

From the loosest to the tightest, the operators are ``+ -``, ``* /``, ``%in%``, ``:`` and ``^``,
which may be written ``**``. Where R would quietly ignore what looks like arithmetic, as in
``x^2``, the formula is refused.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from sm_combined.design.formula import signed_terms
from sm_combined.design.r_syntax import canonical
from sm_combined.design.tokens import bracketed, solid_tokens, split_at
from sm_combined.errors import FormulaError

#: The variables that are crossed, each as it was first written.
Term = tuple[str, ...]

# Crossing doubles the terms with each variable, and the engines take minutes over more than this.
_MOST_TERMS = 2048
# These bind more loosely than any operator between terms, so R reads all around them as arithmetic.
_CONDITION_MARKS = ("<", "<=", ">", ">=", "==", "!=", "&", "!")


class Terms(NamedTuple):
    """Terms in the order of the formula, and what it says of the intercept, if anything."""

    terms: tuple[Term, ...]
    intercept: bool | None = None


def _distinct(terms: Iterable[Term], text: str) -> tuple[Term, ...]:
    found: dict[frozenset[str], Term] = {}
    for term in terms:
        found.setdefault(frozenset(term), tuple(dict.fromkeys(term)))
        if len(found) > _MOST_TERMS:
            raise FormulaError(
                f"{text!r} stands for over {_MOST_TERMS} terms. For the main effects and their "
                "pairs, write (a + b + c)^2."
            )
    return tuple(found.values())


def _not_arithmetic(text: str, reason: str) -> FormulaError:
    product = "*".join(piece for _, piece in split_at(text, ":"))
    return FormulaError(f"In {text!r}, {reason}. For arithmetic, write I({product}).")


def _is_condition(text: str) -> bool:
    return len(split_at(text, *_CONDITION_MARKS)) > 1


class _Reader:
    """Reads one formula. ``x+1`` and ``x + 1`` within it are one variable."""

    def __init__(self) -> None:
        self._spellings: dict[str, str] = {}

    def sum(self, text: str) -> Terms:
        terms: tuple[Term, ...] = ()
        intercept = None
        for sign, piece in signed_terms(text):
            part = self._product(piece, text)
            if part.intercept is not None:
                intercept = part.intercept != (sign == "-")
            if sign != "-":
                terms = _distinct(terms + part.terms, text)
                continue
            removed = set(map(frozenset, part.terms))
            kept = tuple(term for term in terms if frozenset(term) not in removed)
            if removed and len(kept) == len(terms):
                raise FormulaError(
                    f"In {text!r}, '-' removes terms, and {piece!r} is not among those before it. "
                    "Leave it out, or for a difference write I(a - b)."
                )
            terms = kept
        return Terms(terms, intercept)

    def _product(self, text: str, whole: str) -> Terms:
        """Everything tighter than a sum. ``whole`` is the text to blame for a stray number."""
        for marks in (("*", "/"), ("%in%",), (":",)):
            (_, first), *others = split_at(text, *marks)
            if not others:
                continue
            left = self._product(first, text)
            for mark, piece in others:
                left = self._combine(left, mark, self._product(piece, text), text)
            return left
        (_, base), *exponents = split_at(text, "^", "**")
        if exponents:
            return self._power(base, [piece for _, piece in exponents], text)
        if (inside := bracketed(text)) is not None:
            return self.named(inside) if _is_condition(inside) else self.sum(inside)
        return self._variable(text, whole)

    @staticmethod
    def _combine(left: Terms, mark: str, right: Terms, text: str) -> Terms:
        if not left.terms or not right.terms:
            raise _not_arithmetic(text, f"{mark!r} crosses terms, and a number is not a term")
        if len(left.terms) == 1 and left.terms == right.terms:
            raise _not_arithmetic(text, "a term crossed with itself is only that term")
        intercept = left.intercept if right.intercept is None else right.intercept
        if intercept is not None and mark in (":", "%in%"):
            raise FormulaError(
                f"In {text!r}, R and patsy differ on what a 0 or 1 means. Write the terms out, as "
                "in f + f:x."
            )
        pairs = (a + b for a in left.terms for b in right.terms)
        terms: Iterable[Term]
        if mark == ":":
            terms = pairs
        elif mark == "*":
            terms = chain(left.terms, right.terms, pairs)
        elif mark == "/":
            terms = chain(left.terms, (sum(left.terms, ()) + term for term in right.terms))
        else:
            terms = (term + sum(right.terms, ()) for term in left.terms)
        return Terms(_distinct(terms, text), intercept)

    def _power(self, base: str, exponents: list[str], text: str) -> Terms:
        crossed = self._product(base, text)
        order = bracketed(exponents[0]) or exponents[0]
        if len(crossed.terms) < 2 or len(exponents) > 1 or not order.isdecimal() or not int(order):
            raise _not_arithmetic(
                text,
                "a power only crosses several terms, as (a + b + c)^2 does, and raises nothing",
            )
        terms = crossed.terms
        for _ in range(1, min(int(order), len(crossed.terms))):
            terms = _distinct(chain(terms, (a + b for a in crossed.terms for b in terms)), text)
        return Terms(terms, crossed.intercept)

    def _variable(self, text: str, whole: str) -> Terms:
        if text in ("0", "1"):
            return Terms((), text == "1")
        if not text:
            raise FormulaError(f"A term is missing in {whole!r}.")
        if text == ".":
            raise FormulaError("'.' for all other columns is not supported. Name the terms.")
        outer = [token for token in solid_tokens(text) if token.depth == 0]
        if outer[0].kind == "number" or outer[0].text in ("-", "+"):
            raise _not_arithmetic(whole, f"{text} is not a term")
        if outer[0].kind == "string":
            raise FormulaError(f"{text} is text. Write a column's name bare, or in backticks.")
        for token in outer:
            if token.kind == "mark" and token.text not in "()[]{}.$":
                raise _not_arithmetic(text, f"{token.text!r} does not combine terms")
        return self.named(text)

    def named(self, text: str) -> Terms:
        """The term of one variable."""
        return Terms(((self._spellings.setdefault(canonical(text), text),),))


@lru_cache(maxsize=256)
def expand(text: str) -> Terms:
    """The terms of a right side without bars. There is an intercept unless it says otherwise."""
    is_one_condition = _is_condition(text) and len(split_at(text, *"+-*/:")) == 1
    terms, intercept = _Reader().named(text) if is_one_condition else _Reader().sum(text)
    return Terms(terms, intercept is not False)
