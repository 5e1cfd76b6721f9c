"""Predictions, bands and derived quantities."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.numerics import namespace
from jaxreg.core.precision import is_traced, precision
from jaxreg.core.protocols import Forecast
from jaxreg.inputs.arrays import Each, aligned, as_array, as_real_array, first_index, index_of
from jaxreg.inputs.batch import feed_of
from jaxreg.inputs.functions import call_model, explained
from jaxreg.inputs.predictors import read_predictors
from jaxreg.inputs.shapes import noise_feed
from jaxreg.losses.box_cox import LinearBoxCox
from jaxreg.results.flat import Flat
from jaxreg.results.propagate import over_datasets, with_errors

_JACOBIAN_ENTRIES = 2**22


def predict(flat: Flat, x: Any, *, wants_errors: bool = False) -> Any:
    """The mean at `x`, or the prediction on the link's scale and its standard error."""
    job, batch_shape = flat.job, flat.shape
    x = job.linear.encode(x) if job.linear else x
    index = first_index(x)

    def read(value: Any, name: str) -> Any:
        if isinstance(value, Each):
            return Each(as_array(aligned(value.value, flat.labels, name), name))
        is_row = index is not None and index_of(value) is not None and len(value) == len(index)
        return as_array(aligned(value, index, name) if is_row else value, name)

    with precision(job.settings.dtype):
        job.check_model()
        predictors = read_predictors(x, job.style, read)
        dtype = jax.dtypes.canonicalize_dtype(job.settings.dtype)
        leaves, own = [], {}
        for i, leaf in enumerate(predictors.leaves):
            feed_of(leaf, batch_shape, "x")  # checks its shape
            leaves.append(predictors.cast(getattr(leaf, "value", leaf), dtype))
            if isinstance(leaf, Each):
                own[i] = leaves[i]

    def mean(leaves: list[Any], params: Any, *arrays: jax.Array) -> jax.Array:
        given = dict(zip(own, arrays, strict=True))
        x = [jnp.asarray(given.get(i, leaf)) for i, leaf in enumerate(leaves)]
        prediction = call_model(job.request.predictor, params, predictors.skeleton.filled(x))
        if prediction.ndim == 0 and x and x[0].ndim and not job.linear:
            prediction = jnp.full(len(x[0]), prediction)
        return prediction

    def at(part: list[Any]) -> Any:
        return derive(flat, functools.partial(mean, part), *own.values(), wants_errors=wants_errors)

    # A linear model treats each row alone, so its Jacobian need not be held whole.
    step = max(_JACOBIAN_ENTRIES // job.layout.size, job.layout.size)
    rows = len(leaves[0]) if job.linear and not own and leaves and leaves[0].ndim else 0
    if rows > step:
        parts = [at([leaf[i : i + step] for leaf in leaves]) for i in range(0, rows, step)]
        found = jax.tree.map(lambda *a: namespace(*a).concatenate(a, len(batch_shape)), *parts)
    else:
        found = at(leaves)
    return found if wants_errors else _response(flat, found)


def _response(flat: Flat, prediction: Any) -> Any:
    with np.errstate(all="ignore"):
        return flat.job.request.loss.response(prediction, _loss_params(flat, prediction))[()]


def _loss_params(flat: Flat, like: Any) -> Any:
    is_family = flat.job.settings.loss.is_family
    return jax.tree.map(lambda a: _along(flat, a, like), flat.loss_params) if is_family else {}


def _along(flat: Flat, figure: Any, like: Any) -> Any:
    """A figure of each dataset, shaped to broadcast over its predictions."""
    return namespace(figure).reshape(figure, flat.shape + (1,) * (like.ndim - len(flat.shape)))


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

    inputs = [flat.if_usable(flat.estimates), flat.held, *errors, *arrays]
    with precision(job.settings.dtype), explained("The function"):
        return over_datasets(one, inputs, flat.shape, is_traced=is_traced())


@np.errstate(all="ignore")
def band(
    flat: Flat, x: Any, kind: str, level: float, scale: Any, sigma: Any, weights: Any
) -> tuple[Any, Any]:
    if kind not in ("confidence", "prediction"):
        raise ValueError(f'kind must be "confidence" or "prediction", not {kind!r}.')
    loss = flat.job.settings.loss
    if kind == "confidence" and (sigma is not None or weights is not None):
        raise ValueError('sigma and weights describe the new observations of kind="prediction".')
    centre, stderr = predict(flat, x, wants_errors=True)
    xp, quantile = namespace(centre), _along(flat, flat.quantile(level), centre)
    noise = 0
    if kind == "prediction":
        noise = _noise(flat, centre.shape[len(flat.shape) :], sigma, weights)
        fitted = flat.job.request.loss  # is the noise Gaussian on the prediction's own scale?
        if not (fitted.is_least_squares or isinstance(fitted, LinearBoxCox)):
            ends = [_response(flat, centre + sign * 1e-4 * stderr) for sign in (-1, 1)]
            variance = xp.where(stderr == np.inf, np.inf, ((ends[1] - ends[0]) / 2e-4) ** 2)
            dispersion, own = _along(flat, scale, centre) ** 2, _loss_params(flat, centre)
            mean = _response(flat, centre)
            return loss.prediction_band(
                Forecast(mean, variance, dispersion, noise**-2, own, quantile)
            )
        noise = noise * _along(flat, scale, centre)

    def half_width(error: Any) -> Any:
        return xp.where(error == np.inf, np.inf, quantile * xp.hypot(error, noise))

    half = half_width(stderr.real)
    if xp.iscomplexobj(centre):
        half = half + 1j * half_width(stderr.imag)
        return (centre - half)[()], (centre + half)[()]
    ends = [_response(flat, centre - half), _response(flat, centre + half)]  # a link may fall
    return xp.minimum(*ends)[()], xp.maximum(*ends)[()]


def _noise(flat: Flat, shape: tuple[int, ...], sigma: Any, weights: Any) -> Any:
    """The new observations' standard deviations, in units of the fit's scale."""
    request, batch_shape = flat.job.request, flat.shape
    if sigma is not None and request.sigma is None:
        raise ValueError(
            "This fit estimated its noise, so give the new observations weights, not sigma."
        )
    noise: Any = 1.0
    own_weights = request.weights
    if request.noise_cov is not None:
        variances = request.noise_cov.diagonal()
        own_weights = 1 / (variances[0] if (variances == variances[0]).all() else variances)
    for name, given, own, power in (
        ("sigma", sigma, request.sigma, 1),
        ("weights", weights, own_weights, -0.5),
    ):
        if given is None and own is not None and (isinstance(own, Each) or own.size > 1):
            raise ValueError(
                f"The fit's {name} differ by observation, so a prediction band needs those of the "
                f'new ones: band(x, kind="prediction", {name}=...).'
            )
        value = own if given is None else given
        if value is not None:
            value = (
                Each(as_real_array(aligned(value.value, flat.labels, name), name))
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
