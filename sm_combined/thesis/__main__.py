"""Print the tables of Oliveira (2014), each printed value beside the computed one."""

import argparse
import textwrap
from collections.abc import Iterator

import pandas as pd

from sm_combined import thesis
from sm_combined.results.text import number
from sm_combined.thesis.quoted import quoted_beside

_STAND_IN = (
    "The maize data are not public. These synthetic counts were found by a search for data that "
    "give the printed statistics, so agreement shows that the models are the thesis's, and is no "
    "independent replication."
)
_SIMULATED = (
    "The cattle data are not public. This is one synthetic herd, simulated from the printed WGN "
    "column, so the values can agree only to within sampling error."
)
_QUOTED = (
    "from_printed_estimates puts the thesis's rounded estimates into the formulas, as the thesis "
    "did. from_fit uses the unrounded estimates of the tables above."
)


def _layout(table: pd.DataFrame) -> Iterator[str]:
    """A column for each model, or for each environment if there is one model."""
    notes = [note for note in dict.fromkeys(table.note) if note]
    marks = table.note.map(lambda note: f" [{notes.index(note) + 1}]" if note else "")
    is_criterion = table.quantity.isin(["-2 log L", "AIC"]) & table.computed.notna()
    computed = table.computed.map(number).mask(is_criterion, table.computed.map("{:.1f}".format))
    table = table.assign(cell=table.printed.fillna("-") + " / " + computed + marks)
    across = "model" if table.model.nunique() > 1 else "environment"
    several = across == "model" and "environment" in table and bool(table.environment.notna().all())
    for label, part in table.groupby("environment") if several else [(None, table)]:
        wide = part.pivot(index="quantity", columns=across, values="cell")
        criteria_last = sorted(part.quantity.unique(), key=lambda name: name in ("-2 log L", "AIC"))
        wide = wide.loc[criteria_last, part[across].unique()].fillna("").rename_axis(index=None)
        yield f"Environment {label}\n" * several + wide.to_string()
    if notes:
        yield "\n".join(textwrap.fill(f"[{i}] {note}", 100) for i, note in enumerate(notes, 1))


def _tables(
    maize: pd.DataFrame | None, cattle: pd.DataFrame | None
) -> Iterator[tuple[str, str, pd.DataFrame]]:
    yield "Table 2.2: time to gain 160 kg", _SIMULATED * (cattle is None), thesis.table_2_2(cattle)
    about = _STAND_IN * (maize is None)
    yield "Table 3.1: tassel branches, linear models", about, thesis.table_3_1(maize)
    yield "Table 3.2: tassel branches, Poisson models", about, thesis.table_3_2(maize)
    yield "Table 4.1: tassel branches, without bounds", about, thesis.table_4_1(maize)
    for trait, covariates in (("kr", []), ("kn", ["ear_length"])):
        if maize is not None and trait in maize.columns:
            yield f"Table 4.1: {trait}", "", thesis.table_4_1(maize, trait, covariates=covariates)
            yield f"Appendix F: {trait}", "", thesis.appendix_f(maize, trait)


def main() -> None:
    """Run the command."""
    parser = argparse.ArgumentParser("python -m sm_combined.thesis", description=__doc__)
    parser.add_argument(
        "--maize",
        metavar="CSV",
        help="environment, genotype, ntb; optionally kr with ear_diameter, and kn with ear_length",
    )
    parser.add_argument("--cattle", metavar="CSV", help="sire, sex (1 is male), year, t160")
    args = parser.parse_args()
    try:
        maize, cattle = (path and pd.read_csv(path) for path in (args.maize, args.cattle))
        tables = list(_tables(maize, cattle))
        quoted = quoted_beside(*(table for _, _, table in tables[:3]))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print("Each cell is: printed / computed.")
    for title, about, table in tables:
        heading = f"\n{title}\n{'=' * len(title)}\n{textwrap.fill(about, 100)}".rstrip()
        print(heading, *_layout(table), sep="\n\n")
    print(f"\nHeritabilities\n==============\n{textwrap.fill(_QUOTED, 100)}\n")
    print(quoted.to_string(index=False, float_format="%.4f"))


if __name__ == "__main__":
    main()
