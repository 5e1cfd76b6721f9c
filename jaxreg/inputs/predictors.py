"""`x`, any tree of arrays and tables, as the model is to see it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.core.numerics import namespace
from jaxreg.inputs.arrays import Each, as_floats, column_names, is_number_list, is_table
from jaxreg.inputs.layout import Skeleton, is_number, take_apart


class Style(NamedTuple):
    """The reading of `x` under which the model could be traced."""

    keeps_integers: bool = False  # the model indexes with them
    matrix_columns: tuple[Any, ...] | None = None  # the model takes a table as a matrix


class Predictors(NamedTuple):
    skeleton: Skeleton
    leaves: list[Any]  # arrays, some wrapped in Each
    style: Style

    def cast(self, array: Any, dtype: Any) -> Any:
        if self.style.keeps_integers and array.dtype.kind in "biu":
            # Wide, so that the model's arithmetic cannot overflow a narrow type.
            return (
                array if array.dtype == bool else array.astype(jax.dtypes.canonicalize_dtype(int))
            )
        return as_floats(array, dtype)

    def only(self, is_read: Sequence[bool]) -> "Predictors":
        """With zeros for the columns that the model ignores, whose gaps must drop no row."""

        def blank(leaf: Any) -> Any:
            if isinstance(leaf, Each):
                return replace(leaf, value=blank(leaf.value))
            return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape)

        pairs = zip(self.leaves, is_read, strict=True)
        leaves = [leaf if reads or not any(is_read) else blank(leaf) for leaf, reads in pairs]
        return self._replace(leaves=leaves)


def readings(x: Any, read: Callable[[Any, str], Any], *, is_matrix: bool) -> Iterator[Predictors]:
    """The readings of `x`, likeliest first: floats before integers, columns before a matrix."""
    if is_matrix:
        names = tuple(column_names(x)) if _has_columns(x) else None
        yield read_predictors(x, Style(matrix_columns=names), read)
        return
    found = [read_predictors(x, Style(), read)]
    if is_table(x) and len(found[0].leaves) == len(names := tuple(column_names(x))):
        found.append(read_predictors(x, Style(matrix_columns=names), read))
    for own in found:
        yield own
        arrays = (leaf.value if isinstance(leaf, Each) else leaf for leaf in own.leaves)
        if any(array.dtype.kind in "biu" for array in arrays):
            yield own._replace(style=own.style._replace(keeps_integers=True))


def read_predictors(x: Any, style: Style, read: Callable[[Any, str], Any]) -> Predictors:
    """`read(value, name)` turns each leaf into an array."""
    if style.matrix_columns is not None and _has_columns(x):
        if absent := [name for name in style.matrix_columns if name not in column_names(x)]:
            raise ValueError(f"x has no column {absent[0]!r}, which it had in the fit.")
        columns = [read(x[name], f"x[{name!r}]") for name in style.matrix_columns]
        if any(column.shape != columns[0].shape[:1] for column in columns):
            raise ValueError("x must have columns of one length, each with a name of its own.")
        x = namespace(*columns).stack(columns).T

    def convert(leaf: Any) -> Any:
        if is_table(leaf):
            return {name: _column(leaf[name], read, f"x[{name!r}]") for name in column_names(leaf)}
        is_array = is_number(leaf) or isinstance(leaf, list | tuple | range)
        return read(leaf, "x") if is_array else leaf

    skeleton, named = take_apart(jax.tree.map(convert, x, is_leaf=is_number_list))
    return Predictors(skeleton, [leaf for _, leaf in named], style)


def _has_columns(x: Any) -> bool:
    return is_table(x) or isinstance(x, Mapping)


def _column(column: Any, read: Callable[[Any, str], Any], name: str) -> Any:
    try:
        return read(column, name)
    except TypeError:  # a table may carry names or dates that the model never reads
        return f"<{name} does not hold numbers>"
