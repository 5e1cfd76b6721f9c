"""What a doubtful stop really is: an optimum, a saddle, a plateau, or a slope without end.

The Hessian suggests directions, and the loss itself, probed along them, decides.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg.core.numerics import apply, inverse_or_zero, norm, total
from jaxreg.core.protocols import Quadratic
from jaxreg.core.status import Status
from jaxreg.engine.linalg import diagonal, eigen, orthogonalize, triangle
from jaxreg.engine.loop import NEAR, Outcome, is_near
from jaxreg.engine.model import axes_like
from jaxreg.engine.objective import Objective
from jaxreg.engine.orthogonal import Orthogonal

# Multiples of a direction at which the loss is probed; then come one standard error each way.
_LADDER = np.array([-1, -0.9, -0.5, -0.1, -0.01, 0.01, 0.1, 1, 10, 30])
_WEAK = 1e-6  # a scaled curvature below this is a flat direction


class Findings(NamedTuple):
    status: Array
    is_inert: Array  # parameters whose columns are mere rounding
    can_escape: Array
    escape: Array  # a point of lower loss


def is_faint(objective: Objective, here: Quadratic) -> Array:
    """Parameters that could be doubled, or sent back to the start, with no visible effect."""
    size = jnp.maximum(abs(here.params), abs(here.params - objective.start))
    return here.scale * size <= objective.eps**0.75 * jnp.sqrt(objective.y_squared)


def is_out_of_range(objective: Objective, here: Quadratic) -> Array:
    """Parameters so large that they still matter, though their columns' squares underflow."""
    least = float(jnp.finfo(objective.dtype).tiny) ** 0.5 / objective.eps**0.2
    matters = abs(here.params) * least > objective.eps**0.5 * jnp.sqrt(objective.y_squared)
    return (here.scale < least) & matters & (objective.y_squared > 0)


def allowed_distance(objective: Objective, reason: Array) -> Array:
    """How many standard errors from an optimum a lane may be, given why it stopped."""
    tol = objective.problem.limits.tol
    return jnp.where(
        reason == Status.MAX_ITER, jnp.where(tol > 0, tol, NEAR), 3 * jnp.maximum(tol, NEAR)
    )


def examine(objective: Orthogonal, outcome: Outcome) -> Findings:
    here, progress, reason = outcome
    size = len(here.params)
    _, inspection = objective.inspect(here, jnp.array(True))
    directions, newton_decrement = _directions(objective, here)
    blur = objective.resolution(here) * jnp.sqrt(objective.eps) + objective.rounding(here)
    visible = 1e4 * blur
    level = NEAR**2 * objective.dispersion(here) + objective.resolution(here) + visible
    unit_rise = jnp.maximum(objective.dispersion(here), 1e3 * level)
    points, rises = _probe(objective, here, directions, unit_rise)

    is_stationary = is_near(
        objective, here, inspection.decrement, allowed_distance(objective, reason)
    )
    # Where the Jacobian vanishes at the optimum, only the Hessian can tell that it is one.
    is_stalled = reason != Status.MAX_ITER
    is_excused = is_near(objective, here, newton_decrement, allowed_distance(objective, reason))
    is_excused |= is_stalled & _is_at_noise_floor(objective, here, inspection.decrement)

    is_endless = _levels_off(rises, level) & _is_open(objective, directions).all(1)
    has_moved = jnp.vstack([here.params != objective.start, jnp.ones((2, objective.lanes), bool)])
    runs_off = (is_endless[: size + 2] & has_moved).any(0)
    has_lost_rank = inspection.rank < progress.peak_rank - total(1.0 * ~here.is_free)
    runs_off |= (~is_stationary | has_lost_rank) & _has_run_away(objective, here)

    if objective.loss_rule.saturates and np.isfinite(objective.loss_rule.edges).any():
        runs_off |= _is_separated(objective, here)

    is_parabola = (
        (rises[:size, -2:] > 0.05 * unit_rise) & (rises[:size, -2:] < 5 * unit_rise)
    ).all(1)
    is_inert = is_faint(objective, here) & ~is_parabola
    is_deaf = (is_inert & ~objective.is_on_bound(here.params)).all(0) & (here.misfit > visible)

    failure = jnp.where(is_stalled, Status.STALLED, Status.MAX_ITER)
    # Far along a redundant direction, rounding alone can lower the loss.
    noise = objective.eps * jnp.sqrt(((points * here.scale) ** 2).sum(2) * here.misfit)
    flat_rises = jnp.nan_to_num(rises + 16 * noise, nan=jnp.inf).reshape(-1, objective.lanes)
    tol = objective.problem.limits.tol
    can_escape = flat_rises.min(0) < -10 * (level + tol**2 * objective.dispersion(here))
    status = jnp.where(
        (is_stationary | is_excused) & ~can_escape & ~is_deaf, Status.CONVERGED, failure
    )
    lowest = flat_rises.argmin(0)[None, None]
    escape = jnp.take_along_axis(points.reshape(-1, *here.params.shape), lowest, 0)[0]
    status = jnp.where(runs_off, Status.UNBOUNDED, status)
    if np.isfinite(objective.loss_rule.edges).any() and not objective.loss_rule.saturates:
        is_walled = ~jnp.isfinite(rises[:size, np.flatnonzero(abs(_LADDER) == 0.01)]).all((0, 1))
        status = jnp.where(is_walled & (status != Status.CONVERGED), Status.NOT_FINITE, status)

    is_lost = (status == Status.CONVERGED) & is_out_of_range(objective, here).any(0)
    status = jnp.where(is_lost, Status.NOT_FINITE, status)

    # Damping cannot fall through steps that rounding hides, as in a line through timestamps.
    whole_step = objective.clip(here.params + inspection.step)
    surprise = abs(objective.loss(whole_step) - here.loss + inspection.decrement / 2)
    can_leap = ~is_stationary & (surprise < objective.resolution(here) + inspection.decrement / 50)
    can_leap &= status != Status.CONVERGED
    escape, can_escape = jnp.where(can_leap, whole_step, escape), can_escape | can_leap
    # Probes get a fit off a saddle, but do not stand in for a first-order optimizer that fails.
    may_escape = is_stationary | (objective.problem.structure.optimizer.value.curvature != "none")
    return Findings(
        status.astype(jnp.int32), is_inert, can_escape & is_stalled & may_escape, escape
    )


def _directions(objective: Objective, here: Quadratic) -> tuple[Array, Array]:
    """Directions to probe, each at a natural length, and the decrement by the full Hessian.

    First come the axes, the flat part of the way travelled and all of it, each pointing onward.
    """
    travelled = here.params - objective.start
    axes = axes_like(here.params)
    hessian = jnp.nan_to_num(objective.hessian(here, axes), posinf=0, neginf=0)
    scale = jnp.maximum(here.scale, jnp.sqrt(abs(diagonal(hessian))))
    unit = jnp.where(here.is_free, inverse_or_zero(scale), 0)
    values, vectors = eigen(hessian * unit * unit[:, None])
    slopes = apply(vectors, here.gradient * unit)
    newton = -slopes / jnp.maximum(abs(values), objective.eps)

    def combined(shares: Array) -> Array:
        return total(vectors * shares[:, None]) * unit

    flat_way = combined(jnp.where(abs(values) < _WEAK, apply(vectors, travelled * scale), 0))
    reach = jnp.sqrt(here.misfit)
    fallback = jnp.where(here.params != 0, -here.params, 1)
    onward = jnp.where(travelled != 0, travelled, fallback)
    # A saddle of third order, such as a product of three zeros, needs all to move at once.
    together = jnp.where(scale == 0, onward, 0)
    extras = jnp.stack([flat_way, travelled, combined(newton), together])
    directions = jnp.vstack([axes * onward, extras, vectors * unit * reach])
    return directions, -total(slopes * newton)


def _probe(
    objective: Objective, here: Quadratic, directions: Array, unit_rise: Array
) -> tuple[Array, Array]:
    """The points (direction, rung, parameter, lane) and the rise in loss at each."""

    def along(direction: Array) -> tuple[Array, Array]:
        curvature = objective.curvature_along(here, direction)
        error = jnp.sqrt(unit_rise) * inverse_or_zero(jnp.sqrt(curvature))
        ladder = jnp.asarray(_LADDER, objective.dtype)[:, None] * jnp.ones_like(error)
        rungs = jnp.vstack([ladder, -error, error])
        points = objective.clip(here.params + rungs[:, None] * direction)
        return points, lax.map(objective.loss, points) - here.loss

    return lax.map(along, directions)


def _levels_off(rises: Array, level: Array) -> Array:
    """The directions in which the loss has been falling, and falls on ever more slowly."""
    ladder = rises[:, : len(_LADDER)]
    has_fallen = ~(ladder[:, _LADDER < 0] <= 10 * level).all(1)
    never_rises = (ladder[:, _LADDER > 0] <= level).all(1) & (rises[:, -1] <= level)
    near, middle, far = jnp.unstack(ladder[:, -3:], axis=1)
    # A fit that has merely not arrived falls in proportion to the way, or turns up again.
    return has_fallen & never_rises & (far >= 6 * (near - level)) & (far <= middle + 2 * level)


def _is_open(objective: Objective, directions: Array) -> Array:
    """Which components of the directions never meet a bound."""
    data = objective.problem.data
    if data.lower is None:
        return jnp.ones(directions.shape, bool)
    return (directions == 0) | jnp.isinf(jnp.where(directions > 0, data.upper, data.lower))


def _has_run_away(objective: Orthogonal, here: Quadratic) -> Array:
    """Whether a loose parameter has grown until others must cancel it, or it no longer matters.

    That is a curved valley to infinity, which no straight probe can follow.
    """
    basis, is_kept = objective.basis(here, here.is_free)
    inflation = norm(jnp.swapaxes(basis, 0, 1)) * here.scale
    is_loose = (inflation > 1e3) | ~is_kept.all(0)
    has_grown = abs(here.params) > 10 * abs(objective.start)
    dwarfs = abs(here.params) * here.scale > 100 * jnp.sqrt(objective.y_squared)
    has_faded = here.scale < 1e-6 * objective.at(objective.start).scale
    has_faded &= ~is_faint(objective, here)
    return (is_loose & has_grown & (dwarfs | has_faded) & _is_open(objective, here.params)).any(0)


def _is_separated(objective: Orthogonal, here: Quadratic) -> Array:
    """Whether some parameter is held only by observations that are met at the edge of y's range."""
    seen, (low, high) = objective.observations, objective.loss_rule.edges
    value, _, _ = objective.derivatives(objective.model(here.params), here.params)
    is_met = ((seen.y == low) | (seen.y == high)) & (value < 1e-5) & (not objective.loss_rule.firth)
    jacobian = jnp.pad(objective.model.jacobian(here.params), ((0, 0), (0, 1), (0, 0)))
    is_free = ~objective.is_on_bound(here.params)

    def kept_by(rows: Array) -> Array:
        columns = triangle(jnp.where(rows[:, None], jacobian, 0))
        return orthogonalize(columns, is_free, objective.rank_tolerance).is_kept

    is_lost = kept_by(seen.is_used) & ~kept_by(seen.is_used & ~is_met)
    return (is_lost & _is_open(objective, here.params - objective.start)).any(0)


def _is_at_noise_floor(objective: Objective, here: Quadratic, decrement: Array) -> Array:
    """Whether a stall is what a model with noise of its own, such as an ODE solver's, gives."""
    dispersion = objective.dispersion(here)
    is_negligible = decrement <= 1e-12 * objective.y_squared
    return (decrement <= 1e-3 * dispersion) | (
        is_negligible & (decrement <= 4 * len(here.params) * dispersion)
    )
