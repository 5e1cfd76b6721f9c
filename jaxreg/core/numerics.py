"""Arithmetic shared by the engine, the optimizers and the results."""

import functools
import importlib
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# Up to this many parameters, sums and loops over them are written out, so that the compiler
# vectorizes along the lanes.
UNROLL = 12


def total(array: Array) -> Array:
    """The sum over the first axis."""
    if not 0 < len(array) <= UNROLL + 1:
        return array.sum(0)
    return functools.reduce(operator.add, jnp.unstack(array))


def every(mask: Array) -> Array:
    return total(jnp.where(mask, 0.0, 1.0)) == 0


def norm(vector: Array) -> Array:
    return jnp.sqrt(total(vector * vector))


def apply(matrix: Array, vector: Array) -> Array:
    """The product of a (rows, columns, lanes) matrix and a (columns, lanes) vector."""
    if len(vector) > UNROLL:
        return (matrix * vector).sum(1)
    return functools.reduce(operator.add, map(operator.mul, jnp.unstack(matrix, axis=1), vector))


def product(left: Array, right: Array) -> Array:
    """The product of two matrices, lane by lane."""
    if len(right) > UNROLL:
        return jnp.einsum("abl,bcl->acl", left, right)
    return total(jnp.swapaxes(left, 0, 1)[:, :, None] * right[:, None])


def inverse_or_zero(value: Array) -> Array:
    return jnp.where(value > 0, 1 / jnp.where(value > 0, value, 1), 0)


def choose(mask: Array, yes: Any, no: Any) -> Any:
    """`jnp.where` over two trees."""
    return jax.tree.map(lambda a, b: jnp.where(mask, a, b), yes, no)


def rank_tolerance(dtype: Any, rows: Any) -> Any:
    """The share of a column that must be its own, beyond the others', for it to count.

    That is just above the rounding of a factorization, with more room where digits are plenty.
    """
    return float(jnp.finfo(dtype).eps) * ((64 if dtype == np.float64 else 6) + rows**0.5 / 2)


def null_tolerance(dtype: Any) -> float:
    """The share of a redundant direction below which a component is taken for rounding."""
    return float(jnp.finfo(dtype).eps) ** 0.4


def namespace(*values: Any) -> Any:
    """`jax.numpy` if any value is JAX's, else `numpy`."""
    return jnp if any(isinstance(value, jax.Array) for value in values) else np


def special_functions(value: Any) -> Any:
    """The `scipy.special` that goes with `namespace(value)`."""
    return importlib.import_module(
        "scipy.special" if namespace(value) is np else "jax.scipy.special"
    )


def t_tail(dof: Any, ratio: Any) -> Any:
    """The chance that Student's t exceeds `ratio`."""
    return special("stdtr", dof, -ratio) if namespace(dof, ratio) is np else _t_tail(dof, ratio)


@jax.custom_jvp
def _t_tail(dof: Array, ratio: Array) -> Array:
    return special("stdtr", dof, -ratio)


@_t_tail.defjvp
def _t_tail_slope(primals: Any, tangents: Any) -> tuple[Array, Array]:
    dof, ratio = primals
    size, at = jnp.minimum(dof, 1e12), jnp.nan_to_num(ratio, posinf=1e15)
    density = jnp.exp(-special("betaln", size / 2, 0.5) - (size + 1) / 2 * jnp.log1p(at**2 / size))
    return _t_tail(dof, ratio), -jnp.nan_to_num(density / jnp.sqrt(size)) * tangents[1]


def special(name: str, *args: Any) -> Any:
    """A function of `scipy.special`. JAX lacks the t distribution, so traced values call back."""
    import scipy.special

    function = getattr(scipy.special, name)
    if namespace(*args) is np:
        return function(*(np.asarray(arg, np.float64) for arg in args))
    arrays = jnp.broadcast_arrays(*(jnp.asarray(arg, float) for arg in args))
    dtype = arrays[0].dtype

    # As bytes, since the callback's thread does not inherit the caller's precision.
    def call(*encoded: Any) -> np.ndarray:
        values = (np.ascontiguousarray(own).view(dtype) for own in encoded)
        return np.ascontiguousarray(special(name, *values), dtype).view(np.uint8)

    encoded = [jax.lax.bitcast_convert_type(array, np.uint8) for array in arrays]
    result = jax.ShapeDtypeStruct(encoded[0].shape, np.uint8)
    found = jax.pure_callback(call, result, *encoded, vmap_method="broadcast_all")
    return jax.lax.bitcast_convert_type(found, dtype)
