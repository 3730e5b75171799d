"""Ward-MLM beside R's daisy, hclust and mclust, on synthetic collections and one thread.

    python benchmarks/clustering.py speed [--accessions 10000]
    python benchmarks/clustering.py agreement [--sets 100]

It needs Linux, and Rscript with cluster and mclust. Each timed run is a process of its own. The
clock runs from a data frame in memory to the groups, and memory is the peak of the whole process.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
from clustering_data import collection, model_of

from sm_combined import DataError

MODELS = {"homogeneous": "EEE", "heterogeneous": "VVV"}
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
# A title, the arguments of the collection, the covariance, and the groups to fit (0 to choose).
WORKLOADS = [
    ("5 distinct groups", {"spread": 1.0}, "homogeneous", 5),
    ("5 distinct groups", {"spread": 1.0, "heterogeneous": True}, "heterogeneous", 5),
    ("5 overlapping groups", {"spread": 0.4}, "homogeneous", 5),
    ("5 overlapping groups", {"spread": 0.4, "heterogeneous": True}, "heterogeneous", 5),
    ("3 groups fitted as 5", {"spread": 1.0, "groups": 3}, "homogeneous", 5),
    ("3 groups fitted as 5", {"spread": 1.0, "groups": 3}, "heterogeneous", 5),
    ("Number of groups chosen", {"spread": 1.0}, "homogeneous", 0),
    ("8 traits categorical", {"continuous": 12, "categorical": 8}, "homogeneous", 5),
]


def run(command):
    """The numbers that a process prints, a row for each line, and its peak memory in GB."""
    command = [str(word) for word in command]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | ONE_THREAD) as process:
        output = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{' '.join(command[:5])} failed.")
    return np.loadtxt(output.splitlines(), ndmin=2), usage.ru_maxrss * 1024 / 1e9


def in_r(files, groups, covariance, tolerance=0):
    script = Path(__file__).with_suffix(".R")
    return run(["Rscript", script, groups, MODELS[covariance], tolerance, *files])


def fit_one(file, groups, covariance):
    data = pd.read_csv(file)
    start = time.perf_counter()
    result = model_of(data).fit(int(groups) or None, covariance)
    print(time.perf_counter() - start, result.llf)


def speed(folder, accessions):
    print(f"{accessions} accessions, 20 traits. mclust stops at its default tolerance.\n")
    print(
        "| Collection | Covariance | Seconds | GB | R: seconds | GB | Ratio | Ours less its llf |"
    )
    print("|---|---|---|---|---|---|---|---|")
    file = folder / "traits.csv"
    for title, options, covariance, groups in WORKLOADS:
        data = collection(1, accessions, **({"groups": 5, "continuous": 20} | options))
        data.drop(columns="group").to_csv(file, index=False)
        [(own, llf)], memory = run([sys.executable, __file__, "fit", file, groups, covariance])
        beside = " | | | "
        if groups and "categorical" not in options:
            [(other, other_llf)], other_memory = in_r([file], groups, covariance)
            beside = (
                f"{other:.1f} | {other_memory:.2f} | {other / own:.1f}x | {llf - other_llf:.2f}"
            )
        print(f"| {title} | {covariance} | {own:.1f} | {memory:.2f} | {beside} |", flush=True)


def agreement(folder, sets):
    """Fit 4 groups to 2 to 5 true ones, with both programs run until EM has stopped."""
    tables = [
        collection(seed, 100 + 5 * seed, 2 + seed % 4, 2 + seed % 5, heterogeneous=seed % 3 == 0)
        for seed in range(sets)
    ]
    files = [folder / f"{seed}.csv" for seed in range(sets)]
    for data, file in zip(tables, files, strict=True):
        data.drop(columns="group").to_csv(file, index=False)
    for covariance in MODELS:
        theirs, tally = in_r(files, 4, covariance, 1e-14)[0][:, 1], Counter()
        for data, file, llf in zip(tables, files, theirs, strict=True):
            try:
                result = model_of(data).fit(4, covariance)
            except DataError as error:
                tally["refused"] += 1
                print(f"Set {file.stem}: mclust gives {llf}. {error}")
                continue
            rand = result.agreement(np.loadtxt(f"{file}.groups"))["rand"]
            is_equal = abs(result.llf - llf) < 1e-6 and rand == 1
            tally["equal" if is_equal else "different"] += 1
            if not is_equal:
                print(f"Set {file.stem}: {result.llf - llf:.2g} above mclust; Rand {rand:.3f}")
        print(covariance, dict(tally))


def main():
    if sys.argv[1:2] == ["fit"]:
        fit_one(*sys.argv[2:])
        return
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["speed", "agreement"], nargs="?", default="speed")
    parser.add_argument("--accessions", type=int, default=10_000)
    parser.add_argument("--sets", type=int, default=100)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.table == "speed":
            speed(Path(folder), args.accessions)
        else:
            agreement(Path(folder), args.sets)


if __name__ == "__main__":
    main()
