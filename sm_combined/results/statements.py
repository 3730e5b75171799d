"""SAS's ESTIMATE, CONTRAST, Type III tests and COVTEST."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from sm_combined.arrays import Floats
from sm_combined.design.hypotheses import type3_hypotheses
from sm_combined.errors import NotEstimableError
from sm_combined.estimation.fit import Fit
from sm_combined.families.parameters import Role
from sm_combined.inference import delta
from sm_combined.inference.covtest import default_nulls, read_null, refit_null
from sm_combined.inference.degrees import Degrees
from sm_combined.inference.expressions import is_labelled, limits_of, linearised
from sm_combined.inference.held_variances import held_f_test
from sm_combined.inference.infinite import infinite_part
from sm_combined.inference.likelihood_ratio import Restriction
from sm_combined.inference.nested_tests import likelihood_ratio
from sm_combined.inference.profile import ProfileSide, parameter_target
from sm_combined.inference.wald import FTest, f_test, independent_rows
from sm_combined.results.estimates import Estimates
from sm_combined.results.tables import wald_table


def _test(
    fit: Fit, values: Floats, jacobian: Floats, degrees: Degrees, use_t: bool, term: slice | None
) -> FTest:
    """Wald's test, or one from the likelihood if the hypothesis is about an infinite estimate."""
    restrictions = jacobian[:, fit.coordinates.fixed]
    if (infinite_part(fit, restrictions) == 0).all():
        shape = fit.coordinates.position.get(Role.POWER)
        is_homogeneous = np.allclose(restrictions @ fit.params[fit.coordinates.fixed], values)
        if fit.plan.is_adjusted and shape is not None and is_homogeneous and len(values) > 1:
            # The shape scales all coefficients alike, so its error would count against each. On
            # the scale of log time the hypothesis is the same, and it does not.
            jacobian = jacobian.copy()
            jacobian[:, shape] -= values / fit.params[shape]
        return f_test(values, jacobian, degrees, use_t, term)
    if jacobian[:, fit.coordinates.fixed.stop :].any() or not fit.plan.has_likelihood:
        raise NotEstimableError(f"The hypothesis has no test. {fit.optimum.failure}")
    kept = independent_rows(restrictions @ fit.coordinates.whiten)
    sides = jacobian @ fit.params - values
    test = held_f_test(fit, degrees, restrictions[kept], sides[kept], term)
    if use_t:
        return test
    return FTest(test.num_df, np.inf, test.F, special.chdtrc(test.num_df, test.num_df * test.F))


class Statements(Estimates):
    """Estimates and tests of functions of the parameters."""

    def estimate(
        self, function: Any, *, df: float | str | None = None, alpha: float = 0.05
    ) -> pd.DataFrame:
        """Smooth functions of the parameters, with delta-method errors, as SAS's ESTIMATE.

        Parameters
        ----------
        function : str, callable, dict, list or array_like
            An expression in the names of ``params``, such as ``"exp(sex[T.M])"`` or
            ``"var(sire) / (var(sire) + 1)"``; a function of the Series ``params``; or weights, by
            name or in order. A list gives several, and a dict from labels to those names them.
        df : float or str, optional
            As in `fixed_effects`.
        alpha : float
            The test level of the limits.

        Returns
        -------
        DataFrame
            ``estimate, se, df, t, p, lower, upper``. A parameter on its boundary counts as known.
            `profile` gives limits that keep to a function's range.
        """
        self._fit.require_maximum("estimates of functions")
        labels, values, jacobian = linearised(function, self._fit)
        degrees = self._degrees_by(df)
        se = np.sqrt(delta.variances(jacobian, degrees.covariance))
        infinite = infinite_part(self._fit, jacobian[:, : self.k_fe]) != 0
        if infinite.any():
            values = np.where(infinite, limits_of(function, self._fit), values)
            se[infinite] = np.nan
        by_row = degrees.of_rows(jacobian) if self.use_t or df is not None else np.inf
        return wald_table(values, np.where(se > 0, se, np.nan), by_row, alpha, labels)

    def _f_table(
        self, hypotheses: Mapping[str, Any], df: float | str | None, terms: Mapping[str, slice]
    ) -> pd.DataFrame:
        self._fit.require_maximum("tests")
        degrees, use_t = self._degrees_by(df), self.use_t or df is not None
        tests = [
            _test(self._fit, values, matrix, degrees, use_t, terms.get(name))
            for name, (values, matrix) in hypotheses.items()
        ]
        return pd.DataFrame(tests, index=list(hypotheses), columns=FTest._fields)

    def contrast(self, hypothesis: Any, *, df: float | str | None = None) -> pd.DataFrame:
        """Test that several functions of the parameters are all zero, as SAS's CONTRAST.

        Parameters
        ----------
        hypothesis : str, callable, dict, list or array_like
            The functions, in any form that `estimate` takes. Text may have commas and equals signs,
            as in ``"a = b, c = 2"``. A dict from labels to those gives a test for each.
        df : float or str, optional
            As in `fixed_effects`.

        Returns
        -------
        DataFrame
            ``num_df, den_df, F, p``. Parts that follow from others are not counted.
        """
        given = hypothesis if is_labelled(hypothesis) else {"contrast": hypothesis}
        return self._f_table(
            {name: linearised(given[name], self._fit)[1:] for name in given}, df, {}
        )

    def type3(self, *, df: float | str | None = None) -> pd.DataFrame:
        """Type III tests of the fixed terms, which do not depend on how factors are coded.

        Parameters
        ----------
        df : float or str, optional
            As in `fixed_effects`.

        Returns
        -------
        DataFrame
            ``num_df, den_df, F, p`` by term. A factor is averaged equally over those that it
            interacts with, and tested where covariates that it interacts with are zero.
        """
        matrices = {n: self._padded(m) for n, m in type3_hypotheses(self._fit.design).items()}
        return self._f_table(
            {n: (m @ self._fit.params, m) for n, m in matrices.items()},
            df,
            self._fit.design.fixed_terms,
        )

    def _at_value(self, name: str, value: float) -> tuple[float, Restriction]:
        fit, names = self._fit, self._fit.coordinates.names
        if name not in names[self.k_fe :]:
            raise ValueError(f"{name!r} is not one of {', '.join(names[self.k_fe :])}.")
        target = parameter_target(fit, names.index(name))
        if not target.lowest < value < target.highest:
            raise ValueError(f"{name} cannot be {value}.")
        root = ProfileSide(fit, target, 1 if value > fit.params[names.index(name)] else -1).root_at(
            value
        )
        return fit.objective - root**2 / 2, Restriction(1, 0)

    def _null(self, hypothesis: Any) -> tuple[float, Restriction]:
        fit = self._fit
        if isinstance(hypothesis, Mapping):
            bounded = np.array(fit.coordinates.names)[fit.coordinates.is_root]
            if len(hypothesis) == 1 and (
                any(hypothesis.values()) or next(iter(hypothesis)) not in bounded
            ):
                return self._at_value(*next(iter(hypothesis.items())))
            if any(hypothesis.values()):
                raise ValueError("A value other than zero is tested for one parameter at a time.")
        names = [hypothesis] if isinstance(hypothesis, str) else list(hypothesis)
        return refit_null(fit, self.model._problem, read_null(fit, names))

    def covtest(self, *hypotheses: Any) -> pd.DataFrame:
        """Likelihood-ratio tests of the variance parameters, as SAS's COVTEST.

        Parameters
        ----------
        *hypotheses : str, list of str or dict
            Each gives a test. A random term or a parameter is put at zero, and a variance takes its
            covariances with it. "zerog" is all normal effects, "diagg" all their covariances, and
            "homogeneity" makes the ``dispersion`` one number. A list joins several of these. A dict
            such as ``{"weibull_shape": 1}`` tests another value. The default tests each component.

        Returns
        -------
        DataFrame
            ``df``, the null's ``-2 log L``, the ``statistic``, ``p`` and the ``distribution``
            behind it, which is a mixture where the null is on a boundary. A null that has no
            maximum gives NaN. The likelihood is the restricted or adjusted one if the fit's was.
        """
        fit, rows = self._fit, {}
        fit.require_maximum("likelihood-ratio tests")
        if fit.plan.is_by_moments:
            raise NotEstimableError("A fit by moments has no likelihood to test. Use conf_int().")
        if not (given := hypotheses or default_nulls(fit)):
            raise NotEstimableError("The model has no variance component to test.")
        for hypothesis in given:
            llf, law = self._null(hypothesis)
            names = [hypothesis] if isinstance(hypothesis, str) else hypothesis
            if isinstance(hypothesis, Mapping):
                names = [f"{name} = {value:g}" for name, value in hypothesis.items()]
            statistic = likelihood_ratio(fit.objective - llf, fit.on_boundary.sum() >= law.df)
            rows[", ".join(names)] = law.df, -2 * llf, statistic, law.p_value(statistic), str(law)
        columns = ["df", "-2 log L", "statistic", "p", "distribution"]
        table = pd.DataFrame(list(rows.values()), list(rows), columns)
        # The fit's llf is then of another likelihood, and must not be subtracted from these.
        return table.rename_axis(columns="adjusted likelihood") if fit.plan.is_adjusted else table
