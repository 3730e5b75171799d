"""Numbers as text, and statsmodels summaries in which labels stay text in HTML, LaTeX and CSV."""

from __future__ import annotations

import csv
import html
import io
import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.iolib import summary2
from statsmodels.iolib.summary import Summary
from statsmodels.iolib.table import SimpleTable

WIDTH = 78
_LATEX = {
    **{mark: "\\" + mark for mark in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}
# A spreadsheet runs a cell that starts with one of these as a formula, unless it is a number.
_FORMULA_MARKS = ("=", "+", "-", "@")
_SIGNED_NUMBER = re.compile(r"[+-](inf|(\d+\.?\d*|\.\d+)(e[+-]?\d+)?)")


def number(value: float) -> str:
    """Four decimals, or four significant digits where that says more. NaN is a dot, as in SAS."""
    if np.isnan(value):
        return "."
    if value == 0 or 0.1 <= abs(value) < 1e4:
        return f"{value:.4f}"
    return f"{value:#.4g}" if 1e-3 <= abs(value) < 0.1 else f"{value:.3e}"


def limit_headings(alpha: float) -> list[str]:
    """As in statsmodels."""
    return [f"[{alpha / 2:g}", f"{1 - alpha / 2:g}]"]


def probability(value: float) -> str:
    """A p-value."""
    return "." if np.isnan(value) else "<0.0001" if value < 1e-4 else f"{value:.4f}"


def _escape_latex(text: str) -> str:
    return "".join(_LATEX.get(mark, mark) for mark in text)


def _escape_formula(cell: str) -> str:
    """A leading apostrophe makes a spreadsheet take the cell as text."""
    cell = cell.strip()
    is_formula = cell.startswith(_FORMULA_MARKS) and not _SIGNED_NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def _as_csv(rows: Iterable[Sequence[str]]) -> str:
    text = io.StringIO()
    # Line ends inside a cell are quoted only if they are among the characters that end a row.
    writer = csv.writer(text, lineterminator="\r\n")
    writer.writerows(map(_escape_formula, row) for row in rows)
    return text.getvalue().replace("\r\n", "\n")


class _Table(SimpleTable):
    """One of a report's ``tables``, which is as safe in other formats as the whole report."""

    panel: Panel

    def as_csv(self, **options: Any) -> str:
        return _as_csv(self.panel.lines())

    def as_html(self, **options: Any) -> str:
        escaped = self.panel.table(WIDTH, self.title, html.escape)
        return SimpleTable.as_html(escaped, **options)

    def as_latex_tabular(self, center: bool = True, **options: Any) -> str:
        table = self.panel.latex()
        return "\n".join([r"\begin{center}", table, r"\end{center}"]) if center else table


@dataclass(frozen=True)
class Panel:
    """A table of text. ``align`` has an l or an r for each column."""

    rows: Sequence[Sequence[str]]
    align: str
    header: Sequence[str] | None = None

    def widths(self) -> list[int]:
        return [max(map(len, column)) for column in zip(*self.lines(), strict=True)]

    def lines(self) -> list[Sequence[str]]:
        """The header, if there is one, and the rows."""
        return [*([self.header] if self.header else []), *self.rows]

    def natural_width(self) -> int:
        return sum(self.widths()) + 2 * (len(self.align) - 1)

    def table(self, width: int, title: str | None, escape: Callable[[str], str]) -> SimpleTable:
        """A statsmodels table, stretched to this width."""
        widths = self.widths()
        stretched = [i for i, side in enumerate(self.align) if side == "r"] or [len(widths) - 1]
        for extra in range(width - self.natural_width()):
            widths[stretched[extra % len(stretched)]] += 1
        layout = {"data_aligns": self.align[1:], "colwidths": widths, "colsep": "  "}
        layout |= {"data_fmts": ["%s"], "header_align": "r", "stubs_align": "l"}
        table = _Table(
            [[escape(cell) for cell in row[1:]] for row in self.rows],
            headers=self.header and [escape(cell) for cell in self.header[1:]],
            stubs=[escape(row[0]) for row in self.rows],
            title=title and escape(title),
            txt_fmt=layout | {"table_dec_below": None},
        )
        table.panel = self
        return table

    def latex(self) -> str:
        def line(row: Sequence[str]) -> str:
            return " & ".join(map(_escape_latex, row)) + r" \\"

        head = [line(self.header), r"\midrule"] if self.header else []
        body = [r"\toprule", *head, *map(line, self.rows), r"\bottomrule"]
        return "\n".join([rf"\begin{{tabular}}{{{self.align}}}", *body, r"\end{tabular}"])


class Report(Summary):
    """A statsmodels summary. Print it, or use ``as_text``, ``as_html``, ``as_latex`` or ``as_csv``.

    The LaTeX needs the booktabs package.
    """

    def __init__(self, title: str, panels: Sequence[Panel], notes: Sequence[str]) -> None:
        super().__init__()
        self._title = title
        self._notes = list(notes)
        self._panels = [panel for panel in panels if panel.rows]
        self._width = max(WIDTH, *(panel.natural_width() for panel in self._panels))
        titles = [title, *[None] * len(self._panels)]
        pairs = zip(self._panels, titles, strict=False)
        self.tables = [panel.table(self._width, heading, str) for panel, heading in pairs]
        self.extra_txt = "\n".join(textwrap.fill(note, self._width) for note in notes) or None

    def as_text(self) -> str:
        parts = [*(table.as_text() for table in self.tables), "=" * self._width, self.extra_txt]
        return "\n".join(part for part in parts if part)

    def as_html(self) -> str:
        tables = [table.as_html() for table in self.tables]
        return "\n".join([*tables, *(f"<p>{html.escape(note)}</p>" for note in self._notes)])

    def as_latex(self) -> str:
        parts = [_escape_latex(self._title), *(panel.latex() for panel in self._panels)]
        centred = "\n".join([r"\begin{center}", "\n\n\\medskip\n".join(parts), r"\end{center}"])
        return "\n\n".join([centred, *map(_escape_latex, self._notes)])

    def as_csv(self) -> str:
        """The title, the tables and the notes. No label becomes a formula in a spreadsheet."""
        tables = [line for panel in self._panels for line in panel.lines()]
        return _as_csv([[self._title], *tables, *([note] for note in self._notes)])

    def __repr__(self) -> str:
        return self.as_text()


class FrameReport(summary2.Summary):
    """A `Report` whose ``tables`` are DataFrames: its overview, and these estimates."""

    def __init__(self, report: Report, estimates: pd.DataFrame) -> None:
        super().__init__()
        self._report = report
        self.title = report._title
        self.add_df(pd.DataFrame(report._panels[0].rows), index=False, header=False)
        self.add_df(estimates)

    def as_text(self) -> str:
        return self._report.as_text()

    def as_html(self) -> str:
        return self._report.as_html()

    def as_latex(self, label: str = "") -> str:
        return self._report.as_latex()

    def as_csv(self) -> str:
        return self._report.as_csv()

    def __repr__(self) -> str:
        return self.as_text()
