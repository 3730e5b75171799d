"""Models of synthetic data that cover every fitting path, and the figures that are stored of them.

``python tests/stored/catalogue.py`` writes figures.json. Do so only for a change that is meant to
alter the numbers, and say why in its commit.
"""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import special

from sm_combined import (
    BinomialBetaNormal,
    ExponentialGammaNormal,
    LinearMixed,
    Pedigree,
    PoissonGammaNormal,
    QuasiGLM,
    WeibullGammaNormal,
    genomic_matrix,
)

FIGURES = Path(__file__).with_name("figures.json")


@cache
def trial():
    """40 genotypes, each in 2 plots at each of 4 times, crossed with 6 blocks."""
    rng = np.random.default_rng(16)
    g, plot, t = np.indices((40, 2, 4)).reshape(3, -1)
    data = pd.DataFrame({"g": g, "plot": 2 * g + plot, "t": t + 1, "x": rng.normal(size=320)})
    data["block"] = rng.integers(0, 6, 320)
    data["f"] = np.array(["a", "b"])[t % 2]
    data["day"] = data.t + rng.uniform(-0.4, 0.4, 320)
    effects = rng.normal(size=(4, 80))
    eta = 0.3 * data.x + 0.2 * (t % 2) + 0.6 * effects[0, g] + 0.35 * effects[1, g] * data.x
    eta += 0.4 * effects[2, data["plot"]] + 0.4 * effects[3, data.block]
    drift = rng.normal(0, 0.5, (80, 4)).cumsum(axis=1)[data["plot"], t]
    data["height"] = 10 + eta + drift + rng.normal(0, 0.5 + 0.3 * (t % 2))
    data["count"] = rng.poisson(np.exp(1.2 + eta) * rng.gamma(4, 0.25, 320))
    data["sparse"] = data["count"] * (rng.random(320) > 0.2)
    p = special.expit(eta)
    data["won"] = rng.binomial(12, rng.beta(8 * p, 8 * (1 - p)))
    data["ill"] = rng.random(320) < special.expit(2 * eta)
    data["time"] = (rng.exponential(size=320) / rng.gamma(4, 0.25, 320) / np.exp(eta)) ** (1 / 3)
    data["end"] = data.time.clip(upper=1.5)
    data["seen"] = data.time < 1.5
    return data


@cache
def pedigree():
    ids = np.arange(40)
    sires = np.where(ids < 8, np.nan, ids % 4)
    dams = np.where(ids < 8, np.nan, np.where(ids < 24, 4 + ids // 4 % 4, ids - 15))
    return {"g": Pedigree(pd.DataFrame({"id": ids + 1, "sire": sires + 1, "dam": dams + 1}))}


@cache
def markers():
    codes = np.random.default_rng(17).binomial(2, 0.4, (40, 120))
    return {"g": genomic_matrix(pd.DataFrame(codes), frequencies=0.4)}


def model(kind, formula, related=None, **options):
    def build():
        data = trial().assign(g=trial().g + 1) if related is pedigree else trial()
        return kind(formula, data, relationships=related and related(), **options)

    return build


def from_arrays():
    data = trial()
    exog = pd.DataFrame({"const": 1.0, "x": data.x})
    return PoissonGammaNormal(data["count"], exog, groups=data.g, exog_re=exog)


COUNTS, TIMES, SHARES = PoissonGammaNormal, WeibullGammaNormal, BinomialBetaNormal
ML = {"reml": False}
#: By name: what builds the model, and the arguments of its fit.
MODELS = {
    "linear": (model(LinearMixed, "height ~ x + f + (1|g)"), {}),
    "linear, crossed slopes by ML": (model(LinearMixed, "height ~ x + (x|g) + (1|block)"), ML),
    "linear, dispersion": (model(LinearMixed, "height ~ x + (1|g)", dispersion="~ f"), {}),
    "linear, pedigree": (model(LinearMixed, "height ~ x + (1|g) + (1|plot)", pedigree), {}),
    "linear, markers": (model(LinearMixed, "height ~ x + (1|g)", markers), {}),
    "linear, unbounded": (model(LinearMixed, "height ~ x + (1|g/t)"), {"nobound": True}),
    "linear, us": (model(LinearMixed, "height ~ f + us(f|g)"), {}),
    "linear, effects by level": (model(LinearMixed, "height ~ f + (0 + f|g)"), {}),
    "ar1": (model(LinearMixed, "height ~ x + (1|g) + ar1(t|plot)"), {}),
    "sad": (model(LinearMixed, "height ~ x + (1|g) + sad(t|plot, degree=1)", residual=False), {}),
    "cp": (model(LinearMixed, "height ~ x + (1|g) + cp(day|plot, degree=0)"), {}),
    "rr": (model(LinearMixed, "height ~ t + rr(t|g, degree=1)"), {}),
    "counts": (model(COUNTS, "count ~ x + (1|g)"), ML),
    "counts, adjusted": (model(COUNTS, "count ~ x + C(block) + (1|g)"), {"reml": True}),
    "counts, no groups": (model(COUNTS, "count ~ x + f"), ML),
    "counts, arrays": (from_arrays, ML),
    "counts, NB1": (model(COUNTS, "count ~ x + (1|g)", overdispersion="linear"), ML),
    "counts, inflated": (
        model(COUNTS, "sparse ~ x + (1|g)", inflation="~ x", dispersion="~ f"),
        ML,
    ),
    "counts, nested": (model(COUNTS, "count ~ x + (1|g/plot)"), ML),
    "counts, Laplace": (model(COUNTS, "count ~ x + (x|g) + (1|block)"), {"method": "laplace"}),
    "counts, pedigree": (model(COUNTS, "count ~ x + (1|g)", pedigree), {"method": "laplace"}),
    "counts, pql": (model(COUNTS, "count ~ x + (1|g) + (1|block)"), {"method": "pql"}),
    "counts, unbounded": (model(COUNTS, "count ~ x + (1|g)"), {"method": "mspl", "nobound": True}),
    "counts, moments": (model(COUNTS, "count ~ x + (1|g/plot)"), {"method": "moments"}),
    "times": (model(TIMES, "Surv(end, seen) ~ x + (1|g)"), ML),
    "times, adjusted": (model(TIMES, "Surv(end, seen) ~ x + f + (1|g)"), {"reml": True}),
    "times, exponential": (model(ExponentialGammaNormal, "time ~ x + (1|g)"), ML),
    "times, moments": (model(TIMES, "time ~ x + (1|g)"), {"method": "moments"}),
    "proportions": (model(SHARES, "cbind(won, 12 - won) ~ x + f + (1|g)"), {"reml": True}),
    "proportions, probit": (model(SHARES, "ill ~ x + (1|g)", link="probit"), ML),
    "proportions, EP": (model(SHARES, "ill ~ x + (0 + f|g) + (1|block)"), {"method": "ep", **ML}),
    "proportions, scaled pql": (
        model(SHARES, "cbind(won, 12 - won) ~ x + (1|g)", overdispersion=False),
        {"method": "pql", "residual_scale": True},
    ),
    "quasi": (lambda: QuasiGLM("count ~ x + f", trial(), "poisson"), {}),
}


def figures(name):
    """Lists of numbers, by what they are."""
    build, options = MODELS[name]
    res = build().fit(**options)
    found = {"params": res.params, "bse": res.bse, "llf": res.llf, "type3": res.type3().p}
    if "g" in getattr(res, "variance_components", ()):
        if not res._fit.negative_terms:
            blups = res.blups("g").iloc[:6]
            found |= {"blups": blups.estimate, "errors of blups": blups.se}
        ratio = res.heritability("g", definition="latent" if "times" in name else None)
        found |= {"heritability": ratio.estimate, "its limits": ratio.conf_int()}
    found["predictions"] = np.asarray(res.fittedvalues)[:6]
    return {key: np.ravel(values).tolist() for key, values in found.items()}


if __name__ == "__main__":
    FIGURES.write_text(json.dumps({name: figures(name) for name in MODELS}, indent=0) + "\n")
