"""Which optimum wins a search, and which other fits about as well."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.core.problem import Problem, Solution
from jaxreg.core.status import Status
from jaxreg.strategies.projection import curves
from jaxreg.strategies.trials import Trials

_INDISTINCT = 3.8415 / 2  # the rise in loss, in dispersions, at which a 95% test begins to tell


class Rival(NamedTuple):
    """Another verified optimum that fits about as well. NaN where a dataset has none."""

    params: Any
    loss: Any
    is_same_curve: Any  # a symmetry of the model, such as swapped terms


def no_rival(solution: Solution) -> Rival:
    params, loss = (np.full_like(a, np.nan) for a in (solution.params, solution.loss))
    return Rival(params, loss, np.zeros(len(loss), bool))


def judge(problem: Problem, trials: Trials, field: Solution) -> tuple[Solution, Rival]:
    """Each dataset's winner and its rival. A tie goes to the earliest entry that is no alias."""
    rows, eps, tol = np.arange(trials.count), np.finfo(trials.dtype).eps, problem.limits.tol
    dispersion = field.misfit / np.maximum(field.n_obs - trials.size, 1)
    rounding = 16 * eps * (abs(field.loss) + np.sqrt(field.size * field.misfit) + eps * field.size)
    is_known = problem.structure.loss.value.has_unit_scale or problem.data.sigma is not None
    dispersion = np.ones_like(dispersion) if is_known else dispersion
    loss = np.where(np.isfinite(field.loss + rounding), field.loss, np.inf)
    is_verified = (field.status == Status.CONVERGED) & np.isfinite(loss)
    # A failure wins only if it is clearly better, and nothing wins by its rounding.
    handicap = np.nan_to_num(rounding + np.where(is_verified, 0, _INDISTINCT * dispersion), nan=0)
    best = (loss + handicap).argmin(1)[:, None]

    def of(array: np.ndarray, places: np.ndarray) -> np.ndarray:
        return array[rows[:, None], places]

    slack = of(2 * rounding + (1e-8 + 4 * tol**2) * dispersion, best)
    is_tied = (loss <= of(loss, best) + slack) & (is_verified == of(is_verified, best))
    is_alias = _is_too_fast(trials, field.params) & ~_is_too_fast(
        trials, trials.space.init[:, None]
    )
    winner = (is_tied * (2 - is_alias)).argmax(1)[:, None]
    solution = jax.tree.map(lambda a: a[rows, winner[:, 0]], field)

    # Parameters that the data leave free have infinite errors, so a flat valley is one optimum.
    errors = 0.01 * abs(field.params) if field.errors is None else field.errors.stderr
    errors = np.nan_to_num(np.fmin(errors, of(errors, winner)), nan=0, posinf=np.inf)
    near = max(0.25, 4 * tol) * errors + eps**0.5 * abs(field.params)
    is_rival = (abs(field.params - of(field.params, winner)) > near).any(2)
    is_rival &= is_verified & of(is_verified, winner)
    is_rival &= loss <= of(loss + _INDISTINCT * dispersion, winner) + slack
    if not is_rival.any():
        return solution, no_rival(solution)
    at = np.nonzero(is_rival)
    pairs = np.stack([field.params[at], solution.params[at[0]]])
    (theirs, ours), (_, misfit) = trials.run(curves, at[0], pairs)
    noise = max(1e-3, 16 * tol**2) * misfit / field.n_obs[at] + eps * (ours**2).sum(1)
    is_same = np.zeros_like(is_rival)
    is_same[at] = ((theirs - ours) ** 2).sum(1) <= noise
    place = rows, np.lexsort((loss, is_same, ~is_rival))[:, 0]
    has_rival = is_rival[place]
    params = np.where(has_rival[:, None], field.params[place], np.nan)
    return solution, Rival(params, np.where(has_rival, loss[place], np.nan), is_same[place])


def _is_too_fast(trials: Trials, params: np.ndarray) -> np.ndarray:
    """Which entries have a frequency above Nyquist's."""
    known = trials.space.magnitudes
    turns = (abs(params) / trials.units[:, None]) ** (known.waves * ~known.is_logarithm)[:, None]
    return (turns > np.pi * known.n_obs[:, None, None]).any(2)
