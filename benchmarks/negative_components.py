"""Bias, coverage and failures of the ICC by pseudo-likelihood and by moments, on synthetic data.

    python benchmarks/negative_components.py [--runs 1000] [PATTERN]

Outcomes are quantiles of equicorrelated normal scores, so any sign of either component can be had.
The true ICC comes from ten million pairs. There are 50 groups, of 10 or of 2 to 18.
"""

import argparse
import re
import warnings
from functools import cache

import numpy as np
import pandas as pd
from scipy import special, stats

from sm_combined import NotEstimableError, PoissonGammaNormal, WeibullGammaNormal


def counts_of(distribution):
    cuts = special.ndtri(distribution.cdf(np.arange(300)))
    return lambda scores: np.searchsorted(cuts, scores)


def kernel_rows(scores):
    """Even numbers from 10 to 20, with mean 13.7 and variance 1.4."""
    return np.clip(2 * np.rint((13.7 + 1.035 * scores) / 2), 10, 20)


def weibull_times(scores):
    return 20 * (-special.log_ndtr(-scores)) ** (1 / 4)


UNDER, POISSON = counts_of(stats.binom(40, 0.4)), counts_of(stats.poisson(8))
OVER, SPARSE = counts_of(stats.nbinom(4, 1 / 3)), counts_of(stats.nbinom(2, 2 / 3))
# name: (outcome from its score, correlation of the scores, unbalanced)
CASES = {
    "underdispersed, negative ICC": (UNDER, -0.05, False),
    "underdispersed, no ICC": (UNDER, 0.0, False),
    "underdispersed, positive ICC": (UNDER, 0.3, False),
    "underdispersed, positive ICC, unbalanced": (UNDER, 0.3, True),
    "Poisson, negative ICC": (POISSON, -0.05, False),
    "Poisson, no ICC": (POISSON, 0.0, False),
    "overdispersed, negative ICC, unbalanced": (OVER, -0.03, True),
    "overdispersed, positive ICC": (OVER, 0.3, False),
    "overdispersed, mean 1, positive ICC": (SPARSE, 0.2, False),
    "kernel rows": (kernel_rows, 0.36, False),
    "kernel rows, with a covariate": (kernel_rows, 0.36, True),
    "times, negative ICC": (weibull_times, -0.05, False),
    "times, positive ICC, unbalanced": (weibull_times, 0.3, True),
}


@cache
def true_icc(case):
    outcome, r, _ = CASES[case]
    first, other = np.random.default_rng(0).standard_normal((2, 10**7))
    return np.corrcoef(outcome(first), outcome(r * first + np.sqrt(1 - r * r) * other))[0, 1]


def draw(case, seed):
    """The model for one data set. A covariate, if there is one, has no effect."""
    outcome, r, unbalanced = CASES[case]
    rng = np.random.default_rng(seed)
    sizes = rng.integers(2, 19, 50) if unbalanced else np.full(50, 10)
    g = np.repeat(np.arange(50), sizes)
    z = rng.standard_normal(g.size)
    mean = (np.bincount(g, z) / sizes)[g]
    scores = np.sqrt(1 - r) * (z - mean) + np.sqrt(1 + (sizes[g] - 1) * r) * mean
    data = pd.DataFrame({"y": outcome(scores), "g": g, "x": rng.normal(size=g.size)})
    model = WeibullGammaNormal if outcome is weibull_times else PoissonGammaNormal
    return model(f"y ~ {'x' if 'covariate' in case else '1'} + (1|g)", data)


def estimate(model, method):
    """The ICC and its limits, or NaN."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            ratio = model.fit(method, nobound=True).icc()
        except NotEstimableError:
            return np.nan, np.nan, np.nan
    return ratio.estimate, *ratio.conf_int()


def describe(found, truth):
    estimates, lower, upper = found[np.isfinite(found[:, 0])].T
    covered = np.mean((lower <= truth) & (truth <= upper))
    return (
        f"{estimates.mean() - truth:+.3f} | {covered:.1%} | {1 - estimates.size / len(found):.1%}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--runs", type=int, default=1000)
    args = parser.parse_args()
    print(
        "| Data | True ICC | pql: bias | coverage | failures | moments: bias | coverage | "
        "failures |"
    )
    print("|---" * 8 + "|")
    for case in filter(re.compile(args.pattern).search, CASES):
        models, cells = [draw(case, seed) for seed in range(args.runs)], []
        for method in ("pql", "moments"):
            if method == "pql" and case.startswith("times"):
                cells.append("| | ")
                continue
            cells.append(describe(np.array([estimate(m, method) for m in models]), true_icc(case)))
        print(f"| {case} | {true_icc(case):.3f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
