"""Model matrices from whichever formula engine statsmodels is set to use."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import patsy
import statsmodels.formula

from sm_combined.arrays import Floats
from sm_combined.design.frame import BUILT_IN, Frame
from sm_combined.errors import DataError, FormulaError

_HINTS = {"factor": "C(x)", "as": "C(x)", "ns": "cr(x, df=3)", "poly": "x + I(x**2)"}


def current_engine() -> str:
    """The engine that statsmodels' own formulas would use. Version 0.14 has only patsy."""
    options = getattr(statsmodels.formula, "options", None)
    return "patsy" if options is None else options.formula_engine


@dataclass(frozen=True)
class Encoding:
    """How the right side of a formula turns rows into a matrix."""

    text: str
    names: tuple[str, ...]
    terms: dict[str, slice]
    spec: Any = None  # the engine's own record; None for a lone intercept

    def matrix(self, frame: Frame) -> Floats:
        """The matrix for other rows, whose factors have the levels of the original ones."""
        if self.spec is None or frame.index.empty:
            return np.ones((len(frame.index), len(self.names)))
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings():
                # formulaic only warns of an unseen level, and codes it as the reference.
                warnings.filterwarnings("error", message=".*categories outside")
                if isinstance(self.spec, patsy.DesignInfo):
                    keep = patsy.NAAction(NA_types=[])
                    matrix = patsy.build_design_matrices([self.spec], frame.table, keep)[0]
                else:
                    matrix = self.spec.get_model_matrix(frame.table, context=_context(frame))
        except Exception as error:
            raise DataError(f"Cannot apply {self.text!r} to these rows: {_cause(error)}") from error
        return self.checked(matrix, frame)

    def checked(self, matrix: Any, frame: Frame) -> Floats:
        """The engine's matrix as a plain array, all of it finite."""
        values = np.asarray(matrix, dtype=np.float64)
        if not np.isfinite(values).all():
            for term, columns in self.terms.items():
                frame.require_finite(values[:, columns].sum(axis=1), f"The term {term}", term)
        return values


def _context(frame: Frame) -> dict[str, Any]:
    return {**BUILT_IN, **frame.context}


def _cause(error: Exception) -> str:
    cause = str(getattr(error, "message", error))
    for name, instead in _HINTS.items():
        if f"name '{name}' is not defined" in cause:
            return f"{cause}. Write {instead}."
    if "xor" in cause:
        return "'^' is not a power inside a function. Write '**'."
    return cause


def _with_patsy(text: str, frame: Frame) -> tuple[Any, Any, dict[str, slice]]:
    environment = patsy.EvalEnvironment([_context(frame)])
    matrix = patsy.dmatrix(text, frame.table, environment, patsy.NAAction(NA_types=[]))
    return matrix, matrix.design_info, dict(matrix.design_info.term_name_slices)


def _with_formulaic(text: str, frame: Frame) -> tuple[Any, Any, dict[str, slice]]:
    # Through statsmodels, which puts the columns in its own order. It wants a left side.
    table = frame.table.assign(_left_side_=0.0)
    options = statsmodels.formula.options
    chosen, options.formula_engine = options.formula_engine, "formulaic"  # differs on loading a fit
    try:
        (_, matrix), _, spec = statsmodels.formula.handle_formula_data(
            table, None, f"_left_side_ ~ {text}", depth=_context(frame), missing="ignore"
        )
    finally:
        options.formula_engine = chosen
    slices = spec.term_slices.items()
    return matrix, spec, {"Intercept" if term == "1" else str(term): at for term, at in slices}


def encode(text: str, frame: Frame, engine: str) -> tuple[Encoding, Floats]:
    """Learn the encoding from these rows, and give their matrix."""
    if text in ("1", "0", "- 1"):
        names = ("Intercept",) if text == "1" else ()
        encoding = Encoding(text, names, {name: slice(0, 1) for name in names})
        return encoding, encoding.matrix(frame)
    try:
        with np.errstate(all="ignore"):
            matrix, spec, terms = (_with_patsy if engine == "patsy" else _with_formulaic)(
                text, frame
            )
    except Exception as error:
        raise FormulaError(f"Cannot read the terms {text!r}: {_cause(error)}") from error
    encoding = Encoding(text, tuple(map(str, spec.column_names)), terms, spec)
    return encoding, encoding.checked(matrix, frame)
