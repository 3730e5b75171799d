"""Forward differentiation, so that a family can give its log-density as a plain formula.

A jet is a value together with its partial derivatives. Arithmetic on jets applies Leibniz's rule,
and a function of one applies Faa di Bruno's, so the derivatives are exact to rounding.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from itertools import product
from math import prod
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from scipy import special

from sm_combined.families.derivatives import counted_partitions
from sm_combined.families.links import log_normal_cdf


def _power(x: Any, exponent: float, n: int) -> Any:
    """The n-th derivative of ``x ** exponent``."""
    multiple = prod(exponent - j for j in range(n))
    return multiple * np.power(x, float(exponent - n)) if multiple else 0.0


#: For each function that a formula may use, its n-th derivative at x.
_DERIVATIVES: dict[Any, Callable[[Any, int], Any]] = {
    np.exp: lambda x, n: np.exp(x),
    np.expm1: lambda x, n: np.exp(x) if n else np.expm1(x),
    np.log: lambda x, n: _power(x, -1, n - 1) if n else np.log(x),
    np.log1p: lambda x, n: _power(1 + x, -1, n - 1) if n else np.log1p(x),
    np.sqrt: lambda x, n: _power(x, 0.5, n),
    special.gammaln: lambda x, n: special.polygamma(n - 1, x) if n else special.gammaln(x),
    special.log_ndtr: lambda x, n: log_normal_cdf(x, n + n % 2)[n],
}


@cache
def _splits(letters: str) -> Counter[tuple[str, str]]:
    """The ways to share out these differentiations between two factors, and how often each is."""
    ways: Counter[tuple[str, str]] = Counter()
    for sides in product((0, 1), repeat=len(letters)):
        shares = ["", ""]
        for letter, side in zip(letters, sides, strict=True):
            shares[side] += letter
        ways[shares[0], shares[1]] += 1
    return ways


class Jet(NDArrayOperatorsMixin):
    """An array with its derivatives.

    It takes ``+ - * /``, constant powers, NumPy's ``exp``, ``expm1``, ``log``, ``log1p`` and
    ``sqrt``, and SciPy's ``gammaln`` and ``log_ndtr``. Any other function goes through `apply`.

    Attributes
    ----------
    table : dict
        As in `derivatives`, but without the entries that are zero.
    wanted : tuple of str
        The keys of the derivatives to carry.
    """

    def __init__(self, table: dict[str, Any], wanted: tuple[str, ...]) -> None:
        self.table = table
        self.wanted = wanted

    @classmethod
    def variable(cls, symbol: str, value: Any, wanted: tuple[str, ...]) -> Jet:
        """One of the variables to differentiate in."""
        return cls({"": value, symbol: 1.0} if symbol in wanted else {"": value}, wanted)

    @property
    def value(self) -> Any:
        return self.table[""]

    @property
    def order(self) -> int:
        """That of the highest derivative."""
        return max(map(len, self.wanted))

    def apply(self, derivatives: Sequence[Any]) -> Jet:
        """A function of this jet, from its value and first `order` derivatives at `value`."""
        table = {}
        for name in self.wanted:
            terms = [
                prod((self.table[part] for part in parts), start=count * derivatives[len(parts)])
                for parts, count in counted_partitions(name).items()
                if all(part in self.table for part in parts)
            ]
            if terms:
                table[name] = sum(terms)
        return Jet(table, self.wanted)

    def _plus(self, other: Jet) -> Jet:
        table = dict(self.table)
        for name, part in other.table.items():
            table[name] = table[name] + part if name in table else part
        return Jet(table, self.wanted)

    def _times(self, other: Jet) -> Jet:
        table = {}
        for name in self.wanted:
            terms = [
                count * self.table[left] * other.table[right]
                for (left, right), count in _splits(name).items()
                if left in self.table and right in other.table
            ]
            if terms:
                table[name] = sum(terms)
        return Jet(table, self.wanted)

    def __array_ufunc__(self, function: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            return NotImplemented
        orders = range(self.order + 1)
        if function in _DERIVATIVES:
            return self.apply([_DERIVATIVES[function](self.value, n) for n in orders])
        if function is np.negative:
            return -1.0 * self
        if function is np.power and not isinstance(inputs[1], Jet):
            return self.apply([_power(self.value, inputs[1], n) for n in orders])
        if function not in (np.add, np.subtract, np.multiply, np.divide):
            return NotImplemented
        left, right = (x if isinstance(x, Jet) else Jet({"": x}, self.wanted) for x in inputs)
        if function is np.add:
            return left._plus(right)
        if function is np.subtract:
            return left._plus(-right)
        return left._times(right if function is np.multiply else right**-1)
