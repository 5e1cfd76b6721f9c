"""What must hold for any data, on seeded random problems."""

import numpy as np
import pytest

import jaxreg
from jaxreg import each
from jaxreg.losses import Poisson, SquaredError
from tests.curves import DECAY, T, close, decay, decays, flat

pytestmark = [pytest.mark.core, pytest.mark.parametrize("seed", range(5))]


def same(fit, other, units=1.0):
    close(flat(fit.params) / units, flat(other.params), 1e-6)
    close(flat(fit.stderr) / units, flat(other.stderr), 1e-6)


@pytest.mark.parametrize("bounds", [None, {"k": (0, 0.8)}], ids=["free", "bounded"])
def test_units_do_not_matter(solve, seed, bounds):
    of_t, of_y = 10 ** np.random.default_rng(seed).uniform(-30, 30, 2)
    units, y = np.array([of_y, 1 / of_t, of_y]), decays(seed=seed)
    init = dict(zip(DECAY, flat(DECAY) * units, strict=True))
    scaled = solve(decay, T * of_t, y * of_y, init, bounds=bounds and {"k": (0, 0.8 / of_t)})
    same(scaled, solve(decay, T, y, DECAY, bounds=bounds), units)


def test_the_order_of_rows_does_not_matter(solve, seed):
    order, y = np.random.default_rng(seed).permutation(24), decays(seed=seed)
    same(solve(decay, T[order], y[order], DECAY), solve(decay, T, y, DECAY))


def test_a_missing_row_does_not_matter(solve, seed):
    at, y = np.random.default_rng(seed).integers(23), decays(seed=seed)[1:]
    gapped = solve(decay, np.insert(T[1:], at, -1e6), np.insert(y, at, np.nan), DECAY)
    same(gapped, solve(decay, T[1:], y, DECAY))


def test_neighbours_do_not_matter(seed):
    rng = np.random.default_rng(seed)
    y, order = decays((3000,), seed), rng.permutation(3000)
    y[::100] = rng.normal(size=(30, 24))
    fits, shuffled = (jaxreg.fit_batch(decay, T, own, DECAY) for own in (y, y[order]))
    assert (fits.status[order] == shuffled.status).all()
    same(shuffled, fits[order])


@pytest.mark.parametrize("loss", [SquaredError(), Poisson()], ids=str)
def test_a_batch_agrees_with_single_fits(seed, loss):
    rng = np.random.default_rng(seed)
    y, weights = rng.poisson(100 * decays((8,), seed)), rng.uniform(0.5, 2, (8, 24))
    t, init = T * rng.uniform(0.8, 1.2, (8, 1)), DECAY | {"a": 100.0}
    fits = jaxreg.fit_batch(decay, each(t), y, init, loss=loss, weights=weights)
    for i, fit in enumerate(fits):
        alone = jaxreg.fit(decay, t[i], y[i], init, loss=loss, weights=weights[i])
        assert abs((flat(fit.params) - flat(alone.params)) / flat(alone.stderr)).max() < 2e-3
        close(fit.stderr, alone.stderr, 1e-3)
