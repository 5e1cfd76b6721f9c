"""The likelihood of successes out of trials."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln

from jaxreg.core.protocols import Forecast
from jaxreg.losses.family import Family


@dataclass(frozen=True)
class Binomial(Family):
    """`y` is 0 or 1, or a proportion with its trials in `weights`.

    `firth` adds Jeffreys's prior, which removes most of the small-sample bias and keeps the
    estimates finite where the outcomes are separated.
    """

    firth: bool = False

    has_unit_scale = True
    requirement = "from 0 to 1 (a proportion, with its trials in weights)"
    usual_link = "logit"
    edges = (0.0, 1.0)

    def __post_init__(self) -> None:
        if not isinstance(self.firth, bool | np.bool_):
            raise TypeError(
                f"firth must be True or False, not {self.firth!r}. A link belongs to the model."
            )

    def value(self, prediction: Array, y: Array, params: Any) -> Array:
        is_valid = (prediction >= 0) & (prediction <= 1)
        return jnp.where(is_valid, half_deviance(*_logs(prediction, y), y), jnp.inf)

    def variance(self, mean: Any, params: Any) -> Any:
        return mean * (1 - mean)

    def squared_size(self, prediction: Array, y: Array, params: Any) -> Array:
        return jnp.ones_like(y)

    def rejects(self, y: Any) -> Any:
        return (y < 0) | (y > 1)

    def log_likelihood(self, total: Array, y: Array, weights: Array, is_scale_known: bool) -> Array:
        ways = gammaln(weights + 1) - gammaln(weights * y + 1) - gammaln(weights * (1 - y) + 1)
        return (ways + weights * _log_probability(*_logs(y, y), y)).sum(0) - total

    def quantiles(self, tails: Any, variance: Any, forecast: Forecast) -> Any:
        from scipy.stats import betabinom

        trials, mean = np.round(forecast.weights), np.clip(forecast.mean, 1e-15, 1 - 1e-15)
        correlation = (variance * trials / (mean * (1 - mean)) - 1) / np.maximum(trials - 1, 1)
        size = 1 / np.clip(correlation, 1e-7, 1 - 1e-7) - 1
        return betabinom.ppf(tails, trials, size * mean, size * (1 - mean)) / trials


def half_deviance(log_mean: Array, log_complement: Array, y: Array) -> Array:
    return _log_probability(*_logs(y, y), y) - _log_probability(log_mean, log_complement, y)


def _logs(mean: Array, y: Array) -> tuple[Array, Array]:
    return jnp.log(jnp.where(y > 0, mean, 1)), jnp.log(jnp.where(y < 1, 1 - mean, 1))


def _log_probability(log_mean: Array, log_complement: Array, y: Array) -> Array:
    return jnp.where(y > 0, y * log_mean, 0) + jnp.where(y < 1, (1 - y) * log_complement, 0)
