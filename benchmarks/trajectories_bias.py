"""Recover known genetic parameters from repeated synthetic sets of trajectories.

    python benchmarks/trajectories_bias.py [--runs 400]

Each set has 150 sires, 1,500 daughters and six unequally spaced occasions, with a tenth of the
records lost. ``z`` is the bias over its Monte Carlo error, and ``covered`` the share of 95% limits.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
import trajectories_data as synthetic

from sm_combined import LinearMixed

TIMES = np.array([1, 2, 3, 5, 7, 10])
SHOWN = [0, 3, 5]
K = np.array([[0.25, 0.04, -0.02], [0.04, 0.1, 0.0], [-0.02, 0.0, 0.06]])
# The terms, the sires' and the cows' covariance, the white noise, and the true sire parameters.
SCENARIOS = {
    "SAD(1) + SAD(2)": (
        "sad(t|sire) + sad(t|cow, order=2)",
        synthetic.sad(TIMES, 0.1, [-0.3, 0.4], [0.8]),
        synthetic.sad(TIMES, 1, [0.2, 0.3], [0.6, 0.2]),
        0.5,
        [0.1, -0.3, 0.4, 0.8],
    ),
    "CP + CP": (
        "cp(t|sire) + cp(t|cow)",
        synthetic.cp(TIMES, 0.3, [0.5], 0.9),
        synthetic.cp(TIMES, 2, [0.2], 0.8),
        0.5,
        [0.3, 0.5, 0.9],
    ),
    "RR(2) + RR(2)": (
        "rr(t|sire) + rr(t|cow)",
        synthetic.rr(TIMES, K),
        synthetic.rr(TIMES, np.diag([1.5, 0.5, 0.3])),
        0.8,
        K[np.tril_indices(3)],
    ),
    "AR(1) + US": (
        "ar1(t|sire) + us(t|cow)",
        synthetic.ar1(TIMES, 0.3, [], 0.8),
        synthetic.sad(TIMES, 1.5, [0.2, 0.3], [0.6]),
        0.0,
        [0.3, 0.8],
    ),
}


def one_run(seed, terms, genetic, individual, noise, truths):
    """Estimates with their limits and true values; None if the fit did not converge."""
    data = synthetic.lactations(seed, 150, 1500, TIMES, genetic, individual, noise)
    data = data.sample(frac=0.9, random_state=seed)
    result = LinearMixed(f"y ~ C(t) + {terms}", data, residual=noise > 0).fit()
    if not result.converged:
        return None
    own = result.conf_int().set_axis(["lower", "upper"], axis=1).assign(estimate=result.params)
    curve = result.trajectory("sire", TIMES[SHOWN])
    heritability = curve.heritability("half_sib").rename(lambda t: f"h2({t})")
    correlation = curve.correlations()[:1].set_axis(["genetic correlation(1, 5)"])
    table = pd.concat([own.filter(like="(sire", axis=0), heritability, correlation])
    shares = 4 * genetic.diagonal() / (genetic.diagonal() + individual.diagonal() + noise)
    between = genetic[0, 3] / np.sqrt(genetic[0, 0] * genetic[3, 3])
    return table.assign(truth=[*truths, *shares[SHOWN], between])


def study(scenario, seeds):
    tables = [one_run(seed, *scenario) for seed in seeds]
    table = pd.concat(tables)
    table["covered"] = (table.lower <= table.truth) & (table.truth <= table.upper)
    groups = table.groupby(level=0, sort=False)
    means = groups[["truth", "estimate", "covered"]].mean().assign(sd=groups.estimate.std())
    means["z"] = (means.estimate - means.truth) / groups.estimate.sem()
    return means, sum(found is not None for found in tables)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=400)
    runs = parser.parse_args().runs
    warnings.simplefilter("ignore")
    for at, (name, scenario) in enumerate(SCENARIOS.items()):
        table, converged = study(scenario, range(at * runs, (at + 1) * runs))
        print(f"\n{name}: {converged} of {runs} converged\n{table.round(3)}", flush=True)


if __name__ == "__main__":
    main()
