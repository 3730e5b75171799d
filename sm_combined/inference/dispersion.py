"""Signs that a fit understates the variances: underdispersion, and sparse pseudo-data."""

import numpy as np

from sm_combined.estimation.fit import Fit
from sm_combined.families.counts import Poisson

_ONE_PERCENT = -2.326
# A row's information on its predictor: a count's mean, or n p (1 - p), which for 0/1 is up to 1/4.
_LEAST_INFORMATION = 1.0


def underdispersion(fit: Fit) -> float | None:
    """Pearson's chi-square over its degrees of freedom, if that is clearly below one.

    "Clearly" is Dean and Lawless's (1989) adjusted score test at 1%, which holds at small means.
    """
    is_stuck = (
        not np.any(fit.shapes.k + fit.shapes.z) and fit.shapes.p == 1 and not fit.negative_terms
    )
    if not isinstance(fit.family, Poisson) or not is_stuck or fit.optimum.failure:
        return None
    rows, y = fit.design.own_rows(), fit.design.response.recorded
    mean = np.exp(fit.conditional_part(rows))
    leverage = rows.exog.shape[1] / y.size + mean * fit.posterior.row_variances
    squares = (y - mean) ** 2
    score = (squares - y + leverage * mean).sum() / np.sqrt(2 * mean @ mean)
    df = y.size - leverage.sum()
    ratio = float((squares / np.maximum(mean, 1e-300)).sum() / df) if df >= 1 else np.inf
    return ratio if score < _ONE_PERCENT and ratio < 1 else None


def underdispersion_note(fit: Fit) -> str | None:
    """What to say beside any ratio of such a fit."""
    if (ratio := underdispersion(fit)) is None:
        return None
    return (
        f"The counts are underdispersed: their variance is {ratio:.2f} of the Poisson variance. "
        "This fit cannot go below Poisson, so it understates heritability and the ICC. With a "
        "gamma effect, fit(method='moments') can."
    )


def pseudo_likelihood_note(fit: Fit) -> str | None:
    """What to say of a pseudo-likelihood fit whose rows are too sparse for its linearisation."""
    if fit.problem.expansion is None or not fit.design.terms:
        return None
    response = fit.design.response
    working_variances = fit.family.linearise(response, fit.problem.expansion)[1]
    if np.median(1 / working_variances) >= _LEAST_INFORMATION:
        return None
    return (
        "These records are 0/1 or mostly small counts, so pseudo-likelihood gives variances and "
        "heritabilities that are too low, often by 40% in small groups of 0/1 records. Use the "
        "default method."
    )
