"""The quick quadratic: a Gram matrix, for few parameters that are well determined."""

import copy
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg.core.numerics import UNROLL, inverse_or_zero, product, total
from jaxreg.core.problem import Problem
from jaxreg.core.protocols import Move, Quadratic
from jaxreg.engine.adjusted import Adjusted
from jaxreg.engine.linalg import column_sums, eliminate, inverse_root, pairs
from jaxreg.engine.objective import Inspection, Objective, model_of
from jaxreg.tracing.staging import staged

_CACHED_VALUES = 2**14  # about what a core's nearest caches serve at full speed


def suits_quick_path(problem: Problem, parameters: int) -> bool:
    structure = problem.structure
    is_intricate = structure.loss_shapes or structure.loss.value.firth
    return parameters <= UNROLL and not is_intricate and problem.data.noise_cov is None


class NormalEquations(Objective):
    """`curvature` is the Gram matrix's lower triangle, packed, followed by the gradient."""

    is_careful = False

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        most = max(8, _CACHED_VALUES // (len(self.observations.y) * (len(self.start) + 2)))
        widths = [width for width in range(8, most + 1, 8) if self.lanes % width == 0]
        is_cut = widths and self.lanes > most and jax.default_backend() == "cpu"
        self._width = widths[-1] if is_cut else self.lanes
        # Once for all steps, so that each reads a group's data from one stretch of memory.
        self._groups = problem.map_data(self._grouped), self.observations.map(self._grouped)

    def arranged(self, function: Callable[..., Any], *args: Any) -> Any:
        return staged(function, *args)

    def at(self, params: Array, previous: Quadratic | None = None) -> Quadratic:
        size = len(params)
        packed = size * (size + 1) // 2
        is_linear = self.problem.structure.is_linear
        sums = self._by_groups(
            NormalEquations._design_sums if is_linear else NormalEquations._gram_sums, params
        )
        gradient, misfit = sums[packed : packed + size], sums[packed + size]
        return Quadratic(
            params=params,
            loss=0.5 * misfit if self.loss_rule.is_least_squares else sums[-1],
            gradient=gradient,
            scale=jnp.stack([jnp.sqrt(sums[i]) for i in _packing(size).diagonal()]),
            is_free=self.is_free(params, gradient),
            misfit=misfit,
            curvature=sums[: packed + size],
        )

    def hessian(self, here: Quadratic, basis: Array, *, linearized: bool = False) -> Array:
        if linearized or not self.model.modes.second:
            return super().hessian(here, basis, linearized=linearized)
        packed = self._by_groups(NormalEquations._hessian_sums, here.params)
        if self.loss_rule.is_least_squares and not isinstance(self.model, Adjusted):
            packed += here.curvature[: len(packed)]
        return product(jnp.swapaxes(basis, 0, 1), product(packed[_packing(len(basis))], basis))

    def _by_groups(self, sums: Callable[..., Array], params: Array) -> Array:
        """`sums` over the observations, for as few lanes at a time as stay in cache.

        The rest of a step is many small kernels, which want all the lanes they can get.
        """
        if self._width == self.lanes:
            return sums(self, list(params))
        (problem, observations), params = self._groups, self._grouped(params)

        def of_group(_: None, i: Any) -> tuple[None, Array]:
            def cut(a: Array) -> Array:
                # Stored, because a kernel that slices at a varying place is not vectorized.
                return (
                    a[0]
                    if len(a) == 1
                    else lax.optimization_barrier(lax.dynamic_index_in_dim(a, i, 0, False))
                )

            group = copy.copy(self)
            group.problem, group.observations = problem.map_data(cut), observations.map(cut)
            group.model, group.lanes = model_of(group.problem, group.observations), self._width
            return None, staged(lambda own: sums(group, list(own)), cut(params))

        _, found = lax.scan(of_group, None, np.arange(len(params), dtype=np.uint32))
        return lax.optimization_barrier(jnp.swapaxes(found, 0, 1).reshape(-1, self.lanes))

    def _grouped(self, array: Array) -> Array:
        """With the groups of lanes on a new first axis, of size 1 for an array common to all."""
        if array.shape[-1] in (1, self._width):
            return array[None]
        split = array.reshape(*array.shape[:-1], self.lanes // self._width, self._width)
        return lax.optimization_barrier(jnp.moveaxis(split, -2, 0))

    def _gram_sums(self, params: list[Array]) -> Array:
        model = self.model.around(params, 1)
        terms, is_used = self.terms(model(params), params), self.observations.is_used
        slopes = (model.partial(model, params, i) for i in range(len(params)))
        columns = [jnp.where(is_used, terms.root * (0 if s is None else s), 0) for s in slopes]
        values = [] if self.loss_rule.is_least_squares else [terms.value]
        columns, values = lax.optimization_barrier(([*columns, terms.residual], values))
        return column_sums([columns[i] * columns[j] for i, j in pairs(len(columns))] + values)

    def _design_sums(self, params: list[Array]) -> Array:
        """The same for a linear model, whose Jacobian is at hand and need not be stored again."""
        value, slope, weight = self.derivatives(
            lax.optimization_barrier(self.model(params)), params
        )
        parts = slope**2 * inverse_or_zero(weight), slope, weight, value
        squares, slope, weight, value = lax.optimization_barrier(
            [self.observations.weighted(part, 2) for part in parts]
        )
        slopes = (self.model.partial(self.model, params, i) for i in range(len(params)))
        columns = [0 if own is None else own for own in slopes]
        gram = [weight * columns[i] * columns[j] for i, j in pairs(len(params))]
        return column_sums([*gram, *(slope * column for column in columns), squares, value])

    def _hessian_sums(self, params: list[Array]) -> Array:
        """The packed Hessian; for least squares in y, only what it adds to the Gram matrix."""
        model = self.model
        if isinstance(model, Adjusted):
            return column_sums(lax.optimization_barrier(model.hessian_terms(params)))
        terms = self.terms(model(params), params)

        def curved(params: list[Array]) -> Array:
            if self.loss_rule.is_least_squares:
                return terms.root * terms.residual * model(params)
            return self.values(model(params), params)

        def second(i: int, j: int) -> Array | None:
            entry = model.second(curved, params, i, j)
            return None if entry is None else jnp.where(self.observations.is_used, entry, 0)

        # Most of a model's second derivatives are zero by its form, and come back as None.
        entries = [second(i, j) for i, j in pairs(len(params))]
        present = lax.optimization_barrier([entry for entry in entries if entry is not None])
        sums = iter(column_sums(present) if present else ())
        return jnp.stack([0 * params[0] if entry is None else next(sums) for entry in entries])

    def _matrix(self, here: Quadratic) -> Array:
        return here.curvature[_packing(len(here.params))]

    def _least_pivot(self, here: Quadratic, is_free: Array) -> Array:
        # Squaring the Jacobian leaves a pivot this small with too few digits to trust.
        return jnp.where(is_free, 30 * self.eps * here.scale**2, jnp.inf)

    def _solve(self, here: Quadratic, damping: Any, is_free: Array, shift: Array | None) -> Move:
        size = len(here.params)
        places, ridge = _packing(size + 1), damping**2 * jnp.ones_like(here.params)
        rows = [[here.curvature[place] for place in places[i]] for i in range(size)]
        for i, row in enumerate(rows):
            row[i] += ridge[i]
            if shift is not None:
                row[-1] += sum(here.curvature[places[i, j]] * shift[j] for j in range(size))
        work = jnp.stack([entry for row in rows for entry in row]).reshape(size, size + 1, -1)
        return Move(-eliminate(work, self._least_pivot(here, is_free))[0][:, 0])

    def curvature_along(self, here: Quadratic, step: Array) -> Array:
        entries = zip(pairs(len(step)), here.curvature, strict=False)
        terms = [(1 + (i != j)) * step[i] * step[j] * entry for (i, j), entry in entries]
        return sum(terms[1:], terms[0])

    def inspect(self, here: Quadratic, is_due: Array) -> tuple[Quadratic, Inspection]:
        step = self._solve(here, 0.0, here.is_free, None).step
        return here, Inspection(step, -total(step * here.gradient), jnp.zeros_like(here.loss))

    def basis(self, here: Quadratic, is_free: Array) -> tuple[Array, Array]:
        return inverse_root(self._matrix(here), self._least_pivot(here, is_free))


def _packing(size: int) -> np.ndarray:
    """Each entry's place in a packed lower triangle."""
    high, low = np.maximum(*np.indices((size, size))), np.minimum(*np.indices((size, size)))
    return high * (high + 1) // 2 + low
