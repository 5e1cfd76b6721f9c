"""A family's loss and its derivatives for NumPy vectors, compiled once for a few lengths."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.core.protocols import Loss
from jaxreg.tracing.derivatives import push

_LENGTHS = (256, 2048, 2**14, 2**17)


class Point(NamedTuple):
    """Weighted, at one predictor."""

    loss: Any
    misfit: Any
    size: Any  # of y, squared
    slopes: Any
    expected: Any  # curvatures
    observed: Any


class Costs:
    def __init__(self, loss: Loss, y: np.ndarray, weights: Any, params: dict[str, Any]) -> None:
        self.loss, self.y, self.params = loss, y, params
        self.weights = np.ones(len(y)) if weights is None else weights
        self._length = next((size for size in _LENGTHS if size >= len(y)), _LENGTHS[-1])
        self._data = [
            jax.device_put(pair)
            for pair in zip(self._cut(y, "edge"), self._cut(self.weights, "constant"), strict=True)
        ]

    def at(self, predictor: np.ndarray) -> Point:
        return Point(*self._run(_point, predictor))

    def values(self, predictor: np.ndarray) -> np.ndarray:
        return self._run(_values, predictor)[0]

    def weight_slopes(self, predictor: np.ndarray) -> np.ndarray:
        """The derivative of the expected curvature's logarithm."""
        return self._run(_weight_slopes, predictor)[0]

    def own_slope(self, predictor: np.ndarray) -> float:
        """The derivative of the summed loss in its own parameter."""
        return float(self._run(_own_slope, predictor)[0])

    def _run(self, kernel: Callable[..., Any], predictor: np.ndarray) -> list[Any]:
        params = {name: np.float64(value) for name, value in self.params.items()}
        parts = [
            kernel(self.loss, own, *data, params)
            for own, data in zip(self._cut(predictor, "edge"), self._data, strict=True)
        ]
        return [
            np.concatenate(pieces)[: len(predictor)] if pieces[0].ndim else sum(pieces)
            for pieces in zip(*([np.asarray(a) for a in part] for part in parts), strict=True)
        ]

    def _cut(self, values: np.ndarray, mode: str) -> list[np.ndarray]:
        *pieces, last = (values[i : i + self._length] for i in range(0, len(values), self._length))
        filled = np.full(self._length, last[-1] if mode == "edge" else 0.0)
        filled[: len(last)] = last
        return [*pieces, filled]


@jax.jit(static_argnums=0)
def _point(loss: Loss, predictor: Array, y: Array, weights: Array, params: Any) -> Point:
    ones = jnp.ones_like(predictor)

    def with_slope(at: Array) -> tuple[Array, Array]:
        return push(lambda own: loss.value(own, y, params), at, ones)

    (values, slopes), (_, observed) = push(with_slope, predictor, ones)
    expected = loss.weight(predictor, y, params)
    summed = values, slopes**2 / expected, loss.squared_size(predictor, y, params)
    total, misfit, size = (jnp.where(weights > 0, weights * own, 0).sum() for own in summed)
    return Point(total, misfit, size, weights * slopes, weights * expected, weights * observed)


@jax.jit(static_argnums=0)
def _values(loss: Loss, predictor: Array, y: Array, weights: Array, params: Any) -> tuple[Array]:
    return (weights * loss.value(predictor, y, params),)


@jax.jit(static_argnums=0)
def _weight_slopes(loss: Loss, predictor: Array, y: Array, _: Array, params: Any) -> tuple[Array]:
    weight, slope = push(lambda own: loss.weight(own, y, params), predictor, 1 + 0 * predictor)
    return (slope / weight,)


@jax.jit(static_argnums=0)
def _own_slope(loss: Loss, predictor: Array, y: Array, weights: Array, params: Any) -> tuple[Array]:
    ones = jax.tree.map(jnp.ones_like, params)
    return (push(lambda own: weights @ loss.value(predictor, y, own), params, ones)[1],)
