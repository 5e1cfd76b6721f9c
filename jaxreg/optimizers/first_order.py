"""Optimizers that need only the gradient."""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreg.core.numerics import choose, inverse_or_zero, total
from jaxreg.core.protocols import Objective, Quadratic
from jaxreg.optimizers.line_search import backtrack


def _preconditioner(here: Quadratic) -> Array:
    return jnp.where(here.is_free, inverse_or_zero(here.scale) ** 2, 0)


@dataclass(frozen=True)
class GradientDescent:
    """Steepest descent.

    By default a line search sets each step, in parameters scaled so that units do not matter.
    With a `learning_rate`, each step is that rate times the gradient of the mean loss, unscaled.
    """

    learning_rate: float | None = None

    curvature: ClassVar[Literal["none", "gauss-newton", "hessian"]] = "none"

    def __post_init__(self) -> None:
        if self.learning_rate is not None and not 0 < self.learning_rate < float("inf"):
            raise ValueError("learning_rate must be positive, or None for a line search.")

    def init(self, objective: Objective, params: Array) -> Array:
        return jnp.full_like(params[0], 0.1 / len(params))

    def propose(self, objective: Objective, here: Quadratic, rate: Array) -> tuple[Array, Array]:
        if self.learning_rate is not None:
            mean_gradient = here.gradient * inverse_or_zero(objective.total_weight)
            return here.params - self.learning_rate * mean_gradient, rate
        return here.params - rate * _preconditioner(here) * here.gradient, rate

    def judge(
        self, objective: Objective, here: Quadratic, trial: Quadratic, gain: Array, rate: Array
    ) -> tuple[Array, Array]:
        if self.learning_rate is not None:
            return jnp.ones(gain.shape, bool), rate
        accepts, share = backtrack(here, trial, gain)
        # Barzilai and Borwein's rate, from the curvature that this step met.
        step, turn = trial.params - here.params, trial.gradient - here.gradient
        secant = total(step * turn) * inverse_or_zero(total(turn**2 * _preconditioner(here)))
        return accepts, jnp.where(accepts, jnp.where(secant > 0, secant, 2 * rate), share * rate)


class _Memory(NamedTuple):
    steps: Array  # newest first; zeros until filled
    turns: Array  # the change in gradient over each step
    length: Array


@dataclass(frozen=True)
class LBFGS:
    """Limited-memory BFGS with a line search. The first choice for many parameters."""

    memory: int = 10

    curvature: ClassVar[Literal["none", "gauss-newton", "hessian"]] = "none"

    def __post_init__(self) -> None:
        if self.memory < 1:
            raise ValueError("memory must be at least 1.")

    def init(self, objective: Objective, params: Array) -> _Memory:
        empty = jnp.zeros((self.memory, *params.shape), params.dtype)
        return _Memory(empty, empty, jnp.ones_like(params[0]))

    def propose(
        self, objective: Objective, here: Quadratic, state: _Memory
    ) -> tuple[Array, _Memory]:
        def pair(i: Array | int) -> tuple[Array, Array, Array]:
            step, turn = (jnp.where(here.is_free, a[i], 0) for a in (state.steps, state.turns))
            return step, turn, inverse_or_zero(total(step * turn))

        def remove(direction: Array, i: Array) -> tuple[Array, Array]:
            step, turn, inverse = pair(i)
            share = inverse * total(step * direction)
            return direction - share * turn, share

        def restore(direction: Array, saved: tuple[Array, Array]) -> tuple[Array, None]:
            step, turn, inverse = pair(saved[0])
            return direction + (saved[1] - inverse * total(turn * direction)) * step, None

        ages, metric = jnp.arange(self.memory), _preconditioner(here)
        direction, shares = lax.scan(remove, jnp.where(here.is_free, -here.gradient, 0), ages)
        _, turn, inverse = pair(0)
        rate = inverse_or_zero(inverse * total(turn**2 * metric))
        rate = jnp.where(rate > 0, rate, 0.1 / len(here.params))
        direction, _ = lax.scan(restore, rate * metric * direction, (ages, shares), reverse=True)
        return here.params + state.length * direction, state

    def judge(
        self, objective: Objective, here: Quadratic, trial: Quadratic, gain: Array, state: _Memory
    ) -> tuple[Array, _Memory]:
        accepts, share = backtrack(here, trial, gain)
        step, turn = trial.params - here.params, trial.gradient - here.gradient
        is_convex = total(step * turn) > 0
        old = state.steps, state.turns
        new = tuple(
            jnp.vstack([a[None], past[:-1]]) for a, past in zip((step, turn), old, strict=True)
        )
        steps, turns = choose(accepts & is_convex, new, old)
        length = jnp.where(accepts, jnp.where(is_convex, 1, 2 * state.length), share * state.length)
        # A direction that fails at any length comes from a memory gone stale, as at a new bound.
        is_stale = (length < 1e-6) & (total(abs(steps[0])) > 0)
        fresh = self.init(objective, here.params)
        return accepts, choose(is_stale, fresh, _Memory(steps, turns, length))
