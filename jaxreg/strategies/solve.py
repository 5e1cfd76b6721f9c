"""The strategies that a request's options call for, in their order."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.core.linear import LinearModel
from jaxreg.core.problem import PerDataset, Problem, Solution
from jaxreg.core.status import Status
from jaxreg.runtime.passes import joined
from jaxreg.runtime.routes import solve_problem
from jaxreg.strategies.own_start import (
    Offer,
    best_of,
    canonical_params,
    in_canonical_form,
    own_starts,
)
from jaxreg.strategies.shared import solve_shared

_SHARED_TRIES = 9


class Part(NamedTuple):
    """Datasets of one length, which one compilation solves."""

    problem: Problem
    datasets: np.ndarray | None  # None for all of them
    size: int
    offer: Offer


class Found(NamedTuple):
    solution: Solution
    rival: Any = None


def solve_apart(
    part: Part,
    direct: LinearModel | None,
    starts: Any,
    *,
    is_batch: bool,
    on_done: Callable[[int], Any],
) -> Found:
    """Fit each dataset on its own. `direct` is given where the problem can be solved directly."""
    problem, _, count, offer = part
    if direct is not None:
        return Found(solve_problem(problem, direct, count, is_batch=is_batch, on_done=on_done))
    problems = own_starts(problem, offer, count, is_batch=is_batch)
    if starts is None:
        solution = best_of(problems, count, is_batch=is_batch, on_done=on_done)
        return Found(in_canonical_form(problem, offer, solution, is_batch=is_batch))
    from jaxreg.strategies.search import search

    problem = _at_best(problems, count, is_batch)
    wanted = None if starts == "auto" else starts
    solution, rival = search(problem, count, wanted, is_batch=is_batch, on_done=on_done)
    if offer.canonical is not None:  # which leaves nothing to say of a symmetry
        rival = rival._replace(params=canonical_params(problem, offer, rival.params, is_batch))
        for figure in jax.tree.leaves(rival[:2]):
            figure[rival.is_same_curve] = np.nan
    return Found(in_canonical_form(problem, offer, solution, is_batch=is_batch), rival)


def solve_jointly(parts: Sequence[Part], is_shared: np.ndarray, starts: Any) -> Found:
    """One fit to the datasets of all the parts, end to end."""
    sizes, problems = [part.size for part in parts], []
    for part in parts:
        problem = _at_best(
            own_starts(part.problem, part.offer, part.size, is_batch=True), part.size, True
        )
        if starts is not None:  # where the datasets go on their own is where to look
            alone = solve_apart(part, None, starts, is_batch=True, on_done=lambda _: None).solution
            problem = _restarted(problem, alone.params, alone.status)
        problems.append(problem)
    tries = 1 if starts is None else _SHARED_TRIES
    solution = solve_shared(problems, sizes, is_shared, tries=tries)

    ends = np.split(solution.params, np.cumsum(sizes)[:-1])
    pairs = zip(parts, ends, strict=True)
    params = joined([canonical_params(own.problem, own.offer, end, True) for own, end in pairs])
    is_usable = solution.status == Status.CONVERGED
    if np.ptp(params[is_usable][:, is_shared], axis=0).any() if is_usable.any() else True:
        # Where the datasets' forms disagree on a shared parameter, it stays as it is.
        is_usable &= (params == solution.params)[:, is_shared].all(1)
    params = np.where(is_usable[:, None], params, solution.params)
    if (params == solution.params)[is_usable].all():
        return Found(solution)
    params[:, is_shared] = params[is_usable.argmax(), is_shared]
    starts = np.split(params, np.cumsum(sizes)[:-1])
    return Found(solve_shared(list(map(Problem.started_at, problems, starts)), sizes, is_shared))


def _restarted(problem: Problem, params: np.ndarray, status: np.ndarray) -> Problem:
    first = problem.data.start
    first = first.take(slice(None)) if isinstance(first, PerDataset) else first
    return problem.started_at(np.where((status == Status.CONVERGED)[:, None], params, first))


def _at_best(problems: list[Problem], count: int, is_batch: bool) -> Problem:
    """One problem, started where the best of several fits ended."""
    if len(problems) == 1:
        return problems[0]
    found = best_of(problems, count, is_batch=is_batch, on_done=lambda _: None)
    return _restarted(problems[0], found.params, found.status)
