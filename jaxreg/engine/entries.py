"""Tiny vectors and matrices, one for each observation. Their own axes come first."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg.core.numerics import total

Root = list[Array]  # the columns of a Cholesky factor from the diagonal down, which is inverted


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
        inverse = lax.rsqrt(matrix[:1, 0])
        below = matrix[1:, 0] * inverse
        root.append(jnp.concatenate([inverse, below]) if len(below) else inverse)
        matrix = matrix[1:, 1:] - below * below[:, None]
    return root, is_positive


def forward(root: Root, vector: Array) -> Array:
    found = []
    for column in root:
        found.append(vector[0] * column[0])
        vector = vector[1:] - column[1:] * found[-1]
    return jnp.stack(found)


def solved(root: Root, vector: Array) -> Array:
    vector = forward(root, vector)
    found = vector[-1:] * root[-1]
    for i in reversed(range(len(root) - 1)):
        found = jnp.vstack([((vector[i] - dot(root[i][1:], found)) * root[i][0])[None], found])
    return found
