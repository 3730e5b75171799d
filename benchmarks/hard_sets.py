"""Fit small, awkward synthetic data sets, and check each fit by brute force.

    PYTHONPATH=tests python benchmarks/hard_sets.py [--sets 240] [--first 0] [--starts 4]

A fit passes if its log-likelihood is the integral's to 1e-4, its standard errors are those of a
numerical Hessian to 2%, and no search from other starts gets more than 1e-3 higher. One that says
there is no optimum passes if no search finds a finite maximum above where it stopped.
"""

import argparse
import warnings
from collections import Counter

import numpy as np
import oracle
import pandas as pd
from scipy import optimize

from sm_combined import ExponentialGammaNormal, PoissonGammaNormal, WeibullGammaNormal

# Each kind changes the ordinary values in `draw`.
COUNT_KINDS = {
    "variance near 0": {"sd": 0.02},
    "SD 3": {"sd": 3.0},
    "no overdispersion": {"k": 0.0},
    "counts to 1e6": {"level": 12.0, "sd": 1.0},
    "Poisson counts to 1e6": {"level": 12.0, "sd": 1.0, "k": 0.0},
    "mostly zeros": {"level": -2.3, "sd": 1.0},
    "mostly zeros, SD 3": {"level": -3.0, "sd": 3.0},
    "covariate times 1e6": {"unit": 1e6},
}
TIME_KINDS = {
    "variance near 0": {"sd": 0.02},
    "SD 3": {"sd": 3.0},
    "no overdispersion": {"k": 0.0},
    "shape 38": {"shape": 38.0, "level": -110.0},
    "times to 1e6": {"level": -20.0},
    "mostly censored": {"censored": 0.75},
    "exponential, SD 3": {"shape": 1.0, "sd": 3.0},
    "covariate times 1e6": {"unit": 1e6},
}
KINDS = [("counts", *kind) for kind in COUNT_KINDS.items()]
KINDS += [("times", *kind) for kind in TIME_KINDS.items()]


def draw(seed):
    """The seed's kind, its data and its model."""
    outcome, kind, changes = KINDS[seed % len(KINDS)]
    truth = {
        "sd": 0.6,
        "k": 0.5,
        "level": 1.0,
        "unit": 1.0,
        "shape": 1.5,
        "censored": 0.2,
    } | changes
    rng = np.random.default_rng(seed)
    groups = rng.integers(5, 11)
    g = np.repeat(np.arange(groups), rng.integers(2, 9, groups))
    x = rng.normal(size=g.size)
    eta = truth["level"] + 0.4 * x + rng.normal(0, truth["sd"], groups)[g]
    gamma = rng.gamma(1 / truth["k"], truth["k"], g.size) if truth["k"] else 1.0
    data = pd.DataFrame({"g": g, "x": x * truth["unit"]})
    if outcome == "counts":
        data["y"] = rng.poisson(gamma * np.exp(eta))
        return f"counts: {kind}", data, PoissonGammaNormal("y ~ x + (1|g)", data)
    time = np.exp((np.log(rng.exponential(size=g.size) / gamma) - eta) / truth["shape"])
    end = np.quantile(time, 1 - truth["censored"])
    data["time"], data["event"] = np.minimum(time, end), time <= end
    model = ExponentialGammaNormal if truth["shape"] == 1 else WeibullGammaNormal
    return f"times: {kind}", data, model("Surv(time, event) ~ x + (1|g)", data)


def brute_force(data):
    """The log-likelihood as a function of the reported parameters."""
    x, g = data["x"].to_numpy(), data["g"].to_numpy()
    if "time" in data:
        lower = data["time"].to_numpy()
        upper = np.where(data["event"], lower, np.inf)

    def loglike(params):
        intercept, slope, *shape, k, variance = params
        if "y" in data:
            density = oracle.count_density(data["y"].to_numpy(), k)
        else:
            density = oracle.time_density(lower, upper, 0 * lower, *shape or [1.0], k)
        return oracle.random_intercept(density, intercept + slope * x, g, variance)

    return loglike


def search(data, result, starts, rng):
    """The highest value that BFGS reaches from scattered starts, and the parameters there."""
    loglike, unit, size = brute_force(data), data["x"].std(), len(result.params)
    centre = np.log(data["time"]).mean() if "time" in data else 0.0
    spread = np.log(data["time"]).std() if "time" in data else 1.0

    def natural(free):
        shape = np.exp(np.clip(free[2:-2], -5, 5)) / spread
        return np.r_[free[0] - np.prod(shape) * centre, free[1] / unit, shape, free[-2:] ** 2]

    level = np.log(data["y"] + 0.5).mean() if "y" in data else -0.5
    found = []
    for _ in range(starts):
        start = np.r_[level, 0, np.full(size - 4, 0.5), np.exp(rng.uniform(-2.5, 1, 2))]
        with np.errstate(all="ignore"):
            end = optimize.minimize(
                lambda free: -loglike(natural(free)), start, options={"maxiter": 60, "gtol": 1e-3}
            )
        found.append((-end.fun, natural(end.x)))
    return max(found, key=lambda pair: np.nan_to_num(pair[0], nan=-np.inf))


def standard_error_gap(loglike, result):
    """The largest relative difference from the errors of a numerical Hessian."""
    params = result.params.to_numpy()
    free = ~result.params.index.isin(result.at_boundary)
    errors = result.bse.to_numpy()[free]
    if not np.isfinite(errors).all():
        return np.inf
    # The fit's covariance only chooses well-scaled directions for the differences.
    correlation = result.cov_params().to_numpy()[np.ix_(free, free)] / np.outer(errors, errors)
    axes = np.zeros((params.size, errors.size))
    axes[free] = 0.01 * errors[:, None] * np.linalg.cholesky(correlation)
    room = params[-2:] / np.maximum(abs(axes[-2:]).max(axis=1), 1e-300)
    axes *= min(1, *room[params[-2:] > 0] / 20, 1)
    covariance = axes @ np.linalg.inv(-oracle.hessian(loglike, params, axes)) @ axes.T
    return abs(np.sqrt(covariance.diagonal()[free]) / errors - 1).max()


def judge(seed, starts):
    """The kind, how the fit ended, and what is wrong with it."""
    kind, data, model = draw(seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The likelihood has no max|There is no finite|No maximum")
        result = model.fit(reml=False)
    loglike, faults = brute_force(data), []
    best, where = search(data, result, starts, np.random.default_rng(seed))
    if not result.converged:
        if best > result.llf + 1e-3 and where[-2] < 30 and abs(where[-1]) < 1e3:
            faults.append(f"gave up {best - result.llf:.2g} below {where.round(3)}")
        return kind, "no optimum", faults
    if (gap := abs(loglike(result.params.to_numpy()) - result.llf)) > 1e-4:
        faults.append(f"log-likelihood {gap:.2g} from the integral")
    if best > result.llf + 1e-3:
        faults.append(f"{best - result.llf:.2g} below {where.round(3)}")
    if not (gap := standard_error_gap(loglike, result)) < 0.02:
        faults.append(f"standard errors off by {gap:.2g}")
    return kind, "boundary" if result.at_boundary else "interior", faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=240)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--starts", type=int, default=4)
    args = parser.parse_args()
    tally = Counter()
    for seed in range(args.first, args.first + args.sets):
        kind, ending, faults = judge(seed, args.starts)
        tally[kind, ending] += 1
        tally[kind, "faulty"] += bool(faults)
        for fault in faults:
            print(f"seed {seed} ({kind}): {fault}", flush=True)
    table = pd.Series(tally).unstack(fill_value=0)
    print(pd.concat([table, table.sum().to_frame("all").T]).to_string())


if __name__ == "__main__":
    main()
