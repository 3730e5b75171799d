"""The heritability of genotype means (Cullis, Smith and Coombes 2006).

It is one less the mean error variance of a predicted difference between two genotypes, over the
mean variance of that difference. With C the errors' covariance, G the effects' own, and P the
centring matrix, that is ``1 - tr(P C) / tr(P G)``. C is from Henderson's equations, whose weights
are each row's information at the predicted effects.
"""

from __future__ import annotations

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.estimation.fit import Fit
from sm_combined.inference.conditional import conditional


def heritability_of_means(fit: Fit, position: int, point: Floats) -> float:
    """Over the recorded levels of a term, for their effect in the average row."""
    span, joint = fit.coordinates.spans[position], conditional(fit, point)
    term, curvature, system = span.term, joint.curvature, joint.curvature.system
    recorded, z = term.sizes > 0, term.design.mean(axis=0) @ term.covariance.whiten
    if not (variance := z @ term.covariance.whitened(point[span.at]) @ z) > 0:
        return 0.0
    together = np.zeros(system.size)
    system.split(together)[position][recorded] = z
    together = joint.spherical(together)
    errors = np.einsum("i,gij,j->", z, curvature.level_covariances()[position][recorded], z)
    errors -= together @ curvature.factor.solve(together) / term.n_recorded
    solved, information = joint.absorbed(fit)
    moves = system.split(solved)[position][:, recorded] @ (z @ curvature.factors[position])
    moves -= moves.mean(axis=1, keepdims=True)
    errors += (moves * np.linalg.solve(information, moves)).sum()
    spread = term.n_recorded - 1.0
    if term.relationship:
        total = term.relationship.times(recorded[:, None].astype(float))[recorded].sum()
        spread = term.relationship.diagonal[recorded].sum() - total / term.n_recorded
    return float(1 - errors / (variance * spread))
