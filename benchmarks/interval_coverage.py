"""How often the 95% limits of heritability hold the true value, on synthetic data.

    python benchmarks/interval_coverage.py [--ci delta] [--runs 1000] [--groups 15 40 100]

The observed heritability is also the ICC. Fits that do not converge are counted and left out.
"""

import argparse
import warnings
from itertools import product

import numpy as np
from joblib import Parallel, delayed
from synthetic import draw

from sm_combined import NotEstimableError

# The variances that give a low, a middling and a high heritability.
VARIANCES = {
    "counts": (0.03, 0.15, 0.6),
    "times": (0.15, 0.6, 2.5),
    "gamma times": (0.15, 0.6, 2.5),
    "proportions": (0.08, 0.4, 1.6),
    "0/1": (0.3, 1.2, 4.0),
}
DEFINITIONS = ("combined", "observed", "narrow", "latent", "mean")


def outcomes(case, ci, definitions, seed):
    """For each definition: the true value, and whether it is below or above the limits."""
    found = np.full((len(definitions), 3), np.nan)
    res = case.model.fit()
    if not res.converged:
        return found
    ci = res.bootstrap(200, seed=seed, progress=False) if ci == "bootstrap" else ci
    for row, definition in zip(found, definitions, strict=True):
        if definition in (*res._fit.family.definitions, "mean"):
            try:
                ratio = res.heritability(definition=definition, ci=ci)
            except NotEstimableError:
                continue
            truth = ratio._source.of_refits(case.params[None]).item()
            lower, upper = ratio.conf_int()
            row[:] = truth, truth < lower, truth > upper
    return found


def study(family, groups, variance, args):
    rng = np.random.default_rng([args.seed, groups, round(100 * variance), *family.encode()])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = (draw(family, groups, variance, rng) for _ in range(args.runs))
        found = np.array([outcomes(case, args.ci, args.definitions, rng) for case in cases])
        truth, below, above = np.nanmean(found, axis=0).T
    cells = [
        "" if np.isnan(a) else f"{100 * (1 - a - b):.1f}" for a, b in zip(below, above, strict=True)
    ]
    if args.sides:
        cells = [
            c and f"{c} ({100 * a:.1f}, {100 * b:.1f})"
            for c, a, b in zip(cells, below, above, strict=True)
        ]
    at = args.definitions.index("observed")
    lacking = np.isnan(found[:, at, 0]).mean()
    return f"| {family} | {groups} | {truth[at]:.2f} | {' | '.join(cells)} | {lacking:.1%} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ci", default="delta", choices=["delta", "profile", "bootstrap"])
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--groups", type=int, nargs="+", default=[15, 40, 100])
    parser.add_argument("--families", nargs="+", default=list(VARIANCES))
    parser.add_argument("--definitions", nargs="+", default=list(DEFINITIONS))
    parser.add_argument("--sides", action="store_true", help="show the misses below and above")
    args = parser.parse_args()
    print(f"| Family | Groups | ICC | {' | '.join(args.definitions)} | No estimate |")
    print("|---" * (len(args.definitions) + 4) + "|")
    cells = [(f, g, v) for f, g in product(args.families, args.groups) for v in VARIANCES[f]]
    tasks = (delayed(study)(*cell, args) for cell in cells)
    for line in Parallel(args.jobs, return_as="generator")(tasks):
        print(line, flush=True)


if __name__ == "__main__":
    main()
