"""Goodness of fit, from predictions. Arrays are (observations, lanes)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg.core.protocols import Loss

_MOST_NULL_STEPS = 60


class Summary(NamedTuple):
    loss: Any
    rss: Any
    deviance: Any
    null_deviance: Any  # for a loss that is no family, the total sum of squares
    loglik: Any
    noise_unit: Any
    log_scale: Any
    n_missing: Any = None


class Evaluated(NamedTuple):
    """A model at its data. Under `noise_cov`, everything is whitened."""

    y: Any
    weights: Any  # zero where unused
    prediction: Any
    losses: Any  # weighted
    baseline: Any  # the null model's prediction is this, plus a multiple of `constant`
    constant: Any
    params: Any  # the loss's own, for a family
    log_scale: Any = 0.0  # of the whitening


def summarize(loss: Loss, at: Evaluated, *, is_scale_known: bool, is_complex: bool) -> Summary:
    y, weights, total = at.y, at.weights, at.losses.sum(0)

    def summed(values: Array) -> Array:
        return jnp.where(weights > 0, weights * values, 0).sum(0)

    rss = summed((y - loss.response(at.prediction, at.params)) ** 2)
    parts = (-1, 1 + is_complex, y.shape[-1])  # a complex mean has two constants
    if loss.is_family:
        deviance = summed(loss.deviance(at.prediction, y, at.params))
        null = at.baseline + _best_constant(loss, jax.tree.map(lax.stop_gradient, at), parts)
        null_deviance = summed(loss.deviance(null, y, at.params))
    else:
        values, shares = y.reshape(parts), weights.reshape(parts)
        centred = values - (shares * values).sum(0) / shares.sum(0)
        deviance, null_deviance = 2 * total, summed(centred.reshape(y.shape) ** 2)
    return Summary(
        loss=total,
        rss=rss,
        deviance=deviance,
        null_deviance=null_deviance,
        loglik=loss.log_likelihood(total, y, weights, is_scale_known) + at.log_scale,
        noise_unit=loss.noise_unit(at.params) * jnp.ones_like(total),
        log_scale=at.log_scale * jnp.ones_like(total),
    )


def typical_predictor(loss: Loss, y: Array, weights: Array, params: Any) -> Array:
    """The predictor of the mean of y, or a harmless value where that is infinite."""
    level = loss.predictor((weights * y).sum(0) / weights.sum(0), params)
    return jnp.where(jnp.isfinite(level), level, 0)


def _best_constant(loss: Loss, at: Evaluated, parts: tuple[int, ...]) -> Array:
    """The multiple of `constant` with the least loss, by Fisher scoring."""
    y, weights, constant = at.y, at.weights, at.constant

    def sums(values: Array) -> Array:
        shares = jnp.where(weights > 0, weights * values, 0).reshape(parts)
        return jnp.broadcast_to(shares.sum(0), shares.shape).reshape(y.shape)

    def step(level: Array) -> tuple[Array, Array]:
        prediction = at.baseline + level * constant
        slope = jax.grad(lambda own: loss.value(own, y, at.params).sum())(prediction)
        curvature = sums(loss.weight(prediction, y, at.params) * constant**2)
        return jnp.where(curvature > 0, -sums(slope * constant) / curvature, 0), curvature

    if loss.is_least_squares:
        return step(jnp.zeros_like(y))[0] * constant

    def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, level, _ = state
        move, curvature = step(level)

        def loss_at(own: Array) -> Array:
            return sums(loss.value(at.baseline + own * constant, y, at.params))

        here = loss_at(level)
        move = jnp.where(loss_at(level + move) <= here + 1e-9 * abs(here), move, move / 8)
        return count + 1, level + move, (move**2 * curvature > 1e-14 * abs(here)).any()

    start = typical_predictor(loss, y, weights, at.params) - sums(at.baseline) / sums(1 + 0 * y)
    start = jnp.where(constant == 0, 0, start)
    first: Any = 0, start, True
    state = lax.while_loop(lambda state: state[2] & (state[0] < _MOST_NULL_STEPS), improve, first)
    return state[1] * constant
