"""Bias in heritability by Laplace's method and by the default, on synthetic designs.

    python benchmarks/laplace_bias.py [--runs 100] [PATTERN]

Bias is the mean estimate over the true value, less one, for narrow-sense heritability of counts and
latent heritability otherwise. Its Monte Carlo standard error is in brackets.
"""

import argparse
import re
import warnings

import numpy as np
import pandas as pd
from scipy import special

from sm_combined import BinomialBetaNormal, Pedigree, PoissonGammaNormal, WeibullGammaNormal

# name: (design, outcome, genetic variance, gamma variance, typical count, odds or share censored)
CASES = {
    "animal, counts of 5, gamma": ("animal", "count", 0.2, 0.2, 5),
    "animal, counts of 1, gamma": ("animal", "count", 0.3, 0.3, 1),
    "animal, counts of 1": ("animal", "count", 0.3, 0, 1),
    "animal, counts of 0.3": ("animal", "count", 0.5, 0, 0.3),
    "animal, times": ("animal", "time", 0.5, 0, 0),
    "animal, times, gamma": ("animal", "time", 0.5, 0.3, 0),
    "animal, times, 70% censored": ("animal", "time", 0.5, 0, 0.7),
    "animal, 0/1": ("animal", "binary", 1.0, 0, 0.5),
    "crossed, 0/1": ("crossed", "binary", 1.0, 0, 0.5),
    "crossed, counts of 0.3, gamma": ("crossed", "count", 0.5, 0.3, 0.3),
    "crossed, times, 70% censored": ("crossed", "time", 0.5, 0, 0.7),
}
BLOCK_VARIANCE, WEIBULL_SHAPE = 0.2, 1.5


def animals(rng, variance, cohort=400, generations=5):
    """One record each. Every generation has 20 sires, and about two offspring to a dam."""
    size = cohort * generations
    parents, values = np.full((size, 2), -1), rng.normal(0, np.sqrt(variance), size)
    for start in range(cohort, size, cohort):
        born = slice(start, start + cohort)
        parents[born] = start - cohort + rng.integers([0, cohort // 2], [20, cohort], (cohort, 2))
    frame = pd.DataFrame({"id": np.arange(size), "sire": parents[:, 0], "dam": parents[:, 1]})
    pedigree = Pedigree(frame)
    inbreeding = pedigree.inbreeding.to_numpy()
    for start in range(cohort, size, cohort):
        born = slice(start, start + cohort)
        sampling = 0.5 - inbreeding[parents[born]].sum(axis=1) / 4
        values[born] = values[parents[born]].mean(axis=1) + np.sqrt(sampling) * values[born]
    return pd.DataFrame({"g": frame["id"]}), values, "(1|g)", {"g": pedigree}


def crossed(rng, variance, genotypes=500, blocks=40):
    """Each genotype has three records, in blocks drawn at random."""
    g, block = np.arange(3 * genotypes) // 3, rng.integers(0, blocks, 3 * genotypes)
    values = rng.normal(0, np.sqrt(variance), genotypes)[g]
    values += rng.normal(0, np.sqrt(BLOCK_VARIANCE), blocks)[block]
    return pd.DataFrame({"g": g, "block": block}), values, "(1|g) + (1|block)", {}


def run(case, seed):
    """The true heritability, and the estimate by each method; NaN where a fit fails."""
    design, outcome, genetic, k, level = CASES[case]
    rng = np.random.default_rng(seed)
    data, values, terms, related = {"animal": animals, "crossed": crossed}[design](rng, genetic)
    total = genetic + BLOCK_VARIANCE * (design == "crossed")
    rate = np.exp(values) * (rng.gamma(1 / k, k, values.size) if k else 1)
    options = {"overdispersion": k > 0, "relationships": related}
    if outcome == "count":
        data["y"] = rng.poisson(level * rate)
        model, definition = PoissonGammaNormal(f"y ~ {terms}", data, **options), "narrow"
        truth = genetic / (np.exp(-total / 2) / level + (1 + k) * np.exp(total) - 1)
    elif outcome == "binary":
        data["y"] = rng.random(rate.size) < 1 - 1 / (1 + level * rate)
        model, definition = BinomialBetaNormal(f"y ~ {terms}", data, **options), "latent"
        truth = genetic / (total + np.pi**2 / 3)
    else:
        time = (rng.exponential(size=rate.size) / rate) ** (1 / WEIBULL_SHAPE)
        end = np.quantile(time, 1 - level)
        data["time"], data["event"] = np.minimum(time, end), time <= end
        model = WeibullGammaNormal(f"Surv(time, event) ~ {terms}", data, **options)
        definition = "latent"
        truth = genetic / (total + np.pi**2 / 6 + (special.polygamma(1, 1 / k) if k else 0))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fits = [model.fit(method) for method in ("laplace", "auto")]
    ratios = [float(fit.heritability("g", definition)) if fit.converged else np.nan for fit in fits]
    return truth, *ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--runs", type=int, default=100)
    args = parser.parse_args()
    print("| Design | True value | Laplace | Default | Failures |\n|---|---|---|---|---|")
    for case in filter(re.compile(args.pattern).search, CASES):
        truth, *columns = np.array([run(case, seed) for seed in range(args.runs)]).T
        errors = [column[np.isfinite(column)] / truth[0] - 1 for column in columns]
        cells = [f"{e.mean():+.0%} ({e.std() / np.sqrt(e.size):.0%})" for e in errors]
        failures = ", ".join(str(args.runs - e.size) for e in errors)
        print(f"| {case} | {truth[0]:.3f} | {' | '.join(cells)} | {failures} |", flush=True)


if __name__ == "__main__":
    main()
