"""Fit small synthetic crossed, nested and pedigree designs of counts and times by default.

    python benchmarks/hard_designs.py [--sets 300] [--first 0]

A set is a fault if the fit raises, fails without naming a limit, lacks a standard error, or ends
below one of its sub-models.
"""

import argparse
import warnings
from collections import Counter

import numpy as np
import pandas as pd

from sm_combined import Pedigree, PoissonGammaNormal, WeibullGammaNormal

TERMS = ["(1|a) + (1|b)", "(1|a/b)", "(1|animal)", "(x|a) + (1|b)", "(1|animal) + (1|b)"]


def draw(seed):
    """Few unbalanced groups, with deviations from 0 to 2.5 and means from 0.3 to 1000."""
    rng = np.random.default_rng(seed)
    rows, terms = rng.integers(60, 200), TERMS[seed % len(TERMS)]
    a, b = (rng.integers(0, n, rows) for n in rng.integers(4, 12, 2))
    x, sd = rng.normal(size=rows), rng.choice([0, 0.2, 0.6, 1, 2.5], 2, p=[0.2, 0.2, 0.3, 0.2, 0.1])
    data = pd.DataFrame({"x": x, "a": a, "b": b, "animal": np.arange(rows) + 100})
    eta = 0.3 * x + sd[0] * rng.normal(size=12)[a] + sd[1] * rng.normal(size=12)[b] * ("b" in terms)
    options = {}
    if "animal" in terms:
        parents = {"id": data.animal, "sire": a + 1, "dam": rng.integers(20, 50, rows)}
        options["relationships"] = {"animal": Pedigree(pd.DataFrame(parents))}
        eta += sd[0] * rng.normal(size=rows)
    k = rng.choice([0, 0.3, 1])
    rate = np.exp(eta) * (rng.gamma(1 / k, k, rows) if k else 1)
    if seed // len(TERMS) % 3:
        data["y"] = rng.poisson(rng.choice([0.3, 3, 20, 1000]) * rate)
        return PoissonGammaNormal(f"y ~ x + {terms}", data, **options)
    time = (rng.exponential(size=rows) / rate) ** (1 / 2)
    end = np.quantile(time, rng.choice([0.4, 1]))
    data["time"], data["event"] = np.minimum(time, end), time <= end
    return WeibullGammaNormal(f"Surv(time, event) ~ x + {terms}", data, **options)


def judge(seed):
    """How the fit ended, and what is wrong with it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result = draw(seed).fit(reml=False)
        if not result.converged:
            named = "has no maximum" in result.failure
            return "no optimum", None if named else result.failure
        fits = result.compare().results.values()
    shortfall = max(fit.llf for fit in fits if fit.converged) - list(fits)[-1].llf
    fault = f"{shortfall:.2g} below a sub-model" if shortfall > 1e-3 else None
    if not np.isfinite(result.bse.drop(result.at_boundary)).all():
        fault = "a standard error is missing"
    return result.method, fault


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=300)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    args, tally = parser.parse_args(), Counter()
    for seed in range(args.first, args.first + args.sets):
        ending, fault = judge(seed)
        tally["fault" if fault else ending] += 1
        if fault:
            print(f"seed {seed}, {TERMS[seed % len(TERMS)]}, {ending}: {fault}", flush=True)
    print(dict(tally))


if __name__ == "__main__":
    main()
