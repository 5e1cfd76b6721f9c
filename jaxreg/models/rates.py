"""Decay, growth and saturation: curves in which one number shapes each term."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.core.numerics import namespace
from jaxreg.models.curve import Known, Params, as_array, in_order, logarithm
from jaxreg.models.linear import check_count
from jaxreg.models.sample import Sample, extent, least_positive
from jaxreg.models.separable import Candidates, Separable

_MOST_COMBINATIONS = 4096


@dataclass(frozen=True)
class Exponential(Separable):
    """`sum(amplitude * exp(-rate * x)) + offset`. A negative rate is growth.

    With several terms, `amplitude` and `rate` are arrays, in order of falling rate.
    """

    terms: int = 1

    names = ("amplitude", "rate", "offset")
    linear = ("amplitude", "offset")

    def __post_init__(self) -> None:
        check_count(self.terms, "terms", least=1)

    def __call__(self, params: Params, x: Any) -> Any:
        x = as_array(self, params, x)
        terms = (t["amplitude"] * namespace(x).exp(-t["rate"] * x) for t in self._split(params))
        return sum(terms, params["offset"])

    def template(self) -> Params:
        return self._joined([{"amplitude": 0.0, "rate": 0.0}] * self.terms, 0.0)

    def canonical(self, params: Params) -> Params:
        terms = in_order(self._split(params), lambda term: -term["rate"])
        return self._joined(terms, params["offset"])

    def rank(self, params: Params) -> Any:
        return -self._split(params)[0]["rate"]

    def candidates(self, sample: Sample, known: Known) -> Iterator[Candidates]:
        low, span = extent(sample.x)
        fastest = 2 * span / least_positive(sample.x - low, span)
        if self.terms == 1:
            rates = _either_sign(5, 8, jnp.maximum(fastest, 250))
        else:
            count = max(self.terms + 1, min(20, int(_MOST_COMBINATIONS ** (1 / self.terms))))
            rates = _either_sign(count // 4, count - count // 4, fastest)
        rates = _representable(rates / span, low, low + span)
        # Each term's rates lie along an axis of their own, so that all combinations are tried.
        grids = jnp.ix_(*[rates] * self.terms)
        yield Candidates(dict(zip(self._rates, grids, strict=True)), is_ladder=self.terms == 1)

    def columns(self, shape: Params, x: Array, known: Known) -> dict[str, Array]:
        sizes = {f"size of {n}": jnp.exp(shape[n] * (_edge(shape[n], x) - x)) for n in self._rates}
        return sizes | {"offset": jnp.ones_like(x)}

    def assemble(self, found: Params, x: Array) -> Params:
        terms = [
            {"amplitude": found[f"size of {n}"] * jnp.exp(rate * _edge(rate, x)), "rate": rate}
            for n in self._rates
            for rate in [found[n]]
        ]
        return self._joined(terms, found["offset"])

    @property
    def _rates(self) -> list[str]:
        return [f"rate[{i}]" for i in range(self.terms)] if self.terms > 1 else ["rate"]

    def _split(self, params: Params) -> list[Params]:
        if self.terms == 1:
            return [{name: params[name] for name in self.names[:2]}]
        if any(np.shape(params[name])[:1] != (self.terms,) for name in self.names[:2]):
            raise ValueError(f"amplitude and rate must each have {self.terms} entries for {self}.")
        return [{name: params[name][i] for name in self.names[:2]} for i in range(self.terms)]

    def _joined(self, terms: list[Params], offset: Any) -> Params:
        arrays = {name: [term[name] for term in terms] for name in self.names[:2]}
        return {
            name: namespace(*values).stack(values) if self.terms > 1 else values[0]
            for name, values in arrays.items()
        } | {"offset": offset}


@dataclass(frozen=True)
class PowerLaw(Separable):
    """`amplitude * x**exponent`."""

    names = ("amplitude", "exponent")
    linear = ("amplitude",)
    ordered_by = "exponent"

    def __call__(self, params: Params, x: Any) -> Any:
        x = as_array(self, params, x)
        xp, parity = namespace(x), params["exponent"] % 2
        # The exponential vectorizes, where the power would call the C library for each entry.
        size = xp.exp(params["exponent"] * logarithm(abs(x)))
        sign = xp.where(parity == 0, 1.0, xp.where(parity == 1, -1.0, math.nan))
        return params["amplitude"] * size * xp.where(x < 0, sign, 1)

    def candidates(self, sample: Sample, known: Known) -> Iterator[Candidates]:
        low, high = _log_ends(sample.x)
        exponents = _either_sign(7, 7, 100) / jnp.maximum(high - low, 0.001)
        yield Candidates({"exponent": -_representable(-exponents, low, high)}, is_ladder=True)

    def columns(self, shape: Params, x: Array, known: Known) -> dict[str, Array]:
        logs = logarithm(abs(x)) - _edge(-shape["exponent"], _log_ends(x))
        return {"size": jnp.exp(shape["exponent"] * logs)}

    def assemble(self, found: Params, x: Array) -> Params:
        edge = _edge(-found["exponent"], _log_ends(x))
        return found | {"amplitude": found["size"] * jnp.exp(-found["exponent"] * edge)}


@dataclass(frozen=True)
class MichaelisMenten(Separable):
    """`vmax * x / (km + x)`."""

    names = ("vmax", "km")
    linear = ("vmax",)
    ordered_by = "km"

    def __call__(self, params: Params, x: Any) -> Any:
        x = as_array(self, params, x)
        return params["vmax"] * (x / (params["km"] + x))

    def candidates(self, sample: Sample, known: Known) -> Iterator[Candidates]:
        low, high = _log_ends(sample.x)
        km = jnp.exp(jnp.linspace(low - 2, high + 3, 10))
        yield Candidates({"km": jnp.where(sample.x.max() > 0, km, -km)}, is_ladder=True)

    def columns(self, shape: Params, x: Array, known: Known) -> dict[str, Array]:
        return {"vmax": x / (shape["km"] + x)}


def _either_sign(below: int, above: int, largest: Any) -> Array:
    """Steps that are even near zero, which they straddle, and in proportion far from it."""
    steps = (np.arange(-below, above) + 0.5) / (above - 0.5)
    return 0.3 * jnp.sinh(steps * jnp.arcsinh(largest / 0.3))


def _edge(rate: Array, x: Array) -> Array:
    """Where a decay is largest. Measured from there, its column cannot overflow."""
    return jnp.where(rate > 0, x.min(), x.max())


def _representable(rates: Array, low: Array, high: Array) -> Array:
    """Rates at which the amplitude, the value at zero, has a square that does not overflow."""
    most = 0.45 * math.log(jnp.finfo(rates.dtype).max)
    return jnp.clip(rates, -most / abs(high), most / abs(low))


def _log_ends(x: Array) -> Array:
    """The logarithms of the least and the largest size of `x`, zero aside."""
    high = jnp.where(abs(x).max() > 0, abs(x).max(), 1)
    return jnp.log(jnp.stack([least_positive(abs(x), high), high]))
