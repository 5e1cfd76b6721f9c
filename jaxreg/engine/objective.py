"""The loss as a function of the estimated parameters: what every kind of quadratic shares."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg.core.numerics import apply, inverse_or_zero, product, rank_tolerance, total
from jaxreg.core.problem import Problem
from jaxreg.core.protocols import Move, Quadratic
from jaxreg.engine.adjusted import Adjusted
from jaxreg.engine.linalg import column_sums, diagonal, orthogonalize, triangle
from jaxreg.engine.model import Model, Params, axes_like, over_directions
from jaxreg.engine.observations import Observations
from jaxreg.engine.summary import typical_predictor
from jaxreg.tracing.derivatives import pull, push
from jaxreg.tracing.lanes import over_lanes, run_lanes
from jaxreg.tracing.program import Program


class Terms(NamedTuple):
    """Each observation's part in the quadratic, weighted, and zero where it is unused."""

    value: Array
    root: Array  # of its curvature: scales its row of the Jacobian
    residual: Array  # its slope over that root


class Inspection(NamedTuple):
    """Where the undamped step leads. `decrement` is twice the fall in loss that it promises."""

    step: Array
    decrement: Array
    rank: Array


def model_of(problem: Problem, seen: Observations) -> Model:
    is_exact = seen.x_sigma is None
    return Model(problem, seen.x, seen.whitened) if is_exact else Adjusted(problem, seen)


class Objective(ABC):
    is_careful = True
    inspection_period = 1
    patience = 8  # steps without progress that show the rounding limit to be reached

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.loss_rule = problem.structure.loss.value
        self.observations = seen = Observations(problem)
        self.model = model_of(problem, seen)
        data = problem.data
        self.lanes, self.dtype = data.y.shape[-1], data.y.dtype
        self.eps = float(jnp.finfo(self.dtype).eps)
        self.has_loss_params = bool(problem.structure.loss_shapes)
        self.is_scale_known = self.loss_rule.has_unit_scale or data.sigma is not None
        self._statistics = self.loss_rule.statistics(seen.y, seen.counts)
        self.start = self._starting_point()

        is_bad, is_lane_bad = seen.faults()
        ones = jnp.ones_like(seen.y)
        squares = seen.weighted(self._run(problem.programs.size, seen.y, self.start), 2)
        summed = [
            jnp.where(seen.is_used, ones, 0),
            seen.weighted(ones, 2),
            jnp.where(squares == squares, squares, 0),
            seen.weighted(abs(seen.y)),
            jnp.where(is_bad, ones, 0),
        ]
        sums = column_sums(lax.stop_gradient(summed))
        self.n_obs, self.total_weight, self.y_squared, y_size, bad_values = sums
        self.rank_tolerance = rank_tolerance(self.dtype, self.n_obs)
        underflows = (y_size > 0) & (y_size < math.sqrt(jnp.finfo(self.dtype).tiny / self.eps))
        self.is_bad = is_lane_bad | (bad_values > 0) | underflows | jnp.isinf(self.y_squared)

    def _starting_point(self) -> Array:
        seen, structure = self.observations, self.problem.structure
        start = jnp.broadcast_to(
            self.problem.data.start, (len(self.problem.data.start), self.lanes)
        )
        if structure.starts_at_mean:
            weights = seen.weighted(jnp.ones_like(seen.y), 2)
            level = typical_predictor(self.loss_rule, seen.y, weights, self.family_params(start))
            level -= seen.weighted(self.model(start), 2).sum(0) / weights.sum(0)
            start = start.at[0].set(jnp.where(jnp.isfinite(level), level / structure.intercept, 0))
        return self.clip(start)

    @property
    def is_own(self) -> np.ndarray:
        """Which of the estimated parameters are the loss's."""
        structure, size = self.problem.structure, len(self.problem.data.start)
        places = np.argsort(structure.order.value)[:size] if structure.order else np.arange(size)
        return places >= sum(map(math.prod, structure.model_shapes))

    def family_params(self, params: Array) -> dict[str, Array]:
        """What a family's own methods take. Any other loss runs only through its programs."""
        names = list(self.loss_rule.initial_params()) if self.loss_rule.is_family else []
        own: Any = self.model.flat(params)[-len(names) :] if names else []
        return dict(zip(names, own, strict=True)) | self._statistics

    @abstractmethod
    def at(self, params: Array, previous: Quadratic | None = None) -> Quadratic:
        """The quadratic around `params`."""

    def around(self, params: Params, order: int) -> Self:
        """The objective of `Model.around`."""
        near = copy.copy(self)
        near.model = self.model.around(params, order)
        return near

    def solve(self, here: Quadratic, damping: Array | float) -> Move:
        move = self._solve(here, damping, here.is_free, None)
        if self.problem.data.lower is None:
            return move
        # Clipping alone would leave the other parameters compensating for a move never made.
        target = here.params + move.step
        clipped = self.clip(target)
        is_stopped = clipped != target
        shift = jnp.where(is_stopped, clipped - here.params, 0)
        rest = self._solve(here, damping, here.is_free & ~is_stopped, shift)
        # A stopped parameter keeps its overshoot, so that clipping lands it on the bound exactly.
        return Move(jnp.where(is_stopped, move.step, rest.step), rest.basis)

    def _solve(self, here: Quadratic, damping: Any, is_free: Array, shift: Array | None) -> Move:
        """The damped step in the free parameters, once the others have moved by `shift`."""
        raise TypeError('An optimizer with curvature = "none" cannot call solve.')

    def predicted_gain(self, here: Quadratic, step: Array) -> Array:
        step = self.clip(here.params + step) - here.params
        return -total(step * here.gradient) - 0.5 * self.curvature_along(here, step)

    @abstractmethod
    def curvature_along(self, here: Quadratic, step: Array) -> Array: ...

    def acceleration(self, here: Quadratic, move: Move) -> Array:
        return jnp.zeros_like(move.step)

    @abstractmethod
    def inspect(self, here: Quadratic, is_due: Array) -> tuple[Quadratic, Inspection]:
        """How far the optimum is. `is_due` holds once every `inspection_period` steps."""

    def basis(self, here: Quadratic, is_free: Array) -> tuple[Array, Array]:
        """A root of the inverse curvature over the free parameters, and which of them it keeps."""
        raise NotImplementedError

    def arranged(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, compiled for speed where that repays a slower compilation."""
        return function(*args)

    def for_step(self, step: Array) -> "Objective":
        """The objective that a step evaluates: this one, unless it draws a minibatch."""
        return self

    def map_lanes(self, function: Callable[..., Any], *args: Any) -> Any:
        def one(data: Any, *args: Any) -> Any:
            def mean_loss(params: Array) -> Array:
                lane = type(self)(replace(self.problem, data=data).map_data(lambda a: a[..., None]))
                return (lane.loss(params[:, None]) / lane.total_weight)[0]

            return function(mean_loss, *args)

        return over_lanes(one, self.problem.data, *args)

    def clip(self, params: Array) -> Array:
        data = self.problem.data
        return params if data.lower is None else jnp.clip(params, data.lower, data.upper)

    def is_on_bound(self, params: Array) -> Array:
        data = self.problem.data
        if data.lower is None:
            return jnp.zeros(params.shape, bool)
        return (params <= data.lower) | (params >= data.upper)

    def is_free(self, params: Array, gradient: Array) -> Array:
        data = self.problem.data
        if data.lower is None:
            return jnp.ones(params.shape, bool)
        return ~((params <= data.lower) & (gradient > 0) | (params >= data.upper) & (gradient < 0))

    def dispersion(self, here: Quadratic) -> Array:
        """The squared noise scale that distances are measured in, never above a known one."""
        estimate = here.misfit / jnp.maximum(self.n_obs - len(here.params), 1)
        return jnp.minimum(estimate, 1) if self.is_scale_known else estimate

    def size(self, here: Quadratic) -> Array:
        return self.y_squared + total((here.params * here.scale) ** 2)

    def rounding(self, here: Quadratic) -> Array:
        """The squared length of the rounding errors in the weighted predictions."""
        return self.eps**2 * self.size(here)

    def resolution(self, here: Quadratic) -> Array:
        """A change in loss this small may be rounding."""
        rounding = self.rounding(here)
        blur = self.eps * abs(here.loss) + jnp.sqrt(rounding) * jnp.sqrt(here.misfit) + rounding
        if self.loss_rule.is_family and self.loss_rule.has_unit_scale:
            blur += 2 * self.eps * self.y_squared  # terms as large as the counts cancel in it
        return 16 * blur

    def _run(self, program: Program, prediction: Array, params: Params) -> Array:
        shape = self.problem.data.y.shape
        shaped = (array.reshape(shape) for array in (prediction, self.observations.y))
        own = self.model.leaves(params)[1]
        (output,) = run_lanes(program, *shaped, *own, *self._statistics.values())
        return jnp.broadcast_to(output, shape).reshape(prediction.shape)

    def values(self, prediction: Array, params: Params) -> Array:
        """Each observation's weighted loss."""
        seen = self.observations
        prediction = jnp.where(seen.is_used, prediction, seen.y)
        return seen.weighted(self._run(self.problem.programs.loss, prediction, params), 2)

    def terms(self, prediction: Array, params: Params) -> Terms:
        seen = self.observations
        if self.loss_rule.is_least_squares:
            residual = seen.residuals(prediction)
            return Terms(0.5 * residual**2, seen.weighted(jnp.ones_like(residual)), residual)
        value, slope, weight = self.derivatives(prediction, params)
        root = jnp.sqrt(weight)
        residual = slope * inverse_or_zero(root)
        return Terms(seen.weighted(value, 2), seen.weighted(root), seen.weighted(residual))

    def derivatives(self, prediction: Array, params: Params) -> tuple[Array, Array, Array]:
        """Each observation's loss, slope and curvature, before its weight."""
        prediction = jnp.where(self.observations.is_used, prediction, self.observations.y)
        programs, ones = self.problem.programs, jnp.ones_like(prediction)
        value, slope = push(lambda mean: self._run(programs.loss, mean, params), prediction, ones)
        return value, slope, self._run(programs.weight, prediction, params)

    def loss(self, params: Array) -> Array:
        return self.values(self.model(params), params).sum(0) + self.penalty(params)

    def penalty(self, params: Array) -> Any:
        """What the loss has besides its observations: Firth's, half the information's log."""
        if not self.loss_rule.firth:
            return 0.0
        rows = self.rows(self.terms(self.model(params), params), params)
        columns = triangle(jnp.pad(lax.stop_gradient(rows), ((0, 0), (0, 1), (0, 0))))
        _, basis, is_kept = orthogonalize(
            columns, jnp.ones(params.shape, bool), self.rank_tolerance
        )
        # In this basis the information is the identity, where two terms give both derivatives.
        rows = product(rows, jnp.where(is_kept, basis, 0))
        gram = product(jnp.swapaxes(rows, 0, 1), rows)
        change = gram - lax.stop_gradient(gram)
        level = total(jnp.log(jnp.where(is_kept, diagonal(basis), 1)))
        return level - total(diagonal(change)) / 2 + (change**2).sum((0, 1)) / 4

    def penalty_gradient(self, params: Array) -> Any:
        if not self.loss_rule.firth:
            return 0.0
        value, backward = pull(self.penalty, params)
        return backward(jnp.ones_like(value))

    def gradient(self, params: Array, pull_back: Any = None) -> Array:
        prediction, backward = (pull_back or self.model.pull_back)(params)
        values, to_inputs = pull(lambda inputs: self.values(*inputs), (prediction, params))
        slopes, direct = to_inputs(jnp.ones_like(values))
        return backward(slopes) + direct + self.penalty_gradient(params)

    def rows(self, terms: Terms, params: Array) -> Array:
        """The Jacobian, weighted by the root of each observation's curvature."""
        jacobian = self.model.jacobian(params)
        # An infinite slope, as of a root at zero, is left to the probes that examine a fit.
        is_usable = self.observations.is_used[:, None] & ~jnp.isinf(jacobian)
        return terms.root[:, None] * jnp.where(is_usable, jacobian, 0)

    def direct_scores(self, prediction: Array, params: Array) -> Array:
        """Each observation's part in the gradient of the loss's own parameters."""

        def column(axis: Array) -> Array:
            return push(lambda p: self.values(prediction, p), params, axis)[1]

        return over_directions(column, axes_like(params))

    def hessian(self, here: Quadratic, basis: Array, *, linearized: bool = False) -> Array:
        """The loss's second derivatives along the columns of `basis`.

        `linearized` leaves out the model's own bending, and keeps the loss's.
        """
        params, directions = here.params, jnp.swapaxes(basis, 0, 1)
        bends_by_autodiff = self.model.modes.second and not linearized
        pull_back = None if bends_by_autodiff else self._linear_pull_back(params)

        def column(direction: Array) -> Array:
            return push(lambda p: self.gradient(p, pull_back), params, direction)[1]

        columns = over_directions(column, directions)
        if not (bends_by_autodiff or linearized):
            columns += product(self._bending_by_differences(here), basis)
        return product(directions, columns)

    def _linear_pull_back(self, origin: Array) -> Any:
        prediction = self.model(origin)
        jacobian = jnp.where(self.observations.is_used[:, None], self.model.jacobian(origin), 0)
        return lambda params: (
            prediction + apply(jacobian, params - origin),
            lambda slopes: total(jacobian * slopes[:, None]),
        )

    def _bending_by_differences(self, here: Quadratic) -> Array:
        terms = self.terms(self.model(here.params), here.params)
        reach = jnp.sqrt(here.misfit) * inverse_or_zero(here.scale) * self.eps ** (1 / 3)
        lengths = jnp.maximum(reach, math.sqrt(self.eps) * abs(here.params))

        def slope(offset: Array) -> Array:
            return self.model.pull_back(here.params + offset)[1](terms.root * terms.residual)

        offsets = axes_like(here.params) * lengths
        ahead, behind = jnp.split(over_directions(slope, jnp.vstack([offsets, -offsets])), 2, 1)
        bending = (ahead - behind) * inverse_or_zero(2 * lengths)
        return (bending + jnp.swapaxes(bending, 0, 1)) / 2
