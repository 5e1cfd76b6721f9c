"""Tests of residuals. Arrays are (datasets, length, ...), and zero where unused."""

import numpy as np

from jaxreg.analysis.common import Test, beyond, span, unit_columns, wald_test
from jaxreg.core.numerics import null_tolerance, special

EXACT_BELOW = 100  # observations, from which on Durbin-Watson is taken for normal, as in R


def rank(basis: np.ndarray) -> np.ndarray:
    return basis.any(1).sum(1)


def breusch_pagan(residuals: np.ndarray, design: np.ndarray, is_used: np.ndarray) -> Test:
    """Koenker's form: n times the R² of the squared residuals on the design."""
    basis = span(unit_columns(np.concatenate([is_used[..., None], design], axis=2)))
    squares = _centred(residuals**2, is_used)
    share = explained(basis, squares) / (squares**2).sum(1)
    return wald_test(is_used.sum(1) * share, rank(basis) - 1, np.inf)


def jarque_bera(residuals: np.ndarray, is_used: np.ndarray) -> Test:
    n, centred = is_used.sum(1), _centred(residuals, is_used)
    z = unit_columns(centred) * np.sqrt(n)[:, None]
    skewness, kurtosis = (z * z * z).sum(1) / n, ((z * z) ** 2).sum(1) / n
    return wald_test(n * (skewness**2 / 6 + (kurtosis - 3) ** 2 / 24), np.full(len(n), 2), np.inf)


def bends(predictor: np.ndarray, roots: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """A basis of what the predictor's square and cube add to the model's."""
    tolerance, is_used = null_tolerance(basis.dtype), roots != 0
    # With a constant in the model, centring changes nothing but the rounding.
    has_constant = np.linalg.norm(beyond(basis, unit_columns(roots)[..., None]), axis=1) < tolerance
    z = unit_columns(np.where(has_constant, _centred(predictor, is_used), predictor))
    powers = np.stack([roots * z * z, roots * z * z * z], axis=2)
    return span(beyond(basis, unit_columns(powers)), tolerance)


def reset(residuals: np.ndarray, added: np.ndarray, dof: np.ndarray) -> Test:
    """Ramsey's F test for the `added` columns; in a GLM, its score form."""
    gain, left = explained(added, residuals), dof - rank(added)
    return wald_test(gain * left / np.maximum((residuals**2).sum(1) - gain, 0), rank(added), left)


def robust_reset(
    residuals: np.ndarray, added: np.ndarray, leverage: np.ndarray, groups: np.ndarray
) -> Test:
    """The same with an HC3 sandwich, for any variances and any correlation within `groups`."""
    left = beyond(added, residuals[..., None])
    left /= np.maximum(1 - leverage - (added**2).sum(2), 1e-6)[..., None]
    scores = np.zeros((len(added), groups.max() + 1, added.shape[2]))
    np.add.at(scores, (np.arange(len(added))[:, None], groups), added * left)
    whitened = residuals[:, None] @ added @ np.linalg.pinv(np.nan_to_num(scores))
    return wald_test((whitened**2).sum((1, 2)), rank(added), groups.max(1))


def overdispersion(
    residuals: np.ndarray,
    skew: np.ndarray,
    shares: np.ndarray,
    leverage: np.ndarray,
    is_used: np.ndarray,
) -> Test:
    """The Pearson dispersion, with Farrington's test, which holds for small counts too.

    Less its regression on the residual, of slope `skew`, a square has variance `2 * shares`.
    """
    df = (is_used * shares * (1 - leverage)).sum(1)
    total = np.where(is_used, residuals**2 - skew * residuals - 1 + shares, 0).sum(1)
    dispersion = (residuals**2).sum(1) / np.round((is_used - leverage).sum(1))
    return Test(dispersion, wald_test(np.maximum(total, 0), df, np.inf).pvalue, df)


def durbin_watson(residuals: np.ndarray, basis: np.ndarray, n: np.ndarray) -> Test:
    """Two-sided. The `n` used observations come first, in their order."""
    is_pair = np.arange(1, residuals.shape[1]) < n[:, None]
    statistic = ((np.diff(residuals) * is_pair) ** 2).sum(1) / (residuals**2).sum(1)

    # The exact moments, from traces that need no n by n matrix.
    steps, dof = np.diff(basis, axis=1) * is_pair[..., None], n - rank(basis)
    curves = np.diff(steps, axis=1, prepend=0, append=0)
    first = 2 * (n - 1) - (steps**2).sum((1, 2))
    second = 2 * (3 * n - 4) - 2 * (curves**2).sum((1, 2)) + ((steps.mT @ steps) ** 2).sum((1, 2))
    variance = 2 * (second - first**2 / dof) / (dof * (dof + 2))
    below = special("ndtr", -abs(statistic - first / dof) / np.sqrt(variance))

    if (is_small := (n < EXACT_BELOW) & np.isfinite(statistic)).any():
        length = n[is_small].max()
        is_used = np.arange(length) < n[is_small, None]
        rest = beyond(basis[is_small, :length], np.eye(length) * is_used[:, None])
        steps = np.diff(rest, axis=1) * is_pair[is_small, : length - 1, None]
        form = steps.mT @ steps - statistic[is_small, None, None] * rest
        below[is_small] = _chance_below_zero(np.linalg.eigvalsh(form))
    pvalue = np.where(dof > 1, 2 * np.minimum(below, 1 - below), np.nan)
    return Test(statistic, pvalue, np.full(len(n), np.nan))


def _chance_below_zero(weights: np.ndarray) -> np.ndarray:
    """Of a weighted sum of squared normals, by Imhof's integral, to about 1e-10."""
    nodes, step = np.linspace(-4.1, 4.1, 165, retstep=True)
    scaled = unit_columns(weights)[..., None] * np.exp(1 + np.sinh(nodes))
    heights = np.sin(np.arctan(scaled).sum(1) / 2) * np.exp(-np.log1p(scaled**2).sum(1) / 4)
    return np.clip(0.5 - heights @ np.cosh(nodes) * step / np.pi, 0, 1)


def _centred(values: np.ndarray, is_used: np.ndarray) -> np.ndarray:
    return (values - values.sum(1, keepdims=True) / is_used.sum(1, keepdims=True)) * is_used


def explained(basis: np.ndarray, values: np.ndarray) -> np.ndarray:
    return ((values[:, None] @ basis) ** 2).sum((1, 2))
