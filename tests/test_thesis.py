import subprocess
import sys

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

from sm_combined import datasets, thesis


def test_the_stand_in_gives_the_112_cells():
    counts = thesis.table_3_2().query("model in ('P--', 'P-N')")
    cells = pd.concat([thesis.table_3_1(), counts, thesis.table_4_1()]).query("quantity != 'AIC'")
    assert len(cells) == 112
    assert (cells.units_off.abs() < 0.6).all()


def test_the_misprinted_criteria_lack_the_factorials():
    data, table = datasets.load_maize(), thesis.table_3_2()
    constant = (
        data.ntb.map(lambda y: 2 * np.log(np.arange(1, y + 1)).sum())
        .groupby(data.environment)
        .sum()
    )
    cells = table.query("model == 'PGN' and quantity == '-2 log L'").set_index("environment")
    assert cells.note.str.contains("log y!").all()
    # The printed fits stopped at a finite gamma shape, which costs them up to 3.
    assert_allclose(cells.printed.astype(float) + constant, cells.computed, atol=3)


def test_the_printed_estimates_give_the_quoted_heritabilities():
    table = thesis.heritabilities().query("model != 'LMM'")
    assert_allclose(
        table.from_printed_estimates, [0.0770, 0.0549, 0.0781, 0.2172, 0.1365, 0.1414], atol=1e-4
    )
    assert table.from_fit.between(0.05, 0.25).all()


def test_the_simulated_herd_gives_the_printed_column_within_sampling_error():
    column = thesis.table_2_2().query("model == 'WGN'").set_index("quantity")
    names = ["Intercept", "sex", "year1996", "weibull_shape", "gamma_shape", "genetic_variance"]
    errors = column.printed[[f"se({name})" for name in names]].astype(float).to_numpy()
    assert (abs(column.computed[names] - column.printed[names].astype(float)) < 3 * errors).all()


def test_a_frame_of_ones_own_gives_the_same_tables(counts):
    own = counts.rename(columns={"y": "seed count"})
    table = thesis.table_3_2(own, "seed count", "g", environment="f", covariates=["x"])
    assert table.printed.isna().all()
    assert table.groupby("environment").size().to_dict() == {"a": 32, "b": 32, "c": 32}
    assert "lowest icc" in set(
        thesis.table_4_1(own, "seed count", "g", None, "x", "moments").quantity
    )


def test_the_command_prints_every_table(tmp_path):
    maize = datasets.load_maize()
    maize["ear_diameter"] = maize["ear_length"] = np.random.default_rng(0).normal(5, 1, len(maize))
    maize.assign(kr=2 * (maize.ntb // 8 + 5), kn=maize.ntb + 20).to_csv(tmp_path / "maize.csv")
    command = [sys.executable, "-m", "sm_combined.thesis"]
    plain = subprocess.check_output(command, text=True)
    assert all(text in plain for text in ("Table 2.2", "Table 4.1", "synthetic", "2.793 / 2.7925"))
    own = subprocess.check_output([*command, "--maize", tmp_path / "maize.csv"], text=True)
    assert "Appendix F: kn" in own
    assert "The maize data are not public" not in own
