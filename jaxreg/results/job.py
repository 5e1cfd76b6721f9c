"""What a result keeps of its call, so that it can go back to the data."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.problem import Errors, Problem
from jaxreg.engine.details import Details, Summary, details
from jaxreg.engine.solve import Verdict, conclude
from jaxreg.inputs.plan import Plan, check_jacobian_size
from jaxreg.inputs.request import Request
from jaxreg.runtime.host import block_of, filled
from jaxreg.runtime.precision import precision

_VALUES_AT_ONCE = 2**17


class Job:
    """`rows` are datasets' flat positions in the batch, and `params` their estimated parameters."""

    def __init__(self, request: Request, plan: Plan) -> None:
        self.request, self.plan = request, plan
        self.settings, self.groups = request.settings, request.groups
        self.layout, self.loss_layout = plan.parameters.layout, plan.parameters.loss_layout
        self.is_fixed, self.style = plan.parameters.is_fixed, plan.predictors.style
        self.batch_shape, self.order = plan.batch_shape, plan.parameters.order
        self.has_sigma, self.is_complex = request.sigma is not None, plan.is_complex
        self.is_scale_known = self.has_sigma or self.settings.loss.has_unit_scale

    @functools.cached_property
    def plan(self) -> Plan:
        with precision(self.settings.dtype):
            return Plan(self.request)

    def __getstate__(self) -> dict[str, Any]:
        """Traced programs do not pickle, and are traced again when they are needed."""
        return {name: value for name, value in vars(self).items() if name != "plan"}

    def summary(self, rows: np.ndarray, params: np.ndarray, loss: np.ndarray) -> Summary:
        whole = Summary(*(np.empty(len(rows), self.settings.dtype) for _ in Summary._fields))
        for places, found in self._details(rows, params, loss):
            for array, part in zip(whole, found.summary, strict=True):
                array[places] = part
        return whole._replace(n_missing=whole.n_missing.astype(np.int32))

    def by_observation(
        self, field: str, rows: np.ndarray, params: np.ndarray, loss: np.ndarray
    ) -> np.ndarray:
        """`fitted` or `residuals`: a row for each dataset, or with `by` a long column."""
        shape, groups = self.plan.shape, self.groups
        dtype = np.promote_types(
            self.settings.dtype, np.complex64 if self.is_complex else np.float32
        )
        whole = np.empty((len(rows), *shape) if groups is None else self.request.y.shape, dtype)
        is_chosen = np.zeros(len(whole), bool)
        for places, found in self._details(rows, params, loss):
            values = self.as_y(getattr(found, field))
            if groups is None:
                whole[places] = values[:, : shape[0]]
            else:
                positions, is_own = groups.positions(rows[places], values.shape[1])
                whole[positions[is_own]], is_chosen[positions[is_own]] = values[is_own], True
        return whole if groups is None else whole[is_chosen]

    def as_y(self, values: Any) -> Any:
        return values[..., 0] + 1j * values[..., 1] if self.is_complex else values

    def errors(self, rows: np.ndarray, params: np.ndarray) -> Errors:
        """The errors of a fit that was too large to work them out unasked."""
        size = params.shape[-1]
        check_jacobian_size(size, size * math.prod(self.plan.shape), "The covariance")

        def compute(problem: Problem, params: np.ndarray, _: Any) -> Any:
            structure = problem.structure._replace(wants_errors=True)
            return _errors_at(replace(problem, structure=structure), params)

        pieces = list(self._blocks(compute, rows, params, most=1))
        order = np.argsort(np.concatenate([places for places, _ in pieces]))
        return jax.tree.map(lambda *a: np.concatenate(a)[order], *(found for _, found in pieces))

    def _details(
        self, rows: np.ndarray, params: np.ndarray, loss: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Details]]:
        compute = functools.partial(details, is_complex=self.is_complex)
        most = max(1, _VALUES_AT_ONCE // math.prod(self.plan.shape)) if self.request.is_batch else 1
        for places, found in self._blocks(compute, rows, params, 2 ** (most.bit_length() - 1)):
            if (abs(found.summary.loss - loss[places]) > found.summary.resolution).any():
                raise RuntimeError(
                    "The data or the model have changed since this fit, which keeps large arrays "
                    "by reference. Read this figure before changing them, or fit a copy."
                )
            yield places, found

    def _blocks(
        self, compute: Callable[..., Any], rows: np.ndarray, params: np.ndarray, most: int
    ) -> Iterator[tuple[np.ndarray, Any]]:
        """`compute(problem, params, lengths)` over blocks of `rows`, with their places in it."""
        for problem, datasets, _ in self.plan.parts:
            places = (
                np.arange(len(rows))
                if datasets is None
                else np.flatnonzero(np.isin(rows, datasets))
            )
            for first in range(0, len(places), most):
                at = places[first : first + most]
                own = rows[at] if datasets is None else np.searchsorted(datasets, rows[at])
                lengths = (
                    np.full(len(at), self.plan.shape[0])
                    if self.groups is None
                    else self.groups.lengths[rows[at]]
                )
                with precision(self.settings.dtype):
                    found = compute(
                        block_of(problem, own, most),
                        filled(params[at], most, 0),
                        filled(lengths, most, 0),
                    )
                yield at, jax.tree.map(itemgetter(slice(len(at))), jax.device_get(found))


@jax.jit
def _errors_at(problem: Problem, params: jax.Array) -> Errors:
    problem = problem.map_data(lambda a: jnp.moveaxis(a, 0, -1))
    zeros = jnp.zeros(len(params), int)
    solution = conclude(problem, Verdict(params.T, zeros, zeros, jnp.zeros(params.T.shape, bool)))
    return jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), solution.errors)
