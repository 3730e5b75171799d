"""Plots of a fit. Each takes ``ax=`` and returns the figure."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from sm_combined.design.columns import Labels, as_labels
from sm_combined.design.design import NewData
from sm_combined.design.frame import column_of, per_row
from sm_combined.errors import NotEstimableError, choose
from sm_combined.estimation.fit import Fit
from sm_combined.inference.diagnostics import normal_scores, standardised_effects
from sm_combined.inference.limits import critical_value
from sm_combined.inference.replicates import simulate
from sm_combined.labels import plain_label
from sm_combined.plotting import axes, literal
from sm_combined.results.prediction import SUBMODELS, predict, row_estimate
from sm_combined.results.profile import Profile
from sm_combined.results.ratio import Ratio
from sm_combined.results.scope import with_effects
from sm_combined.results.selection import Selection

_MOST_NAMED = 50  # genotypes on an axis
_MOST_CURVES = 10
_MOST_BARS = 40
_MOST_ROWS = 300  # over which a survival curve is averaged
_GUIDE = {"color": "0.5", "linewidth": 1, "linestyle": "--"}


def _trait(fit: Fit) -> str:
    """The response in a word, where the formula has a call."""
    if fit.design.response.trials is not None:
        return "proportion"
    return "time" if fit.design.response_name.startswith("Surv(") else fit.design.response_name


def _label_heritability(ax: Any, ratio: Ratio, found: pd.DataFrame, against: str) -> None:
    ax.set_ylim(bottom=min(found.lower.min(), 0))
    ax.set(xlabel=literal(against), ylabel=f"Heritability ({ratio.definition})")


def _plot_by_level(ratio: Ratio, levels: Any, against: str, alpha: float, ax: Any) -> Any:
    found, (figure, ax) = ratio.to_frame(alpha), axes(ax)
    arms = [found.estimate - found.lower, found.upper - found.estimate]
    ax.errorbar(list(map(literal, levels)), found.estimate, arms, fmt="o", capsize=3)
    ax.margins(x=0.5 / len(levels))
    _label_heritability(ax, ratio, found, against)
    return figure


class Plots(Selection):
    """Pictures of a fit, which need matplotlib."""

    def plot_blups(
        self,
        term: str | None = None,
        best: str = "high",
        *,
        scale: str = "observed",
        alpha: float = 0.05,
        ax: Any = None,
        **options: Any,
    ) -> Any:
        """The genotypes in the order of `ranking`, with their limits.

        Parameters
        ----------
        term, best, alpha, **options
            As in `ranking`.
        scale : {"observed", "link"}
            Predictions of the trait, or the BLUPs themselves.
        ax : matplotlib Axes, optional
            Where to draw.

        Returns
        -------
        matplotlib Figure
        """
        choose("scale", scale, ("observed", "link"))
        table = self.ranking(term, best, alpha=alpha, **options)
        middle, lower, upper = table.estimate, table.lower, table.upper
        which = options.get("which", "mean")
        label = f"Predicted {_trait(self._fit) if which == 'mean' else which}"
        if scale == "link":
            values = self._genotypes(term, options.get("at"), "linear", None, None)
            errors = pd.Series(values.on_link_scale(with_fixed=False).se(), values.rows.index)[
                table.index
            ]
            middle, reach, label = table.blup, critical_value(alpha, np.inf) * errors, "BLUP"
            lower, upper = middle - reach, middle + reach
        (figure, ax), places = axes(ax), np.arange(1, len(table) + 1)
        is_named = len(table) <= _MOST_NAMED
        ax.vlines(places, lower, upper, color="C0", alpha=0.6 if is_named else 0.25, linewidth=1)
        ax.plot(
            places, middle, "o" if is_named else "-", color="C0" if is_named else "k", markersize=4
        )
        ax.axhline(middle.mean() * (scale != "link"), **_GUIDE)
        name = literal(table.index.name)
        if is_named:
            size = min(
                10,
                0.85
                * ax.get_position().width
                * ax.figure.bbox.width
                * 72
                / ax.figure.dpi
                / len(table),
            )
            ax.set_xticks(places, map(literal, table.index), rotation=90, fontsize=size)
        ax.set(
            xlabel=name if is_named else f"Rank of {name}",
            ylabel=literal(label),
        )
        return figure

    def plot_heritability(
        self, against: str | None = None, *, alpha: float = 0.05, ax: Any = None, **options: Any
    ) -> Any:
        """Heritability with its limits, against a variable or against the mean.

        Parameters
        ----------
        against : str, optional
            A variable of the formula, with the others held at a typical row. The default is the
            mean of the response: over that of the fitted rows, or else around their one value.
            With a term such as ``us(trait|g)`` it is that factor.
        alpha : float
            The test level of the limits.
        ax : matplotlib Axes, optional
            Where to draw.
        **options
            As in `heritability`.

        Returns
        -------
        matplotlib Figure
        """
        fit, ratio = self._fit, self.heritability(**options)
        if ratio.definition == "mean":
            raise ValueError("The heritability of means is one number for the whole trial.")
        if against is None and ratio._labels is not None and "at" not in options:
            names = list(ratio._labels.names)
            return _plot_by_level(ratio, ratio._labels, ", ".join(names), alpha, ax)
        usable = np.flatnonzero(with_effects(fit, ratio._source.terms))
        rows = fit.design.own_rows().take(usable)
        eta = fit.fixed_part(rows)
        typical = np.argsort(eta)[eta.size // 2]
        if against is None:
            reach = np.ptp(eta) < 1e-9
            wanted = np.linspace(eta.min() - reach, eta.max() + reach, 60)
            rows = rows.take(np.full(wanted.size, typical))
            rows = replace(rows, offset=rows.offset + wanted - eta[typical])
            x = row_estimate(fit, rows, "mean", self._effects("population"), None, None).estimate
        else:
            table = fit.design.encoder.fitted_table()
            x = column_of(table, against).drop_duplicates().sort_values()
            x = x.iloc[np.unique(np.linspace(0, x.size - 1, 60).astype(int))]
            at = table.iloc[np.full(x.size, usable[typical])].assign(**{against: x.array})
            same = rows.take(np.full(x.size, typical))
            rows = fit.design.rows(NewData(at, with_offset=False, submodels=SUBMODELS))
            rows = replace(rows, offset=same.offset, trials=same.trials)
        ratio = ratio._like(rows=rows, averaged=False, cells=None)
        if against is not None and x.dtype.kind not in "fiu":
            return _plot_by_level(ratio, x, against, alpha, ax)
        found, (figure, ax) = ratio.to_frame(alpha), axes(ax)
        ax.fill_between(x, found.lower, found.upper, alpha=0.25, linewidth=0)
        ax.plot(x, found.estimate)
        _label_heritability(ax, ratio, found, against or f"Mean {_trait(fit)}")
        return figure

    def plot_variance_shares(self, definition: str = "latent", *, ax: Any = None) -> Any:
        """The bars of `variance_shares`.

        Parameters
        ----------
        definition : {"latent", "observed"}
            The scale of the variance.
        ax : matplotlib Axes, optional
            Where to draw.

        Returns
        -------
        matplotlib Figure
        """
        shares, (figure, ax) = self.variance_shares(definition), axes(ax)
        if isinstance(shares, pd.DataFrame):  # a stacked bar for each trait
            by_level = shares.T.rename(index=literal, columns=literal).rename_axis(None)
            by_level.plot.barh(ax=ax, stacked=True, width=0.6)
            ax.invert_yaxis()
            ax.set_xlabel(f"Share of the variance ({definition} scale)")
            return figure
        colours = ["C0"] * len(self._fit.design.terms) + ["0.7"] * 2
        ax.barh(range(shares.size), shares, color=colours[: shares.size], height=0.6)
        for place, share in enumerate(shares):
            ax.annotate(
                f"{share:.1%}",
                (max(share, 0), place),
                (3, 0),
                textcoords="offset points",
                va="center",
            )
        ax.set_yticks(range(shares.size), map(literal, shares.index))
        ax.invert_yaxis()
        ax.set(
            xlim=(1.1 * min(shares.min(), 0), 1.2 * max(shares.max(), 1)),
            xlabel=f"Share of the variance ({definition} scale)",
        )
        return figure

    def plot_rootogram(self, *, seed: Any = None, ax: Any = None) -> Any:
        """How often each count is seen, hung from how often the whole model expects it.

        A bar that ends below zero is a count that is seen too often. Counts share bars if they are
        many, and the last bar has all that are larger.

        Parameters
        ----------
        seed : int or numpy.random.Generator, optional
            For the simulations that give the expected numbers.
        ax : matplotlib Axes, optional
            Where to draw.

        Returns
        -------
        matplotlib Figure
        """
        fit, response = self._fit, self._fit.design.response
        if not fit.family.is_discrete:
            raise NotEstimableError("A rootogram is for counts and successes. Use plot_qq().")
        counts, sets = response.bounds[0], int(np.clip(2e6 / self.nobs, 20, 1000))
        draws = simulate(fit, fit.design.own_rows(), response, "population", sets, seed)
        low, top = np.quantile(np.append(draws[:20], counts), [0.001, 0.995], method="nearest")
        low = min(low, counts.min()) * (low > 5)
        width = (top - low) // _MOST_BARS + 1
        starts = np.append(low, np.arange(low + 1, top + 1, width))
        edges = [-np.inf, *starts[1:], np.inf]
        names = [f"{start:.0f}" for start in starts]
        names[-1] += "+" * bool(max(draws.max(), counts.max()) > starts[-1])
        seen, expected = np.histogram(counts, edges)[0], np.histogram(draws, edges)[0] / sets
        (figure, ax), places = axes(ax), np.arange(starts.size)
        ax.use_sticky_edges = False
        ax.bar(places, -np.sqrt(seen), 0.85, np.sqrt(expected), color="0.75", label="Observed")
        ax.plot(places, np.sqrt(expected), "o-", color="C3", markersize=3, label="Expected")
        ax.axhline(0, color="k", linewidth=1)
        shown = [*places[:: 1 + starts.size // 10][:-1], places[-1]]
        ax.set_xticks(shown, [names[place] for place in shown])
        name = fit.design.response_name if response.trials is None else "Successes"
        ax.set(xlabel=literal(name), ylabel="Square root of the frequency")
        ax.legend(frameon=False)
        return figure

    def plot_survival(self, by: Any = None, *, ax: Any = None) -> Any:
        """The population's fitted survival, averaged over the rows, on the Kaplan-Meier steps.

        Parameters
        ----------
        by : str or array_like, optional
            A variable of the formula, or a label for each fitted row. Each of its levels, at most
            10, gets its own curves. For a random term, they are given each level's predicted
            effect.
        ax : matplotlib Axes, optional
            Where to draw.

        Returns
        -------
        matplotlib Figure
        """
        fit, times = self._fit, self._fit.design.response
        if not fit.family.is_time:
            raise NotEstimableError("A survival curve is for a model of times.")
        groups, terms = {"Fitted": np.arange(self.nobs)}, {t.name: t for t in fit.design.terms}
        known = [by] if isinstance(by, str) and by in terms else []
        if by is not None:
            if known:
                labels = Labels(terms[by].codes, terms[by].levels)[:]
            elif isinstance(by, str):
                labels = as_labels(column_of(fit.design.encoder.fitted_table(), by))
            else:
                by = (
                    by.reindex(fit.design.index)
                    if isinstance(by, pd.Series) and self.n_dropped
                    else by
                )
                labels, by = (
                    as_labels(per_row(by, "by", fit.design.index))[:],
                    getattr(by, "name", None) or "group",
                )
            if len(labels.levels) > _MOST_CURVES:
                raise ValueError(
                    f"{by!r} has {len(labels.levels)} levels, and {_MOST_CURVES} can be drawn. "
                    "Pass a column with the others missing."
                )
            groups = {
                literal(f"{by} = {plain_label(level)}"): np.flatnonzero(labels.codes == code)
                for code, level in enumerate(labels.levels)
            }
        first, last = times.recorded.min(), times.recorded.max()
        grid = np.linspace(max(first - 0.1 * (last - first), 0), last, 150)
        (figure, ax), rows = axes(ax), fit.design.own_rows()
        eta = fit.fixed_part(rows)
        for number, (label, own) in enumerate(groups.items()):
            ordered = own[np.argsort(eta[own])]
            count = min(own.size, _MOST_ROWS)
            some = rows.take(ordered[((np.arange(count) + 0.5) * own.size / count).astype(int)])
            curves = predict(fit, some, "survival", self._effects(known), grid)
            ax.plot(grid, curves.mean(), color=f"C{number}", label=label)
            steps, lasting = times.take(own).empirical_survival()
            steps = np.r_[grid[0], steps, times.recorded[own].max()]
            lasting = np.pad(np.append(1, lasting), (0, 1), "edge")
            ax.step(steps, lasting, where="post", color=f"C{number}", linewidth=0.8, alpha=0.7)
        ax.plot([], [], color="0.4", linewidth=0.8, label=times.survival_estimator)
        ax.set(xlabel="Time", ylabel="Survival", ylim=(0, 1.02))
        ax.legend(frameon=False)
        return figure

    def plot_qq(self, term: str | None = None, *, seed: Any = None, ax: Any = None) -> Any:
        """A normal Q-Q plot of the `quantile_residuals`, with a pointwise 95% band.

        Parameters
        ----------
        term : str, optional
            Show this term's standardised effects instead: the first, if it has several.
        seed : int or numpy.random.Generator, optional
            For the residuals.
        ax : matplotlib Axes, optional
            Where to draw.

        Returns
        -------
        matplotlib Figure
        """
        if term is None:
            values, label = np.asarray(self.quantile_residuals(seed=seed)), "Quantile residuals"
        else:
            values = standardised_effects(self._fit, self._term(term, "effects"))[:, 0]
            label = f"Standardised effects of {literal(term)}"
        (figure, ax), scores = axes(ax), normal_scores(values.size)
        order = np.arange(1, values.size + 1)
        band = (special.ndtri(special.betaincinv(order, order[::-1], p)) for p in (0.025, 0.975))
        ax.fill_between(scores, *band, color="0.88", linewidth=0)
        ax.axline((0, 0), slope=1, **_GUIDE)
        ax.plot(scores, np.sort(values), "o", markersize=3, rasterized=values.size > 5000)
        ax.set(xlabel="Normal quantiles", ylabel=label)
        return figure

    def plot_profile(self, function: Any = None, *, alpha: float = 0.05, ax: Any = None) -> Any:
        """The profile likelihood of a parameter, or of a function of them.

        Parameters
        ----------
        function : optional
            As in `profile`. The default is the last parameter, which is a variance.
        alpha : float
            The test level of the limits.
        ax : matplotlib Axes, optional
            Where to draw.

        Returns
        -------
        matplotlib Figure
        """
        function = self._fit.coordinates.names[-1] if function is None else function
        return Profile(self, function, None, True).plot(alpha, ax)
