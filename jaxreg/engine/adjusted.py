"""Errors in x: each observation is met at the nearest point of the curve, its foot.

The feet are the diagonal blocks of the joint problem, so they are eliminated one by one. What is
left is least squares in the parameters alone, on each observation's distance from the curve, and
its Gram matrix is the Schur complement.
"""

import copy
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg.core.problem import Problem
from jaxreg.engine.entries import cholesky, dot, identity_plus, largest, whitened
from jaxreg.engine.feet import (
    Curve,
    Foot,
    Residuals,
    curvature_root,
    expansion,
    gradient,
    nearest,
    squared_distance,
    tangent_of,
    with_derivative,
)
from jaxreg.engine.linalg import pairs
from jaxreg.engine.model import Model, Params
from jaxreg.engine.observations import Observations


class Adjusted(Model):
    """Its residuals are the distances from the curve, so the engine sees ordinary least squares."""

    def __init__(self, problem: Problem, seen: Observations) -> None:
        super().__init__(problem, seen.x)
        data, x_axes = problem.data, problem.structure.x_axes
        assert x_axes is not None and seen.x_sigma is not None
        self._seen, self._x_axes = seen, x_axes
        self._uncertain = [i for i, leaf in enumerate(seen.x_sigma) if leaf is not None]
        self._y_axes = [j for j, axis in enumerate(x_axes[self._uncertain[0]]) if axis is not None]
        precision = (1 if data.weights is None else jnp.sqrt(data.weights)) / data.sigma
        precision = jnp.broadcast_to(precision, data.y.shape).reshape(seen.y.shape)
        self._precision = jnp.where(seen.is_used, precision, 0)
        self._sigmas = self._of_x(seen.x_sigma)
        self._foot: Foot | None = None
        self._order = 2

    def around(self, params: Params, order: int) -> "Adjusted":
        near = copy.copy(self)
        near._foot, near._order = self._find_foot(params), order
        return near

    def __call__(self, params: Params) -> Array:
        shift, is_smooth = self._foot or self._find_foot(params)
        curve = self._curve(params)
        if self._order > 1:
            shift = with_derivative(curve, shift)
        residuals, slopes = tangent_of(curve, shift)
        if self._order == 1:  # the distance is stationary in the tangent's slope and point
            slopes = lax.stop_gradient(slopes)
        by_y = jnp.swapaxes(slopes, 0, 1)
        gaps = residuals - dot(slopes, shift[:, None])
        distances = whitened(cholesky(identity_plus(by_y))[0], gaps)
        # Where no tangent touches the curve, its distance is not the curve's.
        cost = squared_distance(residuals, shift)
        stretch = cost * lax.rsqrt(cost * dot(distances, distances))
        stretch = lax.stop_gradient(jnp.where(~is_smooth & (stretch < jnp.inf), stretch, 1))
        whole = _joined(distances * stretch, self._y_axes, self._y_shape)
        precision = jnp.where(self._precision > 0, self._precision, 1)
        return self._seen.y + whole.reshape(precision.shape) / precision

    def fitted_x(self, params: Params) -> tuple[Array, ...]:
        return self._moved(with_derivative(self._curve(params), self._find_foot(params).shift))

    def hessian_terms(self, params: list[Array]) -> list[Array]:
        """Each observation's part in the loss's packed Hessian.

        By the Schur complement, which needs two orders fewer of the model than autodiff would.
        """
        shift = self._find_foot(params).shift
        root = curvature_root(*expansion(self._curve(params), shift))

        def cost(params: list[Array]) -> Array:
            return squared_distance(self._curve(params)(shift), shift) / 2

        def force(params: list[Array]) -> Array:
            return whitened(root, gradient(tangent_of(self._curve(params), shift), shift))

        def filled(value: Array | None, like: Array) -> Array:
            return jnp.zeros_like(like) if value is None else value

        pulls = [filled(self.partial(force, params, i), shift) for i in range(len(params))]
        entries = (
            filled(self.second(cost, params, i, j), shift[0]) - dot(pulls[i], pulls[j])
            for i, j in pairs(len(params))
        )
        counts = self._seen.weighted(1 / jnp.where(self._precision > 0, self._precision, 1)) ** 2
        counts = largest(self._of_y(counts))
        return [
            jnp.where(counts > 0, counts * own, 0).reshape(-1, own.shape[-1]) for own in entries
        ]

    def _find_foot(self, params: Params) -> Foot:
        still, params = jax.tree.map(lax.stop_gradient, (self._problem, list(params)))
        model = Adjusted(still, self._seen.map(lax.stop_gradient))
        eps = float(jnp.finfo(still.data.y.dtype).eps)
        # A step within this is still taken, and few of many observations need one so long.
        tol = jnp.maximum(jnp.sqrt(still.limits.tol) / 3, eps**0.28 * len(self._precision) ** 0.3)
        sigmas = jnp.where(model._sigmas > 0, model._sigmas, jnp.inf)
        grain = 4 * eps * abs(model._of_x(model._x)) / sigmas
        curve = Curve(model._curve(params), jnp.minimum(tol, 0.01), grain)
        return nearest(
            curve, jnp.zeros((len(grain), *model._of_y(model._precision).shape[1:]), grain.dtype)
        )

    def _curve(self, params: Params) -> Residuals:
        def residuals(shift: Array) -> Array:
            prediction = Model(self._problem, self._moved(shift))(params)
            gap = jnp.where(self._seen.is_used, prediction - self._seen.y, 0)
            return self._of_y(gap * self._precision)

        return residuals

    def _moved(self, shift: Array) -> tuple[Array, ...]:
        x, moves = list(self._x), shift * self._sigmas
        for i in self._uncertain:
            axes = self._point_axes(i)
            own = _split(x[i], axes)
            x[i], moves = _joined(own + moves[: len(own)], axes, x[i].shape[:-1]), moves[len(own) :]
        return tuple(x)

    def _of_x(self, leaves: Sequence[Any]) -> Array:
        lanes = max(leaves[i].shape[-1] for i in self._uncertain)
        shaped = {
            i: jnp.broadcast_to(leaves[i], (*self._x[i].shape[:-1], lanes)) for i in self._uncertain
        }
        return jnp.concatenate([_split(leaf, self._point_axes(i)) for i, leaf in shaped.items()])

    def _of_y(self, flat: Array) -> Array:
        return _split(flat.reshape(*self._y_shape, -1), self._y_axes)

    def _point_axes(self, leaf: int) -> list[int]:
        return [axis for axis in self._x_axes[leaf] if axis is not None]

    @property
    def _y_shape(self) -> tuple[int, ...]:
        return self._problem.data.y.shape[:-1]


def _split(array: Array, axes: list[int]) -> Array:
    """With the coordinates on the first axis, followed by `axes`, those of the observations."""
    rest = [axis for axis in range(array.ndim - 1) if axis not in axes]
    moved = array.transpose(*rest, *axes, -1)
    return moved.reshape(-1, *moved.shape[len(rest) :])


def _joined(parts: Array, axes: list[int], shape: tuple[int, ...]) -> Array:
    order = [*(axis for axis in range(len(shape)) if axis not in axes), *axes]
    return parts.reshape(*(shape[axis] for axis in order), -1).transpose(*np.argsort(order), -1)
