"""A table of any library, read one column at a time."""

import difflib
import importlib.util
import statistics
from collections.abc import Iterable, Mapping
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

_HAS_ARROW = importlib.util.find_spec("pyarrow") is not None
_NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal", "empty")


def close_matches(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests names, or nothing."""
    by_case = {other.lower(): other for other in known}
    matches = [repr(by_case[match]) for match in difflib.get_close_matches(name.lower(), by_case)]
    return f" Did you mean {' or '.join(matches)}?" if matches else ""


class Table:
    """A pandas, polars or Arrow table, or a dict of columns. Unused columns are never touched."""

    def __init__(self, data: Any) -> None:
        self.index: Any = None
        if isinstance(data, pd.DataFrame):
            # Not through narwhals, which refuses repeated names even among unused columns.
            keys, self.length, self.index = list(data.columns), len(data), data.index
        elif isinstance(data, Mapping):
            keys = list(data)
            self.length = statistics.mode([*filter(None, map(length_of, data.values()))] or [0])
            self.index = next((c.index for c in data.values() if isinstance(c, pd.Series)), None)
        else:
            frame = nw.from_native(data, pass_through=True)
            data = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
            if not isinstance(data, nw.DataFrame):
                raise TypeError(
                    "data must be a pandas, polars or Arrow table, or a dict of columns, "
                    f"but it is a {type(data).__name__}."
                )
            keys, self.length = data.columns, len(data)
        self._data = data
        self.keys = {str(key): key for key in keys}

    def series(self, name: str, argument: str) -> Any:
        """A column as NumPy numbers, booleans, categories, labels or times."""
        if name not in self.keys:
            raise ValueError(
                f"{argument} names {name!r}, which is not a column of the table."
                + close_matches(name, self.keys)
            )
        return self.adopt(self._data[self.keys[name]], name)

    def column(self, name: str, argument: str) -> np.ndarray:
        """Numbers with NaN for nulls, or other labels with None for nulls."""
        series = self.series(str(name), argument)
        if series.ndim > 1:
            raise ValueError(f"{argument} names {name!r}, which is a matrix and not a column.")
        if series.dtype == "boolean":
            return series.to_numpy(np.float64, na_value=np.nan)
        if series.dtype.kind in "biufc" or not series.hasnans:
            return series.to_numpy()
        return np.where(series.isna(), np.array(None), series.astype(object))

    def adopt(self, values: Any, name: str) -> Any:
        """A column or a matrix, checked against the table's rows and put in their order."""
        if hasattr(values, "columns"):
            raise ValueError(f"{name!r} stands for several columns. Give each its own name.")
        if length_of(values) != self.length or getattr(values, "ndim", 1) > 2:
            raise ValueError(
                f"{name!r} must have one value for each of the table's {self.length} rows, "
                f"but its shape is {np.shape(values)}."
            )
        if getattr(values, "ndim", 1) == 2:
            matrix = np.ma.filled(np.ma.asarray(values, np.float64), np.nan)
            return as_series(matrix[:, 0]) if matrix.shape[1] == 1 else matrix
        labels = values.index if isinstance(values, pd.Series) else None
        if labels is not None and self.index is not None and not labels.equals(self.index):
            if not (labels.is_unique and self.index.isin(labels).all()):
                raise ValueError(
                    f"{name!r} cannot be matched to the table by label. "
                    "Give it the same index, or pass .to_numpy() to match by position."
                )
            values = values.loc[self.index]
        return as_series(values)


def length_of(values: Any) -> int | None:
    """The number of rows, or None for what is no sequence."""
    if isinstance(values, str | bytes | Mapping | set | frozenset | type):
        return None
    is_scalar = getattr(values, "ndim", None) == 0 or not hasattr(values, "__len__")
    return None if is_scalar else len(values)


def as_series(values: Any) -> pd.Series:
    """A column in a type that depends on its values, not on how its library stores them."""
    series = _to_pandas(values)
    if isinstance(series.dtype, pd.ArrowDtype):
        series = series.array.__arrow_array__().to_pandas()
    kind = series.dtype.kind
    if series.dtype == object:
        if pd.api.types.infer_dtype(series) != "string":
            series = series.where(series.notna(), None)  # NaT and NaN would count as a type
        content = pd.api.types.infer_dtype(series)
        if content in ("date", "datetime"):
            return pd.to_datetime(series)
        kind = "b" if content == "boolean" else "f" if content in _NUMBERS else "O"
        kind = "i" if content == "integer" else kind
    if kind in "biuf" and not (isinstance(series.dtype, np.dtype) and series.dtype != object):
        if kind == "b":
            return series.astype("boolean" if series.hasnans else bool)
        if kind == "f" or series.hasnans:
            return pd.Series(series.to_numpy(np.float64, na_value=np.nan), copy=False)
        return pd.Series(np.asarray(series.tolist() if series.dtype == object else series))
    return series


def _to_pandas(values: Any) -> pd.Series:
    if isinstance(values, pd.Series):
        return values
    if isinstance(values, np.ma.MaskedArray):
        return as_series(values.data).astype(object).where(~np.ma.getmaskarray(values), None)
    if isinstance(values, list | tuple):
        return pd.Series([None if item is np.ma.masked else item for item in values], dtype=object)
    if isinstance(values, pd.api.extensions.ExtensionArray | pd.Index):
        return pd.Series(values)
    if not isinstance(values, np.ndarray):
        values = nw.from_native(values, series_only=True, pass_through=True)
    if isinstance(values, nw.Series):
        if values.implementation.is_pyarrow():
            values = values.to_native()
        elif values.dtype in (nw.String, nw.Categorical, nw.Enum):
            text = values.cast(nw.String)  # Arrow spares making a Python string for each row
            series = _to_pandas(text.to_arrow() if _HAS_ARROW else text.to_numpy())
            if isinstance(values.dtype, nw.Enum):  # polars' Categorical has no order of its own
                return series.astype(pd.CategoricalDtype(values.dtype.categories, ordered=True))
            return series
        else:
            values = values.to_numpy()
    if hasattr(values, "to_pandas"):  # Arrow, whose dictionaries keep their order this way
        return values.to_pandas()
    array = np.asarray(values)
    if array.dtype.name in ("float16", "bfloat16") or not array.dtype.isnative:
        array = array.astype(np.float64)  # pandas cannot hash these
    return pd.Series(array, dtype=object if array.dtype.kind in "OSUT" else None, copy=False)
