"""What a result keeps of its call, so that it can go back to the data."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.precision import is_traced, precision
from jaxreg.core.problem import Errors, Problem
from jaxreg.direct import details as direct
from jaxreg.direct.dataset import Dataset
from jaxreg.engine.details import Details, Local, details, linearized
from jaxreg.engine.solve import Verdict, conclude
from jaxreg.engine.summary import Summary
from jaxreg.inputs.plan import Plan, check_jacobian_size
from jaxreg.inputs.request import Request
from jaxreg.runtime.host import block_of, filled
from jaxreg.runtime.passes import joined
from jaxreg.runtime.routes import goes_one_by_one
from jaxreg.tracing.compiled import jit

_VALUES_AT_ONCE = 2**17

Pieces = Iterator[tuple[np.ndarray, Any]]


class Job:
    """`rows` are datasets' flat positions in the batch, and `params` their estimated parameters."""

    def __init__(self, request: Request, plan: Plan) -> None:
        self.request, self.plan = request, plan
        self.settings, self.groups, self.linear = request.settings, request.groups, request.linear
        self.direct = request.linear if request.is_direct else None
        self.drops_collinear = bool(self.linear and self.linear.drops_collinear)
        self.layout, self.loss_layout = plan.parameters.layout, plan.parameters.loss_layout
        self.is_fixed, self.style = plan.parameters.is_fixed, plan.reading.predictors.style
        self.batch_shape, self.order = plan.batch_shape, plan.parameters.order
        self.is_bounded, self.is_shared = plan.parameters.is_bounded, plan.is_shared
        self.joint: Any = None  # with shared parameters, the `Joint` of the whole batch
        logged = request.curve.log_scaled if request.curve else ()
        self.is_log_scaled = plan.parameters.named(logged, "log_scaled")
        self.x_skeleton = plan.reading.predictors.skeleton
        self.has_sigma, self.is_complex = request.sigma is not None, plan.is_complex
        # Whether the null model has a parameter.
        is_linear = self.linear and request.x_sigma is None
        self.has_constant = not is_linear or (request.linear.has_intercept and not self.is_fixed[0])
        self.has_unit_scale = self.has_sigma or self.settings.loss.has_unit_scale
        self.is_scale_known = self.has_unit_scale and self.settings.covariance != "quasi"

    @functools.cached_property
    def plan(self) -> Plan:
        with precision(self.settings.dtype):
            return Plan(self.request)

    def __getstate__(self) -> dict[str, Any]:
        """Traced programs do not pickle, and are traced again when they are needed."""
        return {name: value for name, value in vars(self).items() if name != "plan"}

    @property
    def model_name(self) -> str:
        model, curve = self.request.model, self.request.curve
        is_ready_made = curve is not None and curve.signature is not None
        return repr(model) if is_ready_made else getattr(model, "__name__", type(model).__name__)

    def check_model(self) -> None:
        """New data need a new trace, which would pick up a changed global or closure unseen."""
        if not (
            self.linear
            or self.request.is_traced
            or is_traced()
            or self.plan.reading.is_model_unchanged()
        ):
            raise RuntimeError(
                "The model reads a global or a closure that has changed since this fit. Restore "
                "it, or bind the value to the model with functools.partial."
            )

    def summary(self, rows: np.ndarray, *at: np.ndarray) -> Summary:
        whole = Summary(*(np.full(len(rows), np.nan, self.settings.dtype) for _ in Summary._fields))
        for places, found in self.details(rows, *at):
            for array, part in zip(whole, found.summary, strict=True):
                array[places] = part
        return whole._replace(n_missing=whole.n_missing.astype(np.int32))

    def as_observations(self, rows: np.ndarray, pieces: Iterable[tuple[Any, Any]]) -> np.ndarray:
        """Values in the shape of y: a row for each dataset, or with `by` a long column."""
        dtype = np.result_type(self.settings.dtype, np.complex64 if self.is_complex else np.float32)
        values = ((places, self.as_y(padded)) for places, padded in pieces)
        return self._unpadded(rows, values, self.plan.shape, dtype)

    def as_x(self, rows: np.ndarray, pieces: Sequence[tuple[Any, Any]], leaf: int) -> np.ndarray:
        """The same for a leaf of x."""
        x_axes = self.plan.parts[0].problem.structure.x_axes
        assert x_axes is not None
        axis, shape = (
            x_axes[leaf][0] or 0,
            list(self.plan.reading.x_feeds(self.plan.shape[0])[leaf].shape),
        )
        values = ((places, np.moveaxis(own[leaf], axis + 1, 1)) for places, own in pieces)
        whole = self._unpadded(rows, values, (shape.pop(axis), *shape), self.settings.dtype)
        first = int(self.groups is None)
        return np.moveaxis(whole, first, first + axis)

    def _unpadded(
        self,
        rows: np.ndarray,
        pieces: Iterable[tuple[Any, Any]],
        shape: tuple[int, ...],
        dtype: Any,
    ) -> np.ndarray:
        groups = self.groups
        leading = (len(rows), shape[0]) if groups is None else (len(groups.codes),)
        whole = np.full(leading + shape[1:], np.nan, dtype)
        for places, values in pieces:
            if groups is None:
                whole[places] = values[:, : shape[0]]
            else:
                positions, is_own = groups.positions(rows[places], values.shape[1])
                whole[positions[is_own]] = values[is_own]
        return whole if groups is None else whole[np.isin(groups.codes, rows)]

    def as_y(self, values: Any) -> Any:
        return values[..., 0] + 1j * values[..., 1] if self.is_complex else values

    def errors(self, rows: np.ndarray, params: np.ndarray) -> Errors:
        """The errors of a fit that was too large to work them out unasked."""
        size = params.shape[-1]
        check_jacobian_size(size, size * math.prod(self.plan.shape), "The covariance")

        def compute(problem: Problem, params: np.ndarray, _: Any) -> Any:
            structure = problem.structure._replace(wants_errors=True)
            return _errors_at(replace(problem, structure=structure), params)

        return _joined(self._blocks(compute, None, rows, params, most=1))

    def linearized(self, rows: np.ndarray, params: np.ndarray) -> Local:
        def on_engine(problem: Problem, params: np.ndarray, _: Any) -> Local:
            return linearized(problem, params)

        def on_host(dataset: Dataset, params: np.ndarray, _: Any) -> Local:
            return direct.linearized(dataset, params)

        return _joined(self._blocks(on_engine, on_host, rows, params, self._block_size))

    def details(
        self, rows: np.ndarray, params: np.ndarray, loss: Any = None, blur: Any = None
    ) -> Iterator[tuple[np.ndarray, Details]]:
        """Blocks of details with their places in `rows`, checked against a known `loss`."""
        on_engine = functools.partial(details, is_complex=self.is_complex)
        for places, found in self._blocks(
            on_engine, direct.details, rows, params, self._block_size
        ):
            if loss is not None and (abs(found.summary.loss - loss[places]) > blur[places]).any():
                raise RuntimeError(
                    "The data or the model have changed since this fit, which keeps large arrays "
                    "by reference. Read this figure before changing them, or fit a copy."
                )
            yield places, found

    def parts_of(self, rows: np.ndarray) -> Iterator[tuple[Problem, np.ndarray, np.ndarray]]:
        """Each problem that has some of `rows`, with their places in `rows` and in the problem."""
        for problem, datasets, *_ in self.plan.parts:
            places = np.arange(len(rows))
            if datasets is not None:
                places = np.flatnonzero(np.isin(rows, datasets))
            if len(places):
                own = rows[places]
                yield problem, places, own if datasets is None else np.searchsorted(datasets, own)

    @property
    def _block_size(self) -> int:
        most = max(1, _VALUES_AT_ONCE // math.prod(self.plan.shape)) if self.request.is_batch else 1
        return 2 ** (most.bit_length() - 1)

    def _blocks(
        self, on_engine: Callable[..., Any], on_host: Any, rows: np.ndarray, params: Any, most: int
    ) -> Pieces:
        """A function of `(problem or dataset, params, lengths)` over blocks of `rows`."""
        sizes = len(rows), math.prod(self.plan.shape), params.shape[-1]
        is_on_host = on_host and self.direct and goes_one_by_one(self.request.loss, *sizes)
        for problem, places, own in self.parts_of(rows):
            lengths = np.full(len(places), self.plan.shape[0])
            if self.groups is not None:
                lengths = self.groups.lengths[rows[places]]
            for first in range(0, len(places), 1 if is_on_host else most):
                at = slice(first, first + (1 if is_on_host else most))
                values = params[places[at]].astype(self.settings.dtype)
                if is_on_host and self.direct:
                    with precision(np.float64), np.errstate(all="ignore"):
                        dataset = Dataset(problem, self.direct, slice(own[first], own[first] + 1))
                        found = on_host(dataset, values[0], lengths[first])
                    yield places[at], jax.tree.map(lambda a: np.asarray(a)[None], found)
                    continue
                with precision(self.settings.dtype):
                    block = block_of(problem, own[at], most)
                    found = on_engine(block, filled(values, most, 0), filled(lengths[at], most, 0))
                yield (
                    places[at],
                    jax.tree.map(itemgetter(slice(len(values))), jax.device_get(found)),
                )


def _joined(pieces: Pieces) -> Any:
    places, parts = zip(*pieces, strict=True)
    if len(parts) == 1:
        return parts[0]
    order = np.argsort(np.concatenate(places))
    return jax.tree.map(itemgetter(order), joined(list(parts)))


@jit()
def _errors_at(problem: Problem, params: jax.Array) -> Errors:
    problem = problem.map_data(lambda a: jnp.moveaxis(a, 0, -1))
    zeros = jnp.zeros(len(params), int)
    solution = conclude(problem, Verdict(params.T, zeros, zeros, jnp.zeros(params.T.shape, bool)))
    return jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), solution.errors)
