"""The search's compiled passes, in which the linear parameters are solved for and not searched."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.core.numerics import UNROLL, apply, inverse_or_zero
from jaxreg.core.problem import Problem
from jaxreg.core.protocols import Move, Quadratic
from jaxreg.core.status import Status
from jaxreg.engine.linalg import orthogonalize, triangle
from jaxreg.engine.loop import begin, minimize
from jaxreg.engine.model import axes_like, over_directions
from jaxreg.engine.normal_equations import NormalEquations
from jaxreg.engine.objective import Objective, Terms
from jaxreg.engine.orthogonal import Curved, Orthogonal


class Point(NamedTuple):
    params: Any
    loss: Any  # infinite where it is not finite
    dispersion: Any
    blur: Any  # losses this close are the same optimum's
    is_moving: Any


class _Projected(Objective):
    """Variable projection: each point has its linear parameters at their best, undamped."""

    is_careful = False

    def __init__(self, problem: Problem, is_linear: tuple[bool, ...], units: Array) -> None:
        super().__init__(problem)
        self.linear, self.is_linear = np.flatnonzero(is_linear), np.array(is_linear)[:, None]
        self.units = units

    def at(self, params: Array, previous: Quadratic | None = None) -> Quadratic:
        if len(self.linear) and self.loss_rule.is_least_squares:
            params = self.by_least_squares(params)
        elif len(self.linear):
            moved = self._solved(params, self.terms(self.model(params), params))
            params = jnp.where(self.loss(moved) < self.loss(params), moved, params)
        here = super().at(params, previous)  # type: ignore[safe-super]
        # Damping by the column alone would throw a parameter of little effect far away.
        least = _LEAST * jnp.sqrt(here.misfit) * inverse_or_zero(abs(params) + self.units)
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
        return self._solved(
            origin, Terms(residual, seen.weighted(jnp.ones_like(residual)), residual)
        )

    def _solved(self, params: Array, terms: Terms) -> Array:
        """`params` after a Gauss-Newton step in the linear ones."""
        if not self.model.modes.forward:
            columns = self._differences(params, self.linear)
        elif len(params) > UNROLL:
            columns = self.model.jacobian(params)[:, self.linear]
        else:
            slopes = [self.model.partial(self.model, list(params), i) for i in self.linear]
            columns = jnp.stack(slopes, 1)
        columns = jnp.where(self.observations.is_used[:, None], terms.root[:, None] * columns, 0)
        root = triangle(jnp.concatenate([columns, terms.residual[:, None]], 1))
        is_free = jnp.ones((len(self.linear), self.lanes), bool)
        tolerance = self.eps**0.6
        target = params.at[self.linear].add(orthogonalize(root, is_free, tolerance).step)
        if self.problem.data.lower is None:
            return target
        clipped = self.clip(target)
        root = root.at[:, -1].add(apply(root[:, :-1], (clipped - params)[self.linear]))
        rest = orthogonalize(root, (clipped == target)[self.linear], tolerance).step
        return self.clip(clipped.at[self.linear].add(rest))

    def _differences(self, params: Array, which: np.ndarray) -> Array:
        """Columns of the Jacobian, which reverse mode would give only a row at a time."""
        share = jnp.where(self.is_linear, 1, self.eps**0.35)
        lengths = share * jnp.where(params == 0, self.units, abs(params))
        offsets = jnp.pad((axes_like(params) * lengths)[which], ((1, 0), (0, 0), (0, 0)))
        values = over_directions(lambda offset: self.model(params + offset), offsets)
        return (values[:, 1:] - values[:, :1]) / lengths[which]


_LEAST = 0.3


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
        options = [objective.start]
        if any(self.is_linear):
            options = [solved := objective.by_least_squares(objective.start)]
            if not objective.loss_rule.is_least_squares:  # its mean may have to be positive
                positive = objective.clip(jnp.where(objective.is_linear, abs(solved), solved))
                options += [positive, objective.start]
        params = jnp.stack(options)
        losses = _finite(over_directions(lambda own: objective.loss(own)[None], params)[0])
        return jnp.take_along_axis(params, losses.argmin(0)[None, None], 0)[0], losses.min(0)


@dataclass(frozen=True)
class Refine:
    """Where the problem's steps lead from each start."""

    is_linear: tuple[bool, ...]

    def __call__(self, tile: Problem, units: Array, common: None) -> Point:
        data, structure = tile.data, tile.structure
        objective: _Projected = _Exact(tile, self.is_linear, units)
        is_plain = data.noise_cov is None and not structure.loss.value.firth
        is_small = len(units) <= UNROLL and units.dtype == np.float64
        if objective.model.modes.forward and (structure.loss_shapes or (is_plain and is_small)):
            objective = (_Coupled if structure.loss_shapes else _Quick)(tile, self.is_linear, units)
        is_wanted = units[0] > 0  # a block is filled up with zeros
        here, _, status = minimize(objective, begin(objective, objective.start), is_wanted)
        has_failed = (status == Status.NOT_FINITE) | (status == Status.BAD_DATA)
        dispersion = objective.dispersion(here)
        return Point(
            params=here.params,
            loss=jnp.where(has_failed, jnp.inf, _finite(here.loss)),
            dispersion=jnp.ones_like(dispersion) if objective.is_scale_known else dispersion,
            blur=1e-3 * dispersion + objective.resolution(here),
            is_moving=status == Status.MAX_ITER,
        )


def curves(tile: Problem, units: Array, common: None) -> tuple[Array, Array]:
    """The weighted predictions at each start, and the sum of the squared residuals."""
    objective = Orthogonal(tile)
    prediction, seen = objective.model(objective.start), objective.observations
    return seen.weighted(prediction), (seen.residuals(prediction) ** 2).sum(0)


def _finite(loss: Array) -> Array:
    return jnp.where(jnp.isfinite(loss), loss, jnp.inf)
