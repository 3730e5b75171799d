"""The empirical survival of censored times, and new times that are censored as those were.

In a simulation, a censored row keeps its own limit. Where a limit was never reached, it is drawn
from the Kaplan-Meier estimate of the limits, given that it lay beyond the row's time: the
conditional bootstrap of Davison and Hinkley (1997). A row seen at visits is seen at visits of the
same spacing.
"""

from __future__ import annotations

import numpy as np

from sm_combined.arrays import Bools, Floats


def kaplan_meier(times: Floats, ended: Bools, entry: Floats | None = None) -> tuple[Floats, Floats]:
    """The distinct times at which some row ended, and the share that lasts beyond each."""
    steps, counts = np.unique(times[ended], return_counts=True)
    at_risk = times.size - np.searchsorted(np.sort(times), steps)
    if entry is not None:
        at_risk -= entry.size - np.searchsorted(np.sort(entry), steps)
    return steps, np.cumprod(1 - counts / at_risk, dtype=float)


def empirical_survival(lower: Floats, upper: Floats, entry: Floats) -> tuple[Floats, Floats]:
    """Like `kaplan_meier`; with intervals, Turnbull's (1976) self-consistent estimate."""
    ended = np.isfinite(upper)
    if (lower == upper)[ended].all():
        return kaplan_meier(lower, ended, entry)
    steps = np.unique(upper[ended])
    first = np.where(
        lower == upper, np.searchsorted(steps, lower), np.searchsorted(steps, lower, "right")
    )
    stop, size = np.searchsorted(steps, upper) + 1, steps.size + 1  # the last place is "never"
    entered = np.cumsum(np.bincount(np.searchsorted(steps, entry, "right"), minlength=size))
    hazard = 1 / np.arange(size, 0, -1)
    for _ in range(int(np.clip(3e7 / lower.size, 200, 5000))):  # enough for a picture
        lasting = np.cumprod(np.append(1, 1 - hazard.clip(0, 1 - 1e-9)))
        lasting[-1] = 0
        weights = 1 / (lasting[first] - lasting[stop]).clip(1e-300)
        covering = np.cumsum(
            np.bincount(first, weights, size + 1) - np.bincount(stop, weights, size + 1)
        )
        events = -np.diff(lasting) * covering[:-1].clip(0)
        hazard = events / (entered - np.cumsum(events) + events).clip(1e-12)
    return steps, lasting[1:-1]


def hazards_at_events(times: Floats, ended: Bools, entry: Floats) -> Floats:
    """The cumulative hazard of the pooled rows, at the time of each event."""
    steps, lasting = kaplan_meier(times, ended, entry)
    # Halfway down each step, so that the last one is finite.
    middle = (np.append(1, lasting[:-1]) + lasting) / 2
    hazards = -np.log(middle.clip(1 / (2 * times.size), 1 - 1 / (2 * times.size)))
    return hazards[np.searchsorted(steps, times[ended])]


def _limits(
    rng: np.random.Generator, times: Floats, is_limit: Bools, curve: tuple[Floats, Floats]
) -> Floats:
    """Each row's own limit, or one from the curve at or beyond its time; infinite if none is."""
    steps, lasting = curve
    level = rng.random(times.size) * np.append(1, lasting)[np.searchsorted(steps, times)]
    drawn = np.append(steps, np.inf)[np.searchsorted(-lasting, -level, side="right")]
    return np.where(is_limit, times, drawn)


def censor(
    rng: np.random.Generator, new: Floats, lower: Floats, upper: Floats, entry: Floats
) -> tuple[Floats, Floats]:
    """The bounds on each new time, given those that were recorded in its row."""
    right, left, exact = np.isinf(upper), lower == entry, lower == upper
    recorded, between = np.where(right, lower, upper), ~(right | left | exact)
    if not (exact | between).any():  # each row was looked at once
        return np.where(new > recorded, recorded, entry), np.where(new > recorded, np.inf, recorded)
    end = _limits(rng, recorded, right, kaplan_meier((lower + recorded) / 2, right, entry))
    low, high = new, new
    if between.any():
        # A row that lasted to its limit says nothing of its visits, and borrows another's.
        like = np.where(right, rng.choice(np.flatnonzero(~right), new.size), np.arange(new.size))
        spacing = np.where(exact[like], 1, (upper - lower)[like])
        visits = np.ceil((new - upper[like]) / spacing) * spacing + upper[like]
        before = np.where(visits - spacing > entry + 1e-9 * spacing, visits - spacing, entry)
        low, high = np.where(exact[like], new, [before, np.minimum(visits, end)])
    elif left.any():
        floor = -_limits(rng, -recorded, left, kaplan_meier(-recorded, left))
        low, high = np.where(new < floor, [entry, floor], new)
    return np.where(new > end, end, low), np.where(new > end, np.inf, high)
