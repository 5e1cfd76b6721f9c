"""What a fit does with the starts, and the canonical form, that a user's model offers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import Status, each, losses, models

X = np.linspace(-5, 5, 40)
TRUTH = {"height": 30.0, "center": 1.0, "width": 0.8, "base": 0.3}


class Peak(models.Curve):
    """Its first start is hopeless, and its second has a negative width."""

    def __call__(self, p, x):
        return p["height"] * jnp.exp(-0.5 * ((x - p["center"]) / p["width"]) ** 2) + p["base"]

    def start(self, x, y, weights):
        top, least = jnp.argmax(y), jnp.where(weights > 0, y, jnp.inf).min()
        yield {"height": y[top], "center": x[top] + 100, "width": 0.1, "base": least}
        yield {"base": least, "height": y[top], "center": x[top], "width": -1.0}

    def canonical(self, p):
        return p | {"width": abs(p["width"])}


def plain(p, x):
    return Peak()(p, x)


MEAN = 30 * np.exp(-0.5 * ((X - 1) / 0.8) ** 2) + 0.3
Y = np.random.default_rng(0).normal(MEAN, 1, (6, 40))


def same(fit, other, rtol=1e-7):
    assert fit.names == other.names
    for name in fit.names:
        assert_allclose(fit.params[name], other.params[name], rtol)
    assert_allclose(fit.cov, other.cov, 100 * rtol)


@pytest.mark.core
def test_the_best_start_is_kept_with_the_errors_of_its_canonical_form():
    same(jaxreg.fit(Peak(), X, Y[0]), jaxreg.fit(plain, X, Y[0], TRUTH))


def test_a_batch_starts_each_dataset_from_its_own_observations():
    y = Y.copy()
    y[1, ::3], y[2], y[3, 0] = np.nan, np.nan, np.inf
    fits = jaxreg.fit_batch(Peak(), X, y, tol=0)
    assert list(fits.status) == [0, 0, Status.NO_DATA, Status.BAD_DATA, 0, 0]
    same(fits, jaxreg.fit_batch(plain, X, y, TRUTH, tol=0))


def test_init_may_give_part_of_the_start():
    y = Y[:2] + 20 * np.exp(-0.5 * ((X + 3) / 0.5) ** 2)
    fits = jaxreg.fit_batch(Peak(), X, y, {"center": each([-3.0, 1.0])})
    assert_allclose(fits.params["center"], [-3, 1], atol=0.2)
    with pytest.raises(ValueError, match="init names 'centre'"):
        jaxreg.fit(Peak(), X, y[0], {"centre": 1.0})


def test_the_canonical_form_gives_way_to_bounds_and_fixed_values():
    bounded = jaxreg.fit(Peak(), X, Y[0], bounds={"width": (None, -0.01)})
    assert_allclose(bounded.params["width"], -jaxreg.fit(Peak(), X, Y[0]).params["width"])
    assert jaxreg.fit(Peak(), X, Y[0], fixed={"width": -0.8}).params["width"] == -0.8


def test_counts_of_zero_start_a_positive_mean():
    counts, options = np.random.default_rng(1).poisson(MEAN), {"loss": losses.Poisson()}
    same(jaxreg.fit(Peak(), X, counts, **options), jaxreg.fit(plain, X, counts, TRUTH, **options))


def test_a_start_of_its_own_can_be_differentiated_through():
    def width(y, model, init=None):
        return jaxreg.fit(model, X, y, init).params["width"]

    with jax.enable_x64(True):
        slopes = jax.grad(width)(Y[0], Peak())
    step = 1e-5 * np.cos(X)
    change = width(Y[0] + step, plain, TRUTH) - width(Y[0] - step, plain, TRUTH)
    assert_allclose(np.asarray(slopes) @ step, change / 2, 1e-6)


def test_a_start_of_the_wrong_form_is_named():
    class Lacking(Peak):
        def start(self, x, y, weights):
            yield TRUTH
            yield {"height": 1.0}

    class WithNumPy(Peak):
        def start(self, x, y, weights):
            return TRUTH | {"center": np.median(x)}

    with pytest.raises(ValueError, match="start must give the shapes"):
        jaxreg.fit(Lacking(), X, Y[0])
    with pytest.raises(TypeError, match="start hands a traced value to numpy"):
        jaxreg.fit(WithNumPy(), X, Y[0])


DOSES = np.repeat([0, 1e-9, 1e-8, 3e-8, 1e-7, 3e-7, 1e-6, 1e-5], 5)
TONE = {"amplitude": 1.0, "frequency": 1.3, "phase": 4.8, "offset": 0.0}
BOUNDED = {
    "the sign of a slope": (
        models.Hill(),
        DOSES,
        {"bottom": 0.1, "top": 3.0, "ec50": 8e-8, "slope": -1.2},
        {"slope": (None, 0), "top": (2, None), "bottom": (0.1, None)},
        0,
    ),
    "the weaker tone": (
        models.Sine(),
        X,
        TONE,
        {"frequency": (1, 1.8), "phase": (0, 2 * np.pi)},
        2 * np.sin(2 * np.pi * 0.4 * X),
    ),
    "a window for each peak": (
        models.Gaussian() + models.Gaussian(),
        X,
        [{"height": 1.0, "center": 2.0, "sigma": 0.6}, {"height": 5.0, "center": -2, "sigma": 0.3}],
        {"p[0].center": (0.5, 4), "p[1].center": (-4, -0.5)},
        0,
    ),
    "slow before fast": (
        models.Exponential(2),
        X + 5,
        {"amplitude": np.array([5.0, 9.0]), "rate": np.array([0.3, 2.5]), "offset": 0.0},
        {"rate[0]": (0, 1), "rate[1]": (1, None), "amplitude": (0, None)},
        0,
    ),
}


@pytest.mark.parametrize("case", BOUNDED)
def test_a_ready_curve_starts_within_its_bounds(case):
    model, x, truth, bounds, clutter = BOUNDED[case]
    y = np.random.default_rng(0).normal(model(truth, x) + clutter, 0.05, (50, len(x)))
    own, best = (jaxreg.fit_batch(model, x, y, init, bounds=bounds) for init in (None, truth))
    assert (own.rss <= 1.0001 * best.rss).all()


def test_a_missing_observation_shapes_no_start():
    rng, t = np.random.default_rng(0), np.arange(200.0)
    frequencies = rng.uniform(0.03, 0.47, (100, 1))
    y = rng.normal(np.sin(2 * np.pi * frequencies * t), 0.05)
    y[:50, 50:] = np.nan
    y[50:][rng.random((50, 200)) < 0.6] = np.nan
    fits = jaxreg.fit_batch(models.Sine(), t, y)
    assert_allclose(fits.params["frequency"], frequencies[:, 0], atol=1e-3)
    steps = np.append(np.tanh(X[1:]) + 0.05 * np.cos(9 * X[1:]), np.nan)
    near, far = (jaxreg.fit(models.Logistic(), np.append(X[1:], x), steps) for x in (0, 1e6))
    same(near, far)


@pytest.mark.parametrize("origin", [700, 1000, 2900])
def test_an_amplitude_too_large_to_square_is_no_optimum(origin):
    y = 5 * np.exp(-0.5 * (X + 5)) + 1 + 0.05 * np.cos(9 * X)
    plain = jaxreg.fit(models.Exponential(), X + 5, y)
    fit = jaxreg.fit(models.Exponential(), X + 5 + 400, y)
    assert_allclose(
        [fit.params["rate"], fit.stderr["rate"]], [plain.params["rate"], plain.stderr["rate"]], 1e-6
    )
    with pytest.raises(jaxreg.FitError):
        jaxreg.fit(models.Exponential(), X + 5 + origin, y)


def test_misuse_of_a_ready_curve_is_named():
    with pytest.raises(ValueError, match="For their logarithms, use Logistic"):
        jaxreg.fit(models.Hill(), X, Y[0])
    with pytest.raises(ValueError, match="Subtract the first value"):
        jaxreg.fit(models.Exponential() + models.Gaussian(), X + 1.7e9, Y[0])
    with pytest.raises(TypeError, match=r"write Hill\(...\)"):
        jaxreg.fit(models.Hill, DOSES, Y[0])
