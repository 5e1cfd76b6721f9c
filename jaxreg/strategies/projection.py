"""The search's compiled passes, in which the linear parameters are solved for and not searched."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg.core.numerics import UNROLL, apply, choose, inverse_or_zero
from jaxreg.core.problem import Problem
from jaxreg.core.protocols import Move, Quadratic
from jaxreg.core.status import Status
from jaxreg.engine.linalg import column_sums, diagonal, eliminate
from jaxreg.engine.loop import begin, minimize
from jaxreg.engine.model import axes_like, over_directions
from jaxreg.engine.normal_equations import NormalEquations, suits_quick_path
from jaxreg.engine.objective import Objective, Terms
from jaxreg.engine.orthogonal import Curved, Orthogonal
from jaxreg.tracing.derivatives import push
from jaxreg.tracing.staging import staged


class Point(NamedTuple):
    params: Any
    loss: Any  # infinite where it is not finite
    dispersion: Any  # never below a known one
    blur: Any  # losses this close are the same optimum's
    is_moving: Any  # the steps ran out


class _Projected(Objective):
    """Variable projection: each point has its linear parameters at their best, undamped."""

    is_careful = False

    def __init__(self, problem: Problem, is_linear: tuple[bool, ...], units: Array) -> None:
        super().__init__(problem)
        self.linear, self.is_linear = np.flatnonzero(is_linear), np.array(is_linear)[:, None]
        self.units = units  # each parameter's natural size

    def at(self, params: Array, previous: Quadratic | None = None) -> Quadratic:
        if len(self.linear) and self.loss_rule.is_least_squares:
            params = self.by_least_squares(params)
        elif len(self.linear):
            moved = self._solved(params, self.terms(self.model(params), params))
            params = jnp.where(self.loss(moved) < self.loss(params), moved, params)
        here = super().at(params, previous)  # type: ignore[safe-super]
        # Damping by the column alone would throw a parameter of little effect far away.
        least = jnp.sqrt(here.misfit) * inverse_or_zero(abs(params) + self.units)
        return here._replace(scale=jnp.maximum(here.scale, jnp.where(self.is_linear, 0, least)))

    def solve(self, here: Quadratic, damping: Array | float) -> Move:
        return super().solve(here, damping * jnp.where(self.is_linear, 1e-6, 1))

    def rows(self, terms: Terms, params: Array) -> Array:
        if self.model.modes.forward:
            return super().rows(terms, params)
        columns = self._differences(params, np.arange(len(params)))
        return jnp.where(self.observations.is_used[:, None], terms.root[:, None] * columns, 0)

    def by_least_squares(self, params: Array) -> Array:
        # From zero, since a correction to a value that is decades off would keep no digits.
        origin, seen = jnp.where(self.is_linear, 0, params), self.observations
        residual = seen.residuals(self.model(origin))
        root = seen.weighted(jnp.ones_like(residual))
        return self._solved(origin, Terms(residual**2 / 2, root, residual))

    def _solved(self, params: Array, terms: Terms) -> Array:
        """`params` after a Gauss-Newton step in the linear ones."""
        slopes: Any
        if not self.model.modes.forward:
            slopes = jnp.unstack(self._differences(params, self.linear), axis=1)
        elif len(params) > UNROLL:
            slopes = [push(self.model, params, axes_like(params)[i])[1] for i in self.linear]
        else:
            slopes = [self.model.partial(self.model, list(params), i) for i in self.linear]
        columns = [jnp.where(self.observations.is_used, terms.root * own, 0) for own in slopes]
        work = _gram(lax.optimization_barrier([*columns, terms.residual]))[:-1]
        least = 30 * self.eps * diagonal(work[:, :-1])
        target = params.at[self.linear].add(-eliminate(work, least)[0][:, 0])
        if self.problem.data.lower is None:
            return target
        clipped = self.clip(target)
        work = work.at[:, -1].add(apply(work[:, :-1], (clipped - params)[self.linear]))
        least = jnp.where((clipped == target)[self.linear], least, jnp.inf)
        return self.clip(clipped.at[self.linear].add(-eliminate(work, least)[0][:, 0]))

    def _differences(self, params: Array, which: np.ndarray) -> Array:
        """Columns of the Jacobian, which reverse mode would give only a row at a time."""
        share = jnp.where(self.is_linear, 1, self.eps**0.35)
        lengths = share * jnp.where(params == 0, self.units, abs(params))
        offsets = jnp.pad((axes_like(params) * lengths)[which], ((1, 0), (0, 0), (0, 0)))
        values = over_directions(lambda offset: self.model(params + offset), offsets)
        return (values[:, 1:] - values[:, :1]) / lengths[which]


class _Quick(_Projected, NormalEquations):
    pass


class _Exact(_Projected, Orthogonal):
    pass


class _Coupled(_Projected, Curved):
    pass


@dataclass(frozen=True)
class Screen:
    """Candidates with their linear parameters solved for, and their losses."""

    is_linear: tuple[bool, ...]

    def __call__(self, tile: Problem, units: Array, common: None) -> tuple[Array, Array]:
        objective = _Exact(tile, self.is_linear, units)

        def best(start: Array) -> tuple[Array, Array]:
            params = solved = objective.by_least_squares(start) if any(self.is_linear) else start
            loss = _finite(column_sums([objective.values(objective.model(params), params)])[0])
            if any(self.is_linear) and not objective.loss_rule.is_least_squares:
                # The loss may need a positive mean, or a prediction that is not on y's scale.
                for other in jnp.where(objective.is_linear, abs(solved), solved), start:
                    own = objective.loss(other := objective.clip(other))
                    params, loss = choose(own < loss, (other, own), (params, loss))
            return params, loss

        return staged(best, objective.start)


@dataclass(frozen=True)
class Refine:
    """Where the problem's steps lead from each start."""

    is_linear: tuple[bool, ...]

    def __call__(self, tile: Problem, units: Array, common: None) -> Point:
        structure = tile.structure
        objective: _Projected = _Exact(tile, self.is_linear, units)
        # Normal equations would leave float32 too few digits.
        is_quick = suits_quick_path(tile, len(units)) and units.dtype == np.float64
        if objective.model.modes.forward and (structure.loss_shapes or is_quick):
            objective = (_Coupled if structure.loss_shapes else _Quick)(tile, self.is_linear, units)
        is_wanted = units[0] > 0  # a block is filled up with zeros
        here, _, status = minimize(objective, begin(objective, objective.start), is_wanted)
        has_failed = (status == Status.NOT_FINITE) | (status == Status.BAD_DATA)
        estimate = here.misfit / jnp.maximum(objective.n_obs - len(units), 1)
        return Point(
            params=here.params,
            loss=jnp.where(has_failed, jnp.inf, _finite(here.loss)),
            dispersion=jnp.maximum(estimate, 1) if objective.is_scale_known else estimate,
            blur=1e-3 * objective.dispersion(here) + objective.resolution(here),
            is_moving=status == Status.MAX_ITER,
        )


def curves(tile: Problem, units: Array, common: None) -> tuple[Array, Array]:
    """The weighted predictions at each start, and the sum of the squared residuals."""
    objective = Orthogonal(tile)
    prediction, seen = objective.model(objective.start), objective.observations
    return seen.weighted(prediction), (seen.residuals(prediction) ** 2).sum(0)


def _gram(columns: list[Array]) -> Array:
    if len(columns) > UNROLL:
        return jnp.einsum("anl,bnl->abl", jnp.stack(columns), jnp.stack(columns))
    rows, others = np.tril_indices(len(columns))
    places = np.zeros((len(columns),) * 2, int)
    places[rows, others] = places[others, rows] = np.arange(len(rows))
    return column_sums([columns[i] * columns[j] for i, j in zip(rows, others, strict=True)])[places]


def _finite(loss: Array) -> Array:
    return jnp.where(jnp.isfinite(loss), loss, jnp.inf)
