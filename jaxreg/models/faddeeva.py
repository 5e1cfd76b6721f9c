"""The Voigt profile, by Weideman's rational series for the Faddeeva function.

With `s = sigma * √2` and `d = L * s + gamma - i * x`, the profile is in proportion to the real
part of `(2 * s * p(2 * L * s / d - 1) / d + 1 / √π) / d`, for a polynomial `p`. Nothing there
divides by a width, so either may be zero.
"""

import functools
import math
from typing import Any

import jax
import numpy as np

from jaxreg.core.numerics import namespace

Coefficients = tuple[float, ...]


def voigt(x: Any, sigma: Any, gamma: Any) -> Any:
    """The profile about zero, where it is 1."""
    size = abs(sigma) + abs(gamma)  # as the unit, so that no square overflows
    s, gamma, x = math.sqrt(2) * abs(sigma) / size, abs(gamma) / size, x / size
    series = _series(18 if x.dtype == np.float32 else 36)
    return _profile(x, s, gamma, *series) / _profile(0 * s, s, gamma, *series)


def _profile(x: Any, s: Any, gamma: Any, length: float, coefficients: Coefficients) -> Any:
    # In real arithmetic, which vectorizes: 1 / d = a + ib.
    real = length * s + gamma
    inverse = 1 / (real * real + x * x)
    a, b = real * inverse, x * inverse
    evaluate = _polynomial if namespace(a) is np else _traced_polynomial
    p, q = evaluate(coefficients, 2 * length * s * a - 1, 2 * length * s * b)
    return 2 * s * (p * (a * a - b * b) - 2 * q * a * b) + a / math.sqrt(math.pi)


@functools.cache
def _series(terms: int) -> tuple[float, Coefficients]:
    """L, and the cosine series of `(L² + t²) * exp(-t²)` in the angle of `t = L * tan(θ / 2)`."""
    length = math.sqrt(terms / math.sqrt(2))
    angles = np.pi * np.arange(1 - 2 * terms, 2 * terms) / (2 * terms)
    squares = (length * np.tan(angles / 2)) ** 2
    values = (length**2 + squares) * np.exp(-squares) / (4 * terms)
    return length, tuple(math.fsum(values * np.cos(k * angles)) for k in range(1, terms + 1))


def _polynomial(coefficients: Coefficients, real: Any, imag: Any) -> tuple[Any, Any]:
    """Real coefficients, constant first, at a complex point, with half of Horner's products."""
    twice, square = 2 * real, real * real + imag * imag
    slope, rest = coefficients[-1], coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        slope, rest = rest + twice * slope, coefficient - square * slope
    return slope * real + rest, slope * imag


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _traced_polynomial(coefficients: Coefficients, real: Any, imag: Any) -> tuple[Any, Any]:
    """Stored, or the compiler would write out the series again in everything that uses it."""
    return jax.lax.optimization_barrier(_polynomial(coefficients, real, imag))


@_traced_polynomial.defjvp
def _slope(coefficients: Coefficients, point: Any, step: Any) -> tuple[Any, Any]:
    """One derivative serves every parameter, where autodiff would run the series for each."""
    p, q = _traced_polynomial(tuple(k * c for k, c in enumerate(coefficients))[1:], *point)
    tangent = p * step[0] - q * step[1], p * step[1] + q * step[0]
    return _traced_polynomial(coefficients, *point), tangent
