"""Likelihoods for counts."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln, xlogy

from jaxreg.core.numerics import namespace
from jaxreg.core.protocols import Forecast
from jaxreg.losses.family import Family

# The series of log Γ(z) beyond Stirling's formula, in odd powers of 1 / z.
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
_SHIFT = 8  # from here on, that series is exact to rounding


@dataclass(frozen=True)
class Poisson(Family):
    """Maximum likelihood for counts. The mean must not be negative."""

    has_unit_scale = True
    requirement = "a count, not negative"
    edges = (0.0, math.inf)

    def value(self, prediction: Array, y: Array, params: Any) -> Array:
        return jnp.where(prediction >= 0, prediction - y - _y_log_ratio(prediction, y), jnp.inf)

    def variance(self, mean: Any, params: Any) -> Any:
        return mean

    def squared_size(self, prediction: Array, y: Array, params: Any) -> Array:
        return y

    def rejects(self, y: Any) -> Any:
        return y < 0

    def log_likelihood(self, total: Array, y: Array, weights: Array, is_scale_known: bool) -> Array:
        saturated = xlogy(y, y) - y - gammaln(y + 1)
        return (weights * saturated).sum(0) - total

    def quantiles(self, tails: Any, variance: Any, forecast: Forecast) -> Any:
        from scipy.stats import nbinom

        # A Poisson count whose mean is itself uncertain, as a gamma, is negative binomial.
        count = np.maximum(forecast.mean * forecast.weights, 1e-100)
        size = count**2 / np.maximum(variance * forecast.weights**2 - count, 1e-9 * count)
        return nbinom.ppf(tails, size, size / (size + count)) / forecast.weights


@dataclass(frozen=True)
class NegativeBinomial(Poisson):
    """Overdispersed counts, of variance `mean + mean**2 / theta`.

    `theta` is estimated unless it is given. It is infinite where Poisson fits as well.
    """

    theta: float | None = None

    least_params = 0.0  # the estimate is of alpha = 1 / theta, which is smooth at the Poisson

    def __post_init__(self) -> None:
        if self.theta is not None and not (isinstance(self.theta, numbers.Real) and self.theta > 0):
            raise ValueError(f"theta must be a positive number or None, not {self.theta!r}.")

    def initial_params(self) -> Any:
        return {"alpha": 0.1} if self.theta is None else {}

    def reported_params(self, params: Any) -> Any:
        if self.theta is not None:
            return {}
        alpha, xp = params["alpha"], namespace(params["alpha"])
        return {"theta": xp.where(alpha == 0, np.inf, 1 / xp.where(alpha == 0, 1, alpha))[()]}

    def value(self, prediction: Array, y: Array, params: Any) -> Array:
        half = self.deviance(prediction, y, params) / 2
        return half + _saturated_loss(y, params["alpha"]) if self.theta is None else half

    def deviance(self, prediction: Array, y: Array, params: Any) -> Array:
        alpha = self._alpha(params)
        gap = (y - prediction) / (1 + alpha * prediction)
        half = -_y_log_ratio(prediction, y) - (1 + alpha * y) * gap * _log1p_over(alpha * gap)
        return jnp.where(prediction >= 0, 2 * half, jnp.inf)

    def variance(self, mean: Any, params: Any) -> Any:
        return mean * (1 + self._alpha(params) * mean)

    def squared_size(self, prediction: Array, y: Array, params: Any) -> Array:
        return y * (1 + y)  # terms as large as y cancel in the loss

    def log_likelihood(self, total: Array, y: Array, weights: Array, is_scale_known: bool) -> Array:
        if self.theta is not None:
            total += (weights * _saturated_loss(y, 1 / self.theta)).sum(0)
        return super().log_likelihood(total, y, weights, is_scale_known)

    def _alpha(self, params: Any) -> Any:
        return params["alpha"] if self.theta is None else 1 / self.theta


def _y_log_ratio(mean: Array, y: Array) -> Array:
    # A zero count keeps the mean in the logarithm, for the derivative in y.
    return y * jnp.log(jnp.where(y + mean > 0, mean * (1 / jnp.where(y > 0, y, 1)), 1))


def _log1p_over(u: Array) -> Array:
    """`log1p(u) / u`, with derivatives that hold at zero."""
    is_small = abs(u) < 0.01
    large, small = jnp.where(is_small, 1, u), jnp.where(is_small, u, 0)
    series = _polynomial([1 / power for power in range(1, 10)], -small)
    return jnp.where(is_small, series, jnp.log1p(large) / large)


def _saturated_loss(y: Array, alpha: Any) -> Array:
    """How far the log-likelihood of a perfect prediction lies below Poisson's.

    Its two gamma functions of 1 / alpha cancel as alpha vanishes, so they are expanded together.
    """
    inverse = alpha / (1 + _SHIFT * alpha)
    u = y * inverse
    shifted = math.prod((1 + j * alpha) / (1 + (y + j) * alpha) for j in range(_SHIFT))
    near, far = (t * _polynomial(_STIRLING, t * t) for t in (inverse / (1 + u), inverse))
    leading = y * (_log1p_over(alpha * y) - _log1p_over(u)) + 0.5 * jnp.log1p(u)
    return leading - y * jnp.log1p(_SHIFT * alpha / (1 + alpha * y)) - jnp.log(shifted) - near + far


def _polynomial(coefficients: Any, t: Any) -> Any:
    value = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        value = value * t + coefficient
    return value
