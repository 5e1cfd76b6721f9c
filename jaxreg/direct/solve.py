"""Solving a linear dataset, by the method that its loss allows."""

from typing import Any

import numpy as np

from jaxreg.core.problem import Solution
from jaxreg.core.status import Status
from jaxreg.direct.costs import Costs
from jaxreg.direct.dataset import Dataset
from jaxreg.direct.factor import factorize, least_squares
from jaxreg.direct.own_params import best_power, transformed_y, with_overdispersion
from jaxreg.direct.scoring import Ending, Scoring
from jaxreg.direct.separation import separating_columns
from jaxreg.direct.solution import Found, as_failure, as_solution
from jaxreg.losses.box_cox import LinearBoxCox


def is_unusable(y: np.ndarray, loss: Any) -> np.ndarray:
    """Which rows of `y` cannot be meant, or are too large or small to square."""
    largest = np.fmax.reduce(abs(y), axis=1, initial=0)
    is_odd = (largest > 1e150) | ((largest > 0) & (largest < 1e-146))
    return is_odd | np.any(loss.rejects(y) & np.ones((1, 1), bool), axis=1)


def solve(dataset: Dataset) -> Solution:
    """Datasets are on the solution's first axis."""
    with np.errstate(all="ignore"):
        if dataset.is_bad or is_unusable(dataset.all_y[:1], dataset.loss).any():
            return as_failure(dataset, Status.BAD_DATA)
        if not len(dataset.y):
            return as_failure(dataset, Status.NO_DATA)
        try:
            method = _box_cox if isinstance(dataset.loss, LinearBoxCox) else _generalized
            found = (_least_squares if dataset.loss.is_least_squares else method)(dataset)
            if not found.factor.is_kept.all() and found.factor.is_kept.sum() < dataset.least_rank:
                found = found._replace(status=Status.STALLED)
            return as_solution(dataset, found)
        except FloatingPointError:
            return as_failure(dataset, Status.NOT_FINITE)


def separated(dataset: Dataset) -> tuple[Any, bool, bool] | None:
    """The parameters that separation leaves with no estimate, as `separating_columns` has them."""
    with np.errstate(all="ignore"):
        ending = _scored(dataset)
        if ending.status != Status.UNBOUNDED:
            return None
        y, edges = dataset.y[:, 0], dataset.loss.edges
        return separating_columns(
            dataset.design, ending.factor, ending.direction, y, edges, dataset.has_intercept
        )


def _least_squares(dataset: Dataset) -> Found:
    design, weights = dataset.design, dataset.weights
    y = dataset.whitened(dataset.y)
    target = y - dataset.baseline[:, None] if np.ndim(dataset.baseline) else y
    factor = factorize(design, weights, dataset.is_free)
    coefficients, rss = least_squares(design, factor, target, weights)
    size = np.einsum("nb,nb->b", y, y if weights is None else weights[:, None] * y)

    def residuals() -> np.ndarray:
        return (target - design.times(coefficients)) * (1 if weights is None else weights[:, None])

    return Found(Status.CONVERGED, 1, coefficients, rss / 2, rss, size, factor, weights, residuals)


def _box_cox(dataset: Dataset) -> Found:
    design, weights, y = dataset.design, dataset.weights, dataset.y[:, 0]
    counts = np.ones(len(y)) if dataset.counts is None else dataset.counts
    centre = dataset.loss.statistics(y, counts)["centre"]
    factor = factorize(design, weights, dataset.is_free)
    if dataset.is_own_free:
        has_choice = len(y) > factor.is_kept.sum() and np.ptp(y) > 0
        dataset.own["lambda"] = best_power(dataset, factor, centre) if has_choice else 1.0
    power, zeros = float(dataset.own["lambda"]), np.zeros((design.size, 1))
    z, constant = transformed_y(dataset, power, centre)
    # The coefficients are in the unit of y ** lambda, which the transform's 1 must not swamp.
    if not (1e-12 < centre**power * (np.ptp(z) or 1) < 1e140):
        status = Status.BAD_DATA if np.isfinite(power) else Status.UNBOUNDED
        return Found(status, 1, zeros, np.nan, np.nan, np.nan, factor, weights, None)
    scaled, rss = least_squares(design, factor, z, weights)
    coefficients, misfit = scaled * centre**power, rss * centre**2
    coefficients[0] += constant
    # The loss is in the unit of y, and so is its curvature.
    unit = centre ** (power - 1)
    factor = factor._replace(basis=factor.basis * unit, lengths=factor.lengths / unit)
    weights = (np.ones(len(y)) if weights is None else weights) / unit**2

    def residuals() -> np.ndarray:
        return (z - design.times(scaled)) * centre**power * weights[:, None]

    size = (weights * y**2).sum() * unit**2
    return Found(
        Status.CONVERGED, 1, coefficients, misfit / 2, misfit, size, factor, weights, residuals
    )


def _scored(dataset: Dataset) -> Ending:
    costs = Costs(dataset.loss, dataset.y[:, 0], dataset.weights, dataset.own)
    scoring = Scoring(dataset, costs)
    return with_overdispersion(scoring) if dataset.is_own_free else scoring.solve()


def _generalized(dataset: Dataset) -> Found:
    status, steps, point, factor, _ = _scored(dataset)

    def residuals() -> np.ndarray:  # without Firth's part
        costs = Costs(dataset.loss, dataset.y[:, 0], dataset.weights, dataset.own)
        return -costs.terms(point.predictor).slopes[:, None]

    figures = point.loss, point.misfit, point.size
    return Found(
        status, steps, point.coefficients[:, None], *figures, factor, point.expected, residuals
    )
