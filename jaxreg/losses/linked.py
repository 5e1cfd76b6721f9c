"""A loss as a function of the linear predictor, so that the engine's model stays linear."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg.core.protocols import Loss
from jaxreg.losses.binomial import Binomial, half_deviance
from jaxreg.losses.box_cox import BoxCox, LinearBoxCox
from jaxreg.losses.counts import Poisson
from jaxreg.losses.family import least_weight
from jaxreg.losses.links import LINKS


def linked(loss: Loss, link: str | None) -> Loss:
    """`loss` on the scale of a link; None is the loss's usual one."""
    if link is None and isinstance(loss, BoxCox):
        return LinearBoxCox()
    link = link or loss.usual_link
    return loss if link == "identity" else Linked(loss, link)


class Linked(Loss):
    def __init__(self, base: Loss, name: str) -> None:
        self.base, self.name = base, name
        self.information, self.has_unit_scale = base.information, base.has_unit_scale
        self.requirement, self.least_params = base.requirement, base.least_params
        self.firth, self.saturates = base.firth, LINKS[name].limits[0] == 0
        # Where the link never reaches an edge of y's range, no predictor need be infinite.
        low, high = (
            edge if edge == limit else sign * jnp.inf
            for edge, limit, sign in zip(base.edges, LINKS[name].limits, (-1, 1), strict=True)
        )
        self.edges = low, high

    @property
    def is_family(self) -> bool:
        return self.base.is_family

    def value(self, prediction: Array, y: Array, params: Any) -> Array:
        if (logs := self._logs) is not None:
            return half_deviance(logs(prediction), y)
        if self._is_log_linear:  # with no logarithm of the mean, its slope needs no division
            return jnp.exp(prediction) - y - y * (prediction - jnp.log(jnp.where(y > 0, y, 1)))
        value = self.base.value(self.response(prediction, params), y, params)
        return (
            jnp.where(prediction > 0, value, jnp.inf) if LINKS[self.name].needs_positive else value
        )

    def weight(self, prediction: Array, y: Array, params: Any) -> Array:
        ones = jnp.ones_like(prediction)
        if (logs := self._logs) is not None:
            rise, fall = jax.jvp(logs, (prediction,), (ones,))[1]
            weight = -rise * fall
        elif self._is_log_linear:
            weight = jnp.exp(prediction)
        else:
            mean, slope = jax.jvp(LINKS[self.name].mean, (prediction,), (ones,))
            weight = slope * self.base.weight(mean, y, params) * slope
        return jnp.maximum(weight, least_weight(y))

    def deviance(self, prediction: Array, y: Array, params: Any) -> Array:
        if self._logs is not None:
            return super().deviance(prediction, y, params)
        return self.base.deviance(self.response(prediction, params), y, params)

    def response(self, prediction: Any, params: Any) -> Any:
        return LINKS[self.name].mean(prediction)

    def predictor(self, mean: Any, params: Any) -> Any:
        return LINKS[self.name].predictor(mean)

    def squared_size(self, prediction: Array, y: Array, params: Any) -> Array:
        return self.base.squared_size(prediction, y, params)

    def initial_params(self) -> Any:
        return self.base.initial_params()

    def statistics(self, y: Any, counts: Any) -> dict[str, Any]:
        return self.base.statistics(y, counts)

    def noise_unit(self, params: Any) -> Any:
        return self.base.noise_unit(params)

    def rejects(self, y: Any) -> Any:
        return self.base.rejects(y)

    def log_likelihood(self, total: Array, y: Array, weights: Array, is_scale_known: bool) -> Array:
        return self.base.log_likelihood(total, y, weights, is_scale_known)

    @property
    def is_convex(self) -> bool:
        return self._is_log_linear or (self._logs is not None and not self.firth)

    @property
    def _is_log_linear(self) -> bool:
        return type(self.base) is Poisson and self.name == "log"

    @property
    def _logs(self) -> Any:
        return LINKS[self.name].logs if type(self.base) is Binomial else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Linked) and (self.base, self.name) == (other.base, other.name)

    def __hash__(self) -> int:
        return hash((self.base, self.name))

    def __repr__(self) -> str:
        return repr(self.base)
