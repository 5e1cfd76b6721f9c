"""One dataset as a start sees it, and the least squares that a start needs."""

import math
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.core.curve import Bounds


class Sample(NamedTuple):
    """Observations run along the last axis. Missing ones have a real x, and zero weight."""

    x: Array
    y: Array
    weights: Array
    basis: Array | None = None  # orthonormal rows: what the other parts of a sum can explain
    sign: Any = 0  # of the height wanted of a peak; 0 for either
    widest: Any = math.inf  # and its half width at most, as a share of the span of x
    bounds: Bounds = MappingProxyType({})

    def dot(self, a: Array, b: Array) -> Array:
        """Weighted sums of products, as a matrix product that leaves y out of the larger array."""
        if a.shape == b.shape:
            return (a * b) @ self.weights
        large, small = (a, b) if a.size > b.size else (b, a)
        return jnp.einsum("...n,...n->...", large, small * self.weights)

    def misfit(self, prediction: Any) -> Array:
        return (self.y - prediction) ** 2 @ self.weights

    def beside(self, columns: Sequence[Array]) -> "Sample":
        """The sample without what `columns` can explain."""
        if not len(columns):
            return self
        basis, y = _orthogonalize(jnp.stack([*columns, self.y]), self.weights)
        return self._replace(y=y, basis=basis)

    def regress(self, columns: Sequence[Array]) -> Array:
        """The coefficients of `columns`, with zero for one that the earlier ones span."""
        rows = jnp.stack([*columns, self.y])
        # Each row carries, at no weight, the record of what has been taken from it.
        record = jnp.eye(len(rows), len(columns), dtype=rows.dtype)
        weights = jnp.pad(self.weights, (0, len(columns)))
        return -_orthogonalize(jnp.hstack([rows, record]), weights)[1][len(self.y) :]

    def thinned(self, size: int) -> "Sample":
        """About `size` of the observations, at steps that fall in with no pattern of x."""
        at = np.unique((np.arange(size) * (math.sqrt(5) - 1) / 2 % 1 * len(self.y)).astype(int))
        part = self._replace(x=self.x[..., at], y=self.y[at], weights=self.weights[at])
        return part if self.basis is None else part.beside(list(self.basis[:, at]))


def sample_of(x: Array, y: Array, weights: Array) -> Sample:
    """A missing observation takes the x of one that is there, so that its own shapes nothing."""
    weights = weights.ravel()
    stand_in = x[..., weights.argmax(), None]
    return Sample(jnp.where(weights > 0, x, stand_in), y.ravel(), weights)


def flat(values: Array, like: Array) -> Array:
    """An entry for each of `like`'s."""
    return (values if values.size == like.size else jnp.broadcast_to(values, like.shape)).ravel()


def extent(x: Array) -> tuple[Array, Array]:
    """The least of `x`, and a positive span."""
    low, high = x.min(-1), x.max(-1)
    return low, jnp.where(high > low, high - low, jnp.where(low == 0, 1, abs(low)))


def least_positive(values: Array, most: Any) -> Array:
    return jnp.where(values > 0, values, most).min()


def _orthogonalize(rows: Array, weights: Array) -> tuple[Array, Array]:
    """An orthonormal basis of all rows but the last, and what it leaves of that one."""
    least = (100 * jnp.finfo(rows.dtype).eps) ** 2 * ((rows * rows) @ weights)
    basis = []
    for floor in least[:-1]:
        first, products = rows[0], rows @ (rows[0] * weights)
        inverse = 1 / jnp.where(products[0] > floor, products[0], jnp.inf)
        basis.append(first * jnp.sqrt(inverse))
        rows = rows[1:] - (products[1:] * inverse)[:, None] * first
    return jnp.stack(basis), rows[0]
