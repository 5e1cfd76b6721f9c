"""Tracing the start, and the canonical form, that a model offers."""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.curve import SelfStarting
from jaxreg.inputs.functions import Spec, explained
from jaxreg.inputs.layout import Layout, Skeleton, take_apart
from jaxreg.strategies.own_start import Offer
from jaxreg.tracing.program import trace


def template_of(model: SelfStarting, skeleton: Skeleton, x: Sequence[Spec], y: Spec) -> Any:
    """A tree like the model's parameters."""
    trees = [model.template()]

    def note(y: jax.Array, *x: jax.Array) -> None:
        first = _starts(model, skeleton.filled(x), y, jnp.ones_like(y.real), {}, {})[0]
        own, named = take_apart(first)  # here, since JAX would sort the keys of a result
        trees.append(own.filled([np.zeros(np.shape(leaf)) for _, leaf in named]))

    if trees[0] is None:
        jax.eval_shape(note, y, *x)
    return trees[-1]


def offer_of(
    model: SelfStarting,
    layout: Layout,
    is_known: np.ndarray,
    is_bounded: np.ndarray,
    skeleton: Skeleton,
    x: Sequence[Spec],
    y: Spec,
    *,
    is_complex: bool,
) -> Offer:
    """`is_known` marks the entries that `init` or `fixed` give."""

    def start(vectors: jax.Array, y: jax.Array, weights: jax.Array, *x: jax.Array) -> jax.Array:
        given, lower, upper = vectors
        if is_complex:
            y, weights = jax.lax.complex(y[..., 0], y[..., 1]), weights[..., 0]
        known = {layout.names[i]: given[i] for i in np.flatnonzero(is_known)}
        places = np.flatnonzero(is_bounded & ~is_known)
        bounds = {layout.names[i]: (lower[i], upper[i]) for i in places}
        trees = _starts(model, skeleton.filled(x), y, weights, known, bounds)
        found = jnp.where(is_known, given, jnp.stack([vector("start", tree) for tree in trees]))
        if not bounds:
            return found
        forms = jnp.stack(list(map(canonical, found)))
        fit_in = ((forms >= lower) & (forms <= upper) & ((forms == given) | ~is_known)).all(1)
        return jnp.where(fit_in[:, None], forms, found)

    def canonical(params: jax.Array) -> jax.Array:
        with explained("The model's canonical"):
            return vector("canonical", model.canonical(layout.tree(params)))

    def vector(method: str, tree: Any) -> jax.Array:
        shapes = {name: np.shape(leaf) for name, leaf in take_apart(tree)[1]}
        if shapes != (wanted := dict(zip(layout.leaf_names, layout.shapes, strict=True))):
            raise ValueError(f"The model's {method} must give the shapes {wanted}, not {shapes}.")
        return jnp.asarray(layout.vector(tree), y.dtype)

    def traced() -> Offer:
        params = Spec((layout.size,), y.dtype)
        has_form = type(model).canonical is not SelfStarting.canonical
        return Offer(
            None if is_known.all() else trace(start, Spec((3, layout.size), y.dtype), y, y, *x),
            trace(canonical, params) if has_form else None,
        )

    key = (
        (is_known + 2 * is_bounded).tobytes(),
        skeleton.key,
        tuple(x),
        y,
        is_complex,
        jax.config.jax_enable_x64,
    )
    return traced() if model.signature is None else _cached(model.signature, key, traced)


def _starts(model: SelfStarting, x: Any, y: Any, weights: Any, *given: Any) -> list[Any]:
    with explained("The model's start"):
        found = model.start_given(x, y, weights, *given)
        trees = list(found) if inspect.isgenerator(found) else [found]
    if not trees or trees[0] is None:
        raise TypeError("The model's start must return parameters, or yield several.")
    return trees


def _cached(signature: Hashable, key: Hashable, traced: Callable[[], Offer]) -> Offer:
    known = _offers(signature, key)
    known[:] = known or [traced()]
    return known[0]


@functools.lru_cache(maxsize=256)
def _offers(signature: Hashable, key: Hashable) -> list[Offer]:
    """Holds a model's offer, once it has been traced."""
    return []
