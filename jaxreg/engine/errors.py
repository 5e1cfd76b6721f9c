"""Standard errors, and what the data leave undetermined."""

import jax.numpy as jnp
from jax import Array, lax

from jaxreg.core.numerics import norm, null_tolerance, product, total
from jaxreg.core.problem import Errors, Role
from jaxreg.core.protocols import Quadratic
from jaxreg.engine.linalg import inverse_root, triangle
from jaxreg.engine.model import axes_like
from jaxreg.engine.objective import Objective


def information(
    objective: Objective, here: Quadratic, basis: Array, is_kept: Array, *, linearized: bool = False
) -> Array:
    """The Hessian in a basis where the expected one is the identity, which fills unkept places."""
    hessian = objective.hessian(here, jnp.where(is_kept, basis, 0), linearized=linearized)
    return jnp.where(is_kept & is_kept[:, None], hessian, axes_like(here.params))


def errors(objective: Objective, here: Quadratic, basis: Array, is_kept: Array) -> Errors:
    """Errors at an optimum, from a basis made with the parameters on bounds held."""
    is_on_bound = objective.is_on_bound(here.params)
    is_redundant = ~is_kept & ~is_on_bound
    root = _covariance_root(objective, here, jnp.where(is_kept, basis, 0), is_kept)
    stderr = norm(jnp.swapaxes(root, 0, 1))
    roles = jnp.where(is_on_bound, Role.AT_BOUND, Role.IDENTIFIED)
    if objective.is_careful:  # the quick path hands on every lane that has a redundant parameter
        null = jnp.where(is_redundant, basis, 0)
        shares = abs(null * here.scale[:, None])
        null = jnp.where(shares > null_tolerance(objective.dtype) * shares.max(0), null, 0)
        null = jnp.where(is_redundant & (axes_like(here.params) > 0), basis, null)
        roles = jnp.where((null != 0).any(1) & is_kept, Role.ENTANGLED, roles)
        roles = jnp.where(is_redundant, Role.REDUNDANT, roles)
        root = jnp.where(is_kept, root, lax.stop_gradient(null))
        stderr = jnp.where(roles == Role.IDENTIFIED, stderr, jnp.inf)
    return Errors(jnp.where(is_on_bound, jnp.nan, stderr), root, roles.astype(jnp.int8))


def _covariance_root(objective: Objective, here: Quadratic, basis: Array, is_kept: Array) -> Array:
    kind = objective.loss_rule.information
    dof = objective.n_obs - total(is_kept.astype(objective.dtype))
    if kind == "expected":
        if objective.is_scale_known:
            return basis
        return basis * jnp.where(dof > 0, jnp.sqrt(here.misfit / dof), jnp.nan)
    hessian = information(objective, here, basis, is_kept, linearized=kind == "sandwich")
    root, is_curved = inverse_root(hessian, jnp.full(is_kept.shape, objective.eps**0.5))
    if kind == "sandwich":
        scores = product(objective.scores(here.params), basis)
        meat = triangle(jnp.pad(scores, ((0, len(basis)), (0, 0), (0, 0))))
        root = product(root, product(jnp.swapaxes(root, 0, 1), jnp.swapaxes(meat, 0, 1)))
        is_curved &= dof > 0
    # A loss with no curvature, such as the absolute error, gives no errors this way.
    return jnp.where(is_curved.all(0), product(basis, root), jnp.nan)
