"""Decay, growth and saturation: curves in which one number shapes each term."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.core.curve import Bounds, Known
from jaxreg.core.numerics import namespace
from jaxreg.models.curve import Params, as_array, logarithm
from jaxreg.models.linear import check_count
from jaxreg.models.sample import Sample, extent, least_positive
from jaxreg.models.separable import Candidates, Ladder, Separable
from jaxreg.models.trees import contenders, in_order, stacked

_MOST_COMBINATIONS = 4096
_FARTHEST = 300  # spans of x from zero, beyond which only a straight line has an amplitude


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

    def faults(self, x: Any) -> Iterator[tuple[Any, str]]:
        low, high = (end.reduce(np.atleast_1d(x), -1) for end in (np.fmin, np.fmax))
        complaint = (
            "x is too far from 0 for Exponential, whose amplitude is its value there and would "
            "overflow. Subtract the first value from x."
        )
        yield (high > low) & (abs(1.0 * low) > _FARTHEST * (1.0 * high - low)), complaint

    def template(self) -> Params:
        return self._joined([{"amplitude": 0.0, "rate": 0.0}] * self.terms, 0.0)

    def canonical(self, params: Params) -> Params:
        terms = in_order(self._split(params), lambda term: -term["rate"])
        return self._joined(terms, params["offset"])

    def rank(self, params: Params) -> Any:
        return -self._split(params)[0]["rate"]

    def start_given(self, x: Any, y: Array, weights: Array, known: Known, bounds: Bounds) -> Any:
        if self.terms == 1:
            return super().start_given(x, y, weights, known, bounds)
        sample = self.sample(x, y, weights)._replace(bounds=bounds)
        groups = self.candidates(sample, known)
        starts = [self._params(self._winner(own, sample, known), sample, known) for own in groups]
        misfits = [sample.misfit(self(own, sample.x)) for own in starts]
        # Where one term nearly does, the only optimum may be next to it.
        single = Exponential().best_for(sample, {n: known[n] for n in known if n == "offset"})
        starts.append(self._spread(single, sample.x))
        misfits.append(sample.misfit(Exponential()(single, sample.x)))
        return contenders(stacked(starts), jnp.stack(misfits), ratio=1.2 + 16 / y.size, most=4)

    def _spread(self, single: Params, x: Array) -> Params:
        """One term as several of equal size, with rates on either side of its own."""
        rate, found = single["rate"], {"offset": single["offset"]}
        size = single["amplitude"] * jnp.exp(-rate * _edge(rate, x)) / self.terms
        for name, factor in zip(self._rates, np.geomspace(1.6, 0.6, self.terms), strict=True):
            found |= {name: rate * float(factor), f"size of {name}": size}
        return self.assemble(found, x)

    def candidates(self, sample: Sample, known: Known) -> Iterator[Candidates]:
        if self.terms == 1:
            yield _ladder(sample.x, 5, 7, lambda rate: {"rate": rate})
            return
        low, span = extent(sample.x)
        count = max(self.terms, min(20, int(_MOST_COMBINATIONS ** (1 / self.terms))))
        fastest = jnp.maximum(1 / least_positive(sample.x - low, span), 8 / span)
        fastest, steepest = _representable(fastest, low), _representable(12 / span, low + span)
        decays = jnp.geomspace(jnp.minimum(0.4 / span, fastest / 20), fastest, count)
        growths = -steepest * np.geomspace(1 / 30, 1, 5)
        # No fit crosses from decay to growth, since the amplitude is infinite between them.
        either = jnp.concatenate([decays, growths])
        # The extremes often fit the noise and run off, though there is an optimum between them.
        middling = decays[np.clip(np.arange(count), count // 4, count - 1 - count // 4)]
        for rates in (
            [decays] * self.terms,
            [middling] * self.terms,
            [either, *[decays] * (self.terms - 2), growths],
        ):
            # Each term's rates lie along an axis of their own, so that all combinations are tried.
            yield dict(zip(self._rates, jnp.ix_(*rates), strict=True))

    def columns(self, shape: Params, x: Array, known: Known) -> dict[str, Array]:
        sizes = {f"size of {n}": jnp.exp(shape[n] * (_edge(shape[n], x) - x)) for n in self._rates}
        return sizes | {"offset": jnp.ones_like(x)}

    def limits(self, shape: Params, sample: Sample) -> Bounds:
        limits = dict(sample.bounds)
        for name in self._rates:
            if sides := limits.get(name.replace("rate", "amplitude")):
                factor = jnp.exp(-shape[name] * _edge(shape[name], sample.x))
                limits[f"size of {name}"] = sides[0] * factor, sides[1] * factor
        return limits

    def assemble(self, found: Params, x: Array) -> Params:
        pairs = [(found[f"size of {name}"], found[name]) for name in self._rates]
        terms = [{"amplitude": a * jnp.exp(k * _edge(k, x)), "rate": k} for a, k in pairs]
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
        logs = jnp.maximum(logarithm(abs(sample.x)), _log_ends(sample.x)[0])
        yield _ladder(logs, 6, 6, lambda rate: {"exponent": -rate})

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
        sign, step = jnp.where(sample.x.max() > 0, 1, -1), (high - low + 5) / 7
        yield Ladder(8, lambda place: {"km": sign * jnp.exp(low - 2 + step * place)})

    def columns(self, shape: Params, x: Array, known: Known) -> dict[str, Array]:
        return {"vmax": x / (shape["km"] + x)}


def _ladder(x: Array, growths: int, decays: int, shape: Callable[[Array], Params]) -> Ladder:
    """Rates in even steps near zero and in proportion far from it, until one point is left."""
    low, span = extent(x)
    unit = 0.4 / span
    growths, decays = (count + max(len(x).bit_length() - 8, 0) for count in (growths, decays))

    def step(distances: Array, edge: Array, count: int) -> Array:
        fastest = _representable(3 / least_positive(distances, span), edge)
        return jnp.arcsinh(fastest / unit) / (count - 0.5)

    down, up = step(x.max() - x, x.max(), growths), step(x - low, low, decays)

    def shapes_at(place: Array) -> Params:
        place += 0.5 - growths
        return shape(unit * jnp.sinh(place * jnp.where(place < 0, down, up)))

    return Ladder(growths + decays, shapes_at)


def _edge(rate: Array, x: Array) -> Array:
    """Where a decay is largest. Measured from there, its column cannot overflow."""
    return jnp.where(rate > 0, x.min(), x.max())


def _representable(rate: Array, edge: Array) -> Array:
    """No faster than leaves the amplitude, the value at zero, a square that does not overflow."""
    return jnp.minimum(rate, 0.45 * math.log(jnp.finfo(rate.dtype).max) / abs(edge))


def _log_ends(x: Array) -> Array:
    """The logarithms of the least and the largest size of `x`, zero aside."""
    high = jnp.where(abs(x).max() > 0, abs(x).max(), 1)
    return jnp.log(jnp.stack([least_positive(abs(x), high), high]))
