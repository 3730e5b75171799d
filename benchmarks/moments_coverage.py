"""How far the method of moments can be trusted: its intervals as the groups' variance grows.

python benchmarks/moments_coverage.py
"""

import warnings

import numpy as np
from synthetic import draw

from sm_combined import closed_form

RUNS = 500

warnings.simplefilter("ignore")
for variance in (0.02, 0.05, 0.1, 0.2, 0.4):
    true_icc, covered = closed_form.counts(1.5, variance, 0.2).icc, []
    for seed in range(RUNS):
        res = draw("counts", 50, variance, np.random.default_rng(seed)).model.fit("moments")
        lower, upper = res.icc().conf_int()
        low, high = res.conf_int().loc["var(g)"]
        covered.append([lower <= true_icc <= upper, low <= variance <= high])
    of_icc, of_variance = 100 * np.mean(covered, axis=0)
    print(f"| {variance} | {of_icc:.1f} | {of_variance:.1f} |", flush=True)
