"""The reading of x, and of the batch's axes, under which the model predicts y."""

import functools
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxreg.core.numerics import namespace
from jaxreg.core.problem import Programs
from jaxreg.core.threads import sum_in_threads
from jaxreg.inputs import shapes
from jaxreg.inputs.arrays import Each
from jaxreg.inputs.batch import Feed, feed_of
from jaxreg.inputs.functions import Functions, Shape, Spec
from jaxreg.inputs.own_start import template_of
from jaxreg.inputs.parameters import read_layout
from jaxreg.inputs.predictors import Predictors
from jaxreg.inputs.request import Request, read_parameter
from jaxreg.tracing.fingerprint import freeze
from jaxreg.tracing.program import Program

_SUMMED_AT_ONCE = 2**20
_SEARCHED = 2048

Axes = tuple[int | None, ...]


class Reading:
    """`shape` is one dataset's, and `programs` are traced at it."""

    def __init__(self, request: Request) -> None:
        self._request, self._dtype = request, request.settings.dtype
        self.is_complex = np.iscomplexobj(request.y)
        self.programs = self._find_reading()

    def is_model_unchanged(self) -> bool:
        again, model = self.functions.trace_model(*self._traced_at), self._model
        # A model with a callback has a new key at each trace.
        return model.is_opaque or (
            again.code == model.code and freeze(again.constants) == freeze(model.constants)
        )

    def _find_reading(self) -> Programs:
        """Try the readings of x and of the batch's axes until the model gives y's shape."""
        request = self._request
        all_ranks = list(range(request.y.ndim - 1, -1, -1))
        choices = [all_ranks if request.is_batch and request.groups is None else [0]]
        if request.each_values and request.groups is None:
            choices = [[rank] for rank in shapes.batch_ranks(request.y.shape, request.each_values)]
        if request.curve is not None and request.curve.template() is None:
            choices = [[rank] for ranks in choices for rank in ranks]  # its start needs y's shape
        errors = []
        for predictors, ranks in itertools.product(request.x_readings, choices):
            try:
                return self._functions_for(predictors, ranks)
            except (TypeError, ValueError, IndexError, AttributeError) as error:
                errors.append(error)
        if request.is_batch and "each(" not in str(errors[0]):
            errors[0].add_note("In a batch, wrap x or init that differs by dataset in each(...).")
        if (
            request.curve is not None
            and isinstance(getattr(self, "init", None), list)
            and request.curve.template() is None
        ):
            errors[0].add_note(
                "A list from start is one set of parameters. To offer several, yield them."
            )
        raise errors[0]

    def _functions_for(self, predictors: Predictors, ranks: Sequence[int]) -> Programs:
        request, groups = self._request, self._request.groups
        y_shape = request.y.shape
        self.predictors, self.batch_shape = predictors, y_shape[: ranks[0]]
        if groups is not None:
            self.batch_shape, y_shape = (
                groups.labels.shape,
                (int(groups.lengths.max()), *y_shape[1:]),
            )
        x = self.x_feeds(y_shape[0])
        self.init = request.init
        if request.linear is not None:
            self.init = _linear_init(request.linear.zeros([feed.shape for feed in x]), request.init)
        if request.curve is not None:
            y = Spec(y_shape[ranks[0] :], np.result_type(self._dtype, 1j if self.is_complex else 1))
            self.init = template_of(request.curve, predictors.skeleton, self.specs(x), y)
        layouts = [
            read_layout(tree, "init", read_parameter, self.batch_shape)[0]
            for tree in (self.init, request.loss.initial_params())
        ]
        self.functions = Functions(
            request.predictor,
            request.loss,
            (layouts[0], layouts[1]),
            predictors.skeleton,
            self._dtype,
            self.is_complex,
        )
        self._traced_at = self.specs(x), shapes.dataset_shape(y_shape, ranks)
        known: list[Program] = []
        signature = getattr(request.linear or request.curve, "signature", None)
        if signature is not None:  # it reads no globals, and tracing is most of a small fit
            shapes_key = predictors.skeleton.key, *self.specs(x), self._dtype, y_shape, *ranks
            known = _traces(signature, (*shapes_key, self.is_complex))
        known[:] = known or [self.functions.trace_model(*self._traced_at)]
        self._model = model = known[0]
        self.shape: Shape = model.jaxpr.outvars[0].aval.shape[: -1 if self.is_complex else None]
        if groups is None:
            self.batch_shape = y_shape[: len(y_shape) - len(self.shape)]
        if request.is_batch and len(y_shape) > 1 and not self.batch_shape:
            raise ValueError(
                f"model predicts all of y, shape {y_shape}, so this is no batch. Wrap an x that "
                "differs by dataset in each(...), or use fit for one dataset."
            )
        self.is_x_read = model.reads[len(layouts[0].shapes) :]
        self.predictors = predictors.only(self.is_x_read)
        return self.functions.with_loss(model)

    def column_axes(self) -> Axes:
        """With `by`, the axis of each leaf of x that is as long as y."""
        length = len(self._request.y)
        return tuple(
            None if isinstance(leaf, Each) or length not in leaf.shape else leaf.shape.index(length)
            for leaf in self.predictors.leaves
        )

    def x_feeds(self, length: int) -> list[Feed]:
        groups, leaves = self._request.groups, self.predictors.leaves
        feeds = [feed_of(leaf, self.batch_shape, "x") for leaf in leaves]
        if groups is not None:
            for i, axis in enumerate(self.column_axes()):
                if axis is not None:
                    feeds[i] = groups.feed(leaves[i], axis, length)
        predictors, dtype = self.predictors, self._dtype
        return [feed.map(lambda array: predictors.cast(array, dtype)) for feed in feeds]

    def specs(self, x: Sequence[Feed]) -> list[Spec]:
        return [Spec(feed.shape, feed.take(np.arange(1)).dtype) for feed in x]

    def pointwise(
        self, programs: Programs, x: Sequence[Feed], shape: Shape, y_axis: int, length: int
    ) -> tuple[Programs, Axes] | None:
        for axes in shapes.row_axes([feed.shape for feed in x], shape, y_axis):
            if other := self.functions.resized(programs, self.specs(x), axes, y_axis, length):
                return other, axes
        return None

    @functools.cached_property
    def is_x_clean(self) -> bool:
        """Whether x is known to be finite, from one quick pass."""
        arrays = [getattr(leaf, "value", leaf) for leaf in self.predictors.leaves]
        with np.errstate(all="ignore"):
            return all(namespace(a) is np and np.isfinite(_quick_total(a)) for a in arrays)

    def sampled_rows(self, shape: Shape) -> int | None:
        """How many rows a minibatch has, or the sample on which a large dataset is searched."""
        request = self._request
        rows = max(_SEARCHED // math.prod(shape[1:]), 64)
        is_large = math.prod(shape) > 2 * _SEARCHED and rows < shape[0]
        if request.settings.starts and is_large and request.noise_cov is None:
            return rows
        return request.settings.batch_size

    def x_axes(
        self, programs: Programs, x: Sequence[Feed], shape: Shape, known: Axes | None = None
    ) -> tuple[Axes, ...] | None:
        """`Structure.x_axes`, where it is needed."""
        if self.is_x_clean and self.sampled_rows(shape) is None and self._request.x_sigma is None:
            return None
        by_y_axis = []
        for y_axis, size in enumerate(shape):
            if y_axis == 0 and known is not None:
                is_proved = self.functions.resized(programs, self.specs(x), known, 0, size + 8)
                by_y_axis.append(known if is_proved else None)
            else:
                found = self.pointwise(programs, x, shape, y_axis, size + 8)
                by_y_axis.append(found[1] if found else None)
        self.is_rowwise = by_y_axis[0] is not None
        axes = [own or (None,) * len(x) for own in by_y_axis] + [(None,) * len(x)] * self.is_complex
        by_leaf = (tuple(own[i] for own in axes) for i in range(len(x)))
        # An axis of a leaf cannot run along two axes of y.
        return tuple(
            tuple(None if a in own[:i] else a for i, a in enumerate(own)) for own in by_leaf
        )


def _quick_total(array: np.ndarray) -> Any:
    if array.size < _SUMMED_AT_ONCE or not array.flags.forc:
        return array.sum()
    pieces = np.array_split(array.ravel("K"), array.size // _SUMMED_AT_ONCE)
    return sum_in_threads(lambda i: pieces[i].sum(dtype=np.result_type(array, float)), len(pieces))


@functools.lru_cache(maxsize=256)
def _traces(signature: Hashable, shapes: Hashable) -> list[Program]:
    """Holds a ready model's program, once it has been traced."""
    return []


def _linear_init(zeros: dict[str, Any], init: Any) -> dict[str, Any]:
    """The user's start, in the model's order, with zeros for what it leaves out."""
    if init is None:
        return zeros
    if not isinstance(init, Mapping) or not init.keys() <= zeros.keys():
        raise ValueError(f"init must be left out, or be a dict with keys among {list(zeros)}.")
    start = dict(zeros)
    for name, value in init.items():
        own, shape = read_parameter(value, "init"), np.shape(zeros[name])
        given = (
            own.value.shape[own.value.ndim - len(shape) :] if isinstance(own, Each) else own.shape
        )
        if given != shape and (given or isinstance(own, Each)):
            raise ValueError(f"init gives shape {given} for {name!r}, which needs shape {shape}.")
        start[name] = own if isinstance(own, Each) else own + zeros[name]
    return start
