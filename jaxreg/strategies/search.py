"""The global search: explore many starts for each dataset, and finish the best few."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreg.core.problem import Problem, Solution
from jaxreg.core.status import Status
from jaxreg.runtime.host import solve_on_host
from jaxreg.strategies.exploration import Exploration, linear_parameters, rounds
from jaxreg.strategies.rivals import Rival, contest, no_rival
from jaxreg.strategies.trials import Trials

_BLOCK_VALUES = 2**22


def search(
    problem: Problem,
    count: int,
    starts: int | None,
    *,
    is_batch: bool,
    on_done: Callable[[int], Any],
) -> tuple[Solution, Rival]:
    """The best optimum of each dataset, and its rival. `starts` is None to stop by itself."""
    if starts == 1:
        solution = solve_on_host(problem, count, is_batch=is_batch, on_done=on_done)
        return solution, no_rival(solution)
    data = problem.take(slice(0, 1)).data
    step = max(_BLOCK_VALUES // (data.y.size + data.start.size * max(starts or 0, 2048)), 1)
    parts, is_linear = [], None
    for first in range(0, count, step):
        rows = np.arange(first, min(first + step, count))
        plain = solve_on_host(problem.subset(rows), len(rows), is_batch=is_batch)
        parts.append((plain, no_rival(plain)))
        own = np.flatnonzero(~np.isin(plain.status, (Status.BAD_DATA, Status.NO_DATA)))
        if len(own):
            usable, plain = problem.subset(rows[own]), jax.tree.map(lambda a: a[own], plain)
            with np.errstate(all="ignore"):  # most candidates are absurd
                trials = Trials(usable, len(own), is_batch=is_batch)
                is_linear = is_linear or linear_parameters(trials)
                exploration = Exploration(trials, is_linear)
                sizes = rounds(trials, starts, is_batch=is_batch)
                exploration.explore(sizes, may_stop=starts is None, is_batch=is_batch)
                found = contest(usable, trials, plain, exploration.finalists(), is_batch=is_batch)
            for whole, part in zip(*map(jax.tree.leaves, (parts[-1], found)), strict=True):
                whole[own] = part
        on_done(len(rows))
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
