"""What takes another pass over the data, and so is computed only when asked for.

Problems and results have their datasets on the first axis here.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg.core.problem import Problem
from jaxreg.engine.model import Model
from jaxreg.engine.orthogonal import Orthogonal
from jaxreg.engine.summary import Evaluated, Summary, summarize
from jaxreg.tracing.compiled import jit


class Details(NamedTuple):
    fitted: Any  # in the shape of y, as the residuals are
    residuals: Any
    weights: Any  # flat and zero where unused, as the losses are
    losses: Any
    summary: Summary
    x: Any = None  # the estimates of the leaves that have an `x_sigma`


class Local(NamedTuple):
    """The weighted linear regression that a fit is, near its estimates. Zero where unused."""

    rows: Any  # (observations, the model's estimated parameters)
    residuals: Any  # Pearson's
    roots: Any  # of the working weights
    predictor: Any
    mean: Any


@jit(static_argnames="is_complex")
def details(problem: Problem, params: Array, length: Array, is_complex: bool) -> Details:
    """The details at `params`, for datasets of `length` rows."""
    problem, params = problem.map_data(lambda a: jnp.moveaxis(a, 0, -1)), params.T
    objective, data, structure = Orthogonal(problem), problem.data, problem.structure
    seen, loss = objective.observations, objective.loss_rule
    prediction, own = objective.model(params), objective.family_params(params)
    ones = jnp.ones_like(prediction)
    at = Evaluated(
        y=seen.y,
        weights=seen.weighted(ones, 2),
        prediction=prediction,
        losses=objective.values(prediction, params),
        baseline=objective.model(0 * params) if structure.is_linear else 0 * ones,
        constant=seen.whitened(ones * (not structure.is_linear or structure.intercept != 0)),
        params=own,
        log_scale=seen.log_scale,
    )
    summary = summarize(loss, at, is_scale_known=objective.is_scale_known, is_complex=is_complex)

    is_missing = seen.is_missing
    is_real_row = jnp.arange(len(data.y)).reshape(-1, *[1] * (data.y.ndim - 1)) < length
    n_missing = (is_missing & is_real_row).reshape(prediction.shape).sum(0)
    summary = summary._replace(loss=summary.loss + objective.penalty(params), n_missing=n_missing)
    mean = loss.response(Model(problem, seen.x)(params), own)
    fitted = jnp.where(seen.lacks_x, jnp.nan, mean.reshape(data.y.shape))
    residuals = jnp.where(is_missing, jnp.nan, data.y - fitted)
    leaves = zip(objective.model.fitted_x(params), data.x, data.x_sigma or (), strict=False)
    x = [
        None if s is None else jnp.where(jnp.isnan(old + s), jnp.nan, new) for new, old, s in leaves
    ]
    found = Details(fitted, residuals, at.weights, at.losses, summary, x)
    return jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), found)


@jit()
def linearized(problem: Problem, params: Array) -> Local:
    problem, params = problem.map_data(lambda a: jnp.moveaxis(a, 0, -1)), params.T
    objective = Orthogonal(problem)
    prediction = objective.model(params)
    terms = objective.terms(prediction, params)
    rows = objective.rows(terms, params)[:, : (~objective.is_own).sum()]
    if problem.data.x_sigma is not None:
        prediction = Model(problem, objective.model.fitted_x(params))(params)
    mean = objective.loss_rule.response(prediction, objective.family_params(params))
    predictions = (jnp.where(objective.observations.is_used, own, 0) for own in (prediction, mean))
    found = Local(rows, -terms.residual, terms.root, *predictions)
    return jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), found)
