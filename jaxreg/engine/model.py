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

from jaxreg.core.numerics import UNROLL, total
from jaxreg.core.problem import Problem
from jaxreg.tracing.derivatives import Modes, is_singular, modes, pull, push, push_sparse
from jaxreg.tracing.lanes import Scalars, run_lanes

Params = Array | Sequence[Array]  # (parameters, lanes), whole or row by row

_DIRECTIONS_AT_ONCE = 32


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

    def __init__(self, problem: Problem, x: Sequence[Array], whitened: Any = None) -> None:
        self._problem, self._x, self._whitened = problem, tuple(x), whitened

    def flat(self, params: Params) -> Array:
        """All the parameters, with the fixed ones in their places."""
        flat, fixed = jnp.asarray(params), self._problem.data.fixed
        if (order := self._problem.structure.order) is None:
            return flat
        return jnp.vstack([flat, jnp.broadcast_to(fixed, (len(fixed), flat.shape[-1]))])[
            order.value
        ]

    def leaves(self, params: Params) -> tuple[list[Any], list[Any]]:
        """The model's parameter arrays, and the loss's."""
        structure, fixed = self._problem.structure, self._problem.data.fixed
        shapes = structure.model_shapes + structure.loss_shapes
        edges = [0, *itertools.accumulate(map(math.prod, shapes))]
        spans = list(zip(edges, edges[1:], shapes, strict=False))
        order = structure.order.value if structure.order else np.arange(edges[-1])
        leaves: list[Any]
        if edges[-1] <= UNROLL:
            entries = [*params, *([] if fixed is None else fixed)]
            leaves = [Scalars(entries, order[a:b].reshape(shape)) for a, b, shape in spans]
        else:
            flat = self.flat(params)
            leaves = [flat[a:b].reshape(*shape, flat.shape[-1]) for a, b, shape in spans]
        return leaves[: len(structure.model_shapes)], leaves[len(structure.model_shapes) :]

    def __call__(self, params: Params) -> Array:
        y = self._problem.data.y
        (prediction,) = run_lanes(self._problem.programs.model, *self.leaves(params)[0], *self._x)
        prediction = jnp.broadcast_to(prediction, y.shape).reshape(-1, y.shape[-1])
        return self._whitened(prediction) if self._whitened else prediction

    def around(self, params: Params, order: int) -> "Model":
        """A model that need only agree with this one at `params`, in so many derivatives."""
        return self

    def fitted_x(self, params: Params) -> tuple[Array, ...]:
        """The estimates of the true x."""
        return self._x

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

    def partial(self, function: Callable[[list[Array]], Any], params: list[Array], i: int) -> Any:
        """The derivative in one parameter of a function of this model; None where it is zero.

        Mending is left out where only an overflow could need it: the careful path has that case.
        """

        def of_one(value: Array) -> Any:
            return function([*params[:i], value, *params[i + 1 :]])

        mends = is_singular(self._problem.programs.model)
        return push_sparse(of_one, params[i], jnp.ones_like(params[i]), mends=mends)

    def second(
        self, function: Callable[[list[Array]], Any], params: list[Array], i: int, j: int
    ) -> Any:
        return self.partial(lambda own: self.partial(function, own, i), params, j)
