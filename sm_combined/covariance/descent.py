"""Compiled passes through a pedigree, whose parents are positions, and -1 where unknown.

The additive relationship matrix is ``A = T D T'``: T passes half of each parent's value to its
offspring, and D holds the variances of Mendelian sampling (Henderson 1976).
"""

import numpy as np

from sm_combined.arrays import Floats, Ints
from sm_combined.compilation import compiled

# After 30 generations of selfing nothing is left to segregate, but the inverse needs something.
_LEAST_SAMPLING = 1e-9
# Compiled code cannot be interrupted, so it returns after this many ancestors: some 0.05 seconds.
_VISITS_PER_CALL = 10**6


@compiled()
def _trace(
    parents: Ints, start: int, mark: int, state: Ints, stack: Ints, out: Ints, count: int
) -> int:
    """Append ``start`` and its ancestors to ``out``, parents first, skipping those with this mark.

    Returns the new count. On meeting a loop it returns minus the depth of the stack instead.
    """
    if start < 0 or state[start] == mark + 1:
        return count
    stack[0], state[start], depth = start, mark, 1
    while depth:
        node, following = stack[depth - 1], -1
        for side in range(2):
            if parents[node, side] >= 0 and state[parents[node, side]] != mark + 1:
                following = parents[node, side]
        if following < 0:
            state[node], out[count] = mark + 1, node
            count, depth = count + 1, depth - 1
            continue
        stack[depth], depth = following, depth + 1
        if state[following] == mark:
            return -depth
        state[following] = mark
    return count


@compiled()
def parents_first(parents: Ints) -> tuple[Ints, Ints]:
    """An order with parents before offspring, and a path that ends in a loop if there is one."""
    size, count = len(parents), np.intp(0)
    state, stack, order = (
        np.zeros(size, np.intp),
        np.empty(size + 1, np.intp),
        np.empty(size, np.intp),
    )
    for node in range(size):
        count = _trace(parents, node, np.intp(2), state, stack, order, count)
        if count < 0:
            return order, stack[:-count]
    return order, stack[:0]


@compiled()
def _sampling(parents: Ints, inbreeding: Floats, node: int) -> float:
    variance = 1.0
    for side in range(2):
        if parents[node, side] >= 0:
            variance -= (1 + inbreeding[parents[node, side]]) / 4
    return max(variance, _LEAST_SAMPLING)


@compiled()
def _inbreed_offspring(
    parents: Ints,
    sires: Ints,
    children: Ints,
    starts: Ints,
    inbreeding: Floats,
    column: Floats,
    state: Ints,
) -> int:
    """Fill in ``inbreeding`` for the offspring of the first few sires, and say of how many.

    Sire s has ``children[starts[s]:starts[s + 1]]``. ``column`` and ``state`` are workspaces.
    """
    size = len(parents)
    stack = np.empty(size + 1, np.intp)
    line = np.empty(size, np.intp)
    visits = 0
    for done, sire in enumerate(sires):
        if visits > _VISITS_PER_CALL:
            return done
        own = count = _trace(parents, sire, 2 * sire + 2, state, stack, line, np.intp(0))
        for at in range(starts[sire], starts[sire + 1]):
            count = _trace(
                parents, parents[children[at], 1], 2 * sire + 2, state, stack, line, count
            )
        column[sire] = 1.0
        for at in range(own - 1, -1, -1):
            node = line[at]
            column[parents[node, 0]] += column[node] / 2
            column[parents[node, 1]] += column[node] / 2
            column[node] *= _sampling(parents, inbreeding, node)
        column[size] = 0.0
        for node in line[:count]:
            column[node] += (column[parents[node, 0]] + column[parents[node, 1]]) / 2
        for child in children[starts[sire] : starts[sire + 1]]:
            inbreeding[child] = column[parents[child, 1]] / 2
        for node in line[:count]:
            column[node] = 0.0
        visits += count
    return sires.size


@compiled()
def _sampling_variances(parents: Ints, inbreeding: Floats) -> Floats:
    variances = np.empty(len(parents))
    for node in range(len(parents)):
        variances[node] = _sampling(parents, inbreeding, node)
    return variances


def inbreed(parents: Ints, order: Ints) -> tuple[Floats, Floats]:
    """Inbreeding coefficients and D, given an order with parents first.

    One column of A for each sire, taken over his and his mates' ancestors only, gives all his
    offspring's coefficients (Sargolzaei, Iwaisaki and Colleau 2005).
    """
    size = len(parents)
    bred = np.flatnonzero((parents >= 0).all(axis=1))
    children = bred[np.argsort(parents[bred, 0], kind="stable")]
    starts = np.searchsorted(parents[children, 0], np.arange(size + 1))
    sires = order[np.diff(starts)[order] > 0]
    inbreeding = np.zeros(size)
    column = np.zeros(size + 1)  # the last entry is "unknown"
    state = np.zeros(size, np.intp)
    while sires.size:
        done = _inbreed_offspring(parents, sires, children, starts, inbreeding, column, state)
        sires = sires[done:]
    return inbreeding, _sampling_variances(parents, inbreeding)


@compiled()
def transmit(parents: Ints, order: Ints, x: Floats, transpose: bool) -> None:
    """Replace x by ``T @ x``, or by ``T.T @ x``."""
    for step in range(order.size):
        node = order[order.size - 1 - step] if transpose else order[step]
        for side in range(2):
            parent = parents[node, side]
            if parent >= 0:
                source, target = (node, parent) if transpose else (parent, node)
                for j in range(x.shape[1]):
                    x[target, j] += x[source, j] / 2
