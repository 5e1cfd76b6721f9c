"""How the user's arrays divide into datasets."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxreg.core.numerics import namespace
from jaxreg.core.problem import PerDataset
from jaxreg.inputs.arrays import Each


@dataclass(frozen=True)
class Feed:
    """One input, as the datasets see it. A common one gives a single row, whatever is asked."""

    shape: tuple[int, ...]  # for one dataset
    take: Callable[[Any], Any]
    is_common: bool

    def map(self, function: Callable[[Any], Any], shape: tuple[int, ...] | None = None) -> "Feed":
        shape = self.shape if shape is None else shape
        return Feed(shape, lambda rows: function(self.take(rows)), self.is_common)

    def reshape(self, shape: tuple[int, ...]) -> "Feed":
        return self.map(lambda array: array.reshape(len(array), *shape), shape)

    def subset(self, rows: np.ndarray) -> "Feed":
        return Feed(self.shape, lambda own: self.take(rows[own]), self.is_common)

    def padded(self, axis: int, length: int, fill: float | None = None) -> "Feed":
        """Lengthened along `axis` with `fill`, or else with copies of the last entry."""
        size, before = self.shape[axis], (slice(None),) * (axis + 1)
        if size == length:
            return self
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])

        def pad(array: np.ndarray) -> np.ndarray:
            whole = _aligned((len(array), *shape), array.dtype)
            whole[(*before, slice(size))] = array
            last = array[(*before, slice(size - 1, size))]
            whole[(*before, slice(size, None))] = last if fill is None else fill
            return whole

        return self.map(pad, shape)

    def for_problem(self) -> Any:
        return self.take(slice(0, 1)) if self.is_common else PerDataset(self.take)


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array at an address from which JAX reads it without a copy."""
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + 64, np.uint8)
    return room[-room.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def common(array: Any) -> Feed:
    return Feed(array.shape, lambda rows: array[None], is_common=True)


def per_dataset(array: Any, batch_shape: tuple[int, ...]) -> Feed:
    """The datasets of an array whose leading axes broadcast to the batch's, never copied whole."""
    shape, count = array.shape[len(batch_shape) :], math.prod(batch_shape)
    if array.shape != batch_shape + shape:
        array = namespace(array).broadcast_to(array, batch_shape + shape)
    if len(batch_shape) <= 1 or namespace(array) is not np or array.flags.c_contiguous:
        flat = array.reshape(count, *shape)
        return Feed(shape, flat.__getitem__, is_common=False)

    def take(rows: Any) -> Any:
        rows = np.arange(*rows.indices(count)) if isinstance(rows, slice) else rows
        return array[np.unravel_index(rows, batch_shape)]

    return Feed(shape, take, is_common=False)


def feed_of(value: Any, batch_shape: tuple[int, ...], name: str) -> Feed:
    """The feed of an array that is common to all datasets, unless it is wrapped in `Each`."""
    if not isinstance(value, Each):
        return common(value)
    leading = value.value.shape[: len(batch_shape)]
    if leading != batch_shape:
        raise ValueError(
            f"each(...) in {name} has shape {value.value.shape}, which must begin with the "
            f"batch's shape, {batch_shape}."
        )
    return per_dataset(value.value, batch_shape)
