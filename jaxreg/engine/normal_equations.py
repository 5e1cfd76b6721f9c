"""The quick quadratic: a Gram matrix, for few parameters that are well determined."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg.core.numerics import apply, product, total
from jaxreg.core.protocols import Move, Quadratic
from jaxreg.engine.linalg import column_sums, eliminate, inverse_root
from jaxreg.engine.model import partial
from jaxreg.engine.objective import Inspection, Objective
from jaxreg.tracing.staging import staged


class NormalEquations(Objective):
    """`curvature` is the Gram matrix's lower triangle, packed, followed by the gradient."""

    is_careful = False

    def arranged(self, function: Callable[..., Any], *args: Any) -> Any:
        return staged(function, *args)

    def at(self, params: Array, previous: Quadratic | None = None) -> Quadratic:
        size, is_used = len(params), self.observations.is_used
        is_least_squares = self.loss_rule.is_least_squares

        def compute() -> list[Array]:
            rows = list(jnp.unstack(params))
            terms = self.terms(self.model(rows), rows)
            slopes = [partial(self.model, rows, i) for i in range(size)]
            columns = [jnp.where(is_used, terms.root * (0 if s is None else s), 0) for s in slopes]
            return [*columns, terms.residual, *([] if is_least_squares else [terms.value])]

        columns = lax.optimization_barrier(compute())
        pairs = zip(*np.tril_indices(size + 1), strict=True)
        sums = column_sums([columns[i] * columns[j] for i, j in pairs] + columns[size + 1 :])
        packed = size * (size + 1) // 2
        gradient, misfit = sums[packed : packed + size], sums[packed + size]
        return Quadratic(
            params=params,
            loss=0.5 * misfit if is_least_squares else sums[-1],
            gradient=gradient,
            scale=jnp.stack([jnp.sqrt(sums[i]) for i in _packing(size).diagonal()]),
            is_free=self.is_free(params, gradient),
            misfit=misfit,
            curvature=sums[: packed + size],
        )

    def hessian(self, here: Quadratic, basis: Array, *, linearized: bool = False) -> Array:
        """The Gram matrix and what it leaves out. Most of a model's second derivatives are zero."""
        if linearized or not self.model.modes.second:
            return super().hessian(here, basis, linearized=linearized)
        size, rows = len(here.params), list(here.params)

        def compute() -> dict[int, Array | None]:
            origin = self.model(rows)
            terms = self.terms(origin, rows)

            def remainder(rows: list[Array]) -> Array:
                prediction = self.model(rows)
                if self.loss_rule.is_least_squares:
                    return terms.root * terms.residual * prediction
                return self.values(prediction, rows)

            def second(i: int, j: int) -> Array | None:
                entry = partial(lambda rows: partial(remainder, rows, i), rows, j)
                return None if entry is None else jnp.where(self.observations.is_used, entry, 0)

            pairs = zip(*np.tril_indices(size), strict=True)
            return {place: second(i, j) for place, (i, j) in enumerate(pairs)}

        entries = lax.optimization_barrier(compute())
        entries = {place: entry for place, entry in entries.items() if entry is not None}
        sums = dict(zip(entries, column_sums(list(entries.values())), strict=True)) if entries else {}
        zero = jnp.zeros_like(here.loss)
        packed = jnp.stack([sums.get(place, zero) for place in range(len(here.curvature))])
        if self.loss_rule.is_least_squares:
            packed += here.curvature
        return product(jnp.swapaxes(basis, 0, 1), product(packed[_packing(size)], basis))

    def _matrix(self, here: Quadratic) -> Array:
        return here.curvature[_packing(len(here.params))]

    def _least_pivot(self, here: Quadratic, is_free: Array) -> Array:
        # Squaring the Jacobian leaves a pivot this small with too few digits to trust.
        return jnp.where(is_free, 1e3 * self.eps * here.scale**2, jnp.inf)

    def _solve(self, here: Quadratic, damping: Any, is_free: Array, shift: Array | None) -> Move:
        size = len(here.params)
        work = here.curvature[_packing(size + 1)[:-1]]
        work += np.eye(size, size + 1, dtype=self.dtype)[..., None] * (damping**2 * jnp.ones_like(here.params))[:, None]
        if shift is not None:
            work += jnp.where((np.arange(size + 1) == size)[:, None], apply(self._matrix(here), shift)[:, None], 0)
        return Move(-eliminate(work, self._least_pivot(here, is_free))[0][:, 0])

    def curvature_along(self, here: Quadratic, step: Array) -> Array:
        places = _packing(len(step))
        pairs = zip(*np.tril_indices(len(step)), strict=True)
        return sum((1 + int(i != j)) * step[i] * step[j] * here.curvature[places[i, j]] for i, j in pairs)

    def inspect(self, here: Quadratic, is_due: Array) -> tuple[Quadratic, Inspection]:
        step = self._solve(here, 0.0, here.is_free, None).step
        return here, Inspection(step, -total(step * here.gradient), jnp.zeros_like(here.loss))

    def basis(self, here: Quadratic, is_free: Array) -> tuple[Array, Array]:
        return inverse_root(self._matrix(here), self._least_pivot(here, is_free))


def _packing(size: int) -> np.ndarray:
    """Each entry's place in a packed lower triangle."""
    high, low = np.maximum(*np.indices((size, size))), np.minimum(*np.indices((size, size)))
    return high * (high + 1) // 2 + low
