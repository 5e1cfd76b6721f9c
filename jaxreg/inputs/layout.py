"""A tree of parameters as a flat vector with names, in the order the user wrote."""

import difflib
import functools
import itertools
import math
import numbers
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import DictKey, GetAttrKey

from jaxreg.core.numerics import namespace
from jaxreg.inputs.arrays import Each
from jaxreg.tracing.fingerprint import freeze


@jax.tree_util.register_pytree_with_keys_class
class _InOrder:
    """Flattens as a dict would without the sorting of keys, and unflattens to a plain dict."""

    def __init__(self, items: dict[Any, Any]) -> None:
        self.items = {key: _in_order(value) for key, value in items.items()}

    def tree_flatten_with_keys(self) -> tuple[list[Any], tuple[Any, ...]]:
        return [(DictKey(key), value) for key, value in self.items.items()], tuple(self.items)

    @staticmethod
    def tree_unflatten(keys: tuple[Any, ...], values: Any) -> dict[Any, Any]:
        return dict(zip(keys, values, strict=True))


def _in_order(tree: Any) -> Any:
    return jax.tree.map(
        lambda node: _InOrder(node) if type(node) is dict else node,
        tree,
        is_leaf=lambda node: type(node) is dict,
    )


def joined(name: str, path: Sequence[Any]) -> str:
    """The name of what lies along `path` from `name`."""
    for key in path:
        part = key.name if isinstance(key, GetAttrKey) else getattr(key, "key", None)
        if isinstance(part, str):
            name = f"{name}.{part}" if name else part
        else:
            name = f"{name or 'p'}[{getattr(key, 'idx', part)}]"
    return name


def is_number(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return False
    if isinstance(leaf, bool | str | type):
        return False
    return isinstance(leaf, numbers.Number | Each) or hasattr(leaf, "__array__")


class Skeleton:
    """A tree without its numbers, which can be filled with others."""

    def __init__(self, structure: Any, leaves: Sequence[Any]) -> None:
        self._structure = structure
        self._static = {i: leaf for i, leaf in enumerate(leaves) if not is_number(leaf)}

    @property
    def key(self) -> Hashable:
        return self._structure, freeze(self._static)

    def filled(self, values: Sequence[Any], *, keep_static: bool = True) -> Any:
        rest = iter(values)
        leaves = [
            (self._static[i] if keep_static else None) if i in self._static else next(rest)
            for i in range(self._structure.num_leaves)
        ]
        return jax.tree.unflatten(self._structure, leaves)


def take_apart(tree: Any) -> tuple[Skeleton, list[tuple[str, Any]]]:
    """A tree's skeleton, and its numbers with their names."""
    found, structure = jax.tree.flatten_with_path(_in_order(tree))
    named = [(joined("", path) or "p", leaf) for path, leaf in found if is_number(leaf)]
    return Skeleton(structure, [leaf for _, leaf in found]), named


class Span(NamedTuple):
    """Neighbouring entries of the flat vector, and their shape if they are one array."""

    start: int
    stop: int
    shape: tuple[int, ...] | None


class Layout:
    def __init__(
        self, skeleton: Skeleton, leaf_names: Sequence[str], shapes: Sequence[tuple[int, ...]]
    ) -> None:
        self.skeleton, self.leaf_names, self.shapes = skeleton, tuple(leaf_names), tuple(shapes)
        edges = [0, *itertools.accumulate(map(math.prod, shapes))]
        self.spans = tuple(map(Span, edges, edges[1:], shapes))
        self.size = edges[-1]

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(
            name + (f"[{','.join(map(str, index))}]" if shape else "")
            for name, shape in zip(self.leaf_names, self.shapes, strict=True)
            for index in np.ndindex(shape)
        )

    def tree(self, flat: Any, *, keep_static: bool = True) -> Any:
        """A tree like the user's from a vector, which may have batch axes in front."""
        batch = flat.shape[:-1]
        leaves = [
            flat[..., span.start : span.stop].reshape(batch + shape)[()]
            for span, shape in zip(self.spans, self.shapes, strict=True)
        ]
        return self.skeleton.filled(leaves, keep_static=keep_static)

    def vector(self, tree: Any) -> Any:
        """The reverse of `tree`, for one dataset. Dicts may have their keys in any order."""
        found = dict(take_apart(tree)[1])
        leaves = [namespace(found[name]).ravel(found[name]) for name in self.leaf_names]
        return namespace(*leaves).concatenate(leaves)

    def find(self, name: str, argument: str) -> Span:
        """The entries that a name covers: a leaf, a subtree, or one entry of an array."""
        if name in self.leaf_names:
            return self.spans[self.leaf_names.index(name)]
        spans = list(self._within(name))
        if spans and sum(s.stop - s.start for s in spans) == spans[-1].stop - spans[0].start:
            return Span(spans[0].start, spans[-1].stop, None)
        if (entry := name.replace(", ", ",")) in self.names:
            position = self.names.index(entry)
            return Span(position, position + 1, ())
        close = difflib.get_close_matches(name, self.leaf_names, 1)
        raise ValueError(
            f"{argument} names {name!r}, which is not a parameter. "
            + (f"Did you mean {close[0]!r}? " if close else "")
            + f"The parameters are {', '.join(self.leaf_names[:20])}."
        )

    def _within(self, name: str) -> Iterator[Span]:
        for leaf, span in zip(self.leaf_names, self.spans, strict=True):
            if not name or leaf.startswith((f"{name}.", f"{name}[")):
                yield span
