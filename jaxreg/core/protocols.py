"""What a loss and an optimizer must provide, and what they are given."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array


class Forecast(NamedTuple):
    """What a fit knows of a new observation."""

    mean: Any
    variance: Any  # of the estimated mean
    dispersion: Any  # at unit weight
    weights: Any
    params: Any  # the loss's own
    quantile: Any  # half the interval, in standard deviations


class Loss(ABC):
    """The cost of one observation. A subclass needs only `value`."""

    # "expected" or "observed" information for a likelihood; the sandwich holds for any loss.
    information: Literal["expected", "observed", "sandwich"] = "sandwich"
    has_unit_scale = False
    is_least_squares = False
    requirement = ""  # what `rejects` asks of y, in words
    usual_link = "identity"
    saturates = False  # whether it takes a predictor whose mean levels off, as a logit's does
    edges: tuple[float, float] = (-math.inf, math.inf)  # of y, which the mean can only approach
    least_params: float | None = None  # a lower bound on the loss's own parameters
    firth = False  # whether Jeffreys's prior is added

    @property
    def is_family(self) -> bool:
        """Whether this is one of jaxreg's likelihoods, which depend on their fields alone."""
        return self.information == "expected" and type(self).__module__.startswith("jaxreg.")

    @property
    def is_convex(self) -> bool:
        """Whether it is known to be convex in the prediction."""
        return self.is_least_squares

    @abstractmethod
    def value(self, prediction: Array, y: Array, params: Any) -> Array:
        """The loss of each observation; for a likelihood, half the deviance or minus its log."""

    def initial_params(self) -> Any:
        """The start of the loss's own parameters, which are estimated with the model's."""
        return {}

    def reported_params(self, params: Any) -> Any:
        """The loss's own parameters as the user knows them."""
        return params

    def statistics(self, y: Any, counts: Any) -> dict[str, Any]:
        """Figures of a whole dataset, on the first axis, which join the loss's parameters."""
        return {}

    def weight(self, prediction: Array, y: Array, params: Any) -> Array:
        """A non-negative curvature of `value` in the prediction: Fisher's, where it is known.

        For a loss that is least at `prediction = y`, slope over residual is Fisher's weight in an
        exponential family and the usual one for a robust loss, whose second derivative is of no
        use in the tails.
        """
        ones = jnp.ones_like(prediction)

        def slope_at(mean: Array) -> Array:
            return jax.jvp(lambda m: self.value(m, y, params), (mean,), (ones,))[1]

        slope, second = jax.jvp(slope_at, (prediction,), (ones,))
        residual = prediction - y
        resolved = abs(residual) > jnp.sqrt(jnp.finfo(y.dtype).eps) * abs(y)
        secant = slope / jnp.where(resolved, residual, 1)
        least_at_y = (abs(slope_at(y)) <= 1e-6 * abs(slope)) & (secant > 0)
        return abs(jnp.where(resolved & (least_at_y | ~(second > 0)), secant, second))

    def squared_size(self, prediction: Array, y: Array, params: Any) -> Array:
        """`y` squared in the loss's units, which sets how large its rounding errors are."""
        return self.weight(y, y, params) * y**2

    def response(self, prediction: Any, params: Any) -> Any:
        """A prediction on the scale of y. Only a link makes the two differ."""
        return prediction

    def predictor(self, mean: Any, params: Any) -> Any:
        """The reverse of `response`."""
        return mean

    def deviance(self, prediction: Array, y: Array, params: Any) -> Array:
        """Twice the loss, measured from a perfect prediction."""
        return 2 * self.value(prediction, y, params)

    def noise_unit(self, params: Any) -> Any:
        """What turns a Pearson residual into the unit that the noise's scale is reported in."""
        return 1.0

    def rejects(self, y: Any) -> Any:
        """Which values of `y` are outside the loss's range."""
        return False

    def log_likelihood(self, total: Array, y: Array, weights: Array, is_scale_known: bool) -> Array:
        """The log-likelihood, given the summed loss. Observations are on the first axis."""
        return total * float("nan")

    def prediction_band(self, forecast: Forecast) -> tuple[Any, Any]:
        """The interval for a new observation."""
        raise ValueError(
            f'kind="prediction" needs the distribution of y, which {self!r} does not give. '
            'Use kind="confidence".'
        )


class Quadratic(NamedTuple):
    """The loss around one point. Lanes are on the last axis, parameters on the first."""

    params: Array
    loss: Array
    gradient: Array
    scale: Array  # root of the curvature's diagonal: `step * scale` has no units
    is_free: Array  # false where a bound blocks descent
    misfit: Array  # sum of squared Pearson residuals
    curvature: Any  # in the form that its objective solves


class Move(NamedTuple):
    """A step, and the root `W` of the damped curvature's inverse `W Wᵀ` where one is at hand."""

    step: Array
    basis: Array | None = None


class Objective(Protocol):
    """What an optimizer may ask of the problem. Only second-order ones may call `solve`."""

    is_careful: bool  # this is the last try, so safeguards are worth their time
    total_weight: Array

    def solve(self, here: Quadratic, damping: Array | float) -> Move:
        """The step that minimizes the quadratic plus `sum((damping * step) ** 2) / 2`."""

    def predicted_gain(self, here: Quadratic, step: Array) -> Array:
        """How far the quadratic falls over `step`."""

    def acceleration(self, here: Quadratic, move: Move) -> Array:
        """The correction for the model's bending along a move; zero where it cannot be had."""

    def map_lanes(self, function: Any, *args: Any) -> Any:
        """`function(mean_loss, *args)` for each lane, with `mean_loss(params)` that lane's own."""


@runtime_checkable
class Optimizer(Protocol):
    """A rule for the next point to try, and for whether to move there.

    The engine evaluates the loss, enforces bounds, refuses non-finite points and tests for
    convergence. Every array, in the state too, has the lanes on its last axis.
    """

    # What the optimizer needs besides the gradient: "none" never forms a Jacobian.
    curvature: ClassVar[Literal["none", "gauss-newton", "hessian"]]

    def init(self, objective: Objective, params: Array) -> Any:
        """The first state."""

    def propose(self, objective: Objective, here: Quadratic, state: Any) -> tuple[Array, Any]:
        """The parameters to try, and the state."""

    def judge(
        self, objective: Objective, here: Quadratic, trial: Quadratic, gain: Array, state: Any
    ) -> tuple[Array, Any]:
        """Whether to move to `trial`, and the state.

        `gain` is the fall in loss: accurate below the loss's own rounding, and minus infinity
        where the trial is not finite.
        """
