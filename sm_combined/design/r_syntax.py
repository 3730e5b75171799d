"""An expression with R's operators as a Python syntax tree, with R's precedence.

``^`` becomes ``**``. ``& | !`` become ``and or not``, which bind as loosely as R's operators do;
Python's own ``&`` would read ``x > 1 & z > 2`` as ``x > (1 & z) > 2``. ``%% %/% %in%`` and ``:``
bind tighter than ``*``, so they become calls around their operands.
"""

from __future__ import annotations

import ast
import keyword
from collections.abc import Iterator
from functools import lru_cache

from sm_combined.design.tokens import CLOSERS, Token, solid_tokens
from sm_combined.errors import FormulaError

_RENAMED = {"^": "**", "&": "and", "|": "or", "!": "not"}
#: The functions that stand for R's tight operators.
TIGHT_OPERATORS = {"%%": "_modulo", "%/%": "_quotient", "%in%": "_is_in", ":": "_sequence"}
_REFUSED = {
    "&&": "'&&' is for single values. Write '&'.",
    "||": "'||' is for single values. Write '|'.",
    "$": "'$' is not supported. Put the column in the data, and write its name alone.",
    "%*%": "'%*%' is not supported. Compute the column before the fit.",
    "%o%": "'%o%' is not supported. Compute the column before the fit.",
    "%x%": "'%x%' is not supported. Compute the column before the fit.",
}
_LOOSE_MARKS = {"*", "/", "//", "%", "@", "<", ">", "<=", ">=", "==", "!=", "=", ","}
_VALUE_KEYWORDS = {"True", "False", "None"}


def _word(token: Token, following: str) -> str:
    """A token as Python spells it."""
    if token.kind == "number":
        return token.text.removesuffix("L")
    if token.kind != "name":
        return _RENAMED.get(token.text, token.text)
    name = token.text.rpartition("::")[2]
    is_dotted_r_name = name.startswith(("as.", "is.")) or following == "="
    return name.replace(".", "_") if is_dotted_r_name else name


def _with_calls(words: list[str]) -> str:
    """Operands joined by tight operators, which associate to the left, ``:`` first."""
    for marks in (("%%", "%/%", "%in%"), (":",)):
        if found := [i for i, word in enumerate(words) if word in marks]:
            at = found[-1]
            operands = f"{_with_calls(words[:at])}, {_with_calls(words[at + 1 :])}"
            return f"{TIGHT_OPERATORS[words[at]]}({operands})"
    return " ".join(words)


def _ends_operand(word: str, run: list[str]) -> bool:
    """Whether this word is an operator that binds more loosely than ``%%``."""
    if word in ("+", "-"):  # a sign binds more tightly, and a sum less so
        return bool(run) and run[-1] not in ("+", "-", "**", *TIGHT_OPERATORS)
    return word in _LOOSE_MARKS or (keyword.iskeyword(word) and word not in _VALUE_KEYWORDS)


def _translate(words: Iterator[str], opener: str = "(") -> str:
    """The words up to the bracket that closes ``opener``."""
    done: list[str] = []
    run: list[str] = []
    for word in words:
        if word in CLOSERS.values():
            break
        is_slice = word == ":" and opener != "("
        if word in CLOSERS:
            run.append(word + _translate(words, word) + CLOSERS[word])
        elif is_slice or _ends_operand(word, run):
            done += [_with_calls(run), word]
            run = []
        else:
            run.append(word)
    return " ".join([*done, _with_calls(run)])


def without_braces(text: str) -> str:
    """``x + 1`` for ``{x + 1}``, which formulaic and R both read as arithmetic."""
    return text[1:-1].strip() if text.startswith("{") and text.endswith("}") else text


@lru_cache(maxsize=1024)
def parse(text: str, as_python: bool = False) -> ast.expr:
    """The tree of an expression. ``as_python`` leaves the operators their meaning in Python."""
    code = without_braces(text)
    if not as_python:
        tokens = solid_tokens(code)
        for token in tokens:
            if token.text in _REFUSED:
                raise FormulaError(f"In {text!r}, {_REFUSED[token.text]}")
        following = [token.text for token in tokens[1:]] + [""]
        code = _translate(map(_word, tokens, following))
    try:
        return ast.parse(code.strip(), mode="eval").body
    except (SyntaxError, ValueError) as error:
        raise FormulaError(f"Cannot read {text!r}: {getattr(error, 'msg', error)}.") from None


def canonical(text: str) -> str:
    """A spelling that all ways to write one expression share."""
    return text if text.isidentifier() else ast.unparse(parse(text))


def is_python(text: str) -> bool:
    """Whether Python could read the text, and so an engine can spell it in its own way."""
    if any(token.text in ("^", "%in%") for token in solid_tokens(text)):
        return False
    try:
        parse(text, as_python=True)
    except FormulaError:
        return False
    return True
