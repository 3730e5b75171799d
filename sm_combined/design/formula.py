"""Split an lme4-style formula into bar-free pieces that a formula engine can take.

Only brackets, quotes and the operators between terms are interpreted here. No data is touched.
"""

from __future__ import annotations

import json
import keyword
import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from sm_combined.errors import FormulaError
from sm_combined.labels import clean_text

_STRING = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
_TOKEN = re.compile(
    rf"""(?P<quoted>Q\(\s*{_STRING}\s*\)|`[^`]*`)
    |(?P<string>{_STRING})
    |(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)
    |(?P<name>[^\W\d]\w*(?:\.\w+)*)
    |(?P<space>\s+)
    |(?P<mark>\|\||[=!<>]=|\*\*|.)""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_BAR_HELP = "Write a random term in brackets of its own and add it: y ~ x + (1 + x|group)."
#: The covariance structures over time, with their options and defaults.
STRUCTURES: dict[str, dict[str, Any]] = {
    "us": {},
    "ar1": {"heterogeneous": False},
    "rr": {"degree": 2},
    "sad": {"order": 1, "degree": 2},
    "cp": {"degree": 1, "stationary": True},
}

#: How a formula uses a variable: bare or in arithmetic, inside ``C()``, or compared to a label.
Role = Literal["value", "factor", "label"]


class _Token(NamedTuple):
    kind: str
    text: str
    depth: int  # brackets around it, not counting itself


@dataclass(frozen=True)
class Structure:
    """The covariance over the column ``time`` that a term like ``sad(t|g, order=2)`` asks for."""

    kind: str
    time: str
    grouping: str
    degree: int = 0
    order: int = 0
    stationary: bool = True
    heterogeneous: bool = False

    @property
    def label(self) -> str:
        """A short name, such as ``SAD(2)``."""
        if self.kind == "ar1":
            return "ARH(1)" if self.heterogeneous else "AR(1)"
        details = {
            "us": "",
            "rr": f"({self.degree})",
            "sad": f"({self.order}{f', degree {self.degree}' * (self.degree != 2)})",
            "cp": f"({self.degree}{', non-stationary' * (not self.stationary)})",
        }
        return self.kind.upper() + details[self.kind]

    def __str__(self) -> str:
        return f"{self.kind}({self.time}|{self.grouping})"


@dataclass(frozen=True)
class Bar:
    """One ``(effects | grouping)``; ``grouping`` holds the columns that are crossed."""

    effects: str
    grouping: tuple[str, ...]
    independent: bool = False
    structure: Structure | None = None


@dataclass(frozen=True)
class Formula:
    """The pieces of a formula. Awkward column names are written ``Q("...")`` in them."""

    response: str
    fixed: str
    offsets: tuple[str, ...]
    bars: tuple[Bar, ...]
    submodels: dict[str, str] = field(default_factory=dict)  # for dispersion and inflation


@lru_cache(maxsize=1024)
def _tokens(text: str) -> tuple[_Token, ...]:
    tokens: list[_Token] = []
    expected: list[str] = []
    for match in _TOKEN.finditer(text):
        kind, piece = str(match.lastgroup), match.group()
        if kind == "mark" and piece in "\"'`":
            raise FormulaError(f"The quote {piece} in {text!r} is never closed.")
        if piece in _CLOSERS.values() and (not expected or expected.pop() != piece):
            raise FormulaError(f"The bracket {piece!r} in {text!r} closes nothing.")
        tokens.append(_Token(kind, " " if kind == "space" else piece, len(expected)))
        if piece in _CLOSERS:
            expected.append(_CLOSERS[piece])
    if expected:
        raise FormulaError(f"A closing {expected[-1]!r} is missing from {text!r}.")
    return tuple(tokens)


def _solid(text: str) -> list[_Token]:
    return [token for token in _tokens(text) if token.kind != "space"]


def _split(text: str, *marks: str) -> list[tuple[str, str]]:
    """Cut at the marks outside all brackets, into (mark before, piece) pairs."""
    pieces = [("", "")]
    for token in _tokens(text):
        if token.depth == 0 and token.text in marks:
            pieces.append((token.text, ""))
        else:
            pieces[-1] = (pieces[-1][0], pieces[-1][1] + token.text)
    return [(mark, piece.strip()) for mark, piece in pieces]


def _inside(text: str, function: str = "") -> str | None:
    """What is between the brackets, if the whole text is ``function(...)``."""
    outer = [token.text for token in _solid(text) if token.depth == 0]
    if outer != [*([function] if function else []), "(", ")"]:
        return None
    return text[text.index("(") + 1 : text.rindex(")")].strip()


def quote(name: str) -> str:
    """The column name as a formula must spell it."""
    # Python would read the micro sign, say, as another letter.
    if (
        name.isidentifier()
        and not keyword.iskeyword(name)
        and unicodedata.is_normalized("NFKC", name)
    ):
        return name
    return f"Q({json.dumps(name, ensure_ascii=False)})"


def _text_of(literal: str) -> str:
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), literal[1:-1])


def _unquote(token: _Token) -> str:
    if token.kind != "quoted":
        return token.text
    return token.text[1:-1] if token.text.startswith("`") else _text_of(token.text[2:-1].strip())


def as_written(text: str) -> str:
    """An expression for people to read: without the quotes around awkward names."""
    return "".join(map(_unquote, _tokens(text)))


def _quote_awkward_names(text: str, columns: Collection[object]) -> str:
    """Also clean the labels that the text names, as those of the data are cleaned."""
    pieces: list[str] = []
    for token in _tokens(text):
        if (
            token.text.startswith("`")
            or (token.kind == "name" and token.text in columns)
            or (token.kind == "quoted" and "\n" in token.text)
        ):
            pieces.append(quote(_unquote(token)))
        elif token.kind == "string" and not re.search(r"\.\w+\( ?$", "".join(pieces[-4:])):
            label = _text_of(token.text)
            pieces.append(token.text if clean_text(label) == label else repr(clean_text(label)))
        else:
            pieces.append(token.text)
    return "".join(pieces)


def _refuse_stray_bars(term: str) -> None:
    """A bar is bitwise-or only inside ``I()``, ``C()``, braces or a NumPy call."""
    is_code: list[bool] = []
    previous = ""
    for token in _solid(term):
        del is_code[token.depth :]
        if token.text in _CLOSERS:
            is_code.append(token.text == "{" or previous in ("I", "C") or previous[:3] == "np.")
        elif token.text in ("|", "||") and not any(is_code):
            raise FormulaError(f"The bar in {term!r} is misplaced. {_BAR_HELP}")
        previous = token.text


def _groupings(text: str, term: str) -> Iterator[tuple[str, ...]]:
    """``a/b`` is ``a`` and ``a:b``."""
    names: list[str] = []
    for _, level in _split(text, "/"):
        for _, factor in _split(_inside(level) or level, ":"):
            tokens = _solid(_inside(factor, "C") or factor)
            if len(tokens) != 1 or tokens[0].kind not in ("name", "quoted"):
                raise FormulaError(
                    f"In {term!r}, the part after the bar must be a column name, or names joined "
                    "by ':' or '/'. Put backticks around a name with spaces."
                )
            names.append(_unquote(tokens[0]))
        yield tuple(dict.fromkeys(names))


def _options(kind: str, arguments: list[str], term: str) -> dict[str, Any]:
    """A structure's options, given in order or by name."""
    options = dict(STRUCTURES[kind])
    for position, argument in enumerate(arguments):
        *named, text = (side for _, side in _split(argument, "="))
        name = "=".join(named) or [*options, ""][min(position, len(options))]
        if name not in options:
            takes = " and ".join(f"{option}=" for option in options) or "no options"
            raise FormulaError(
                f"In {term!r}, {argument!r} is not understood: {kind} takes {takes}."
            )
        least, is_flag = int(name == "order"), isinstance(options[name], bool)
        if is_flag and text.lower() in ("true", "false"):
            options[name] = text.lower() == "true"
        elif not is_flag and text.isdecimal() and int(text) >= least:
            options[name] = int(text)
        else:
            need = "True or False" if is_flag else f"written as a whole number from {least} up"
            raise FormulaError(f"In {term!r}, {name} must be {need}, not {text!r}.")
    return options


def _structured_bars(kind: str, inside: str, term: str) -> list[Bar] | None:
    """The terms of ``kind(time|grouping, options)``; None if it is some other function."""
    first, *arguments = (piece for _, piece in _split(inside, ","))
    sides = _split(first, "|", "||")
    if len(sides) == 1:
        return None
    tokens = _solid(_inside(sides[0][1], "C") or sides[0][1])
    is_column = len(tokens) == 1 and tokens[0].kind in ("name", "quoted")
    if len(sides) > 2 or sides[1][0] != "|" or not is_column:
        raise FormulaError(
            f"{term!r} needs the name of one column, one bar and a grouping, as in "
            f"{kind}(day|animal). Compute a transformed time before the fit."
        )
    options, time = _options(kind, arguments, term), _unquote(tokens[0])
    return [
        Bar(sides[0][1], names, structure=Structure(kind, time, ":".join(names), **options))
        for names in _groupings(sides[1][1], term)
    ]


def _bars(term: str) -> list[Bar] | None:
    """The random terms that this term stands for; None if it is not one."""
    kind = term.partition("(")[0].strip()
    if kind in STRUCTURES and (inside := _inside(term, kind)):
        return _structured_bars(kind, inside, term)
    sides = _split(_inside(term) or "", "|", "||")
    if len(sides) == 1:
        return None
    if len(sides) > 2 or not all(side for _, side in sides):
        raise FormulaError(
            f"{term!r} needs effects, one bar and a grouping, as in (1|group) or (1 + x||group)."
        )
    (_, effects), (mark, grouping) = sides
    _refuse_stray_bars(effects)
    return [Bar(effects, names, mark == "||") for names in _groupings(grouping, term)]


def split_formula(text: str, columns: Collection[object] = ()) -> Formula:
    """Take a formula apart. Names in ``columns`` may have dots or be Python keywords."""
    sides = _split(_quote_awkward_names(text, columns), "~")
    if len(sides) != 2 or not all(side for _, side in sides):
        raise FormulaError(
            f"{text!r} needs a response, one '~' and terms, as in 'y ~ 1 + (1|group)'."
        )
    (_, response), (_, right) = sides
    fixed, offsets, bars = [], [], []
    for position, (sign, term) in enumerate(_split(right, "+", "-")):
        if not term and position == 0:
            continue
        if not term:
            raise FormulaError(f"A term is missing after a {sign!r} in {text!r}.")
        if term == ".":
            raise FormulaError("'.' for all other columns is not supported. Name the terms.")
        offset, random = _inside(term, "offset"), _bars(term)
        if sign == "-" and (offset or random):
            raise FormulaError(f"{term!r} cannot be subtracted. Add it with '+', or leave it out.")
        if offset:
            offsets.append(offset)
        elif random:
            bars += random
        else:
            _refuse_stray_bars(term)
            if re.search(r"(?<![\w.])offset\s*\(", term):
                raise FormulaError(f"In {term!r}, offset(...) must be a whole term, and not empty.")
            fixed.append(f"{sign or '+'} {term}")
    return Formula(response, " ".join(fixed).removeprefix("+ ") or "1", tuple(offsets), tuple(bars))


def right_side(text: Any, what: str, columns: Collection[object]) -> str:
    """The terms of a one-sided formula such as ``"~ site"``."""
    if not isinstance(text, str):
        raise TypeError(f"With a formula, {what} must be one too, such as '~ site'.")
    *before, (_, terms) = _split(_quote_awkward_names(text, columns), "~")
    if not terms or any(side for _, side in before):
        raise FormulaError(f"{what} takes a formula without a response, such as '~ site'.")
    try:
        _refuse_stray_bars(terms)
    except FormulaError:
        raise FormulaError(f"The {what} formula takes no random terms: {terms!r}.") from None
    return terms


def factors_of(term: str) -> frozenset[str]:
    """The parts of an interaction."""
    return frozenset(piece for _, piece in _split(term, ":"))


def call_arguments(text: str, function: str) -> tuple[list[str], dict[str, str]] | None:
    """The positional and named arguments as text, if the whole text is ``function(...)``."""
    inside = _inside(text, function)
    if inside is None:
        return None
    arguments = [[side for _, side in _split(piece, "=")] for _, piece in _split(inside, ",")]
    positional = [sides[0] for sides in arguments if len(sides) == 1]
    return positional, {sides[0]: "=".join(sides[1:]) for sides in arguments if len(sides) > 1}


def names_in(text: str) -> Iterator[tuple[str, Role | None]]:
    """Each name in an expression with its role, which is None for a function or a module."""
    tokens = _solid(text)
    around = ["", "", *(token.text for token in tokens), "", ""]
    for i, token in enumerate(tokens):
        before, after = around[i : i + 2], around[i + 3]
        if token.kind not in ("name", "quoted") or after == "=" or before[1] == ".":
            continue
        name = _unquote(token)
        if token.kind == "name" and keyword.iskeyword(name):
            continue
        if token.kind == "name" and "." in name:
            yield name.split(".")[0], "label" if after == "(" else "value"
        elif after == "(":
            yield name, None
        elif before == ["C", "("] and after in (",", ")"):
            yield name, "factor"
        elif {before[1], after} & {"==", "!="}:
            yield name, "label"
        else:
            yield name, "value"
