"""The parts of a covariance that the engine and the direct solver share, in NumPy or JAX.

Datasets are on the leading axes here, then observations, then parameters.
"""

from typing import Any

import numpy as np
from jax import lax

from jaxreg.core.numerics import namespace, null_tolerance
from jaxreg.core.problem import Errors, Role

KINDS = ("HC0", "HC1", "HC2", "HC3", "HAC", "quasi")
_LEVERAGE_POWERS = {"HC2": 0.5, "HC3": 1.0}


def score_rows(
    kind: str, scores: Any, rows: Any, is_used: Any, clusters: Any, dispersion: Any
) -> tuple[Any, Any]:
    """Rows whose products are the sandwich's meat, and the count of clusters among them.

    `scores` and `rows`, the weighted Jacobian, are in a basis that makes `rows` orthonormal.
    """
    xp = namespace(scores)
    if kind in _LEVERAGE_POWERS:
        rest = 1 - (rows**2).sum(-1, keepdims=True)
        # An observation that is always met exactly shows nothing of its noise: assume the usual.
        is_met = rest < xp.finfo(rest.dtype).eps ** 0.6
        inflated = scores / xp.where(is_met, 1, rest) ** _LEVERAGE_POWERS[kind]
        return xp.where(is_met, rows * xp.sqrt(dispersion)[..., None, None], inflated), None
    if kind == "HAC":
        # Bartlett's weights are the overlaps of a window as it slides over the series.
        length, width = is_used.shape[-1], _lags(is_used.sum(-1, keepdims=True)) + 1
        ends = xp.arange(1, length + int(_lags(length)) + 2) + 0 * width.astype(int)
        order = xp.argsort(~is_used, stable=True)
        sums = _sums_between(scores, order, ends - width.astype(int), ends)
        return sums / xp.sqrt(width).astype(sums.dtype)[..., None], None
    if kind == "cluster":
        labels = xp.where(is_used, clusters, np.inf)
        order = xp.argsort(labels)
        labels, places = xp.take_along_axis(labels, order, -1), xp.arange(labels.shape[-1])
        is_first = (labels != xp.roll(labels, 1, -1)) | (places == 0)
        is_last = xp.roll(is_first, -1, -1) & (labels < np.inf)
        firsts = xp.where(is_first, places, 0)
        firsts = (
            np.maximum.accumulate(firsts, -1) if xp is np else lax.cummax(firsts, order.ndim - 1)
        )
        sums = _sums_between(scores, order, firsts, xp.where(is_last, places + 1, firsts))
        return sums, is_last.sum(-1)
    return scores, None


def correction(kind: str, n_obs: Any, dof: Any, clusters: Any) -> Any:
    """The factor on a sandwich's standard errors; NaN where nothing is left to estimate from."""
    xp = namespace(dof)
    dof = xp.where(dof > 0, dof, np.nan)
    if kind == "cluster":
        return xp.sqrt(clusters / xp.where(clusters > 1, clusters - 1, np.nan) * (n_obs - 1) / dof)
    return xp.sqrt((n_obs if kind == "HC1" else dof) / dof)


def with_roles(root: Any, basis: Any, is_kept: Any, is_held: Any, lengths: Any) -> Errors:
    """Errors from a covariance's root, and a basis whose other columns are null directions."""
    xp = namespace(root, basis)
    is_redundant = ~is_kept & ~is_held
    null = xp.where(is_redundant[..., None, :], basis, 0)
    shares = abs(null * lengths[..., None])
    is_real = shares > null_tolerance(root.dtype) * shares.max(-2, keepdims=True)
    null = xp.where(is_real | np.eye(null.shape[-1], dtype=bool), null, 0)
    roles = xp.where((null != 0).any(-1), Role.ENTANGLED.value, Role.IDENTIFIED.value)
    roles = xp.where(is_held, Role.AT_BOUND.value, roles)
    roles = xp.where(is_redundant, Role.REDUNDANT.value, roles)
    unit = xp.where((lengths > 0) & (lengths < np.inf), lengths, 1)  # so that squares stay in range
    stderr = (
        xp.sqrt((xp.where(is_kept[..., None, :], root * unit[..., None], 0) ** 2).sum(-1)) / unit
    )
    stderr = xp.where(is_held, np.nan, xp.where(roles == Role.IDENTIFIED.value, stderr, np.inf))
    root = xp.where(is_kept[..., None, :], root, null if xp is np else lax.stop_gradient(null))
    return Errors(stderr, root, xp.broadcast_to(roles.astype(np.int8), stderr.shape))


def _lags(n_obs: Any) -> Any:
    """Newey and West's rule for the lags that count."""
    return (4 * (n_obs / 100) ** (2 / 9) + 1e-6) // 1


def _sums_between(scores: Any, order: Any, starts: Any, ends: Any) -> Any:
    xp = namespace(scores)
    running = xp.cumulative_sum(
        xp.take_along_axis(scores, order[..., None], -2), axis=-2, include_initial=True
    )
    before, after = (
        xp.take_along_axis(running, xp.clip(places, 0, order.shape[-1])[..., None], -2)
        for places in (starts, ends)
    )
    return after - before
