"""Random terms: a grouping, the effects that vary over it, and whether data can tell them apart."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sm_combined.arrays import Floats, Ints
from sm_combined.covariance.blocks import BlockCovariance
from sm_combined.design.columns import Labels, plain_label
from sm_combined.errors import DataError, FormulaError, listing
from sm_combined.linalg.whitening import first_dependence, triangular_factor


def cross(factors: Sequence[Labels]) -> Labels:
    """The combinations that occur, labelled ``a:b``. One factor keeps its own labels."""
    codes, cells = factors[0].codes, [(plain_label(level),) for level in factors[0].levels]
    for factor in factors[1:]:
        count = len(factor.levels)
        found, codes = np.unique(codes * count + factor.codes, return_inverse=True)
        cells = [(*cells[i // count], plain_label(factor.levels[i % count])) for i in found]
    if len(factors) == 1:
        return Labels(codes, [cell[0] for cell in cells])
    escaped = ([str(label).replace(":", "\\:") for label in cell] for cell in cells)
    return Labels(codes, [":".join(cell) for cell in escaped])


def require_independent(matrix: Floats, names: Sequence[str], what: str) -> Floats:
    """The matrix's `triangular_factor`, or an error that names the collinear columns."""
    factor = triangular_factor(matrix)
    dependence = first_dependence(factor)
    if dependence is None:
        return factor
    column, others = dependence
    if len(matrix) < len(names):
        raise DataError(f"There are {len(names)} {what} but only {len(matrix)} rows.")
    cause = "is zero in every row, as when a combination of levels never occurs"
    if others:
        cause = f"is a linear combination of {listing(names[i] for i in others)}"
    raise DataError(
        f"The {what} are collinear: {names[column]!r} {cause}. Remove a term or merge levels."
    )


@dataclass(frozen=True)
class RandomTerm:
    """Normal effects that are drawn once for each level of a grouping."""

    name: str
    codes: Ints
    levels: list[Any]
    design: Floats
    effects: tuple[str, ...]
    block_sizes: tuple[int, ...]  # effects are correlated within a block only

    @cached_property
    def covariance(self) -> BlockCovariance:
        return BlockCovariance(self.design, self.block_sizes)

    @cached_property
    def parameter_names(self) -> list[str]:
        """``var(g)`` for an intercept, ``var(g, x)`` for a slope, ``cov(g, Intercept, x)``."""

        def name(row: int, column: int) -> str:
            effect = self.effects[row]
            if row != column:
                return f"cov({self.name}, {self.effects[column]}, {effect})"
            return f"var({self.name})" if effect == "Intercept" else f"var({self.name}, {effect})"

        return list(map(name, self.covariance.rows, self.covariance.columns))

    def check(self) -> None:
        """Refuse a term whose variances and covariances the data cannot determine."""
        if len(self.levels) < 2:
            raise DataError(
                f"The grouping {self.name!r} has only one level, {listing(self.levels)}, so its "
                "variance cannot be estimated. Add groups, or remove the random term."
            )
        if len(set(self.effects)) < len(self.effects):
            twice = next(effect for effect in self.effects if self.effects.count(effect) > 1)
            raise FormulaError(
                f"{twice!r} varies by {self.name!r} in two random terms. A term has an intercept "
                f"unless it says otherwise: write (1|{self.name}) + (0 + x|{self.name})."
            )
        if self.effects == ("Intercept",):
            return
        ends = np.cumsum(self.block_sizes)
        for start, stop in zip(ends - self.block_sizes, ends, strict=True):
            what = f"random effects of {self.name!r}"
            require_independent(self.design[:, start:stop], self.effects[start:stop], what)
        self._check_identified()

    def _check_identified(self) -> None:
        # The parameters act only through Z D Z' within groups, so their images must be independent.
        covariance = self.covariance
        columns = (self.design @ covariance.whiten).T
        sums = np.array([[np.bincount(self.codes, a * b) for a in columns] for b in columns])
        images = np.einsum(
            "rij,jkg->rikg", covariance.basis + covariance.basis.swapaxes(1, 2), sums
        )
        gram = np.einsum("rijg,sjig->rs", images, images)
        scale = np.sqrt(gram.diagonal().clip(1e-300))
        values = np.linalg.eigvalsh(gram / np.outer(scale, scale))
        if values[0] < 1e-12 or scale.min() < 1e-9 * scale.max():
            raise DataError(
                "The data cannot separate the variances and covariances of "
                f"{listing(self.effects)} over {self.name!r}. This happens when an effect does not "
                "vary within groups. Remove it from the random term, or give each of its levels a "
                f"variance with (0 + factor||{self.name})."
            )
