"""The reference grid of least-squares means: every level of each factor, covariates at a value."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from sm_combined.arrays import Floats
from sm_combined.design.columns import Labels
from sm_combined.design.design import Design, NewData, Rows
from sm_combined.design.formula_rows import FormulaEncoder, variables_in
from sm_combined.errors import DataError, listing
from sm_combined.labels import match_labels, plain_label

_MOST_VALUES = 20  # of a covariate that is to be read as a factor
_MOST_CELLS = 5 * 10**7  # rows of the grid times coefficients


class Grid:
    """The cells of the ``compared`` variables within those ``by``, averaged over the rest."""

    def __init__(
        self,
        design: Design,
        compared: Sequence[str],
        by: Sequence[str],
        at: Mapping[str, Any],
        proportional: bool,
    ) -> None:
        encoder = design.encoder
        if not isinstance(encoder, FormulaEncoder):
            raise TypeError("Least-squares means need a model that was built from a formula.")
        self._design, self._encoder, self._proportional = design, encoder, proportional
        others = [bar.text for term in encoder.random[: len(design.terms)] for bar in term.bars]
        others += [encoder.submodels[name].text for name in design.submodels]
        fixed = variables_in([encoder.fixed.text], encoder.fitted.columns)
        self._in_variances = variables_in(others, encoder.fitted.columns)
        self.slices, own = (
            [n for text in texts for n in self._names(text, fixed)] for texts in (by, compared)
        )
        self.slices += [
            name
            for name in at
            if name in fixed
            and name not in (*self.slices, *own)
            and not self._is_factor(name)
            and np.size(at[name]) > 1
        ]
        self.wanted = [*self.slices, *own]
        if len(set(self.wanted)) < len(self.wanted):
            raise ValueError(f"A variable is named twice in {listing(self.wanted)}.")
        if stray := [name for name in at if name not in (*fixed, *self._in_variances)]:
            raise ValueError(
                f"at= has {listing(stray)}, on which no mean depends. Offsets are zero here."
            )
        self._values = {
            name: self._given(name, at[name]) if name in at else self._default(name)
            for name in dict.fromkeys([*fixed, *self._in_variances])
        }
        self.family_size = int(np.prod(self._shape(own)))

    def _names(self, text: str, fixed: list[str]) -> list[str]:
        if text in fixed:
            return [text]
        pieces = [piece.strip() for piece in text.replace("*", ":").split(":")]
        found = [variables_in([piece], dict.fromkeys(fixed)) for piece in pieces]
        if not all(found):
            raise ValueError(
                f"{text!r} is not among the fixed effects, which use "
                f"{listing(dict.fromkeys(fixed)) or 'nothing'}. For a random term, use ranking()."
            )
        return list(dict.fromkeys(name for names in found for name in names))

    def _is_factor(self, name: str) -> bool:
        column = self._encoder.fitted.columns[name]
        is_coded = name in self._encoder.coded_numbers
        return isinstance(column, Labels) or column.dtype == bool or is_coded

    def _counts(self, name: str) -> pd.Series:
        column = self._encoder.fitted.columns[name]
        if isinstance(column, Labels):
            return pd.Series(np.bincount(column.codes), column.levels)
        return pd.Series(column).value_counts().sort_index()

    def _default(self, name: str) -> pd.Series:
        """The values of a variable, as the index of their weights."""
        column = self._encoder.fitted.columns[name]
        if not self._is_factor(name) and name not in self.wanted:
            return pd.Series(1.0, [np.mean(column)])  # type: ignore[arg-type]
        counts = self._counts(name)
        if not self._is_factor(name) and counts.size > _MOST_VALUES:
            raise ValueError(
                f"{name!r} is a covariate. Give its values, as in at={{{name!r}: [1, 2]}}."
            )
        return counts if self._proportional else counts * 0 + 1

    def _given(self, name: str, given: Any) -> pd.Series:
        values = list(given) if np.ndim(given) else [given]
        if not values or pd.isna(values).any():
            raise DataError(f"at= has no value, or a missing one, for {name!r}.")
        if not self._is_factor(name):
            return pd.Series(1.0, values)
        weights = self._default(name)
        positions = match_labels(values, weights.index.tolist())
        if (positions < 0).any():
            raise DataError(
                f"at= has {listing(values)} for {name!r}, whose levels are "
                f"{listing(weights.index)}."
            )
        return weights.iloc[positions]

    def _shape(self, names: Sequence[str]) -> list[int]:
        return [self._values[name].size for name in names]

    @property
    def index(self) -> pd.Index:
        """The cells."""
        levels = [list(map(plain_label, self._values[name].index)) for name in self.wanted]
        if len(levels) > 1:
            return pd.MultiIndex.from_product(levels, names=self.wanted)
        return pd.Index(levels[0], name=self.wanted[0]) if levels else pd.Index(["overall"])

    def _rows(self, products: Sequence[Sequence[str]], with_variances: bool) -> Rows:
        """All combinations within each set of variables, with the others at their first value."""
        sizes = [int(np.prod(self._shape(names), dtype=float)) for names in products]
        cells = np.prod(self._shape(self.wanted), dtype=float)
        if max(sum(sizes), cells) * len(self._design.exog_names) > _MOST_CELLS:
            raise ValueError(
                f"The means of {listing(self.wanted)} need over {_MOST_CELLS:.0e} cells times "
                "coefficients. Choose some levels with at=."
            )
        codes = {name: np.zeros(sum(sizes), np.intp) for name in self._values}
        for names, size, end in zip(products, sizes, np.cumsum(sizes), strict=True):
            for name, positions in zip(names, np.indices(self._shape(names)), strict=True):
                codes[name][end - size : end] = positions.ravel()
        columns = {name: values.index[codes[name]] for name, values in self._values.items()}
        table = pd.DataFrame(columns, index=range(sum(sizes)))
        submodels = tuple(self._design.submodels) * with_variances
        return self._design.rows(
            NewData(table, with_offset=False, submodels=submodels, with_random=with_variances)
        )

    def _weights(self, names: Sequence[str]) -> Floats:
        weights = np.ones(1)
        for name in names:
            weights = np.outer(weights, self._values[name] / self._values[name].sum()).ravel()
        return weights

    def weights(self) -> Floats:
        """Each cell's weight on each coefficient.

        Terms are averaged one at a time, so the whole grid of many factors is never formed.
        """
        design, products = self._design, []
        for term in design.fixed_terms:
            used = self._encoder.variables(term)
            own = [name for name in self.wanted if name in used]
            products.append((own, sorted(used - set(own))))
        exog, start = self._rows([[*own, *rest] for own, rest in products], False).exog, 0
        weights = np.empty((*self._shape(self.wanted), exog.shape[1]))
        for columns, (own, rest) in zip(design.fixed_terms.values(), products, strict=True):
            shape = [self._values[name].size if name in own else 1 for name in self.wanted]
            shares = self._weights(rest)
            stop = start + int(np.prod(shape)) * shares.size
            weights[..., columns] = shares @ exog[start:stop, columns].reshape(
                *shape, shares.size, -1
            )
            start = stop
        return weights.reshape(-1, exog.shape[1])

    def rows(self, weights: Floats) -> tuple[Rows, Floats]:
        """For each cell, a row for each level that variances depend on, and their shares."""
        rest = [name for name in dict.fromkeys(self._in_variances) if name not in self.wanted]
        rows, shares = self._rows([[*self.wanted, *rest]], True), self._weights(rest)
        return replace(rows, exog=weights.repeat(shares.size, axis=0)), shares
