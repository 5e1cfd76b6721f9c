"""`fit` and `fit_batch`: read the request, plan it, solve it, and hand back the result."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.precision import is_traced, precision
from jaxreg.core.status import FitError, Status
from jaxreg.engine.details import details
from jaxreg.inputs.options import Options
from jaxreg.inputs.plan import Plan
from jaxreg.inputs.request import Request
from jaxreg.results.fit import Fit
from jaxreg.results.flat import Flat
from jaxreg.results.job import Job
from jaxreg.results.joint import Joint
from jaxreg.runtime.passes import joined
from jaxreg.runtime.progress import progress_bar
from jaxreg.strategies.own_start import solve_traced
from jaxreg.strategies.solve import Found, solve_apart, solve_jointly
from jaxreg.tracing.compiled import make_room


def fit(
    model: Callable[[Any, Any], Any], x: Any, y: Any, init: Any = None, **options: Unpack[Options]
) -> Fit:
    """Fit `model(params, x)` to one dataset `y`, starting from the parameters `init`.

    Args:
        model: a pure function, written with `jax.numpy`, that returns the mean of `y`.
        x: any tree of arrays, which the model sees whole.
        y: the observations, real or complex, in the prediction's shape. NaN is missing.
        init: any tree of starting values. Leaves that are not numbers are static. A model from
            `jaxreg.models` needs none.
        **options: `loss`, `optimizer`, `sigma`, `x_sigma`, `weights`, `noise_cov`, `bounds`,
            `fixed`, `starts`, `covariance`, `cluster`, `tol`, `max_iter`, `batch_size`, `seed`,
            `dtype` and `on_failure`.

    Raises:
        FitError: no optimum was verified. Under `jit`, `vmap` or `grad`, read `status` instead.
    """
    request = Request(model, x, y, init, options, is_batch=False, is_traced=is_traced())
    result = _solve(request, progress=False)
    if request.settings.raises and not result.converged:
        is_expected = request.settings.batch_size is not None and result.status == Status.MAX_ITER
        if not is_expected:
            raise FitError(str(result), result)
    return result


def fit_batch(
    model: Callable[[Any, Any], Any],
    x: Any,
    y: Any,
    init: Any = None,
    *,
    by: Any = None,
    shared: Sequence[str] = (),
    progress: bool | None = None,
    **options: Unpack[Options],
) -> Fit:
    """Fit `model(params, x)` to many datasets, each on its own but for `shared` parameters.

    `y` has the batch's shape followed by the prediction's. `x`, `init`, `bounds` and `fixed` are
    common to all datasets unless wrapped in `each(...)`. A dataset that fails gets a `status` and
    NaN for its estimates, and costs the others nothing. The options are those of `fit`.

    Args:
        by: labels, one column or several. `x` and `y` are then long columns, and each label is a
            dataset of any length.
        shared: names of parameters that all datasets have in common, in one joint fit.
        progress: whether to show a bar. By default, only for long work that someone is watching.
    """
    request = Request(
        model, x, y, init, options, is_batch=True, is_traced=is_traced(), by=by, shared=shared
    )
    return _solve(request, progress)


def _solve(request: Request, progress: bool | None) -> Fit:
    with precision(request.settings.dtype):
        plan = Plan(request)
        first = plan.parts[0].problem
        make_room((first.programs.model.code, first.structure))
        count, found, rival = math.prod(plan.batch_shape), None, None
        if request.is_traced:
            if progress:
                raise ValueError("progress cannot be shown under jit, vmap or grad.")
            problem = first.take(slice(None))
            solution = solve_traced(problem, plan.parts[0].offer)
            found = details(problem, solution.params, plan.shape[0], is_complex=plan.is_complex)
        else:
            solution, rival = _solve_parts(request, plan, count, progress)
    xp, fixed = jnp if request.is_traced else np, plan.parameters.fixed
    held = np.empty((1, 0), request.settings.dtype) if fixed is None else fixed.take(slice(None))
    arrays = solution, xp.broadcast_to(held, (count, held.shape[1])), xp.arange(count), found, rival
    solution, held, rows, found, rival = jax.tree.map(
        lambda a: a.reshape(plan.batch_shape + a.shape[1:]), arrays
    )
    flat = Flat(solution, held, rows, found, rival, Job(request, plan))
    if request.shared:
        flat.job.joint = Joint(flat)
    return Fit(flat)


def _solve_parts(request: Request, plan: Plan, count: int, progress: bool | None) -> Found:
    direct, starts = request.linear if request.is_direct else None, request.settings.starts
    with progress_bar(count, progress) as on_done:
        if request.shared:
            is_fixed = plan.parameters.is_fixed
            of_own = plan.optimizer_without(is_fixed | plan.is_shared)
            found = solve_jointly(plan.parts, plan.is_shared[~is_fixed], of_own, starts)
            on_done(count)
        else:
            apart = functools.partial(solve_apart, is_batch=request.is_batch, on_done=on_done)
            found = joined([apart(part, direct, starts) for part in plan.parts])
    if len(plan.parts) == 1:
        return found
    order = np.argsort(np.concatenate([np.asarray(part.datasets) for part in plan.parts]))
    return jax.tree.map(lambda array: array[order], found)
