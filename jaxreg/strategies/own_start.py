"""Fits from a model's own starts, reported in its canonical form."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg.core.numerics import choose, every
from jaxreg.core.problem import PerDataset, Problem, Solution
from jaxreg.core.status import Status
from jaxreg.engine.matrix_free import MatrixFree
from jaxreg.engine.model import Model
from jaxreg.engine.observations import Observations
from jaxreg.engine.traced import find_traced, finish_traced
from jaxreg.runtime.host import capped, solve_on_host, tiling_of
from jaxreg.runtime.passes import pass_over, pass_tiling, put
from jaxreg.tracing.compiled import jit
from jaxreg.tracing.lanes import over_lanes, run_lanes
from jaxreg.tracing.program import Program

_BRIEF_STEPS = 40
# Dispersions by which a runaway must beat an optimum: more than one stray point gives.
_CLEARLY = 8.0


class Offer(NamedTuple):
    """Both work on a vector of all the model's parameters."""

    start: Program | None  # (known and bounds, y, weights, *x leaves) -> a row for each start
    canonical: Program | None


def own_starts(problem: Problem, offer: Offer, count: int, *, is_batch: bool) -> list[Problem]:
    """The problem from each of the starts that its model offers."""
    if offer.start is None:
        return [problem]
    tiling = pass_tiling(problem, is_batch=is_batch)
    starts = pass_over(_proposed, problem, count, tiling, np.ones(count, bool), offer.start)
    return [problem.started_at(starts[:, i]) for i in range(starts.shape[1])]


@np.errstate(all="ignore")
def best_of(
    problems: list[Problem], count: int, *, is_batch: bool, on_done: Callable[[int], Any]
) -> Solution:
    """Each start gets a brief try, and the best of them is seen through."""
    if len(problems) == 1:
        return solve_on_host(problems[0], count, is_batch=is_batch, on_done=on_done)
    starts = np.stack([problem.starts(count) for problem in problems])
    losses = np.full(starts.shape[:2], np.nan)  # which stays where a model repeats itself
    best: Any = None
    for i, problem in enumerate(problems):
        on_done(count // (len(problems) + 1))
        if not len(rows := np.flatnonzero((starts[i] != starts[:i]).any(2).all(0))):
            continue
        brief = capped(problem if len(rows) == count else problem.subset(rows), _BRIEF_STEPS)
        found = solve_on_host(brief, len(rows), is_batch=is_batch, settles=False)
        losses[i, rows] = np.where(np.isnan(found.loss), np.inf, found.loss)
        best = found if best is None else _bettered(best, rows, found, np.inf)

    # Those that promise more than the best verified optimum, lowest first, until one holds.
    is_open = np.ones(count, bool)
    for turn, places in enumerate(losses.argsort(0)):
        promise = losses[places, np.arange(count)]
        is_beaten = promise < best.loss - 1e-4 * _dispersion(best)
        is_open &= (is_beaten | (best.status != Status.CONVERGED)) & ~np.isnan(promise)
        if not len(rows := np.flatnonzero(is_open)):
            break
        again = problems[0].started_at(starts[places, np.arange(count)]).subset(rows)
        found = solve_on_host(again, len(rows), is_batch=is_batch)
        if turn == 0:  # a brief try's verdict is none
            is_void = best.status[rows] != Status.CONVERGED
            put(best, rows[is_void], _rows(found, is_void))
        best = _bettered(best, rows, found, _CLEARLY)
    on_done(count - count // (len(problems) + 1) * len(problems))
    return best


def _bettered(best: Solution, rows: np.ndarray, found: Solution, doubt: float) -> Solution:
    is_better = _score(found, doubt) < _score(best, doubt)[rows]
    put(best, rows[is_better], _rows(found, is_better))
    return best


def canonical_params(problem: Problem, offer: Offer, params: np.ndarray, is_batch: bool) -> Any:
    if offer.canonical is None:
        return params
    # The form does not depend on the data, which need not be read again.
    data = problem.data._replace(x=(), sigma=None, weights=None, clusters=None, x_sigma=None)
    nothing = np.empty((len(params), 0), params.dtype)
    bare = replace(problem, data=data._replace(y=PerDataset(nothing.__getitem__)))
    tiling = tiling_of(bare, is_batch=is_batch, quick=True)._replace(tiles=8 if is_batch else 1)
    return pass_over(_canonical, bare, len(params), tiling, params, offer.canonical)


def in_canonical_form(
    problem: Problem, offer: Offer, solution: Solution, *, is_batch: bool
) -> Solution:
    """Fits that end in another form are made again from the canonical one, for its errors."""
    params = canonical_params(problem, offer, solution.params, is_batch)
    rows = np.flatnonzero((params != solution.params).any(1) & (solution.status == 0))
    if not len(rows):
        return solution
    found = solve_on_host(problem.started_at(params).subset(rows), len(rows), is_batch=is_batch)
    found = found._replace(steps=found.steps + solution.steps[rows])
    is_done = found.status == Status.CONVERGED
    put(solution, rows[is_done], _rows(found, is_done))
    return solution


@jit()
def solve_traced(problem: Problem, offer: Offer) -> Solution:
    """All of the above under the user's own `jit`, `vmap` or `grad`."""
    problem = problem.map_data(lambda a: jnp.moveaxis(a, 0, -1))
    still, offer = jax.tree.map(lax.stop_gradient, (problem, offer))
    if offer.start is None:
        verdict = find_traced(still)
    else:

        def from_start(start: Array) -> Any:
            verdict = find_traced(replace(still, data=still.data._replace(start=start)))
            objective = MatrixFree(still)
            here = objective.at(verdict.params)
            doubt = _CLEARLY * objective.dispersion(here) * (verdict.status != Status.CONVERGED)
            return verdict, jnp.nan_to_num(here.loss + doubt, nan=jnp.inf)

        verdicts, scores = lax.map(from_start, _proposed(still, None, offer.start))
        verdict = jax.tree.map(lambda a: a[0], verdicts)
        for i in range(1, len(scores)):
            verdict = choose(
                scores.argmin(0) == i, jax.tree.map(lambda a, i=i: a[i], verdicts), verdict
            )
    if offer.canonical is not None:
        verdict = verdict._replace(params=_canonical(still, verdict.params, offer.canonical))
    return finish_traced(problem, verdict)


def _proposed(tile: Problem, is_wanted: Array | None, program: Program) -> Array:
    """(starts, estimated parameters, lanes)."""
    data, loss = tile.data, tile.structure.loss.value
    seen = Observations(replace(tile, data=data._replace(noise_cov=None)))
    weights = seen.weighted(jnp.ones_like(seen.y), 2)
    y = seen.y
    if seen.root_weights is not None:
        weights /= jnp.maximum(weights.max(0), jnp.finfo(y.dtype).tiny)
    if np.isfinite(loss.edges).any():  # least squares could take the mean past an edge
        y += ((weights * y).sum(0) / weights.sum(0) - y) / 4
    y, weights = (jnp.where(seen.is_used, a, 0).reshape(data.y.shape) for a in (y, weights))
    given = _flat(tile, data.start)
    sides = (data.start,) * 2 if data.lower is None else (data.lower, data.upper)
    known = jnp.stack(jnp.broadcast_arrays(given, *(_flat(tile, side) for side in sides)))
    known = known[:, : program.jaxpr.invars[0].aval.shape[1]]

    def run(weights: Array) -> Array:
        (found,) = over_lanes(program, known, y, weights, *seen.x)
        return jnp.broadcast_to(found, (*found.shape[:-1], y.shape[-1]))

    if is_wanted is None or any(a.shape[-1] > 1 for a in seen.x) or y.shape[-1] == 1:
        found = run(weights)
    else:  # what depends on x and the weights alone is then worked out once for the tile
        counts = is_wanted & seen.is_used.any(0)
        usual = lax.dynamic_index_in_dim(weights, counts.argmax(), -1)
        is_alike = ((weights == usual) | ~counts).all()
        found = lax.cond(is_alike, lambda: run(usual), lambda: run(weights))
    starts = jnp.stack([_estimated(tile, own, given) for own in found])
    starts = jnp.where(jnp.isfinite(starts), starts, data.start)
    return starts if data.lower is None else jnp.clip(starts, data.lower, data.upper)


def _canonical(tile: Problem, params: Array, program: Program) -> Array:
    """The canonical form, where `fixed` and `bounds` allow it."""
    given, data = _flat(tile, params), tile.data
    (found,) = run_lanes(program, given[: program.jaxpr.invars[0].aval.shape[0]])
    moved = _estimated(tile, found, given)
    is_allowed = every(_flat(tile, moved)[: len(found)] == found)
    if data.lower is not None:
        is_allowed &= every((data.lower <= moved) & (moved <= data.upper))
    return jnp.where(is_allowed, moved, params)


def _flat(tile: Problem, params: Array) -> Array:
    fixed = tile.data.fixed
    lanes = max(params.shape[-1], 1 if fixed is None else fixed.shape[-1])
    return Model(tile, ()).flat(jnp.broadcast_to(params, (len(params), lanes)))


def _estimated(tile: Problem, model_params: Array, flat: Array) -> Array:
    """The estimated entries of `flat`, with `model_params` in place of the model's."""
    rest = flat[len(model_params) :]
    lanes = max(model_params.shape[-1], flat.shape[-1])
    whole = jnp.vstack([jnp.broadcast_to(a, (len(a), lanes)) for a in (model_params, rest)])
    order = tile.structure.order
    return whole if order is None else whole[np.argsort(order.value)[: len(tile.data.start)]]


def _dispersion(solution: Solution) -> np.ndarray:
    return solution.misfit / np.maximum(solution.n_obs - solution.params.shape[1], 1)


def _score(solution: Solution, doubt: float) -> np.ndarray:
    """The loss, and so many dispersions more where no optimum was verified."""
    with np.errstate(all="ignore"):
        other = np.nan_to_num(
            solution.loss + doubt * _dispersion(solution), nan=np.inf, posinf=np.inf
        )
    return np.where(solution.status == Status.CONVERGED, solution.loss, other)


def _rows(solution: Solution, rows: np.ndarray) -> Solution:
    return jax.tree.map(lambda a: a[rows], solution)
