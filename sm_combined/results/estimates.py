"""The parts of a fit by name: fixed effects, shapes, covariances and predicted effects."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from sm_combined.arrays import Floats
from sm_combined.errors import NotEstimableError, listing
from sm_combined.families.parameters import Role
from sm_combined.inference.effects import predicted_effects
from sm_combined.results import files
from sm_combined.results.conventions import Conventions
from sm_combined.results.tables import (
    covariance_tables,
    link_scale_params,
)


class Estimates(Conventions):
    """Labelled views of the parameters."""

    def save(self, fname: Any, remove_data: bool = False) -> None:
        """Pickle the fit with its data. If that fails, an earlier file is left as it was.

        Parameters
        ----------
        fname : str, Path or file
            Where to write.
        remove_data : bool
            Must be false: see `remove_data`.
        """
        if remove_data:
            self.remove_data()
        files.save(self, fname, self.model._inputs.get("eval_env", {}))

    @classmethod
    def load(cls, fname: Any) -> Any:
        """Open a saved fit. As with any pickle, load only files that you trust.

        Parameters
        ----------
        fname : str, Path or file
            What `save` wrote.

        Returns
        -------
        The results that were saved.
        """
        return files.load(fname)

    def _fixed(self, values: Floats) -> Any:
        names, values = self._fit.design.exog_names, values[: self.k_fe].copy()
        return pd.Series(values, index=names) if self.model._labelled else values

    @property
    def fe_params(self) -> Any:
        """The fixed effects: on the log mean, the log hazard, or the link of a proportion."""
        return self._fixed(self._fit.params)

    @property
    def bse_fe(self) -> Any:
        """The standard errors of the fixed effects."""
        return self._fixed(self.bse)

    @property
    def bse_re(self) -> Any:
        """The standard errors of the random terms' variances and covariances, as in ``params``."""
        at = self._fit.coordinates.random
        names = self._fit.coordinates.names[at]
        return pd.Series(self.bse[at], index=names) if self.model._labelled else self.bse[at]

    def _by_row(self, values: Any) -> Any:
        return pd.Series(values, self._fit.design.index) if np.ndim(values) else float(values)

    def _mixing(self, name: str, reciprocal: bool) -> Any:
        if self._fit.family.mixing != name:
            raise AttributeError(f"This model's overdispersion is not a {name.lower()} effect.")
        k = self._fit.shape_value(Role.OVERDISPERSION)
        with np.errstate(divide="ignore"):
            return self._by_row(np.where(k < 0, np.nan, np.divide(1, k)) if reciprocal else k)

    @property
    def gamma_variance(self) -> Any:
        """0 if there is no gamma effect; by row with ``dispersion``. For NB1, the k of 1 + k."""
        return self._mixing("Gamma", reciprocal=False)

    @property
    def gamma_shape(self) -> Any:
        """The reciprocal of `gamma_variance`; NaN if that is negative."""
        return self._mixing("Gamma", reciprocal=True)

    @property
    def beta_precision(self) -> Any:
        """The sum of the beta effect's shapes; infinite if there is none, by row if it varies."""
        return self._mixing("Beta", reciprocal=True)

    @property
    def zero_inflation(self) -> Any:
        """The probability of a structural zero; by row if it varies."""
        return self._by_row(self._fit.shape_value(Role.INFLATION))

    @property
    def dispersion_params(self) -> pd.Series:
        """The coefficients of ``dispersion``, on the log scale."""
        return link_scale_params(self._fit, "dispersion")

    @property
    def inflation_params(self) -> pd.Series:
        """The coefficients of ``inflation``, on the logit scale."""
        return link_scale_params(self._fit, "inflation")

    @property
    def weibull_shape(self) -> float:
        """The power of time in the cumulative hazard; 1 for the exponential."""
        if not self._fit.family.is_time:
            raise AttributeError("Only models of times have a Weibull shape.")
        return self._fit.shape_value(Role.POWER)

    @property
    def variance_components(self) -> dict[str, pd.DataFrame]:
        """The covariance matrix of each random term, by its name."""
        return covariance_tables(self._fit)

    @property
    def cov_re(self) -> pd.DataFrame:
        """The covariance matrix of the only random term."""
        return list(self.variance_components.values())[self._term(None, "cov_re")]

    @cached_property
    def random_effects(self) -> dict[Any, pd.Series]:
        """The conditional modes of each group's effects, as in ``MixedLM``."""
        position = self._term(None, "random effects")
        term, modes = self._fit.design.terms[position], predicted_effects(self._fit, position).modes
        effects = pd.Index(term.effects)
        return {key: pd.Series(row, effects) for key, row in zip(term.levels, modes, strict=True)}

    @cached_property
    def random_effects_cov(self) -> dict[Any, pd.DataFrame]:
        """The covariance of each group's effects given the data and ``params``, as in ``MixedLM``.

        The ``se`` of ``blups()`` adds the uncertainty of the parameters.
        """
        position = self._term(None, "random effects")
        term = self._fit.design.terms[position]
        whiten = term.covariance.whiten
        matrices = whiten @ self._fit.posterior.terms[position].covariances @ whiten.T
        varies = np.diag(self.cov_re) > 0  # without a variance, what is left is rounding
        matrices = np.where(np.outer(varies, varies), matrices, 0.0)
        effects = pd.Index(term.effects)
        pairs = zip(term.levels, matrices, strict=True)
        return {key: pd.DataFrame(matrix, effects, effects) for key, matrix in pairs}

    def _term(self, name: str | None, wanted: str) -> int:
        names = [term.name for term in self._fit.design.terms]
        if not names:
            raise NotEstimableError(
                f"A model without a random term has no {wanted}. Add (1|group)."
            )
        if name is not None and name not in names:
            if same := [n for n in names if set(n.split(":")) == set(str(name).split(":"))]:
                return names.index(same[0])  # lme4 writes a/b as b:a
            raise ValueError(f"There is no random term {name!r}. The model has {listing(names)}.")
        if name is None and len(names) > 1:
            raise ValueError(
                f"The model has the random terms {listing(names)}. Name one, as in "
                f"blups({names[0]!r}) or variance_components[{names[0]!r}]."
            )
        return 0 if name is None else names.index(name)

    def _terms(self, names: str | Sequence[str], wanted: str) -> tuple[int, ...]:
        listed = [names] if isinstance(names, str) else names
        return tuple(sorted({self._term(name, wanted) for name in listed}))
