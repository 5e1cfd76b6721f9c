"""What the exponential families share."""

import math
from abc import abstractmethod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.core.numerics import special
from jaxreg.core.protocols import Forecast, Loss


def least_weight(like: Array) -> float:
    return math.sqrt(jnp.finfo(like.dtype).tiny)


class Family(Loss):
    """A likelihood whose variance is a function of the mean. `value` is half the deviance."""

    information = "expected"
    usual_link = "log"

    @abstractmethod
    def variance(self, mean: Any, params: Any) -> Any:
        """The variance at unit dispersion and weight."""

    @abstractmethod
    def quantiles(self, tails: Any, variance: Any, forecast: Forecast) -> Any:
        """Of a new observation with this total `variance`. `tails` are on a new first axis."""

    def weight(self, prediction: Array, y: Array, params: Any) -> Array:
        return 1 / jnp.maximum(self.variance(prediction, params), least_weight(y))

    def prediction_band(self, forecast: Forecast) -> tuple[Any, Any]:
        """The family's own shape, widened to take in the error of the estimated mean."""
        own = self.variance(forecast.mean, forecast.params) * forecast.dispersion / forecast.weights
        tail = special("ndtr", -forecast.quantile) * np.ones_like(own)
        with np.errstate(all="ignore"):
            ends = self.quantiles(np.stack([tail, 1 - tail]), own + forecast.variance, forecast)
        is_unknown = np.isinf(forecast.variance)
        return np.where(is_unknown, 0, ends[0]), np.where(is_unknown, self.edges[1], ends[1])
