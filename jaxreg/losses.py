"""Losses: what it costs to miss an observation."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln, xlogy

from jaxreg.core.protocols import Loss

__all__ = ["Likelihood", "Loss", "Poisson", "SquaredError"]


@dataclass(frozen=True)
class SquaredError(Loss):
    """Least squares: maximum likelihood for Gaussian noise."""

    information = "expected"
    is_least_squares = True

    def value(self, prediction: Array, y: Array, params: Any) -> Array:
        return 0.5 * (prediction - y) ** 2

    def weight(self, prediction: Array, y: Array, params: Any) -> Array:
        return jnp.ones_like(prediction)

    def log_likelihood(self, total: Array, y: Array, weights: Array, is_scale_known: bool) -> Array:
        n = (weights > 0).sum(0)
        constant = jnp.log(jnp.where(weights > 0, weights, 1)).sum(0) - n * math.log(2 * math.pi)
        return 0.5 * (
            constant - (2 * total if is_scale_known else n * (jnp.log(2 * total / n) + 1))
        )


@dataclass(frozen=True)
class Poisson(Loss):
    """Maximum likelihood for counts. The model gives the mean, which must not be negative."""

    information = "expected"
    has_unit_scale = True
    requirement = "a count, not negative"

    def value(self, prediction: Array, y: Array, params: Any) -> Array:
        ratio = jnp.where(y > 0, prediction * (1 / jnp.where(y > 0, y, 1)), 1)
        return jnp.where(prediction >= 0, prediction - y - y * jnp.log(ratio), jnp.inf)

    def weight(self, prediction: Array, y: Array, params: Any) -> Array:
        return 1 / jnp.maximum(prediction, math.sqrt(jnp.finfo(y.dtype).tiny))

    def rejects(self, y: Any) -> Any:
        return y < 0

    def log_likelihood(self, total: Array, y: Array, weights: Array, is_scale_known: bool) -> Array:
        saturated = xlogy(y, y) - y - gammaln(y + 1)
        return (weights * saturated).sum(0) - total

    def prediction_band(self, mean: Any, variance: Any, level: float) -> tuple[Any, Any]:
        from scipy.stats import nbinom

        # A Poisson count whose mean is itself uncertain, as a gamma, is negative binomial.
        centre = np.maximum(mean, 1e-100)
        size = centre**2 / np.maximum(variance, 1e-9 * centre)
        lower, upper = nbinom.interval(level, size, size / (size + centre))
        is_unknown = np.isinf(variance)
        return np.where(is_unknown, 0, lower), np.where(is_unknown, np.inf, upper)


@dataclass(frozen=True, repr=False)
class Likelihood(Loss):
    """Maximum likelihood for your own `logpdf(prediction, y, loss_params)`, per observation.

    `init` is the start of `loss_params`, which are estimated with the model's parameters and
    reported in `fit.loss_params`. Errors come from the observed information.
    """

    logpdf: Callable[[Array, Array, Any], Array]
    init: Any = None

    information = "observed"
    has_unit_scale = True

    def value(self, prediction: Array, y: Array, params: Any) -> Array:
        return -self.logpdf(prediction, y, params)

    def initial_params(self) -> Any:
        return {} if self.init is None else self.init

    def log_likelihood(self, total: Array, y: Array, weights: Array, is_scale_known: bool) -> Array:
        return -total

    def __repr__(self) -> str:
        return f"Likelihood({_name(self.logpdf)})"


@dataclass(frozen=True, repr=False)
class PlainFunction(Loss):
    """Any `function(prediction, y)`. It need not be a likelihood, so errors are the sandwich."""

    function: Callable[[Array, Array], Array]

    def value(self, prediction: Array, y: Array, params: Any) -> Array:
        return self.function(prediction, y)

    def __repr__(self) -> str:
        return _name(self.function)


def _name(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)
