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

    sign = np.where(init < 0, -1, 1) * np.where(uniform() < (0 if is_tame else 0.25), -1, 1)

    # Where the program tells nothing, or misleads: init, or powers of x and y.
    x = space.magnitudes.x[:, rng.integers(max(known.x.shape[2] - 1, 1), size=shape)]
    log = np.where(uniform() < 0.5, x[..., 0], x[..., 1]) * rng.choice([-2, -1, -1, 0, 0, 1], shape)
    log = log + known.y[..., :1] * rng.choice([-1, 0, 0, 0, 0, 1], shape) + uniform(-3, 3)
    blind = np.where(
        uniform() < 0.3, np.where(init, abs(init), 1) * 10 ** uniform(-2, 2), np.exp(log)
    )
    blind = np.where(uniform() < 0.15, within(x[..., 3:]), sign * blind)
    if is_tame:
        most = np.maximum(10 * abs(init), 100 * np.exp(-x[..., 1]))
        blind = sign * np.where(abs(blind) < most, abs(blind), most * 10 ** uniform(-3, 0))

    extent, span, finest = np.moveaxis(known.sizes, -1, 0)
    log = np.where(uniform() < 0.2, extent, span + uniform(0, 0.8) * (finest - span))
    log = log + rng.normal(size=shape) * rng.choice([0.7, 1, 2.5], shape)
    told = np.where(known.is_logarithm, log, sign * np.exp(log))
    is_placed = ~np.isnan(known.places[..., 0]) & ~known.is_logarithm
    told = np.where(is_placed & (uniform() < 0.7), within(known.places), told)
    # Every frequency has an optimum of its own, so they are drawn evenly up to Nyquist's.
    turns = np.log(np.pi * known.n_obs[..., None]) + np.log(uniform()) * rng.choice([1, 2], shape)
    wave = span + known.waves * turns
    is_wave = is_frequency(known)
    wave = np.where(known.is_logarithm, wave, sign * np.exp(wave))
    told = np.where(is_wave & (uniform() < 0.85), wave, told)
    values = np.where(np.isnan(told) | (uniform() < 0.12) & ~is_wave, blind, told)

    is_outside = ~((lower <= values) & (values <= upper))
    is_boxed, share = np.isfinite(upper - lower), uniform()
    by_decades = (lower * upper > 0) & (uniform() < 0.5)
    boxed = np.where(by_decades, lower * (upper / lower) ** share, lower + share * (upper - lower))
    beside = np.where(np.isfinite(lower), lower + abs(values), upper - abs(values))
    values = np.where(is_outside, beside, values)
    return np.where(is_boxed & (is_outside | (uniform() < 0.25)), boxed, values)


def is_frequency(known: Magnitudes) -> np.ndarray:
    """Frequencies and periods. A phase is inside a sine too, but owes its size to no data."""
    return (known.waves != 0) & (abs(known.sizes[..., 2] - known.sizes[..., 1]) > 0.5)


def mutants(
    parents: np.ndarray, fresh: np.ndarray, is_open: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Optima with a few of the open parameters drawn again, which moves one term of a sum."""
    count, size = fresh.shape[1:]
    chosen = parents[:, np.minimum(rng.geometric(0.4, count), parents.shape[1]) - 1]
    opened = max(is_open.sum(), 1)
    distance = np.cumsum(is_open) - 1 - rng.integers(opened, size=(count, 1))
    # The parameters of a term are usually neighbours, but not if each kind has its own array.
    is_neighbour = (distance >= 0) & (distance < rng.integers(1, 4, (count, 1)))
    is_any = (distance == 0) | (rng.random((count, size)) < 1.5 / opened)
    changes = np.where(rng.random((count, 1)) < 0.5, is_neighbour, is_any) & is_open
    nudge = rng.normal(size=(count, size)) * 10 ** rng.uniform(-1.5, 0.3, (count, size))
    values = np.where(rng.random((count, size)) < 0.25, chosen * (1 + nudge), fresh)
    return np.where(changes, values, chosen)
