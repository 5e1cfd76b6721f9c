"""The strategies that a request's options call for, in their order."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.core.linear import LinearModel
from jaxreg.core.problem import Problem, Solution
from jaxreg.runtime.routes import solve_problem
from jaxreg.strategies.own_start import (
    Offer,
    best_of,
    canonical_params,
    in_canonical_form,
    own_starts,
)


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


def _at_best(problems: list[Problem], count: int, is_batch: bool) -> Problem:
    """One problem, started where the best of several fits ended."""
    if len(problems) == 1:
        return problems[0]
    found = best_of(problems, count, is_batch=is_batch, on_done=lambda _: None)
    first = problems[0].data.start.take(slice(None))
    return problems[0].started_at(np.where((found.status == 0)[:, None], found.params, first))
