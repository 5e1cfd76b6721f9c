"""The ordinary solves of a search, which give its statuses and errors."""

import contextlib
from typing import Any

import jax
import numpy as np

from jaxreg.core.problem import Problem, Solution
from jaxreg.core.status import Status
from jaxreg.runtime import tiles
from jaxreg.runtime.host import block_of, filled, solve_on_host, tiling_of
from jaxreg.runtime.passes import joined, put
from jaxreg.strategies.magnitudes import has_solver
from jaxreg.strategies.trials import SOLVER_ERRORS


def solve_or_fail(problem: Problem, count: int, *, is_batch: bool) -> Solution:
    """The ordinary solve, in which a start that makes the model's solver raise has only failed."""
    try:
        return solve_on_host(problem, count, is_batch=is_batch)
    except SOLVER_ERRORS:
        if not has_solver(problem.programs.model.jaxpr):
            raise
    if count > 1:
        halves = np.array_split(np.arange(count), 2)
        return joined([solve_or_fail(problem.subset(h), len(h), is_batch=is_batch) for h in halves])
    one = problem.take(np.arange(1))
    restart = tiles.Restart(one.data.start.T, np.zeros(1, np.int32), one.data.start[:, 0])
    shapes = tiles.settle_block.eval_shape(one, restart, np.int32(1), lanes=1)
    blank = jax.tree.map(
        lambda a: np.full((1, *a.shape[:-1]), np.nan if a.dtype.kind == "f" else 0, a.dtype), shapes
    )
    blank.status[:], blank.params[:] = Status.NOT_FINITE, one.data.start
    return blank


def finish(
    problem: Problem, plain: Solution, starts: np.ndarray, origins: np.ndarray, *, is_batch: bool
) -> Solution:
    """The field, (datasets, entries): `plain`, then the ordinary solve from each start.

    `plain` also stands in where a start is NaN.
    """
    field = jax.tree.map(lambda a: np.repeat(a[:, None], starts.shape[1] + 1, 1), plain)
    at = np.nonzero(~np.isnan(starts).any(2))
    if len(at[0]):
        copies = problem.subset(at[0])
        found = solve_or_fail(copies.started_at(starts[at]), len(at[0]), is_batch=is_batch)
        _mark_runaways(copies.started_at(origins[at].astype(starts.dtype)), found, is_batch)
        entries: Any = at[0], at[1] + 1
        put(field, entries, found)
    return field


def _mark_runaways(problem: Problem, found: Solution, is_batch: bool) -> None:
    """Judge loose optima as from their origins, the problem's starts.

    The engine knows a runaway by the way that it has come, and a finalist starts far along it.
    """
    if found.errors is None:
        return
    is_loose = (found.errors.stderr > 100 * abs(found.params)).any(1)
    loose = np.flatnonzero(is_loose & np.isin(found.status, (Status.CONVERGED, Status.STALLED)))
    tiling = tiling_of(problem, is_batch=is_batch, quick=False)
    errors = SOLVER_ERRORS if has_solver(problem.programs.model.jaxpr) else ()
    for first in range(0, len(loose), tiling.block):
        rows = loose[first : first + tiling.block]
        params = found.params[rows].T
        stop = params, found.steps[rows], np.full_like(params[0], len(params))
        restart = tiles.Restart(*(filled(array, tiling.block, -1) for array in stop))
        block = block_of(problem, rows, tiling.block)
        with contextlib.suppress(*errors):
            again = tiles.settle_block(block, restart, np.int32(len(rows)), lanes=tiling.lanes)
            runs_off = np.asarray(again.status)[: len(rows)] == Status.UNBOUNDED
            found.status[rows[runs_off]] = Status.UNBOUNDED
