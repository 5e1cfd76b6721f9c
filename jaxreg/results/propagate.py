"""Functions of the parameters, and their errors by the delta method."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.numerics import null_tolerance
from jaxreg.core.problem import Role
from jaxreg.tracing.compiled import jit
from jaxreg.tracing.derivatives import modes, pull, push
from jaxreg.tracing.program import trace

_VALUES_AT_ONCE = 2**21


def over_datasets(
    function: Callable[..., Any],
    arrays: Sequence[Any],
    batch_shape: tuple[int, ...],
    *,
    is_traced: bool,
) -> Any:
    """`function` of each dataset's part of `arrays`, in blocks that bound the memory."""
    count = math.prod(batch_shape)
    flat = [array.reshape(count, *array.shape[len(batch_shape) :]) for array in arrays]
    if is_traced:
        found = jax.vmap(function)(*flat)
    else:
        first_one = [np.zeros(array.shape[1:], array.dtype) for array in flat]
        program = trace(lambda *one: jax.tree.leaves(function(*one)), *first_one)
        shapes = jax.eval_shape(function, *first_one)
        width = (
            max(math.prod(v.aval.shape) for eqn in program.jaxpr.eqns for v in eqn.outvars)
            if program.jaxpr.eqns
            else 1
        )
        block = min(max(1, _VALUES_AT_ONCE // max(width, 1)), max(count, 1))
        block = 2 ** (block - 1).bit_length()  # few sizes, so few compilations
        found = jax.tree.map(lambda a: np.empty((count, *a.shape), a.dtype), shapes)
        for first in range(0, count, block):
            rows = np.minimum(np.arange(first, first + block), count - 1)
            parts = _run(program, *(array[rows] for array in flat))
            for whole, part in zip(jax.tree.leaves(found), parts, strict=True):
                whole[first : first + block] = np.asarray(part)[: count - first]
    return jax.tree.map(lambda a: a.reshape(batch_shape + a.shape[1:])[()], found)


@jit()
def _run(program: Any, *arrays: jax.Array) -> Any:
    return jax.vmap(program)(*arrays)


def with_errors(
    function: Callable[[jax.Array], Any], params: jax.Array, basis: jax.Array, roles: jax.Array
) -> tuple[Any, Any]:
    """`function(params)` and its standard errors, for one dataset.

    What depends on a direction that the data leave open has an infinite error. The error of a
    complex value holds those of its real and imaginary parts.
    """

    def parts(flat: jax.Array) -> jax.Array:
        leaves = [jnp.ravel(leaf) for leaf in jax.tree.leaves(function(flat))]
        pieces = [[a.real, a.imag] if jnp.iscomplexobj(a) else [a] for a in leaves]
        return jnp.concatenate([piece for own in pieces for piece in own]).astype(flat.dtype)

    values = jax.tree.map(jnp.asarray, function(params))
    if modes(trace(parts, params), parts, params).forward:
        axes = jnp.eye(len(params), dtype=params.dtype)
        slopes = jax.vmap(lambda axis: push(parts, params, axis)[1], out_axes=1)(axes)
    else:
        flat, backward = pull(parts, params)
        slopes = jax.vmap(backward)(jnp.eye(len(flat), dtype=flat.dtype))
    is_redundant, is_held = roles == Role.REDUNDANT, roles == Role.AT_BOUND
    usable = jnp.where(is_held, 0, slopes)
    is_known = jnp.isfinite(basis)
    along = usable @ jnp.where(is_known, basis, 0)
    stderr = jnp.sqrt((jnp.where(is_redundant, 0, along) ** 2).sum(1))
    stderr = jnp.where((usable != 0) @ ~is_known.all(1), jnp.nan, stderr)
    stderr = jnp.where((stderr == 0) & (is_held & (slopes != 0)).any(1), jnp.nan, stderr)
    is_open = abs(along) > null_tolerance(params.dtype) * (abs(usable) @ abs(basis))
    stderr = jnp.where((is_open & is_redundant).any(1), jnp.inf, stderr)

    leaves, structure = jax.tree.flatten(values)
    errors, first = [], 0
    for leaf in leaves:
        count = 2 if jnp.iscomplexobj(leaf) else 1
        own = stderr[first : first + count * leaf.size].reshape(count, *leaf.shape)
        errors.append(jax.lax.complex(*own) if count == 2 else own[0])
        first += count * leaf.size
    return values, jax.tree.unflatten(structure, errors)
