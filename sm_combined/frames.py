"""Tables of polars as those of pandas."""

from typing import Any

import pandas as pd


def is_polars(data: Any) -> bool:
    """Whether this is a polars DataFrame, without importing polars."""
    return type(data).__module__.startswith("polars.dataframe")


def to_pandas(data: Any) -> pd.DataFrame:
    """Anything that pandas reads, or a polars frame, whose own method would need pyarrow."""
    if not is_polars(data):
        return pd.DataFrame(data)

    def values(column: Any) -> Any:
        if type(column.dtype).__name__ == "Enum":
            return pd.Categorical(column.to_numpy(), column.dtype.categories.to_list())
        return column.to_numpy()

    return pd.DataFrame({column.name: values(column) for column in data.get_columns()})
