"""The driver for a fit under the user's own `jit`, `vmap` or `grad`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxreg.core.numerics import apply, total
from jaxreg.core.problem import Problem, Solution
from jaxreg.core.status import Status
from jaxreg.engine.errors import information
from jaxreg.engine.loop import begin
from jaxreg.engine.orthogonal import Orthogonal
from jaxreg.engine.solve import Verdict, attempt, conclude, objective_for, settle
from jaxreg.tracing.derivatives import push_transposable


def find_traced(problem: Problem) -> Verdict:
    """Solve a problem through which no derivative passes."""
    objective = objective_for(problem)
    progress, is_wanted = begin(objective, objective.start), jnp.ones(objective.lanes, bool)
    if problem.structure.wants_errors:
        return settle(objective, progress, is_wanted)
    found = attempt(objective, progress, is_wanted).solution
    return Verdict(found.params, found.status, found.steps, jnp.zeros_like(found.params, bool))


def finish_traced(problem: Problem, verdict: Verdict) -> Solution:
    """The solution as a function of the problem, with its datasets on the first axis."""
    solution = conclude(problem, verdict._replace(params=_optimum(problem, verdict)))
    return jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), solution)


@jax.custom_jvp
def _optimum(problem: Problem, verdict: Verdict) -> Array:
    """The parameters found, as a function of the problem."""
    return verdict.params


def _optimum_jvp(primals: tuple[Problem, Verdict], tangents: Any) -> tuple[Array, Array]:
    """The gradient stays zero in the free parameters, and the others follow their bounds."""
    problem, verdict = primals
    if not problem.structure.wants_errors:
        raise ValueError(
            "Differentiating through a fit needs its Hessian, and this one has too many "
            "parameters for that. Hold some with fixed, or use jax.lax.stop_gradient."
        )
    params = _optimum(problem, verdict)
    objective = Orthogonal(problem)
    leaves, structure = jax.tree.flatten(problem)
    moving = {
        i: tangent
        for i, tangent in enumerate(jax.tree.leaves(tangents[0]))
        if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
    }

    def pressure(changed: dict[int, Array]) -> tuple[Array, Array]:
        moved = jax.tree.unflatten(structure, [changed.get(*pair) for pair in enumerate(leaves)])
        held, data = params, moved.data
        if data.lower is not None:
            held = jnp.where(params <= problem.data.lower, data.lower, held)
            held = jnp.where(params >= problem.data.upper, data.upper, held)
        return Orthogonal(moved).gradient(held), held

    force, carried = push_transposable(pressure, {i: leaves[i] for i in moving}, moving)
    here = objective.at(params)
    basis, is_kept = objective.basis(here, ~objective.is_on_bound(params) & ~verdict.is_inert)
    hessian = jnp.moveaxis(information(objective, here, basis, is_kept), -1, 0)
    inverse = jnp.moveaxis(jnp.linalg.inv(hessian), 0, -1)
    basis = jnp.where(is_kept, basis, 0)
    has_optimum = verdict.status == Status.CONVERGED
    basis, inverse = (jnp.where(has_optimum, a, 0) for a in (basis, inverse))
    force = jnp.where(has_optimum & is_kept, force, 0)
    return params, carried - apply(basis, apply(inverse, total(basis * force[:, None])))


_optimum.defjvp(_optimum_jvp, symbolic_zeros=True)
