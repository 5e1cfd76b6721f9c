"""A weighted design made orthonormal, and least squares on that.

The Gram matrix costs one quick pass but holds only half the digits. So a column that the earlier
ones nearly span is replaced by what they leave of it, and measured again.
"""

import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np

from jaxreg.core.compensated import exact_product, exact_sum
from jaxreg.direct.block import Block
from jaxreg.direct.design import Design

EPS = float(np.finfo(float).eps)
_WEAK = 300.0**-2  # a squared share of its own, below which a column is measured again
_GRAM_BLUR = 1e-12
_REDUNDANT = EPS**0.75
_MOST_PASSES = 6


class Factor(NamedTuple):
    basis: np.ndarray  # triangular; the design times its kept columns is orthonormal, else zero
    is_kept: np.ndarray
    lengths: np.ndarray
    is_ill_conditioned: bool

    @property
    def root(self) -> np.ndarray:
        """`W`, with `W Wᵀ` the inverse Gram matrix over the kept columns."""
        return self.basis * self.is_kept

    def log_volume(self, design: Design) -> float:
        """Minus half the logarithm of the Gram matrix's determinant, which is Firth's penalty."""
        return float(np.log(design.to_user(self.basis).diagonal()[self.is_kept]).sum())


def factorize(design: Design, weights: np.ndarray | None, is_free: np.ndarray) -> Factor:
    gram = design.gram(weights)
    if not np.isfinite(gram).all():
        raise FloatingPointError
    lengths, free = np.sqrt(gram.diagonal()), np.ix_(is_free, is_free)
    origins = abs(design.origins) * np.sqrt(len(design) if weights is None else weights.sum())
    # A shifted column is known only to the rounding of its original values.
    blur = np.maximum(_REDUNDANT * lengths, 4 * design.eps * np.hypot(lengths, origins))
    basis = np.zeros_like(gram)
    with contextlib.suppress(np.linalg.LinAlgError):
        basis[free] = np.linalg.inv(np.linalg.cholesky(gram[free], upper=True))
        squares = (basis * lengths[:, None]) ** 2, (basis * blur[:, None]) ** 2
        if _WEAK * squares[0].sum(0).max() < 1 and squares[1].sum(0).max() < 1:
            return Factor(basis, is_free, lengths, is_ill_conditioned=False)

    measured, was_replaced = np.eye(len(gram)), np.zeros(len(gram), bool)
    for _ in range(_MOST_PASSES):
        basis, is_kept, is_weak = _orthonormalize(gram, measured, blur, is_free)
        if not is_weak.any():
            break
        measured[:, is_weak] = basis[:, is_weak]
        was_replaced |= is_weak
        own = measured[:, was_replaced]
        exact = design.can_be_exact(own.shape[1])
        products, inner = np.zeros_like(own), np.zeros((own.shape[1],) * 2)
        for at, part in design.in_parts():
            columns = np.add(*part.exact_times(own)) if exact else part.times(own)
            weighted = columns if weights is None else columns * weights[at, None]
            products += part.transposed(weighted)
            inner += columns.T @ weighted
        products[was_replaced] = inner
        gram[:, was_replaced], gram[was_replaced] = products, products.T
    return Factor(basis, is_kept, lengths, is_ill_conditioned=bool(was_replaced.any()))


def _orthonormalize(
    gram: np.ndarray, measured: np.ndarray, blur: np.ndarray, is_free: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Gram-Schmidt on the combinations `measured`, whose Gram matrix this is."""
    root, basis = np.zeros_like(gram), np.zeros_like(gram)
    is_kept, is_weak = np.zeros((2, len(gram)), bool)
    for j in np.flatnonzero(is_free):
        overlaps = root[:j, :j].T @ gram[:j, j]
        own = np.append(-root[:j, :j] @ overlaps, 1)
        pivot, size = gram[j, j] - overlaps @ overlaps, own**2 @ gram.diagonal()[: j + 1]
        basis[: j + 1, j] = measured[: j + 1, : j + 1] @ own
        floor = ((basis[:, j] * blur) ** 2).sum()
        is_weak[j] = pivot < _WEAK * size and pivot + _GRAM_BLUR * size > floor
        is_kept[j] = pivot > max(floor, _GRAM_BLUR * size)
        if is_kept[j]:
            root[: j + 1, j], basis[:, j] = own / np.sqrt(pivot), basis[:, j] / np.sqrt(pivot)
    return basis, is_kept, is_weak


def least_squares(
    design: Design, factor: Factor, y: np.ndarray, weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The coefficients for each column of `y`, refined, and the residual sums of squares."""
    root, shares = factor.root, None if weights is None else weights[:, None]
    coefficients = root @ (root.T @ design.transposed(y if shares is None else shares * y))
    is_exact = factor.is_ill_conditioned and design.can_be_exact(y.shape[1])
    for _ in range(4 if is_exact else 1 + factor.is_ill_conditioned):
        if is_exact:
            high, low = design.exact_times(coefficients)
            residuals, rest = exact_sum(y, -high)
            residuals, rest = exact_sum(residuals, rest - low)
            weighted, lost = exact_product(residuals, np.ones(1) if shares is None else shares)
            slopes = design.exact_transposed(
                weighted, lost + rest * (1 if shares is None else shares)
            )
            rss = (residuals * weighted).sum(0)
        else:
            sums = design.sum(functools.partial(_residual_sums, y, shares, coefficients))
            slopes, rss = sums[:-1], sums[-1]
        step = root.T @ slopes
        coefficients += root @ step
    return coefficients, np.maximum(rss - (step**2).sum(0), 0)


def _residual_sums(
    y: np.ndarray, shares: Any, coefficients: np.ndarray, at: slice, block: Block
) -> np.ndarray:
    residuals = block.times(coefficients)
    np.subtract(y[at], residuals, out=residuals)
    weighted = residuals if shares is None else shares[at] * residuals
    return np.vstack([block.transposed(weighted), np.einsum("nb,nb->b", residuals, weighted)])
