"""The quick quadratic: a Gram matrix, for few parameters that are well determined."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.core.numerics import apply, total
from jaxreg.core.protocols import Move, Quadratic
from jaxreg.engine.linalg import column_sums, eliminate, inverse_root, materialized
from jaxreg.engine.model import partial
from jaxreg.engine.objective import Inspection, Objective


class NormalEquations(Objective):
    """`curvature` is the Gram matrix's lower triangle, packed."""

    is_careful = False

    def at(self, params: Array, previous: Quadratic | None = None) -> Quadratic:
        size, is_used = len(params), self.observations.is_used
        is_least_squares = self.loss_rule.is_least_squares

        def compute() -> list[Array]:
            rows = list(jnp.unstack(params))
            terms = self.terms(self.model(rows), rows)
            columns = [terms.root * partial(self.model, rows, i) for i in range(size)]
            columns = [jnp.where(is_used, column, 0) for column in columns]
            return [*columns, terms.residual, *([] if is_least_squares else [terms.value])]

        columns = materialized(compute, params[:1, :1])
        pairs = zip(*np.tril_indices(size + 1), strict=True)
        sums = column_sums([columns[i] * columns[j] for i, j in pairs] + columns[size + 1 :])
        packed = size * (size + 1) // 2
        gram, gradient, misfit = sums[:packed], sums[packed : packed + size], sums[packed + size]
        return Quadratic(
            params=params,
            loss=0.5 * misfit if is_least_squares else sums[-1],
            gradient=gradient,
            scale=jnp.sqrt(jnp.stack([gram[i] for i in _packing(size).diagonal()])),
            is_free=self.is_free(params, gradient),
            misfit=misfit,
            curvature=gram,
        )

    def _matrix(self, here: Quadratic) -> Array:
        return here.curvature[_packing(len(here.params))]

    def _least_pivot(self, here: Quadratic, is_free: Array) -> Array:
        # Squaring the Jacobian leaves a pivot this small with too few digits to trust.
        return jnp.where(is_free, 1e3 * self.eps * here.scale**2, jnp.inf)

    def _solve(self, here: Quadratic, damping: Any, is_free: Array, shift: Array) -> Move:
        matrix, gradient = self._matrix(here), here.gradient
        if self.problem.data.lower is not None:
            gradient += apply(matrix, shift)
        matrix += jnp.where(np.eye(len(matrix), dtype=bool)[..., None], damping**2, 0)
        return Move(eliminate(matrix, gradient, self._least_pivot(here, is_free))[0])

    def curvature_along(self, here: Quadratic, step: Array) -> Array:
        return total(step * apply(self._matrix(here), step))

    def inspect(self, here: Quadratic, is_due: Array) -> tuple[Quadratic, Inspection]:
        least = self._least_pivot(here, here.is_free)
        step, _ = eliminate(self._matrix(here), here.gradient, least)
        return here, Inspection(step, -total(step * here.gradient), jnp.zeros_like(here.loss))

    def basis(self, here: Quadratic, is_free: Array) -> tuple[Array, Array]:
        return inverse_root(self._matrix(here), self._least_pivot(here, is_free))


def _packing(size: int) -> np.ndarray:
    """Each entry's place in a packed lower triangle."""
    high, low = np.maximum(*np.indices((size, size))), np.minimum(*np.indices((size, size)))
    return high * (high + 1) // 2 + low
