"""Which solver takes which datasets of a problem: the direct one or the engine."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxreg.core.linear import LinearModel
from jaxreg.core.precision import precision
from jaxreg.core.problem import PerDataset, Problem, Role, Solution
from jaxreg.core.protocols import Loss
from jaxreg.core.status import Status
from jaxreg.direct.dataset import Dataset
from jaxreg.direct.solve import is_unusable, solve
from jaxreg.losses.box_cox import BoxCox
from jaxreg.runtime.host import solve_on_host
from jaxreg.runtime.passes import put

_FEW = 64  # so many datasets are solved one by one before the engine could compile
_FEW_IF_INTRICATE = 1000  # it compiles longer for Firth's penalty or a loss's own parameters
_LARGE_DESIGN = 2**16
_MANY_COLUMNS = 32
_SHARED_VALUES = 2**18

Pieces = Iterator[tuple[np.ndarray, Solution]]


def goes_one_by_one(loss: Loss, count: int, observations: int, parameters: int) -> bool:
    """Whether a problem that can be solved directly is better off that way than in lanes."""
    is_large = parameters > _MANY_COLUMNS or observations * parameters > _LARGE_DESIGN
    few = _FEW_IF_INTRICATE if loss.firth or loss.initial_params() else _FEW
    return count <= few or is_large or isinstance(loss, BoxCox)


def solve_problem(
    problem: Problem,
    model: LinearModel | None,
    count: int,
    *,
    is_batch: bool,
    on_done: Callable[[int], Any],
) -> Solution:
    """`model` is given where the problem can be solved directly."""
    if model is None:
        return solve_on_host(problem, count, is_batch=is_batch, on_done=on_done)
    is_left = np.ones(count, bool)
    solution: Any = None

    def store(pieces: Iterable[tuple[np.ndarray, Solution]]) -> None:
        nonlocal solution
        for rows, part in pieces:
            if solution is None:
                solution = jax.tree.map(lambda a: np.empty((count, *a.shape[1:]), a.dtype), part)
            put(solution, rows, part)
            on_done(len(rows))
            is_left[rows] = False

    data, loss = problem.take(slice(0, 1)).data, problem.structure.loss.value
    if count > 1 and loss.is_least_squares and shares_design(problem):
        store(_together(problem, model, count, data.y.size))
    rows = np.flatnonzero(is_left)
    if not goes_one_by_one(loss, len(rows), data.y.size, data.start.size):
        own = problem if len(rows) == count else problem.subset(rows)
        found = solve_on_host(own, len(rows), is_batch=True, on_done=on_done)
        # What lanes leave undecided gets the centring and the refinement of the direct solver.
        is_open = np.isin(found.status, (Status.MAX_ITER, Status.STALLED, Status.NOT_FINITE))
        if model.is_power_series and found.errors is not None:
            is_open |= (found.errors.roles == Role.REDUNDANT).any(1) & (
                found.status == Status.CONVERGED
            )
        if len(rows) == count and not is_open.any():
            return found
        on_done(-len(rows))
        store([(rows[~is_open], jax.tree.map(lambda a: a[~is_open], found))])
    with precision(np.float64):
        for row in np.flatnonzero(is_left):
            store([(row[None], solve(Dataset(problem, model, slice(row, row + 1))))])
    return solution


def shares_design(problem: Problem) -> bool:
    return not any(
        isinstance(a, PerDataset) for a in jax.tree.leaves(problem.data._replace(y=None))
    )


def _together(problem: Problem, model: LinearModel, count: int, observations: int) -> Pieces:
    """Least squares on one factorization, for the datasets that lack only the usual rows."""
    parameters = problem.data.start.size
    is_plain = problem.structure.covariance in (None, "quasi")
    values = max(observations * (1 if is_plain else parameters), parameters**2)
    step = max(16, math.ceil(_SHARED_VALUES / values))
    for first in range(0, count, step):
        rows = np.arange(first, min(first + step, count))
        y = problem.data.y.take(slice(first, first + len(rows))).reshape(len(rows), -1)
        is_missing = np.isnan(y)
        is_usual = ~is_unusable(y, problem.structure.loss.value)
        if is_missing.any():
            is_empty = is_missing.all(1)
            if is_empty.any():
                yield rows[is_empty], solve(Dataset(problem, model, rows[is_empty]))
            usual = 2 * is_missing[~is_empty].sum(0) > (~is_empty).sum()
            is_usual &= ~is_empty & (is_missing == usual).all(1)
        if is_usual.any():
            own = slice(first, first + len(rows)) if is_usual.all() else rows[is_usual]
            yield rows[is_usual], solve(Dataset(problem, model, own))
