"""Optimizers that solve the local quadratic."""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreg.core.numerics import norm
from jaxreg.core.protocols import Objective, Quadratic
from jaxreg.optimizers.line_search import backtrack


class _Trust(NamedTuple):
    damping: Array
    growth: Array
    scale: Array
    promised: Array  # the gain that the proposal should bring; zero if it is not to be trusted


@dataclass(frozen=True)
class LevenbergMarquardt:
    """Gauss-Newton steps, damped as far as the quadratic has proved wrong. The default.

    It follows Nielsen's rule for the damping and Moré's scaling with a fading memory. On the
    careful path it starts cautiously and follows curved valleys by geodesic acceleration.
    """

    curvature: ClassVar[Literal["none", "gauss-newton", "hessian"]] = "gauss-newton"

    def init(self, objective: Objective, params: Array) -> _Trust:
        ones = jnp.ones_like(params[0])
        damping = 1.0 if objective.is_careful else 0.1
        return _Trust(damping * ones, 2 * ones, jnp.zeros_like(params), ones)

    def propose(self, objective: Objective, here: Quadratic, state: _Trust) -> tuple[Array, _Trust]:
        scale = jnp.maximum(state.scale, here.scale)
        move = objective.solve(here, jnp.sqrt(state.damping) * scale)
        step, promised = move.step, objective.predicted_gain(here, move.step)
        if objective.is_careful:
            bend = objective.acceleration(here, move)
            is_gentle = 2 * norm(bend * scale) <= 0.75 * norm(step * scale)
            is_usable = jnp.isfinite(norm(bend * scale))
            step += jnp.where(is_gentle, bend / 2, 0)
            promised = jnp.where(is_gentle | ~is_usable, promised, 0)
        return here.params + step, state._replace(scale=scale, promised=promised)

    def judge(
        self, objective: Objective, here: Quadratic, trial: Quadratic, gain: Array, state: _Trust
    ) -> tuple[Array, _Trust]:
        accepts = (gain > 0) & (state.promised > 0)
        steepest_fall = 1 / 3 if objective.is_careful else 1 / 10
        relief = jnp.maximum(steepest_fall, 1 - (2 * gain / state.promised - 1) ** 3)
        eps = jnp.finfo(gain.dtype).eps
        damping = state.damping * jnp.where(accepts, relief, state.growth)
        return accepts, state._replace(
            damping=jnp.maximum(damping, eps**2),
            growth=jnp.where(accepts, 2, 2 * state.growth),
            scale=jnp.where(accepts, state.scale / 2, state.scale),
        )


@dataclass(frozen=True)
class Newton(LevenbergMarquardt):
    """Damped steps on the full Hessian. Choose it where residuals are large at the optimum."""

    curvature = "hessian"


@dataclass(frozen=True)
class GaussNewton:
    """Undamped steps with a line search. Quick from a good start, lost more easily from a bad."""

    curvature: ClassVar[Literal["none", "gauss-newton", "hessian"]] = "gauss-newton"

    def init(self, objective: Objective, params: Array) -> Array:
        return jnp.ones_like(params[0])

    def propose(self, objective: Objective, here: Quadratic, length: Array) -> tuple[Array, Array]:
        return here.params + length * objective.solve(here, 0.0).step, length

    def judge(
        self, objective: Objective, here: Quadratic, trial: Quadratic, gain: Array, length: Array
    ) -> tuple[Array, Array]:
        accepts, share = backtrack(here, trial, gain)
        return accepts, jnp.where(accepts, jnp.minimum(4 * length, 1), share * length)
