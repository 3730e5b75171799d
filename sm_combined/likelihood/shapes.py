"""Where a family's shapes are in a parameter vector, and their values row by row."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from sm_combined.arrays import Floats, Ints
from sm_combined.design.design import Design
from sm_combined.design.submodels import Submodel
from sm_combined.families.base import Density, Family, Shapes
from sm_combined.families.derivatives import Table, key

#: The argument whose formula each shape can follow.
ARGUMENTS = {"k": "dispersion", "v": "dispersion", "z": "inflation"}


@dataclass(frozen=True)
class ShapePart:
    """One shape: a constant, a value for each level, or coefficients on its link scale."""

    symbol: str
    at: slice
    names: list[str]
    submodel: Submodel | None

    @property
    def is_linked(self) -> bool:
        return self.submodel is not None and self.submodel.levels is None

    def link_slopes(self, values: Floats) -> tuple[Floats, Floats]:
        """The first two derivatives of the values in their linear predictor."""
        if self.symbol == "z":
            return values * (1 - values), values * (1 - values) * (1 - 2 * values)
        return values, values

    def link(self, values: Floats) -> Floats:
        with np.errstate(divide="ignore"):
            return special.logit(values) if self.symbol == "z" else np.log(values)

    def values(self, params: Floats, matrix: Floats) -> Floats:
        linear = np.dot(matrix, params[self.at])
        if not self.is_linked:
            return linear
        return special.expit(linear) if self.symbol == "z" else np.exp(np.minimum(linear, 300))


def _names(name: str, symbol: str, submodel: Submodel | None) -> list[str]:
    if submodel is None:
        return [name]
    if submodel.levels is None:
        stem = "residual_variance" if symbol == "v" else name
        return [f"{'logit' if symbol == 'z' else 'log'}_{stem}({c})" for c in submodel.column_names]
    opening = "var(residual, " if symbol == "v" else f"{name}("
    return [f"{opening}{level})" for level in submodel.levels]


class ShapeLayout:
    """The shapes follow the fixed effects."""

    def __init__(self, family: Family, design: Design) -> None:
        self.parts: dict[str, ShapePart] = {}
        stop = len(design.exog_names)
        for symbol in family.symbols:
            submodel = design.submodels.get(ARGUMENTS.get(symbol, ""))
            names = _names(family.parameter_name(symbol), symbol, submodel)
            self.parts[symbol] = ShapePart(symbol, slice(stop, stop + len(names)), names, submodel)
            stop += len(names)
        self.at = slice(len(design.exog_names), stop)

    def shapes(self, params: Floats, matrices: Mapping[str, Floats] | None = None) -> Shapes:
        """Those that vary have a value for each fitted row, or for each row of these matrices."""
        values: dict[str, Any] = {}
        for symbol, part in self.parts.items():
            if part.submodel is None:
                values[symbol] = float(params[part.at.start])
            elif matrices is None or ARGUMENTS[symbol] in matrices:
                matrix = part.submodel.matrix if matrices is None else matrices[ARGUMENTS[symbol]]
                values[symbol] = part.values(params, matrix)
        return Shapes(**values)

    def columns(self, rows: Ints) -> dict[str, Floats]:
        """The design of each shape's predictor on these rows, as (columns, rows)."""
        return {
            symbol: np.ones((1, rows.size))
            if part.submodel is None
            else part.submodel.matrix[rows].T.copy()
            for symbol, part in self.parts.items()
        }


class LinkedDensity(Density):
    """Some rows' density, taking shapes for all rows and giving derivatives in their predictors."""

    def __init__(self, density: Density, layout: ShapeLayout, rows: Ints) -> None:
        self._density, self._rows = density, rows
        self._linked = [part for part in layout.parts.values() if part.is_linked]

    def _chain(self, table: Table, shapes: Shapes) -> Table:
        for part in self._linked:
            first, second = part.link_slopes(getattr(shapes, part.symbol))
            chained = {
                name: value * first ** name.count(part.symbol) for name, value in table.items()
            }
            for name in (name for name in table if name.count(part.symbol) == 2):
                chained[name] += table[key(name.replace(part.symbol, "", 1))] * second
            table = chained
        return table

    def terms(self, eta: Floats, shapes: Shapes, order: int, symbols: str) -> Table:
        shapes = shapes.at(self._rows)
        table = self._density.terms(eta, shapes, order, symbols)
        return self._chain(table, shapes) if symbols else table

    def constants(self, shapes: Shapes, symbols: str) -> Table:
        shapes = shapes.at(self._rows)
        return self._chain(self._density.constants(shapes, symbols), shapes)
