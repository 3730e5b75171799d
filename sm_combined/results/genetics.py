"""Heritability, intraclass correlation and the shares of the variance."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import methodcaller
from typing import Any

import numpy as np
import pandas as pd

from sm_combined.design.columns import name_rows
from sm_combined.design.design import NewData, Rows
from sm_combined.design.frame import as_frame
from sm_combined.errors import DataError, choose, listing
from sm_combined.families.base import DEFINITIONS
from sm_combined.inference.heritability import (
    FAMILY_MULTIPLES,
    RatioEstimate,
    genetic_terms,
    require_families,
    require_replication,
    shared_terms,
)
from sm_combined.labels import plain_label
from sm_combined.results.bootstrap import Bootstrap
from sm_combined.results.forecasts import Forecasts
from sm_combined.results.prediction import SUBMODELS
from sm_combined.results.ratio import Ratio


def _row_names(at: Any) -> list[str] | None:
    """Rows that are given as a dict have no labels but their values."""
    if not isinstance(at, Mapping):
        return None
    rows = as_frame(at).to_dict("records")
    return [", ".join(f"{name} = {plain_label(x)}" for name, x in row.items()) for row in rows]


class Genetics(Forecasts):
    """The ratios of a fit."""

    def _rows_at(self, at: Any, arguments: Mapping[str, Any], **needs: Any) -> Rows:
        if isinstance(at, Mapping) and (stray := at.keys() - self._fit.design.encoder.columns(at)):
            raise ValueError(f"at= has {listing(stray)}, which the model does not use.")
        rows = self._fit.design.rows(NewData(at, arguments, submodels=SUBMODELS, **needs))
        if not rows.complete.size:
            raise DataError("at= has no rows.")
        if not rows.complete.all():
            raise DataError(f"at= has missing values in {name_rows(rows.index, ~rows.complete)}.")
        return rows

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
        arguments = {key: call[key] for key in ("offset", "exposure", "exog_re")}
        # An offset only rescales a time or shifts a measurement, so their ratios need none.
        with_offset = fit.family.shape_covariate(fit.design.response) is None
        needs = {"with_trials": definition != "latent", "trials": call["trials"]}
        needs["with_fixed"] = not fit.problem.is_gaussian
        rows = self._rows_at(call["at"], arguments, with_offset=with_offset, **needs)
        ci = self._limits_by(call)
        source = RatioEstimate(
            fit, rows, terms, definition, call["at"] is None, multiple, call["population"] == "base"
        )
        recipe = methodcaller(name, **{key: value for key, value in call.items() if key != "self"})
        return Ratio(name, source, ci, (recipe, (self,)), _row_names(call["at"]))

    def heritability(
        self,
        genetic: str | Sequence[str] | None = None,
        definition: str | None = None,
        design: str | None = None,
        at: Any = None,
        ci: str | Bootstrap = "delta",
        *,
        population: str = "base",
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
        definition : {"combined", "observed", "narrow", "latent", "mean"}, optional
            Oliveira's H2; the share of the observed variance between genetic groups; its additive
            part, which belongs in the breeder's equation; the share on the link scale, which
            for proportions is also called "liability"; or that of the genotypes' means in this
            trial, by Cullis's formula. The default is "combined", but for proportions "observed".
        design : {"half_sib", "full_sib"}, optional
            The term is a family effect, whose variance is a quarter or half of the additive one.
            The result is then the narrow-sense value, unless the definition is "latent".
        at : DataFrame or dict, optional
            Rows of covariates at which to give it. The default is the mean over the fitted rows.
        ci : {"delta", "profile", "bootstrap"} or Bootstrap
            How to get the limits. What `bootstrap` returned can be used for any number of ratios.
        population : {"base", "recorded"}
            With relationships: individuals whose diagonal entry is 1, such as a pedigree's base
            population, or the recorded ones, with their mean diagonal (near 2 for inbred lines).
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
        is_default = definition is None
        definition = self._fit.family.definitions[0] if definition is None else definition
        definition = "latent" if definition == "liability" else definition
        choose("definition", definition, (*DEFINITIONS, "mean"))
        choose("design", design, tuple(FAMILY_MULTIPLES))
        if genetic is None and len(self._fit.design.terms) > 1:
            terms = genetic_terms(self._fit)
        else:
            terms = self._terms([None] if genetic is None else genetic, "heritability")  # type: ignore[list-item]
        if definition == "mean" and (design is not None or at is not None or len(terms) > 1):
            raise ValueError(
                "definition='mean' describes the levels of one term in the whole trial, so it "
                "takes one genetic term, and no design= or at=."
            )
        if design is not None:
            if (definition == "observed" and not is_default) or (
                design == "half_sib" and len(terms) > 1
            ):
                raise ValueError(
                    "design= scales one family variance to the additive one, so it does not go "
                    "with definition='observed'. For a sire and a dam term together, use "
                    "'full_sib'."
                )
            require_families(self._fit, terms)
            definition = "latent" if definition == "latent" else "narrow"
        return self._ratio("heritability", terms, definition, FAMILY_MULTIPLES[design], call)

    def icc(
        self,
        term: str | Sequence[str] | None = None,
        at: Any = None,
        ci: str | Bootstrap = "delta",
        *,
        definition: str = "observed",
        population: str = "base",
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
        at, ci, population, offset, exposure, exog_re, trials, nrep, seed, n_jobs, progress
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
        return self._ratio("icc", terms, definition, 1, call)

    def variance_shares(self, definition: str = "latent") -> pd.Series:
        """Each random term's share of the variance of a record, as a mean over the rows.

        Parameters
        ----------
        definition : {"latent", "observed"}
            On the scale of the predictor, or of the outcome.

        Returns
        -------
        Series
            By term, and then the ``residual``. On the observed scale, terms act together as well as
            alone, and that share is ``joint``. The shares add up to 1.
        """
        choose("definition", definition, ("latent", "observed"))
        fit = self._fit
        fit.require_maximum("variance shares")
        every = tuple(range(len(fit.design.terms)))
        whole = RatioEstimate(fit, fit.design.own_rows(), every, definition, True)
        parts = [float(replace(whole, terms=(t,)).estimate[0]) for t in every]
        names, total = [term.name for term in fit.design.terms], float(whole.estimate[0])
        if abs(total - sum(parts)) > 1e-12:
            parts, names = [*parts, total - sum(parts)], [*names, "joint"]
        return pd.Series([*parts, 1 - total], [*names, "residual"], name=definition)
