"""A sine wave, whose frequency is read from a periodogram."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.core.numerics import inverse_or_zero, namespace
from jaxreg.models.curve import Known, Params, as_array
from jaxreg.models.sample import Sample, extent
from jaxreg.models.separable import Candidates, Ladder, Separable
from jaxreg.models.trees import where


@dataclass(frozen=True)
class Sine(Separable):
    """`amplitude * sin(2π * frequency * x + phase) + offset`, with the phase from -π to π."""

    names = ("amplitude", "frequency", "phase", "offset")
    linear = ("amplitude", "offset")
    ordered_by = "frequency"

    def __call__(self, params: Params, x: Any) -> Any:
        angle = math.tau * params["frequency"] * as_array(self, params, x) + params["phase"]
        return params["amplitude"] * namespace(angle).sin(angle) + params["offset"]

    def canonical(self, params: Params) -> Params:
        p = {name: params[name] for name in self.names}
        mirrored = {"frequency": -p["frequency"], "phase": math.pi - p["phase"]}
        p = where(p["frequency"] < 0, p | mirrored, p)
        inverted = {"amplitude": -p["amplitude"], "phase": p["phase"] - math.pi}
        p = where(p["amplitude"] < 0, p | inverted, p)
        return where(abs(p["phase"]) > math.pi, p | {"phase": _wrapped(p["phase"])}, p)

    def candidates(self, sample: Sample, known: Known) -> Iterator[Candidates]:
        if "frequency" in known:
            yield {"frequency": known["frequency"]}
            return
        cycles, power = _periodogram(sample)
        span = extent(sample.x)[1]
        # Among few points a rival can stand higher on the coarse periodogram than the true peak.
        for _ in range(3 if len(sample.y) <= 32 else 1):
            best = jnp.asarray(cycles, power.dtype)[power.argmax()]
            yield Ladder(3, functools.partial(_around, best, span))
            power = jnp.where(abs(cycles - best) < 0.6, -1, power)

    def columns(self, shape: Params, x: Array, known: Known) -> dict[str, Array]:
        angle = math.tau * shape["frequency"] * (x - x.min())
        if "phase" in known:
            waves = {"amplitude": jnp.sin(math.tau * shape["frequency"] * x + known["phase"])}
        else:
            waves = {"sine": jnp.sin(angle), "cosine": jnp.cos(angle)}
        return waves | {"offset": jnp.ones_like(x)}

    def assemble(self, found: Params, x: Array) -> Params:
        if "amplitude" in found:
            return found | {"phase": 0.0}
        phase = jnp.arctan2(found["cosine"], found["sine"])
        phase = _wrapped(phase - math.tau * found["frequency"] * x.min())
        return found | {"amplitude": jnp.hypot(found["sine"], found["cosine"]), "phase": phase}


def _around(cycles: Array, span: Array, place: Array) -> Params:
    return {"frequency": (cycles + 0.2 * (place - 1)) / span}


def _wrapped(phase: Any) -> Any:
    return (phase + math.pi) % math.tau - math.pi


def _periodogram(sample: Sample) -> tuple[np.ndarray, Array]:
    """Cycles over the span of x, and what a sine and an offset explain at each.

    That is least squares on x rounded to bins, with every sum taken from one of two transforms.
    """
    points = len(sample.y)
    steps = 4  # for each cycle
    bins = 2 ** (max(3 * points, 128) - 1).bit_length()
    low, span = extent(sample.x)
    at = jnp.round((sample.x - low) / span * bins).astype(int)
    weights = sample.weights * inverse_or_zero(sample.weights.sum())
    y = sample.y - sample.y @ weights

    def binned(values: Array) -> Array:
        return jnp.zeros(bins + 1, y.dtype).at[at].add(values, mode="promise_in_bounds")

    count = steps * max(2 * points // 3, 2)
    cycles = np.arange(1, count + 1) / steps
    masses = binned(weights)
    signal, window = (jnp.fft.rfft(own, steps * bins) for own in (binned(weights * y), masses))
    signal, once, twice = (
        signal[1 : count + 1],
        window[1 : count + 1],
        window[2 : 2 * count + 1 : 2],
    )
    total, skew = 1 - _square(once), twice - once * once
    determinant = total**2 - _square(skew)
    power = (total * _square(signal) - (jnp.conj(skew) * signal * signal).real) / determinant
    # Evenly spaced x repeats in the window at its own rate, and beyond half of that are aliases.
    occupied = (masses > 0).sum()
    repeats = (_square(twice) > 0.6) & (4 * cycles > occupied)
    limit = jnp.where(repeats, cycles + 0.5 / steps, jnp.inf).min()
    limit = jnp.where(repeats.any(), limit, 0.6 * occupied)
    return cycles, jnp.where((cycles <= limit) & (determinant > 1e-5), power, -1)


def _square(value: Array) -> Array:
    return value.real**2 + value.imag**2
