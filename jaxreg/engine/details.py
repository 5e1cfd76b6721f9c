"""What takes another pass over the data, and so is computed only when asked for."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg.core.problem import Problem
from jaxreg.engine.orthogonal import Orthogonal


class Summary(NamedTuple):
    loss: Any
    rss: Any
    tss: Any
    loglik: Any
    n_missing: Any
    resolution: Any  # of `loss`


class Details(NamedTuple):
    fitted: Any
    residuals: Any
    summary: Summary


@jax.jit(static_argnames="is_complex")
def details(problem: Problem, params: Array, length: Array, is_complex: bool) -> Details:
    """The details at `params`, for datasets of `length` rows. Datasets are on the first axis."""
    problem, params = problem.map_data(lambda a: jnp.moveaxis(a, 0, -1)), params.T
    objective, data = Orthogonal(problem), problem.data
    seen = objective.observations
    prediction = objective.model(params)
    weights = seen.weighted(jnp.ones_like(prediction), 2)
    loss = objective.values(prediction, params).sum(0)
    rss = (seen.residuals(prediction) ** 2).sum(0)
    parts = (-1, 2 if is_complex else 1, objective.lanes)
    y, shares = seen.y.reshape(parts), weights.reshape(parts)
    tss = (shares * (y - (shares * y).sum(0) / shares.sum(0)) ** 2).sum((0, 1))
    loglik = objective.loss_rule.log_likelihood(loss, seen.y, weights, objective.is_scale_known)

    is_missing = seen.is_missing
    is_real_row = jnp.arange(len(data.y)).reshape(-1, *[1] * (data.y.ndim - 1)) < length
    n_missing = (is_missing & is_real_row).reshape(prediction.shape).sum(0)
    fitted = jnp.where(seen.lacks_x, jnp.nan, prediction.reshape(data.y.shape))
    residuals = jnp.where(is_missing, jnp.nan, data.y - fitted)
    resolution = jnp.sqrt(objective.eps) * (abs(loss) + jnp.sqrt(rss * objective.y_squared))
    resolution += objective.eps * objective.y_squared
    found = Details(fitted, residuals, Summary(loss, rss, tss, loglik, n_missing, resolution))
    return jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), found)
