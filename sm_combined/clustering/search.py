"""From Ward's tree to a fit: the starts to try, and the number of groups."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.clustering.mixture import GroupError, Maximum, Sample, indicators, maximise
from sm_combined.clustering.smoothing import in_full_cells, smoothed_starts, starting_weights
from sm_combined.clustering.traits import wild_values
from sm_combined.clustering.tree import cut, distinct_accessions, upper_tail

_ROUGH = 1e-5  # a gain in log-likelihood, for each accession, that cannot change the choice
_PATIENCE = 3
# The upper-tail rule grows with the collection, to dozens of groups in 10,000 accessions of noise.
_MOST_BY_TREE = 12
_MOST_GROUPS = 30


@dataclass(frozen=True)
class Method:
    """How to fit any number of groups."""

    covariance: str
    start: str
    tol: float = 1e-10
    maxiter: int = 10_000

    @property
    def pooled(self) -> bool:
        return self.covariance == "homogeneous"

    def smooths(self, sample: Sample) -> bool:
        return self.start == "smoothed" and bool(sample.traits.categorical)


def _refuse_wild_values(sample: Sample, n_groups: int, method: Method) -> None:
    """A group with its own covariance shrinks onto such a value, or is stretched to reach it."""
    is_exposed = n_groups > 1 and not method.pooled and method.start == "smoothed"
    if is_exposed and (wild := wild_values(sample.traits)):
        raise GroupError(
            f"{wild} That would distort the covariance of any group. Correct it, leave it out, "
            "transform the trait, or use covariance='homogeneous'."
        )


def fit_groups(sample: Sample, tree: Floats, n_groups: int, method: Method) -> Maximum:
    """EM from the best smoothed start, or from Ward's groups if that ends higher.

    Where most cells are rare, the likelihood is blind to the categorical traits and cannot judge.
    Ward's groups never stand in for a start that fails: they survive by letting nobody move.
    """

    def run(weights: Floats) -> Maximum:
        return maximise(sample, weights, method.pooled, method.tol, method.maxiter)

    _refuse_wild_values(sample, n_groups, method)
    ward, errors = indicators(cut(tree, n_groups), n_groups), []
    if not method.smooths(sample):
        return run(ward)
    for state in smoothed_starts(sample, ward, method.pooled):
        try:
            smoothed = replace(run(starting_weights(sample, state)), is_smoothed=True)
            break
        except GroupError as error:
            errors.append(error)
    else:
        raise errors[0]
    if in_full_cells(sample).mean() > 0.5:
        with suppress(GroupError):
            if (plain := run(ward)).mixture.llf > smoothed.mixture.llf + 1e-6:
                return plain
    return smoothed


def criterion(sample: Sample, tree: Floats, n_groups: int, method: Method) -> float:
    """BIC, by which the number of groups is chosen.

    Under the smoothed start it takes the held-out likelihood and counts the frequencies of each
    trait, since counting those of every cell would favour one group whenever cells are many.
    """
    _refuse_wild_values(sample, n_groups, method)
    ward, n = indicators(cut(tree, n_groups), n_groups), sample.cells.size
    if method.smooths(sample):
        llf = smoothed_starts(sample, ward, method.pooled)[0].llf
        frequencies = sum(len(levels) - 1 for levels in sample.traits.levels)
    else:
        llf = maximise(sample, ward, method.pooled, _ROUGH * n, method.maxiter).mixture.llf
        frequencies = None
    parameters = sample.count_parameters(n_groups, method.pooled, frequencies)
    return float(-2 * llf + np.log(n) * parameters)


@dataclass(frozen=True)
class Choice:
    """What the upper-tail rule and the profile say about the number of groups."""

    method: Method
    upper_tail: int
    criteria: dict[int, float]  # NaN where there is no fit

    @property
    def ranked(self) -> list[int]:
        """The numbers that could be fitted, from the lowest criterion up."""
        fitted = (g for g, value in self.criteria.items() if np.isfinite(value))
        return sorted(fitted, key=self.criteria.__getitem__)

    @property
    def lowest(self) -> float:
        """The best criterion, rounded because with one group both models have the same."""
        return round(self.criteria[self.ranked[0]], 6)

    @property
    def finds_groups(self) -> bool:
        return self.ranked[0] > 1

    @property
    def preferences(self) -> list[int]:
        """A collection without distinct groups is still divided, as the tree suggests."""
        if self.finds_groups:
            return [g for g in self.ranked if g > 1]
        return list(range(min(self.upper_tail, _MOST_BY_TREE), 1, -1)) or [1]


def choose_number(sample: Sample, tree: Floats, method: Method) -> Choice:
    """Add groups until both the upper-tail rule and the lowest criterion are behind."""
    choice, errors = Choice(method, upper_tail(tree), {}), []
    least = min(choice.upper_tail + 2, _MOST_BY_TREE)
    # The likelihood is unbounded as the groups use up the degrees of freedom of the covariance.
    affordable = max((sample.cells.size - len(sample.white)) // 4, 2)
    for n_groups in range(1, min(_MOST_GROUPS, affordable, distinct_accessions(tree)) + 1):
        try:
            choice.criteria[n_groups] = criterion(sample, tree, n_groups, method)
        except GroupError as error:
            choice.criteria[n_groups] = np.nan
            errors.append(error)
        if n_groups >= max(choice.ranked[0] + _PATIENCE, least):
            break
    if errors and choice.ranked == [1]:
        raise errors[0]  # one group has not won if nothing ran against it
    return choice
