"""Predictions, bands and derived quantities."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.numerics import namespace
from jaxreg.inputs.arrays import Each, aligned, as_array, as_real_array
from jaxreg.inputs.batch import feed_of
from jaxreg.inputs.functions import call_model, explained
from jaxreg.inputs.predictors import read_predictors
from jaxreg.inputs.shapes import noise_feed
from jaxreg.results.flat import Flat
from jaxreg.results.propagate import over_datasets, with_errors
from jaxreg.runtime.precision import is_traced, precision


def predict(flat: Flat, x: Any, *, wants_errors: bool = False) -> Any:
    """The mean at `x`, or that and its standard error."""
    job, batch_shape = flat.job, flat.shape

    def read(value: Any, name: str) -> Any:
        if isinstance(value, Each):
            return Each(as_array(aligned(value.value, flat.labels, name), name))
        return as_array(value, name)

    with precision(job.settings.dtype):
        predictors = read_predictors(x, job.style, read)
        dtype = jax.dtypes.canonicalize_dtype(job.settings.dtype)
        leaves, own = [], {}
        for i, leaf in enumerate(predictors.leaves):
            feed_of(leaf, batch_shape, "x")  # checks its shape
            leaves.append(predictors.cast(getattr(leaf, "value", leaf), dtype))
            if isinstance(leaf, Each):
                own[i] = leaves[i]

    def mean(params: Any, *arrays: jax.Array) -> jax.Array:
        given = dict(zip(own, arrays, strict=True))
        x = [jnp.asarray(given.get(i, leaf)) for i, leaf in enumerate(leaves)]
        prediction = call_model(job.request.model, params, predictors.skeleton.filled(x))
        if prediction.ndim == 0 and x and x[0].ndim:
            prediction = jnp.full(len(x[0]), prediction)
        return prediction

    return derive(flat, mean, *own.values(), wants_errors=wants_errors)


def derive(flat: Flat, function: Callable[..., Any], *arrays: Any, wants_errors: bool) -> Any:
    """`function(params, *arrays)` of each dataset, or that and its standard errors."""
    job = flat.job
    errors = (flat.errors.basis, flat.errors.roles) if wants_errors else ()

    def one(params: jax.Array, held: jax.Array, *rest: jax.Array) -> Any:
        def of_estimated(estimated: jax.Array) -> Any:
            whole = (
                estimated if job.order is None else jnp.concatenate([estimated, held])[job.order]
            )
            return function(job.layout.tree(whole), *rest[len(errors) :])

        found = with_errors(of_estimated, params, *rest[:2]) if errors else of_estimated(params)
        has_failed = jnp.isnan(params).any()
        return jax.tree.map(lambda a: jnp.where(has_failed, jnp.nan, a), found)

    inputs = [flat.if_usable(flat.solution.params), flat.held, *errors, *arrays]
    with precision(job.settings.dtype), explained("The function"):
        return over_datasets(one, inputs, flat.shape, is_traced=is_traced())


def band(
    flat: Flat, x: Any, kind: str, level: float, scale: Any, sigma: Any, weights: Any
) -> tuple[Any, Any]:
    if kind not in ("confidence", "prediction"):
        raise ValueError(f'kind must be "confidence" or "prediction", not {kind!r}.')
    loss = flat.job.settings.loss
    has_noise = kind == "prediction" and loss.is_least_squares
    if not has_noise and (sigma is not None or weights is not None):
        raise ValueError(
            'sigma and weights describe the noise of kind="prediction" under squared error.'
        )
    quantile = flat.quantile(level)
    mean, stderr = predict(flat, x, wants_errors=True)
    if kind == "prediction" and not has_noise:
        return loss.prediction_band(mean, stderr**2, level)
    xp, batch_shape = namespace(mean), flat.shape
    shape = mean.shape[len(batch_shape) :]
    per_dataset = batch_shape + (1,) * len(shape)
    noise = xp.reshape(scale, per_dataset) * _noise(flat, shape, sigma, weights) if has_noise else 0

    def half_width(error: Any) -> Any:
        return xp.where(
            error == np.inf, np.inf, xp.reshape(quantile, per_dataset) * xp.hypot(error, noise)
        )

    half = half_width(stderr.real)
    if xp.iscomplexobj(mean):
        half = half + 1j * half_width(stderr.imag)
    return (mean - half)[()], (mean + half)[()]


def _noise(flat: Flat, shape: tuple[int, ...], sigma: Any, weights: Any) -> Any:
    """The new observations' standard deviations, in units of the fit's scale."""
    request, batch_shape = flat.job.request, flat.shape
    if sigma is not None and request.sigma is None:
        raise ValueError(
            "This fit estimated its noise, so give the new observations weights, not sigma."
        )
    noise: Any = 1.0
    for name, given, own, power in (
        ("sigma", sigma, request.sigma, 1),
        ("weights", weights, request.weights, -0.5),
    ):
        if given is None and own is not None and (isinstance(own, Each) or own.size > 1):
            raise ValueError(
                f"The fit's {name} differ by observation, so a prediction band needs those of the "
                f'new ones: band(x, kind="prediction", {name}=...).'
            )
        value = own if given is None else given
        if value is not None:
            value = (
                Each(as_real_array(value.value, name))
                if isinstance(value, Each)
                else as_real_array(value, name)
            )
            feed = noise_feed(value, name, batch_shape, shape)
            values = feed.take(slice(None)).reshape(
                (() if feed.is_common else batch_shape) + feed.shape
            )
            if isinstance(values, np.ndarray) and (values <= 0).any():
                raise ValueError(f"{name} must be positive for a prediction band.")
            noise = noise * (1.0 * values) ** power
    return noise
