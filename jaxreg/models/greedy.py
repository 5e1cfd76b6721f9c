"""The starts of a sum: one part after another, each fitted to what the others cannot explain."""

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg.core.curve import Bounds, Known
from jaxreg.core.linear import LinearModel
from jaxreg.models.curve import Params, clipped
from jaxreg.models.peaks import Peak
from jaxreg.models.sample import Sample, flat
from jaxreg.models.separable import Separable
from jaxreg.models.trees import contenders, mapped, stacked

Placed = dict[int, Any]  # the parameters of the parts found so far, by position
Entry = tuple[int, str, tuple[int, ...]]  # a part's position, a key, and an index into its array

# On a baseline, a dip between two peaks can explain more than either. So peaks are sought in
# several ways: the sign of all but the last, that of the last, and a limit on their widths.
_WAYS = ((1, 1, np.inf), (-1, -1, np.inf), (1, -1, 0.1), (-1, 1, 0.1))
# A peak that covers two leaves little to find the second by, so it is also split. These are the
# shift and the width of each piece, in half widths of the whole.
_SPLITS = (
    ((-0.5, 0.6), (0.5, 0.6)),
    ((-0.6, 0.5), (0.15, 0.9)),
    ((0.6, 0.5), (-0.15, 0.9)),
    ((0.0, 0.4), (0.0, 1.2)),
)


@dataclass(frozen=True)
class Search:
    parts: Sequence[Any]
    x: Any
    y: Array
    weights: Array
    known: Sequence[Known]  # for each part
    bounds: Sequence[Bounds]

    def starts(self) -> Iterator[list[Any]]:
        shapes = [np.shape(leaf) for leaf in jax.tree.leaves(self.x)]
        baseline = {
            i: self._given(i, part.zeros(shapes))
            for i, part in enumerate(self.parts)
            if isinstance(part, LinearModel)
        }
        # A part of which something is known claims its feature before another can.
        curves = sorted({*range(len(self.parts))} - {*baseline}, key=lambda i: -len(self.known[i]))
        peaks = [i for i in curves if isinstance(self.parts[i], Peak)]
        others = [i for i in curves if i not in peaks]
        order, first = others + peaks, self._built(baseline, others)
        # Those that were placed before the last was there are placed again.
        found = self._with_peaks(first, peaks, order) if peaks else [self._built(first, order[:-1])]
        if others and any(self.parts[i] != self.parts[order[0]] for i in order):
            found.append(self._built(baseline, order[::-1] + order[:0:-1]))
        # One at a time, which keeps a tile of datasets in cache and compiles once.
        rows, misfits = lax.map(self._judged, stacked(found + self._exchanged(found, peaks)))
        like = first | {i: self.parts[i].template() for i in peaks}  # JAX has sorted the names
        starts = [mapped(jnp.asarray, like[i], rows[i]) for i in range(len(self.parts))]
        return contenders(starts, misfits, ratio=4, most=8)

    def _with_peaks(self, first: Placed, peaks: list[int], order: list[int]) -> list[Placed]:
        def one_way(way: Array) -> tuple[Placed, Placed]:
            wishes = {i: {"sign": way[int(i == peaks[-1])], "widest": way[2]} for i in peaks}
            fewer = self._built(first, peaks[:-1], wishes)
            return self._built(fewer, order[-1:] + order[:-1], wishes), fewer

        ways = np.array(_WAYS[: 2 * len(peaks)], self.y.dtype)
        whole, fewer = (
            [jax.tree.map(operator.itemgetter(k), rows) for k in range(len(ways))]
            for rows in lax.map(one_way, ways)
        )
        return whole + [
            own | {i: self._like(own, i, i, *old), peaks[-1]: self._like(own, i, peaks[-1], *new)}
            for own, i, (old, new) in itertools.product(fewer[:2], peaks[:-1], _SPLITS)
        ]

    def _exchanged(self, found: list[Placed], peaks: list[int]) -> list[Placed]:
        """Peaks that differ in kind, each in the other's place."""
        return [
            own | {i: self._like(own, j, i), j: self._like(own, i, j)}
            for i, j in itertools.combinations(peaks, 2)
            if self.parts[i] != self.parts[j] or self._is_marked(i) or self._is_marked(j)
            for own in found
        ]

    def _is_marked(self, i: int) -> bool:
        return (
            bool(self.known[i])
            or self.bounds[i].keys() != self.bounds[0].keys()
            or "center" in self.bounds[i]
        )

    def _like(self, placed: Placed, old: int, new: int, shift: float = 0, scale: float = 1) -> Any:
        """Peak `new`, modelled on peak `old`."""
        width = self.parts[old].half_width(placed[old])
        shape = self.parts[new].shaped(placed[old]["center"] + shift * width, scale * width)
        return self._given(new, {"height": placed[old]["height"]} | shape)

    def _built(self, placed: Placed, order: list[int], wishes: Mapping[int, Any] = {}) -> Placed:
        for i in order:
            placed = placed | {i: self._place(placed, i, wishes.get(i, {}))}
        return placed

    def _place(self, placed: Placed, i: int, wish: Params) -> Any:
        part = self.parts[i]
        if not isinstance(part, Separable):
            others = {j: own for j, own in self._settled(placed).items() if j != i}
            rest = self._left(others).y.reshape(self.y.shape)
            found = part.start_given(self.x, rest, self.weights, self.known[i], self.bounds[i])
            found = next(found) if isinstance(found, Iterator) else found
            return mapped(lambda leaf: jnp.asarray(leaf, self.y.dtype), found, found)
        others = {j: own for j, own in placed.items() if j != i}
        sample = part.sample(self.x, self.y, self.weights)._replace(
            y=self._left(others).y, bounds=self.bounds[i], **wish
        )
        # With all their derivatives, the others make up for being a little out of place.
        slopes = self._slopes(others, only_linear=False)
        return part.best_for(sample.beside(list(slopes.values())), self.known[i])

    def _settled(self, placed: Placed) -> Placed:
        """With the linear parameters of all parts solved together."""
        if slopes := self._slopes(placed, only_linear=True):
            steps = self._left(placed).regress(list(slopes.values()))
            for entry, step in zip(slopes, steps, strict=True):
                placed = placed | {entry[0]: _moved(placed, entry, step)}
        return placed

    def _judged(self, placed: Placed) -> tuple[Placed, Array]:
        """With the misfit that a step in all parameters would leave, which foretells the fit's."""
        placed = self._settled(placed)
        placed |= {
            i: self._given(i, own)
            for i, own in placed.items()
            if self.bounds[i] and isinstance(self.parts[i], Separable)
        }
        slopes = self._slopes(placed, only_linear=False)
        return placed, self._left(placed).beside(list(slopes.values())).misfit(0)

    def _left(self, placed: Placed) -> Sample:
        values = (self._values(i, own) for i, own in placed.items())
        return Sample(self.x, self.y.ravel() - sum(values), self.weights.ravel())

    def _values(self, i: int, params: Any) -> Array:
        return jnp.where(self.weights.ravel() > 0, flat(self.parts[i](params, self.x), self.y), 0)

    def _slopes(self, placed: Placed, *, only_linear: bool) -> dict[Entry, Array]:
        """The derivatives of the sum, in the entries that are not known."""

        def slope(entry: Entry) -> Array:
            def curve(step: Array) -> Array:
                return self._values(entry[0], _moved(placed, entry, step))

            zero = jnp.zeros((), self.y.dtype)
            return jax.jvp(curve, (zero,), (zero + 1,))[1]

        def is_linear(part: Any, key: str) -> bool:
            return isinstance(part, LinearModel) or key in getattr(part, "linear", ())

        return {
            (i, key, at): slope((i, key, at))
            for i, params in placed.items()
            for key, value in (params.items() if isinstance(params, dict) else ())
            if isinstance(value, Array) and (not only_linear or is_linear(self.parts[i], key))
            for at in np.ndindex(value.shape)
            if _name(key, at) not in self.known[i]
        }

    def _given(self, i: int, params: Params) -> Params:
        """`params` with what is known of them, and within their bounds."""

        def given(key: str, value: Array) -> Array:
            entries = {_name(key, at): value[at] for at in np.ndindex(value.shape)}
            own = [self.known[i].get(n, clipped(v, n, self.bounds[i])) for n, v in entries.items()]
            return jnp.asarray(own, value.dtype).reshape(value.shape)

        return {key: given(key, jnp.asarray(value, self.y.dtype)) for key, value in params.items()}


def _moved(placed: Placed, entry: Entry, step: Array) -> Params:
    i, key, at = entry
    unit = np.zeros(placed[i][key].shape, step.dtype)
    unit[at] = 1
    return placed[i] | {key: placed[i][key] + step * unit}


def _name(key: str, at: tuple[int, ...]) -> str:
    return f"{key}[{','.join(map(str, at))}]" if at else key
