"""The quadratic of first-order optimizers, which never forms a Jacobian."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg.core.numerics import inverse_or_zero, norm, total
from jaxreg.core.protocols import Quadratic
from jaxreg.engine.objective import Inspection, Objective
from jaxreg.tracing.derivatives import pull, push

_SCALE_PROBES = 8
_MOST_CONJUGATE_STEPS = 200


class MatrixFree(Objective):
    inspection_period = 16
    patience = 256

    def at(self, params: Array, previous: Quadratic | None = None) -> Quadratic:
        prediction, backward = self.model.pull_back(params)
        terms = self.terms(prediction, params)
        gradient = self.gradient(params, lambda _: (prediction, backward))
        return Quadratic(
            params=params,
            loss=terms.value.sum(0) + self.penalty(params),
            gradient=gradient,
            scale=jnp.zeros_like(params) if previous is None else previous.scale,
            is_free=self.is_free(params, gradient),
            misfit=(terms.residual**2).sum(0),
            curvature=(),
        )

    def for_step(self, step: Array) -> Objective:
        problem, structure = self.problem, self.problem.structure
        if structure.batch_size is None:
            return self
        data = problem.data
        key = jax.random.fold_in(jax.random.key(problem.limits.seed), step)
        rows = jax.random.randint(key, (structure.batch_size,), 0, len(data.y))
        if problem.minibatch_programs is None or structure.x_axes is None:
            # The model must see all of x, so the minibatch acts on the loss alone.
            is_drawn = jnp.zeros(len(data.y), bool).at[rows].set(True)
            y = jnp.where(is_drawn.reshape(-1, *[1] * (data.y.ndim - 1)), data.y, jnp.nan)
            return MatrixFree(replace(problem, data=data._replace(y=y)))
        by_row = {
            name: getattr(data, name) for name in ("y", "sigma", "weights", "clusters", "counts")
        }
        by_row = jax.tree.map(lambda a: a[rows] if len(a) > 1 else a, by_row)
        x = tuple(
            leaf if axes[0] is None else jnp.take(leaf, rows, axes[0])
            for leaf, axes in zip(data.x, structure.x_axes, strict=True)
        )
        data = data._replace(x=x, **by_row)
        return MatrixFree(replace(problem, data=data, programs=problem.minibatch_programs))

    def _operator(self, here: Quadratic) -> tuple[Callable[..., Array], Callable[..., Array]]:
        """Products with the rows that `Orthogonal` would store, and with their transpose."""
        params = here.params
        prediction, backward = self.model.pull_back(params)
        root = self.terms(prediction, params).root
        unit = inverse_or_zero(self.observations.weighted(jnp.ones_like(root)))

        def direct(p: Array) -> Array:
            return unit * self.values(prediction, p)

        def times(step: Array) -> Array:
            if self.model.modes.forward:
                change = push(self.model, params, step)[1]
            else:
                length = (self.rounding(here) * self.y_squared) ** 0.25 + self.eps
                length *= inverse_or_zero(norm(step * here.scale))
                change = (self.model(params + length * step) - prediction) * inverse_or_zero(length)
            return jnp.stack([jnp.where(root > 0, root * change, 0), push(direct, params, step)[1]])

        def transposed(rows: Array) -> Array:
            return backward(root * rows[0]) + pull(direct, params)[1](rows[1])

        return times, transposed

    def curvature_along(self, here: Quadratic, step: Array) -> Array:
        return (self._operator(here)[0](step) ** 2).sum((0, 1))

    def inspect(self, here: Quadratic, is_due: Array) -> tuple[Quadratic, Inspection]:
        unknown = Inspection(here.gradient, here.loss + jnp.inf, jnp.zeros_like(here.loss))

        def measure() -> tuple[Quadratic, Inspection]:
            scaled = here._replace(scale=jnp.maximum(self._scale(here), here.scale / 2))
            step, decrement = self._conjugate_gradients(scaled)
            return scaled, unknown._replace(step=step, decrement=decrement)

        return lax.cond(is_due, measure, lambda: (here, unknown))

    def _scale(self, here: Quadratic) -> Array:
        """Hutchinson's estimate of the column norms, which frees steps from the units."""
        _, transposed = self._operator(here)
        shape = (2, len(self.observations.y))

        def add(i: Array, squares: Array) -> Array:
            noise = jax.random.normal(jax.random.key(i), shape, self.dtype)
            return (
                squares + transposed(jnp.broadcast_to(noise[..., None], (*shape, self.lanes))) ** 2
            )

        squares = lax.fori_loop(0, _SCALE_PROBES, add, jnp.zeros_like(here.params))
        return jnp.sqrt(squares / _SCALE_PROBES)

    def _conjugate_gradients(self, here: Quadratic) -> tuple[Array, Array]:
        """The Gauss-Newton step and its decrement, which is infinite unless it is small.

        The decrement grows with each iteration, so far from an optimum one is enough.
        """
        times, transposed = self._operator(here)
        unit = jnp.where(here.is_free, inverse_or_zero(here.scale), 0)
        tol = jnp.maximum(self.problem.limits.tol, 0.1)
        too_far = tol**2 * self.dispersion(here) + self.resolution(here)
        first = -here.gradient * unit
        enough = jnp.maximum(self.eps**0.75 * total(first**2), self.eps**2 * here.misfit)

        def is_open(state: Any) -> Array:
            _, _, residual, _, decrement = state
            return (total(residual**2) > enough) & (decrement <= too_far)

        def iterate(state: Any) -> Any:
            count, step, residual, direction, decrement = state
            image = times(direction * unit)
            squares = total(residual**2)
            rate = jnp.where(is_open(state), squares * inverse_or_zero((image**2).sum((0, 1))), 0)
            residual -= rate * unit * transposed(image)
            turned = residual + total(residual**2) * inverse_or_zero(squares) * direction
            return count + 1, step + rate * direction, residual, turned, decrement + rate * squares

        state = lax.while_loop(
            lambda state: is_open(state).any() & (state[0] < _MOST_CONJUGATE_STEPS),
            iterate,
            (0, jnp.zeros_like(first), first, first, jnp.zeros_like(here.loss)),
        )
        _, step, _, _, decrement = state
        return step * unit, jnp.where(is_open(state) | ~(decrement <= too_far), jnp.inf, decrement)
