"""The careful quadratic: the triangle of a QR factorization, which keeps every digit."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxreg.core.numerics import apply, inverse_or_zero, norm, total
from jaxreg.core.protocols import Move, Quadratic
from jaxreg.engine.linalg import diagonal, eigen, orthogonalize, triangle
from jaxreg.engine.model import axes_like
from jaxreg.engine.objective import Inspection, Objective
from jaxreg.tracing.derivatives import push


class Orthogonal(Objective):
    """`curvature` has a column for each parameter and one for the residual."""

    def at(self, params: Array, previous: Quadratic | None = None) -> Quadratic:
        near = self.around(params, 2 if previous is None else 1)  # a step is never differentiated
        prediction = near.model(params)
        terms = self.terms(prediction, params)
        columns = jnp.concatenate([near.rows(terms, params), terms.residual[:, None]], 1)
        if self.has_loss_params:
            columns = jnp.vstack([columns, self._loss_rows(prediction, params)])
        root = triangle(columns)
        if self.loss_rule.firth:  # the residual takes in the penalty's gradient
            _, basis, is_kept = orthogonalize(
                root, jnp.ones(params.shape, bool), self.rank_tolerance
            )
            basis = jnp.where(is_kept, basis, 0)
            step = apply(basis, total(basis * self.penalty_gradient(params)[:, None]))
            root = root.at[:, -1].add(apply(root[:, :-1], step))
        gradient = total(root[:, :-1] * root[:, -1:])
        return Quadratic(
            params=params,
            loss=terms.value.sum(0) + self.penalty(params),
            gradient=gradient,
            scale=norm(root[:, :-1]),
            is_free=self.is_free(params, gradient),
            misfit=(terms.residual**2).sum(0),
            curvature=root,
        )

    def _loss_rows(self, prediction: Array, params: Array) -> Array:
        """Rows whose products give the loss's own parameters their gradient and information."""
        root = self.observations.weighted(jnp.ones_like(prediction))[:, None]
        scores = self.direct_scores(prediction, params)
        return jnp.concatenate([scores * inverse_or_zero(root), root], 1)

    def _solve(self, here: Quadratic, damping: Any, is_free: Array, shift: Array | None) -> Move:
        root = here.curvature[:, :-1]
        residual = here.curvature[:, -1] + (0 if shift is None else apply(root, shift))
        ridge = jnp.pad(axes_like(here.params) * damping, ((0, 0), (0, 1), (0, 0)))
        columns = jnp.vstack([jnp.concatenate([root, residual[:, None]], 1), ridge])
        factors = orthogonalize(columns, is_free, self.rank_tolerance)
        return Move(factors.step, jnp.where(factors.is_kept, factors.basis, 0))

    def curvature_along(self, here: Quadratic, step: Array) -> Array:
        return total(apply(here.curvature[:, :-1], step) ** 2)

    def acceleration(self, here: Quadratic, move: Move) -> Array:
        is_plain = self.model.modes.second and self.observations.x_sigma is None
        if not is_plain or self.has_loss_params or move.basis is None:
            return jnp.zeros_like(move.step)

        def velocity(params: Array) -> Array:
            return push(self.model, params, move.step)[1]

        prediction, backward = self.model.pull_back(here.params)
        weights = self.terms(prediction, here.params).root ** 2
        force = backward(
            jnp.where(weights > 0, weights * push(velocity, here.params, move.step)[1], 0)
        )
        return -apply(move.basis, total(move.basis * force[:, None]))

    def inspect(self, here: Quadratic, is_due: Array) -> tuple[Quadratic, Inspection]:
        step, _, is_kept = orthogonalize(here.curvature, here.is_free, self.rank_tolerance)
        rank = total(is_kept.astype(self.dtype))
        return here, Inspection(step, self.curvature_along(here, step), rank)

    def basis(self, here: Quadratic, is_free: Array) -> tuple[Array, Array]:
        _, basis, is_kept = orthogonalize(here.curvature, is_free, self.rank_tolerance)
        return basis, is_kept


class Curved(Orthogonal):
    """The quadratic of the Hessian, with its negative curvatures turned positive.

    It serves Newton's method, and a loss whose own parameters are coupled to the model's.
    """

    def at(self, params: Array, previous: Quadratic | None = None) -> Quadratic:
        here = super().at(params)
        linearized = self.problem.structure.optimizer.value.curvature != "hessian"
        hessian = self.hessian(here, axes_like(params), linearized=linearized)
        scale = jnp.sqrt(abs(diagonal(hessian)))
        scale = (
            jnp.maximum(scale, here.scale)
            if not linearized
            else jnp.where(scale > 0, scale, here.scale)
        )
        unit = inverse_or_zero(scale)
        # A blocked parameter must not lend its negative curvature to the others.
        inner = jnp.where(here.is_free, unit, 0)
        values, vectors = eigen(hessian * inner * inner[:, None])
        roots = jnp.sqrt(jnp.maximum(abs(values), self.eps**0.75))
        residual = apply(vectors, here.gradient * inner) / roots
        root = jnp.concatenate([roots[:, None] * vectors * scale, residual[:, None]], 1)
        return here._replace(scale=scale, curvature=root)

    def acceleration(self, here: Quadratic, move: Move) -> Array:
        return jnp.zeros_like(move.step)
