"""Sums of models."""

import functools
import operator
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from jax import Array

from jaxreg.core.curve import Bounds, Known
from jaxreg.core.linear import LinearModel
from jaxreg.models.curve import Addable, Curve
from jaxreg.models.greedy import Search
from jaxreg.models.linear import Linear
from jaxreg.models.separable import Separable
from jaxreg.models.trees import in_order


def added(left: Any, right: Any) -> Any:
    if isinstance(left, int) and left == 0:  # as `sum` begins
        return right
    if not (isinstance(left, Addable) and isinstance(right, Addable)):
        return NotImplemented
    parts = (own.parts if isinstance(own, Sum) else (own,) for own in (left, right))
    return Sum(functools.reduce(operator.add, parts))


@dataclass(frozen=True, repr=False)
class Sum(Curve):
    """What `+` makes of models. Its parameters are a list with an entry for each part."""

    parts: tuple[Any, ...]

    def __post_init__(self) -> None:
        for part in self.parts:
            if isinstance(part, LinearModel) and part.link not in (None, "identity"):
                raise ValueError(
                    f"{part!r} cannot be part of a sum, whose parts add on the scale of y. "
                    "Leave out the link."
                )

    def __call__(self, params: Any, x: Any) -> Any:
        if not isinstance(params, list | tuple) or len(params) != len(self.parts):
            raise ValueError(
                f"The parameters of {self!r} must be a list with an entry for each part."
            )
        values = (part(own, x) for part, own in zip(self.parts, params, strict=True))
        return functools.reduce(operator.add, values)

    def start(self, x: Any, y: Array, weights: Array) -> Iterator[list[Any]]:
        return self.start_given(x, y, weights, {}, {})

    def start_given(
        self, x: Any, y: Array, weights: Array, known: Known, bounds: Bounds
    ) -> Iterator[list[Any]]:
        return Search(
            self.parts, x, y, weights, self._by_part(known), self._by_part(bounds)
        ).starts()

    def _by_part(self, named: Known) -> list[Known]:
        return [
            {
                _unprefixed(name): value
                for name, value in named.items()
                if name.startswith(f"p[{i}]")
            }
            for i in range(len(self.parts))
        ]

    def faults(self, x: Any) -> list[tuple[Any, str]]:
        return [own for part in self.parts if isinstance(part, Curve) for own in part.faults(x)]

    def canonical(self, params: Any) -> list[Any]:
        pairs = zip(self.parts, params, strict=True)
        found = [part.canonical(own) if isinstance(part, Curve) else own for part, own in pairs]
        for kind in dict.fromkeys(part for part in self.parts if isinstance(part, Separable)):
            places = [i for i, part in enumerate(self.parts) if part == kind]
            for i, own in zip(places, in_order([found[i] for i in places], kind.rank), strict=True):
                found[i] = own
        return found

    def template(self) -> list[Any] | None:
        if any(isinstance(part, Linear) for part in self.parts):  # whose size depends on x
            return None
        trees = [p.template() if isinstance(p, Curve) else p.zeros([(1,)]) for p in self.parts]
        return None if any(tree is None for tree in trees) else trees

    @property
    def bounds(self) -> Bounds:
        return {
            _prefixed(i, name): pair
            for i, part in enumerate(self.parts)
            for name, pair in getattr(part, "bounds", {}).items()
        }

    @property
    def log_scaled(self) -> tuple[str, ...]:
        names = (getattr(part, "log_scaled", ()) for part in self.parts)
        return tuple(_prefixed(i, name) for i, own in enumerate(names) for name in own)

    @property
    def signature(self) -> Hashable | None:
        signatures = tuple(part.signature for part in self.parts)
        return None if None in signatures else (Sum, signatures)

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.parts))


def _prefixed(position: int, name: str) -> str:
    """A part's name for a parameter, as the sum has it. A bare array or list is called `p`."""
    return f"p[{position}]" + (name[1:] if name.partition("[")[0] == "p" else f".{name}")


def _unprefixed(name: str) -> str:
    rest = name.partition("]")[2]
    return rest[1:] if rest.startswith(".") else f"p{rest}"
