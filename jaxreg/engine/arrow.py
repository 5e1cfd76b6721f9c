"""Each dataset's part in a joint fit, whose last parameters are common to all datasets.

The joint curvature is a block arrow. Eliminating a dataset's own parameters leaves its term of the
Schur complement, which is as large as the shared parameters are many.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreg.core.numerics import apply, norm, product, total
from jaxreg.core.problem import Problem
from jaxreg.engine.errors import meat_root
from jaxreg.engine.linalg import inverse_root, orthogonalize, triangle
from jaxreg.engine.model import axes_like
from jaxreg.engine.normal_equations import NormalEquations, suits_quick_path
from jaxreg.engine.orthogonal import Orthogonal


class Reduced(NamedTuple):
    """In a basis, a shared parameter's column moves it by 1, and the own parameters to match."""

    loss: Any  # NaN where the dataset cannot take part
    misfit: Any
    size: Any
    n_obs: Any
    scale: Any
    is_kept: Any  # of the own parameters, as is the next
    is_held: Any
    basis: Any  # by Gauss-Newton's curvature; own columns as `Factors.basis` has them
    bent_basis: Any  # by the Hessian
    rows: Any  # a root of Gauss-Newton's term of the complement
    hessian: Any  # the Hessian's term
    gradient: Any
    reach: Any  # squared lengths that cancel in `rows`, and so set its rounding
    decrement: Any  # in the own parameters; infinite unless they are near a plain optimum
    is_bad: Any


@dataclass(frozen=True)
class Reduction:
    own: int  # how many of the parameters are each dataset's own

    def __call__(self, tile: Problem, params: Array, _: Any) -> Reduced:
        objective, own = Orthogonal(tile), self.own
        here, axes = objective.at(params), axes_like(params)
        is_shared = (jnp.arange(len(params)) >= own)[:, None]
        is_held = objective.is_on_bound(params) & ~is_shared
        _, basis, is_kept = orthogonalize(
            here.curvature, ~is_held & ~is_shared, objective.rank_tolerance
        )
        pivots = total(jnp.where(axes > 0, basis, 0))
        basis /= jnp.where(is_shared, pivots, 1)
        usable = jnp.where(is_kept | is_shared, basis, 0)
        turned = product(here.curvature[:, :-1], usable)
        slopes = total(turned * here.curvature[:, -1:])

        linearized = objective.loss_rule.information == "sandwich"
        if suits_quick_path(tile, len(params)) and objective.model.modes.forward:
            quick = NormalEquations(tile)
            hessian = quick.hessian(quick.at(params), usable, linearized=linearized)
        else:
            hessian = objective.hessian(here, usable, linearized=linearized)
        root, is_curved = inverse_root(hessian, jnp.where(is_kept, 1e-6, jnp.inf))
        # Without an optimum of its own, a dataset's Hessian says little.
        is_sound = (is_curved == is_kept).all(0) & jnp.isfinite(hessian).all((0, 1))
        hessian = jnp.where(is_sound, hessian, product(jnp.swapaxes(turned, 0, 1), turned))
        root = jnp.where(is_sound, root, jnp.where(is_kept, axes, 0))
        across = product(jnp.swapaxes(root, 0, 1), hessian[:, own:])
        bend = jnp.concatenate([root[:, :own], axes[:, own:] - product(root, across)], 1)
        own_slopes = apply(jnp.swapaxes(root, 0, 1), slopes)

        is_finite = jnp.isfinite(here.loss + here.misfit + 0 * norm(slopes) + 0 * norm(here.scale))
        decrement = total(own_slopes**2)
        loss = here.loss - jnp.where(is_sound, jnp.minimum(decrement, 1e-4 * here.misfit), 0) / 2
        return Reduced(
            loss=jnp.where(is_finite & ~objective.is_bad & (objective.n_obs > 0), loss, jnp.nan),
            misfit=here.misfit,
            size=objective.size(here),
            n_obs=objective.n_obs.astype(jnp.int32),
            scale=here.scale,
            is_kept=is_kept[:own],
            is_held=is_held[:own],
            basis=basis,
            bent_basis=product(usable, bend),
            rows=triangle(turned[:, own:])[: len(params) - own],
            hessian=hessian[own:, own:] - product(jnp.swapaxes(across, 0, 1), across),
            gradient=slopes[own:] - total(across * own_slopes[:, None]),
            reach=total((basis[:, own:] * here.scale[:, None]) ** 2),
            decrement=jnp.where(is_sound & (is_kept | is_shared).all(0), decrement, jnp.inf),
            is_bad=objective.is_bad,
        )


@dataclass(frozen=True)
class Meat:
    """A root of a dataset's term of the sandwich's meat, in a basis that is orthonormal jointly."""

    kind: str

    def __call__(self, tile: Problem, own: tuple[Array, Array, Array], dispersion: Array) -> Array:
        params, basis, is_kept = own
        objective = Orthogonal(tile)
        dispersion = jnp.full(objective.lanes, dispersion, objective.dtype)
        return meat_root(objective, params, basis, is_kept, self.kind, dispersion)[0]


def starting_points(tile: Problem, *_: Any) -> Array:
    return Orthogonal(tile).start
