"""Tables of partial derivatives, and the chain rule on them.

A table maps a string of letters to the derivative in those variables: ``""`` is the
value, ``"ee"`` the second derivative in the linear predictor, ``"ek"`` the mixed one in the
predictor and the gamma variance. `key` puts the letters in order. A table of order r holds every
derivative of total order r or less that is at most of second order in the family's shapes.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, reduce
from itertools import combinations_with_replacement
from operator import mul

from sm_combined.arrays import Floats

Table = dict[str, Floats]


@cache
def key(letters: str) -> str:
    """The key of the derivative in these variables: any "e" first, and the rest in order."""
    return "".join(sorted(letters, key=lambda letter: (letter != "e", letter)))


@cache
def keys(order: int, symbols: str) -> tuple[str, ...]:
    """Every key of a table of this order, for a family whose parameters are ``symbols``."""
    return tuple(
        key("e" * in_eta + "".join(own))
        for degree in range(min(order, 2) + 1)
        for own in combinations_with_replacement(symbols, degree)
        for in_eta in range(order - degree + 1)
    )


def _partitions(letters: str) -> Iterator[list[str]]:
    if not letters:
        yield []
        return
    for rest in _partitions(letters[1:]):
        yield [letters[0], *rest]
        for i, part in enumerate(rest):
            yield [*rest[:i], letters[0] + part, *rest[i + 1 :]]


@cache
def counted_partitions(letters: str) -> Counter[tuple[str, ...]]:
    """The ways to split these letters into groups, and how often each occurs."""
    return Counter(tuple(sorted(parts)) for parts in _partitions(letters))


def compose(outer: Sequence[Floats], inner: Table) -> Table:
    """The table of g(f), from g, g', g'', ... at f and the table of f (Faa di Bruno)."""

    def term(parts: tuple[str, ...], count: int) -> Floats:
        product = reduce(mul, (inner[part] for part in parts), outer[len(parts)])
        return product if count == 1 else count * product

    table = {}
    for name in inner:
        first, *rest = (term(*item) for item in counted_partitions(name).items())
        table[name] = sum(rest, first)
    return table
