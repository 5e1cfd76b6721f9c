"""The compiled calls. Each takes a block of datasets and works through it tile by tile.

A tile is as many lanes as stay in cache. Blocks have a fixed size and the count of datasets is a
run-time value, so one compilation serves every batch. A problem's datasets are on the first axis,
as the user's are; everything else has them on the last, as the engine does.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg.core.numerics import choose
from jaxreg.core.problem import Problem, Progress, Solution
from jaxreg.engine.loop import begin
from jaxreg.engine.solve import Attempt, attempt, conclude, objective_for, settle
from jaxreg.tracing.compiled import jit
from jaxreg.tracing.staging import COMPILER_OPTIONS


class Tiling(NamedTuple):
    lanes: int
    tiles: int

    @property
    def block(self) -> int:
        return self.lanes * self.tiles


ONE_DATASET = Tiling(1, 1)


def tiling(observations: int, parameters: int, own: int, *, quick: bool) -> Tiling:
    """`own` counts the values of x and y that are one dataset's, which every step reads."""
    values = observations * (parameters + 2) + 4 * parameters**2  # live at once, in each lane
    if jax.default_backend() != "cpu":
        return Tiling(max(1, min(2**26 // values, 2**16 if quick else 2**10)), 1)
    if values > 2**17:
        return Tiling(1, 1)
    if not quick:
        return Tiling(24 if values <= 2**10 else 8, 4)
    # An odd number of vectors, since arrays a power of two apart evict each other from cache.
    most = min(2**20 // values, max(2**17 // max(own, 1), 24))
    lanes = next(lanes for lanes in (360, 120, 24, 8) if lanes <= most)
    return Tiling(lanes, math.ceil(2**21 / (lanes * values)))


class Restart(NamedTuple):
    """Where the thorough solve begins."""

    params: Any  # NaN for the problem's own start
    steps: Any
    peak_rank: Any


@jit(static_argnames=("lanes", "quick"), compiler_options=COMPILER_OPTIONS)
def attempt_block(
    problem: Problem,
    paused: Progress | None,
    resumes: Array,
    count: Array,
    most_running: Array,
    *,
    lanes: int,
    quick: bool,
) -> Attempt:
    def solve(tile: Problem, paused: Progress | None, is_wanted: Array) -> Attempt:
        objective = objective_for(tile, quick=quick)
        progress = begin(objective, objective.start)
        if paused is not None:
            progress = choose(resumes, paused, progress)
        return attempt(objective, progress, is_wanted, most_running)

    return over_tiles(solve, problem, paused, count, lanes)


@jit(static_argnames="quick")
def first_progress(problem: Problem, *, quick: bool) -> Progress:
    objective = objective_for(problem.map_data(lambda a: jnp.moveaxis(a, 0, -1)), quick=quick)
    return begin(objective, objective.start)


@jit(static_argnames="lanes", compiler_options=COMPILER_OPTIONS)
def settle_block(problem: Problem, restart: Restart, count: Array, *, lanes: int) -> Solution:
    def solve(tile: Problem, restart: Restart, is_wanted: Array) -> Solution:
        objective = objective_for(tile)
        params = jnp.where(jnp.isnan(restart.params), objective.start, restart.params)
        progress = begin(objective, params)._replace(
            steps=restart.steps, peak_rank=restart.peak_rank
        )
        return conclude(tile, settle(objective, progress, is_wanted))

    return over_tiles(solve, problem, restart, count, lanes)


def over_tiles(
    solve: Callable[..., Any], problem: Problem, extra: Any, count: Array, lanes: int
) -> Any:
    block = len(problem.data.y)

    def cut(first: Any) -> tuple[Problem, Any, Array]:
        def lanes_last(array: Array) -> Array:
            part = array if len(array) == 1 else lax.dynamic_slice_in_dim(array, first, lanes)
            return jnp.moveaxis(part, 0, -1)

        own = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, first, lanes, -1), extra)
        return problem.map_data(lanes_last), own, first + jnp.arange(lanes) < count

    if block == lanes:
        return solve(*cut(0))
    solve_tile = jax.jit(solve)  # traced once, for its shapes and for the loop
    shapes = solve_tile.eval_shape(*cut(jnp.int32(0)))

    def fill(tile: Array, outputs: Any) -> Any:
        first = tile * lanes
        return jax.tree.map(
            lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, first, -1),
            outputs,
            solve_tile(*cut(first)),
        )

    empty = jax.tree.map(lambda a: jnp.zeros((*a.shape[:-1], block), a.dtype), shapes)
    return lax.fori_loop(0, (count + lanes - 1) // lanes, fill, empty)
