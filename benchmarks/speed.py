"""Time sm_combined beside other packages, in one run on one thread, on synthetic workloads.

    python benchmarks/speed.py [--seed 1] [PATTERN]

The clock runs from a data frame in memory to estimates with standard errors. Times are medians.
The script also measures peak memory and the first fit of a new process.
"""

import peers  # first, because it limits the thread pools before NumPy loads

# isort: split
import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

from workloads import Workload, make

import sm_combined


class Run(NamedTuple):
    program: str
    workload: str
    method: str = "auto"
    scale: float = 1.0


def ours(workload, method="auto", scale=1.0):
    return Run("sm_combined", workload, method, scale)


# Our run, the run beside it, and the least that the second's time over the first's should be.
ROWS = [
    (ours("counts_100k"), Run("glmm", "counts_100k", "quad"), 20),
    (ours("counts_100k"), Run("gpboost", "counts_100k", "laplace"), 3),
    (ours("poisson_100k"), Run("glmm", "poisson_100k", "laplace"), 4),
    (ours("binomial_50k"), Run("glmm", "binomial_50k", "quad"), 5),
    (ours("binomial_50k", "laplace"), Run("glmm", "binomial_50k", "laplace"), 2),
    (ours("trial"), Run("glmm", "trial", "quad"), 2),
    (ours("slopes_50k", "laplace"), Run("glmm", "slopes_50k", "laplace"), 4),
    (ours("survival_100k"), ours("counts_100k"), 1 / 2.5),
    (ours("counts_1m"), ours("counts_100k"), 1 / 13),
    (ours("crossed_50k", "laplace"), Run("gpboost", "crossed_50k", "laplace"), 5),
    (ours("crossed_50k"), Run("gpboost", "crossed_50k", "laplace"), 5),
    (ours("lmm_crossed_100k"), Run("glmm", "lmm_crossed_100k", "reml"), 3),
    (ours("animal_20k", "laplace"), Run("gpboost", "counts_100k", "laplace"), 1 / 3),
    (ours("animal_20k"), Run("gpboost", "counts_100k", "laplace"), 1 / 3),
    (ours("maize", "pql"), ours("maize"), 1 / 10),
    (ours("counts_100k", "pql"), ours("counts_100k", "pql", 0.1), 1 / 13),
    (ours("counts_100k", "moments"), ours("counts_100k", "moments", 0.1), 1 / 13),
]
# A workload, its scale and the method.
MEMORY_ROWS = [("counts_1m", 1, "auto"), ("animal_20k", 5, "laplace")]

FIRST_FIT = """
import time, statsmodels.api
start = time.perf_counter()
from sm_combined import PoissonGammaNormal, datasets
PoissonGammaNormal("seizures ~ treatment + (1|patient)", datasets.load_epilepsy()).fit().bse
print(time.perf_counter() - start)
"""
# The kernel's record of the peak is reset once the data exist. Linux only.
PEAK_MEMORY = """
import re, time, speed
def megabytes(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024
workload = speed.make({workload!r}, {seed}, {scale})
open("/proc/self/clear_refs", "w").write("5")
before, start = megabytes("VmRSS"), time.perf_counter()
speed.fit(workload, {method!r})
peak, seconds = megabytes("VmHWM"), time.perf_counter() - start
print(f"{{seconds:.1f}} s; adds {{peak - before:.0f}} MB, for a peak of {{peak:.0f}} MB")
"""


def fit(workload, method):
    options = {} if workload.model == "LinearMixed" else {"overdispersion": workload.overdispersion}
    if workload.pedigree is not None:
        options["relationships"] = {"animal": sm_combined.Pedigree(workload.pedigree)}
    model = getattr(sm_combined, workload.model)(workload.formula, workload.data, **options)
    result = model.fit(method=method, nobound=method == "pql")
    assert result.converged
    assert result.bse_fe.notna().all()
    return result.llf


def data_for(name, seed, scale):
    if name != "maize":
        return make(name, seed, scale)
    data = sm_combined.datasets.load_maize().query("environment == 1")
    return Workload(data, "ntb ~ 1 + (1|genotype)", "PoissonGammaNormal", True, "quad", {})


@cache
def measure(run, seed):
    """Seconds and the log-likelihood."""
    workload = data_for(run.workload, seed, run.scale)
    repeats = 101 if len(workload.data) < 5000 else 7
    if run.program != "sm_combined":
        result = peers.run(run.program, workload, run.method, max(3, repeats // 2))
        return result["seconds"], result["llf"]
    fit(data_for(run.workload, seed + 1, 0.1), run.method)  # loads the compiled code
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        llf = fit(workload, run.method)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), llf


def in_new_process(code, **environment):
    command, here = [sys.executable, "-c", code], Path(__file__).parent
    output = subprocess.check_output(command, env=os.environ | environment, cwd=here, text=True)
    return output.strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression on workloads")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    print("| Workload | Method | Seconds | Beside | Seconds | Ratio | Target | Ours less its llf |")
    print("|---|---|---|---|---|---|---|---|")
    for first, second, target in ROWS:
        if not re.search(args.pattern, first.workload):
            continue
        (own, llf), (other, other_llf) = measure(first, args.seed), measure(second, args.seed)
        verdict = "" if other / own >= target else " (missed)"
        if first.workload == second.workload and first.program != second.program:
            beside = f"{second.program}, {second.method}"
            end = f"{other / own:.1f}x faster | {target}x{verdict} | {llf - other_llf:.4f}"
        else:
            beside = f"{second.program}, {second.method}, {second.workload}"
            beside += f" at scale {second.scale}" * (second.scale != 1)
            end = f"{own / other:.1f}x its time | {1 / target:.3g}x{verdict} | "
        print(f"| {first.workload} | {first.method} | {own:.3g} | {beside} | {other:.3g} | {end} |")
    for workload, scale, method in MEMORY_ROWS:
        if re.search(args.pattern, workload):
            code = PEAK_MEMORY.format(workload=workload, seed=args.seed, scale=scale, method=method)
            print(f"\n{workload} at scale {scale}, {method}: {in_new_process(code)}.")
    if not args.pattern:
        with tempfile.TemporaryDirectory() as empty:
            cold, warm = (float(in_new_process(FIRST_FIT, NUMBA_CACHE_DIR=empty)) for _ in range(2))
        print(f"Import and first fit: {cold:.1f} s after installation, {warm:.2f} s later on.")


if __name__ == "__main__":
    main()
