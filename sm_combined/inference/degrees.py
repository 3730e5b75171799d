"""Degrees of freedom for tests and limits on the fixed effects."""

from __future__ import annotations

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.design.terms import RandomTerm
from sm_combined.estimation.fit import Fit
from sm_combined.inference.small_sample import kenward_roger, satterthwaite

METHODS = ("containment", "residual", "satterthwaite", "kenward-roger")


def _rank_with_terms(fit: Fit, count: int) -> int:
    """The rank of X beside the first ``count`` terms' Z.

    As variances grow, the trace of the hat matrix tends to a rank, and the sparse factor gives it.
    """
    system, design, rows = fit.problem.system(), fit.design, fit.problem.n_rows
    factors = [
        np.eye(len(term.effects)) * (t < count) * 3e4 / np.sqrt(term.sizes.max())
        for t, term in enumerate(design.terms)
    ]
    curvature = system.factorise(system.cross_products(np.ones(rows)), factors)
    assert curvature is not None
    x = np.dot(fit.coordinates.whiten.T, design.exog.T)
    u = curvature.factor.solve(system.transform(system.to_effects(x), factors))
    left = x - system.to_rows(system.transform(u, factors), rows)
    outside = np.linalg.eigvalsh(left @ left.T / rows) > 1e-9
    return round(curvature.row_variances(rows).sum()) + int(outside.sum())


def containment(fit: Fit) -> Floats:
    """GLIMMIX's rule, by coefficient. Where it gives 0, the residual rule takes over.

    A fixed term gets the least rank that is added by a random term whose name has all its
    variables, or else what is left of the rows.
    """
    design, rows = fit.design, fit.problem.n_rows
    ranks = [len(design.exog_names)]
    ranks += [_rank_with_terms(fit, count + 1) for count in range(len(design.terms))]
    df = np.empty(ranks[0])

    def sloped(term: RandomTerm) -> set[str]:
        return set().union(*(design.encoder.variables(effect) for effect in term.effects))

    for name, columns in design.fixed_terms.items():
        wanted = design.encoder.variables(name)
        added = [
            rank
            for term, rank in zip(design.terms, np.diff(ranks), strict=True)
            if wanted <= {*term.name.split(":"), *sloped(term)} and rank > 0
        ]
        df[columns] = min(added, default=rows - ranks[-1]) or max(rows - ranks[0], 1)
    return df


def _joint(df: Floats) -> float:
    """Fai and Cornelius's (1996) denominator, from those of uncorrelated contrasts."""
    if np.ptp(df) < 1e-8 * df.max():
        return float(df.mean())
    if (df <= 2).any():
        return 2.0
    expected = (df / (df - 2)).sum()
    return float(2 * expected / (expected - df.size))


class Degrees:
    """The degrees of freedom of one fit, by its default rule or another."""

    def __init__(self, fit: Fit, method: str | None = None) -> None:
        if method is not None and method not in METHODS:
            raise ValueError(f"df must be a number or one of {', '.join(METHODS)}; not {method!r}.")
        if method in METHODS[2:] and not fit.problem.is_gaussian:
            raise ValueError(f"df={method!r} is for LinearMixed.")
        default = (
            "containment" if len(fit.design.terms) > 1 or fit.problem.is_linear else "subjects"
        )
        default = "jackknife" if fit.problem.criterion == "moments" else default
        self.method = method or ("satterthwaite" if fit.problem.is_gaussian else default)
        self._fit, width = fit, len(fit.design.exog_names)
        self.by_parameter = np.full(fit.params.size, float(max(fit.problem.n_rows - width, 1)))
        for span in fit.coordinates.spans:
            self.by_parameter[span.at] = span.term.df
        if self.method == "subjects":
            self.by_parameter[:] = fit.df
        elif self.method == "jackknife":
            units = min((term.n_recorded for term in fit.design.terms), default=fit.problem.n_rows)
            self.by_parameter[:] = units - 1
        elif self.method == "containment" and fit.design.terms:
            self.by_parameter[:width] = containment(fit)
        elif self.method in METHODS[2:]:
            self.by_parameter[:width] = self.of_rows(np.eye(width, fit.params.size))

    def of_rows(self, contrasts: Floats) -> Floats:
        """For each linear combination of the parameters."""
        width = len(self._fit.design.exog_names)
        df = np.where(contrasts != 0, self.by_parameter, self.by_parameter.max()).min(axis=1)
        fixed_only = ~contrasts[:, width:].any(axis=1) & contrasts.any(axis=1)
        has_components = self._fit.params.size > width + 1
        if self.method in METHODS[2:] and has_components and fixed_only.any():
            rule = satterthwaite if self.method == "satterthwaite" else kenward_roger
            df[fixed_only] = rule(self._fit, contrasts[fixed_only, :width]).df
        return df

    def of_joint(self, contrasts: Floats) -> float:
        """The denominator of an F test of all these combinations."""
        if self.method != "satterthwaite" or not np.isfinite(self._fit.cov_params).all():
            return float(self.of_rows(contrasts).min())
        values, vectors = np.linalg.eigh(contrasts @ self._fit.cov_params @ contrasts.T)
        return _joint(self.of_rows(vectors[:, values > 1e-12 * values.max()].T @ contrasts))
