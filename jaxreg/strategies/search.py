"""The global search: explore many starts for each dataset, and finish the best few."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreg.core.problem import Problem, Solution
from jaxreg.core.status import Status
from jaxreg.runtime.host import solve_on_host
from jaxreg.runtime.passes import joined, put
from jaxreg.strategies.exploration import MOST_CANDIDATES, Exploration
from jaxreg.strategies.finish import finish, solve_or_fail
from jaxreg.strategies.rivals import Rival, judge, no_rival
from jaxreg.strategies.trials import Trials

_BLOCK_VALUES = 2**21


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
    values = data.y.size + data.start.size * max(starts or 0, MOST_CANDIDATES)
    step, parts, form = max(_BLOCK_VALUES // values, 1), [], None
    for first in range(0, count, step):
        rows = np.arange(first, min(first + step, count))
        plain = solve_or_fail(problem.subset(rows), len(rows), is_batch=is_batch)
        parts.append((plain, no_rival(plain)))
        is_usable = ~np.isin(plain.status, (Status.BAD_DATA, Status.NO_DATA))
        if len(own := np.flatnonzero(is_usable)):
            usable, plain = problem.subset(rows[own]), jax.tree.map(lambda a, i=own: a[i], plain)
            with np.errstate(all="ignore"):  # many candidates are absurd
                trials = Trials(usable, len(own), is_batch=is_batch)
                form = form or trials.form()
                exploration = Exploration(trials, form)
                exploration.explore(starts, is_batch=is_batch)
                field = finish(usable, plain, *exploration.finalists(), is_batch=is_batch)
                put(parts[-1], own, judge(usable, trials, field))
        on_done(len(rows))
    return joined(parts)
