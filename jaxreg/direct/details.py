"""The engine's details and local regression, for one linear dataset on the host."""

from typing import Any

import jax
import numpy as np

from jaxreg.core.protocols import Loss
from jaxreg.direct.costs import Costs
from jaxreg.direct.dataset import Dataset
from jaxreg.direct.factor import factorize
from jaxreg.engine.details import Details, Local
from jaxreg.engine.summary import Evaluated, Summary, summarize
from jaxreg.tracing.compiled import jit


def details(dataset: Dataset, params: np.ndarray, length: int) -> Details:
    """`length` counts the rows that are not padding."""
    shape = dataset.data.y.shape[1:]
    n_missing = dataset.is_missing.reshape(shape)[:length].sum()
    if not len(dataset.y) or not np.isfinite(params).all():
        blank, summary = np.full(shape, np.nan), Summary._make([np.nan] * 7 + [n_missing])
        return Details(blank, blank, blank.ravel(), blank.ravel(), summary)
    coefficients, costs = _at(dataset, params)
    predictor, n_obs = _predictor(dataset, coefficients), len(dataset.y)
    prediction = dataset.whitened(dataset.used(predictor))
    losses = costs.values(prediction)
    fixed = np.where(dataset.is_estimated, 0, coefficients)
    at = Evaluated(
        y=costs.y,
        weights=costs.weights,
        prediction=prediction,
        losses=losses,
        baseline=dataset.whitened(dataset.used(_predictor(dataset, fixed))),
        constant=dataset.whitened(np.full(n_obs, float(dataset.structure.intercept != 0))),
        params=None,
    )
    size = max(256, 2 ** (n_obs - 1).bit_length())  # few sizes, so few compilations
    padded = [np.pad(array, (0, size - n_obs), "edge")[:, None] for array in at[:6]]
    at = Evaluated._make([*padded, jax.tree.map(np.atleast_1d, costs.params), 0.0])
    at.weights[n_obs:] = at.losses[n_obs:] = 0
    summary = _summarize(dataset.loss, at, dataset.is_scale_known)
    summary = jax.tree.map(lambda a: np.asarray(a)[0], summary)
    if dataset.data.noise_cov is not None:
        summary = summary._replace(
            loglik=summary.loglik - np.log(dataset.lower_factor.diagonal()).sum()
        )
    if dataset.loss.firth:
        factor = factorize(dataset.design, costs.terms(prediction).expected, dataset.is_estimated)
        summary = summary._replace(loss=summary.loss + factor.log_volume(dataset.design))
    fitted = np.where(dataset.lacks_x, np.nan, dataset.loss.response(predictor, costs.params))
    residuals = np.where(dataset.is_missing, np.nan, dataset.all_y[0] - fitted)
    return Details(
        fitted.reshape(shape),
        residuals.reshape(shape),
        dataset.restored(costs.weights),
        dataset.restored(losses),
        summary._replace(n_missing=n_missing),
    )


def linearized(dataset: Dataset, params: np.ndarray) -> Local:
    coefficients, costs = _at(dataset, params)
    predictor = dataset.whitened(dataset.used(_predictor(dataset, coefficients)))
    point, design = costs.terms(predictor), dataset.design
    roots = np.sqrt(point.expected)
    rows = design.times(design.from_user(np.eye(dataset.size)[:, dataset.is_estimated]))
    rows *= roots[:, None]
    mean = dataset.loss.response(predictor, costs.params)
    return Local(*map(dataset.restored, (rows, -point.slopes / roots, roots, predictor, mean)))


def _at(dataset: Dataset, params: np.ndarray) -> tuple[np.ndarray, Costs]:
    whole, y = dataset.spread(params, None), dataset.y[:, 0]
    own = dict(zip(dataset.own, whole[dataset.size :], strict=True))
    own |= dataset.loss.statistics(y, np.ones(len(y)) if dataset.counts is None else dataset.counts)
    return whole[: dataset.size], Costs(dataset.loss, dataset.whitened(y), dataset.weights, own)


def _predictor(dataset: Dataset, coefficients: np.ndarray) -> np.ndarray:
    """At every row, used or not."""
    design, offset = dataset.plain_design(dataset.rows).everywhere(), dataset.columns.offset
    values = (
        design.times(design.from_user(coefficients))
        if coefficients.any()
        else np.zeros(len(design))
    )
    return values if offset is None else values + offset


@jit(static_argnums=(0, 2))
def _summarize(loss: Loss, at: Evaluated, is_scale_known: bool) -> Any:
    return summarize(loss, at, is_scale_known=is_scale_known, is_complex=False)
