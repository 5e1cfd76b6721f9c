"""A sine wave, whose frequency is read from a periodogram."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.core.curve import Bounds, Known
from jaxreg.core.numerics import inverse_or_zero, namespace
from jaxreg.models.curve import Params, as_array, clipped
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

    def best_for(self, sample: Sample, known: Known) -> Params:
        free = super().best_for(sample, {name: known[name] for name in known if name != "phase"})
        if "phase" not in known:
            return _turned_into(sample.bounds, free)
        # A given phase is met by the nearest frequency that keeps the wave in step with the data.
        (low, span), lag = extent(sample.x), free["phase"] - known["phase"]
        middle, sign = low + span / 2, jnp.sign(known.get("amplitude", jnp.cos(lag)))
        lag = _wrapped(lag + jnp.where(sign < 0, math.pi, 0))
        shift = jnp.where(abs(middle) > span / 4, lag / (math.tau * middle), 0)
        moved = {"amplitude": sign * free["amplitude"], "frequency": free["frequency"] + shift}
        return free | moved | dict(known)

    def candidates(self, sample: Sample, known: Known) -> Iterator[Candidates]:
        if "frequency" in known:
            yield {"frequency": known["frequency"]}
            return
        cycles, power = _summits(*_periodogram(sample))
        span, is_sparse = extent(sample.x)[1], len(sample.y) <= 32
        # Where x is sparse or in bursts, a rival may stand higher than the true peak, until both
        # are measured without bins.
        rivals, wanted = [], clipped(cycles / span, "frequency", sample.bounds)
        power = jnp.where(abs(wanted * span - cycles) < 0.25, power, -1)
        for _ in range(4 if is_sparse else 3):
            best = power.argmax()
            rivals.append(cycles[best] / span)
            power = jnp.where(np.arange(len(power)) == best, -1, power)
        if "frequency" in sample.bounds:  # which may lie beyond the periodogram
            low, high = sample.bounds["frequency"]
            even = low + (high - low) * np.linspace(0, 1, 30)
            yield {"frequency": jnp.where(jnp.isfinite(even), even, rivals[0])}
        if is_sparse:
            yield from (_around(frequency, 0.2 / span) for frequency in rivals)
        else:
            yield {"frequency": jnp.stack(rivals)}

    def columns(self, shape: Params, x: Array, known: Known) -> dict[str, Array]:
        angle = math.tau * shape["frequency"] * (x - x.min())
        return {"sine": jnp.sin(angle), "cosine": jnp.cos(angle), "offset": jnp.ones_like(x)}

    def assemble(self, found: Params, x: Array) -> Params:
        phase = jnp.arctan2(found["cosine"], found["sine"])
        phase = _wrapped(phase - math.tau * found["frequency"] * x.min())
        return found | {"amplitude": jnp.hypot(found["sine"], found["cosine"]), "phase": phase}


def _turned_into(bounds: Bounds, params: Params) -> Params:
    """The same wave, in the form that is nearest to the bounds on its phase and amplitude."""
    if bounds.keys().isdisjoint(("phase", "amplitude")):
        return params
    low, high = bounds.get("phase", (-np.inf, np.inf))
    middle = jnp.clip(0, low + math.pi, high - math.pi)
    middle = jnp.where(high - low < math.tau, (low + high) / 2, middle)

    def form(sign: int) -> tuple[Params, Array]:
        phase = middle + _wrapped(params["phase"] + math.pi * (sign < 0) - middle)
        amplitude = sign * params["amplitude"]
        lost = abs(clipped(amplitude, "amplitude", bounds) - amplitude)
        lost += abs(amplitude * (clipped(phase, "phase", bounds) - phase))
        return params | {"amplitude": amplitude, "phase": phase}, lost

    (plain, lost), (inverted, other) = form(1), form(-1)
    return where(other < lost / 4, inverted, plain)


def _around(frequency: Array, step: Array) -> Ladder:
    return Ladder(3, lambda place: {"frequency": frequency + step * (place - 1)})


def _wrapped(phase: Any) -> Any:
    return (phase + math.pi) % math.tau - math.pi


def _periodogram(sample: Sample) -> tuple[np.ndarray, Array]:
    """Cycles over the span of x, and what a sine and an offset explain at each.

    That is least squares on x rounded to bins, with every sum taken from one of two transforms.
    """
    points = len(sample.y)
    steps = 4  # for each cycle
    bins = _fast_length(max(3 * points, 128))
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
    signal, once = signal[1 : count + 1], window[1 : count + 1]
    twice = window[2 : 2 * count + 1 : 2]
    total, skew = 1 - _square(once), twice - once * once
    determinant = total**2 - _square(skew)
    power = (total * _square(signal) - (jnp.conj(skew) * signal * signal).real) / determinant
    # Evenly spaced x repeats in the window at its own rate, and beyond half of that are aliases.
    occupied = (masses > 0).sum()
    clear = 0.85 * float(np.sinc(points / bins)) ** 2  # allowing for what binning blurs
    repeats = (_square(twice) > clear) & (4 * cycles > occupied)
    limit = jnp.where(
        repeats.any(), jnp.where(repeats, cycles, jnp.inf).min() + 0.5 / steps, occupied
    )
    return cycles, jnp.where((determinant > 1e-5) & (cycles <= limit), power, 0)


def _summits(cycles: np.ndarray, power: Array) -> tuple[Array, Array]:
    """The places and heights of the peaks, between the steps; elsewhere the height is -1."""
    left, right = jnp.pad(power[:-1], (1, 0)), jnp.pad(power[1:], (0, 1))
    is_summit = (power > left) & (power >= right)
    shift = (right - left) / (2 * (2 * power - left - right))
    shift = jnp.where(is_summit & (left > 0) & (right > 0), shift, 0)
    heights = jnp.where(is_summit, power + shift * (right - left) / 4, -1)
    return cycles + shift * float(cycles[0]), heights


def _fast_length(least: int) -> int:
    """The next length that a transform handles quickly."""
    return min(odd << (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5))


def _square(value: Array) -> Array:
    return value.real**2 + value.imag**2
