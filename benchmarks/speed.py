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


PEERS = ("glmm", "gpboost", "lme4", "glmmTMB")
# Each workload at each approximation. Our "quad" adds points until the integral is exact.
RACES = [
    *(
        (name, method)
        for name in ("trial", "counts_100k", "poisson_100k", "binomial_50k")
        for method in ("quad", "laplace")
    ),
    ("slopes_50k", "laplace"),
    ("crossed_50k", "laplace"),
    ("lmm_crossed_100k", "reml"),
]
# Our run, and another to set it beside, where no peer fits the model by that method.
SCALINGS = [
    (ours("survival_100k"), ours("counts_100k", "quad")),
    (ours("counts_1m"), ours("counts_100k", "quad")),
    (ours("crossed_50k"), ours("crossed_50k", "laplace")),
    (ours("animal_20k", "laplace"), ours("counts_100k", "quad")),
    (ours("animal_20k"), ours("animal_20k", "laplace")),
    (ours("maize", "pql"), ours("maize")),
    (ours("counts_100k", "pql"), ours("counts_100k", "pql", 0.1)),
    (ours("counts_100k", "moments"), ours("counts_100k", "moments", 0.1)),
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
    if method == "reml":
        result = model.fit()
    else:  # the peers maximise the plain likelihood
        result = model.fit(method=method, nobound=method == "pql", reml=False)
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
        repeats = 1 + 4 * (repeats > 7) if run.program in peers.R_PEERS else max(3, repeats // 2)
        result = peers.run(run.program, workload, run.method, repeats)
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


def race(workload, method, seed, rivals):
    """A peer counts as correct if its log-likelihood is within 0.01 of ours."""
    (own, llf), cells, correct = measure(ours(workload, method), seed), [], []
    for peer in rivals:
        try:
            seconds, other = measure(Run(peer, workload, method), seed)
        except (peers.Unsupported, subprocess.TimeoutExpired) as reason:
            cells.append("" if isinstance(reason, peers.Unsupported) else "over 20")
            continue
        correct += [seconds] * (abs(other - llf) < 0.01)
        cells.append(f"{seconds:.3g}" + f" ({other - llf:+.2f})" * (abs(other - llf) >= 0.01))
    ratio = min(correct, default=float("nan")) / own
    verdict = f"{ratio:.1f}x" + " (under 2x)" * (ratio < 2)
    return f"| {workload} | {method} | {own:.3g} | {' | '.join(cells)} | {verdict} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression on workloads")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--peers", nargs="*", default=PEERS, help="R's two take seven minutes")
    args = parser.parse_args()
    print(
        f"| Workload | Method | Ours | {' | '.join(args.peers)} | Over the fastest correct peer |"
    )
    print("|---" * (len(args.peers) + 4) + "|")
    for workload, method in RACES:
        if re.search(args.pattern, workload):
            print(race(workload, method, args.seed, args.peers), flush=True)
    print("\n| Workload | Method | Seconds | Beside | Times its time |\n|---|---|---|---|---|")
    for first, second in SCALINGS:
        if re.search(args.pattern, first.workload):
            own, other = measure(first, args.seed)[0], measure(second, args.seed)[0]
            beside = f"{second.workload}, {second.method}" + ", a tenth" * (second.scale != 1)
            print(
                f"| {first.workload} | {first.method} | {own:.3g} | {beside} | {own / other:.1f} |"
            )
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
