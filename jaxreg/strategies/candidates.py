"""Starts drawn at random from the magnitudes of a dataset.

Arrays are (datasets, draws, parameters). All datasets share the random numbers, so that none
depends on its neighbours.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.strategies.magnitudes import Magnitudes


class Space(NamedTuple):
    """What is known of each dataset's parameters before any fit."""

    magnitudes: Magnitudes
    init: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


def draws(space: Space, count: int, rng: np.random.Generator, *, is_tame: bool) -> np.ndarray:
    """Fresh candidates. Tame ones keep init's signs and stay small, for a solver's sake."""
    init, lower, upper = (array[:, None] for array in space[1:])
    known: Any = Magnitudes(*(array[:, None] for array in space.magnitudes))
    shape = count, init.shape[-1]

    def uniform(low: float = 0, high: float = 1) -> np.ndarray:
        return rng.uniform(low, high, shape)

    def within(ends: np.ndarray) -> np.ndarray:
        return ends[..., 0] + uniform(-0.05, 1.05) * (ends[..., 1] - ends[..., 0])

    # With many parameters, one long shot each would spoil every candidate. So only some are bold.
    is_bold = rng.random((count, 1)) < 0.5

    def dares(chance: float) -> np.ndarray:
        return is_bold & (uniform() < chance)

    sign = np.where(init < 0, -1, 1) * np.where(dares(0 if is_tame else 0.35), -1, 1)

    # Where the program tells nothing, or misleads: init, or powers of x and y.
    x = space.magnitudes.x[:, rng.integers(max(known.x.shape[2] - 1, 1), size=shape)]
    log = np.where(uniform() < 0.5, x[..., 0], x[..., 1]) * rng.choice([-2, -1, -1, 0, 0, 1], shape)
    log = log + known.y[..., :1] * rng.choice([-1, 0, 0, 0, 0, 1], shape) + uniform(-3, 3)
    blind = np.where(
        uniform() < 0.3, np.where(init, abs(init), 1) * 10 ** uniform(-2, 2), np.exp(log)
    )
    blind = np.where(uniform() < 0.15, within(x[..., 3:]), sign * blind)
    if is_tame:
        most = tame_size(space)[:, None]
        blind = sign * np.where(abs(blind) < most, abs(blind), most * 10 ** uniform(-3, 0))
        is_rate = uniform() < np.where(is_bold, 0.3, 0.8)
        blind = np.where(is_rate, sign * np.exp(uniform(-1, 4) - x[..., 1]), blind)

    extent, span, finest = np.moveaxis(known.sizes, -1, 0)
    log = np.where(dares(0.3), extent, span + uniform(0.1, 0.8) * (finest - span))
    log = log + rng.normal(size=shape) * np.where(dares(0.5), 2.5, 0.5)
    told = np.where(known.is_logarithm, log, sign * np.exp(log))
    is_placed = ~np.isnan(known.places[..., 0]) & ~known.is_logarithm
    told = np.where(is_placed & ~dares(0.6), within(known.places), told)
    # Every frequency has an optimum of its own, so they are drawn evenly up to Nyquist's.
    turns = np.log(np.pi * known.n_obs[..., None]) + np.log(uniform()) * rng.choice([1, 2], shape)
    is_wave = (known.waves != 0) & ~is_placed
    is_phase = abs(finest - span) < 0.5  # it owes its size to no data
    wave = span + np.where(is_phase, np.log(uniform(0, 2 * np.pi)), known.waves * turns)
    wave = np.where(known.is_logarithm, wave, sign * np.exp(wave))
    told = np.where(is_wave & ~dares(0.3), wave, told)
    values = np.where(np.isnan(told) | dares(0.2) & ~is_wave, blind, told)

    is_outside = ~((lower <= values) & (values <= upper))
    is_boxed, share = np.isfinite(upper - lower), uniform()
    by_decades = (lower * upper > 0) & (uniform() < 0.5)
    boxed = np.where(by_decades, lower * (upper / lower) ** share, lower + share * (upper - lower))
    beside = np.where(np.isfinite(lower), lower + abs(values), upper - abs(values))
    values = np.where(is_outside, beside, values)
    return np.where(is_boxed & (is_outside | (uniform() < 0.25)), boxed, values)


def tame_size(space: Space) -> np.ndarray:
    """The most that a rate may be without making an equation stiffer than init does."""
    spans = space.magnitudes.x[:, :-1, 1] if space.magnitudes.x.shape[1] > 1 else np.zeros((1, 1))
    return np.maximum(10 * abs(space.init), 100 * np.exp(-spans.max(1, keepdims=True)))


def mutants(
    parents: np.ndarray, fresh: np.ndarray, terms: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Optima with a term or two drawn again. Each row of `terms` marks a term's parameters."""
    count, size = fresh.shape[1:]
    first, second = rng.choice(terms, (2, count))
    changes = first | second & (rng.random((count, 1)) < 0.3)
    changes &= rng.random((count, size)) < 0.85
    nudge = rng.normal(size=(count, size)) * 10 ** rng.uniform(-1.5, 0.3, (count, size))
    values = np.where(rng.random((count, size)) < 0.25, parents * (1 + nudge), fresh)
    return np.where(changes, values, parents)
