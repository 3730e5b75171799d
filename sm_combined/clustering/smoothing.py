"""A start for EM in which any accession can join any group.

Under maximum likelihood a cell that is absent from a group stays absent, and an accession that is
alone in its cell supports whichever group it is in. So here accession ``j`` in cell ``s`` sees

    pi_i(s) = (n_is + strength * q_i(s)) / (n_i + strength),

where ``q_i`` is the product of group ``i``'s frequencies of each trait alone, and every count
leaves ``j`` out. Full cells then speak for themselves, and rare ones borrow from their traits. The
strength is the one under which the cells, each held out in turn, are most likely.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sm_combined.arrays import Bools, Floats, Ints
from sm_combined.clustering.mixture import (
    GroupError,
    Mixture,
    Normals,
    Sample,
    fit_normals,
    indicators,
    log_or_minus_infinity,
    posterior,
    totals,
)

_PSEUDO_COUNT = 0.5
_STRENGTHS = 4.0 ** np.arange(10)
_MOST_STEPS = 200
_SETTLED = 1e-5  # the change in log-likelihood, for each accession
_FULL_CELL = 10
_FACTORS = 32  # so many shares can be multiplied before a logarithm, without underflow


@dataclass(frozen=True)
class Smoothed:
    """Membership probabilities and the log-likelihood, with each accession's cell held out."""

    weights: Floats
    llf: float


def _log_independent(sample: Sample, weights: Floats, new_codes: Ints | None = None) -> Floats:
    """``log q`` of new accessions, where a code of -1 is ignored, or of the sample's, held out."""
    own = weights if new_codes is None else 0.0
    codes = sample.traits.codes if new_codes is None else new_codes
    sizes = weights.sum(axis=1, keepdims=True) - own
    log_q = np.zeros((len(weights), len(codes)))
    widths = {len(levels) for levels in sample.traits.levels}
    scales = {width: 1 / (sizes + _PSEUDO_COUNT * width) for width in widths}
    pairs = list(zip(sample.traits.codes.T, codes.T, strict=True))
    for first in range(0, len(pairs), _FACTORS):
        q = np.ones_like(log_q)
        for known, asked in pairs[first : first + _FACTORS]:
            counts = totals(weights, known) + _PSEUDO_COUNT
            share = counts.take(asked, axis=1)
            share -= own
            share *= scales[counts.shape[1]]
            if new_codes is not None:
                share[:, asked < 0] = 1
            q *= share
        log_q += np.log(q, out=q)
    return log_q


def log_frequencies_of_new(sample: Sample, mixture: Mixture, codes: Ints) -> Floats:
    """``log pi`` where the collection has the cell. Elsewhere that is 0 for all, so ``log q``."""
    known = {tuple(row): cell for cell, row in enumerate(sample.combinations.tolist())}
    cells = np.array([known.get(tuple(row), -1) for row in codes.tolist()], np.intp)
    fitted = log_or_minus_infinity(mixture.cell_frequencies)[:, cells]
    return np.where(cells >= 0, fitted, _log_independent(sample, mixture.weights, codes))


def hold_out(sample: Sample, weights: Floats, normals: Normals) -> Smoothed:
    """The E step under the smoothed frequencies."""
    log_joint = normals.log_joint(sample.white)
    sizes = weights.sum(axis=1, keepdims=True) - weights
    mates = totals(weights, sample.cells).take(sample.cells, axis=1) - weights
    by_cell = log_joint + log_or_minus_infinity(mates)
    by_traits = log_joint + _log_independent(sample, weights)
    top = np.maximum(by_cell, by_traits).max(axis=0)
    by_cell, by_traits = np.exp(by_cell - top), np.exp(by_traits - top)
    joints = ((by_cell + strength * by_traits) / (sizes + strength) for strength in _STRENGTHS)
    scored = ((float(np.log(joint.sum(axis=0)).sum()), joint) for joint in joints)
    llf, joint = max(scored, key=lambda pair: pair[0])
    return Smoothed(joint / joint.sum(axis=0), llf + top.sum() - sample.log_jacobian)


def _settle(sample: Sample, weights: Floats, pooled: bool) -> Smoothed:
    state = Smoothed(weights, -np.inf)
    for _ in range(_MOST_STEPS):
        before = state.llf
        state = hold_out(sample, state.weights, fit_normals(sample, state.weights, pooled))
        if abs(state.llf - before) < _SETTLED * sample.cells.size:
            break
    return state


def _continuous_only(sample: Sample, weights: Floats, pooled: bool) -> Floats:
    """Where the continuous traits alone take these groups."""
    llf = -np.inf
    for _ in range(_MOST_STEPS):
        before = llf
        weights, llf = posterior(fit_normals(sample, weights, pooled).log_joint(sample.white))
        if llf - before < _SETTLED * sample.cells.size:
            break
    return weights


def _nearest_means(sample: Sample, weights: Floats) -> Floats:
    """k-means on the standardised continuous traits, from these groups."""
    values = sample.traits.values
    scaled = (values - sample.centre) / values.std(axis=0)
    for _ in range(_MOST_STEPS):
        means = weights @ scaled / weights.sum(axis=1, keepdims=True)
        closeness = means @ scaled.T - (means**2).sum(axis=1, keepdims=True) / 2
        moved = indicators(closeness.argmax(axis=0), len(weights))
        if not moved.any(axis=1).all() or np.array_equal(moved, weights):
            break
        weights = moved
    return weights


def smoothed_starts(sample: Sample, ward: Floats, pooled: bool) -> list[Smoothed]:
    """Settled groups, best first. If none settles, the error is that of the first.

    Categorical traits dominate Ward's groups even when they are noise, so those groups are also
    regrouped on the continuous traits alone, in two ways, and all three are left to settle.
    """
    regroupings = [lambda: ward]
    if len(sample.white):
        regroupings.append(lambda: _continuous_only(sample, ward, pooled))
        regroupings.append(lambda: _nearest_means(sample, ward))
    found, errors = [], []
    for regroup in regroupings:
        try:
            found.append(_settle(sample, regroup(), pooled))
        except GroupError as error:
            errors.append(error)
    if not found:
        raise errors[0]
    return sorted(found, key=lambda state: -state.llf)


def in_full_cells(sample: Sample) -> Bools:
    """Which accessions share their cell with enough others to estimate its frequencies."""
    return np.bincount(sample.cells)[sample.cells] >= _FULL_CELL


def starting_weights(sample: Sample, state: Smoothed) -> Floats:
    """Weights for the unsmoothed EM, with each accession of a rare cell wholly in its group.

    Left free, such accessions would drift to where their continuous traits alone put them. A
    group that this would leave with nothing takes the accession that is most probably in it, or
    its whole cell if no continuous trait tells the accessions of a cell apart.
    """
    n_groups = len(state.weights)
    whole = indicators(state.weights.argmax(axis=0), n_groups)
    weights = np.where(in_full_cells(sample), state.weights, whole)
    units = np.arange(sample.cells.size) if len(sample.white) else sample.cells
    for group in np.flatnonzero(~weights.any(axis=1)):
        labels = weights.argmax(axis=0)
        can_leave = np.bincount(labels)[labels] > np.bincount(units)[units]
        closest = np.where(can_leave, state.weights[group], -1).argmax()
        weights[:, units == units[closest]] = np.eye(n_groups)[:, [group]]
    return weights
