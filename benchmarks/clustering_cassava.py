"""The published Ward-MLM method on 168 cassava accessions, beside figures computed in R.

    python benchmarks/clustering_cassava.py cassava.csv

The file is the table ``cassava_CC`` of the R package EvaluateCore, from the International Institute
of Tropical Agriculture. It is not distributed here. The tree's figures are those of daisy and
hclust, and the fits without categorical traits those of mclust. The other fits come from a separate
implementation of EM in R.
"""

import sys
import warnings

import numpy as np
import pandas as pd

from sm_combined.clustering import WardMLM

CONTINUOUS = ["NMSR", "TFWSR", "TFWSS", "SRDM"]
# The distance of the first two accessions, the mean distance, the top heights, the upper-tail rule.
TREE = "0.272344 0.337982 11.10231 7.25813 6.39418 4.97206 5"
# llf, Mahalanobis, Krzanowski, membership, Rand and Jaccard with Ward, then the groups' sizes.
FITS = {
    ("STRC", 3, "homogeneous"): "-1015.7230 10.446 0.6667 0.9971 0.6629 0.6659 97 68 3",
    ("STRC LNGS", 3, "homogeneous"): "-1191.3459 0.2683 1.0000 1.0000 1.0000 1.0000 66 58 44",
    ("STRC LNGS", 7, "homogeneous"): (
        "-1173.1099 2.538 0.9524 0.9917 0.8926 0.8373 44 37 30 28 14 10 5"
    ),
    ("STRC LNGS", 7, "heterogeneous"): (
        "-1126.0529 2.851 0.9524 0.9866 0.9081 0.8578 44 30 28 26 16 14 10"
    ),
    ("", 3, "homogeneous"): "-894.7803 11.953 0.0000 0.9199 0.1458 0.3426 105 54 9",
    ("", 3, "heterogeneous"): "-869.5106 9.166 0.0000 0.8941 0.3903 0.4368 65 61 42",
}


def agrees(title, values, expected):
    """Print the values to the digits of the expected ones, and say whether they are the same."""
    pairs = zip(values, expected.split(), strict=True)
    found = " ".join(f"{value:.{len(text.partition('.')[2])}f}" for value, text in pairs)
    print(f"{title}: {found}", "(agrees)" if found == expected else f"(expected {expected})")
    return found == expected


def main(file):
    warnings.filterwarnings("ignore", "No combination of categories")
    data = pd.read_csv(file)
    data[CONTINUOUS[:3]] = np.log1p(data[CONTINUOUS[:3]])
    model = WardMLM(data, CONTINUOUS, ["STRC", "LNGS"])
    distances = model.gower().to_numpy()[np.triu_indices(len(data), 1)]
    values = [distances[0], distances.mean(), *model.linkage[:-5:-1, 2], model.upper_tail()]
    verdicts = [agrees("Tree", values, TREE)]
    for (traits, groups, covariance), expected in FITS.items():
        res = WardMLM(data, CONTINUOUS, traits.split()).fit(groups, covariance, start="ward")
        values = [res.llf, *res.quality().iloc[:3], *res.agreement(res.ward_labels), *res.sizes]
        verdicts.append(agrees(f"{traits or 'No categories'}, {covariance}", values, expected))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
