"""Likelihoods for positive amounts, whose variance is a power of the mean."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln

from jaxreg.core.protocols import Forecast
from jaxreg.losses.family import Family


class _PowerVariance(Family):
    power: float
    requirement = "positive"

    def value(self, prediction: Array, y: Array, params: Any) -> Array:
        def integral(power: float) -> Array:
            return jnp.expm1(power * log_ratio) / power if power else log_ratio

        size = jnp.where(y > 0, y, 1)
        log_ratio = jnp.log(jnp.where(y + prediction > 0, prediction / size, 1))
        value = size ** (2 - self.power) * (integral(2 - self.power) - integral(1 - self.power))
        if self.power < 2:
            at_zero = prediction ** (2 - self.power) / (2 - self.power)
            value = jnp.where(y > 0, value, at_zero - y * integral(1 - self.power))
        return jnp.where(prediction >= 0, value, jnp.inf)

    def variance(self, mean: Any, params: Any) -> Any:
        return mean**self.power

    def weight(self, prediction: Array, y: Array, params: Any) -> Array:
        # With no floor, which would carry a unit, unless the mean may vanish.
        return super().weight(prediction, y, params) if self.power < 2 else prediction**-self.power

    def squared_size(self, prediction: Array, y: Array, params: Any) -> Array:
        return y ** (2 - self.power)

    def rejects(self, y: Any) -> Any:
        return y < 0 if self.power < 2 else y <= 0

    def quantiles(self, tails: Any, variance: Any, forecast: Forecast) -> Any:
        """A gamma of the right mean and variance, beside the mass at zero where there is one."""
        from scipy.stats import gamma

        mean, share = forecast.mean, 1.0
        if self.power < 2:
            share = -np.expm1(-(mean**2) / (variance * (2 - self.power)))
        centre = mean / share
        scale = np.maximum((variance + mean**2) / mean - centre, 1e-12 * centre)
        return gamma.ppf(np.maximum(1 - (1 - tails) / share, 0), centre / scale, scale=scale)


@dataclass(frozen=True)
class Gamma(_PowerVariance):
    """Positive amounts whose standard deviation is proportional to their mean."""

    power = 2

    def log_likelihood(self, total: Array, y: Array, weights: Array, is_scale_known: bool) -> Array:
        shape = weights.sum(0) / (2 * total)  # from the deviance, as R has it
        constant = shape * jnp.log(shape) - shape - gammaln(shape)
        return (weights * (constant - jnp.log(y))).sum(0) - shape * total


@dataclass(frozen=True)
class InverseGaussian(_PowerVariance):
    """Positive, strongly skewed amounts, whose variance grows as the cube of their mean."""

    power = 3

    def log_likelihood(self, total: Array, y: Array, weights: Array, is_scale_known: bool) -> Array:
        n = weights.sum(0)
        return -0.5 * (
            n * (1 + jnp.log(4 * math.pi * total / n)) + 3 * (weights * jnp.log(y)).sum(0)
        )

    def quantiles(self, tails: Any, variance: Any, forecast: Forecast) -> Any:
        from scipy.stats import invgauss

        spread = variance / forecast.mean**2
        return invgauss.ppf(tails, spread, scale=forecast.mean / spread)


@dataclass(frozen=True)
class Tweedie(_PowerVariance):
    """Variance proportional to `mean ** power`. Below a power of 2, `y` may be exactly zero."""

    power: float

    def __post_init__(self) -> None:
        if not (isinstance(self.power, numbers.Real) and 1 <= float(self.power) < math.inf):
            raise ValueError(
                f"power must be a number from 1 up, not {self.power!r}. For a power of 0, use "
                "SquaredError()."
            )
        object.__setattr__(self, "power", float(self.power))
        if self.power < 2:
            object.__setattr__(self, "requirement", "zero or positive")
            object.__setattr__(self, "edges", (0.0, math.inf))
