"""The two ways to solve a problem: one attempt, and the thorough way that settles all doubt."""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreg.core.numerics import choose, every, norm
from jaxreg.core.problem import Problem, Progress, Solution
from jaxreg.core.protocols import Quadratic
from jaxreg.core.status import Status
from jaxreg.engine.errors import errors, information
from jaxreg.engine.examine import allowed_distance, examine, is_faint, is_out_of_range
from jaxreg.engine.linalg import inverse_root
from jaxreg.engine.loop import NEAR, Outcome, begin, has_settled, is_near, minimize
from jaxreg.engine.matrix_free import MatrixFree
from jaxreg.engine.normal_equations import NormalEquations
from jaxreg.engine.objective import Objective
from jaxreg.engine.orthogonal import Curved, Orthogonal

DOUBTFUL = -2  # like RUNNING, a status that only the drivers see
_MOST_ESCAPES = 6


class Attempt(NamedTuple):
    solution: Solution
    progress: Progress


class Verdict(NamedTuple):
    params: Array
    status: Array
    steps: Array
    is_inert: Array


def objective_for(problem: Problem, *, quick: bool = False) -> Objective:
    """The quadratic that the problem's optimizer steps on."""
    curvature = problem.structure.optimizer.value.curvature
    if curvature == "none":
        return MatrixFree(problem)
    if curvature == "hessian" or problem.structure.loss_shapes:
        return Curved(problem)
    if quick and (objective := NormalEquations(problem)).model.modes.forward:
        return objective
    return Orthogonal(problem)


def attempt(
    objective: Objective, progress: Progress, is_wanted: Array, most_running: Any = 0
) -> Attempt:
    """Minimize, and verify the plain cases. The other lanes come back RUNNING or DOUBTFUL."""
    outcome = minimize(objective, progress, is_wanted, most_running)
    objective, outcome = _for_verdict(objective, outcome)
    if objective.problem.structure.batch_size is not None:
        # No minibatch step is ever refused, so a run can blow up and stay finite.
        first = objective.loss(objective.start)
        has_diverged = outcome.here.loss - first > 1e3 * (abs(first) + objective.y_squared)
        outcome = outcome._replace(
            status=jnp.where(has_diverged, Status.NOT_FINITE, outcome.status)
        )
    return objective.arranged(functools.partial(_verified, objective), outcome)


def _verified(objective: Objective, outcome: Outcome) -> Attempt:
    here, progress, reason = outcome
    if not objective.problem.structure.wants_errors:
        status = _first_order_status(objective, outcome)
        return Attempt(_solution(objective, here, status, progress.steps, None), progress)
    basis, is_kept = objective.basis(here, ~objective.is_on_bound(here.params))
    is_plain = _is_plain_optimum(objective, outcome, basis, is_kept)
    status = jnp.where(_has_ended(reason), jnp.where(is_plain, Status.CONVERGED, DOUBTFUL), reason)
    if not objective.is_careful:
        status = jnp.where(reason == Status.NOT_FINITE, DOUBTFUL, status)
    found = errors(objective, here, basis, is_kept)
    return Attempt(_solution(objective, here, status, progress.steps, found), progress)


def settle(objective: Objective, progress: Progress, is_wanted: Array) -> Verdict:
    """Minimize and examine, and start again from any lower point that the examination finds."""

    def once_more(state: tuple[Any, Verdict, Progress, Array]) -> Any:
        count, verdict, progress, is_open = state
        outcome = minimize(objective, progress, is_open)
        examiner, outcome = _for_verdict(objective, outcome)
        assert isinstance(examiner, Orthogonal)
        findings = examine(examiner, outcome)
        has_ended = _has_ended(outcome.status)
        status = jnp.where(has_ended, findings.status, outcome.status)
        steps, peak_rank = outcome.progress.steps, outcome.progress.peak_rank
        latest = Verdict(outcome.here.params, status, steps, findings.is_inert)
        again = begin(objective, findings.escape)._replace(steps=steps, peak_rank=peak_rank)
        goes_on = has_ended & findings.can_escape & (objective.problem.structure.batch_size is None)
        return count + 1, choose(is_open, latest, verdict), again, is_open & goes_on

    nothing = Verdict(
        progress.params, progress.steps, progress.steps, jnp.zeros(progress.params.shape, bool)
    )
    return lax.while_loop(
        lambda state: state[3].any() & (state[0] <= _MOST_ESCAPES),
        once_more,
        (0, nothing, progress, is_wanted),
    )[1]


def conclude(problem: Problem, verdict: Verdict) -> Solution:
    """The figures at a verdict's parameters."""
    if not problem.structure.wants_errors:
        plain = MatrixFree(problem)
        return _solution(plain, plain.at(verdict.params), verdict.status, verdict.steps, None)
    objective = Orthogonal(problem)
    here = objective.at(verdict.params)
    heard = jnp.vstack([~verdict.is_inert, jnp.ones((1, objective.lanes), bool)])
    here = here._replace(curvature=jnp.where(heard, here.curvature, 0))
    found = errors(objective, here, *objective.basis(here, ~objective.is_on_bound(here.params)))
    return _solution(objective, here, verdict.status, verdict.steps, found)


def _has_ended(reason: Array) -> Array:
    return (reason == Status.CONVERGED) | (reason == Status.STALLED) | (reason == Status.MAX_ITER)


def _for_verdict(objective: Objective, outcome: Outcome) -> tuple[Objective, Outcome]:
    """Every optimizer's result is judged by the same Gauss-Newton quadratic, size permitting."""
    if type(objective) in (NormalEquations, Orthogonal):
        return objective, outcome
    if objective.problem.structure.wants_errors:
        objective = Orthogonal(objective.problem)
    params = outcome.progress.params
    if objective.has_loss_params:
        params = _with_starting_signs(objective, params)
    return objective, outcome._replace(here=objective.at(params))


def _with_starting_signs(objective: Objective, params: Array) -> Array:
    """Turn back each of the loss's parameters whose sign it ignores, such as a normal's scale."""
    prediction = objective.model(params)

    def turn(i: Array, params: Array) -> Array:
        turned = params.at[i].set(jnp.copysign(params[i], objective.start[i]))
        is_same = objective.values(prediction, turned) == objective.values(prediction, params)
        keeps_mean = (objective.model(turned) == prediction) | ~objective.observations.is_used
        is_allowed = every(objective.clip(turned) == turned)
        return jnp.where((is_same & keeps_mean).all(0) & is_allowed, turned, params)

    structure = objective.problem.structure
    first = max(len(params) - sum(map(math.prod, structure.loss_shapes)), 0)
    return lax.fori_loop(first, len(params), turn, params)


def _first_order_status(objective: Objective, outcome: Outcome) -> Array:
    here, inspection = objective.inspect(outcome.here, jnp.array(True))
    distance = allowed_distance(objective, outcome.status)
    is_verified = is_near(objective, here, inspection.decrement, distance) & (here.scale > 0).any(0)
    failure = jnp.where(outcome.status == Status.CONVERGED, Status.STALLED, outcome.status)
    status = jnp.where(is_verified, Status.CONVERGED, failure)
    status = jnp.where(is_verified & _falls_for_ever(objective, here), Status.UNBOUNDED, status)
    return jnp.where(_has_ended(outcome.status), status, failure)


def _falls_for_ever(objective: Objective, here: Quadratic) -> Array:
    """Whether the parameters that no longer matter could go on as they came, at no cost."""
    travelled, level = here.params - objective.start, objective.resolution(here)
    is_spent = abs(travelled) * here.scale < NEAR * jnp.sqrt(objective.dispersion(here) + level)
    ways = jnp.stack([travelled, jnp.where(is_spent, travelled, 0)])

    def rises(multiple: float) -> Array:
        points = here.params + multiple * ways
        is_open = (objective.clip(points) == points).all(1)
        return jnp.where(is_open, lax.map(objective.loss, points) - here.loss, jnp.inf)

    return (
        (rises(3) <= level) & (rises(-1) > 1e3 * level + NEAR * objective.dispersion(here))
    ).any(0)


def _is_plain_optimum(
    objective: Objective, outcome: Outcome, basis: Array, is_kept: Array
) -> Array:
    """Stationary, of full rank, curved upwards, and held firmly by any bound that it touches."""
    here, progress, reason = outcome
    _, inspection = objective.inspect(here, jnp.array(True))
    is_stationary = is_near(
        objective, here, inspection.decrement, allowed_distance(objective, reason)
    )
    is_sound = is_kept & ~is_faint(objective, here) & ~is_out_of_range(objective, here)
    if not (objective.problem.structure.is_linear and objective.loss_rule.is_convex):
        hessian = information(objective, here, basis, is_kept)
        is_sound &= inverse_root(hessian, jnp.full(is_kept.shape, 0.01))[1]
    if not objective.is_careful:
        inflation = norm(jnp.swapaxes(basis, 0, 1)) * here.scale
        is_sound &= inflation**2 * objective.eps < 1e-5 + 1e4 * objective.eps
    is_settled = has_settled(objective, here, inspection.step, progress.steps)
    return is_stationary & is_settled & every(is_sound | ~here.is_free)


def _solution(
    objective: Objective, here: Quadratic, status: Array, steps: Array, found: Any
) -> Solution:
    n_obs = objective.n_obs.astype(jnp.int32)
    figures = here.loss, here.misfit, objective.size(here)
    return Solution(here.params, status.astype(jnp.int8), steps, n_obs, *figures, found)
