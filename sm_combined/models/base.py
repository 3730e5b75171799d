"""What the model classes share: construction, the likelihood, and fitting."""

from __future__ import annotations

import copy
import sys
import warnings
from collections import ChainMap
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from statsmodels.base.model import GenericLikelihoodModel
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from sm_combined.arrays import Floats
from sm_combined.design.formula_input import FormulaInput, gather, with_groups
from sm_combined.design.from_arrays import array_design
from sm_combined.design.from_formula import formula_design
from sm_combined.design.identifiability import require_identified
from sm_combined.errors import DataError, IntegrationWarning
from sm_combined.estimation.fit import Fit
from sm_combined.estimation.methods import METHODS, MOST_STEPS, estimate, rule_for
from sm_combined.estimation.optimisers import OPTIMISERS, run_optimiser
from sm_combined.estimation.points import Rule, choose_points
from sm_combined.estimation.problem import Problem
from sm_combined.estimation.start import starting_point
from sm_combined.families.base import Family
from sm_combined.families.counts import Poisson
from sm_combined.families.gaussian import Gaussian
from sm_combined.families.links import LINKS
from sm_combined.families.proportions import Binomial
from sm_combined.likelihood.base import Detail, Evaluation
from sm_combined.models import storage
from sm_combined.results.prediction import choose
from sm_combined.results.results import CombinedResults, CombinedResultsWrapper
from sm_combined.results.summary import integration_shortfall

# Derivatives in a variance are limits at zero; a pivot this small stands in for it.
_NEARLY_ZERO = 1e-5


def _callers_names(eval_env: Any) -> Mapping[str, Any]:
    """The names that a formula may use: those of the first frame outside the package."""
    if not isinstance(eval_env, int):
        return getattr(eval_env, "namespace", eval_env)
    if eval_env < 0:
        return {}
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("sm_combined."):
        frame = frame.f_back
    for _ in range(eval_env):
        frame = frame.f_back or frame
    return ChainMap(dict(frame.f_locals), frame.f_globals)


def _family(
    kind: type[Family], given: Collection[str], overdispersion: Any, link: Any = None
) -> Family:
    """The family that the constructor's options describe; ``given`` names its other arguments."""
    choose("overdispersion", overdispersion, (True, False, "linear")[: 3 if kind is Poisson else 2])
    if "dispersion" in given and not overdispersion and kind is not Gaussian:
        raise ValueError(
            "dispersion= describes the overdispersion, so it needs overdispersion=True."
        )
    if kind is Poisson:
        return Poisson(
            bool(overdispersion), linear=overdispersion == "linear", inflated="inflation" in given
        )
    if kind is Binomial:
        choose("link", link, tuple(LINKS))
        return Binomial(bool(overdispersion), link=link)
    return kind(bool(overdispersion))


def _as_vector(problem: Problem, params: Any, what: str) -> Floats:
    names = problem.coordinates.names
    if isinstance(params, Mapping | pd.Series) and set(params.keys()) >= set(names):
        params = [params[name] for name in names]
    if isinstance(params, Mapping) or np.shape(params) != (len(names),):
        raise ValueError(f"{what} needs a value for each of {', '.join(names)}.")
    return np.array(params, dtype=float)


class CombinedModel(GenericLikelihoodModel):
    """A family with optional gamma and normal effects. Subclasses name the family."""

    _family_type: ClassVar[type[Family]]
    _results_type: ClassVar[type[CombinedResults]] = CombinedResults
    _classes: ClassVar[dict[type[Family], type[CombinedModel]]] = {}

    def __init_subclass__(cls) -> None:
        if hasattr(cls, "_family_type"):
            cls._classes.setdefault(cls._family_type, cls)

    def _build(self, inputs: dict[str, Any]) -> None:
        """Construct from the constructor's arguments, by name."""
        inputs = {name: value for name, value in inputs.items() if value is not None}
        overdispersion, missing = inputs.pop("overdispersion", False), inputs.pop("missing")
        related = inputs.pop("relationships", {})
        chosen = {"overdispersion": overdispersion}
        chosen |= {name: inputs.pop(name) for name in {"link"} & inputs.keys()}
        family = _family(self._family_type, inputs.keys(), **chosen)
        if isinstance(inputs.get("endog"), str):
            inputs["formula"] = inputs.pop("endog")
        if "formula" in inputs:
            source = self._gather(inputs, missing)
            design = formula_design(source, family, related)
            inputs = {"formula": source.text, "data": source.data, "eval_env": source.context}
            inputs |= {"engine": source.engine, **source.arguments}
            inputs |= source.formula.submodels
        else:
            if stray := inputs.keys() & {"data", "subset", "re_formula", "eval_env"}:
                raise TypeError(f"{stray.pop()}= goes with a formula, not with arrays.")
            inputs = {name: copy.copy(value) for name, value in inputs.items()}
            arguments = {
                name: value for name, value in inputs.items() if name not in ("endog", "exog")
            }
            endog, exog = inputs.get("endog"), inputs.get("exog")
            design = array_design(family, endog, exog, arguments, missing, related)
        if design.response.trials is not None and design.response.trials.max() == 1:
            if "dispersion" in inputs:
                raise DataError("With one trial in every row there is no dispersion to model.")
            family = replace(family, overdispersion=False)
        problem = Problem(family, design)
        residual = problem.coordinates.parts.get("v")
        require_identified(design, residual.names if residual else [])
        kept = {name: copy.copy(value) for name, value in related.items()}
        self._set_up(problem, inputs | chosen | {"missing": missing, "relationships": kept})

    @staticmethod
    def _gather(inputs: dict[str, Any], missing: str) -> FormulaInput:
        if ("data" in inputs) == ("exog" in inputs):
            raise TypeError("A formula needs one table of data: Model('y ~ x + (1|group)', data).")
        if stray := inputs.keys() & {"exog_re", "status", "entry"}:
            raise TypeError(f"{stray.pop()}= goes with arrays. Put it in the formula instead.")
        text, data = with_groups(
            inputs["formula"],
            inputs.get("data", inputs.get("exog")),
            inputs.get("groups"),
            inputs.get("re_formula"),
        )
        arguments = {key: value for key, value in inputs.items() if key in ("offset", "exposure")}
        names = _callers_names(inputs.get("eval_env", 0))
        source = gather(
            text,
            data,
            names,
            arguments,
            inputs.get("subset"),
            missing,
            {name: inputs[name] for name in ("dispersion", "inflation") if name in inputs},
        )
        return replace(source, engine=inputs.get("engine", source.engine))

    def _set_up(self, problem: Problem, inputs: dict[str, Any]) -> None:
        family, design = problem.family, problem.design
        self._inputs, self._problem = inputs, problem
        _ = problem.likelihood  # built now, so that a model that is too large is refused now
        self._bound_fit: Fit | None = None
        self._labelled = any(isinstance(x, pd.Series | pd.DataFrame) for x in inputs.values())
        self.overdispersion = family.overdispersion
        self.formula = inputs.get("formula")
        self.offset = design.offset
        endog: Any = design.response.recorded
        if self._labelled:
            endog = pd.Series(endog, design.index, name=design.response_name, copy=False)
        # The parent gets no matrix, which it would only scan again for its rank and its constant.
        super().__init__(endog)
        self.exog = self.data.exog = design.exog
        self.data.xnames = list(design.exog_names)
        self.data.param_names = list(self._problem.coordinates.names)
        self.nparams = len(self.data.param_names)
        level = self._problem.project(np.ones(len(endog)))
        self.k_constant = self.data.k_constant = int(level @ level > 1 - 1e-6)
        self.df_model = len(design.exog_names) - self.k_constant
        self.df_resid = len(endog) - self.nparams

    @classmethod
    def _from_inputs(cls, inputs: dict[str, Any]) -> Self:
        model, variant = cls.__new__(cls), inputs.pop("variant", None)
        model._build(inputs)
        if variant is None:
            return model
        families = {family.overdispersion: family for family in model._problem.family.simpler()}
        return model._variant(families[variant["gamma"]], variant["terms"])

    @classmethod
    def from_formula(cls, formula: str, data: Any, subset: Any = None, **options: Any) -> Self:
        """Build the model from a formula, as the constructor does.

        Parameters
        ----------
        formula : str
            In lme4's syntax, such as ``"y ~ x + (1|group)"``.
        data : DataFrame
            The columns that the formula names. It is not changed.
        subset : array_like, optional
            The rows to use: labels, or True or False for each.
        **options
            The constructor's keywords.

        Returns
        -------
        model
        """
        if not isinstance(formula, str):
            raise TypeError(f"The formula must be a string, not {type(formula).__name__}.")
        return cls(formula, data, subset=subset, **options)

    def _variant(self, family: Family, with_terms: bool) -> Any:
        """The same data under a simpler family, or without the normal effects."""
        design, inputs = self._problem.design, self._inputs
        inputs = inputs | {"variant": {"gamma": family.overdispersion, "terms": with_terms}}
        unused = set() if family.overdispersion or "v" in family.symbols else {"dispersion"}
        submodels = {name: part for name, part in design.submodels.items() if name not in unused}
        design = replace(design, terms=design.terms * with_terms, submodels=submodels)
        cls = self._classes[type(family)]
        model = cls.__new__(cls)
        model._set_up(Problem(family, design, self._problem.system if with_terms else None), inputs)
        return model

    def _submodels(self) -> list[CombinedModel]:
        """Every special case, in the order of the thesis's tables, ending with this model."""
        options = [False, True] if self._problem.design.terms else [False]
        families = self._problem.family.simpler()
        cases = [(family, with_terms) for with_terms in options for family in families]
        cases.sort(key=lambda case: "r" in case[0].symbols)
        return [self._variant(*case) for case in cases]

    @property
    def _current(self) -> Problem:
        """The problem of the fit that this model is bound to, or else its own."""
        return self._problem if self._bound_fit is None else self._bound_fit.problem

    def _as_vector(self, params: Any) -> Floats:
        return _as_vector(self._current, params, "params")

    def _evaluate(self, params: Floats, derivatives: bool) -> tuple[Floats, Evaluation] | None:
        fit, problem = self._bound_fit, self._current
        if problem.criterion == "moments":
            raise NotImplementedError("A fit by moments has no likelihood. Build the model afresh.")
        point = problem.coordinates.locate(params, _NEARLY_ZERO * derivatives)
        at_estimate = fit is not None and np.array_equal(params, fit.params)
        if fit is not None and at_estimate and not (derivatives and fit.on_boundary.any()):
            return fit.point, fit.optimum.state.evaluation
        if point is None:
            return None
        points = fit.optimum.state.points if fit else choose_points(problem, Rule(), point).points
        near = fit.optimum.state.evaluation if fit else None
        natural = problem.coordinates.squared(point)
        return point, problem.likelihood.evaluate(
            natural, points, Detail.EXACT if derivatives else Detail.VALUE, near
        )

    def loglikeobs(self, params: Any) -> Floats:
        """The log-likelihood of each independent unit: a group, or a row if there are no groups.

        Parameters
        ----------
        params : array_like
            In the order and on the scale of a fit's ``params``.

        Returns
        -------
        ndarray
            Minus infinity for parameters outside their range.
        """
        self._require_units()
        return self._values(params)

    def _require_units(self) -> None:
        if not self._current.likelihood.by_unit:
            raise NotImplementedError(
                "This likelihood is computed as a whole, not as a sum over groups or rows. Use "
                "loglike and score."
            )

    def _values(self, params: Any) -> Floats:
        found = self._evaluate(self._as_vector(params), False)
        return np.array([-np.inf]) if found is None else found[1].values.copy()

    def loglike(self, params: Any) -> float:
        """The log-likelihood, with every constant.

        The ``model`` of a fit uses that fit's number of points. Others choose their own.

        Parameters
        ----------
        params : array_like
            In the order and on the scale of a fit's ``params``.

        Returns
        -------
        float
        """
        fit = self._bound_fit
        if fit is not None and np.array_equal(self._as_vector(params), fit.params):
            return fit.llf
        return float(self._values(params).sum())

    def _derivatives(self, params: Any) -> tuple[Floats, Floats]:
        found = self._evaluate(self._as_vector(params), True)
        if found is None or found[1].value == -np.inf:
            return np.full((self.nparams, 1), np.nan), np.full((self.nparams,) * 2, np.nan)
        point, evaluation = found
        return self._current.coordinates.report_derivatives(
            point, evaluation.scores, evaluation.hessian
        )

    def score_obs(self, params: Any) -> Floats:
        """The analytic gradient of `loglikeobs`, with a row for each independent unit."""
        self._require_units()
        return self._derivatives(params)[0].T

    def score(self, params: Any) -> Floats:
        """The analytic gradient of `loglike`."""
        return self._derivatives(params)[0].sum(axis=1)

    def hessian(self, params: Any) -> Floats:
        """The Hessian of `loglike`: analytic for one grouping factor, else from the score."""
        return self._derivatives(params)[1]

    def information(self, params: Any) -> Floats:
        """The observed information, which is minus the Hessian."""
        return -self.hessian(params)

    def predict(self, params: Any, exog: Any = None) -> Floats:
        """The mean in a typical group. A fit's own ``predict`` offers much more.

        Parameters
        ----------
        params : array_like
            In the order and on the scale of a fit's ``params``.
        exog : array_like, optional
            A fixed-effect matrix, taken to have no offset. The default is the model's rows.

        Returns
        -------
        ndarray
        """
        params, problem = self._as_vector(params), self._current
        beta = params[problem.coordinates.fixed]
        eta = self.exog @ beta + self.offset if exog is None else np.atleast_2d(exog) @ beta
        if exog is not None and problem.design.submodels:
            raise NotImplementedError(
                "With a dispersion or inflation formula, use the fit's predict."
            )
        shapes = problem.coordinates.shapes(problem.coordinates.point_of(params, "params"))
        return problem.family.mean(eta, np.zeros(eta.shape), shapes)

    def fit(
        self,
        method: str = "auto",
        n_points: int | None = None,
        nobound: bool = False,
        start_params: Any = None,
        maxiter: int = MOST_STEPS,
        cov_type: str = "nonrobust",
        use_t: bool = True,
        disp: bool = False,
        residual_scale: bool = False,
    ) -> CombinedResultsWrapper:
        """Estimate the parameters, by default by maximum likelihood.

        Parameters
        ----------
        method : str
            "quad" is adaptive Gauss-Hermite quadrature, "laplace" its one-point case, and "ep"
            expectation propagation. "auto" is "quad" where the design allows it, within a budget.
            Elsewhere it is "laplace", unless "ep" would move a variance by more than 2%.
            "newton", "bfgs", "lbfgs", "nm" and "powell" run that statsmodels optimiser on the
            "auto" likelihood before the usual Newton steps.

            "pql" is GLIMMIX's pseudo-likelihood RSPL; "rspl", "mspl", "rmpl" and "mmpl"
            name its variants. "moments" solves equations in the marginal mean and covariance.
        n_points : int, optional
            Points for each normal effect. By default they are added until the log-likelihood is
            within 1e-4 of the integral, or 1e-8 of its size if that is more.
        nobound : bool
            Let pseudo-likelihood's variance components be negative. Those of "moments" always may
            be, and those of a likelihood never.
        start_params : array_like, optional
            Where to start, on the scale of ``params``. None are needed.
        maxiter : int
            The most steps that a climb may take.
        cov_type : {"nonrobust"}
            Standard errors come from the joint observed information.
        use_t : bool
            Use t with SAS's degrees of freedom in tests and limits, or else z.
        disp : bool
            Print a line on how the fit ended.
        residual_scale : bool
            With pseudo-likelihood, estimate a multiplier of the conditional variance.

        Returns
        -------
        CombinedResults

        Warns
        -----
        statsmodels.tools.sm_exceptions.ConvergenceWarning
            If there is no maximum, or none was found. The text says why.
        """
        if not isinstance(method, str):
            raise TypeError(
                "The first argument of fit() is the method. Pass start_params= by name."
            )
        method = method.lower()
        choose("method", method, (*METHODS, *OPTIMISERS))
        rule = rule_for(self._problem, method, n_points, nobound, residual_scale)
        return self._estimate(rule, method, start_params, maxiter, cov_type, use_t, disp)

    def _estimate(
        self,
        rule: Rule,
        method: str,
        start_params: Any,
        maxiter: int,
        cov_type: str,
        use_t: bool,
        disp: bool,
    ) -> CombinedResultsWrapper:
        choose("cov_type", cov_type, ("nonrobust",))
        problem, start = self._problem, start_params
        if start is not None:
            start = _as_vector(problem, start, "start_params")
        if method in OPTIMISERS and maxiter > 0:
            coordinates = problem.coordinates
            origin = (
                starting_point(problem)
                if start is None
                else coordinates.point_of(start, "start_params")
            )
            chosen = problem.using(rule.method) if problem.is_gaussian else problem
            start = coordinates.reported(run_optimiser(chosen, rule, origin, method, maxiter))
        fit = estimate(problem, rule, start, maxiter)
        if fit.optimum.failure is not None:
            warnings.warn(fit.optimum.failure, ConvergenceWarning, stacklevel=3)
        if (shortfall := integration_shortfall(fit)) is not None:
            warnings.warn(shortfall, IntegrationWarning, stacklevel=3)
        if disp:
            verdict = "Converged" if fit.optimum.failure is None else "Not converged"
            print(f"{verdict} after {fit.optimum.iterations} steps, log-likelihood {fit.llf:.6f}")
        return self._results(fit, use_t)

    def _fit_quietly(self, rule: Rule, use_t: bool) -> CombinedResultsWrapper:
        """A fit for a comparison, which reports failures itself."""
        return self._results(estimate(self._problem, rule, None, MOST_STEPS), use_t)

    def _results(self, fit: Fit, use_t: bool) -> CombinedResultsWrapper:
        bound = self.__class__.__new__(self.__class__)
        bound.__dict__.update(self.__dict__, _bound_fit=fit, data=copy.copy(self.data))
        bound.data.param_names, bound.nparams = list(fit.coordinates.names), fit.params.size
        return CombinedResultsWrapper(self._results_type(bound, fit, use_t))

    def _reduce_fit(self, fit: Fit | None, use_t: bool, **extra: Any) -> tuple[Any, ...]:
        inputs = storage.pack(self._inputs)
        name = self._classes[self._family_type].__name__
        saved = {"format": storage.FORMAT, "class": name, "inputs": inputs, **extra}
        if fit is not None:
            saved["fit"] = storage.describe_fit(fit, use_t)
        return storage.restore, (saved,)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduce_fit(self._bound_fit, True, model_only=True)
