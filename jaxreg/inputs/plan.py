"""From a request to the validated problems that the engine solves."""

import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.numerics import namespace
from jaxreg.core.problem import Data, Limits, Problem, Programs, Structure
from jaxreg.core.protocols import Loss, Optimizer
from jaxreg.inputs import shapes
from jaxreg.inputs.arrays import Each, as_floats
from jaxreg.inputs.batch import Feed, common, feed_of, per_dataset
from jaxreg.inputs.functions import Functions, Shape, Spec
from jaxreg.inputs.parameters import Parameters, read_layout
from jaxreg.inputs.predictors import Predictors
from jaxreg.inputs.request import Request, read_parameter
from jaxreg.losses.linked import Linked
from jaxreg.optimizers.optax_adapter import OptaxAdapter
from jaxreg.runtime.routes import goes_one_by_one
from jaxreg.tracing.fingerprint import Keyed, by_attributes, freeze
from jaxreg.tracing.program import Program

MOST_PARAMETERS = 2000  # for anything that forms a Jacobian or a covariance
MOST_JACOBIAN_ENTRIES = 2**29
_UNASKED_PARAMETERS = 100  # up to here, a first-order fit is verified as any other is
_UNASKED_JACOBIAN_ENTRIES = 2**24

Axes = tuple[int | None, ...]


class Part(NamedTuple):
    """Datasets of one length, which one compilation solves."""

    problem: Problem
    datasets: np.ndarray | None  # None for all of them
    size: int


class Plan:
    """The shape of the batch, the layout of the parameters, and the problems to solve."""

    def __init__(self, request: Request) -> None:
        self._request, self._dtype = request, request.settings.dtype
        self.is_complex = np.iscomplexobj(request.y)
        programs = self._find_reading()
        self.parameters = Parameters(
            self._init,
            request.loss,
            request.bounds,
            request.fixed,
            read=read_parameter,
            batch_shape=self.batch_shape,
            dtype=self._dtype,
        )
        self._optimizer = self._keyed_optimizer()
        is_regular = request.groups is None
        self.parts = (
            [self._regular_part(programs)] if is_regular else list(self._group_parts(programs))
        )

    def is_model_unchanged(self) -> bool:
        again, model = self._functions.trace_model(*self._traced_at), self._model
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
        errors = []
        for predictors, ranks in itertools.product(request.x_readings, choices):
            try:
                return self._functions_for(predictors, ranks)
            except (TypeError, ValueError, IndexError, AttributeError) as error:
                errors.append(error)
        if request.is_batch and "each(" not in str(errors[0]):
            errors[0].add_note("In a batch, wrap x or init that differs by dataset in each(...).")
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
        x = self._x_feeds(y_shape[0])
        self._init = request.init
        if request.linear is not None:
            self._init = _linear_init(
                request.linear.zeros([feed.shape for feed in x]), request.init
            )
        layouts = [
            read_layout(tree, "init", read_parameter, self.batch_shape)[0]
            for tree in (self._init, request.loss.initial_params())
        ]
        self._functions = Functions(
            request.predictor,
            request.loss,
            (layouts[0], layouts[1]),
            predictors.skeleton,
            self._dtype,
            self.is_complex,
        )
        self._traced_at = self._specs(x), shapes.dataset_shape(y_shape, ranks)
        known: list[Program] = []
        if request.linear is not None:  # it reads no globals, and tracing is most of a small fit
            known = _traces(
                request.linear.signature, (*self._specs(x), self._dtype, y_shape, *ranks)
            )
        known[:] = known or [self._functions.trace_model(*self._traced_at)]
        self._model = model = known[0]
        self.shape: Shape = model.jaxpr.outvars[0].aval.shape[: -1 if self.is_complex else None]
        if groups is None:
            self.batch_shape = y_shape[: len(y_shape) - len(self.shape)]
        if request.is_batch and len(y_shape) > 1 and not self.batch_shape:
            raise ValueError(
                f"model predicts all of y, shape {y_shape}, so this is no batch. Wrap an x that "
                "differs by dataset in each(...), or use fit for one dataset."
            )
        self.predictors = predictors.only(model.reads[len(layouts[0].shapes) :])
        return self._functions.with_loss(model)

    def _column_axes(self) -> Axes:
        """With `by`, the axis of each leaf of x that is as long as y."""
        length = len(self._request.y)
        return tuple(
            None if isinstance(leaf, Each) or length not in leaf.shape else leaf.shape.index(length)
            for leaf in self.predictors.leaves
        )

    def _x_feeds(self, length: int) -> list[Feed]:
        groups, leaves = self._request.groups, self.predictors.leaves
        feeds = [feed_of(leaf, self.batch_shape, "x") for leaf in leaves]
        if groups is not None:
            for i, axis in enumerate(self._column_axes()):
                if axis is not None:
                    feeds[i] = groups.feed(leaves[i], axis, length)
        predictors, dtype = self.predictors, self._dtype
        return [feed.map(lambda array: predictors.cast(array, dtype)) for feed in feeds]

    def _specs(self, x: Sequence[Feed]) -> list[Spec]:
        return [Spec(feed.shape, feed.take(np.arange(1)).dtype) for feed in x]

    def _regular_part(self, programs: Programs) -> Part:
        request, shape = self._request, self.shape
        x, y = self._x_feeds(0), self._as_observed(per_dataset(request.y, self.batch_shape))
        noise = [
            None if value is None else shapes.noise_feed(value, name, self.batch_shape, shape)
            for name, value in (
                ("sigma", request.sigma),
                ("weights", request.weights),
                ("cluster", request.cluster),
            )
        ]
        length = shapes.bucket(shape[0], is_batch=request.is_batch)
        # Adding rows to a small image would cost more than compiling for its size.
        pads = not request.is_traced and (len(shape) == 1 or shape[0] >= 32) and length != shape[0]
        sizes = math.prod(self.batch_shape), math.prod(shape), self.parameters.size
        pads &= request.noise_cov is None
        pads &= not (request.is_direct and goes_one_by_one(request.loss, *sizes))
        x_axes = self._x_axes(programs, x, shape)
        if pads and (found := self._pointwise(programs, x, shape, 0, length)):
            programs, axes = found
            x = [
                f if axis is None else f.padded(axis, length)
                for f, axis in zip(x, axes, strict=True)
            ]
            y = y.padded(0, length, np.nan)
            noise = [f if f is None or f.shape[0] == 1 else f.padded(0, length) for f in noise]
        problem = self._problem(programs, x, y, noise, x_axes, None)
        return Part(problem, None, math.prod(self.batch_shape))

    def _group_parts(self, programs: Programs) -> Iterator[Part]:
        request, groups, functions = self._request, self._request.groups, self._functions
        assert groups is not None
        axes, x = self._column_axes(), self._x_feeds(self.shape[0])
        is_pointwise = (
            functions.resized(programs, self._specs(x), axes, 0, self.shape[0] + 8) is not None
        )
        x_axes = self._x_axes(programs, x, self.shape, axes)
        for datasets, length in shapes.by_length(groups.lengths, is_pointwise=is_pointwise):
            x, shape = self._x_feeds(length), (length, *self.shape[1:])
            model = functions.trace_model(self._specs(x), shapes.dataset_shape(shape, [0]))
            y = self._as_observed(groups.feed(request.y, 0, length, is_y=True))
            noise = [
                self._group_noise(request.sigma, "sigma", length),
                self._group_noise(request.weights, "weights", length),
                self._group_noise(request.cluster, "cluster", length),
            ]
            problem = self._problem(functions.with_loss(model), x, y, noise, x_axes, datasets)
            yield Part(problem, datasets, len(datasets))

    def _group_noise(self, value: Any, name: str, length: int) -> Feed | None:
        groups, y_shape = self._request.groups, self._request.y.shape
        if value is None or groups is None:
            return None
        if isinstance(value, Each):
            return shapes.noise_feed(value, name, self.batch_shape, (1, *y_shape[1:]))
        column = shapes.noise_feed(value, name, (), y_shape).take(slice(None))[0]
        return common(column) if len(column) == 1 else groups.feed(column, 0, length)

    def _as_observed(self, y: Feed) -> Feed:
        dtype = self._dtype
        y = y.map(lambda array: as_floats(array, dtype))
        return y.map(_as_pairs, (*y.shape, 2)) if self.is_complex else y

    def _pointwise(
        self, programs: Programs, x: Sequence[Feed], shape: Shape, y_axis: int, length: int
    ) -> tuple[Programs, Axes] | None:
        for axes in shapes.row_axes([feed.shape for feed in x], shape, y_axis):
            if other := self._functions.resized(programs, self._specs(x), axes, y_axis, length):
                return other, axes
        return None

    @functools.cached_property
    def _is_x_clean(self) -> bool:
        """Whether x is known to be finite, from one quick pass."""
        arrays = [getattr(leaf, "value", leaf) for leaf in self.predictors.leaves]
        with np.errstate(all="ignore"):
            return all(namespace(a) is np and np.isfinite(a.sum()) for a in arrays)

    def _x_axes(
        self, programs: Programs, x: Sequence[Feed], shape: Shape, known: Axes | None = None
    ) -> tuple[Axes, ...] | None:
        """`Structure.x_axes`, where it is needed."""
        if self._is_x_clean and self._request.settings.batch_size is None:
            return None
        by_y_axis = []
        for y_axis, size in enumerate(shape):
            if y_axis == 0 and known is not None:
                is_proved = self._functions.resized(programs, self._specs(x), known, 0, size + 8)
                by_y_axis.append(known if is_proved else None)
            else:
                found = self._pointwise(programs, x, shape, y_axis, size + 8)
                by_y_axis.append(found[1] if found else None)
        self._is_rowwise = by_y_axis[0] is not None
        axes = [own or (None,) * len(x) for own in by_y_axis] + [(None,) * len(x)] * self.is_complex
        by_leaf = (tuple(own[i] for own in axes) for i in range(len(x)))
        # An axis of a leaf cannot run along two axes of y.
        return tuple(
            tuple(None if a in own[:i] else a for i, a in enumerate(own)) for own in by_leaf
        )

    def _problem(
        self,
        programs: Programs,
        x: list[Feed],
        y: Feed,
        noise: list[Feed | None],
        x_axes: tuple[Axes, ...] | None,
        datasets: np.ndarray | None,
    ) -> Problem:
        request, settings, own = self._request, self._request.settings, self.parameters
        dtype, pair = self._dtype, (1,) * self.is_complex
        sigma, weights, clusters = (
            f and f.map(lambda a: as_floats(a, dtype)).reshape(f.shape + pair) for f in noise
        )
        feeds = Data(
            y, tuple(x), sigma, weights, own.start, own.lower, own.upper, own.fixed, clusters
        )
        if (matrix := request.noise_cov) is not None:
            if matrix.shape != (size := math.prod(y.shape), size):
                raise ValueError(
                    f"noise_cov has shape {matrix.shape}, but needs a row and a column for each "
                    f"of the {size} observations."
                )
            feeds = feeds._replace(noise_cov=common(as_floats(matrix, dtype)))
        if datasets is not None:
            feeds = jax.tree.map(lambda feed: feed.subset(datasets), feeds)
        minibatch_programs = None
        if settings.batch_size is not None and x_axes is not None and self._is_rowwise:
            if settings.batch_size > self.shape[0]:
                raise ValueError(
                    f"batch_size is {settings.batch_size}, but y has only {self.shape[0]} rows."
                )
            rows = [axes[0] for axes in x_axes]
            minibatch_programs = self._functions.resized(
                programs, self._specs(x), rows, 0, settings.batch_size
            )
        sizes = own.start.shape[0], own.start.shape[0] * math.prod(y.shape)
        if request.is_direct:
            check_jacobian_size(sizes[0], 0, "A direct solution")
        elif not settings.is_first_order:
            check_jacobian_size(*sizes, f"optimizer={settings.optimizer!r}")
        intercept = (
            float(request.linear.intercept) if request.linear and not own.is_fixed[0] else 0.0
        )
        structure = Structure(
            loss=_keyed_loss(request.loss),
            optimizer=self._optimizer,
            model_shapes=own.layout.shapes,
            loss_shapes=own.loss_layout.shapes,
            order=None if own.order is None else Keyed(own.order, freeze(own.order)),
            x_axes=x_axes,
            batch_size=settings.batch_size,
            wants_errors=not settings.is_first_order
            or (sizes[0] <= _UNASKED_PARAMETERS and sizes[1] <= _UNASKED_JACOBIAN_ENTRIES),
            covariance=settings.covariance,
            is_linear=request.linear is not None,
            intercept=intercept,
            starts_at_mean=bool(intercept) and request.init is None,
        )
        xp = jnp if request.is_traced else np
        counts = (xp.asarray(value, np.int32) for value in (settings.max_iter, settings.seed))
        limits = Limits(xp.asarray(settings.tol, dtype), *counts)
        data = jax.tree.map(Feed.for_problem, feeds)
        problem = Problem(data, programs, minibatch_programs, limits, structure)
        self._check_values(feeds, x_axes)
        return problem

    def _check_values(self, feeds: Data, x_axes: tuple[Axes, ...] | None) -> None:
        """Raise for bad values that are not one dataset's own; those give it a status instead."""

        def to_check(feed: Feed) -> Any:
            array = (
                feed.take(np.arange(1)) if feed.is_common or not self._request.is_batch else None
            )
            return array if isinstance(array, np.ndarray) else np.empty((0, *feed.shape))

        data = jax.tree.map(to_check, feeds._replace(x=()) if self._is_x_clean else feeds)
        for mask, complaint in data.faults(self._request.settings.loss):
            if np.any(mask):
                raise ValueError(complaint)
        for leaf, axes in zip(data.x, x_axes or (), strict=False):
            if np.isnan(leaf).any() and all(axis is None for axis in axes):
                raise ValueError(
                    "x has a missing value, but the model may mix observations, so that one cannot "
                    "be left out. Fill in x, and mark the observation missing in y."
                )

    def _keyed_optimizer(self) -> Keyed[Optimizer]:
        optimizer, own = self._request.settings.optimizer, self.parameters
        if isinstance(optimizer, Optimizer):
            return by_attributes(optimizer)
        layout, loss_layout, free = own.layout, own.loss_layout, np.flatnonzero(~own.is_fixed)
        size, has_fixed = own.size, own.fixed is not None

        def to_tree(vector: jax.Array) -> Any:
            flat = jnp.zeros(size, vector.dtype).at[free].set(vector) if has_fixed else vector
            tree = layout.tree(flat[: layout.size], keep_static=False)
            return (tree, flat[layout.size :]) if loss_layout.size else tree

        def to_vector(tree: Any) -> jax.Array:
            flat = (
                jnp.append(layout.vector(tree[0]), tree[1])
                if loss_layout.size
                else layout.vector(tree)
            )
            return flat[free] if has_fixed else flat

        return OptaxAdapter(optimizer, to_tree, to_vector).keyed(Spec((len(free),), self._dtype))


def check_jacobian_size(parameters: int, entries: int, what: str) -> None:
    if parameters > MOST_PARAMETERS or entries > MOST_JACOBIAN_ENTRIES:
        raise ValueError(
            f"{what} needs the Jacobian, here {entries:,} entries for {parameters:,} parameters; "
            f"the limits are {MOST_JACOBIAN_ENTRIES:,} and {MOST_PARAMETERS:,}. Larger problems "
            "can be fitted, without errors, by jaxreg.optimizers.LBFGS() or an optax optimizer."
        )


@functools.lru_cache(maxsize=256)
def _traces(signature: Hashable, shapes: Hashable) -> list[Program]:
    """Holds a linear model's program, once it has been traced."""
    return []


def _as_pairs(y: Any) -> Any:
    xp = namespace(y)
    return xp.where(xp.isnan(y)[..., None], np.nan, xp.stack([y.real, y.imag], -1))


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


def _keyed_loss(loss: Loss) -> Keyed[Loss]:
    """The loss's program has its own key, and only a family's methods read its attributes."""
    if isinstance(loss, Linked):
        return Keyed(loss, (_keyed_loss(loss.base), loss.name))
    return Keyed(loss, type(loss)) if type(loss).rejects is Loss.rejects else by_attributes(loss)
