"""`x_sigma`, matched with the leaves of x."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxreg.core.numerics import namespace
from jaxreg.inputs.arrays import Each, column_names, index_of, is_number_list, is_table
from jaxreg.inputs.batch import Feed, common
from jaxreg.inputs.groups import Groups
from jaxreg.inputs.layout import is_number, take_apart
from jaxreg.inputs.predictors import Predictors
from jaxreg.inputs.shapes import Shape, noise_feed

MOST_COORDINATES = 12  # of x, and of y, in one observation


def read_x_sigma(value: Any, x: Any, read: Callable[[Any, str], Any]) -> Any:
    """One array for all of x, or a dict of arrays by the names of its leaves."""
    is_tree = isinstance(x, list | tuple) and not is_number_list(x)
    if is_table(value) and (is_table(x) or isinstance(x, Mapping)):
        value = {name: value[name] for name in column_names(value)}
    elif index_of(value) is not None and is_table(x) and set(value.index) <= set(column_names(x)):
        value = dict(value.items())
    elif (
        is_tree
        and (isinstance(value, list | tuple) or np.ndim(value) == 1)
        and len(value) == len(x)
    ):
        value = dict(enumerate(value))
    elif (
        isinstance(value, list | tuple) and not is_number_list(value) and not isinstance(x, Mapping)
    ):
        rows = [
            read(0 if own is None else own, "x_sigma") for own in value
        ]  # one for each row of x
        value = namespace(*rows).stack(namespace(*rows).broadcast_arrays(*rows))
        value = value[:, None] if value.ndim == 1 else value
    if is_number(value) or is_number_list(value) or isinstance(value, str):
        return read(value, "x_sigma")
    arrays = jax.tree.map(lambda leaf: read(leaf, "x_sigma"), value, is_leaf=is_number_list)
    return dict(take_apart(arrays)[1])


def x_sigma_feeds(
    given: Any,
    predictors: Predictors,
    is_read: Sequence[bool],
    x: Sequence[Feed],
    x_axes: Sequence[Sequence[int | None]],
    y_shape: Shape,
    batch_shape: Shape,
    groups: Groups | None,
) -> list[Feed | None]:
    """A feed that broadcasts to each leaf of x, or None where it is exact."""
    along = [tuple(axis is not None for axis in axes) for axes in x_axes]
    if not isinstance(given, dict):
        has_rows = [reads and any(own) for reads, own in zip(is_read, along, strict=True)]
        values = [given if own else None for own in has_rows]
    else:
        values = _by_leaf(given, predictors)
        values = [own if reads else None for own, reads in zip(values, is_read, strict=True)]
    uncertain = [i for i, value in enumerate(values) if value is not None]
    if len({along[i] for i in uncertain}) != 1 or not any(along[uncertain[0]]):
        raise ValueError(
            "x_sigma needs a pointwise model, which predicts each observation from its own entries "
            "of x, and must be given for a part of x that has an entry for each observation."
        )
    if any(x[i].take(np.arange(1)).dtype.kind != "f" for i in uncertain):
        raise ValueError(
            "x_sigma covers a part of x that is complex, or holds integers in a model that indexes "
            'with x. Name only the measured parts, as in {"t": 0.1}, and give them as floats.'
        )
    points = math.prod(
        size for size, runs in zip(y_shape, along[uncertain[0]], strict=True) if runs
    )
    widths = sum(math.prod(x[i].shape) for i in uncertain) // points, math.prod(y_shape) // points
    if max(widths) > MOST_COORDINATES:
        raise ValueError(
            f"x_sigma allows {MOST_COORDINATES} coordinates of x, and as many of y, in each "
            f"observation, but there are {widths[0]} and {widths[1]}."
        )
    return [
        None if value is None else _feed(value, leaf, feed, axes[0], batch_shape, groups)
        for value, leaf, feed, axes in zip(values, predictors.leaves, x, x_axes, strict=True)
    ]


def _by_leaf(given: dict[str, Any], predictors: Predictors) -> list[Any]:
    columns = predictors.style.matrix_columns
    tree = predictors.skeleton.filled(predictors.leaves)
    names = [name for name, _ in take_apart(dict.fromkeys(columns, 0) if columns else tree)[1]]
    if unknown := [name for name in given if name not in names]:
        parts = "is one array" if names == ["p"] else f"has {', '.join(names[:20])}"
        raise ValueError(f"x_sigma names {unknown[0]!r}, which is no part of x. x {parts}.")
    if not columns:
        return [given.get(name) for name in names]
    if any(isinstance(value, Each) for value in given.values()):
        raise ValueError(
            "The model takes x as a matrix, so an x_sigma that differs by dataset must be one "
            "array: each(...) of shape (datasets, observations or 1, columns)."
        )
    xp = namespace(*given.values())
    return [xp.stack(xp.broadcast_arrays(*(given.get(name, 0.0) for name in names)), -1)]


def _feed(
    value: Any, leaf: Any, x: Feed, axis: int | None, batch_shape: Shape, groups: Groups | None
) -> Feed:
    """`leaf` is as the user gave it, and `x` is padded along `axis`."""
    shape = leaf.value.shape[len(batch_shape) :] if isinstance(leaf, Each) else leaf.shape
    is_column = groups is not None and axis is not None and not isinstance(value, Each)
    if not isinstance(value, Each) and value.ndim == 1 and len(shape) == 2 and axis is not None:
        # One for each coordinate, or else for each observation.
        runs = 1 - axis if len(value) == shape[1 - axis] else axis
        value = value[:, None] if runs == 0 else value[None]
    feed = noise_feed(value, "x_sigma", () if is_column else batch_shape, shape)
    if axis is None or feed.shape[axis] == 1:
        return common(feed.take(slice(None))[0]) if is_column else feed
    if groups is not None and is_column:
        return groups.feed(feed.take(slice(None))[0], axis, x.shape[axis])
    return feed.padded(axis, x.shape[axis])
