"""The global search. A fit that starts at the truth says what it should find."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from experiments import reference
from experiments import search as scoreboard
from jaxreg import Status

RNG = np.random.default_rng
X = np.linspace(0, 1, 100)
ONES = np.ones(4)


def wave(p, x):
    return p[0] * jnp.sin(p[1] * x + p[2]) + p[3]


def peak(p, x):
    return p[0] * jnp.exp(-(((x - p[1]) / p[2]) ** 2)) + p[3]


def mean_of(model, truth, x):
    with jax.enable_x64(True):
        return np.asarray(model(jax.tree.map(jnp.asarray, truth), x))


def noisy(model, truth, x, noise, seed=0):
    return RNG(seed).normal(mean_of(model, truth, x), noise)


def assert_finds(model, x, y, truth, init, rtol=1e-6, **options):
    found = jaxreg.fit(model, x, y, init, starts="auto", **options)
    best = jaxreg.fit(model, x, y, truth, **options)
    assert_allclose(found.deviance, best.deviance, rtol=rtol)
    return found


@pytest.mark.skipif(reference.folder() is None, reason=reference.ABSENT)
@pytest.mark.parametrize(
    ("file", "name"), [("nist/nonlinear.json", "MGH10"), ("hard.json", "Osborne2")]
)
def test_reference_problems_from_all_ones(file, name):
    curve = reference.curves(file)[name]
    assert [scoreboard.by_search(curve, seed)[0] for seed in range(3)] == [True] * 3


@pytest.mark.core
@pytest.mark.parametrize(("x_unit", "y_unit"), [(1, 1), (1e-9, 1e7), (1e8, 1e-12)])
def test_a_narrow_peak_far_from_zero_in_any_units(x_unit, y_unit):
    truth = np.array([3 * y_unit, 5000.7 * x_unit, 0.03 * x_unit, y_unit])
    x = (5000 + X) * x_unit
    y = noisy(peak, truth, x, 0.1 * y_unit)
    fit = assert_finds(peak, x, y, truth, ONES)
    assert_allclose(fit.params, truth, rtol=0.1)  # the width has init's sign


def test_the_seed_repeats_and_one_start_is_the_plain_fit():
    y = noisy(peak, np.array([3, 70, 3, 1]), 100 * X, 0.1)
    plain = jaxreg.fit(peak, 100 * X, y, ONES, on_failure="return")
    one, first, again = (
        jaxreg.fit(peak, 100 * X, y, ONES, starts=count, seed=3, on_failure="return")
        for count in (1, 20, 20)
    )
    assert_array_equal(one.last_params, plain.last_params)
    assert_array_equal(first.params, again.params)
    assert first.rss < 0.1 * plain.rss


def test_of_equal_curves_the_one_that_init_leads_to_wins():
    y = noisy(peak, np.array([3, 0.7, 0.1, 1]), X, 0.1)
    fit = jaxreg.fit(peak, X, y, np.array([2, 0.6, -0.2, 1]), starts="auto")
    assert fit.params[2] < 0
    assert_allclose(fit.rival, fit.params * [1, 1, -1, 1], rtol=1e-6)


@pytest.mark.parametrize(("height", "is_rival"), [(3.0, True), (2.99, True), (2.0, False)])
def test_a_second_peak_is_a_rival_if_it_fits_about_as_well(height, is_rival):
    y = mean_of(peak, np.array([3, 0.2, 0.03, 0]), X)
    y = y + mean_of(peak, np.array([height, 0.8, 0.03, 0]), X)
    fit = jaxreg.fit(peak, X, y, ONES, starts="auto")
    assert np.isclose(abs(fit.params[1] - fit.rival[1]), 0.6, atol=0.01) == is_rival


def test_a_runaway_is_not_hidden_by_a_poor_optimum():
    def decays(p, x):
        return p[0] * jnp.exp(-p[1] * x) + p[2] * jnp.exp(-p[3] * x)

    x = np.linspace(1, 10, 30)
    y = RNG(0).normal(x**1.5 * np.exp(-0.8 * x), 0.003)  # fitted best as the two terms merge
    fit = jaxreg.fit(decays, x, y, np.array([1, 1, 1, 2.0]), starts="auto", on_failure="return")
    assert fit.status == Status.UNBOUNDED
    assert fit.last_params[0] * fit.last_params[2] < -100


def test_a_flat_valley_is_one_optimum():
    def redundant(p, x):
        return p[0] * p[1] * jnp.exp(-p[2] * x)

    x = 1e4 * X
    y = noisy(redundant, np.array([5, 8, 3e-4]), x, 0.5)
    fit = jaxreg.fit(redundant, x, y, np.ones(3), starts="auto")
    assert_allclose([fit.params[0] * fit.params[1], fit.params[2]], [40, 3e-4], rtol=0.03)
    assert np.isnan(fit.rival).all()


@pytest.mark.core
def test_a_batch_with_bounds_gaps_and_bad_datasets():
    rng, count = RNG(1), 300  # more than one block
    truth = rng.uniform([1, 20, 0, -5], [3, 250, 6, 5], (count, 4))
    y = noisy(wave, truth.T[..., None], X, 0.3)
    y[rng.random(y.shape) < 0.1] = np.nan
    y[3], y[4, 0] = np.nan, np.inf
    upper = np.full(count, 300.0)
    upper[5] = truth[5, 1] / 2
    options = {"bounds": {"p[0]": (0, None), "p[1]": (0, jaxreg.each(upper))}}
    fits = jaxreg.fit_batch(wave, X, y, ONES, starts="auto", **options)
    best = jaxreg.fit_batch(wave, X, y, jaxreg.each(truth), **options)
    assert list(fits.status[3:5]) == [Status.NO_DATA, Status.BAD_DATA]
    assert 0 <= fits.last_params[5, 1] <= upper[5]
    usual = np.r_[:3, 6:count]
    assert_allclose(fits.rss[usual], best.rss[usual], rtol=1e-6)

    options["bounds"]["p[1]"] = (0, jaxreg.each(upper[-2:]))
    apart = jaxreg.fit_batch(wave, X, y[-2:], ONES, starts="auto", **options)
    assert_allclose(apart.params, fits.params[-2:], rtol=1e-9)


def test_counts_in_an_image_with_a_fixed_parameter_in_float32():
    def spot(p, grid):
        squares = (grid["u"] - p["u"]) ** 2 + (grid["v"] - p["v"]) ** 2
        return p["height"] * jnp.exp(-squares / p["width"] ** 2) + p["floor"]

    grid = dict(zip("uv", np.meshgrid(np.arange(100.0, 116), np.arange(-40.0, -24)), strict=True))
    truth = {"height": 30.0, "u": 104.3, "v": -29.0, "width": 1.5, "floor": 0.3}
    y = RNG(0).poisson(mean_of(spot, truth, grid))
    options = {"loss": jaxreg.losses.Poisson(), "fixed": {"width": 1.5}, "dtype": "float32"}
    assert_finds(spot, grid, y, truth, dict.fromkeys(truth, 1.0), rtol=1e-4, **options)


def test_a_loss_with_its_own_parameter():
    def logpdf(mean, y, own):
        return jax.scipy.stats.t.logpdf(y, 3, mean, jnp.exp(own["log_scale"]))

    truth = np.array([300, 0.7, 0.03, 100])
    y = mean_of(peak, truth, X) + 10 * RNG(0).standard_t(3, len(X))
    loss = jaxreg.losses.Likelihood(logpdf, {"log_scale": 0.0})
    fit = jaxreg.fit(peak, X, y, np.zeros(4), starts="auto", loss=loss)
    assert_allclose(abs(fit.params), truth, rtol=0.15)


def test_many_complex_terms():
    def ringing(p, t):
        terms = (p["re"] + 1j * p["im"]) * jnp.exp((1j * p["turn"] - p["rate"]) * t[:, None])
        return terms.sum(1)

    truth = {"re": [3, 1, -2, 1], "im": [0, 2, 1, -1], "turn": [-150, 40, 95, 230], "rate": [2] * 4}
    truth = {name: np.array(values, float) for name, values in truth.items()}
    y = mean_of(ringing, truth, X) + [0.1, 0.1j] @ RNG(0).normal(size=(2, len(X)))
    assert_finds(ringing, X, y, truth, dict.fromkeys(truth, ONES))


def test_a_large_dataset():
    x, truth = np.linspace(0, 1, 100_000), np.array([1, 900, 2, 5.0])
    assert_finds(wave, x, noisy(wave, truth, x, 1.0), truth, ONES)


def test_an_equation_with_reverse_derivatives_only():
    def oscillator(p, t):
        def slope(state, _):
            return jnp.array([state[1], -(p[1] ** 2) * state[0] - p[2] * state[1]])

        return p[0] * odeint(slope, jnp.array([1.0, 0.0]), t, rtol=1e-9, atol=1e-9)[:, 0]

    t, truth = np.linspace(0, 4, 32), np.array([250, 7, 0.5])
    fit = jaxreg.fit(oscillator, t, noisy(oscillator, truth, t, 3), np.ones(3), starts="auto")
    assert_allclose(abs(fit.params), truth, rtol=0.05)


def test_missing_points_neither_hide_a_frequency_nor_make_it_an_alias():
    def ringing(p, t):
        return p[0] * jnp.exp(-t / p[1]) * jnp.cos(p[2] * t + p[3]) + p[4]

    rng, t = np.random.default_rng(0), np.linspace(0, 3, 80)
    omega = rng.uniform(45, 75, (24, 1))
    y = rng.normal(2 * np.exp(-t) * np.cos(omega * t + 0.5) + 10, 0.1)
    y[:12, 25:] = np.nan
    y[12:][rng.random((12, 80)) < 0.5] = np.nan
    fits = jaxreg.fit_batch(ringing, t, y, np.ones(5), starts="auto")
    np.testing.assert_allclose(abs(fits.params[:, 2]), omega[:, 0], 0.03)
