"""The point of a curve nearest to each observation, for all observations at once.

Everything is in standard deviations. A shift is a move from the observed x, and its first axis
runs over the coordinates of x; that of residuals, over those of y.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg.core.numerics import choose
from jaxreg.engine.entries import Root, cholesky, dot, identity_plus, largest, solved
from jaxreg.tracing.derivatives import push
from jaxreg.tracing.staging import staged

_MOST_STEPS = 50
_REACH = 4.0  # of a first step, and of the search for other feet

Residuals = Callable[[Array], Array]


class Curve(NamedTuple):
    residuals: Residuals
    tol: Array
    grain: Array  # the rounding of x

    def is_long(self, step: Array, shift: Array) -> Array:
        return largest(abs(step) - self.tol * (1 + abs(shift)) - self.grain) > 0


class Foot(NamedTuple):
    shift: Array
    is_smooth: Array  # false at a corner or an edge of the curve, where no tangent touches it


class Tangent(NamedTuple):
    residuals: Array
    slopes: Array  # by coordinate of x, then of y


def nearest(curve: Curve, zeros: Array) -> Foot:
    """Where the curve turns within reach, as at a peak, there is a foot on either side.

    Only the nearest makes the distance a continuous function of the parameters.
    """

    def search(state: Any) -> Any:
        turn, best, least, way, is_bent = state
        foot, cost = _descend(curve, jnp.where(turn == 1, -way, way))
        is_nearer = (turn == 0) | (is_bent & (cost < least - 1e-9))
        best, least = choose(is_nearer, (foot, cost), (best, least))
        way, is_bent = lax.cond(
            turn == 0,
            lambda: staged(functools.partial(_lookout, curve), best.shift, least),
            lambda: (way, is_bent),
        )
        return turn + 1, best, least, way, is_bent

    everywhere = zeros[0] == 0
    first = 0, Foot(zeros, everywhere), zeros[0], zeros, everywhere
    return lax.while_loop(lambda state: (state[0] < 3) & state[-1].any(), search, first)[1]


def _lookout(curve: Curve, shift: Array, cost: Array) -> tuple[Array, Array]:
    """A shift as long as any nearer foot's, and whether the curve turns within it."""
    squares, reach = dot(shift, shift), jnp.minimum(cost * lax.rsqrt(cost + 1e-9), _REACH)
    stretch = reach * lax.rsqrt(jnp.where(squares > 0, squares, len(shift)))
    way = stretch * jnp.where(squares > 0, shift, 1)
    behind, middle, ahead = map(curve.residuals, (-way, jnp.zeros_like(way), way))
    bend, rise = behind - 2 * middle + ahead, ahead - behind
    return way, dot(bend, bend) > 0.05 * (dot(rise, rise) + reach**2) + 1e-6


def _descend(curve: Curve, start: Array) -> tuple[Foot, Array]:
    """Newton's method, in which each observation shortens its own steps."""
    slack = 1 + float(jnp.finfo(start.dtype).eps) ** 0.5

    def advance(state: Any) -> Any:
        count, best, step, share, _ = state
        trial = best[0] + share * step
        tangent, bends = expansion(curve.residuals, trial)
        cost = squared_distance(tangent.residuals, trial)
        newton = -solved(curvature_root(tangent, bends), gradient(tangent, trial))
        is_lower = cost <= best[1] * slack
        best, step = choose(is_lower, ((trial, cost), newton), (best, step))
        allowed = (_REACH + 2 * largest(abs(best[0]))) / largest(abs(step))
        share = jnp.where(is_lower, jnp.minimum(allowed, 1), share / 4)
        # A whole step squares its error, and a shortened one does not.
        left = jnp.where(is_lower, share, share / curve.tol)
        return count + 1, best, step, share, curve.is_long(left * step, best[0]).any()

    zeros = jnp.zeros_like(start)
    _, (shift, cost), step, *_ = lax.while_loop(
        lambda state: state[-1] & (state[0] < _MOST_STEPS),
        functools.partial(staged, advance),
        (0, (start, zeros[0] + jnp.inf), zeros, zeros[0] + 1, True),
    )
    is_smooth = ~curve.is_long(step, shift)
    return Foot(shift + jnp.where(is_smooth & (step == step), step, 0), is_smooth), cost


def with_derivative(residuals: Residuals, shift: Array) -> Array:
    """A foot after a Newton step of length zero, which gives it its implicit derivative."""
    tangent, bends = expansion(residuals, shift)
    root, force = curvature_root(*lax.stop_gradient((tangent, bends))), gradient(tangent, shift)
    return shift - solved(root, force - lax.stop_gradient(force))


def tangent_of(residuals: Residuals, shift: Array) -> Tangent:
    values, slopes = _partials(residuals, shift)
    return Tangent(values, _finite(slopes))


def expansion(residuals: Residuals, shift: Array) -> tuple[Tangent, Array]:
    """The tangent, and what the curve's bending adds to the Hessian of the distance."""
    tangent, changes = _partials(functools.partial(tangent_of, residuals), shift)
    bends = dot(jnp.moveaxis(changes.slopes, 2, 0), tangent.residuals[:, None, None])
    return tangent, _finite(bends)


def squared_distance(residuals: Array, shift: Array) -> Array:
    return dot(residuals, residuals) + dot(shift, shift)


def gradient(tangent: Tangent, shift: Array) -> Array:
    return shift + dot(jnp.swapaxes(tangent.slopes, 0, 1), tangent.residuals[:, None])


def curvature_root(tangent: Tangent, bends: Array) -> Root:
    """Of the Hessian; where that is not clearly positive, of Gauss-Newton's matrix."""
    gram = identity_plus(tangent.slopes)
    return cholesky(jnp.where(cholesky(gram + bends)[1], gram + bends, gram))[0]


def _partials(function: Callable[[Array], Any], shift: Array) -> tuple[Any, Any]:
    """The value, and its derivatives with the coordinates of x on a new first axis."""
    if len(shift) == 1:
        value, slope = push(function, shift, jnp.ones_like(shift))
        return value, jax.tree.map(lambda a: a[None], slope)
    axes = jnp.eye(len(shift), dtype=shift.dtype).reshape(-1, len(shift), *[1] * (shift.ndim - 1))
    return jax.vmap(
        lambda axis: push(function, shift, jnp.broadcast_to(axis, shift.shape)), 0, (None, 0)
    )(axes)


def _finite(values: Array) -> Array:
    """An infinite slope, as of a root at zero, leaves its observation where it is."""
    return jnp.where(abs(values) < jnp.inf, values, 0)
