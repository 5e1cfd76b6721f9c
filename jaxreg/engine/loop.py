"""The one iteration loop, which every optimizer and every kind of quadratic runs through."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg.core.numerics import choose, every, total
from jaxreg.core.problem import Progress
from jaxreg.core.protocols import Quadratic
from jaxreg.core.status import Status
from jaxreg.engine.objective import Inspection, Objective

RUNNING = -1  # a status that never leaves the engine's drivers
NEAR = 1e-3  # in standard errors: an optimum, when rounding or the steps allow no closer
_MOST_IDLE_STEPS = 48


class Outcome(NamedTuple):
    """Where the loop left each lane. `status` is its reason to stop, and not yet a verdict."""

    here: Quadratic
    progress: Progress
    status: Array


class _State(NamedTuple):
    passes: Array
    outcome: Outcome
    best_params: Any  # kept only for optimizers that may wander off again


def begin(objective: Objective, params: Array) -> Progress:
    optimizer = objective.problem.structure.optimizer.value
    zeros = jnp.zeros(objective.lanes, objective.dtype)
    count = jnp.zeros(objective.lanes, jnp.int32)
    return Progress(params, optimizer.init(objective, params), count, count, zeros + jnp.inf, zeros)


def is_near(objective: Objective, here: Quadratic, decrement: Array, tol: Any = NEAR) -> Array:
    return decrement <= tol**2 * objective.dispersion(here) + 16 * objective.rounding(here)


def has_settled(objective: Objective, here: Quadratic, step: Array, steps: Array) -> Array:
    """Whether each parameter's next step is small beside the way that it has come.

    A likelihood that flattens towards infinity, or a saddle that symmetry leads to, can be within
    a tolerance in standard errors, but does not pass this.
    """
    travelled = abs(here.params - objective.start)
    return every((abs(step) * steps < 0.03 * travelled) | ~here.is_free)


def minimize(
    objective: Objective, progress: Progress, is_wanted: Array, most_running: Any = 0
) -> Outcome:
    """Step the wanted lanes until at most `most_running` of them are still running."""
    wanders = objective.inspection_period > 1
    shapes = jax.eval_shape(objective.at, progress.params)
    blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
    status = jnp.where(objective.n_obs == 0, Status.NO_DATA, RUNNING)
    status = jnp.where(objective.is_bad | ~is_wanted, Status.BAD_DATA, status).astype(jnp.int32)
    outcome = Outcome(blank._replace(params=progress.params), progress, status)

    def goes_on(state: _State) -> Array:
        return (state.passes == 0) | ((state.outcome.status == RUNNING).sum() > most_running)

    def advance(state: _State) -> _State:
        outcome = objective.arranged(
            functools.partial(_step, objective), state.outcome, state.passes
        )
        best = state.best_params
        if wanders:
            is_best = outcome.progress.least_decrement < state.outcome.progress.least_decrement
            best = jnp.where(is_best, outcome.here.params, best)
        return _State(state.passes + 1, outcome, best)

    first = _State(jnp.int32(0), outcome, progress.params if wanders else None)
    _, outcome, best = lax.while_loop(goes_on, advance, first)
    params = outcome.here.params
    if wanders:
        has_best = jnp.isfinite(outcome.progress.least_decrement)
        params = jnp.where(has_best & (outcome.status != Status.CONVERGED), best, params)
    return outcome._replace(progress=outcome.progress._replace(params=params))


def _step(objective: Objective, outcome: Outcome, count: Array) -> Outcome:
    """Try one point. The first pass only evaluates the start, so that this is compiled once."""
    here, progress, status = outcome
    structure, limits = objective.problem.structure, objective.problem.limits
    optimizer = structure.optimizer.value
    is_first, is_running = count == 0, status == RUNNING
    is_stepping = is_running & ~is_first

    last, now = objective.for_step(count - 1), objective.for_step(count)
    proposal, state = optimizer.propose(last, here, progress.optimizer_state)
    trial = now.at(jnp.where(is_first, here.params, objective.clip(proposal)), here)
    # A tolerance that overflows would pass anything, so its parts must be finite too.
    sizes = total(trial.gradient + (trial.scale * trial.params) ** 2)
    is_finite = jnp.isfinite(4 * (trial.loss + trial.misfit) + 0 * sizes)
    gain = jnp.where(is_finite, _gain(objective, here, trial), -jnp.inf)
    accepts, state = optimizer.judge(now, here, trial, gain, state)
    moves = is_first | (is_stepping & accepts & is_finite)
    steps = progress.steps + is_stepping

    is_last = (steps >= limits.max_iter) & is_running
    is_due = (count % objective.inspection_period == 0) | is_last.any()
    here = choose(moves, trial, here)
    if structure.batch_size is None:
        here, inspection = objective.inspect(here, is_due)
    else:  # a minibatch says nothing of the optimum
        inspection = Inspection(here.gradient, here.loss + jnp.inf, progress.peak_rank)

    # Near the optimum, progress is a clearly smaller decrement; elsewhere, a step that gains.
    is_close = is_near(objective, here, inspection.decrement)
    improves = is_close & (inspection.decrement < 0.8 * progress.least_decrement) & is_running
    least = jnp.where(improves, inspection.decrement, progress.least_decrement)
    if objective.inspection_period == 1:
        least = jnp.where(is_close, least, jnp.inf)
    was_close = jnp.isfinite(least)
    advances = moves
    if objective.inspection_period == 1:
        # No progress is a gain that no error bar would show, or a crawl that could never arrive.
        advances &= gain > jnp.maximum(
            1e-9 * objective.dispersion(here), 1e-5 * inspection.decrement
        )
    is_idle = jnp.where(was_close, ~improves, ~advances)
    idle = jnp.where(
        is_stepping, jnp.where(is_idle, progress.idle_steps + 1, 0), progress.idle_steps
    )

    reason = jnp.where(is_last, Status.MAX_ITER, RUNNING)
    is_stuck = idle >= jnp.where(was_close, objective.patience, _MOST_IDLE_STEPS)
    reason = jnp.where(is_stuck, Status.STALLED, reason)
    if objective.inspection_period > 1:
        reason = jnp.where(is_stuck & ~is_finite, Status.NOT_FINITE, reason)
    reason = jnp.where(_has_arrived(objective, here, inspection, steps), Status.CONVERGED, reason)
    reason = jnp.where(is_first & ~is_finite, Status.NOT_FINITE, reason)
    progress = Progress(
        params=progress.params,
        optimizer_state=choose(is_stepping, state, progress.optimizer_state),
        steps=steps,
        idle_steps=idle,
        least_decrement=least,
        peak_rank=jnp.maximum(progress.peak_rank, inspection.rank),
    )
    return Outcome(here, progress, jnp.where(is_running, reason, status).astype(jnp.int32))


def _gain(objective: Objective, here: Quadratic, trial: Quadratic) -> Array:
    """The fall in loss. Below the loss's own rounding, the two gradients still resolve it."""
    direct = here.loss - trial.loss
    by_slopes = 0.5 * total((here.gradient + trial.gradient) * (here.params - trial.params))
    blur = objective.resolution(here) + 0.01 * NEAR**2 * objective.dispersion(here)
    return jnp.where(jnp.maximum(abs(direct), abs(by_slopes)) <= blur, by_slopes, direct)


def _has_arrived(
    objective: Objective, here: Quadratic, inspection: Inspection, steps: Array
) -> Array:
    tol = objective.problem.limits.tol
    is_within = inspection.decrement <= tol**2 * objective.dispersion(here)
    # Only the part of the rounding errors that lies along the Jacobian moves the estimate.
    share = jnp.minimum(len(here.params) / objective.n_obs, 1)
    is_at_floor = inspection.decrement <= share * objective.rounding(here)
    if objective.inspection_period == 1:  # with many observations, the parameters round first
        is_at_floor |= total((inspection.step * here.scale) ** 2) <= objective.rounding(here)
    return is_at_floor | (is_within & has_settled(objective, here, inspection.step, steps))
