"""Tiny vectors and matrices, one for each observation. Their own axes come first."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg.core.numerics import total

Root = list[tuple[Array, Array]]  # L D Lᵀ, column by column: 1 / D, and L below the diagonal


def dot(left: Array, right: Array) -> Array:
    return total(left * right)


def largest(vector: Array) -> Array:
    return functools.reduce(jnp.maximum, jnp.unstack(vector))


def identity_plus(rows: Array) -> Array:
    """The identity plus the rows' inner products."""
    columns = jnp.swapaxes(rows, 0, 1)
    identity = np.eye(len(rows), dtype=rows.dtype).reshape(len(rows), -1, *[1] * (rows.ndim - 2))
    return identity + dot(columns[:, :, None], columns[:, None])


def cholesky(matrix: Array) -> tuple[Root, Any]:
    """The factor, and whether the pivots are clearly positive."""
    root: Root = []
    is_positive: Any = True
    while len(matrix):
        is_positive &= matrix[0, 0] > 1e-3
        inverse = 1 / matrix[0, 0]
        root.append((inverse, matrix[1:, 0] * inverse))
        matrix = matrix[1:, 1:] - root[-1][1] * matrix[1:, :1]
    return root, is_positive


def whitened(root: Root, vector: Array) -> Array:
    """With the inverse matrix as its inner product."""
    entries = zip(_forward(root, vector), root, strict=True)
    return jnp.stack([own * inverse * lax.rsqrt(inverse) for own, (inverse, _) in entries])


def solved(root: Root, vector: Array) -> Array:
    *entries, last = _forward(root, vector)
    found = (last * root[-1][0])[None]
    for own, (inverse, below) in reversed(list(zip(entries, root, strict=False))):
        found = jnp.vstack([(own * inverse - dot(below, found))[None], found])
    return found


def _forward(root: Root, vector: Array) -> list[Array]:
    found = []
    for _, below in root:
        found.append(vector[0])
        vector = vector[1:] - below * vector[0]
    return found
