"""The heritability of genotype means (Cullis, Smith and Coombes 2006).

It is one less the mean error variance of a predicted difference between two genotypes, over the
mean variance of that difference. With C the errors' covariance, G the effects' own, and P the
centring matrix, that is ``1 - tr(P C) / tr(P G)``. C is from Henderson's equations, whose weights
are each row's information at the predicted effects.
"""

from __future__ import annotations

import numpy as np

from sm_combined.arrays import Bools, Floats
from sm_combined.estimation.fit import Fit


def heritability_of_means(
    fit: Fit, position: int, point: Floats, designs: Floats, among: Bools | None = None
) -> Floats:
    """At each row of a term's design, over its levels with effects and records, or ``among``."""
    span, joint = fit.coordinates.spans[position], fit.posterior_at(point)
    term, factored, system = span.term, joint.factored, joint.factored.system
    covariances = factored.level_covariances()[position]
    solved, information = joint.fixed_information()

    def at(design: Floats) -> float:
        levels = term.informative if among is None else among
        levels = levels & ~(term.lacks | (design == 0)).all(axis=1)
        count, z = levels.sum(), design @ term.covariance.whiten
        if not (variance := z @ term.covariance.whitened(point[span.at]) @ z) > 0:
            return 0.0
        together = np.zeros(system.size)
        system.split(together)[position][levels] = z
        together = joint.standardised(together)
        errors = np.einsum("i,gij,j->", z, covariances[levels], z)
        errors -= together @ factored.solve(together) / count
        moves = system.split(solved)[position][:, levels] @ (z @ factored.factors[position])
        moves -= moves.mean(axis=1, keepdims=True)
        errors += (moves * np.linalg.solve(information, moves)).sum()
        spread = count - 1.0
        if term.relationship:
            total = term.relationship.times(levels[:, None].astype(float))[levels].sum()
            spread = term.relationship.diagonal[levels].sum() - total / count
        return float(1 - errors / (variance * spread))

    return np.array([at(design) for design in designs])
