"""The point of a curve nearest to each observation, for all observations at once.

Everything is in standard deviations. A shift is a move from the observed x, and has an entry for
each of its coordinates; residuals have one for each coordinate of y.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreg.core.numerics import choose
from jaxreg.engine.entries import Matrix, Vector, cholesky, dot, identity_plus, solved
from jaxreg.tracing.derivatives import push
from jaxreg.tracing.staging import staged

_MOST_STEPS = 50
_REACH = 4.0  # of a first step, and of the search for other feet

Residuals = Callable[[Vector], Vector]


class Curve(NamedTuple):
    residuals: Residuals
    tol: Array
    grain: Vector  # the rounding of x

    def is_long(self, step: Vector, shift: Vector) -> Array:
        parts = zip(step, shift, self.grain, strict=True)
        masks = (abs(own) > self.tol * (1 + abs(at)) + least for own, at, least in parts)
        return functools.reduce(operator.or_, masks)


class Foot(NamedTuple):
    shift: Vector
    is_smooth: Array  # false at a corner or an edge of the curve, where no tangent touches it


class Tangent(NamedTuple):
    residuals: Vector
    slopes: Matrix  # by coordinate of x, then of y


def nearest(curve: Curve, zero: Array) -> Foot:
    """Where the curve turns within reach, as at a peak, there is a foot on either side.

    Only the nearest makes the distance a continuous function of the parameters.
    """

    def search(state: Any) -> Any:
        turn, start, best, least, way, _ = state
        foot, cost = _descend(curve, start)
        best, least = choose((turn == 0) | (cost < least - 1e-9), (foot, cost), (best, least))
        way, is_bent = lax.cond(
            turn == 0,
            lambda: staged(functools.partial(_lookout, curve), best.shift, least),
            lambda: (way, jnp.array(True)),
        )
        start = [jnp.where(turn == 0, -own, own) for own in way]
        return turn + 1, start, best, least, way, is_bent & (turn < 2)

    zeros = [zero] * len(curve.grain)
    first = 0, zeros, Foot(zeros, zero == 0), zero, zeros, jnp.array(True)
    return lax.while_loop(lambda state: state[-1], search, first)[2]


def _lookout(curve: Curve, shift: Vector, cost: Array) -> tuple[Vector, Array]:
    """A shift as long as any nearer foot's, and whether the curve turns within it anywhere."""
    squares, reach = dot(shift, shift), jnp.minimum(cost * lax.rsqrt(cost + 1e-9), _REACH)
    stretch = reach * lax.rsqrt(jnp.where(squares > 0, squares, len(shift)))
    way = [stretch * jnp.where(squares > 0, own, 1) for own in shift]
    behind, middle, ahead = (curve.residuals([t * own for own in way]) for t in (-1, 0, 1))
    bend = [a - 2 * b + c for a, b, c in zip(behind, middle, ahead, strict=True)]
    rise = list(map(operator.sub, ahead, behind))
    return way, (dot(bend, bend) > 0.05 * (dot(rise, rise) + reach**2) + 1e-6).any()


def _descend(curve: Curve, start: Vector) -> tuple[Foot, Array]:
    """Newton's method, in which each observation shortens its own steps."""
    slack = 1 + float(jnp.finfo(start[0].dtype).eps) ** 0.5

    def advance(state: Any) -> Any:
        count, best, step, share, _ = state
        trial = [own + share * move for own, move in zip(best[0], step, strict=True)]
        tangent, bends = expansion(curve.residuals, trial)
        cost = squared_distance(tangent.residuals, trial)
        newton = solved(curvature_root(tangent, bends), gradient(tangent, trial))
        is_lower = cost <= best[1] * slack
        best, step = choose(is_lower, ((trial, cost), [-own for own in newton]), (best, step))
        longest, farthest = (functools.reduce(jnp.maximum, map(abs, v)) for v in (step, best[0]))
        share = jnp.where(is_lower, jnp.minimum((_REACH + 2 * farthest) / longest, 1), share / 4)
        # A whole step squares its error, and a shortened one does not.
        left = jnp.where(is_lower, share, share / curve.tol)
        goes_on = curve.is_long([left * own for own in step], best[0]).any()
        return count + 1, best, step, share, goes_on

    zero = jnp.zeros_like(start[0])
    _, (shift, cost), step, *_ = lax.while_loop(
        lambda state: state[-1] & (state[0] < _MOST_STEPS),
        functools.partial(staged, advance),
        (0, (start, zero + jnp.inf), [zero] * len(start), zero + 1, True),
    )
    is_smooth = ~curve.is_long(step, shift)
    step = [jnp.where(is_smooth & (own == own), own, 0) for own in step]
    return Foot(list(map(operator.add, shift, step)), is_smooth), cost


def with_derivative(residuals: Residuals, shift: Vector) -> Vector:
    """A foot after a Newton step of length zero, which gives it its implicit derivative."""
    tangent, bends = expansion(residuals, shift)
    root = curvature_root(*lax.stop_gradient((tangent, bends)))
    force = [own - lax.stop_gradient(own) for own in gradient(tangent, shift)]
    return list(map(operator.sub, shift, solved(root, force)))


def tangent_of(residuals: Residuals, shift: Vector) -> Tangent:
    found = [_partial(residuals, shift, i) for i in range(len(shift))]
    return Tangent(found[0][0], _finite([slopes for _, slopes in found]))


def expansion(residuals: Residuals, shift: Vector) -> tuple[Tangent, Matrix]:
    """The tangent, and what the curve's bending adds to the Hessian of the distance."""
    found = [
        _partial(functools.partial(tangent_of, residuals), shift, i) for i in range(len(shift))
    ]
    tangent = found[0][0]
    bends = [[dot(tangent.residuals, own) for own in change.slopes] for _, change in found]
    return tangent, _finite(bends)


def squared_distance(residuals: Vector, shift: Vector) -> Array:
    return dot(residuals, residuals) + dot(shift, shift)


def gradient(tangent: Tangent, shift: Vector) -> Vector:
    parts = zip(shift, tangent.slopes, strict=True)
    return [own + dot(slopes, tangent.residuals) for own, slopes in parts]


def curvature_root(tangent: Tangent, bends: Matrix) -> Matrix:
    """Of the Hessian; where that is not clearly positive, of Gauss-Newton's matrix."""
    gram = identity_plus(tangent.slopes)
    full = [list(map(operator.add, *rows)) for rows in zip(gram, bends, strict=True)]
    is_positive = cholesky(full)[1]
    return cholesky(choose(is_positive, full, gram))[0]


def _partial(function: Any, shift: Vector, i: int) -> tuple[Any, Any]:
    def of_one(value: Array) -> Any:
        return function([*shift[:i], value, *shift[i + 1 :]])

    return push(of_one, shift[i], jnp.ones_like(shift[i]))


def _finite(matrix: Matrix) -> Matrix:
    """An infinite slope, as of a root at zero, leaves its observation where it is."""
    return [[jnp.where(abs(own) < jnp.inf, own, 0) for own in row] for row in matrix]
