"""Tables as people save them, read by pandas: each gives the clean result or names the cause."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special

from sm_combined import (
    BinomialBetaNormal,
    DataError,
    ExponentialGammaNormal,
    FormulaError,
    LabelWarning,
    LinearMixed,
    Pedigree,
    PoissonGammaNormal,
    QuasiGLM,
    WeibullGammaNormal,
    fit_many,
)
from sm_combined.clustering import WardMLM

RIGHT = "`dose (mg)` + Région + (1|`line name`)"
MODELS = {
    "counts": lambda d: PoissonGammaNormal(f"`no. of pods` ~ {RIGHT}", d).fit().llf,
    "Weibull": lambda d: (
        WeibullGammaNormal(f"Surv(`no. of pods` + 1, seen) ~ {RIGHT}", d).fit().llf
    ),
    "exponential": lambda d: ExponentialGammaNormal(f"`no. of pods` + 1 ~ {RIGHT}", d).fit().llf,
    "proportions": lambda d: (
        BinomialBetaNormal(f"cbind(`no. of pods`, 30 - `no. of pods`) ~ {RIGHT}", d).fit().llf
    ),
    "linear": lambda d: LinearMixed(f"`no. of pods` ~ {RIGHT}", d).fit().llf,
    "quasi": lambda d: (
        QuasiGLM("`no. of pods` ~ `dose (mg)` + Région", d, "poisson").fit().deviance
    ),
}


def table():
    rng, line = np.random.default_rng(3), np.arange(120) % 12
    pods = rng.binomial(30, special.expit(rng.normal(-1, 0.6, 12)[line] + rng.normal(0, 0.4, 120)))
    columns = {
        "line name": [f"Línea {i}" for i in line],
        "Région": rng.choice(["Côte", "Nord"], 120),
    }
    columns |= {"dose (mg)": rng.integers(1, 40, 120) / 4, "no. of pods": pods}
    return pd.DataFrame(columns | {"seen": rng.random(120) < 0.8})


def csv(data=None, **options):
    return (table() if data is None else data).to_csv(index=False, **options)


def read(text, encoding="utf-8", **options):
    return pd.read_csv(io.BytesIO(text.encode(encoding)), **options)


def with_cell(column, value):
    data = table().astype({column: object})
    data.loc[5, column] = value
    return read(csv(data))


CLEAN = {
    "Excel's BOM and line ends": lambda: read(csv(lineterminator="\r\n"), "utf-8-sig"),
    "Excel's empty rows and columns": lambda: read(csv().replace("\n", ",,\n") + ",,,,,,\n" * 3),
    "Excel's TRUE": lambda: read(
        csv().replace("True", "TRUE").replace("False", "FALSE") + ",,,,\n"
    ),
    "a trailing space": lambda: read(
        csv().replace("Côte,", "Côte ,", 9).replace("a 3,", "a 3 ,", 4)
    ),
    "a no-break space": lambda: read(
        csv().replace("Nord,", "Nord\xa0,", 9).replace("a 4", "a\xa04", 3)
    ),
    "accents as two characters": lambda: read(csv().replace("Línea", "Li\u0301nea", 50)),
    "a count read as text": lambda: read(csv(), dtype={"no. of pods": str}),
    "SAS's dots, declared": lambda: read(csv() + "Línea 1,Nord,2,.,True\n", na_values="."),
    "decimal commas, declared": lambda: read(csv(sep=";", decimal=","), sep=";", decimal=","),
}
REFUSED = {
    "SAS's dot in a count": (
        lambda: with_cell("no. of pods", "."),
        r"'no\. of pods' has '\.' in row 5",
    ),
    "SAS's dot in a covariate": (
        lambda: with_cell("dose (mg)", "."),
        r"'dose \(mg\)' has '\.' in row 5",
    ),
    "Excel's error": (lambda: with_cell("dose (mg)", "#DIV/0!"), "'#DIV/0!' in row 5"),
    "a note in a number": (lambda: with_cell("no. of pods", "12 (lodged)"), "lodged.* in row 5"),
    "a covariate read as text": (lambda: read(csv(), dtype={"dose (mg)": str}), "stored as text"),
    "decimal commas": (lambda: read(csv(sep=";", decimal=","), sep=";"), "decimal=','"),
    "semicolons": (lambda: read(csv(sep=";")), "sep=';'"),
    "a space in a name": (
        lambda: read(csv().replace("Région", "Région ")),
        "Did you mean .*Région ",
    ),
    "SAS's capitals": (lambda: read(csv().replace("Région", "RÉGION")), "Did you mean RÉGION"),
    "another encoding": (
        lambda: table().rename(columns=lambda c: c.encode().decode("latin-1")),
        "Did you mean .*RÃ©gion",
    ),
    "Excel's error in a label": (lambda: with_cell("line name", "#REF!"), "'#REF!' in row 5"),
    "SAS's special missing value": (lambda: with_cell("Région", ".A"), r"'\.A' in row 5"),
    "units": (
        lambda: table().assign(**{"dose (mg)": lambda d: d["dose (mg)"].map("{} mg".format)}),
        "with units",
    ),
    "a header twice": (lambda: read(csv() + csv()), "in row 120"),
}


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_files_give_the_clean_result(model):
    expected = model(table())
    for name, data in CLEAN.items():
        assert_allclose(model(data()), expected, rtol=1e-9, err_msg=name)


@pytest.mark.parametrize("case", REFUSED.values(), ids=REFUSED)
def test_ambiguous_files_name_the_cause(case):
    for name, model in MODELS.items():
        if name == "quasi" and "#REF!" in case[1]:
            continue  # it has no groups
        with pytest.raises((DataError, FormulaError), match=case[1]):
            model(case[0]())


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_labels_that_differ_in_case_are_named(model):
    with pytest.warns(LabelWarning, match="'Nord', 'nord'"):
        model(read(csv().replace("Nord", "nord", 20)))


PEDIGREE = "id,sire,dam\nÉ1,,\nB 2,,\n3,É1,B 2\n4,É1,\n5,3,4\n6,5,3\n"


@pytest.mark.parametrize(
    "text",
    [
        PEDIGREE.replace("\n", "\r\n") + ",,\r\n",
        PEDIGREE.replace(",,", ",.,.").replace(",\n", ",.\n"),
        PEDIGREE.replace(",,", ",0,0").replace(",\n", ",0\n"),
        PEDIGREE.replace(",,", ",000,000").replace(",\n", ",n.a.\n"),
        PEDIGREE.replace(",É1", ", E\u03011 ").replace(",3", ",3.0"),
    ],
)
def test_pedigree_files_give_the_clean_matrix(text):
    expected = Pedigree(read(PEDIGREE)).matrix()
    pd.testing.assert_frame_equal(Pedigree(read(text, "utf-8-sig")).matrix(), expected)
    assert expected.loc["6", "6"] == pytest.approx(1.3125, rel=1e-12)


def test_pedigree_files_that_are_ambiguous_name_the_cause():
    with pytest.raises(DataError, match="'ID', 'SIRE', 'DAM'"):
        Pedigree(read(PEDIGREE.replace("id,sire,dam", "ID,SIRE,DAM")))
    with pytest.warns(LabelWarning, match="b 2"):
        Pedigree(read(PEDIGREE.replace("É1,B 2", "É1,b 2")))


def test_labels_stay_text_and_are_never_run(tmp_path):
    code = f"__import__('pathlib').Path(r'{tmp_path / 'ran'}').touch()"
    data = table().rename(columns={"line name": "<i>_%", "no. of pods": "y"})
    data["Région"] = data["Région"].map({"Côte": "#a", "Nord": "<i>_%" + code})
    res = PoissonGammaNormal("y ~ Région + (1|`<i>_%`)", data).fit()
    groups = WardMLM(data, ["y", "dose (mg)"], ["Région"]).fit(2)
    reports = [
        res,
        res.heritability(),
        res.compare(),
        res.bootstrap(39, seed=0),
        res.diagnose(39, seed=0),
        groups,
    ]
    for report in [*(item.summary() for item in reports), res.summary2()]:
        assert "<i>" not in report.as_html()
        assert "_%" not in report.as_latex()
    assert "&lt;i&gt;_%" in res.summary().as_html()
    res.estimate(list(res.params.index)), res.conf_int(method="profile"), res.pairwise("Région")
    res.type3(), res.covtest(), res.wald_test_terms(), res.t_test_pairwise("Région")
    fit_many(PoissonGammaNormal, "~ 1", data.rename(columns={"y": code}), [code], by="Région")
    assert not (tmp_path / "ran").exists()


def test_blank_rows_are_no_accessions():
    tables = table(), read(csv() + ",,,,\n" * 2)
    assert_allclose(*(WardMLM(data, ["dose (mg)"], ["Région"]).fit(2).llf for data in tables))


@pytest.mark.parametrize("name", ["µg", "dose\n(mg)"])
def test_headers_with_a_micro_sign_or_a_line_break(name, engine):
    data = read(csv(table().rename(columns={"dose (mg)": name})))
    formula = f"`no. of pods` ~ `{name}` + Région + (1|`line name`)"
    res = LinearMixed(formula, data).fit()
    assert_allclose(res.llf, MODELS["linear"](table()))
    assert res.covtest("`line name`").df.item() == 1


def test_labels_in_a_formula_are_cleaned_as_those_of_the_data_are():
    data = table().assign(state=lambda d: np.where(d.seen, "Dead ", "Alive "))
    formula = f"Surv(`no. of pods` + 1, state != 'Alive ') ~ {RIGHT}"
    assert_allclose(WeibullGammaNormal(formula, data).fit().llf, MODELS["Weibull"](table()))


def test_an_empty_row_does_not_rename_the_levels():
    data = read(csv(table().assign(block=np.arange(120) % 2)) + ",,,,,\n")
    assert "C(block)[T.1]" in LinearMixed("`no. of pods` ~ C(block)", data).fit().params
