"""Tables of polars as those of pandas."""

from typing import Any

import pandas as pd


def is_polars(data: Any) -> bool:
    """Whether this is a polars DataFrame, without importing polars."""
    return type(data).__module__.startswith("polars.dataframe")


def _values(column: Any) -> Any:
    """A polars column, with what NumPy has no type for: order, time zones, gaps in integers."""
    kind = type(column.dtype).__name__
    if kind == "Enum":
        return pd.Categorical(column.to_numpy(), column.dtype.categories.to_list())
    if kind == "Datetime" and column.dtype.time_zone:
        return pd.DatetimeIndex(column.to_numpy(), tz="UTC").tz_convert(column.dtype.time_zone)
    if column.dtype.is_integer() and column.null_count():  # floats would round long identifiers
        return pd.arrays.IntegerArray(column.fill_null(0).to_numpy(), column.is_null().to_numpy())
    return column.to_numpy()


def to_pandas(data: Any) -> pd.DataFrame:
    """Anything that pandas reads, or a polars frame, whose own method would need pyarrow."""
    if not is_polars(data):
        return pd.DataFrame(data, copy=False)
    return pd.DataFrame({column.name: _values(column) for column in data.get_columns()})
