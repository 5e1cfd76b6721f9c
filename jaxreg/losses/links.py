"""Links: the scale on which a linear model predicts. They take NumPy or JAX arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import log_ndtr

from jaxreg.core.numerics import namespace, special_functions


class Link(NamedTuple):
    predictor: Callable[[Any], Any]
    mean: Callable[[Any], Any]
    # The logarithms of the mean and of its complement, where the mean itself would round to 1.
    logs: Callable[[Array], tuple[Array, Array]] | None = None
    # The means that it approaches as the predictor falls and rises without end.
    limits: tuple[float, float] = (np.nan, np.nan)
    needs_positive: bool = False  # predictors


def _cloglog_logs(eta: Array) -> tuple[Array, Array]:
    hazard = jnp.exp(eta)
    return jnp.where(eta < -40, eta, jnp.log(-jnp.expm1(-jnp.maximum(hazard, 1e-18)))), -hazard


def _logit_logs(eta: Array) -> tuple[Array, Array]:
    rise, fall = jnp.where(eta > 0, eta, 0), jnp.where(eta > 0, 0, eta)
    rest = jnp.log1p(jnp.exp(fall - rise))
    return fall - rest, -rise - rest


def _reciprocal_power(power: float) -> Link:
    def mean(eta: Any) -> Any:
        xp = namespace(eta)
        return xp.where(eta <= 0, np.inf, xp.where(eta <= 0, 1, eta) ** (-1 / power))

    return Link(lambda mean: mean**-power, mean, needs_positive=True)


LINKS = {
    "identity": Link(lambda mean: mean, lambda eta: eta),
    "log": Link(
        lambda mean: namespace(mean).log(mean),
        lambda eta: namespace(eta).exp(eta),
        limits=(0, np.inf),
    ),
    "logit": Link(
        lambda mean: special_functions(mean).logit(mean),
        lambda eta: special_functions(eta).expit(eta),
        _logit_logs,
        (0, 1),
    ),
    "probit": Link(
        lambda mean: special_functions(mean).ndtri(mean),
        lambda eta: special_functions(eta).ndtr(eta),
        lambda eta: (log_ndtr(eta, series_order=8), log_ndtr(-eta, series_order=8)),
        (0, 1),
    ),
    "cloglog": Link(
        lambda mean: namespace(mean).log(-namespace(mean).log1p(-mean)),
        lambda eta: -namespace(eta).expm1(-namespace(eta).exp(eta)),
        _cloglog_logs,
        (0, 1),
    ),
    "sqrt": Link(
        lambda mean: mean**0.5, lambda eta: namespace(eta).maximum(eta, 0) ** 2, needs_positive=True
    ),
    "inverse": _reciprocal_power(1),
    "inverse_squared": _reciprocal_power(2),
}


def check_link(name: Any) -> None:
    if name is not None and not (isinstance(name, str) and name in LINKS):
        raise ValueError(f"link must be one of {', '.join(map(repr, LINKS))}, not {name!r}.")
