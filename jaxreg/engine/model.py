"""The model as a function of the estimated parameters, and its derivatives."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg.core.numerics import total
from jaxreg.core.problem import Problem
from jaxreg.tracing.derivatives import Modes, modes, pull, push
from jaxreg.tracing.program import Scalars

Params = Array | Sequence[Array]  # (parameters, lanes), whole or row by row

_DIRECTIONS_AT_ONCE = 32


def over_lanes(function: Callable[..., Any], *args: Any) -> Any:
    """`function` of each lane of `args`. An array with one lane is common to all."""
    leaves, structure = jax.tree.flatten(args)
    values = [leaf[..., 0] if leaf.shape[-1] == 1 else leaf for leaf in leaves]
    axes = [None if leaf.shape[-1] == 1 else -1 for leaf in leaves]

    def one(values: list[Array]) -> Any:
        return function(*jax.tree.unflatten(structure, values))

    if all(axis is None for axis in axes):
        return jax.tree.map(lambda output: output[..., None], one(values))
    return jax.vmap(one, in_axes=(axes,), out_axes=-1)(values)


def over_directions(function: Callable[[Array], Array], directions: Array) -> Array:
    """`function` of each row of `directions`, as columns, a few at a time to bound memory."""
    if len(directions) <= _DIRECTIONS_AT_ONCE:
        return jax.vmap(function, out_axes=1)(directions)
    return jnp.swapaxes(lax.map(function, directions, batch_size=_DIRECTIONS_AT_ONCE), 0, 1)


def axes_like(params: Array) -> Array:
    """The coordinate directions, (parameters, parameters, lanes)."""
    size = len(params)
    return jnp.broadcast_to(jnp.eye(size, dtype=params.dtype)[..., None], (size, *params.shape))


class Model:
    """Predictions are flat, (observations, lanes)."""

    def __init__(self, problem: Problem, x: Sequence[Array]) -> None:
        self._problem, self._x = problem, tuple(x)

    def leaves(self, params: Any, fixed: Any) -> list[Any]:
        """One lane's parameter arrays: the model's, then the loss's."""
        structure = self._problem.structure
        shapes = structure.model_shapes + structure.loss_shapes
        edges = [0, *itertools.accumulate(map(math.prod, shapes))]
        order = structure.order.value if structure.order else None
        if isinstance(params, Sequence):
            entries = [*params, *([] if fixed is None else jnp.unstack(fixed))]
            flat = np.arange(edges[-1]) if order is None else order
            return [
                Scalars(entries, flat[a:b].reshape(shape))
                for a, b, shape in zip(edges, edges[1:], shapes, strict=False)
            ]
        flat = params if order is None else jnp.concatenate([params, fixed])[order]
        return [
            flat[a:b].reshape(shape) for a, b, shape in zip(edges, edges[1:], shapes, strict=False)
        ]

    def __call__(self, params: Params) -> Array:
        problem = self._problem

        def one(params: Any, fixed: Any, x: tuple[Array, ...]) -> Array:
            leaves = self.leaves(params, fixed)[: len(problem.structure.model_shapes)]
            return problem.programs.model(*leaves, *x)[0]

        prediction = over_lanes(one, params, problem.data.fixed, self._x)
        return prediction.reshape(-1, prediction.shape[-1])

    @functools.cached_property
    def modes(self) -> Modes:
        data = self._problem.data
        params = jax.ShapeDtypeStruct((len(data.start), data.y.shape[-1]), data.y.dtype)
        return modes(self._problem.programs.model, self, params)

    def jacobian(self, params: Array) -> Array:
        """(observations, parameters, lanes)."""
        if self.modes.forward:
            return over_directions(lambda axis: push(self, params, axis)[1], axes_like(params))
        prediction, backward = pull(self, params)
        rows = jnp.arange(len(prediction))

        def one_row(row: Array) -> Array:
            return backward((rows == row)[:, None] * jnp.ones_like(prediction))

        return jnp.swapaxes(over_directions(one_row, rows), 0, 1)

    def pull_back(self, params: Array) -> tuple[Array, Callable[[Array], Array]]:
        """The prediction, and the product of the Jacobian's transpose with a vector."""
        if self.modes.reverse:
            return pull(self, params)
        jacobian = self.jacobian(params)
        return self(params), lambda vector: total(
            jnp.where(vector[:, None] == 0, 0, jacobian * vector[:, None])
        )


def partial(function: Callable[[list[Array]], Any], params: Sequence[Array], i: int) -> Any:
    """The derivative in one parameter, with the others' tangents left as symbolic zeros."""

    def of_one(value: Array) -> Any:
        return function([*params[:i], value, *params[i + 1 :]])

    return push(of_one, params[i], jnp.ones_like(params[i]))[1]
