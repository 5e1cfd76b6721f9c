"""The starts of a sum: one part after another, each fitted to what the others cannot explain."""

import operator
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.core.linear import LinearModel
from jaxreg.models.curve import Known, Params, contenders, mapped
from jaxreg.models.peaks import Peak
from jaxreg.models.sample import Sample, flat
from jaxreg.models.separable import Separable

Placed = dict[int, Any]  # the parameters of the parts found so far, by position
Entry = tuple[int, str, tuple[int, ...]]  # a part's position, a key, and an index into its array
V = os.environ.get("V", "")


@dataclass(frozen=True)
class Search:
    parts: Sequence[Any]
    x: Any
    y: Array
    weights: Array
    known: Sequence[Known]  # for each part

    def starts(self) -> Iterator[list[Any]]:
        baseline = {
            i: self._given(i, jax.tree.map(lambda a: jnp.asarray(a, self.y.dtype), zeros))
            for i, part in enumerate(self.parts)
            if isinstance(part, LinearModel)
            for zeros in [part.zeros([np.shape(leaf) for leaf in jax.tree.leaves(self.x)])]
        }
        peaks = [i for i, part in enumerate(self.parts) if isinstance(part, Peak)]
        curves = [i for i in range(len(self.parts)) if i not in baseline]
        # What is known of a part claims its feature before another part can.
        order = sorted(curves, key=lambda i: (i in peaks, -len(self.known[i])))
        first = self._built(baseline, [i for i in order if i not in peaks])
        peaks = [i for i in order if i in peaks]
        if len(peaks) < 2:
            found = [self._settled(self._built(first, [*peaks, *order[:-1]]))]
        else:
            found = self._with_peaks(first, peaks, order)
        if any(self.parts[i] != self.parts[order[0]] for i in order):
            found.append(self._settled(self._built(baseline, [*order[::-1], *order[:0:-1]])))
        misfits = [(self.weights * self._residuals(own) ** 2).sum() for own in found]
        starts = [[own[i] for i in range(len(self.parts))] for own in found]
        return contenders(starts, misfits, float(os.environ.get("K", 3)))

    def _with_peaks(self, first: Placed, peaks: list[int], order: list[int]) -> list[Placed]:
        """Several ways, since a dip between two peaks can explain more than either of them."""
        ways = np.array(eval(os.environ.get("W", "[(1,1,9),(-1,-1,9),(1,-1,.1),(-1,1,.1)]")), self.y.dtype)

        def one_way(way: Array) -> list[Placed]:
            wishes = {i: {"sign": way[int(i == peaks[-1])], "widest": way[2]} for i in peaks}
            fewer = self._built(first, peaks[:-1], wishes)
            whole = self._built(fewer, [peaks[-1], *order[:-1]], wishes)
            splits = (self._split(fewer, i, peaks[-1]) for i in peaks[:-1])
            return [self._settled(own) for own in (whole, *splits)]

        whole, *splits = jax.vmap(one_way)(ways)
        like = first | {i: self.parts[i].template() for i in peaks}
        picks = [(whole, k) for k in range(len(ways))] + [(own, k) for own in splits for k in (0, 1)]
        return [mapped(operator.itemgetter(k), like, own) for own, k in picks]

    def _built(self, placed: Placed, order: Sequence[int], wishes: Any = None) -> Placed:
        for i in order:
            placed = self._with(placed, i, (wishes or {}).get(i, {}))
        return placed

    def _with(self, placed: Placed, i: int, wish: Params) -> Placed:
        part, others = self.parts[i], {j: own for j, own in placed.items() if j != i}
        if not isinstance(part, Separable):
            placed = self._settled(placed)
            rest = self._residuals({j: placed[j] for j in others})
            found = part.start_given(self.x, rest, self.weights, self.known[i])
            return placed | {i: next(found) if isinstance(found, Iterator) else found}
        # With all their derivatives, the others make up for being a little out of place.
        slopes = [self._slope(others, entry) for entry in self._free(others, only_linear=False)]
        sample = part.sample(self.x, self._residuals(others), self.weights).beside(slopes)
        return others | {i: part.best_for(sample._replace(**wish), self.known[i])}

    def _split(self, placed: Placed, old: int, new: int) -> Placed:
        """Two peaks for one, since a peak that covers two leaves little to find the second by."""
        center, width = placed[old]["center"], self.parts[old].half_width(placed[old])
        height = {"height": placed[old]["height"]}
        return placed | {
            i: self._given(i, height | self.parts[i].shaped(center + side * width, 0.6 * width))
            for i, side in zip(sorted([old, new]), (-0.5, 0.5), strict=True)
        }

    def _settled(self, placed: Placed) -> Placed:
        """With the linear parameters of all parts solved together."""
        entries = list(self._free(placed, only_linear=True))
        if not entries:
            return placed
        residuals = self._residuals(placed).ravel()
        columns = [self._slope(placed, entry) for entry in entries]
        steps = Sample(self.x, residuals, self.weights.ravel()).regress(columns)
        for entry, step in zip(entries, steps, strict=True):
            placed = placed | {entry[0]: _moved(placed, entry, step)}
        return placed

    def _residuals(self, placed: Placed) -> Array:
        values = (flat(self.parts[i](own, self.x), self.y) for i, own in placed.items())
        return self.y - sum(value.reshape(self.y.shape) for value in values)

    def _free(self, placed: Placed, *, only_linear: bool) -> Iterator[Entry]:
        for i, params in placed.items():
            part = self.parts[i]
            for key, value in params.items() if isinstance(params, dict) else ():
                is_linear = isinstance(part, LinearModel) or key in getattr(part, "linear", ())
                if isinstance(value, Array) and (is_linear or not only_linear):
                    indices = np.ndindex(value.shape)
                    yield from ((i, key, at) for at in indices if _name(key, at) not in self.known[i])

    def _slope(self, placed: Placed, entry: Entry) -> Array:
        def curve(step: Array) -> Array:
            return flat(self.parts[entry[0]](_moved(placed, entry, step), self.x), self.y)

        zero = jnp.zeros((), self.y.dtype)
        return jax.jvp(curve, (zero,), (zero + 1,))[1]

    def _given(self, i: int, params: Params) -> Params:
        """`params` with what is known of them."""

        def given(key: str, value: Array) -> Array:
            entries = [self.known[i].get(_name(key, at), value[at]) for at in np.ndindex(value.shape)]
            return jnp.asarray(entries, value.dtype).reshape(value.shape)

        return {key: given(key, value) for key, value in params.items()}


def _moved(placed: Placed, entry: Entry, step: Array) -> Params:
    i, key, at = entry
    unit = np.zeros(placed[i][key].shape, step.dtype)
    unit[at] = 1
    return placed[i] | {key: placed[i][key] + step * unit}


def _name(key: str, at: tuple[int, ...]) -> str:
    return f"{key}[{','.join(map(str, at))}]" if at else key
