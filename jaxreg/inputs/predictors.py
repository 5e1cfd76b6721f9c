"""`x`, any tree of arrays and tables, as the model is to see it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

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


def readings(x: Any, read: Callable[[Any, str], Any]) -> Iterator[Predictors]:
    """The readings of `x`, likeliest first: floats before integers, columns before a matrix."""
    styles = [Style()]
    if is_table(x):
        styles.append(Style(matrix_columns=tuple(column_names(x))))
    for style in styles:
        found = read_predictors(x, style, read)
        yield found
        arrays = (leaf.value if isinstance(leaf, Each) else leaf for leaf in found.leaves)
        if any(array.dtype.kind in "biu" for array in arrays):
            yield found._replace(style=style._replace(keeps_integers=True))


def read_predictors(x: Any, style: Style, read: Callable[[Any, str], Any]) -> Predictors:
    """`read(value, name)` turns each leaf into an array."""
    if style.matrix_columns is not None and is_table(x):
        if absent := [name for name in style.matrix_columns if name not in column_names(x)]:
            raise ValueError(f"x has no column {absent[0]!r}, which it had in the fit.")
        x = np.stack([read(x[name], f"x[{name!r}]") for name in style.matrix_columns], 1)

    def convert(leaf: Any) -> Any:
        if is_table(leaf):
            return {name: _column(leaf[name], read, f"x[{name!r}]") for name in column_names(leaf)}
        is_array = is_number(leaf) or isinstance(leaf, list | tuple | range)
        return read(leaf, "x") if is_array else leaf

    skeleton, named = take_apart(jax.tree.map(convert, x, is_leaf=is_number_list))
    return Predictors(skeleton, [leaf for _, leaf in named], style)


def _column(column: Any, read: Callable[[Any, str], Any], name: str) -> Any:
    try:
        return read(column, name)
    except TypeError:  # a table may carry names or dates that the model never reads
        return f"<{name} does not hold numbers>"
