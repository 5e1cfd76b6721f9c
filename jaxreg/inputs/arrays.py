"""Any ordinary array or column, as numbers."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.numerics import namespace


@dataclass(frozen=True)
class Each:
    """A value with one entry for each dataset of a batch. See `each`."""

    value: Any
    axes: int | None = None


def each(value: Any, *, axes: int | None = None) -> Any:
    """Mark a value of `fit_batch` as differing by dataset: its leading axes are the batch's.

    `value` is an array or a tree of arrays. `axes` says how many axes the batch has. It is needed
    only where the shapes allow several readings, such as images that each have their own grid;
    without it the batch takes as many as it can, short of the last axis of `y`.
    """
    return jax.tree.map(lambda leaf: Each(leaf, axes), value, is_leaf=is_number_list)


def is_number_list(value: Any) -> bool:
    """Whether a list, or a plain tuple, is meant as an array and not as a tree of arrays."""
    if type(value) not in (list, tuple) or not value:
        return False
    if isinstance(value, list) and all(type(item) in (list, tuple) for item in value):
        return all(map(is_number_list, value))
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return True  # so that it is refused by name
    return all(map(_is_scalar, value)) and any(item is not None for item in value)


def is_null(item: Any) -> bool:
    return item is None or item is np.ma.masked or type(item).__name__ == "NAType"


def _is_scalar(item: Any) -> bool:
    return is_null(item) or isinstance(item, numbers.Number | np.bool_)


def is_table(value: Any) -> bool:
    return hasattr(value, "columns") and hasattr(value, "shape")


def column_names(table: Any) -> list[Any]:
    if isinstance(table, Mapping):
        return list(table)
    return list(getattr(table, "column_names", table.columns))


def index_of(value: Any) -> Any:
    """The row labels of a pandas object, or None."""
    index = getattr(value, "index", None)
    return index if hasattr(index, "get_indexer") else None


def first_index(tree: Any, length: int | None = None) -> Any:
    """The row labels of the first pandas object in a tree, of those with `length` rows."""
    if isinstance(tree, Mapping):
        tree = list(tree.values())
    if isinstance(tree, list | tuple):
        found = (first_index(item, length) for item in (() if is_number_list(tree) else tree))
        return next((index for index in found if index is not None), None)
    index = index_of(tree)
    return index if index is not None and length in (None, len(index)) else None


def positions_of(wanted: Any, index: Any, name: str) -> Any:
    """Where the labels `wanted` are in `index`."""
    if index.equals(wanted):
        return slice(None)
    if not index.is_unique:
        raise ValueError(
            f"{name} has repeated labels, so it cannot be matched by label. "
            "Pass .to_numpy() to match by position."
        )
    positions = index.get_indexer(wanted)
    if (positions < 0).any():
        raise ValueError(
            f"{name} has no entry for the label {wanted[np.argmin(positions)]!r}. "
            "Give it the same labels, or pass .to_numpy() to match by position."
        )
    return positions


def aligned(value: Any, index: Any, name: str) -> Any:
    """A labelled value in the order of `index`; any other value as it is."""
    if index is None or index_of(value) is None:
        return value
    return value.iloc[positions_of(index, value.index, name)]


def as_array(value: Any, name: str, *, keep_mask: bool = False) -> Any:
    """A NumPy array of numbers in their own type, with NaN for nulls. A tracer stays as it is."""
    if isinstance(value, jax.core.Tracer):
        return value
    if isinstance(value, Each):
        raise TypeError(f"{name} cannot be wrapped in each(...) here.")
    if isinstance(value, np.ma.MaskedArray) and value.dtype.kind in "biufc":
        return value if keep_mask else as_floats(value, np.float64)
    if isinstance(value, list | tuple):
        items = jax.tree.leaves(list(value))
        if any(isinstance(item, jax.core.Tracer) for item in items):
            return jnp.asarray(value)
        if any(isinstance(item, np.ma.MaskedArray) for item in items):
            value = [as_array(item, name) for item in value]
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(
            f"{name} is ragged. For datasets of different lengths, pass long columns and by=."
        ) from error
    if (jnp.issubdtype(array.dtype, jnp.number) and array.dtype.kind != "m") or array.dtype == bool:
        return array
    if array.dtype == object and not isinstance(value, Mapping) and value is not None:
        items = array.ravel().tolist()
        if all(map(_is_scalar, items)):
            kind = complex if any(isinstance(item, complex) for item in items) else float
            values = [np.nan if is_null(item) else item for item in items]
            return np.array(values, kind).reshape(array.shape)
    hint = "Subtract an origin and divide by a unit." if array.dtype.kind in "mM" else ""
    raise TypeError(
        f"{name} must hold numbers, but it is a {type(value).__name__} of {array.dtype}. "
        f"{hint or 'Convert it to numbers first.'}"
    )


def as_real_array(value: Any, name: str) -> Any:
    array = as_array(value, name)
    if np.iscomplexobj(array):
        raise TypeError(
            f"{name} must be real. Write a complex quantity as two real ones, such as its real "
            "and imaginary parts."
        )
    return array


def as_floats(array: Any, dtype: Any) -> Any:
    """`array` in a working precision, complex if it was, with NaN where it was masked."""
    if np.iscomplexobj(array):
        dtype = np.promote_types(dtype, np.complex64)
    if isinstance(array, np.ma.MaskedArray):
        return np.ma.filled(array.astype(dtype), np.nan)
    return namespace(array).asarray(array, dtype)


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
