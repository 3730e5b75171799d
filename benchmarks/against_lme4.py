"""Fit small, awkward synthetic linear mixed models here and in lme4, and compare the maxima.

    python benchmarks/against_lme4.py [--sets 300]

It needs Rscript with lme4. A set is a fault if our fit is not converged or is 1e-5 lower.
"""

import argparse
import subprocess
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from sm_combined import DataError, LinearMixed

TERMS = [
    "(1|a)",
    "(1|a) + (1|b)",
    "(1|a/b)",
    "(1 + x|a)",
    "(1 + x|a) + (1|b)",
    "(1 + x + z|a)",
    "(1|a) + (1|b) + (1|a:b)",
    "(1 + x||a) + (1 + z|b)",
]
R_CODE = """
suppressMessages(library(lme4))
jobs <- read.csv("jobs.csv")
for (i in seq_len(nrow(jobs))) {
  data <- read.csv(paste0(jobs$seed[i], ".csv"), colClasses = c(a = "factor", b = "factor"))
  fit <- try(suppressWarnings(suppressMessages(
    lmer(as.formula(jobs$formula[i]), data, REML = jobs$reml[i] == "True"))), silent = TRUE)
  cat(if (inherits(fit, "try-error")) "nan" else sprintf("%.9f", logLik(fit)), "\\n")
}
"""


def draw(seed):
    """Few unbalanced groups, with standard deviations from 0 to 300 times the residual one."""
    rng = np.random.default_rng(seed)
    rows, groups = rng.integers(30, 120), rng.integers(3, 10, 2)
    a, b = (rng.choice(n, rows, p=rng.dirichlet(np.full(n, 2.0))) for n in groups)
    x, z = rng.normal(rng.choice([0, 5]), 1, (2, rows))
    sd = rng.choice([0, 0.1, 0.5, 1, 3, 300], 5, p=[0.25, 0.2, 0.2, 0.15, 0.15, 0.05])
    effects = sd[:, None] * rng.normal(size=(5, 100))
    y = x + effects[0, a] + effects[1, b] + effects[2, 10 * a + b] / 3 + rng.normal(size=rows)
    y += (effects[3, a] * x + effects[4, a] * z) / 3
    data = pd.DataFrame({"y": y * 10.0 ** rng.integers(-3, 5), "x": x, "z": z, "a": a, "b": b})
    return data, f"y ~ x + {TERMS[seed % len(TERMS)]}", bool(rng.integers(2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=300)
    sets = [draw(seed) for seed in range(parser.parse_args().sets)]
    with tempfile.TemporaryDirectory() as folder:
        for seed, (data, _, _) in enumerate(sets):
            data.to_csv(Path(folder, f"{seed}.csv"), index=False)
        jobs = pd.DataFrame([job[1:] for job in sets], columns=["formula", "reml"])
        jobs.to_csv(Path(folder, "jobs.csv"), index_label="seed")
        output = subprocess.check_output(["Rscript", "-e", R_CODE], cwd=folder, text=True)
    tally = Counter()
    warnings.simplefilter("ignore")
    for seed, ((data, formula, reml), theirs) in enumerate(zip(sets, output.split(), strict=True)):
        try:
            result = LinearMixed(formula, data).fit(reml)
        except DataError as error:
            tally["refused"] += 1
            print(f"seed {seed}, {formula}: lme4 gives {theirs}. {error}")
            continue
        gain = result.llf - float(theirs)
        is_fault = not result.converged or gain < -1e-5
        tally["fault" if is_fault else "higher than lme4" if gain > 1e-3 else "the same"] += 1
        if is_fault:
            print(f"seed {seed}, {formula}: {gain:.2g} above lme4. {result.failure}")
    print(dict(tally))


if __name__ == "__main__":
    main()
