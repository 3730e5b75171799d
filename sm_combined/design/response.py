"""The left side of a formula: counts, proportions, measurements, or censored times."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from sm_combined.arrays import Bools, Floats
from sm_combined.design.columns import name_rows
from sm_combined.design.formula import call_arguments
from sm_combined.errors import DataError, FormulaError
from sm_combined.families.base import Family, Response
from sm_combined.families.counts import Counts, Poisson
from sm_combined.families.gaussian import Gaussian, Measurements
from sm_combined.families.proportions import Binomial, Proportions
from sm_combined.families.times import Exponential, Times

#: Beyond this, rounding takes more from the log-likelihood than the integration may.
LARGEST_COUNT = 1e12

_SURV_FORMS = {
    ("right", 1): ("time",),
    ("right", 2): ("time", "status"),
    ("left", 2): ("time", "observed"),
    ("counting", 3): ("entry", "time", "status"),
    ("interval2", 2): ("lower", "upper"),
}
_SURV_HELP = (
    "The forms are Surv(time, status), Surv(start, stop, status), Surv(time, status, type='left') "
    "and Surv(lower, upper, type='interval2'); entry= adds delayed entry to those without a start."
)


@dataclass(frozen=True)
class Parts:
    """The arrays that make up a response, and the names that the user knows them by."""

    values: dict[str, Floats]
    names: dict[str, str]
    index: pd.Index

    def refuse(self, part: str, where: Bools, need: str, advice: str = "") -> None:
        if where.any():
            found = name_rows(self.index, where, self.values[part])
            advice = advice or "Correct or remove those rows."
            raise DataError(f"{self.names[part]!r} must {need}, but has {found}. {advice}")


def response_expressions(text: str, family: Family) -> dict[str, str]:
    """The expression for each part of the response."""
    if (pair := call_arguments(text, "cbind")) is not None:
        if not isinstance(family, Binomial) or len(pair[0]) != 2 or pair[1] or not all(pair[0]):
            raise FormulaError(f"{text} must be cbind(successes, failures), in BinomialBetaNormal.")
        return dict(zip(("successes", "failures"), pair[0], strict=True))
    call = call_arguments(text, "Surv")
    if not isinstance(family, Exponential):
        if call is not None:
            raise FormulaError(
                f"{text} is a time. Use WeibullGammaNormal or ExponentialGammaNormal."
            )
        return {"y": text}
    if call is None:
        return {"time": text}
    given, named = call
    given += [named.pop(name) for name in ("time", "time2", "event", "status") if name in named]
    kind = named.pop("type", "counting" if len(given) == 3 else "right").strip("'\"")
    parts = dict(zip(_SURV_FORMS.get((kind, len(given)), ()), given, strict=False))
    if not parts or not all(given) or named.keys() - ({"entry"} - parts.keys()):
        raise FormulaError(f"Cannot read {text}. {_SURV_HELP}")
    return parts | named


def missing_response(missing: dict[str, Bools]) -> Bools:
    """Which rows lack a response, given which lack each part. An interval may lack one end."""
    if "lower" in missing:
        missing = {**missing, "lower": missing["lower"] & missing["upper"]}
        del missing["upper"]
    return np.logical_or.reduce(list(missing.values()))


def without_trials(values: dict[str, Floats]) -> Bools:
    """The rows of ``cbind(successes, failures)`` that recorded nothing, and so count as missing."""
    return (values["successes"] == 0) & (values["failures"] == 0)


def _whole_numbers(parts: Parts, part: str, advice: str = "") -> Floats:
    y = parts.values[part]
    parts.refuse(part, y < 0, "hold counts, which are not negative")
    parts.refuse(part, ~(y <= LARGEST_COUNT), f"hold counts of at most {LARGEST_COUNT:.0e}")
    whole = np.rint(y)
    # A rate multiplied back by its exposure is off in the last digit.
    parts.refuse(part, abs(y - whole) > 1e-14 * y + 1e-12, "hold whole counts", advice)
    return whole


def _counts(parts: Parts) -> Counts:
    advice = "For a rate or a mean, give the total as the response and the divisor as exposure=."
    return Counts(_whole_numbers(parts, "y", advice))


def _proportions(parts: Parts) -> Proportions:
    if "y" in parts.values:
        y = parts.values["y"]
        advice = "For several trials in a row, write cbind(successes, failures)."
        advice += " For other codes, write a condition such as y == 2." * bool((y % 1 == 0).all())
        parts.refuse("y", (y != 0) & (y != 1), "be 0 or 1", advice)
        return Proportions(y, 1 - y)
    advice = "Those rows have more successes than trials."
    parts.refuse("failures", parts.values["failures"] < 0, "not be negative", advice)
    successes, failures = (_whole_numbers(parts, part) for part in ("successes", "failures"))
    return Proportions(successes, failures)


def _bounds_of_times(parts: Parts) -> tuple[Floats, Floats]:
    time = parts.values["time"]
    advice = (
        "An event known only to precede some time is left censored; see Surv(type='interval2')."
    )
    parts.refuse(
        "time", time == 0, "hold positive times", f"Correct or remove those rows. {advice}"
    )
    parts.refuse("time", ~(time > 0) | np.isinf(time), "hold positive, finite times")
    flag = next((name for name in ("status", "observed") if name in parts.values), None)
    if flag is None:
        return time, time
    seen = parts.values[flag]
    advice = "Recode it, or write a condition such as Surv(time, status == 2)."
    parts.refuse(flag, (seen != 0) & (seen != 1), "be 1 for an event or 0 if censored", advice)
    if flag == "observed":
        return time * seen, time
    return time, np.where(seen == 1, time, np.inf)


def _bounds_of_intervals(parts: Parts) -> tuple[Floats, Floats]:
    lower, upper = parts.values["lower"], parts.values["upper"]
    lower = np.where(np.isnan(lower) | (lower == -np.inf), 0, lower)
    upper = np.where(np.isnan(upper), np.inf, upper)
    parts.refuse("lower", (lower < 0) | np.isinf(lower), "hold finite times from 0 up")
    parts.refuse("upper", upper <= 0, "hold positive times")
    parts.refuse("upper", upper < lower, f"not be below {parts.names['lower']!r}")
    unbounded = (lower == 0) & np.isinf(upper)
    parts.refuse("upper", unbounded, "be finite where there is no lower bound")
    return lower, upper


def _times(parts: Parts) -> Times:
    lower, upper = (_bounds_of_times if "time" in parts.values else _bounds_of_intervals)(parts)
    entry = parts.values.get("entry")
    if entry is None:
        return Times(lower, upper, np.zeros(lower.size))
    parts.refuse("entry", ~(entry >= 0), "hold entry times from 0 up")
    times = Times(np.maximum(lower, entry), upper, entry)
    late = (entry >= np.where(np.isinf(upper), lower, upper)) | ((lower > 0) & (entry > lower))
    parts.refuse(
        "entry", late, f"come before {parts.names.get('time', parts.names.get('lower'))!r}"
    )
    return times


def _measurements(parts: Parts) -> Measurements:
    parts.refuse("y", ~np.isfinite(parts.values["y"]), "be finite")
    return Measurements(parts.values["y"])


_READERS: dict[type, Callable[[Parts], Response]] = {
    Poisson: _counts,
    Exponential: _times,
    Binomial: _proportions,
    Gaussian: _measurements,
}


def read_response(family: Family, parts: Parts) -> Response:
    """Check the parts, and put them together."""
    return next(read for kind, read in _READERS.items() if isinstance(family, kind))(parts)
