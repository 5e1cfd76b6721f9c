"""Models that are linear in their parameters."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxreg.core.compensated import exact_product
from jaxreg.core.linear import Columns, LinearModel
from jaxreg.core.numerics import UNROLL, namespace
from jaxreg.losses.links import LINKS, check_link
from jaxreg.models.curve import Addable


def combination(matrix: Any, coefficients: Any) -> Any:
    """`matrix @ coefficients`, written out where each derivative can then be one column."""
    if len(coefficients) > UNROLL:
        return matrix @ jnp.asarray(coefficients)
    return sum(matrix[..., j] * coefficients[j] for j in range(len(coefficients)))


@dataclass(frozen=True, repr=False)
class Linear(Addable, LinearModel):
    """`intercept + x @ coef`, for a matrix with a row for each observation, a table or a vector.

    That is the mean on the scale of `link`, which is the loss's usual one unless it is named.
    """

    intercept: bool = True
    link: str | None = None

    takes_matrix = drops_collinear = True

    def __post_init__(self) -> None:
        if self.intercept not in (True, False):
            raise TypeError(f"intercept must be True or False, not {self.intercept!r}.")
        check_link(self.link)

    def __call__(self, params: Any, x: Any) -> Any:
        return LINKS[self.link or "identity"].mean(self.predictor(params, namespace(x).asarray(x)))

    def zeros(self, x_shapes: list[tuple[int, ...]]) -> dict[str, Any]:
        shape = _only(x_shapes, self)
        coef = {"coef": np.zeros(shape[-1] if len(shape) > 1 else 1)}
        return {"intercept": 0.0} | coef if self.intercept else coef

    def predictor(self, params: Any, x: Any) -> Any:
        coef = jnp.atleast_1d(params["coef"]) if np.ndim(params["coef"]) == 0 else params["coef"]
        if not hasattr(x, "shape"):
            raise ValueError("x was a plain array in the fit, with no column names. Pass an array.")
        if len(coef) == 1 and x.ndim < 2:
            x = x[..., None]
        if x.shape[-1:] != (len(coef),):
            raise ValueError(f"x must have {len(coef)} columns, but has shape {x.shape}.")
        value = combination(x, coef) if len(coef) else jnp.zeros(x.shape[:-1])
        return params["intercept"] + value if self.intercept else value

    def columns(self, x: list[np.ndarray]) -> Columns:
        (matrix,) = x
        rows = math.prod(matrix.shape[:-1]) if matrix.ndim > 1 else len(matrix)
        return Columns(matrix.reshape(rows, -1))

    def __repr__(self) -> str:
        return f"Linear(intercept={self.intercept}, link={self.link!r})"


@dataclass(frozen=True)
class Polynomial(Addable, LinearModel):
    """`coef[0] + coef[1] * x + ... + coef[degree] * x**degree`."""

    degree: int

    is_power_series = True

    def __post_init__(self) -> None:
        check_count(self.degree, "degree")

    def __call__(self, params: Any, x: Any) -> Any:
        return self.predictor(params, namespace(x).asarray(x))

    def zeros(self, x_shapes: list[tuple[int, ...]]) -> dict[str, Any]:
        _only(x_shapes, self)
        return {"coef": np.zeros(self.degree + 1)}

    def predictor(self, params: Any, x: Any) -> Any:
        value = params["coef"][self.degree] + 0 * x
        for power in reversed(range(self.degree)):
            value = value * x + params["coef"][power]
        return value

    def columns(self, x: list[np.ndarray]) -> Columns:
        values = x[0].ravel()
        powers = np.cumprod(np.broadcast_to(values, (self.degree, len(values))), 0)

        def remainder() -> np.ndarray:
            lost = np.zeros_like(powers)
            for j in range(1, self.degree):
                lost[j] = exact_product(powers[j - 1], values)[1] + lost[j - 1] * values
            return lost.T

        return Columns(powers.T, remainder=remainder)


@dataclass(frozen=True)
class Fourier(Addable, LinearModel):
    """`a0 / 2 + sum(a[k - 1] * cos(k * w * x) + b[k - 1] * sin(k * w * x))`, `w = 2π / period`."""

    order: int
    period: float = 2 * math.pi

    intercept = 0.5

    def __post_init__(self) -> None:
        check_count(self.order, "order")
        if not (isinstance(self.period, numbers.Real) and 0 < float(self.period) < math.inf):
            raise ValueError(f"period must be a positive number, not {self.period!r}.")

    def __call__(self, params: Any, x: Any) -> Any:
        return self.predictor(params, namespace(x).asarray(x))

    def zeros(self, x_shapes: list[tuple[int, ...]]) -> dict[str, Any]:
        _only(x_shapes, self)
        return {"a0": 0.0, "a": np.zeros(self.order), "b": np.zeros(self.order)}

    def predictor(self, params: Any, x: Any) -> Any:
        cosines, sines = self._waves(x)
        waves = combination(cosines, params["a"]) + combination(sines, params["b"])
        return params["a0"] / 2 + waves + 0 * x

    def columns(self, x: list[np.ndarray]) -> Columns:
        return Columns(np.hstack(self._waves(x[0].ravel())))

    def _waves(self, x: Any) -> list[Any]:
        """With exact zeros, since a column of rounding errors would pass for a predictor."""
        xp, period = namespace(x), float(self.period)
        turns = xp.fmod(x, period)[..., None] / period
        orders = np.arange(1, self.order + 1, dtype=turns.dtype)
        blur = 2 * math.pi * xp.finfo(turns.dtype).eps * orders * abs(x[..., None] / period)
        waves = (wave(2 * math.pi * turns * orders) for wave in (xp.cos, xp.sin))
        return [xp.where(abs(wave) < xp.minimum(2 * blur, 1e-4), 0, wave) for wave in waves]


def _only(x_shapes: list[tuple[int, ...]], model: LinearModel) -> tuple[int, ...]:
    if len(x_shapes) != 1 or not x_shapes[0]:
        raise ValueError(
            f"x must be one array with an entry for each observation for {type(model).__name__}, "
            f"but has parts of shapes {x_shapes}."
        )
    return x_shapes[0]


def check_count(value: Any, name: str, least: int = 0) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        limit = f"at least {least}" if least else "not negative"
        raise ValueError(f"{name} must be a whole number, {limit}, but is {value!r}.")
