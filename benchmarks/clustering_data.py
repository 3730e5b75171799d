"""Synthetic collections with known groups, for the clustering tests and benchmarks."""

import numpy as np
import pandas as pd

from sm_combined.clustering import WardMLM


def collection(
    seed,
    n=300,
    groups=4,
    continuous=4,
    categorical=0,
    *,
    spread=1.5,
    heterogeneous=False,
    concentration=0.5,
    linked=False,
):
    """Continuous traits ``y0, ...``, categorical traits ``c0, ...`` and the true ``group``.

    ``spread`` is the standard deviation of the group means, in those of the traits. Each group's
    frequencies of three levels are Dirichlet: a low ``concentration`` makes the groups differ. With
    ``linked``, every second categorical trait copies the one before it in 80% of accessions.
    """
    rng = np.random.default_rng(seed)
    group = rng.choice(groups, n, p=rng.dirichlet(np.full(groups, 8.0)))
    noise = rng.normal(size=(n, continuous))
    if heterogeneous:
        for i in range(groups):
            rotation = np.linalg.qr(rng.normal(size=(continuous, continuous)))[0]
            noise[group == i] = noise[group == i] * rng.lognormal(0, 0.6, continuous) @ rotation
    mixing = np.eye(continuous) + rng.normal(0, 0.8, (continuous,) * 2) / max(continuous, 1) ** 0.5
    values = (rng.normal(0, spread, (groups, continuous))[group] + noise) @ mixing
    data = pd.DataFrame(values).add_prefix("y")
    for k in range(categorical):
        bounds = rng.dirichlet(np.full(3, concentration), groups).cumsum(axis=1)[group, :2]
        levels = np.array(["a", "b", "c"])[(rng.random((n, 1)) > bounds).sum(axis=1)]
        if linked and k % 2:
            levels = np.where(rng.random(n) < 0.8, data[f"c{k - 1}"], levels)
        data[f"c{k}"] = levels
    return data.assign(group=group)


def model_of(data, **options):
    """The model of every trait that varies."""
    names = [name for name in data if data[name].nunique() > 1]
    kinds = ([name for name in names if name.startswith(letter)] for letter in "yc")
    return WardMLM(data, *kinds, **options)
