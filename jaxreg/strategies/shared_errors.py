"""The errors of a joint fit: for each dataset, of its own parameters and the shared ones."""

import math

import numpy as np

from jaxreg.core.covariance import correction, with_roles
from jaxreg.core.problem import Errors
from jaxreg.engine.arrow import Meat
from jaxreg.strategies.shared_point import Point


def joint_errors(point: Point, bounds: tuple[np.ndarray, ...]) -> Errors:
    """The counterpart of `engine.errors.errors`, with one scale and sums over all datasets."""
    each, own, structure = point.each, point.datasets.own, point.datasets.structure
    source, dtype = structure.loss.value.information, point.shared.dtype
    kind = structure.covariance or ("HC0" if source == "sandwich" else None)
    is_held = (point.shared <= bounds[0]) | (point.shared >= bounds[1])
    if source == "expected" and structure.loss_shapes:  # conditional on theta, as a single fit's
        assert structure.order is not None
        places = np.argsort(structure.order.value)[own : own + len(is_held)]
        is_held |= places >= sum(map(math.prod, structure.model_shapes))
    _, shared_basis, is_kept = point.factors(~is_held)
    dof = np.float64(point.sums.n_obs - point.summed(each.is_kept).sum() - is_kept.sum())
    least = point.rounding / max(point.sums.n_obs, 1)
    dispersion = max(point.sums.misfit / dof, least) if dof > 0 else np.nan

    def beside(of_own: np.ndarray, of_shared: np.ndarray) -> np.ndarray:
        return np.hstack([of_own, np.tile(of_shared, (len(of_own), 1))])

    def whole(basis: np.ndarray, shared_root: np.ndarray) -> np.ndarray:
        shared = np.einsum("dps,st->dpt", basis[..., own:], shared_root.astype(dtype))
        return np.concatenate([basis[..., :own], shared], 2)

    basis, all_kept = whole(each.basis, shared_basis), beside(each.is_kept, is_kept)
    root = usable = np.where(all_kept[:, None], basis, 0)
    if source != "expected":
        kept = shared_basis * is_kept
        values, axes = np.linalg.eigh(
            np.nan_to_num(kept.T @ point.sums.hessian @ kept) + np.diag(~is_kept)
        )
        inverse_root = axes / np.sqrt(np.where(values > point.eps**0.5, values, np.nan)) @ axes.T
        root = whole(each.bent_basis, kept @ inverse_root)
    if kind not in (None, "quasi"):
        given = point.params, usable, all_kept
        meat = point.datasets.pass_over(Meat(kind), given, np.asarray(dispersion, dtype))
        if source != "expected":  # into the basis in which the Hessian is the identity
            filled = np.where(all_kept[:, None], basis, np.eye(basis.shape[1]))
            filled[~point.takes_part] = np.eye(basis.shape[1])
            meat = np.linalg.solve(filled, root).mT @ meat
        root = root @ _pooled(point, meat, all_kept) * correction(kind, point.sums.n_obs, dof, None)
    elif source == "expected" and not (point.is_scale_known and kind is None):
        root = root * math.sqrt(dispersion)
    all_held = beside(each.is_held, is_held)
    return with_roles(root.astype(dtype), basis, all_kept, all_held, each.scale)


def _pooled(point: Point, meat_root: np.ndarray, is_kept: np.ndarray) -> np.ndarray:
    """Roots of the meats, once every dataset has added to the shared parameters' block."""
    own, meat = point.datasets.own, meat_root @ meat_root.mT
    meat[:, own:, own:] = point.summed(meat[:, own:, own:])
    values, axes = np.linalg.eigh(np.nan_to_num(meat, posinf=0, neginf=0))
    root = axes * np.sqrt(np.maximum(values, 0))[:, None] @ axes.mT
    return root * is_kept[:, None]
