"""Long columns divided into datasets by their labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxreg.inputs.arrays import aligned, column_names, is_null, is_table
from jaxreg.inputs.batch import Feed

_MISSING = "by has a missing label, so its row is in no dataset. Drop the row, or label it."


class Groups:
    """`labels` is sorted; `columns` has one array of them for each column of `by`."""

    def __init__(self, by: Any, length: int, index: Any) -> None:
        columns = {
            name: _labels(aligned(c, index, "by"), length) for name, c in _columns(by).items()
        }
        codes = np.zeros(length, np.int64)
        for column in columns.values():
            values, own = _factorized(column)
            codes = (
                own
                if len(columns) == 1
                else np.unique(codes * len(values) + own, return_inverse=True)[1]
            )
        self.codes = codes
        self.order = np.argsort(codes, kind="stable")
        self.lengths = np.bincount(codes)
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.columns = {name: column[self.order[self.starts]] for name, column in columns.items()}
        first, *others = self.columns.values()
        self.labels = first
        if others:
            tuples = zip(*map(_items, self.columns.values()), strict=True)
            self.labels = np.fromiter(tuples, object, len(first))

    def positions(self, groups: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows of some groups, each filled to `length` with its last, and which are its own."""
        offsets, lengths = np.arange(length), self.lengths[groups, None]
        rows = self.order[self.starts[groups, None] + np.minimum(offsets, lengths - 1)]
        return rows, offsets < lengths

    def feed(self, column: np.ndarray, axis: int, length: int, *, is_y: bool = False) -> Feed:
        def take(groups: np.ndarray) -> np.ndarray:
            rows, is_own = self.positions(groups, length)
            taken = np.moveaxis(column[(slice(None),) * axis + (rows,)], axis, 0)
            if not is_y:
                return taken
            is_own = is_own.reshape(is_own.shape + (1,) * (taken.ndim - 2))
            return np.ma.masked_where(np.broadcast_to(~is_own, taken.shape), taken, copy=False)

        return Feed(
            (*column.shape[:axis], length, *column.shape[axis + 1 :]), take, is_common=False
        )


def _items(column: np.ndarray) -> list[Any]:
    return (
        list(column) if column.dtype.kind in "mM" else column.tolist()
    )  # which makes dates numbers


def cluster_codes(labels: Any) -> np.ndarray:
    """A number for each label, and NaN for a missing one."""
    is_mixed = isinstance(labels, list | tuple) and len(set(map(type, labels))) > 1
    array = np.asarray(labels, object if is_mixed else None)
    flat, codes = array.ravel(), np.full(array.size, np.nan)
    if flat.dtype == object:
        is_missing = np.array([is_null(item) or item != item for item in flat.tolist()], bool)
    else:
        is_missing = flat != flat
    is_known = ~is_missing & ~np.ravel(np.ma.getmask(labels) if np.ma.isMA(labels) else False)
    values, codes[is_known] = _factorized(flat[is_known], "cluster")
    if len(values) < 2:
        raise ValueError("cluster must give each observation a label, with at least two clusters.")
    return codes.reshape(array.shape)


def _columns(by: Any) -> dict[Any, Any]:
    if is_table(by):
        return {name: by[name] for name in column_names(by)}
    if isinstance(by, Mapping):
        return dict(by)
    if isinstance(by, str):
        raise TypeError(f"by must be the labels themselves, such as table[{by!r}], not a name.")
    if isinstance(by, np.ndarray) and by.ndim == 2:
        by = list(by.T)
    if isinstance(by, list | tuple) and len(by) and np.ndim(by[0]) > 0:
        if isinstance(by[0], tuple):  # one tuple for each row
            by = [list(column) for column in zip(*by, strict=True)]
        names = [getattr(column, "name", None) for column in by]
        if len(set(filter(None, names))) < len(by):
            names = [f"label_{i}" for i in range(len(by))]
        return dict(zip(names, by, strict=True))
    return {getattr(by, "name", None) or "label": by}


def _labels(column: Any, length: int) -> np.ndarray:
    # NumPy would turn a list of text and NaN, or of text and numbers, into text throughout.
    is_mixed = isinstance(column, list | tuple) and len(set(map(type, column))) > 1
    array = np.asarray(column, object if is_mixed else None)
    if array.shape != (length,):
        raise ValueError(
            f"by needs a label for each of the {length} rows of y, but has shape {array.shape}."
        )
    if np.ma.is_masked(column) or (array.dtype != object and (array != array).any()):
        raise ValueError(_MISSING)
    return array


def _factorized(column: np.ndarray, name: str = "by") -> tuple[Any, np.ndarray]:
    if column.dtype != object:
        return np.unique(column, return_inverse=True)
    items = column.tolist()
    distinct = set(items)  # sorting every row as Python objects would take ten times as long
    if any(is_null(item) or item != item for item in distinct):
        raise ValueError(_MISSING)
    try:
        codes = {label: code for code, label in enumerate(sorted(distinct))}
    except TypeError as error:
        raise TypeError(
            f"{name} mixes labels that cannot be sorted. Give them one type."
        ) from error
    return codes, np.fromiter(map(codes.__getitem__, items), np.int64, len(items))
