"""Errors in x: each observation is met at the nearest point of the curve, its foot.

The feet are the diagonal blocks of the joint problem, so they are eliminated one by one. What is
left is least squares in the parameters alone, on each observation's distance from the curve, and
its Gram matrix is the Schur complement.
"""

import copy
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg.core.numerics import choose
from jaxreg.core.problem import Problem
from jaxreg.engine.linalg import pairs
from jaxreg.engine.model import Model, Params
from jaxreg.engine.observations import Observations
from jaxreg.tracing.derivatives import push
from jaxreg.tracing.staging import staged

_MOST_STEPS = 50

# Coordinates of x or of y: each is an array over the observations and the lanes.
Vector = list[Array]
Matrix = list[Vector]


class Foot(NamedTuple):
    shift: Vector  # from the observed x, in its standard deviations
    is_smooth: Array  # false at a corner or an edge of the curve, where no tangent touches it


class _Tangent(NamedTuple):
    """The curve near a shifted x, in standard deviations of y."""

    residuals: Vector
    slopes: Matrix  # by coordinate of x, then of y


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
        if self._order > 1:  # a step of length zero, which carries the foot's derivative
            tangent, bends = self._expansion(params, shift)
            root = _curvature_root(*lax.stop_gradient((tangent, bends)))
            force = [own - lax.stop_gradient(own) for own in _gradient(tangent, shift)]
            shift = [own - move for own, move in zip(shift, _solved(root, force), strict=True)]
        residuals, slopes = self._tangent(params, shift)
        if self._order == 1:  # the distance is stationary in the tangent's slope and point
            slopes = lax.stop_gradient(slopes)
        by_y = list(zip(*slopes, strict=True))
        gaps = [own - _dot(row, shift) for own, row in zip(residuals, by_y, strict=True)]
        distances = _forward(_cholesky(_identity_plus(by_y))[0], gaps)
        squares = _dot(distances, distances)
        stretch = jnp.sqrt(_cost(residuals, shift) / jnp.where(squares > 0, squares, 1))
        stretch = lax.stop_gradient(jnp.where(is_smooth, 1, stretch))
        whole = _joined([own * stretch for own in distances], self._y_axes, self._y_shape)
        precision = jnp.where(self._precision > 0, self._precision, 1)
        return self._seen.y + whole.reshape(precision.shape) / precision

    def fitted_x(self, params: Params) -> tuple[Array, ...]:
        return self._moved(self._find_foot(params).shift)

    def hessian_terms(self, params: list[Array]) -> list[Array]:
        """Each observation's part in the loss's packed Hessian.

        By the Schur complement, which needs two orders fewer of the model than autodiff would.
        """
        shift = self._find_foot(params).shift
        root = _curvature_root(*self._expansion(params, shift))

        def cost(params: list[Array]) -> Array:
            return _cost(self._residuals(params, shift), shift) / 2

        def force(params: list[Array]) -> Vector:
            return _forward(root, _gradient(self._tangent(params, shift), shift))

        def filled(value: Array | None) -> Array:
            return 0 * shift[0] if value is None else value

        pulls = [list(map(filled, self.partial(force, params, i))) for i in range(len(params))]
        entries = (
            filled(self.second(cost, params, i, j)) - _dot(pulls[i], pulls[j])
            for i, j in pairs(len(params))
        )
        counts = self._seen.weighted(1 / jnp.where(self._precision > 0, self._precision, 1)) ** 2
        counts = functools.reduce(jnp.maximum, self._of_y(counts))
        return [
            jnp.where(counts > 0, counts * own, 0).reshape(-1, own.shape[-1]) for own in entries
        ]

    def _find_foot(self, params: Params) -> Foot:
        """Newton's method for all observations at once, each with its own step halving."""
        still, params = jax.tree.map(lax.stop_gradient, (self._problem, list(params)))
        model = Adjusted(still, self._seen.map(lax.stop_gradient))
        eps = float(jnp.finfo(still.data.y.dtype).eps)
        # The step that is within this is still taken, which squares the error.
        tol = jnp.clip(still.limits.tol, eps**0.28, 1e-3)
        grain = [
            4 * eps * abs(x) / jnp.where(sigma > 0, sigma, jnp.inf)
            for x, sigma in zip(model._of_x(model._x), model._sigmas, strict=True)
        ]

        def is_long(step: Vector, shift: Vector) -> Array:
            parts = zip(step, shift, grain, strict=True)
            return _any([abs(own) > tol * (1 + abs(at)) + least for own, at, least in parts])

        def advance(state: Any) -> Any:
            count, best, step, share, _ = state
            trial = [own + share * move for own, move in zip(best[0], step, strict=True)]
            tangent, bends = model._expansion(params, trial)
            cost = _cost(tangent.residuals, trial)
            newton = _solved(_curvature_root(tangent, bends), _gradient(tangent, trial))
            is_lower = cost <= best[1] * (1 + eps**0.5)
            moved = choose(is_lower, ((trial, cost), [-own for own in newton]), (best, step))
            share = jnp.where(is_lower, 1, share / 4)
            goes_on = is_long([share * own for own in moved[1]], moved[0][0]).any()
            return count + 1, *moved, share, goes_on

        zero = jnp.zeros_like(model._of_y(model._precision)[0])
        zeros = [zero] * len(grain)
        _, (shift, _), step, share, _ = lax.while_loop(
            lambda state: state[-1] & (state[0] < _MOST_STEPS),
            functools.partial(staged, advance),
            (0, (zeros, zero + jnp.inf), zeros, zero + 1, True),
        )
        is_smooth = ~is_long(step, shift)
        step = [jnp.where(is_smooth & (own == own), own, 0) for own in step]
        return Foot([own + move for own, move in zip(shift, step, strict=True)], is_smooth)

    def _residuals(self, params: Params, shift: Vector) -> Vector:
        prediction = Model(self._problem, self._moved(shift))(params)
        gap = jnp.where(self._seen.is_used, prediction - self._seen.y, 0)
        return self._of_y(gap * self._precision)

    def _tangent(self, params: Params, shift: Vector) -> _Tangent:
        residuals_at = functools.partial(self._residuals, params)
        found = [_partial(residuals_at, shift, i) for i in range(len(shift))]
        return _Tangent(found[0][0], _finite([slopes for _, slopes in found]))

    def _expansion(self, params: Params, shift: Vector) -> tuple[_Tangent, Matrix]:
        """The tangent, and what the curve's bending adds to the Hessian of the distance."""
        tangent_at = functools.partial(self._tangent, params)
        found = [_partial(tangent_at, shift, i) for i in range(len(shift))]
        tangent = found[0][0]
        bends = [[_dot(tangent.residuals, own) for own in change.slopes] for _, change in found]
        return tangent, _finite(bends)

    def _moved(self, shift: Vector) -> tuple[Array, ...]:
        moves = iter(map(operator.mul, shift, self._sigmas))
        x = list(self._x)
        for i in self._uncertain:
            axes = self._point_axes(i)
            own = [part + next(moves) for part in _split(x[i], axes)]
            x[i] = _joined(own, axes, x[i].shape[:-1])
        return tuple(x)

    def _of_x(self, leaves: Sequence[Any]) -> Vector:
        shaped = (
            (i, jnp.broadcast_to(leaves[i], (*self._x[i].shape[:-1], leaves[i].shape[-1])))
            for i in self._uncertain
        )
        return [part for i, leaf in shaped for part in _split(leaf, self._point_axes(i))]

    def _of_y(self, flat: Array) -> Vector:
        return _split(flat.reshape(*self._y_shape, -1), self._y_axes)

    def _point_axes(self, leaf: int) -> list[int]:
        return [axis for axis in self._x_axes[leaf] if axis is not None]

    @property
    def _y_shape(self) -> tuple[int, ...]:
        return self._problem.data.y.shape[:-1]


def _split(array: Array, axes: list[int]) -> Vector:
    """The coordinates in an array whose `axes` run over the observations."""
    rest = [axis for axis in range(array.ndim - 1) if axis not in axes]
    moved = array.transpose(*rest, *axes, -1)
    return [moved[index] for index in np.ndindex(moved.shape[: len(rest)])]


def _joined(parts: Vector, axes: list[int], shape: tuple[int, ...]) -> Array:
    order = [*(axis for axis in range(len(shape)) if axis not in axes), *axes]
    whole = parts[0] if len(parts) == 1 else jnp.stack(parts)
    return whole.reshape(*(shape[axis] for axis in order), -1).transpose(*np.argsort(order), -1)


def _partial(function: Any, shift: Vector, i: int) -> tuple[Any, Any]:
    def of_one(value: Array) -> Any:
        return function([*shift[:i], value, *shift[i + 1 :]])

    return push(of_one, shift[i], jnp.ones_like(shift[i]))


def _finite(matrix: Matrix) -> Matrix:
    """An infinite slope, as of a root at zero, leaves its observation where it is."""
    return [[jnp.where(abs(own) < jnp.inf, own, 0) for own in row] for row in matrix]


def _any(masks: Vector) -> Array:
    return functools.reduce(operator.or_, masks)


def _dot(left: Sequence[Array], right: Sequence[Array]) -> Any:
    return sum(map(operator.mul, left, right))


def _cost(residuals: Vector, shift: Vector) -> Array:
    return _dot(residuals, residuals) + _dot(shift, shift)


def _gradient(tangent: _Tangent, shift: Vector) -> Vector:
    parts = zip(shift, tangent.slopes, strict=True)
    return [own + _dot(slopes, tangent.residuals) for own, slopes in parts]


def _identity_plus(rows: Sequence[Sequence[Array]]) -> Matrix:
    """The lower triangle of the identity plus the rows' inner products."""
    return [[(i == j) + _dot(a, rows[j]) for j in range(i + 1)] for i, a in enumerate(rows)]


def _curvature_root(tangent: _Tangent, bends: Matrix) -> Matrix:
    """Of the Hessian; where that is not clearly positive, of Gauss-Newton's matrix."""
    gram = _identity_plus(tangent.slopes)
    full = [list(map(operator.add, *rows)) for rows in zip(gram, bends, strict=True)]
    is_positive = _cholesky(full)[1]
    return _cholesky(choose(is_positive, full, gram))[0]


def _cholesky(matrix: Matrix) -> tuple[Matrix, Any]:
    """The factor, with its diagonal inverted, and whether the pivots are clearly positive."""
    root: Matrix = []
    is_positive: Any = True
    for row in matrix:
        own = _forward(root, row[:-1])
        pivot = row[-1] - _dot(own, own)
        is_positive &= pivot > 1e-3
        root.append([*own, 1 / jnp.sqrt(pivot)])
    return root, is_positive


def _forward(root: Matrix, vector: Vector) -> Vector:
    found: Vector = []
    for row, entry in zip(root, vector, strict=True):
        found.append((entry - _dot(row, found)) * row[-1])
    return found


def _solved(root: Matrix, vector: Vector) -> Vector:
    size = len(root)
    flipped = [[root[j][i] for j in range(size - 1, i - 1, -1)] for i in reversed(range(size))]
    return _forward(flipped, _forward(root, vector)[::-1])[::-1]
