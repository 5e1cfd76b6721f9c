"""Least squares, and losses that the user writes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxreg.core.numerics import namespace
from jaxreg.core.protocols import Forecast, Loss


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

    def prediction_band(self, forecast: Forecast) -> tuple[Any, Any]:
        variance = forecast.variance + forecast.dispersion / forecast.weights
        half = forecast.quantile * namespace(variance).sqrt(variance)
        return forecast.mean - half, forecast.mean + half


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
