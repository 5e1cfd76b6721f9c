"""What the direct solver found, with its errors, in the form that the engine gives."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.core.covariance import correction, score_rows, with_roles
from jaxreg.core.problem import Errors, Solution
from jaxreg.core.status import Status
from jaxreg.direct.dataset import Dataset
from jaxreg.direct.factor import EPS, Factor


class Found(NamedTuple):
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


def as_solution(dataset: Dataset, found: Found) -> Solution:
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


def _meat_root(dataset: Dataset, found: Found, kind: str, dispersion: np.ndarray) -> Any:
    design, factor, labels = dataset.design, found.factor, dataset.clusters
    residuals, weights = found.residuals(), found.weights
    # A series must be seen whole, and a cluster within one block.
    parts: Any = [(slice(None), design)] if kind == "HAC" else design.in_parts()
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


def as_failure(dataset: Dataset, status: Status) -> Solution:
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
