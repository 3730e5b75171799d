"""Write a saved file of every kind, and beside them the values that they must open with.

Run ``python freeze.py format_N`` once for each new format, with the code that writes it. The files
stand for those that users have saved, so this never overwrites a folder. All the data are
synthetic, but for the bundled Orobanche seeds.
"""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import sm_combined as sc
from sm_combined.clustering import WardMLM


def synthetic_trial() -> pd.DataFrame:
    """12 lines at 4 times in 2 blocks, with a response of each kind."""
    rng = np.random.default_rng(3)
    line, time, block = np.indices((12, 4, 2)).reshape(3, -1)
    x = rng.normal(size=line.size).round(2)
    plot = rng.normal(0, 0.4, (12, 2))[line, block]
    eta = 0.3 * x + rng.normal(0, 0.7, 12)[line] + plot
    walk = rng.normal(0, 0.6, (12, 2, 4)).cumsum(axis=2)[line, block, time]
    life = (rng.exponential(size=line.size) / np.exp(eta)) ** 0.5
    columns = {
        "line": [f"L{number}" for number in line],
        "plot": 2 * line + block + 1,
        "block": np.array(["east", "west"])[block],
        "pen": rng.integers(1, 7, line.size),
        "time": time + 1,
        "x": x,
        "height": (10 + eta + walk + rng.normal(0, 0.5, line.size)).round(3),
        "count": rng.poisson(np.exp(1.2 + eta) * rng.gamma(5, 0.2, line.size)),
        "sick": rng.binomial(4, 1 / (1 + np.exp(-eta))),
        "life": life.clip(0.01, 1.5).round(3),
        "died": (life < 1.5).astype(int),
    }
    return pd.DataFrame(columns)


def synthetic_pedigree() -> sc.Pedigree:
    """The lines, as offspring of parents that have no row of their own."""
    lines = [f"L{number}" for number in range(12)]
    sires = [f"S{number // 4}" for number in range(12)]
    dams = [f"D{number // 2}" if number else "0" for number in range(12)]
    return sc.Pedigree(pd.DataFrame({"id": lines, "sire": sires, "dam": dams}))


def synthetic_kinship() -> pd.DataFrame:
    """A singular genomic matrix of the lines."""
    markers = np.random.default_rng(4).integers(0, 3, (12, 60))
    return sc.genomic_matrix(pd.DataFrame(markers, [f"L{number}" for number in range(12)]))


def fits() -> dict:
    """A fit by each of the ways of fitting."""
    data = synthetic_trial()
    counts = sc.PoissonGammaNormal("count ~ x + block + (1|line)", data)
    sick = "cbind(sick, 4 - sick) ~ x + (1|line) + (1|pen)"
    germinated = "cbind(germinated, seeds - germinated) ~ variety * extract"
    animal = {"relationships": {"line": synthetic_pedigree()}}
    genomic = {"relationships": {"line": synthetic_kinship()}}
    arrays = np.column_stack([np.ones(len(data)), data.x])
    models = {
        "linear": sc.LinearMixed("height ~ np.exp(x) + block + (1|line) + (1|plot)", data),
        "linear_pedigree": sc.LinearMixed("height ~ x + (1|line)", data, **animal),
        "linear_genomic": sc.LinearMixed("height ~ x + (1|line)", data, **genomic),
        "linear_dispersion": sc.LinearMixed("height ~ (1|line)", data, dispersion="~ block"),
        "correlated_residuals": sc.LinearMixed("height ~ x + ar1(time|plot)", data, residual=False),
        "grouped": counts,
        "grouped_times": sc.WeibullGammaNormal(
            "Surv(life, died) ~ x + (1|line)", data, overdispersion=False
        ),
        "grouped_arrays": sc.PoissonGammaNormal(
            data["count"].to_numpy(), arrays, groups=data.line.to_numpy()
        ),
        "nested": sc.PoissonGammaNormal("count ~ x + (1|line/block)", data, overdispersion=False),
        "quasi": sc.QuasiGLM(germinated, sc.datasets.load_orobanche(), "binomial"),
    }
    crossed = sc.BinomialBetaNormal(sick, data, overdispersion=False)
    return {name: model.fit() for name, model in models.items()} | {
        "laplace": crossed.fit(method="laplace"),
        "propagation": crossed.fit(method="ep"),
        "pseudo": counts.fit(method="pql"),
        "pseudo_unbounded": crossed.fit(method="pql", nobound=True, residual_scale=True),
        "moments": counts.fit(method="moments"),
        "moments_times": sc.WeibullGammaNormal("life ~ (1|line)", data).fit(method="moments"),
    }


def everything() -> dict:
    """Every kind of object that can be saved."""
    found, data = fits(), synthetic_trial()
    res = found["grouped"]
    bootstrap = res.bootstrap(12, seed=1)
    collection = WardMLM(data, ["height", "x"], ["block"])
    return found | {
        "model": sc.LinearMixed("height ~ x + (1|line)", data),
        "quasi_model": sc.QuasiGLM("count ~ x", data, "poisson"),
        "comparison": res.compare(),
        "bootstrap": bootstrap,
        "diagnostics": res.diagnose(39, seed=1),
        "profile": res.profile("var(line)"),
        "prediction": found["linear"].get_prediction(data[:5]),
        "trajectory": found["correlated_residuals"].trajectory(times=[1, 2, 4]),
        "ratio": res.heritability(definition="latent", ci=bootstrap),
        "pedigree": synthetic_pedigree(),
        "collection": collection,
        "classification": collection.fit(2),
        "covariance_comparison": collection.compare(2),
    }


def _fit_values(res) -> dict:
    values = {"params": res.params, "bse": res.bse, "llf": res.llf, "fitted": res.predict()}
    if res.model.formula is not None:
        values["predictions"] = res.predict(synthetic_trial()[::9].assign(x=0.5))
    terms = res._fit.design.terms
    for term in terms:
        values[f"blups of {term.name}"] = res.blups(term.name)["estimate"]
    if not any(term.relationship or term.axis for term in terms):
        values["heritability"] = res.heritability(terms[0].name, definition="latent").estimate
    return values


def _values(item) -> dict:
    match type(item).__name__:
        case "CombinedResultsWrapper":
            return _fit_values(item)
        case "QuasiResults":
            return {"params": item.params, "bse": item.bse, "fitted": item.predict()}
        case "LinearMixed" | "QuasiGLM":
            return {"params": item.fit().params}
        case "Comparison":
            return {"table": item.to_frame(), "statistics": item.tests["statistic"]}
        case "Bootstrap":
            return {"estimates": item.estimates, "params": item.params, "seed": item.seed}
        case "Diagnostics":
            return {"tests": item.tests, "nrep": item.nrep}
        case "Profile":
            return {"limits": item.conf_int()}
        case "Prediction":
            return {"table": item.summary_frame()}
        case "Trajectory":
            return {"covariance": item.covariance}
        case "Ratio":
            return {"estimate": item.estimate, "se": item.se}
        case "Pedigree":
            return {"matrix": item.matrix()}
        case "WardMLM":
            return {"heights": item.linkage[:, 2]}
        case "WardMLMResults":
            predictions = item.predict(synthetic_trial()[:5], "probabilities")
            return {"labels": item.labels, "means": item.means, "llf": item.llf, "new": predictions}
        case "CovarianceComparison":
            return {"table": item.to_frame()}
    raise TypeError(type(item))


def reported_values(item) -> dict[str, list[float]]:
    """What an object reports, as flat lists of numbers."""
    return {name: np.asarray(x, float).ravel().tolist() for name, x in _values(item).items()}


if __name__ == "__main__":
    objects = everything()
    folder = Path(__file__).parent / sys.argv[1]
    lines = [f'"{name}": {json.dumps(reported_values(item))}' for name, item in objects.items()]
    folder.mkdir()
    (folder / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for name, item in objects.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(item, protocol=5))
