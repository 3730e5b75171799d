"""How often drop1, compare and covtest reject a true null at 5%, in small synthetic trials.

python benchmarks/likelihood_tests.py [--runs 400]
"""

import argparse
import warnings
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
from trial_designs import DESIGNS, OUTCOMES


def one_run(design, family, seed):
    rng, outcome = np.random.default_rng(seed), OUTCOMES[family]
    trial = DESIGNS[design](rng)
    smaller = replace(trial, formula=trial.formula.replace(trial.null, "1", 1))
    full, reduced = (
        outcome.model_of(np.random.default_rng([*seed, 1]), t).fit() for t in (trial, smaller)
    )
    found = {"drop1": full.drop1().p[trial.null], "compare": reduced.compare(full).tests.p.iloc[0]}
    without_variance = outcome.model_of(rng, replace(trial, effects={})).fit()
    found["covtest"] = without_variance.covtest(*trial.variances).p.iloc[0]
    return {name: p < 0.05 for name, p in found.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=400)
    runs = parser.parse_args().runs
    warnings.simplefilter("ignore")
    families = [family for family in OUTCOMES if family != "times"]
    for design, family in product(["pens", "randomised blocks", "sires"], families):
        rates = pd.DataFrame([one_run(design, family, [0, n]) for n in range(runs)]).mean()
        print(
            f"| {design} | {family} | {' | '.join(f'{100 * x:.1f}' for x in rates)} |", flush=True
        )


if __name__ == "__main__":
    main()
