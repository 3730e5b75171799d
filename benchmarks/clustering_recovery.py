"""How well Ward-MLM recovers known groups in synthetic collections.

    python benchmarks/clustering_recovery.py [starts] [covariances] [number] [--sets 20]

Recovery is the mean corrected Rand index against the true groups.
"""

import argparse
import warnings
from itertools import product

import numpy as np
import pandas as pd
from clustering_data import collection, model_of

from sm_combined.clustering import agreement
from sm_combined.clustering.mixture import maximise

KINDS = {
    "informative": {"concentration": 0.5},
    "informative, linked": {"concentration": 0.5, "linked": True},
    "nearly noise": {"concentration": 5},
}


def freed_once(result):
    """The obvious cure for the zeros: the published EM from Ward's groups, softened by a tenth."""
    weights = 0.9 * np.eye(result.n_groups)[result.ward_labels].T + 0.1 / result.n_groups
    return maximise(result._sample, weights, True, 1e-6, 10_000).mixture.weights.argmax(axis=0)


def starts(sets):
    """300 accessions in 4 groups, with 4 continuous traits."""
    rows = []
    for traits, kind, seed in product((2, 4, 8, 16), KINDS, range(sets)):
        data = collection([1, traits, seed], categorical=traits, **KINDS[kind])
        model = model_of(data)
        published, smoothed = model.fit(4, start="ward"), model.fit(4)
        found = {
            "Ward alone": published.ward_labels,
            "published": published.labels,
            "softened": freed_once(published),
            "smoothed": smoothed.labels,
        }
        row = {name: agreement(labels, data.group)["rand"] for name, labels in found.items()}
        row |= {"published moves nobody": published.n_moved == 0}
        rows.append({"categorical": traits, "kind": kind} | row)
    table = pd.DataFrame(rows).set_index(["categorical", "kind"]).astype(float)
    means = table.groupby(level=[0, 1]).mean()
    means.loc[("all", ""), :] = table.mean()
    return means


def covariances(sets):
    """4 groups, with 6 continuous traits and 2 categorical ones. Both models must fit to count."""
    rows = []
    for truth, n, seed in product(("homogeneous", "heterogeneous"), (200, 600), range(2 * sets)):
        unequal = truth == "heterogeneous"
        data = collection([2, n, seed], n, 4, 6, 2, spread=1.0, heterogeneous=unequal)
        both = model_of(data).compare(4, data.group)
        row = {"truth": truth, "accessions": n, "fitted": not both.failures}
        if not both.failures:
            row |= both.to_frame().loc["rand_known"].to_dict() | {"BIC right": both.best == truth}
        rows.append(row)
    return (
        pd.DataFrame(rows)
        .set_index(["truth", "accessions"])
        .astype(float)
        .groupby(level=[0, 1], sort=False)
        .mean()
    )


def number(sets):
    """The share of collections, of 2 to 6 groups, in which each rule finds their number."""
    rows = []
    for traits, n, seed in product((0, 4), (200, 1000), range(2 * sets)):
        groups = 2 + seed % 5
        model = model_of(collection([3, n, seed], n, groups, 6, traits))
        row = {"upper tail": model.upper_tail() == groups, "fit()": model.fit().n_groups == groups}
        rows.append({"categorical": traits, "accessions": n} | row)
    return pd.DataFrame(rows).groupby(["categorical", "accessions"]).mean()


def main():
    studies = {study.__name__: study for study in (starts, covariances, number)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=list(studies))
    parser.add_argument("--sets", type=int, default=20)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "No combination of categories")
    for name in args.studies:
        print(studies[name].__doc__, studies[name](args.sets).round(2).to_string(), "", sep="\n")


if __name__ == "__main__":
    main()
