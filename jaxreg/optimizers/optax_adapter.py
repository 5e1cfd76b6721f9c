"""Any optax optimizer, behind the `Optimizer` protocol."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg.core.numerics import inverse_or_zero
from jaxreg.core.protocols import Objective, Quadratic
from jaxreg.tracing.fingerprint import Keyed, freeze


class OptaxAdapter:
    """The transformation sees the mean loss, and parameters shaped like `init`."""

    curvature: ClassVar[Literal["none", "gauss-newton", "hessian"]] = "none"

    def __init__(
        self,
        transformation: Any,
        to_tree: Callable[[Array], Any],
        to_vector: Callable[[Any], Array],
    ) -> None:
        import optax

        self._transformation = optax.with_extra_args_support(transformation)
        self._to_tree, self._to_vector = to_tree, to_vector

    def keyed(self, params: jax.ShapeDtypeStruct) -> Keyed[Any]:
        """Keyed by what it computes, since each `optax.adam(0.1)` is a new object."""

        def first_step(params: Array) -> Any:
            state = self._transformation.init(self._to_tree(params))
            return self._update(jnp.sum, params, params, params[0], state)

        return Keyed(self, freeze(jax.make_jaxpr(first_step)(params)))

    def init(self, objective: Objective, params: Array) -> Any:
        return objective.map_lanes(lambda _, p: self._transformation.init(self._to_tree(p)), params)

    def propose(self, objective: Objective, here: Quadratic, state: Any) -> tuple[Array, Any]:
        per_weight = inverse_or_zero(objective.total_weight)
        gradient = jnp.where(here.is_free, here.gradient, 0) * per_weight
        step, state = objective.map_lanes(
            self._update, here.params, gradient, here.loss * per_weight, state
        )
        return here.params + step, state

    def judge(
        self, objective: Objective, here: Quadratic, trial: Quadratic, gain: Array, state: Any
    ) -> tuple[Array, Any]:
        return jnp.ones(gain.shape, bool), state

    def _update(
        self, mean_loss: Any, params: Array, gradient: Array, value: Array, state: Any
    ) -> tuple[Array, Any]:
        slopes = self._to_tree(gradient)
        updates, new = self._transformation.update(
            slopes,
            state,
            self._to_tree(params),
            value=value,
            grad=slopes,
            value_fn=lambda tree: mean_loss(self._to_vector(tree)),
        )
        return self._to_vector(updates), jax.tree.map(
            lambda a, b: jnp.asarray(a, b.dtype), new, state
        )
