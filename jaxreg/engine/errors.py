"""Standard errors, and what the data leave undetermined."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg.core.covariance import correction, score_rows, with_roles
from jaxreg.core.numerics import norm, product, total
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
    is_held = objective.is_on_bound(here.params)
    if objective.has_loss_params and objective.loss_rule.information == "expected":
        is_held |= objective.is_own[:, None]  # as in R, errors are conditional on theta or lambda
        basis, is_kept = objective.basis(here, ~is_held)
    root, clusters = _covariance_root(objective, here, jnp.where(is_kept, basis, 0), is_kept)
    if objective.problem.data.clusters is not None:
        clusters = jnp.zeros(objective.lanes) if clusters is None else clusters
        clusters = clusters.astype(jnp.int32)
    if objective.is_careful:
        found = with_roles(*map(_lanes_first, (root, basis, is_kept, is_held, here.scale)))
        return jax.tree.map(_lanes_last, found)._replace(clusters=clusters)
    # The quick path hands on every lane that has a redundant parameter.
    roles = jnp.where(is_held, Role.AT_BOUND, Role.IDENTIFIED).astype(jnp.int8)
    return Errors(
        jnp.where(is_held, jnp.nan, norm(jnp.swapaxes(root, 0, 1))), root, roles, clusters
    )


def _covariance_root(
    objective: Objective, here: Quadratic, basis: Array, is_kept: Array
) -> tuple[Array, Any]:
    source, kind = objective.loss_rule.information, objective.problem.structure.covariance
    kind = kind or ("HC0" if source == "sandwich" else None)
    dof = objective.n_obs - total(is_kept.astype(objective.dtype))
    # Residuals can round to zero, but errors are never below the rounding.
    least = objective.rounding(here) / objective.n_obs
    dispersion = jnp.where(dof > 0, jnp.maximum(here.misfit / dof, least), jnp.nan)
    if source == "expected" and kind in (None, "quasi"):
        is_known = objective.is_scale_known and kind is None
        return basis if is_known else basis * jnp.sqrt(dispersion), None
    bread, is_curved = axes_like(here.params), is_kept | True
    if source != "expected":
        hessian = information(objective, here, basis, is_kept, linearized=source == "sandwich")
        bread, is_curved = inverse_root(hessian, jnp.full(is_kept.shape, objective.eps**0.5))
    root, clusters = bread, None
    if kind is not None:
        meat, clusters = meat_root(objective, here.params, basis, is_kept, kind, dispersion)
        root = product(bread, product(jnp.swapaxes(bread, 0, 1), meat))
        root *= correction(kind, objective.n_obs, dof, clusters).astype(root.dtype)
    # A loss with no curvature, such as the absolute error, gives no errors this way.
    return jnp.where(is_curved.all(0), product(basis, root), jnp.nan), clusters


def meat_root(
    objective: Objective,
    params: Array,
    basis: Array,
    is_kept: Array,
    kind: str,
    dispersion: Array,
) -> tuple[Array, Any]:
    seen, prediction = objective.observations, objective.model(params)
    terms = objective.terms(prediction, params)
    rows = product(objective.rows(terms, params), basis)
    scores = rows * terms.residual[:, None]
    if objective.has_loss_params:
        scores += product(objective.direct_scores(prediction, params), basis)
    labels = None if seen.clusters is None else seen.clusters.T
    scores, clusters = score_rows(
        kind, _lanes_first(scores), _lanes_first(rows), seen.is_used.T, labels, dispersion
    )
    # Unit rows hold the unkept places, so that the triangle leaves nothing else in them.
    filler = jnp.where(is_kept, 0, axes_like(params))
    meat = triangle(jnp.vstack([_lanes_last(scores), filler]))
    return jnp.where(is_kept, jnp.swapaxes(meat, 0, 1), 0), clusters


def _lanes_first(array: Array) -> Array:
    return jnp.moveaxis(array, -1, 0)


def _lanes_last(array: Array) -> Array:
    return jnp.moveaxis(array, 0, -1)
