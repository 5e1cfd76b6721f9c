"""From a request to the validated problems that the engine solves."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.numerics import namespace
from jaxreg.core.problem import Data, Limits, Problem, Programs, Structure
from jaxreg.core.protocols import Optimizer
from jaxreg.inputs import shapes
from jaxreg.inputs.arrays import Each, as_floats
from jaxreg.inputs.batch import Feed, common, per_dataset
from jaxreg.inputs.functions import Spec
from jaxreg.inputs.keys import keyed_loss, keyed_optimizer
from jaxreg.inputs.own_start import offer_of
from jaxreg.inputs.parameters import Offered, Parameters
from jaxreg.inputs.reading import Axes, Reading
from jaxreg.inputs.request import Request, read_parameter
from jaxreg.inputs.x_sigma import x_sigma_feeds
from jaxreg.runtime.routes import goes_one_by_one
from jaxreg.strategies.own_start import Offer
from jaxreg.strategies.solve import Part
from jaxreg.tracing.fingerprint import Keyed, freeze

MOST_PARAMETERS = 2000  # for anything that forms a Jacobian or a covariance
MOST_JACOBIAN_ENTRIES = 2**29
_UNASKED_PARAMETERS = 100  # up to here, a first-order fit is verified as any other is
_UNASKED_JACOBIAN_ENTRIES = 2**24


class Plan:
    """The shape of the batch, the layout of the parameters, and the problems to solve."""

    def __init__(self, request: Request) -> None:
        self._request, self._dtype = request, request.settings.dtype
        self.reading = reading = Reading(request)
        self.shape, self.batch_shape = reading.shape, reading.batch_shape
        self.is_complex, programs = reading.is_complex, reading.programs
        self.parameters = Parameters(
            self.reading.init,
            request.loss,
            request.bounds,
            request.fixed,
            read=read_parameter,
            batch_shape=self.batch_shape,
            dtype=self._dtype,
            offered=Offered(request.init, request.curve.bounds) if request.curve else None,
        )
        self.is_shared = self._shared()
        self._check_range_of_x()
        self._optimizer = self.optimizer_without(self.parameters.is_fixed)
        is_regular = request.groups is None
        self.parts = (
            [self._regular_part(programs)] if is_regular else list(self._group_parts(programs))
        )

    def optimizer_without(self, is_held: np.ndarray) -> Keyed[Optimizer]:
        optimizer = self._request.settings.optimizer
        return keyed_optimizer(optimizer, self.parameters, is_held, self._dtype)

    def _check_range_of_x(self) -> None:
        """A few stray values in a batch fail their own datasets alone."""
        if (curve := self._request.curve) is None:
            return
        for leaf in self.reading.predictors.leaves:
            values = getattr(leaf, "value", leaf)
            allowed = 0 if values is leaf and self._request.groups is None else 0.1
            for mask, complaint in curve.faults(values) if isinstance(values, np.ndarray) else ():
                if np.mean(mask) > allowed:
                    raise ValueError(complaint)

    def _shared(self) -> np.ndarray:
        """Which parameters all datasets have in common, as the loss's own are."""
        own = self.parameters
        for name in self._request.shared:
            if own.is_fixed[own.named([name], "shared")].all():
                raise ValueError(f"shared names {name!r}, which fixed holds. Leave it out of one.")
        is_shared = own.named(self._request.shared, "shared")
        is_shared[own.layout.size :] = bool(self._request.shared)
        return is_shared & ~own.is_fixed

    def _offer(self, x: list[Feed], y: Feed) -> Offer:
        own, reading = self.parameters, self.reading
        if self._request.curve is None:
            return Offer(None, None)
        return offer_of(
            self._request.curve,
            own.layout,
            own.is_known[: own.layout.size],
            own.is_bounded[: own.layout.size],
            reading.predictors.skeleton,
            reading.specs(x),
            Spec(y.shape, self._dtype),
            is_complex=self.is_complex,
        )

    def _regular_part(self, programs: Programs) -> Part:
        request, shape = self._request, self.shape
        x, y = self.reading.x_feeds(0), self._as_observed(per_dataset(request.y, self.batch_shape))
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
        x_axes = self.reading.x_axes(programs, x, shape)
        if pads and (found := self.reading.pointwise(programs, x, shape, 0, length)):
            programs, axes = found
            x = [
                f if axis is None else f.padded(axis, length)
                for f, axis in zip(x, axes, strict=True)
            ]
            y = y.padded(0, length, np.nan)
            noise = [f if f is None or f.shape[0] == 1 else f.padded(0, length) for f in noise]
        problem = self._problem(programs, x, y, noise, x_axes, None)
        return Part(problem, None, math.prod(self.batch_shape), self._offer(x, y))

    def _group_parts(self, programs: Programs) -> Iterator[Part]:
        request, groups, functions = self._request, self._request.groups, self.reading.functions
        assert groups is not None
        axes, x = self.reading.column_axes(), self.reading.x_feeds(self.shape[0])
        is_pointwise = (
            functions.resized(programs, self.reading.specs(x), axes, 0, self.shape[0] + 8)
            is not None
        )
        x_axes = self.reading.x_axes(programs, x, self.shape, axes)
        for datasets, length in shapes.by_length(groups.lengths, is_pointwise=is_pointwise):
            x, shape = self.reading.x_feeds(length), (length, *self.shape[1:])
            model = functions.trace_model(self.reading.specs(x), shapes.dataset_shape(shape, [0]))
            y = self._as_observed(groups.feed(request.y, 0, length, is_y=True))
            noise = [
                self._group_noise(request.sigma, "sigma", length),
                self._group_noise(request.weights, "weights", length),
                self._group_noise(request.cluster, "cluster", length),
            ]
            problem = self._problem(functions.with_loss(model), x, y, noise, x_axes, datasets)
            yield Part(problem, datasets, len(datasets), self._offer(x, y))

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
        if request.x_sigma is not None:
            assert x_axes is not None
            reading = self.reading
            spreads = x_sigma_feeds(
                request.x_sigma,
                reading.predictors,
                reading.is_x_read,
                x,
                x_axes,
                y.shape,
                self.batch_shape,
                request.groups,
            )
            feeds = feeds._replace(
                x_sigma=tuple(f and f.map(lambda a: as_floats(a, dtype)) for f in spreads)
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
        sampled = self.reading.sampled_rows(y.shape)
        if sampled is not None and x_axes is not None and self.reading.is_rowwise:
            if sampled > self.shape[0] and settings.batch_size is not None:
                raise ValueError(f"batch_size is {sampled}, but y has only {self.shape[0]} rows.")
            rows = [axes[0] for axes in x_axes]
            minibatch_programs = self.reading.functions.resized(
                programs, self.reading.specs(x), rows, 0, sampled
            )
        sizes = own.start.shape[0], own.start.shape[0] * math.prod(y.shape)
        if request.is_direct:
            check_jacobian_size(sizes[0], 0, "A direct solution")
        elif request.shared or settings.starts:
            check_jacobian_size(*sizes, "shared" if request.shared else "starts")
        elif not settings.is_first_order:
            check_jacobian_size(*sizes, f"optimizer={settings.optimizer!r}")
        intercept = (
            float(request.linear.intercept) if request.linear and not own.is_fixed[0] else 0.0
        )
        structure = Structure(
            loss=keyed_loss(request.loss),
            optimizer=self._optimizer,
            model_shapes=own.layout.shapes,
            loss_shapes=own.loss_layout.shapes,
            order=None if own.order is None else Keyed(own.order, freeze(own.order)),
            x_axes=x_axes,
            batch_size=settings.batch_size,
            wants_errors=not settings.is_first_order
            or (sizes[0] <= _UNASKED_PARAMETERS and sizes[1] <= _UNASKED_JACOBIAN_ENTRIES),
            covariance=settings.covariance,
            is_linear=request.linear is not None and request.x_sigma is None,
            intercept=intercept,
            starts_at_mean=bool(intercept) and request.init is None and request.x_sigma is None,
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

        data = jax.tree.map(to_check, feeds._replace(x=()) if self.reading.is_x_clean else feeds)
        for mask, complaint in data.faults(self._request.settings.loss):
            if np.any(mask):
                raise ValueError(complaint)
        for leaf, axes in zip(data.x, x_axes or (), strict=False):
            if np.isnan(leaf).any() and all(axis is None for axis in axes):
                raise ValueError(
                    "x has a missing value, but the model may mix observations, so that one cannot "
                    "be left out. Fill in x, and mark the observation missing in y."
                )


def check_jacobian_size(parameters: int, entries: int, what: str) -> None:
    if parameters > MOST_PARAMETERS or entries > MOST_JACOBIAN_ENTRIES:
        raise ValueError(
            f"{what} needs the Jacobian, here {entries:,} entries for {parameters:,} parameters; "
            f"the limits are {MOST_JACOBIAN_ENTRIES:,} and {MOST_PARAMETERS:,}. Larger problems "
            "can be fitted, without errors, by jaxreg.optimizers.LBFGS() or an optax optimizer."
        )


def _as_pairs(y: Any) -> Any:
    xp = namespace(y)
    return xp.where(xp.isnan(y)[..., None], np.nan, xp.stack([y.real, y.imag], -1))
