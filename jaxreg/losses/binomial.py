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
        return jnp.where(is_valid, half_deviance(_logs(prediction, y), y), jnp.inf)

    def variance(self, mean: Any, params: Any) -> Any:
        return mean * (1 - mean)

    def squared_size(self, prediction: Array, y: Array, params: Any) -> Array:
        return jnp.ones_like(y)

    def rejects(self, y: Any) -> Any:
        return (y < 0) | (y > 1)

    def log_likelihood(self, total: Array, y: Array, weights: Array, is_scale_known: bool) -> Array:
        ways = gammaln(weights + 1) - gammaln(weights * y + 1) - gammaln(weights * (1 - y) + 1)
        return (ways + weights * _log_probability(_logs(y, y), y)).sum(0) - total

    def quantiles(self, tails: Any, variance: Any, forecast: Forecast) -> Any:
        from scipy.stats import betabinom

        if np.any(abs(forecast.weights - np.round(forecast.weights)) > 1e-6 * forecast.weights):
            raise ValueError("A Binomial prediction band needs whole numbers of trials in weights.")
        trials, mean = np.round(forecast.weights), np.clip(forecast.mean, 1e-15, 1 - 1e-15)
        correlation = (variance * trials / (mean * (1 - mean)) - 1) / np.maximum(trials - 1, 1)
        size = 1 / np.clip(correlation, 1e-7, 1 - 1e-7) - 1
        return betabinom.ppf(tails, trials, size * mean, size * (1 - mean)) / trials


def half_deviance(logs: tuple[Array, Array], y: Array) -> Array:
    """From the logarithms of the mean and of its complement."""
    return _log_probability(_logs(y, y), y) - _log_probability(logs, y)


def _logs(mean: Array, y: Array) -> tuple[Array, Array]:
    rest = 1 - mean
    return jnp.log(jnp.where(y + mean > 0, mean, 1)), jnp.log(jnp.where(1 - y + rest > 0, rest, 1))


def _log_probability(logs: tuple[Array, Array], y: Array) -> Array:
    success, failure = (
        share * jnp.where((share > 0) | (log > -jnp.inf), log, 0)
        for share, log in zip((y, 1 - y), logs, strict=True)
    )
    return success + failure
