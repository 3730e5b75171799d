"""The printed form of a classification."""

from __future__ import annotations

from itertools import takewhile
from typing import Any

import numpy as np

from sm_combined.clustering.traits import wild_values
from sm_combined.errors import listing
from sm_combined.results.text import Panel, Report, number

DOUBTFUL = 0.75
_GROUPS_ACROSS = 6
_COUNTS = {"groups", "parameters", "moved", "doubtful", "held_out_doubtful"}
_TITLES = {
    "groups": "Groups",
    "llf": "Log-likelihood",
    "parameters": "Parameters",
    "aic": "AIC",
    "bic": "BIC",
    "moved": "Moved from Ward's groups",
    "mahalanobis": "Mean Mahalanobis D2",
    "krzanowski": "Mean Krzanowski distance",
    "membership": "Mean membership",
    "doubtful": f"Membership {DOUBTFUL} or less",
    "held_out_membership": "Mean membership, held out",
    "held_out_doubtful": f"Held out, {DOUBTFUL} or less",
    "rand_ward": "Corrected Rand with Ward",
    "jaccard_ward": "Jaccard with Ward",
    "rand_known": "Corrected Rand with known groups",
    "jaccard_known": "Jaccard with known groups",
}


def statistics(result: Any, known: Any = None) -> dict[str, float]:
    """The figures by which a classification is judged."""
    values = {"groups": result.n_groups, "llf": result.llf, "parameters": result.n_parameters}
    values |= {"aic": result.aic, "bic": result.bic, "moved": result.n_moved}
    values |= result.quality().to_dict()
    values |= result.agreement(result.ward_labels).add_suffix("_ward").to_dict()
    if known is not None:
        values |= result.agreement(known).add_suffix("_known").to_dict()
    return values


def statistic_rows(result: Any, columns: list[dict[str, float]]) -> list[list[str]]:
    """Titles and figures as text, without those for a kind of trait that the collection lacks."""

    def text(name: str, value: float) -> str:
        if np.isnan(value):
            return "."
        return f"{value:.{0 if name in _COUNTS else 2 if name in ('aic', 'bic') else 4}f}"

    idle = set() if result._traits.continuous else {"mahalanobis"}
    if not result._traits.categorical:
        idle |= {"krzanowski", "held_out_membership", "held_out_doubtful"}
    names = [name for name in columns[0] if name not in idle]
    return [[_TITLES[name], *(text(name, column[name]) for column in columns)] for name in names]


def _overview(result: Any) -> Panel:
    rows = [["Accessions", str(result.nobs)], ["Covariance", result.covariance]]
    if result._traits.categorical:
        rows += [["Start", result.start], ["Combinations", str(len(result._sample.combinations))]]
    rows += statistic_rows(result, [statistics(result)])
    half = (len(rows) + 1) // 2
    right = [*rows[half:], ["", ""]]
    return Panel([[*a, *b] for a, b in zip(rows[:half], right, strict=False)], "lrlr")


def _profile_panels(result: Any) -> list[Panel]:
    ward_sizes = np.bincount(result.ward_labels, minlength=result.n_groups)
    rows = [["Accessions", *map(str, result.sizes)], ["In Ward's group", *map(str, ward_sizes)]]
    for (trait, statistic), values in result.profiles().iterrows():
        if trait not in result._traits.continuous:
            rows.append([f"{trait}: {statistic}", *(f"{share:.1%}" for share in values)])
        elif statistic == "mean":
            rows.append([str(trait), *map(number, values)])
        elif result.covariance == "heterogeneous":
            rows.append(["", *(f"({number(value)})" for value in values)])
    panels = []
    for groups in np.array_split(range(result.n_groups), -(-result.n_groups // _GROUPS_ACROSS)):
        cells = [[row[0], *(row[1 + i] for i in groups)] for row in rows]
        panels.append(Panel(cells, "l" + "r" * groups.size, ["", *(f"Group {i}" for i in groups)]))
    return panels


def _choice_note(result: Any) -> str:
    choice = result._choice
    method, most = choice.method, max(choice.criteria)
    options = "" if method.pooled else f", {method.covariance!r}"
    options += "" if method.start == "smoothed" else f", start={method.start!r}"
    passed_over = takewhile(lambda g: g != result.n_groups, choice.preferences)
    failed = sorted({*passed_over, *choice.criteria.keys() - choice.ranked} - {result.n_groups})
    profile = f"model.profile({max([most, *failed])}{options})"
    if choice.finds_groups:
        note = f"The number of groups has the lowest criterion in {profile}."
        if result.n_groups == most:
            note += " More groups may fit better still."
    else:
        note = f"The criterion in {profile} is lowest for one group: it shows no distinct groups"
        note += ", so these only divide the collection." if result.n_groups > 1 else "."
    if method.smooths(result._sample):
        note += (
            " The criterion is a held-out BIC. The BIC above counts every combination of "
            "categories, and may prefer another number."
        )
    else:
        note += " The criterion is BIC."
    note += f" The upper-tail rule gives {choice.upper_tail}."
    if failed:
        note += f" There is no fit with {listing(failed)} groups: the profile says why."
    return note


def empty_groups(result: Any) -> str:
    """A sentence on the groups that have no accession, if there are any."""
    empty = ", ".join(map(str, np.flatnonzero(result.sizes == 0)))
    return empty and f"No accession is most probably in group {empty}. Fit fewer groups."


def notes(result: Any) -> list[str]:
    """What a reader must know before trusting the groups."""
    found = [] if result.converged else [f"EM did not converge in {result.n_iter} steps."]
    if result._choice is not None:
        found.append(_choice_note(result))
    if result._fell_back:
        found.append("This is EM from Ward's groups, which ended higher than the smoothed start.")
    if wild := wild_values(result._traits):
        found.append(f"{wild} Check it: it can take a group to itself, or distort the others.")
    if result._shares_no_cell:
        found.append(
            "No combination of categories is in two groups, so every membership is 1 by "
            "construction. Judge the groups by the held-out membership."
        )
    if empty := empty_groups(result):
        found.append(empty)
    if result.model.n_dropped:
        found.append(f"Accessions left out for missing values: {result.model.n_dropped}.")
    return found


def summarise(result: Any) -> Report:
    """The statistics, then a column for each group."""
    has_brackets = result.covariance == "heterogeneous" and bool(result._traits.continuous)
    legend = ["Standard deviations are in brackets."] * has_brackets
    panels = [_overview(result), *_profile_panels(result)]
    return Report("Ward-MLM classification", panels, [*legend, *notes(result)])
