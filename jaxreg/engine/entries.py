"""Tiny vectors and matrices as lists of arrays, so that each observation has its own."""

import operator
from collections.abc import Sequence
from typing import Any

from jax import Array, lax

Vector = list[Array]
Matrix = list[Vector]


def dot(left: Sequence[Array], right: Sequence[Array]) -> Any:
    return sum(map(operator.mul, left, right))


def identity_plus(rows: Sequence[Sequence[Array]]) -> Matrix:
    """The lower triangle of the identity plus the rows' inner products."""
    return [[(i == j) + dot(a, rows[j]) for j in range(i + 1)] for i, a in enumerate(rows)]


def cholesky(matrix: Matrix) -> tuple[Matrix, Any]:
    """The factor, with its diagonal inverted, and whether the pivots are clearly positive."""
    root: Matrix = []
    is_positive: Any = True
    for row in matrix:
        own = forward(root, row[:-1])
        pivot = row[-1] - dot(own, own)
        is_positive &= pivot > 1e-3
        root.append([*own, lax.rsqrt(pivot)])
    return root, is_positive


def forward(root: Matrix, vector: Vector) -> Vector:
    found: Vector = []
    for row, entry in zip(root, vector, strict=True):
        found.append((entry - dot(row, found)) * row[-1])
    return found


def solved(root: Matrix, vector: Vector) -> Vector:
    size = len(root)
    flipped = [[root[j][i] for j in range(size - 1, i - 1, -1)] for i in reversed(range(size))]
    return forward(flipped, forward(root, vector)[::-1])[::-1]
