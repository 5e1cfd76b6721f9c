"""Linear algebra along lanes, where a library call for each small matrix would cost too much."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg.core.numerics import UNROLL, inverse_or_zero, norm, total

_FOLD = 8  # LLVM unrolls a sum this short, and then vectorizes the loop around it
_SUMS_AT_ONCE = 15  # with more outputs it gives up


def column_sums(terms: Sequence[Array]) -> Array:
    """The sums over observations of several (observations, lanes) arrays, stacked."""
    rows, lanes = terms[0].shape
    groups = -(-len(terms) // _SUMS_AT_ONCE)
    size = -(-len(terms) // groups)
    sums: list[Array] = []
    for first in range(0, len(terms), size):
        group, left = tuple(terms[first : first + size]), rows
        zeros = (jnp.zeros((), terms[0].dtype),) * len(group)
        while left > 1:
            fold = next((d for d in range(_FOLD, 1, -1) if left % d == 0), left)
            group = lax.reduce(tuple(term.reshape(fold, -1) for term in group), zeros, _add, (0,))
            left //= fold
        sums += [term.reshape(lanes) for term in group]
    return jnp.stack(sums)


def _add(left: Any, right: Any) -> Any:
    return tuple(map(operator.add, left, right))


class Factors(NamedTuple):
    step: Array  # minimizes the quadratic over the kept parameters
    basis: Array  # kept columns: W, with W Wᵀ the inverse curvature; others: null directions
    is_kept: Array


def eliminate(work: Array, least_pivot: Array) -> tuple[Array, Array]:
    """Gauss-Jordan on a symmetric matrix with any right-hand sides appended as columns.

    Gives the solutions, and which pivots were large enough to use; the others' unknowns are zero.
    """
    size = len(work)
    is_kept = []
    for j in range(size):
        work = lax.optimization_barrier(work)
        inverse = 1 / jnp.where(work[j, 0] > least_pivot[j], work[j, 0], jnp.inf)
        is_kept.append(inverse > 0)
        row = work[j, 1:] * inverse
        is_pivot = (np.arange(size) == j)[:, None, None]
        work = jnp.where(is_pivot, row, work[:, 1:] - work[:, :1] * row)
    return work, jnp.stack(is_kept)


def inverse_root(matrix: Array, least_pivot: Array) -> tuple[Array, Array]:
    """`W`, with `W Wᵀ` a symmetric matrix's inverse over its usable pivots, and which those are."""
    size = len(matrix)
    identity = jnp.broadcast_to(jnp.eye(size, dtype=matrix.dtype)[..., None], matrix.shape)

    def clear(j: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        work, roots = state
        pivot = work[j, j]
        inverse = jnp.where(pivot > least_pivot[j], 1 / pivot, 0)
        later = (jnp.arange(size) > j)[:, None]
        work = work - work[:, j, None] * jnp.where(later, work[j] * inverse, 0)
        return lax.optimization_barrier(work), roots.at[j].set(jnp.sqrt(inverse))

    work, roots = _each(size, clear, (jnp.concatenate([matrix, identity]), 0 * matrix[0]))
    return work[size:] * roots, roots > 0


def orthogonalize(columns: Array, is_free: Array, tolerance: Any) -> Factors:
    """Least squares by modified Gram-Schmidt. The last of the columns is the residual.

    A column that the earlier ones span is set aside, so the later of two collinear ones goes.
    """
    rows, size = len(columns), len(is_free)
    lengths = norm(columns[:, :size])
    unit = jnp.where(lengths > 0, inverse_or_zero(lengths), 1)
    identity = jnp.eye(size, size + 1, dtype=columns.dtype)[..., None]
    scaled = jnp.concatenate([columns[:, :size] * unit, columns[:, size:]], 1)
    # Column operations on the identity below record the combinations that were taken.
    work = jnp.concatenate([scaled, jnp.broadcast_to(identity, (size, *scaled.shape[1:]))])

    def project_out(j: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        work, is_kept = state
        column = work[:, j]
        overlaps = total(column[:rows, None] * work[:rows])
        least = tolerance**2 * total(column[rows:] ** 2)
        keep = is_free[j] & (overlaps[j] > least)
        inverse = jnp.where(keep, lax.rsqrt(jnp.where(keep, overlaps[j], 1)), 0)
        position = jnp.arange(size + 1)[:, None]
        shares = jnp.where(position > j, overlaps * inverse**2, 0)
        work = (work - column[:, None] * shares) * jnp.where((position == j) & keep, inverse, 1)
        return work, is_kept.at[j].set(keep)

    work, is_kept = lax.fori_loop(0, size, project_out, (work, is_free))
    combinations = work[rows:] * unit[:, None]
    return Factors(combinations[:, size], combinations[:, :size], is_kept)


def triangle(columns: Array) -> Array:
    """The square R of a QR factorization, which has the same inner products as the columns."""
    rows, size, lanes = columns.shape
    if rows <= size:
        return columns
    if lanes == 1 or size > UNROLL + 1:
        return jnp.moveaxis(jnp.linalg.qr(jnp.moveaxis(columns, -1, 0), mode="r"), 0, -1)
    # Modified Gram-Schmidt, whose R is as accurate as Householder's.
    left, found = jnp.unstack(columns, axis=1), []
    for j in range(size):
        first, *others = lax.optimization_barrier(left)
        overlaps = column_sums([first * column for column in (first, *others)])
        inverse = lax.rsqrt(jnp.where(overlaps[0] == 0, 1, overlaps[0]))
        found.append(jnp.pad(overlaps * inverse, ((j, 0), (0, 0))))
        shares = lax.optimization_barrier(overlaps[1:] * inverse * inverse)
        left = tuple(column - first * share for column, share in zip(others, shares, strict=True))
    return jnp.stack(found)


def eigen(matrix: Array) -> tuple[Array, Array]:
    """The eigenvalues, rising, and the eigenvectors, as rows, of symmetric matrices."""
    values, vectors = jnp.linalg.eigh(
        jnp.moveaxis(jnp.nan_to_num(matrix, posinf=0, neginf=0), -1, 0)
    )
    return values.T, vectors.T


def pairs(size: int) -> list[tuple[int, int]]:
    """The entries of a lower triangle, in packed order."""
    return [(i, j) for i in range(size) for j in range(i + 1)]


def diagonal(matrix: Array) -> Array:
    return total(jnp.where(jnp.eye(len(matrix), dtype=bool)[..., None], matrix, 0))


def _each(count: int, body: Callable[[Any, Any], Any], state: Any) -> Any:
    if count > UNROLL:
        return lax.fori_loop(0, count, body, state)
    for j in range(count):
        state = body(j, state)
    return state
