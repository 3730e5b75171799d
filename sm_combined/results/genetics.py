"""Heritability, intraclass correlation and the shares of the variance."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from sm_combined.design.design import NewData
from sm_combined.errors import NotEstimableError, choose
from sm_combined.families.base import DEFINITIONS
from sm_combined.inference.heritability import (
    FAMILY_MULTIPLES,
    RatioEstimate,
    genetic_terms,
    require_families,
    require_replication,
    shared_terms,
)
from sm_combined.inference.infinite import infinite_part
from sm_combined.results.bootstrap import Bootstrap
from sm_combined.results.forecasts import Forecasts
from sm_combined.results.ratio import Ratio
from sm_combined.results.scope import by_level, fitted_scope, given_scope, labelled_by_level


class Genetics(Forecasts):
    """The ratios of a fit."""

    def _limits_by(self, call: dict[str, Any]) -> str | Bootstrap:
        ci = call["ci"]
        if not isinstance(ci, Bootstrap):
            choose("ci", ci, ("delta", "profile", "bootstrap"))
            if ci != "bootstrap":
                return ci
            ci = call["ci"] = Bootstrap.of(
                self, *(call[n] for n in ("nrep", "seed", "n_jobs", "progress"))
            )
        if not np.array_equal(ci.estimates, self._fit.params):
            raise ValueError("The bootstrap in ci= is that of another fit.")
        return ci

    def _ratio(
        self,
        name: str,
        terms: tuple[int, ...],
        definition: str,
        multiple: int,
        call: dict[str, Any],
    ) -> Ratio:
        fit = self._fit
        choose("population", call["population"], ("base", "recorded"))
        fit.require_maximum(name)
        require_replication(fit, terms)
        excluded = self._terms(call["exclude"] or [], name)
        if both := set(excluded) & set(terms):
            raise ValueError(
                f"exclude= has {fit.design.terms[both.pop()].name!r}, which is in the numerator."
            )
        if call["at"] is None:
            scope = fitted_scope(fit, terms)
        else:
            arguments = {key: call[key] for key in ("offset", "exposure", "exog_re")}
            # An offset only rescales a time or shifts a measurement, so their ratios need none.
            needs = NewData(
                call["at"],
                arguments,
                with_offset=fit.family.shape_covariate(fit.design.response) is None,
                with_trials=definition != "latent",
                trials=call["trials"],
                with_fixed=not fit.family.is_linear,
            )
            at = by_level(fit, terms, call["at"])
            scope = labelled_by_level(fit, given_scope(fit, terms, replace(needs, exog=at)), at)
            if not fit.family.is_linear and (infinite_part(fit, scope.rows.exog) != 0).any():
                raise NotEstimableError(f"There is no {name} at these rows. {fit.optimum.failure}")
        source = RatioEstimate(
            fit,
            scope.rows,
            terms,
            definition,
            scope.averaged,
            multiple,
            in_base=call["population"] == "base",
            excluded=excluded,
            cells=scope.cells,
        )
        ci = self._limits_by(call)
        recipe = (self, {key: value for key, value in call.items() if key != "self"})
        return Ratio(name, source, ci, recipe, scope.labels, scope.names)

    def heritability(
        self,
        genetic: str | Sequence[str] | None = None,
        definition: str | None = None,
        design: str | None = None,
        at: Any = None,
        ci: str | Bootstrap = "delta",
        *,
        population: str = "recorded",
        exclude: str | Sequence[str] | None = None,
        offset: Any = None,
        exposure: Any = None,
        exog_re: Any = None,
        trials: Any = None,
        nrep: int = 1000,
        seed: Any = None,
        n_jobs: int | None = None,
        progress: bool = True,
    ) -> Ratio:
        """How much of the variation is genetic.

        Parameters
        ----------
        genetic : str or list of str, optional
            The random terms that are genetic; the others count as non-genetic variance. It is
            needed unless there is one term, or just one with relationships.
        definition : {"observed", "narrow", "latent", "mean", "combined"}, optional
            The share of the observed variance between genetic groups; its additive part, which
            belongs in the breeder's equation; the share on the link scale, which for proportions is
            also called "liability"; that of the genotypes' means in this trial, by Cullis's
            formula; or Oliveira's H2, which is not a share of variance. The default is "narrow"
            with relationships or ``design``, and otherwise "observed".
        design : {"half_sib", "full_sib"}, optional
            The term is a family effect, whose variance is a quarter or half of the additive one.
            The result is then the narrow-sense value, unless the definition is "latent".
        at : DataFrame or dict, optional
            Rows of covariates at which to give it. Variables that they leave out are averaged over.
            The default is the mean over the fitted rows, or with a term such as ``us(trait|g)``
            that mean for each level of its factor.
        ci : {"delta", "profile", "bootstrap"} or Bootstrap
            How to get the limits. What `bootstrap` returned can be used for any number of ratios.
        population : {"recorded", "base"}
            With relationships: the individuals that were measured, or those whose diagonal entry
            is 1, such as a pedigree's base population.
        exclude : str or list of str, optional
            Random terms to leave out of the denominator, such as locations and blocks. Their
            effects are then held at zero, as if they were fixed.
        offset, exposure, exog_re : array_like, optional
            For the rows of ``at``, if the model was given them as arrays.
        trials : array_like, optional
            For new rows of proportions that lack the response, where their variance matters.
        nrep, seed, n_jobs, progress : optional
            With ``ci="bootstrap"``, as in `bootstrap`.

        Returns
        -------
        Ratio

        Raises
        ------
        NotEstimableError
            If the fit did not converge or has no random term, or if the definition needs the
            variance of a time and that does not exist.
        """
        call = dict(locals())
        definition = "latent" if definition == "liability" else definition
        choose("definition", definition, (None, *DEFINITIONS, "mean"))
        choose("design", design, tuple(FAMILY_MULTIPLES))
        if genetic is None and len(self._fit.design.terms) > 1:
            terms = genetic_terms(self._fit)
        else:
            terms = self._terms([None] if genetic is None else genetic, "heritability")  # type: ignore[list-item]
        if definition == "mean" and (design or at is not None or exclude or len(terms) > 1):
            raise ValueError(
                "definition='mean' describes the levels of one term in the whole trial, so it "
                "takes one genetic term, and no design=, at= or exclude=."
            )
        if design is not None:
            if definition == "observed" or (design == "half_sib" and len(terms) > 1):
                raise ValueError(
                    "design= scales one family variance to the additive one, so it does not go "
                    "with definition='observed'. For a sire and a dam term together, use "
                    "'full_sib'."
                )
            require_families(self._fit, terms)
            definition = "latent" if definition == "latent" else "narrow"
        if definition is None:
            is_related = any(self._fit.design.terms[t].relationship for t in terms)
            definition = "narrow" if is_related else "observed"
        return self._ratio("heritability", terms, definition, FAMILY_MULTIPLES[design], call)

    def icc(
        self,
        term: str | Sequence[str] | None = None,
        at: Any = None,
        ci: str | Bootstrap = "delta",
        *,
        definition: str = "observed",
        population: str = "recorded",
        exclude: str | Sequence[str] | None = None,
        offset: Any = None,
        exposure: Any = None,
        exog_re: Any = None,
        trials: Any = None,
        nrep: int = 1000,
        seed: Any = None,
        n_jobs: int | None = None,
        progress: bool = True,
    ) -> Ratio:
        """The correlation of two outcomes with the same group and covariates.

        Parameters
        ----------
        term : str or list of str, optional
            The groupings that the two share, and so also any that those are nested in. By default
            they share all.
        at, ci, population, exclude, offset, exposure, exog_re, trials, nrep, seed, n_jobs, progress
            As in `heritability`.
        definition : {"observed", "latent"}
            Of the outcomes themselves, or on the link scale.

        Returns
        -------
        Ratio
        """
        call = dict(locals())
        choose("definition", definition, ("observed", "latent"))
        names = [random.name for random in self._fit.design.terms] or [""]
        terms = shared_terms(self._fit, self._terms(names if term is None else term, "ICC"))
        excluded = self._terms(exclude or [], "ICC")
        terms = tuple(t for t in terms if t not in excluded) or terms
        return self._ratio("icc", terms, definition, 1, call)

    def variance_shares(self, definition: str = "latent") -> pd.Series | pd.DataFrame:
        """Each random term's share of the variance of a record, as a mean over the rows.

        Parameters
        ----------
        definition : {"latent", "observed"}
            On the scale of the predictor, or of the outcome.

        Returns
        -------
        Series or DataFrame
            By term, and then the ``residual``. On the observed scale, terms act together as well as
            alone, and that share is ``joint``. The shares add up to 1. With a term such as
            ``us(trait|g)`` there is a column for each level of its factor.
        """
        choose("definition", definition, ("latent", "observed"))
        fit = self._fit
        fit.require_maximum("variance shares")
        every = tuple(range(len(fit.design.terms)))
        scope = fitted_scope(fit, every, needs_all=True)
        whole = RatioEstimate(fit, scope.rows, every, definition, True, cells=scope.cells)
        shares = {
            term.name: replace(whole, terms=(t,)).estimate
            for t, term in enumerate(fit.design.terms)
        }
        joint = whole.estimate - sum(shares.values())
        rows = [*shares.items(), *([("joint", joint)] if abs(joint).max() > 1e-12 else [])]
        names, values = zip(*rows, ("residual", 1 - whole.estimate), strict=True)
        table = pd.DataFrame(np.array(values), list(names), scope.labels)
        return table[0].rename(definition) if scope.labels is None else table
