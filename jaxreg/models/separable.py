"""The start of a curve that is linear in all but a few parameters, which give its shape.

The curve offers candidate shapes and the columns of each. The linear parameters of all are solved
at once, and the best fit is kept. Candidates made from x alone serve a whole batch that shares x.
"""

import functools
import math
from abc import abstractmethod
from collections.abc import Hashable, Iterator
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreg.models.curve import Curve, Known, Params, as_array, where
from jaxreg.models.sample import Sample, flat

# More candidates than this are ranked on a part of a long dataset, which bounds the memory.
_FEW_CANDIDATES, _ENOUGH_POINTS = 30, 4096
# The columns of ones. Their gain is the same for all shapes, and could drown the differences.
_LEVELS = ("offset", "level")


class Candidates(NamedTuple):
    shapes: Params  # arrays that broadcast together
    is_ladder: bool = False  # in steps along one line, so that the best may lie between two


class Separable(Curve):
    names: ClassVar[tuple[str, ...]]
    linear: ClassVar[tuple[str, ...]]  # the parameters that the curve is linear in
    ordered_by: ClassVar[str]  # the parameter that `rank` reads

    @abstractmethod
    def candidates(self, sample: Sample, known: Known) -> Iterator[Candidates]:
        """Shapes to try, in groups."""

    @abstractmethod
    def columns(self, shape: Params, x: Array, known: Known) -> dict[str, Array]:
        """What each coefficient multiplies. One that has a known parameter's name is held."""

    def assemble(self, found: Params, x: Array) -> Params:
        """The parameters, from a shape and its coefficients."""
        return found

    def rank(self, params: Params) -> Any:
        """What rises along equal parts of a sum."""
        return params[self.ordered_by]

    def sample(self, x: Any, y: Array, weights: Array) -> Sample:
        return Sample(flat(as_array(self, y, x), y), y.ravel(), weights.ravel())

    def start(self, x: Any, y: Array, weights: Array) -> Any:
        return self.start_given(x, y, weights, {})

    def start_given(self, x: Any, y: Array, weights: Array, known: Known) -> Any:
        return self.best_for(self.sample(x, y, weights), known)

    def best_for(self, sample: Sample, known: Known) -> Params:
        winners = (self._winner(own, sample, known) for own in self.candidates(sample, known))
        best = functools.reduce(lambda a, b: where(b["gain"] > a["gain"], b, a), winners)
        params = self.assemble(best, sample.x)
        return {name: known.get(name, params[name]) for name in self.names}

    def template(self) -> Params:
        return dict.fromkeys(self.names, 0.0)

    @property
    def signature(self) -> Hashable | None:
        # A user's subclass may read anything.
        return self if type(self).__module__.startswith(f"{__package__}.") else None

    def _winner(self, candidates: Candidates, sample: Sample, known: Known) -> Params:
        shapes = {name: known.get(name, value) for name, value in candidates.shapes.items()}
        shapes = {name: jnp.asarray(value, sample.y.dtype) for name, value in shapes.items()}
        grid = jnp.broadcast_shapes(*(value.shape for value in shapes.values()))
        is_thinned = math.prod(grid) > _FEW_CANDIDATES and len(sample.y) > _ENOUGH_POINTS
        fits = self._fits(shapes, sample.thinned(_ENOUGH_POINTS) if is_thinned else sample, known)
        gains = jnp.broadcast_to(fits["gain"], grid).ravel()
        best = gains.argmax()
        if candidates.is_ladder and grid:
            shapes = {name: _at_summit(value, gains, best) for name, value in shapes.items()}
            return self._fits(shapes, sample, known)
        found = {name: _pick(value, grid, best) for name, value in fits.items()}
        if is_thinned:
            return self._fits({name: found[name] for name in shapes}, sample, known)
        return found

    def _fits(self, shapes: Params, sample: Sample, known: Known) -> Params:
        """The shapes with their coefficients, and as "gain" the fall in the sum of squares."""
        columns = self.columns({name: v[..., None] for name, v in shapes.items()}, sample.x, known)
        found, gain = _solve(columns, sample, known)
        if "height" in found:
            gain = jnp.where(found["height"] * sample.sign < 0, -jnp.inf, gain)
        return shapes | found | {"gain": jnp.where(jnp.isfinite(gain), gain, -jnp.inf)}


def _solve(columns: dict[str, Array], sample: Sample, known: Known) -> tuple[Params, Array]:
    """Each candidate's normal equations, entry by entry, so that what is common is done once."""
    names = sorted(columns, key=lambda name: (name not in known, name not in _LEVELS))
    pairs = [(a, b) for i, a in enumerate(names) for b in names[i:]]
    gram = {(a, b): sample.dot(columns[a], columns[b]) for a, b in pairs}
    moments = {a: sample.dot(columns[a], sample.y) for a in names}
    least = {a: 100 * jnp.finfo(sample.y.dtype).eps * gram[a, a] for a in names}
    if sample.basis is not None:
        shares = {a: columns[a] @ (sample.basis * sample.weights).T for a in names}
        gram = {(a, b): gram[a, b] - (shares[a] * shares[b]).sum(-1) for a, b in pairs}
    found, ratios, gain = {}, {}, jnp.zeros((), sample.y.dtype)
    for i, a in enumerate(names):
        inverse = 0 if a in known else 1 / jnp.where(gram[a, a] > least[a], gram[a, a], jnp.inf)
        found[a] = known[a] if a in known else moments[a] * inverse
        if i or a not in _LEVELS:
            gain += found[a] * (2 * moments[a] - found[a] * gram[a, a])
        for j, b in enumerate(names[i + 1 :], i + 1):
            ratios[a, b] = gram[a, b] * inverse
            moments[b] -= gram[a, b] * found[a]
            for c in names[j:]:
                gram[b, c] -= ratios[a, b] * gram[a, c]
    for a, b in reversed(ratios):
        found[a] -= ratios[a, b] * found[b]
    return found, gain


def _pick(values: Array, grid: tuple[int, ...], position: Array) -> Array:
    values = jnp.asarray(values)
    if not values.ndim:
        return values
    return jnp.broadcast_to(values, grid).ravel().at[position].get(mode="promise_in_bounds")


def _at_summit(values: Array, gains: Array, best: Array) -> Array:
    """`values` where a parabola through the best gain and its neighbours peaks."""
    if not values.ndim:
        return values
    middle = jnp.clip(best, 1, len(gains) - 2)
    (left, top, right), (before, at, after) = (
        [_pick(own, gains.shape, middle + i) for i in (-1, 0, 1)] for own in (gains, values)
    )
    shift = (right - left) / (2 * (2 * top - left - right))
    shift = jnp.where((best == middle) & (abs(shift) <= 0.5), shift, best - middle)
    return at + shift * (after - before) / 2 + shift**2 * (after - 2 * at + before) / 2
