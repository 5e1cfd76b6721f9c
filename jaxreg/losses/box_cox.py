"""Gaussian noise on a power of y, with the power estimated."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.core.numerics import namespace
from jaxreg.core.protocols import Forecast, Loss
from jaxreg.losses.general import SquaredError


def transform(y: Any, power: Any) -> Any:
    """`(y ** power - 1) / power`, with derivatives that hold at a power of zero."""
    xp = namespace(y, power)
    log = xp.log(y)
    is_small = abs(power * log) < 0.003
    u = xp.where(is_small, power * log, 0)
    series = 1 + u / 2 * (1 + u / 3 * (1 + u / 4 * (1 + u / 5 * (1 + u / 6 * (1 + u / 7)))))
    return xp.where(is_small, log * series, xp.expm1(power * log) / xp.where(is_small, 1, power))


def restore(z: Any, power: Any) -> Any:
    """The reverse of `transform`; zero or infinite beyond its range."""
    xp = namespace(z, power)
    with np.errstate(divide="ignore", over="ignore"):
        log = xp.log1p(xp.maximum(power * z, -1)) / xp.where(power == 0, 1, power)
        return xp.exp(xp.where(power == 0, z, log))


@dataclass(frozen=True)
class BoxCox(Loss):
    """Least squares on `(y ** lambda - 1) / lambda`, with `lambda` by maximum likelihood.

    `Linear` and `regress` predict on that scale. Any other model gives the median of `y`, and is
    transformed with it. Errors are conditional on `lambda`.
    """

    information = "expected"
    requirement = "positive"

    def initial_params(self) -> Any:
        return {"lambda": 1.0}

    def statistics(self, y: Any, counts: Any) -> dict[str, Any]:
        # In units of the geometric mean, the likelihood's Jacobian term drops out.
        xp = namespace(y)
        return {"centre": xp.exp((counts * xp.log(y)).sum(0) / xp.maximum(counts.sum(0), 1))}

    def value(self, prediction: Array, y: Array, params: Any) -> Array:
        centre, power = params["centre"], params["lambda"]
        gap = centre * (y / centre) ** power * transform(prediction / y, power)
        return jnp.where(prediction > 0, 0.5 * gap**2, jnp.inf)

    def weight(self, prediction: Array, y: Array, params: Any) -> Array:
        return (prediction / params["centre"]) ** (2 * params["lambda"] - 2)

    def squared_size(self, prediction: Array, y: Array, params: Any) -> Array:
        return y**2

    def noise_unit(self, params: Any) -> Any:
        return params["centre"] ** (params["lambda"] - 1)

    def rejects(self, y: Any) -> Any:
        return y <= 0

    def log_likelihood(self, total: Array, y: Array, weights: Array, is_scale_known: bool) -> Array:
        return SquaredError().log_likelihood(total, y, weights, is_scale_known)

    def prediction_band(self, forecast: Forecast) -> tuple[Any, Any]:
        power, mean = forecast.params["lambda"], forecast.mean
        variance = forecast.variance * mean ** (2 * power - 2)
        transformed = forecast._replace(mean=transform(mean, power), variance=variance)
        lower, upper = SquaredError().prediction_band(transformed)
        return restore(lower, power), restore(upper, power)


class LinearBoxCox(BoxCox):
    """The same, for a prediction on the transformed scale."""

    def value(self, prediction: Array, y: Array, params: Any) -> Array:
        return 0.5 * ((prediction - transform(y, params["lambda"])) / self.noise_unit(params)) ** 2

    def weight(self, prediction: Array, y: Array, params: Any) -> Array:
        return jnp.ones_like(prediction) / self.noise_unit(params) ** 2

    def response(self, prediction: Any, params: Any) -> Any:
        return restore(prediction, params["lambda"])

    def predictor(self, mean: Any, params: Any) -> Any:
        return transform(mean, params["lambda"])

    def __repr__(self) -> str:
        return "BoxCox()"
