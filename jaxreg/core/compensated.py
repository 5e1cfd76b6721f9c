"""Arithmetic in twice the precision: each result is a rounded value and its remainder."""

import numpy as np

Pair = tuple[np.ndarray, np.ndarray]


def exact_product(a: np.ndarray, b: np.ndarray) -> Pair:
    """Dekker's product, from halves whose own products are exact."""
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    product = a * b
    return product, ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low


def exact_sum(a: np.ndarray, b: np.ndarray) -> Pair:
    total = a + b
    taken = total - a
    return total, (a - (total - taken)) + (b - taken)


def exact_matmul(left: np.ndarray, right: np.ndarray) -> Pair:
    products, remainders = exact_product(left[:, :, None], right[None])
    # Adding and removing a large power of two rounds each term to a grid on which sums are exact.
    largest = abs(products).max(1, keepdims=True, initial=0)
    grid = np.ldexp(2.0, np.frexp(largest * len(right))[1])
    coarse = (products + grid) - grid
    return exact_sum(coarse.sum(1), (products - coarse + remainders).sum(1))


def _halves(a: np.ndarray) -> Pair:
    scaled = a * (2.0**27 + 1)
    high = scaled - (scaled - a)
    return high, a - high
