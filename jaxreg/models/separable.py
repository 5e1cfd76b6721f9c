"""The start of a curve that is linear in all but a few parameters, which give its shape.

The curve offers candidate shapes and the columns of each. The linear parameters of all are solved
at once, and the best fit is kept. Candidates made from x alone serve a whole batch that shares x.
"""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.core.curve import Bounds, Known
from jaxreg.models.curve import Curve, Params, as_array, clipped
from jaxreg.models.sample import Sample, flat, sample_of
from jaxreg.models.trees import where

# More candidates than this are ranked on a part of a long dataset, which bounds the memory.
_FEW_CANDIDATES, _ENOUGH_POINTS = 30, 4096
# The columns of ones. Their gain is the same for all shapes, and could drown the differences.
_LEVELS = ("offset", "level")


class Ladder(NamedTuple):
    """Shapes along one line, where the best may lie between two rungs."""

    rungs: int
    shapes_at: Callable[[Array], Params]  # from 0 to `rungs - 1`


Candidates = Params | Ladder  # the first are shapes, as arrays that broadcast together


class Separable(Curve):
    names: ClassVar[tuple[str, ...]]
    linear: ClassVar[tuple[str, ...]]  # the parameters that the curve is linear in
    ordered_by: ClassVar[str]  # the parameter that `rank` reads

    @abstractmethod
    def candidates(self, sample: Sample, known: Known) -> Iterator[Candidates]:
        """Shapes to try, in groups."""

    @abstractmethod
    def columns(self, shape: Params, x: Array, known: Known) -> dict[str, Array]:
        """What each coefficient multiplies. One named for a known or bounded parameter obeys it."""

    def assemble(self, found: Params, x: Array) -> Params:
        """The parameters, from a shape and its coefficients."""
        return found

    def limits(self, shape: Params, sample: Sample) -> Bounds:
        """The bounds on the coefficients."""
        return sample.bounds

    def admits(self, found: Params, sample: Sample) -> Any:
        """Which candidates are of the kind that `sample` asks for."""
        return True

    def rank(self, params: Params) -> Any:
        """What rises along equal parts of a sum."""
        return params[self.ordered_by]

    def sample(self, x: Any, y: Array, weights: Array) -> Sample:
        return sample_of(flat(as_array(self, y, x), y), y, weights)

    def start(self, x: Any, y: Array, weights: Array) -> Any:
        return self.start_given(x, y, weights, {}, {})

    def start_given(self, x: Any, y: Array, weights: Array, known: Known, bounds: Bounds) -> Any:
        return self.best_for(self.sample(x, y, weights)._replace(bounds=bounds), known)

    def best_for(self, sample: Sample, known: Known) -> Params:
        winners = (self._winner(own, sample, known) for own in self.candidates(sample, known))
        best = functools.reduce(lambda a, b: where(b["gain"] > a["gain"], b, a), winners)
        return self._params(best, sample, known)

    def template(self) -> Params:
        return dict.fromkeys(self.names, 0.0)

    @property
    def signature(self) -> Hashable | None:
        # A user's subclass may read anything.
        return self if type(self).__module__.startswith(f"{__package__}.") else None

    def _params(self, found: Params, sample: Sample, known: Known) -> Params:
        params = self.assemble(found, sample.x)
        return {name: known.get(name, params[name]) for name in self.names}

    def _winner(self, shapes: Candidates, sample: Sample, known: Known) -> Params:
        if isinstance(shapes, Ladder):
            return self._fits(self._summit(shapes, sample, known), sample, known)
        count = math.prod(jnp.broadcast_shapes(*map(jnp.shape, shapes.values())))
        is_thinned = count > _FEW_CANDIDATES and len(sample.y) > _ENOUGH_POINTS
        fits = self._fits(shapes, sample.thinned(_ENOUGH_POINTS) if is_thinned else sample, known)
        grid, best = fits["gain"].shape, fits["gain"].argmax()
        found = {name: _pick(values, grid, best) for name, values in fits.items()}
        if is_thinned:
            return self._fits({name: found[name] for name in shapes}, sample, known)
        return found

    def _summit(self, ladder: Ladder, sample: Sample, known: Known) -> Params:
        """By a parabola and then a narrower one, which save the fit more than they cost."""

        def gains_at(places: Array) -> Array:
            gains = self._fits(ladder.shapes_at(places), sample, known)["gain"]
            return jnp.broadcast_to(gains, places.shape)

        gains = gains_at(jnp.arange(ladder.rungs, dtype=sample.y.dtype))
        rung = jnp.clip(gains.argmax(), 1, ladder.rungs - 2)
        place = rung + _vertex([_pick(gains, gains.shape, rung + i) for i in (-1, 0, 1)], most=1)
        place += 0.15 * _vertex(gains_at(place + 0.15 * np.arange(-1, 2)), most=2.5)
        return ladder.shapes_at(jnp.clip(place, 0, ladder.rungs - 1))

    def _fits(self, shapes: Params, sample: Sample, known: Known) -> Params:
        """The shapes with their coefficients, and as "gain" the fall in the sum of squares."""
        shapes = {n: jnp.asarray(known.get(n, v), sample.y.dtype) for n, v in shapes.items()}
        shapes = {name: clipped(v, name, sample.bounds) for name, v in shapes.items()}
        along = {name: v[..., None] for name, v in shapes.items()}
        columns = self.columns(along, sample.x, {**sample.bounds, **known})
        found, gain = _solve(columns, sample, known, self.limits(shapes, sample))
        gain = jnp.where(self.admits(shapes | found, sample), gain, -jnp.inf)
        return shapes | found | {"gain": jnp.where(jnp.isfinite(gain), gain, -jnp.inf)}


def _solve(
    columns: dict[str, Array], sample: Sample, known: Known, limits: Bounds
) -> tuple[Params, Array]:
    """Each candidate's normal equations, entry by entry, so that what is common is done once."""
    names = sorted(columns, key=lambda name: (name not in known, name not in _LEVELS))
    pairs = [(a, b) for i, a in enumerate(names) for b in names[i:]]
    gram = {(a, b): sample.dot(columns[a], columns[b]) for a, b in pairs}
    moments = {a: sample.dot(columns[a], sample.y) for a in names}
    least = {a: 100 * jnp.finfo(sample.y.dtype).eps * gram[a, a] for a in names}
    if sample.basis is not None:
        weighted = sample.basis * sample.weights
        shares = {a: jnp.einsum("kn,...n->k...", weighted, columns[a]) for a in names}
        gram = {(a, b): gram[a, b] - sum(map(jnp.multiply, shares[a], shares[b])) for a, b in pairs}
    whole = dict(gram)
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
    if limits.keys().isdisjoint(names):
        return found, gain
    moves = _into(limits, found, whole, [name for name in names if name not in known])
    gain -= sum((1 + (a != b)) * moves[a] * moves[b] * entry for (a, b), entry in whole.items())
    return {a: found[a] + moves[a] for a in names}, gain


def _into(limits: Bounds, found: Params, gram: dict[Any, Array], free: list[str]) -> Params:
    """The moves that bring coefficients within their limits, by a few sweeps of them in turn."""
    moves = {a: clipped(found[a], a, limits) - found[a] for a in found}
    for a in free * 2:
        pull = sum(gram.get((a, b), gram.get((b, a))) * moves[b] for b in found if b != a)
        wanted = found[a] - pull / jnp.where(gram[a, a] > 0, gram[a, a], jnp.inf)
        moves[a] = clipped(wanted, a, limits) - found[a]
    return moves


def _pick(values: Array, grid: tuple[int, ...], position: Array) -> Array:
    values = jnp.asarray(values)
    if not values.ndim:
        return values
    return jnp.broadcast_to(values, grid).ravel().at[position].get(mode="promise_in_bounds")


def _vertex(values: Any, most: float) -> Array:
    """Where the parabola through values at -1, 0 and 1 is highest, no farther out than `most`."""
    left, middle, right = values
    bend = 2 * middle - left - right
    at = jnp.where(bend > 0, (right - left) / (2 * bend), most * jnp.sign(right - left))
    return jnp.clip(jnp.where(jnp.isnan(at), 0, at), -most, most)
