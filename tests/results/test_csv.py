"""Summaries as CSV keep their columns, and give a spreadsheet nothing to run."""

import csv
import io

import pytest
from numpy.testing import assert_allclose

from sm_combined import LinearMixed, QuasiGLM, compare
from sm_combined.clustering import WardMLM

LABELS = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =A1", 'a,"b"', "two\nlines"]


def cells(text):
    return list(csv.reader(io.StringIO(text)))


def test_a_name_with_commas_keeps_its_numbers_beside_it(counts):
    res = LinearMixed("I(-y) ~ x + (x|g)", counts).fit()
    for text in (res.summary().as_csv(), res.summary2().as_csv()):
        rows = {row[0]: row[1:] for row in cells(text)}
        for name, estimate in res.params.items():
            assert_allclose(float(rows[name][0]), estimate, rtol=1e-3)
    assert "var(g, x)" in [row[0] for row in cells(res.summary().tables[-1].as_csv())]


@pytest.mark.parametrize("label", LABELS)
def test_a_label_stays_one_cell_of_text(label, counts):
    res = LinearMixed("y ~ (1|g)", counts).fit()
    reports = [
        res.summary(yname=label, xname=[label], title=label),
        res.summary2(xname=[label]),
        res.summary(xname=[label]).tables[1],
        compare({label: res}).summary(),
        QuasiGLM("y ~ 1", counts, "poisson").fit().summary2(xname=[label]),
    ]
    expected = f"'{label.strip()}" if label.strip()[0] in "=+-@" else label
    for report in reports:
        assert expected in [cell for row in cells(report.as_csv()) for cell in row]


def test_a_classifications_summary_is_safe_too(counts):
    data = counts.rename(columns={"x": "=x"}).assign(f="=" + counts.f)
    text = WardMLM(data, ["=x"], ["f"]).fit(2).summary().as_csv()
    assert "=x" in text
    assert not any(cell.startswith("=") for row in cells(text) for cell in row)


def test_a_single_table_escapes_html_and_latex(counts):
    table = LinearMixed("y ~ (1|g)", counts).fit().summary(xname=["<b>5%"]).tables[1]
    assert "&lt;b&gt;5%" in table._repr_html_()
    assert r"5\%" in table.as_latex_tabular()
