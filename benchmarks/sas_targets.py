"""Check 17 fits against figures of SAS NLMIXED and GLIMMIX, and of an independent refit.

    python benchmarks/sas_targets.py FOLDER

The folder holds the data of the SAS examples and targets.json, which gives each figure with its
source. They are not ours to distribute. Iteration histories are not compared.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from sm_combined import BinomialBetaNormal, PoissonGammaNormal, WeibullGammaNormal

MEAN_COLUMNS = {"est": "estimate"} | {
    name: name for name in ("se", "mean", "se_mean", "lower_mean", "upper_mean")
}


def estimates(res, expressions):
    table = res.estimate(expressions)
    found = {f"est:{name}": value for name, value in table.estimate.items()}
    return found | {f"se:{name}": value for name, value in table.se.items()}


def criteria(res):
    names = {"-2 log L": "-2LL", "Gener. chi-square": "generalized_chisq"}
    names |= {"-2 res log PL": "-2logPL", "-2 log PL": "-2logPL"}
    names |= {"Gener. chi-square / DF": "chisq/df"}
    return res.fit_statistics().rename(names).to_dict() | {"negloglik": -res.llf}


def type3(res, term, name):
    test = res.type3().loc[term]
    label = f"type3:{name}:F({test.num_df:g},{test.den_df:g})"
    return {label: test.F, f"type3:{name}:p": test.p}


def lsmeans(res, term, label):
    table = res.lsmeans(term)
    return {
        f"{label(level)}:{key}": row[column]
        for level, row in table.iterrows()
        for key, column in MEAN_COLUMNS.items()
    }


def nlmixed(model, start, **blup_options):
    res = model.fit(n_points="nlmixed", start_params=start)
    blups = res.blups(**blup_options)
    found = {"qpoints_chosen": res.n_points, "negloglik_at_start": -res.model.loglike(start)}
    found |= {"mode": blups.estimate, "stderr_pred": blups.se, "df": res.df_resid}
    return res, found | criteria(res)


def pump_nlmixed(data):
    formula = "y ~ 0 + C(group) + C(group):logt + (1|pump)"
    data = data.assign(logt=np.log(data.t) - 2.45649)
    model = PoissonGammaNormal(formula, data, overdispersion=False)
    res, found = nlmixed(model, np.ones(5))
    names = dict(zip(["alpha1", "alpha2", "beta1", "beta2"], res.fe_params.index, strict=True))
    differences = {f"{n}1-{n}2": f"{names[n + '1']} - {names[n + '2']}" for n in ("alpha", "beta")}
    test = res.contrast(list(differences.values())).iloc[0]
    found[f"contrast_both_differences:F({test.num_df:g},{test.den_df:g})"] = test.F
    found["negloglik_51_points"] = -model.fit(n_points=51, reml=False).llf
    return found | estimates(res, names | differences | {"logsig": "log(var(pump)) / 2"})


def infection_nlmixed(data):
    model = BinomialBetaNormal("cbind(x, n - x) ~ t + (1|clinic)", data, overdispersion=False)
    res, found = nlmixed(model, [-1, 1, 2])
    found["s2u_51_points"] = model.fit(n_points=51, reml=False).params["var(clinic)"]
    names = {"beta0": "Intercept", "beta1": "t", "s2u": "var(clinic)", "1/beta1": "1 / t"}
    return found | estimates(res, names)


def headache(data, random):
    data = data.assign(first=2 - data.group)
    formula = f"Surv(minutes, censor == 0) ~ first{random}"
    return WeibullGammaNormal(formula, data, overdispersion=False)


def accelerated(res):
    table = res.accelerated().rename({"Intercept": "b0", "first": "b1", "weibull_shape": "gamma"})
    found = {f"est:{name}": value for name, value in table.estimate.items()}
    return found | {f"se:{name}": value for name, value in table.se.items()}


def headache_weibull_nlmixed(data):
    res = headache(data, "").fit(reml=False, df="subjects")
    return criteria(res) | accelerated(res) | {"df": res.df_resid}


def headache_frailty_nlmixed(data):
    start = [-1, -1, 1, np.exp(2)]  # SAS's ones, on the hazard scale
    res, found = nlmixed(headache(data, " + (1|patient)"), start, accelerated=True)
    names = ["log_lambda_group2", "group1_minus_group2", "shape", "variance"]
    found |= {f"hazard_scale:{n}": value for n, value in zip(names, res.params, strict=True)}
    logsig = {"logsig": "log(sqrt(var(patient)) / weibull_shape)"}
    return found | accelerated(res) | estimates(res, logsig)


def stroup(res, components):
    found = criteria(res) | estimates(res, components) | type3(res, "C(trt)", "trt")
    return found | lsmeans(res, "trt", "lsmean:trt{}".format) | {"df": res.lsmeans("trt").df[0]}


STROUP_TERMS = {"block": "var(block)", "block*trt": "var(block:trt)"}


def stroup_binomial_rspl(data):
    def fit(random):
        formula = f"cbind(count, total - count) ~ C(trt) + (1|{random})"
        return BinomialBetaNormal(formula, data, overdispersion=False).fit("rspl")

    simple = {"chisq/df_without_block*trt": criteria(fit("block"))["chisq/df"]}
    return stroup(fit("block/trt"), STROUP_TERMS) | simple


def stroup_poisson_rspl(data):
    model = PoissonGammaNormal("count ~ C(trt) + (1|block/trt)", data, overdispersion=False)
    return stroup(model.fit("rspl"), STROUP_TERMS)


def stroup_negbin_rspl(data):
    model = PoissonGammaNormal("count ~ C(trt) + (1|block)", data)
    ml = model.fit(reml=False)
    found = {"ml:-2LL": -2 * ml.llf, "ml:k": ml.gamma_variance, "ml:block": ml.params["var(block)"]}
    return found | stroup(model.fit("rspl"), {"block": "var(block)", "k": "gamma_variance"})


def multicenter(method):
    def case(data):
        data = data.assign(group=pd.Categorical(data.group, ["B", "A"]))
        formula = "cbind(sideeffect, n - sideeffect) ~ group + (1|center)"
        model = BinomialBetaNormal(formula, data, overdispersion=False)
        res, robust = (
            model.fit(method, reml=False),
            model.fit(method, cov_type="sandwich", reml=False).bse,
        )
        names = {"intercept": "Intercept", "groupA": "group[T.A]", "center": "var(center)"}
        found = criteria(res) | estimates(res, names) | type3(res, "group", "group")
        found |= {f"empirical_se:{key}": robust[name] for key, name in names.items()}
        found["covtest_zerog:chisq"] = res.covtest("zerog").statistic.iloc[0]
        found["df"] = res.fixed_effects().df.iloc[0]
        return found | lsmeans(res, "group", "lsmean:{}".format)

    return case


def hessianfly_rspl(data):
    model = BinomialBetaNormal("cbind(y, n - y) ~ gen + (1|block)", data, overdispersion=False)
    res = model.fit("rspl")
    found = criteria(res) | estimates(res, {"block": "var(block)"}) | type3(res, "gen", "gen")
    return found | {"df": res.type3().den_df.iloc[0]}


def ships_rspl(data):
    data = data.assign(type=pd.Categorical(data.type, list("EABCD")))
    formula = "incidents ~ type + offset(log(service)) + (1|year) + (1|period) + (1|year:period)"
    res = PoissonGammaNormal(formula, data, overdispersion=False).fit("rspl", residual_scale=True)
    names = {"intercept": "Intercept", "phi": "residual_scale", "year*period": "var(year:period)"}
    names |= {name: f"var({name})" for name in ("year", "period")}
    names |= {f"type{level}": f"type[T.{level}]" for level in "ABCD"}
    found = criteria(res) | estimates(res, names) | type3(res, "type", "type")
    return found | {"df": res.type3().den_df.iloc[0]}


def epilepsy_quad(data):
    data = data.assign(post=1.0 * (data.period > 0))
    formula = "y ~ post * trt + offset(log(weeks)) + (1 + post|subject)"
    res = PoissonGammaNormal(formula, data, overdispersion=False).fit(n_points=15, reml=False)
    names = ["intercept", "post", "trt", "post:trt", "g11", "g21", "g22"]
    return criteria(res) | estimates(res, dict(zip(names, res.params.index, strict=True)))


def respiratory(df, **options):
    options |= {"df": df, "reml": False}

    def case(data):
        data = data.assign(trt=pd.Categorical(data.trt, ["P", "A"]))
        formula = "outcome ~ trt * C(visit) + (1|subject)"
        model = BinomialBetaNormal(formula, data, overdispersion=False)
        res, robust = model.fit(**options), model.fit(cov_type="sandwich", **options)
        labels = ["intercept", "A", "v2", "v3", "v4", "A:v2", "A:v3", "A:v4", "subject"]
        names = dict(zip(labels, res.params.index, strict=True))
        found = criteria(res) | estimates(res, names)
        found |= {f"empirical_se:{key}": robust.bse[name] for key, name in names.items()}
        by_term = res.fixed_effects().df.to_numpy()
        found["df"] = {"method": df, "intercept": by_term[0], "trt": by_term[1]}
        found["df"] |= {"other": by_term[2:].mean(), "all": by_term.mean()}
        return found | lsmeans(
            robust, "trt:visit", lambda cell: "lsmean_empirical:{}:v{}".format(*cell)
        )

    return case


CASES = {
    f"multicenter_{method}": multicenter(method) for method in ("rspl", "mspl", "rmpl", "mmpl")
}
CASES["respiratory_quad5"] = respiratory("between-within", n_points=5)
CASES["respiratory_laplace"] = respiratory("between-within", method="laplace")
CASES["respiratory_rspl"] = respiratory("residual", method="rspl")


def misses(case, found):
    """Each figure that is out of tolerance, with its target."""
    for name, target in case["values"].items():
        if name.startswith("objective_iteration"):
            continue
        value, refit = found.get(name, np.nan), target["refit"]
        exact = name in ("negloglik", "negloglik_at_start") and len(str(refit)) > 9
        if not abs(value - refit) <= (1e-6 if exact else 1e-4 * max(1, abs(refit))):
            yield name, value, refit
        if "sas" in target:
            tolerance = max(1e-4, 10.0 ** -len(target["sas"].partition(".")[2]))
            if not abs(value - float(target["sas"])) <= tolerance:
                yield name, value, target["sas"]
    for name in {"mode", "stderr_pred"} & case.get("empirical_bayes", {}).keys():
        if not np.allclose(found[name], case["empirical_bayes"][name], 0, 1e-4):
            yield name, found[name].tolist(), case["empirical_bayes"][name]
    if isinstance(df := case.get("df"), dict):
        yield from ((f"df {n}", found["df"][n], df[n]) for n in df if found["df"][n] != df[n])
    elif df != found.get("df"):
        yield "df", found.get("df"), df


def main():
    folder, failed = Path(sys.argv[1]), 0
    cases = json.loads((folder / "targets.json").read_text())["cases"]
    for name, case in cases.items():
        found = (CASES.get(name) or globals()[name])(pd.read_csv(folder / case["data"]))
        for miss in (wrong := list(misses(case, found))):
            print(name, *miss)
        failed += bool(wrong)
    print(f"{len(cases) - failed} of {len(cases)} cases agree.")
    sys.exit(failed > 0)


if __name__ == "__main__":
    main()
