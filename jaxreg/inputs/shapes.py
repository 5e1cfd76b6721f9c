"""Which axes of y are the batch's, and which lengths share a compilation."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxreg.inputs.arrays import Each, squeezed
from jaxreg.inputs.batch import Feed, common, feed_of, per_dataset

Shape = tuple[int, ...]

_SMALL_PADDING = 2**22  # padded observations that cost less to fit than another compilation


def batch_ranks(y_shape: Shape, values: Sequence[Each]) -> list[int]:
    """The numbers of batch axes that the `each` values allow, likeliest first."""
    stated = {value.axes for value in values} - {None}
    if len(stated) > 1:
        raise ValueError(
            f"each(..., axes=) must agree throughout, but has {sorted(map(str, stated))}."
        )
    ranks = [
        rank
        for rank in range(len(y_shape) - 1, 0, -1)
        if stated <= {rank} and all(v.value.shape[:rank] == y_shape[:rank] for v in values)
    ]
    if not ranks:
        shapes = ", ".join(str(value.value.shape) for value in values)
        raise ValueError(
            f"each(...) values must begin with the batch's axes, the leading ones of y's shape "
            f"{y_shape}, but have shapes {shapes}."
        )
    return ranks


def dataset_shape(y_shape: Shape, ranks: Sequence[int]) -> Callable[[Shape], Shape]:
    """The function from a prediction's shape to that of one dataset of y."""

    def find(prediction: Shape) -> Shape:
        tails = [y_shape[rank:] for rank in ranks]
        if prediction in tails:
            return prediction
        for tail in tails:
            if squeezed(prediction) == squeezed(tail) or not prediction:
                return tail
        if list(ranks) != [0]:
            raise ValueError(
                f"y has shape {y_shape}, which must be the batch's shape followed by that of the "
                f"model's prediction, {prediction}. Put each dataset's observations on the last "
                "axes, and wrap an x that differs by dataset in each(...)."
            )
        raise ValueError(
            f"model predicts shape {prediction}, but y has shape {y_shape}. Check that x and y "
            "have the same length; for many datasets at once, use fit_batch."
        )

    return find


def noise_feed(value: Any, name: str, batch_shape: Shape, shape: Shape) -> Feed:
    """`sigma` or `weights`, with the rank of one dataset."""
    if isinstance(value, Each):
        feed = feed_of(value, batch_shape, name)
    elif not value.ndim or value.shape == shape or (value.ndim != len(batch_shape + shape)):
        feed = common(value)
    else:
        leading = value.shape[: len(batch_shape)]
        if any(size not in (1, own) for size, own in zip(leading, batch_shape, strict=True)):
            raise _noise_error(name, value.shape, batch_shape, shape)
        is_common = not squeezed(leading)
        feed = common(value[(0,) * len(leading)]) if is_common else per_dataset(value, batch_shape)
    if not squeezed(feed.shape):
        return feed.reshape((1,) * len(shape))
    if len(feed.shape) == len(shape) and all(
        a in (1, b) for a, b in zip(feed.shape, shape, strict=True)
    ):
        return feed
    if squeezed(feed.shape) == squeezed(shape):
        return feed.reshape(shape)
    raise _noise_error(name, getattr(value, "value", value).shape, batch_shape, shape)


def _noise_error(name: str, given: Shape, batch_shape: Shape, shape: Shape) -> ValueError:
    return ValueError(
        f"{name} has shape {given}. It must be a scalar, have one dataset's shape {shape}, or "
        f"have as many axes as {batch_shape + shape} and broadcast to it."
    )


def row_axes(
    shapes: Sequence[Shape], y_shape: Shape, y_axis: int
) -> Iterator[tuple[int | None, ...]]:
    """Guesses at the axis of each leaf of x that runs along an axis of y."""

    def axis_of(shape: Shape, preferred: int) -> int | None:
        matches = [axis for axis, size in enumerate(shape) if size == y_shape[y_axis]]
        if preferred in matches:
            return preferred
        may_run_along = len(shape) != len(y_shape) or len(y_shape) == 1
        return matches[0] if matches and may_run_along else None

    from_left = tuple(axis_of(shape, y_axis) for shape in shapes)
    from_right = tuple(axis_of(shape, len(shape) - len(y_shape) + y_axis) for shape in shapes)
    yield from dict.fromkeys([from_left, from_right])


def bucket(length: int, *, is_batch: bool) -> int:
    """The length that a pointwise dataset is padded to.

    A single small fit costs little beside compiling, so its buckets are wide.
    """
    if not is_batch and length <= 2048:
        return next(size for size in (128, 512, 2048) if size >= length)
    step = max(8, 2 ** ((length - 1).bit_length() - 3))
    return -(-length // step) * step


def by_length(lengths: np.ndarray, *, is_pointwise: bool) -> Iterator[tuple[np.ndarray, int]]:
    """The datasets that are fitted together, and the length that they are given."""
    left = np.arange(len(lengths))
    while len(left):
        longest = int(lengths[left].max())
        length = bucket(longest, is_batch=True) if is_pointwise else longest
        shortest = longest
        if is_pointwise:
            shortest = 0 if length * len(left) <= _SMALL_PADDING else longest // 3
        is_taken = lengths[left] >= shortest
        yield left[is_taken], length
        left = left[~is_taken]
