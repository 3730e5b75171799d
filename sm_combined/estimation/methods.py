"""Which estimator a call of ``fit`` means, and running it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.estimation.adjusted import adjusted_fit, adjustment_matters
from sm_combined.estimation.correction import integrate_and_maximise
from sm_combined.estimation.fit import Fit
from sm_combined.estimation.moment_fit import method_of_moments
from sm_combined.estimation.points import PSEUDO_METHODS, Rule, quadrature_rule
from sm_combined.estimation.problem import Problem
from sm_combined.estimation.pseudo import pseudo_likelihood
from sm_combined.estimation.search import maximise
from sm_combined.families.proportions import Binomial
from sm_combined.families.times import Exponential

MOST_STEPS = 200
METHODS = ("auto", "quad", "laplace", "ep", "pql", *PSEUDO_METHODS, "moments")


def rule_for(
    problem: Problem,
    method: str,
    points: int | None,
    nobound: bool,
    residual_scale: bool,
    reml: bool | str = False,
) -> Rule:
    """The rule for any model but the linear one, after checking that the arguments go together."""
    method = "rspl" if method == "pql" else method
    family, is_pseudo = problem.family, method in PSEUDO_METHODS
    # Whether pseudo-likelihood and the method of moments apply.
    has_pseudo, has_moments = not isinstance(family, Exponential), not isinstance(family, Binomial)
    if residual_scale and not is_pseudo:
        raise ValueError('residual_scale=True goes with pseudo-likelihood: pass method="pql".')
    if not is_pseudo and method != "moments":
        if nobound:
            methods = ['method="pql"'] * has_pseudo + ['method="moments"'] * has_moments
            allowed = " and ".join(methods) + (" allow" if len(methods) > 1 else " allows")
            raise ValueError(
                "nobound=True is not possible by quadrature or Laplace's method: with a negative "
                f"variance there is no likelihood, and Laplace's is unbounded. {allowed} it."
            )
        return replace(quadrature_rule(problem, method, points), reml=reml)
    if reml is True and method not in ("rspl", "rmpl"):
        raise ValueError(
            f"reml=True does not go with method={method!r}. Restricted pseudo-likelihood is "
            "method='pql'."
        )
    if points is not None:
        raise ValueError(f"n_points goes with quadrature, not with method={method!r}.")
    if not family.is_plain or problem.design.submodels:
        raise ValueError(
            "Pseudo-likelihood and moments take no dispersion formula, inflation or NB1. "
            "Pseudo-likelihood's own linear form is overdispersion=False with residual_scale=True."
        )
    if not has_moments and (family.overdispersion or not is_pseudo):
        raise ValueError(
            'Proportions have the likelihood, or method="pql" with overdispersion=False. '
            "Its residual_scale=True stands in for the beta effect."
        )
    if is_pseudo and not has_pseudo:
        raise ValueError(
            'Pseudo-likelihood is for counts and proportions. For times, use method="moments".'
        )
    return Rule(method, None, bool(nobound) or method == "moments", bool(residual_scale))


def rule_as_used(fit: Fit) -> Rule:
    """The fit's rule, with "auto" resolved where it chose an approximation."""
    rule = fit.optimum.rule
    if fit.problem.criterion == "ep":
        return replace(rule, method="ep", points=None)
    if rule.method == "auto" and fit.falls_short:
        return replace(rule, method="quad", points=fit.optimum.state.points)
    return rule


def _linear(
    problem: Problem, rule: Rule, start: Floats | None, most_steps: int, thorough: bool = True
) -> Fit:
    problem = problem.using(rule.method)
    if not rule.nobound:
        point = None if start is None else problem.coordinates.point_of(start, "start_params")
        return Fit.of(problem, maximise(problem, rule, point, most_steps, thorough))
    if start is None:  # from the bounded optimum, so that the bounds matter only where they bind
        start = _linear(problem, replace(rule, nobound=False), None, most_steps).params
    problem = problem.unbounded()
    point = problem.coordinates.point_of(start, "start_params")
    return Fit.of(problem, maximise(problem, rule, point, most_steps, thorough=False))


def estimate(
    problem: Problem, rule: Rule, start: Floats | None, most_steps: int, thorough: bool = True
) -> Fit:
    """Fit by this rule, from reported parameters if ``start`` gives them.

    Only a ``thorough`` fit looks for a higher maximum than the one above its start.
    """
    if problem.is_gaussian:
        return _linear(problem, rule, start, most_steps, thorough)
    if rule.method == "moments":
        return Fit.of(*method_of_moments(problem, rule, most_steps))
    if rule.method in PSEUDO_METHODS:
        if start is not None and rule.residual_scale:
            start = np.insert(start, problem.setting.shape_slice.stop, 1.0)
        return Fit.of(*pseudo_likelihood(problem, rule, start, most_steps))
    point = None if start is None else problem.coordinates.point_of(start, "start_params")
    has_fixed = problem.finite[problem.coordinates.fixed].any()
    if has_fixed and rule.reml and (rule.reml is True or adjustment_matters(problem)):
        return adjusted_fit(problem, rule, point, most_steps, thorough)
    plain = replace(rule, reml=False)
    return Fit.of(*integrate_and_maximise(problem, plain, point, most_steps, thorough))
