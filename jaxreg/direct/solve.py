"""A linear dataset's solution, in the form that the engine gives it."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.core.covariance import correction, score_rows, with_roles
from jaxreg.core.problem import Errors, Solution
from jaxreg.core.status import Status
from jaxreg.direct.costs import Costs
from jaxreg.direct.dataset import Dataset
from jaxreg.direct.factor import EPS, Factor, factorize, least_squares
from jaxreg.direct.own_params import best_power, transformed_y, with_overdispersion
from jaxreg.direct.scoring import Ending, Scoring
from jaxreg.direct.separation import separating_columns
from jaxreg.losses.box_cox import LinearBoxCox


class _Found(NamedTuple):
    """Arrays have the datasets last, in the design's coordinates."""

    status: Status
    steps: int
    coefficients: np.ndarray
    loss: Any
    misfit: Any
    size: Any
    factor: Factor
    weights: Any  # that the factor was made with
    residuals: Any  # gives them times those weights, which is minus the loss's slope


def is_unusable(y: np.ndarray, loss: Any) -> np.ndarray:
    """Which rows of `y` cannot be meant, or are too large or small to square."""
    largest = np.fmax.reduce(abs(y), axis=1, initial=0)
    is_odd = (largest > 1e150) | ((largest > 0) & (largest < 1e-146))
    return is_odd | np.any(loss.rejects(y) & np.ones((1, 1), bool), axis=1)


def solve(dataset: Dataset) -> Solution:
    """Datasets are on the solution's first axis."""
    with np.errstate(all="ignore"):
        if dataset.is_bad or is_unusable(dataset.all_y[:1], dataset.loss).any():
            return _failure(dataset, Status.BAD_DATA)
        if not len(dataset.y):
            return _failure(dataset, Status.NO_DATA)
        try:
            if dataset.loss.is_least_squares:
                return _solution(dataset, _least_squares(dataset))
            is_box_cox = isinstance(dataset.loss, LinearBoxCox)
            return _solution(dataset, _box_cox(dataset) if is_box_cox else _generalized(dataset))
        except FloatingPointError:
            return _failure(dataset, Status.NOT_FINITE)


def separated(dataset: Dataset) -> tuple[np.ndarray, bool] | None:
    """The parameters that separation leaves with no estimate, and whether each does so alone."""
    with np.errstate(all="ignore"):
        ending = _scored(dataset)
        if ending.status != Status.UNBOUNDED:
            return None
        y, edges = dataset.y[:, 0], dataset.loss.edges
        return separating_columns(
            dataset.design, ending.factor, ending.direction, y, edges, dataset.has_intercept
        )


def _least_squares(dataset: Dataset) -> _Found:
    design, weights = dataset.design, dataset.weights
    y = dataset.whitened(dataset.y)
    target = y - dataset.baseline[:, None] if np.ndim(dataset.baseline) else y
    factor = factorize(design, weights, dataset.is_free)
    coefficients, rss = least_squares(design, factor, target, weights)
    size = np.einsum("nb,nb->b", y, y if weights is None else weights[:, None] * y)

    def residuals() -> np.ndarray:
        return (target - design.times(coefficients)) * (1 if weights is None else weights[:, None])

    return _Found(Status.CONVERGED, 1, coefficients, rss / 2, rss, size, factor, weights, residuals)


def _box_cox(dataset: Dataset) -> _Found:
    design, weights, y = dataset.design, dataset.weights, dataset.y[:, 0]
    counts = np.ones(len(y)) if dataset.counts is None else dataset.counts
    centre = dataset.loss.statistics(y, counts)["centre"]
    factor = factorize(design, weights, dataset.is_free)
    if dataset.is_own_free:
        has_choice = len(y) > factor.is_kept.sum() and np.ptp(y) > 0
        dataset.own["lambda"] = best_power(dataset, factor, centre) if has_choice else 1.0
    power, zeros = np.float64(dataset.own["lambda"]), np.zeros((design.size, 1))
    z, constant = transformed_y(dataset, power, centre)
    # The coefficients are in the unit of y ** lambda, which the transform's 1 must not swamp.
    if not (1e-12 < centre**power * (np.ptp(z) or 1) < 1e140):
        status = Status.BAD_DATA if np.isfinite(power) else Status.UNBOUNDED
        return _Found(status, 1, zeros, np.nan, np.nan, np.nan, factor, weights, None)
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
    return _Found(
        Status.CONVERGED, 1, coefficients, misfit / 2, misfit, size, factor, weights, residuals
    )


def _scored(dataset: Dataset) -> Ending:
    costs = Costs(dataset.loss, dataset.y[:, 0], dataset.weights, dataset.own)
    scoring = Scoring(dataset, costs)
    return with_overdispersion(scoring) if dataset.is_own_free else scoring.solve()


def _generalized(dataset: Dataset) -> _Found:
    status, steps, coefficients, predictor, point, factor, _ = _scored(dataset)

    def residuals() -> np.ndarray:  # without Firth's part
        costs = Costs(dataset.loss, dataset.y[:, 0], dataset.weights, dataset.own)
        return -costs.at(predictor).slopes[:, None]

    figures = point.loss, point.misfit, point.size
    return _Found(status, steps, coefficients[:, None], *figures, factor, point.expected, residuals)


def _solution(dataset: Dataset, found: _Found) -> Solution:
    design, factor, n_obs = dataset.design, found.factor, len(dataset.y)
    params = design.to_user(found.coefficients).T
    params = np.where(dataset.is_free, params, dataset.start)
    origins = design.origins * np.sqrt(n_obs if found.weights is None else found.weights.sum())
    lengths = (
        np.hypot(factor.lengths, origins) * design.to_user(np.eye(design.size)).diagonal() ** -1
    )
    size = found.size + ((params * lengths) ** 2).sum(1)
    dof = np.float64(n_obs - factor.is_kept.sum())
    # Residuals can round to zero, but errors are never below the rounding.
    dispersion = np.maximum(found.misfit / dof, EPS**2 * size / n_obs) if dof else size * np.nan
    basis, kind, clusters = design.to_user(factor.basis), dataset.structure.covariance, None
    if kind in (None, "quasi") or found.status != Status.CONVERGED:
        is_known = dataset.is_scale_known and kind is None
        root = basis * (np.ones_like(size) if is_known else np.sqrt(dispersion))[:, None, None]
    else:
        meat, clusters = _meat_root(dataset, found, kind, dispersion)
        root = basis @ meat * correction(kind, n_obs, dof, clusters)

    # The loss's parameters follow the model's, and the errors are conditional on them.
    estimated, extra = dataset.estimated, len(dataset.own)
    kept = np.pad(factor.is_kept, (0, extra))[estimated]
    held = np.pad(~dataset.is_free, (0, extra), constant_values=True)[estimated]

    def square(matrix: np.ndarray) -> np.ndarray:
        if extra:
            matrix = np.pad(matrix, [(0, 0)] * (matrix.ndim - 2) + [(0, extra)] * 2)
        return matrix[..., estimated[:, None], estimated]

    errors = with_roles(
        square(root), square(basis), kept, held, np.pad(lengths, (0, extra))[estimated]
    )
    own = np.tile(list(dataset.own.values()), (len(params), 1))
    params = np.hstack([params, own])[:, estimated]
    figures = found.status, found.steps, n_obs, found.loss, found.misfit, size
    return _typed(dataset, params, figures, errors._replace(clusters=clusters))


def _meat_root(dataset: Dataset, found: _Found, kind: str, dispersion: np.ndarray) -> Any:
    design, factor, labels = dataset.design, found.factor, dataset.clusters
    residuals, weights = found.residuals(), found.weights
    # A series must be seen whole, and a cluster within one block.
    parts: Any = [(slice(None), design)] if kind == "HAC" else design.in_blocks()
    if labels is not None:
        order = np.argsort(labels, kind="stable")
        firsts = np.searchsorted(labels[order], labels[order[[at.start for at, _ in parts]]])
        parts = ((at, design.take(at)) for at in np.split(order, np.unique(firsts)[1:]))
    meat, clusters = np.zeros(()), 0
    for at, part in parts:
        rows = part.times(factor.root)
        scores = rows * residuals[at].T[..., None]
        if weights is not None:
            rows *= np.sqrt(weights[at])[:, None]
        is_used, own = np.ones((1, len(rows)), bool), None if labels is None else labels[None, at]
        sums, count = score_rows(kind, scores, rows, is_used, own, dispersion)
        meat, clusters = meat + sums.mT @ sums, clusters + (0 if count is None else int(count[0]))
    kept = np.flatnonzero(factor.is_kept)
    values, vectors = np.linalg.eigh(np.nan_to_num(meat[:, kept[:, None], kept]))
    root = np.zeros_like(meat)
    root[:, kept[:, None], kept] = vectors * np.sqrt(np.maximum(values, 0))[:, None]
    return root, None if labels is None else clusters


def _failure(dataset: Dataset, status: Status) -> Solution:
    count, size = len(dataset.all_y), len(dataset.estimated)
    errors = Errors(np.nan, np.nan, 0, None if dataset.data.clusters is None else 0)
    figures = status, 0, len(dataset.y), np.nan, np.nan, np.nan
    return _typed(dataset, np.broadcast_to(dataset.data.start[0], (count, size)), figures, errors)


def _typed(dataset: Dataset, params: np.ndarray, figures: Any, errors: Errors) -> Solution:
    (count, size), real = params.shape, dataset.data.y.dtype

    def full(value: Any, dtype: Any, *shape: int) -> np.ndarray:
        array = np.empty((count, *shape), dtype)
        array[...] = value
        return array

    stderr, basis, roles, clusters = errors
    if clusters is None and dataset.data.clusters is not None:
        clusters = 0
    errors = Errors(
        full(stderr, real, size),
        full(basis, real, size, size),
        full(roles, np.int8, size),
        None if clusters is None else full(clusters, np.int32),
    )
    types = np.int8, np.int32, np.int32, real, real, real
    return Solution._make([full(params, real, size), *map(full, figures, types), errors])
