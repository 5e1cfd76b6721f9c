"""Losses and optimizers in the form by which compilations are found."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.protocols import Loss, Optimizer
from jaxreg.inputs.functions import Spec
from jaxreg.inputs.parameters import Parameters
from jaxreg.losses.linked import Linked
from jaxreg.optimizers.optax_adapter import OptaxAdapter
from jaxreg.tracing.fingerprint import Keyed, by_attributes


def keyed_loss(loss: Loss) -> Keyed[Loss]:
    """The loss's program has its own key, and only a family's methods read its attributes."""
    if isinstance(loss, Linked):
        return Keyed(loss, (keyed_loss(loss.base), loss.name))
    return Keyed(loss, type(loss)) if type(loss).rejects is Loss.rejects else by_attributes(loss)


def keyed_optimizer(
    optimizer: Any, own: Parameters, is_held: np.ndarray, dtype: np.dtype
) -> Keyed[Optimizer]:
    if isinstance(optimizer, Optimizer):
        return by_attributes(optimizer)
    layout, loss_layout, free = own.layout, own.loss_layout, np.flatnonzero(~is_held)
    size, has_fixed = own.size, is_held.any()

    def to_tree(vector: jax.Array) -> Any:
        flat = jnp.zeros(size, vector.dtype).at[free].set(vector) if has_fixed else vector
        tree = layout.tree(flat[: layout.size], keep_static=False)
        return (tree, flat[layout.size :]) if loss_layout.size else tree

    def to_vector(tree: Any) -> jax.Array:
        flat = (
            jnp.append(layout.vector(tree[0]), tree[1]) if loss_layout.size else layout.vector(tree)
        )
        return flat[free] if has_fixed else flat

    return OptaxAdapter(optimizer, to_tree, to_vector).keyed(Spec((len(free),), dtype))
