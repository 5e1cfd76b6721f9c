"""Peaks. Each has its `height` at its centre, and a negative one makes a dip."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.core.curve import Bounds, Known
from jaxreg.core.numerics import namespace
from jaxreg.models.curve import Params, as_array, clipped
from jaxreg.models.faddeeva import voigt
from jaxreg.models.sample import Sample, extent, flat, least_positive, sample_of
from jaxreg.models.separable import Candidates, Separable


class Peak(Separable):
    widths: ClassVar[dict[str, float]]  # those of a peak whose half width is 1

    linear = ("height",)
    ordered_by = "center"

    def canonical(self, params: Params) -> Params:
        return {n: abs(params[n]) if n in self.widths else params[n] for n in self.names}

    def candidates(self, sample: Sample, known: Known) -> Iterator[Candidates]:
        low, span = extent(sample.x)
        # Beside a baseline or other peaks, the largest residual is a poorer guide.
        levels = [4, 8, 16] if sample.basis is None else [4, 6, 9, 13, 19, 28, 42]
        counts = [count for count in levels if count <= max(len(sample.y), 4)]
        centers = np.concatenate([np.linspace(0, 1, count + 1) for count in counts])
        widths = np.concatenate([np.full(count + 1, 1.2 / count) for count in counts])
        yield self.shaped(low + span * centers, span * widths)
        is_inside = clipped(sample.x, "center", sample.bounds) == sample.x
        center = known.get("center", sample.x[_extreme(sample, sample.y * is_inside)])
        yield self.shaped(center, _ladder(abs(sample.x - center), span / 6, len(sample.y)))

    def columns(self, shape: Params, x: Array, known: Known) -> dict[str, Array]:
        return {"height": self(shape | {"height": 1.0}, x)}

    def admits(self, found: Params, sample: Sample) -> Any:
        is_narrow = self.half_width(found) <= sample.widest * extent(sample.x)[1]
        return (found["height"] * sample.sign >= 0) & is_narrow

    def half_width(self, params: Params) -> Any:
        return sum(abs(params[name]) / unit for name, unit in self.widths.items()) / len(
            self.widths
        )

    def shaped(self, center: Any, half_width: Any) -> Params:
        return {"center": center} | {name: half_width * unit for name, unit in self.widths.items()}


@dataclass(frozen=True)
class Gaussian(Peak):
    """`height * exp(-((x - center) / sigma)**2 / 2)`."""

    names = ("height", "center", "sigma")
    widths: ClassVar = {"sigma": 1 / math.sqrt(math.log(4))}

    def __call__(self, params: Params, x: Any) -> Any:
        z = (as_array(self, params, x) - params["center"]) / params["sigma"]
        return params["height"] * namespace(z).exp(-0.5 * z**2)


@dataclass(frozen=True)
class Lorentzian(Peak):
    """`height / (1 + ((x - center) / gamma)**2)`, with `gamma` the half width at half height."""

    names = ("height", "center", "gamma")
    widths: ClassVar = {"gamma": 1.0}

    def __call__(self, params: Params, x: Any) -> Any:
        z = (as_array(self, params, x) - params["center"]) / params["gamma"]
        return params["height"] * (1 + z**2) ** -1


@dataclass(frozen=True)
class Voigt(Peak):
    """A Gaussian of `sigma` convolved with a Lorentzian of `gamma`, and `height` at its centre."""

    names = ("height", "center", "sigma", "gamma")
    widths: ClassVar = {"sigma": 0.6, "gamma": 0.47}

    def __call__(self, params: Params, x: Any) -> Any:
        distance = as_array(self, params, x) - params["center"]
        return params["height"] * voigt(distance, params["sigma"], params["gamma"])

    def columns(self, shape: Params, x: Array, known: Known) -> dict[str, Array]:
        """A blend of the two limits, which is near enough for a start and far cheaper."""
        gamma = abs(shape["gamma"])
        width = 0.535 * gamma + jnp.hypot(0.465 * gamma, 1.177 * shape["sigma"])
        squares, share = ((x - shape["center"]) / width) ** 2, gamma / width
        share *= 1.6 - 0.6 * share
        return {"height": share / (1 + squares) + (1 - share) * jnp.exp(-math.log(2) * squares)}

    @property
    def bounds(self) -> Bounds:
        # Data that look like either limit put the optimum at a width of zero.
        return dict.fromkeys(self.widths, (0.0, None))


@dataclass(frozen=True)
class Gaussian2D(Separable):
    """`height * exp(-((xx - x0)**2 + (yy - y0)**2) / (2 * sigma**2)) + offset`, on `(xx, yy)`."""

    names = ("height", "x0", "y0", "sigma", "offset")
    linear = ("height", "offset")
    ordered_by = "x0"

    def __call__(self, params: Params, x: Any) -> Any:
        return params["height"] * _spot(params, *self._axes(params, x)) + params["offset"]

    def canonical(self, params: Params) -> Params:
        return {name: params[name] for name in self.names} | {"sigma": abs(params["sigma"])}

    def sample(self, x: Any, y: Array, weights: Array) -> Sample:
        axes = jnp.broadcast_arrays(*self._axes(y, x))
        return sample_of(jnp.stack([flat(axis, y) for axis in axes]), y, weights)

    def candidates(self, sample: Sample, known: Known) -> Iterator[Candidates]:
        low, span = extent(sample.x)
        size = (sample.x.max(-1) - low).max()
        size = jnp.where(size > 0, size, span.max())
        grid = [
            ((i + 0.5) / count, (j + 0.5) / count, 0.75 / count)
            for count in (3, 5)
            for i, j in np.ndindex(count, count)
        ]
        across, down, sigma = np.transpose(grid)
        x0, y0 = low[0] + span[0] * across, low[1] + span[1] * down
        yield {"x0": x0, "y0": y0, "sigma": size * sigma}
        level = known.get("offset", sample.y @ sample.weights / sample.weights.sum())
        xx, yy = sample.x
        is_inside = (clipped(xx, "x0", sample.bounds) == xx) & (
            clipped(yy, "y0", sample.bounds) == yy
        )
        x0, y0 = sample.x[:, _extreme(sample, (sample.y - level) * is_inside)]
        x0, y0 = known.get("x0", x0), known.get("y0", y0)
        distances = abs(sample.x[0] - x0) + abs(sample.x[1] - y0)
        sigma = _ladder(distances, size / 5, math.isqrt(len(sample.y)))
        yield {"x0": x0, "y0": y0, "sigma": sigma}

    def columns(self, shape: Params, x: Array, known: Known) -> dict[str, Array]:
        return {"height": _spot(shape, x[0], x[1]), "offset": jnp.ones_like(x[0])}

    def _axes(self, params: Any, x: Any) -> list[Any]:
        is_sequence = isinstance(x, list | tuple) or getattr(x, "ndim", 0) > 1
        if not is_sequence or len(x) != 2:
            found = f"has shape {x.shape}" if hasattr(x, "shape") else f"is a {type(x).__name__}"
            raise ValueError(
                f"x must be a pair (xx, yy) for Gaussian2D, as np.meshgrid gives, but {found}."
            )
        return [as_array(self, (params, x), axis) for axis in (x[0], x[1])]


def _spot(params: Params, xx: Any, yy: Any) -> Any:
    across, down = (xx - params["x0"]) / params["sigma"], (yy - params["y0"]) / params["sigma"]
    return namespace(across, down).exp(-0.5 * (across**2 + down**2))


def _extreme(sample: Sample, residuals: Array) -> Array:
    """The observation where a peak too narrow for any grid would be."""
    sizes = jnp.where(sample.sign == 0, abs(residuals), sample.sign * residuals)
    return (sizes * jnp.sqrt(sample.weights)).argmax()


def _ladder(distances: Array, widest: Array, points: int) -> Array:
    """Widths down to the distance of the nearest other point, about a factor of two apart."""
    narrowest = jnp.minimum(0.8 * least_positive(distances, widest), widest / 2)
    steps = np.linspace(0, 1, max(3, points.bit_length() - 2))
    return widest * jnp.exp(jnp.log(narrowest / widest) * steps)
