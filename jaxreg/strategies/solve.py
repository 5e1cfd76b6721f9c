"""The strategies that a request's options call for, in their order."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxreg.core.linear import LinearModel
from jaxreg.core.problem import PerDataset, Problem, Solution
from jaxreg.core.protocols import Optimizer
from jaxreg.core.status import Status
from jaxreg.runtime.host import capped, solve_on_host
from jaxreg.runtime.passes import joined
from jaxreg.runtime.routes import solve_problem
from jaxreg.strategies.own_start import (
    Offer,
    best_of,
    canonical_params,
    in_canonical_form,
    own_starts,
)
from jaxreg.strategies.search import Rival, search
from jaxreg.strategies.shared import sample_of, solve_shared
from jaxreg.tracing.fingerprint import Keyed

_GUESSES, _TRIES, _SCOUT_STEPS = 6, 3, 50


class Part(NamedTuple):
    """Datasets of one length, which one compilation solves."""

    problem: Problem
    datasets: np.ndarray | None  # None for all of them
    size: int
    offer: Offer


class Found(NamedTuple):
    solution: Solution
    rival: Rival | None = None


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
    problem = _at_best(problems, count, is_batch)
    wanted = None if starts == "auto" else starts
    solution, rival = search(problem, count, wanted, is_batch=is_batch, on_done=on_done)
    if offer.canonical is not None:  # which leaves nothing to say of a symmetry
        rival = rival._replace(params=canonical_params(problem, offer, rival.params, is_batch))
        rival.params[rival.is_same_curve], rival.loss[rival.is_same_curve] = np.nan, np.nan
    return Found(in_canonical_form(problem, offer, solution, is_batch=is_batch), rival)


def solve_jointly(
    parts: Sequence[Part], is_shared: np.ndarray, optimizer: Keyed[Optimizer], starts: Any
) -> Found:
    """One fit to all the parts' datasets, end to end. `optimizer` is for their own parameters."""
    sizes, problems = [part.size for part in parts], []
    for part in parts:
        problem = _at_best(
            own_starts(part.problem, part.offer, part.size, is_batch=True), part.size
        )
        if starts is not None:  # where the datasets go on their own is where to look
            alone = solve_apart(part, None, starts, is_batch=True, on_done=lambda _: None)
            problem = _restarted(problem, alone.solution)
        problems.append(problem)
    is_searched = starts is not None or parts[0].offer.start is not None
    most = int(np.argmax(sizes))
    guesses = _guesses(parts[most], problems[most], is_searched)
    problems = [replace(p, structure=p.structure._replace(optimizer=optimizer)) for p in problems]
    solution = solve_shared(
        problems, sizes, is_shared, guesses[:, is_shared], _TRIES if is_searched else 1
    )
    edges = np.cumsum(sizes)[:-1]
    pairs = zip(parts, np.split(solution.params, edges), strict=True)
    forms = joined([canonical_params(own.problem, own.offer, end, True) for own, end in pairs])
    if (params := _agreed(solution, forms, is_shared)) is not None:
        problems = list(map(Problem.started_at, problems, np.split(params, edges)))
        solution = solve_shared(problems, sizes, is_shared)
    return Found(solution)


def _guesses(part: Part, problem: Problem, is_searched: bool) -> np.ndarray:
    """Values for the shared parameters, from brief fits of some datasets on their own."""
    rows = sample_of(part.size)
    scouts = capped(problem.subset(rows), _SCOUT_STEPS)
    found = solve_on_host(scouts, len(rows), is_batch=True, settles=False)
    params = canonical_params(scouts, part.offer, found.params, True)[found.status == 0]
    guesses = [np.median(params, 0, keepdims=True) if len(params) else params]
    if is_searched:
        guesses.append(params[:: len(params) // _GUESSES + 1])
    has_one_x = not any(isinstance(leaf, PerDataset) for leaf in problem.data.x)
    if part.offer.start is not None and has_one_x:  # the mean has peaks that no one dataset has
        mean = np.ma.masked_invalid(problem.data.y.take(rows)).mean(0).filled(np.nan)
        y = PerDataset(np.broadcast_to(mean, (part.size, *mean.shape)).__getitem__)
        pooled = part._replace(
            problem=replace(part.problem, data=part.problem.data._replace(y=y)), size=1
        )
        found = solve_apart(pooled, None, None, is_batch=True, on_done=lambda _: None).solution
        guesses.append(found.params[found.status == Status.CONVERGED])
    return np.concatenate(guesses)


def _agreed(solution: Solution, forms: np.ndarray, is_shared: np.ndarray) -> np.ndarray | None:
    """The canonical forms, as far as they agree on the shared parameters; None if none is new."""
    is_taken = solution.status == Status.CONVERGED
    if (forms[is_taken][:, is_shared] != forms[is_taken.argmax(), is_shared]).any():
        is_taken &= (forms == solution.params)[:, is_shared].all(1)
    if (forms == solution.params)[is_taken].all():
        return None
    params = np.where(is_taken[:, None], forms, solution.params)
    return np.where(is_shared, params[is_taken.argmax()], params)


def _restarted(problem: Problem, solution: Solution) -> Problem:
    has_optimum = (solution.status == Status.CONVERGED)[:, None]
    first = problem.starts(len(has_optimum))
    return problem.started_at(np.where(has_optimum, solution.params, first))


def _at_best(problems: list[Problem], count: int, is_batch: bool = True) -> Problem:
    """One problem, started where the best of several fits ended."""
    if len(problems) == 1:
        return problems[0]
    found = best_of(problems, count, is_batch=is_batch, on_done=lambda _: None)
    return _restarted(problems[0], found)
