"""`init`, `bounds` and `fixed`, as vectors over the parameters that are estimated."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import DictKey

from jaxreg.core.numerics import namespace
from jaxreg.core.protocols import Loss
from jaxreg.inputs.arrays import Each, as_floats, index_of, squeezed
from jaxreg.inputs.batch import Feed, common, feed_of
from jaxreg.inputs.layout import Layout, Span, is_number, joined, take_apart

Read = Callable[[Any, str], Any]
Entries = list[tuple[Span, Feed]]


class Offered(NamedTuple):
    """For a model that finds its own start."""

    init: Any  # what the user gave of it
    bounds: Any  # the model's own


class Parameters:
    """The model's parameters followed by the loss's own, less those that are fixed."""

    def __init__(
        self,
        init: Any,
        loss: Loss,
        bounds: Any,
        fixed: Any,
        *,
        read: Read,
        batch_shape: tuple[int, ...],
        dtype: np.dtype,
        offered: Offered | None = None,
    ) -> None:
        self._read, self._batch_shape, self._dtype = read, batch_shape, dtype
        self.layout, starts = read_layout(init, "init", read, batch_shape)
        self.loss_layout, loss_starts = read_layout(
            loss.initial_params(), "the loss's init", read, batch_shape
        )
        if not self.layout.size:
            raise ValueError("init has no numbers in it. Give each parameter a starting value.")
        self.size = self.layout.size + self.loss_layout.size
        spans = [*self.layout.spans, *map(self._after_model, self.loss_layout.spans)]

        if fixed is not None and not isinstance(fixed, Mapping):
            raise TypeError('fixed must map names to values, such as {"c": 0.0}.')
        held = list(self._entries("", fixed, "fixed"))
        self.is_fixed = self._covered(held)
        if self.is_fixed.all():
            raise ValueError("fixed holds every parameter, so there is nothing to fit. Free one.")

        free = ~self.is_fixed if held else slice(None)
        given = list(zip(spans, starts + loss_starts, strict=True))
        if offered is not None:
            given[: len(starts)] = self._entries("", offered.init, "init")
        self.start = self._vector(given, 0.0, free)
        self.is_known = self._covered(given + held)
        self.fixed = self._vector(held, np.nan, self.is_fixed) if held else None
        self.order = np.argsort(np.argsort(self.is_fixed, kind="stable")) if held else None
        lower, upper = self._bounds(bounds)
        if offered is not None:  # the user's bounds, and fixed values, overrule the model's
            for side, own in zip((lower, upper), self._bounds(offered.bounds), strict=True):
                is_ruled = self._covered(side + held)
                side += [
                    (span, feed) for span, feed in own if not is_ruled[span.start : span.stop].all()
                ]
        self.is_bounded = self._covered(lower + upper)
        if loss.least_params is not None and self.loss_layout.size:
            least = common(np.asarray(loss.least_params))
            lower.insert(0, (Span(self.layout.size, self.size, None), least))
        self.lower = self._vector(lower, -np.inf, free) if lower or upper else None
        self.upper = self._vector(upper, np.inf, free) if lower or upper else None
        if self.fixed is not None and self.lower is not None:
            self._check_fixed_within(self.fixed, lower, upper)

    def named(self, names: Sequence[str], argument: str) -> np.ndarray:
        """Which entries some names cover."""
        return self._covered([(self._find(name, argument), None) for name in names])

    def _covered(self, entries: Sequence[tuple[Span, Any]]) -> np.ndarray:
        is_covered = np.zeros(self.size, bool)
        for span, _ in entries:
            is_covered[span.start : span.stop] = True
        return is_covered

    def _bounds(self, bounds: Any) -> tuple[Entries, Entries]:
        sides: tuple[Entries, Entries] = [], []
        for name, pair in _named_pairs("", bounds):
            for entries, value in zip(sides, pair, strict=True):
                entries.extend(self._entries(name, value, "bounds"))
        return sides

    def _entries(self, name: str, value: Any, argument: str) -> Iterator[tuple[Span, Feed]]:
        """The values that a tree gives to the parameters under `name`."""
        if value is None:
            return
        is_sequence = type(value) in (list, tuple)
        if (
            index_of(value) is not None
            and value.ndim == 1
            and self._find(name, argument).shape is None
        ):
            value = dict(value.items())  # a Series of values by name
        if is_sequence and (span := self._find(name, argument)).shape is None:
            # One number for each entry, in the order of the names, unless init has a list here.
            is_flat = all(item is None or np.isscalar(item) for item in value)
            is_list = any(own.startswith(f"{name or 'p'}[") for own in self.layout.leaf_names)
            is_sequence = is_flat and (len(value) == span.stop - span.start or not is_list)
        if is_sequence and argument == "bounds" and any(item is None for item in value):
            names = (self.layout.names + self.loss_layout.names)[span.start : span.stop]
            if len(names) == len(value):
                for entry, item in zip(names, value, strict=True):
                    yield from self._entries(entry, item, argument)
                return
        if is_number(value) or is_sequence:
            yield self._entry(name, value, argument)
            return
        children = jax.tree.leaves_with_path(value, is_leaf=lambda node: node is not value)
        for path, child in children:
            if not path:
                raise TypeError(
                    f"{argument} must give numbers for {name or 'init'}, not {value!r}."
                )
            if isinstance(child, str) or not callable(child) or jax.tree.leaves(child) != [child]:
                yield from self._entries(joined(name, path), child, argument)

    def _entry(self, name: str, value: Any, argument: str) -> tuple[Span, Feed]:
        span = self._find(name, argument)
        feed = feed_of(self._read(value, argument), self._batch_shape, argument)
        size = span.stop - span.start
        shape = (size,) if span.shape is None else span.shape
        if math.prod(feed.shape) != 1 and squeezed(feed.shape) != squeezed(shape):
            raise ValueError(
                f"{argument} gives shape {feed.shape} for {name or 'init'}, which needs a scalar "
                f"or shape {shape}. In a batch, wrap values that differ by dataset in each(...)."
            )
        return span, feed

    def _find(self, name: str, argument: str) -> Span:
        """The loss's parameters answer to the names that the model's do not."""
        if not name:
            is_one_array = self.layout.leaf_names == ("p",)
            return self.layout.spans[0] if is_one_array else Span(0, self.layout.size, None)
        try:
            return self.layout.find(name, argument)
        except ValueError as error:
            try:
                return self._after_model(self.loss_layout.find(name, argument))
            except ValueError:
                raise error from None

    def _after_model(self, span: Span) -> Span:
        return span._replace(start=span.start + self.layout.size, stop=span.stop + self.layout.size)

    def _vector(self, entries: Entries, default: float, kept: Any) -> Feed:
        # A name for a part overrides a name for the whole, in whichever order they came.
        entries = sorted(entries, key=lambda entry: entry[0].start - entry[0].stop)
        size, dtype = self.size, self._dtype

        def take(rows: Any) -> Any:
            values = [as_floats(feed.take(rows), dtype) for _, feed in entries]
            xp = namespace(*values)
            vector = xp.full((max(map(len, values), default=1), size), default, dtype)
            for (span, _), value in zip(entries, values, strict=True):
                place = np.s_[:, span.start : span.stop]
                if xp is np:
                    vector[place] = value.reshape(len(value), -1)
                else:
                    vector = vector.at[place].set(value.reshape(len(value), -1))
            return vector[:, kept]

        if all(feed.is_common for _, feed in entries):
            return common(take(slice(0, 1))[0])
        return Feed((len(np.arange(size)[kept]),), take, is_common=False)

    def _check_fixed_within(self, fixed: Feed, lower: Entries, upper: Entries) -> None:
        feeds = (
            self._vector(lower, -np.inf, self.is_fixed),
            self._vector(upper, np.inf, self.is_fixed),
        )
        low, high, value = (feed.take(slice(None)) for feed in (*feeds, fixed))
        if namespace(low, high, value) is np and (outside := (value < low) | (value > high)).any():
            position = np.flatnonzero(self.is_fixed)[outside.any(0).argmax()]
            name = (self.layout.names + self.loss_layout.names)[position]
            raise ValueError(f"fixed holds {name!r} outside its bounds. Change one of the two.")


def read_layout(
    tree: Any, argument: str, read: Read, batch_shape: tuple[int, ...]
) -> tuple[Layout, list[Feed]]:
    skeleton, named = take_apart(tree)
    feeds = [feed_of(read(leaf, argument), batch_shape, argument) for _, leaf in named]
    return Layout(skeleton, [name for name, _ in named], [feed.shape for feed in feeds]), feeds


def _named_pairs(name: str, bounds: Any) -> Iterator[tuple[str, Sequence[Any]]]:
    if isinstance(bounds, Mapping):
        for key, value in bounds.items():
            yield from _named_pairs(joined(name, [DictKey(key)]), value)
    elif isinstance(bounds, tuple | list | np.ndarray) and len(bounds) == 2:
        yield name, list(bounds)
    elif bounds is not None:
        hint = " Wrap each side in each(...), not the pair." if isinstance(bounds, Each) else ""
        raise ValueError(
            f"bounds{f' for {name!r}' if name else ''} must be a pair (lower, upper), with None "
            f'for an open side, or a dict of pairs by name, such as {{"k": (0, None)}}.{hint}'
        )
