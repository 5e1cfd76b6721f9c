"""Choosing among sets of parameters, with their names kept in order."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.numerics import namespace


def mapped(function: Callable[..., Any], like: Any, *trees: Any) -> Any:
    """`jax.tree.map` over `trees`, with the names in the order of `like` and not sorted."""
    if type(like) is dict:
        return {key: mapped(function, like[key], *(tree[key] for tree in trees)) for key in like}
    if type(like) is list:
        return [mapped(function, *items) for items in zip(like, *trees, strict=True)]
    return jax.tree.map(function, *trees)


def where(condition: Any, yes: Any, no: Any) -> Any:
    return mapped(lambda a, b: namespace(condition, a, b).where(condition, a, b), no, yes, no)


def contenders(starts: Any, misfits: Any, ratio: float, most: int) -> Iterator[Any]:
    """The best few of `starts`, whose leaves have a row for each.

    The very best stands in for one that is `ratio` times worse, since a repeat is not fitted.
    """
    left = jnp.where(jnp.isnan(misfits), jnp.inf, misfits)
    best, limit = left.argmin(), ratio * left.min()
    for _ in range(min(most, len(misfits))):
        row = jnp.where(left.min() < limit, left.argmin(), best)
        yield mapped(operator.itemgetter(row), starts, starts)
        left = jnp.where(np.arange(len(left)) == row, jnp.inf, left)


def stacked(trees: Sequence[Any]) -> Any:
    return mapped(lambda *leaves: jnp.stack(leaves), trees[0], *trees)


def in_order(items: Sequence[Any], key: Callable[[Any], Any]) -> list[Any]:
    """A stable sort by exchanges, which runs along the lanes as a library's sort would not."""
    items = list(items)
    for end in reversed(range(len(items))):
        for i in range(end):
            left, right = items[i : i + 2]
            is_wrong = key(left) > key(right)
            items[i : i + 2] = where(is_wrong, right, left), where(is_wrong, left, right)
    return items
