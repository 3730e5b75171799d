"""How often tests at 5% reject a model that holds, on synthetic data.

python benchmarks/false_alarms.py covtest [--runs 1000]
python benchmarks/false_alarms.py diagnose [--runs 200]
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from synthetic import SIZE, draw

from sm_combined import LinearMixed, PoissonGammaNormal


def slopes(rng):
    data = pd.DataFrame({"g": np.repeat(np.arange(40), SIZE), "x": rng.normal(size=40 * SIZE)})
    data["y"] = rng.normal(size=40)[data.g] + rng.normal(size=len(data))
    return LinearMixed("y ~ x + (x|g)", data).fit().covtest("var(g, x)")


def poisson(rng):
    data = pd.DataFrame({"g": np.repeat(np.arange(40), SIZE)})
    data["y"] = rng.poisson(np.exp(rng.normal(1.5, 0.4, 40)[data.g]))
    return PoissonGammaNormal("y ~ (1|g)", data).fit().covtest("gamma_variance")


def no_groups(family, **options):
    return lambda rng: draw(family, 40, 0, rng).model.fit(**options).covtest("zerog")


NULLS = {
    "counts, no group variance": no_groups("counts"),
    "the same, by pseudo-likelihood": no_groups("counts", method="pql"),
    "counts, no gamma variance": poisson,
    "times, no group variance": no_groups("times"),
    "proportions, no group variance": no_groups("proportions"),
    "measurements, no group variance": no_groups("measurements"),
    "the same, without bounds": no_groups("measurements", nobound=True),
    "measurements, no random slope": slopes,
}


def covtest(runs, rng):
    print("| Null | Distribution | Rejected |\n|---|---|---|")
    for name, test in NULLS.items():
        table = pd.concat(test(rng) for _ in range(runs))
        print(
            f"| {name} | {table.distribution.iloc[0]} | {(table.p <= 0.05).mean():.1%} |",
            flush=True,
        )


def diagnose(runs, rng):
    rates = {}
    for family in ("counts", "times", "proportions", "measurements"):
        fits = (draw(family, 20, 0.5, rng).model.fit() for _ in range(runs))
        # With 39 refits, 5% is a level that a two-sided Monte Carlo test can have exactly.
        flags = [res.diagnose(39, seed=rng, progress=False).tests.flagged for res in fits]
        rates[family] = pd.DataFrame(flags).mean()
    print(pd.DataFrame(rates).T.to_string(float_format="{:.1%}".format, na_rep=""))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["covtest", "diagnose"])
    parser.add_argument("--runs", type=int)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    study, runs = (covtest, 1000) if args.study == "covtest" else (diagnose, 200)
    study(args.runs or runs, np.random.default_rng(1))
