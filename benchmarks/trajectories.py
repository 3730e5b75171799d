"""Time trajectory models here and in lme4, on synthetic lactations of the size of the paper's.

    python benchmarks/trajectories.py [--cows 9277] [--sires 464] [--repeats 3]

It needs Rscript with lme4. Times include building the model and the standard errors.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import trajectories_data as synthetic

from sm_combined import LinearMixed

MODELS = {
    "SAD(1) + SAD(3)": "y ~ C(t) + sad(t|sire, order=1) + sad(t|cow, order=3)",
    "quadratic + quadratic": "y ~ C(t) + rr(t|sire, degree=2) + rr(t|cow, degree=2)",
}
R_CODE = """
suppressMessages(library(lme4))
data <- read.csv("records.csv")
data$p1 <- 2 * (data$t - min(data$t)) / diff(range(data$t)) - 1
data$p2 <- (3 * data$p1^2 - 1) / 2
seconds <- system.time(
  fit <- lmer(y ~ factor(t) + (p1 + p2 | sire) + (p1 + p2 | cow), data))[["elapsed"]]
cat(seconds, sprintf("%.6f", logLik(fit)), length(fit@optinfo$conv$lme4$messages))
"""


def records(sires, cows):
    times = np.arange(1, 11)
    genetic = synthetic.sad(times, 0.08, [-0.6, 0.9], [0.92])
    individual = synthetic.sad(times, 2.0, [-0.3, 0.8], [0.6, 0.2, 0.1])
    return synthetic.lactations(1, sires, cows, times, genetic, individual, 1.5)


def ours(formula, data, repeats):
    LinearMixed(formula, records(30, 300)).fit()  # loads the compiled code
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = LinearMixed(formula, data).fit()
        seconds.append(time.perf_counter() - start)
    return np.median(seconds), result.llf, result.converged


def lme4(data):
    with tempfile.TemporaryDirectory() as folder:
        data.to_csv(Path(folder, "records.csv"), index=False)
        output = subprocess.check_output(["Rscript", "-e", R_CODE], cwd=folder, text=True)
    seconds, llf, complaints = map(float, output.split())
    return seconds, llf, not complaints


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in [("cows", 9277), ("sires", 464), ("repeats", 3)]:
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    data = records(options.sires, options.cows)
    rows = {f"sm_combined, {name}": ours(f, data, options.repeats) for name, f in MODELS.items()}
    rows["lme4, quadratic + quadratic"] = theirs = lme4(data)
    table = pd.DataFrame(rows.values(), rows.keys(), ["seconds", "REML log L", "converged"])
    table["lme4's time over this"] = theirs[0] / table["seconds"]
    print(table.round(3).to_string())


if __name__ == "__main__":
    main()
