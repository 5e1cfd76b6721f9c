"""Steps from one level to another."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.core.curve import Known
from jaxreg.core.numerics import namespace, special_functions
from jaxreg.models.curve import Params, as_array, logarithm
from jaxreg.models.sample import Sample, extent, least_positive
from jaxreg.models.separable import Candidates, Separable
from jaxreg.models.trees import where


class Sigmoid(Separable):
    linear = ("bottom", "top")

    @abstractmethod
    def logit(self, params: Params, x: Any) -> Any:
        """The log odds of the way from `bottom` to `top`."""

    def __call__(self, params: Params, x: Any) -> Any:
        logit = self.logit(params, as_array(self, params, x))
        rise = params["top"] - params["bottom"]
        return params["bottom"] + rise * special_functions(logit).expit(logit)

    def columns(self, shape: Params, x: Array, known: Known) -> dict[str, Array]:
        step = 1 / (1 + jnp.exp(-self.logit(shape, x)))
        if _is_sided(known):
            return {"bottom": 1 - step, "top": step}
        return {"level": jnp.ones_like(x), "rise": step}

    def assemble(self, found: Params, x: Array) -> Params:
        if "rise" not in found:
            return found
        return found | {"bottom": found["level"], "top": found["level"] + found["rise"]}

    def _mirrored(self, params: Params, steepness: str, condition: Any) -> Params:
        """The same curve with its levels exchanged, where `condition` holds."""
        other = {"bottom": params["top"], "top": params["bottom"], steepness: -params[steepness]}
        return where(condition, params | other, {name: params[name] for name in self.names})


@dataclass(frozen=True)
class Logistic(Sigmoid):
    """`bottom + (top - bottom) / (1 + exp(-(x - center) / width))`, with a positive `width`."""

    names = ("bottom", "top", "center", "width")
    ordered_by = "center"

    def logit(self, params: Params, x: Any) -> Any:
        return (x - params["center"]) / params["width"]

    def canonical(self, params: Params) -> Params:
        return self._mirrored(params, "width", params["width"] < 0)

    def candidates(self, sample: Sample, known: Known) -> Iterator[Candidates]:
        center, width = _steps(*extent(sample.x), {**sample.bounds, **known})
        yield {"center": center, "width": width}


@dataclass(frozen=True)
class Hill(Sigmoid):
    """`bottom + (top - bottom) / (1 + (ec50 / x)**slope)`, for doses of zero or more.

    `top >= bottom`, so inhibition has a negative slope.
    """

    names = ("bottom", "top", "ec50", "slope")
    ordered_by = "ec50"

    def faults(self, x: Any) -> Iterator[tuple[Any, str]]:
        yield x < 0, "x must be doses of zero or more for Hill. For their logarithms, use Logistic."

    def logit(self, params: Params, x: Any) -> Any:
        return params["slope"] * (logarithm(x) - namespace(x).log(params["ec50"]))

    def canonical(self, params: Params) -> Params:
        return self._mirrored(params, "slope", params["top"] < params["bottom"])

    def candidates(self, sample: Sample, known: Known) -> Iterator[Candidates]:
        high = jnp.where(sample.x.max() > 0, sample.x.max(), 1)
        low = least_positive(sample.x, high)
        center, width = _steps(
            jnp.log(low), jnp.maximum(jnp.log(high / low), 0.01), {**sample.bounds, **known}
        )
        yield {"ec50": jnp.exp(center), "slope": 1 / width}

    @property
    def log_scaled(self) -> tuple[str, ...]:
        return ("ec50",)


def _is_sided(given: Known) -> bool:
    """Whether a value or a bound tells a curve from its mirror image."""
    return not given.keys().isdisjoint(("bottom", "top", "width", "slope"))


def _steps(low: Array, span: Array, known: Known) -> tuple[Array, Array]:
    """Centres and widths, the narrower ones closer together."""
    counts = (3, 7, 15)
    centers = np.concatenate([np.linspace(0, 1, count + 1) for count in counts])
    widths = np.concatenate([np.full(count + 1, 0.5 / count) for count in counts])
    if _is_sided(known):
        centers, widths = np.tile(centers, 2), np.concatenate([widths, -widths])
    return low + span * centers, span * widths
