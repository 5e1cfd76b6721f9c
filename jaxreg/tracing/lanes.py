"""Running a program for many datasets, with the datasets on the last axis throughout.

`jax.vmap` would move that axis to the front at the first broadcast, and the transposes that bring
it back cost more than the arithmetic. So elementwise operations are batched here by broadcasting,
and `vmap` is left the rest. An argument with one lane is common to all.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.tracing.program import ELEMENTWISE, Program, bind, interpret


class Scalars(NamedTuple):
    """An array argument given entry by entry, so that `p[0]` depends on one entry alone.

    Derivatives with respect to the other entries then stay symbolic zeros, and cost nothing.
    """

    entries: Sequence[Array]
    positions: np.ndarray


class _Batched(NamedTuple):
    value: Array


def run_lanes(program: Program, *args: Array | Scalars) -> list[Array]:
    inputs = [arg if isinstance(arg, Scalars) else _marked(arg) for arg in args]
    if program.is_opaque:  # its parts may need to see which values `vmap` has batched
        return over_lanes(program, *(_with_lanes(_whole(value)) for value in inputs))
    outputs = interpret(program.jaxpr, program.constants, inputs, _step)
    return [_with_lanes(_whole(output)) for output in outputs]


def over_lanes(function: Callable[..., Any], *args: Any) -> Any:
    """`function` of each lane of `args`, by `vmap`."""
    leaves, structure = jax.tree.flatten(args)

    def one(*values: Array) -> Any:
        return function(*jax.tree.unflatten(structure, values))

    inputs = list(map(_marked, leaves))
    if not any(isinstance(value, _Batched) for value in inputs):
        return jax.tree.map(lambda output: output[..., None], one(*inputs))
    return _mapped(one, inputs)


def _marked(array: Array) -> Any:
    return array[..., 0] if array.shape[-1] == 1 else _Batched(array)


def _with_lanes(value: Any, dtype: Any = None) -> Array:
    return value.value if isinstance(value, _Batched) else jnp.asarray(value, dtype)[..., None]


def _mapped(function: Callable[..., Any], inputs: list[Any]) -> Any:
    own = {i: value.value for i, value in enumerate(inputs) if isinstance(value, _Batched)}

    def one(own: dict[int, Array]) -> Any:
        return function(*(own.get(*pair) for pair in enumerate(inputs)))

    return jax.vmap(one, -1, -1)(own)


def _whole(value: Any) -> Any:
    if not isinstance(value, Scalars):
        return value
    picked = [value.entries[i] for i in value.positions.ravel()]
    if value.positions.ndim == 0:
        return _marked(picked[0])
    if not picked:
        return jnp.zeros(value.positions.shape, value.entries[0].dtype)
    return _marked(jnp.stack(jnp.broadcast_arrays(*picked)).reshape(*value.positions.shape, -1))


def _step(eqn: Any, inputs: list[Any]) -> list[Any]:
    name = eqn.primitive.name
    if name == "jit":
        inner = eqn.params["jaxpr"]
        return interpret(inner.jaxpr, inner.consts, inputs, _step)
    if inputs and isinstance(inputs[0], Scalars) and (picks := _picks(eqn, inputs[0].positions)):
        return [Scalars(inputs[0].entries, np.asarray(pick)) for pick in picks]
    inputs = list(map(_whole, inputs))
    if not any(isinstance(value, _Batched) for value in inputs):
        return bind(eqn, inputs)
    if name not in ELEMENTWISE:
        return list(map(_Batched, _mapped(lambda *values: bind(eqn, values), inputs)))
    rank = eqn.outvars[0].aval.ndim + 1
    arrays = [_with_lanes(v, atom.aval.dtype) for v, atom in zip(inputs, eqn.invars, strict=True)]
    arrays = [jax.lax.broadcast_to_rank(array, rank) for array in arrays]
    if name == "div" and _is_worth_inverting(*arrays):
        return [_Batched(arrays[0] * (1 / arrays[1]))]
    return [_Batched(bind(eqn, jnp.broadcast_arrays(*arrays))[0])]


def _is_worth_inverting(numerator: Array, denominator: Array) -> bool:
    """Whether one division for each lane can replace one for each observation."""
    is_per_lane = denominator.size == denominator.shape[-1] > 1
    return (
        is_per_lane
        and numerator.size > numerator.shape[-1]
        and jnp.issubdtype(denominator.dtype, jnp.floating)
    )


def _picks(eqn: Any, positions: np.ndarray) -> list[np.ndarray]:
    """The positions that an indexing equation selects; nothing for any other equation."""
    settings = eqn.params
    match eqn.primitive.name:
        case "slice":
            strides = settings["strides"] or (1,) * positions.ndim
            cut = map(slice, settings["start_indices"], settings["limit_indices"], strides)
            return [positions[tuple(cut)]]
        case "squeeze":
            return [positions.squeeze(settings["dimensions"])]
        case "unstack":
            return list(np.moveaxis(positions, settings["axis"], 0))
    return []
