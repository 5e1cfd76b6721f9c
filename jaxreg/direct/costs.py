"""A family's loss and its derivatives for NumPy vectors, compiled once for a few lengths."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.core.protocols import Loss
from jaxreg.core.threads import sum_in_threads
from jaxreg.tracing.compiled import jit
from jaxreg.tracing.derivatives import push
from jaxreg.tracing.staging import COMPILER_OPTIONS, staged

_LENGTHS = (256, 1024, 8192, 2**15)

Kernel = Callable[..., list[Array]]


class Terms(NamedTuple):
    """Weighted: three sums, and three figures of each observation."""

    loss: Any
    misfit: Any
    size: Any  # of y and the predictor, squared
    slopes: Any
    expected: Any  # curvatures
    observed: Any


class Costs:
    def __init__(self, loss: Loss, y: np.ndarray, weights: Any, params: dict[str, Any]) -> None:
        self.loss, self.y, self.params = loss, y, params
        self.weights = np.ones(len(y)) if weights is None else weights

    def terms(self, predictor: np.ndarray) -> Terms:
        sums, (slopes, expected, observed) = self._run(_terms, predictor, 3)
        return Terms(sums[0], sums[1], sums[2], slopes, expected, observed)

    def values(self, predictor: np.ndarray) -> np.ndarray:
        return self._run(_values, predictor, 1)[1][0]

    def weight_slopes(self, predictor: np.ndarray) -> np.ndarray:
        """The derivative of the expected curvature's logarithm."""
        return self._run(_weight_slopes, predictor, 1)[1][0]

    def own_slope(self, predictor: np.ndarray) -> float:
        """The derivative of the summed loss in its own parameter."""
        return float(self._run(_own_slopes, predictor, 0)[0][0])

    def _run(self, kernel: Kernel, predictor: np.ndarray, kept: int) -> tuple[Any, np.ndarray]:
        """The sums of a kernel's outputs, but for the last `kept`, which come back whole."""
        count, whole = len(predictor), np.empty((kept, len(predictor)))
        length = next((size for size in _LENGTHS if 2 * size >= count), _LENGTHS[-1])
        params = {name: np.float64(value) for name, value in self.params.items()}

        def run(i: int) -> np.ndarray:
            at, used = slice(i * length, (i + 1) * length), min(length, count - i * length)
            inputs = [column[at] for column in (predictor, self.y, self.weights)]
            if used < length:
                inputs = [np.concatenate([own, np.zeros(length - used)]) for own in inputs]
            outputs = [
                np.asarray(own)[:used] for own in _compiled(kernel, self.loss, *inputs, params)
            ]
            summed = len(outputs) - kept
            for row, own in zip(whole, outputs[summed:], strict=True):
                row[at] = own
            return np.array([own.sum() for own in outputs[:summed]])

        return sum_in_threads(run, -(-count // length)), whole


@jit(static_argnums=(0, 1), compiler_options=COMPILER_OPTIONS)
def _compiled(kernel: Kernel, loss: Loss, *args: Any) -> list[Array]:
    return staged(functools.partial(kernel, loss), *args)


def _terms(loss: Loss, predictor: Array, y: Array, weights: Array, params: Any) -> list[Array]:
    ones = jnp.ones_like(predictor)

    def with_slope(at: Array) -> tuple[Array, Array]:
        return push(lambda own: loss.value(own, y, params), at, ones)

    (values, slopes), (_, observed) = push(with_slope, predictor, ones)
    expected = loss.weight(predictor, y, params)
    size = loss.squared_size(predictor, y, params) + expected * predictor**2
    return [
        weights * own for own in (values, slopes**2 / expected, size, slopes, expected, observed)
    ]


def _values(loss: Loss, predictor: Array, y: Array, weights: Array, params: Any) -> list[Array]:
    return [weights * loss.value(predictor, y, params)]


def _weight_slopes(loss: Loss, predictor: Array, y: Array, _: Array, params: Any) -> list[Array]:
    weight, slope = push(lambda own: loss.weight(own, y, params), predictor, 1 + 0 * predictor)
    return [slope / weight]


def _own_slopes(loss: Loss, predictor: Array, y: Array, weights: Array, params: Any) -> list[Array]:
    ones = jax.tree.map(jnp.ones_like, params)
    return [weights * push(lambda own: loss.value(predictor, y, own), params, ones)[1]]
