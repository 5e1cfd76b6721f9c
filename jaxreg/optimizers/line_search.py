"""A backtracking line search, one trial for each step of the engine's loop."""

import jax.numpy as jnp
from jax import Array

from jaxreg.core.numerics import total
from jaxreg.core.protocols import Quadratic


def backtrack(here: Quadratic, trial: Quadratic, gain: Array) -> tuple[Array, Array]:
    """Armijo's test, and the share of the step to try next where it fails."""
    promised = total(here.gradient * (here.params - trial.params))
    vertex = promised / (2 * (promised - gain))  # of the parabola through what is known
    share = jnp.clip(jnp.where(promised > 0, jnp.nan_to_num(vertex), 0.5), 0.1, 0.5)
    return (gain > 0) & (gain >= 1e-4 * promised), share
