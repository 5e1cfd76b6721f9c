"""The curves that find their own start."""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import jaxreg
from experiments.self_starting import CASES, Draws, reached, trial
from jaxreg import models
from jaxreg.models import Gaussian, Polynomial

X = np.linspace(0.5, 6, 12)
PEAK = {"height": 2.0, "center": 3.0}
WAVE = {"amplitude": 2.0, "frequency": 0.3, "phase": 1.0, "offset": 0.5}
FORMULAS = [
    (models.Exponential(), {"amplitude": 2, "rate": 0.7, "offset": 1}, 2 * np.exp(-0.7 * X) + 1),
    (
        models.Exponential(2),
        {"amplitude": [2.0, -1.0], "rate": [3.0, 0.5], "offset": 1.0},
        2 * np.exp(-3 * X) - np.exp(-0.5 * X) + 1,
    ),
    (Gaussian(), PEAK | {"sigma": 0.8}, 2 * np.exp(-((X - 3) ** 2) / 1.28)),
    (models.Lorentzian(), PEAK | {"gamma": 0.8}, 1.28 / (0.64 + (X - 3) ** 2)),
    (
        models.Logistic(),
        {"bottom": 1.0, "top": 4.0, "center": 3.0, "width": 0.6},
        1 + 3 / (1 + np.exp(-(X - 3) / 0.6)),
    ),
    (
        models.Hill(),
        {"bottom": 1.0, "top": 4.0, "ec50": 2.0, "slope": -1.5},
        1 + 3 / (1 + (2 / X) ** -1.5),
    ),
    (models.MichaelisMenten(), {"vmax": 3.0, "km": 2.0}, 3 * X / (2 + X)),
    (models.PowerLaw(), {"amplitude": 3.0, "exponent": -1.3}, 3 * X**-1.3),
    (models.Sine(), WAVE, 2 * np.sin(0.6 * np.pi * X + 1) + 0.5),
]


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def starts(model, x, y, weights=None, known=None):
    """All that a model offers, without compiling a fit."""

    def offered(x, y, weights, known):
        found = model.start_given(x, y, weights, known, {})
        return list(found) if isinstance(found, Iterator) else [found]

    with jax.enable_x64(y.dtype == np.float64):
        weights = np.ones_like(y) if weights is None else weights
        return jax.tree.map(np.asarray, jax.jit(offered)(x, y, weights, known or {}))


def noisy(model, params, x, noise=0.05):
    return np.random.default_rng(0).normal(model(params, x), noise)


@pytest.mark.core
@pytest.mark.parametrize(("model", "params", "expected"), FORMULAS, ids=lambda v: type(v).__name__)
def test_formulas(model, params, expected):
    value = model(params, X.tolist())
    assert type(value) is np.ndarray
    np.testing.assert_allclose(value, expected, rtol=1e-13)
    np.testing.assert_allclose(model(params, jnp.asarray(X)), expected, atol=1e-5)
    assert list(model.template()) == list(params)
    np.testing.assert_array_equal(flat(model.canonical(params)), flat(params))


def test_a_spot_takes_axes_that_broadcast():
    params = {"height": 2, "x0": 3, "y0": 1, "sigma": 0.8, "offset": 1}
    expected = 2 * np.exp(-((X - 3) ** 2 + (X[:5, None] - 1) ** 2) / 1.28) + 1
    for x in ((X, X[:5, None]), np.meshgrid(X, X[:5]), np.array(np.meshgrid(X, X[:5]))):
        np.testing.assert_allclose(models.Gaussian2D()(params, x), expected, rtol=1e-13)
    (found,) = starts(models.Gaussian2D(), (X, X[:5, None]), expected)
    np.testing.assert_allclose([found["x0"], found["y0"]], [3, 1], atol=0.3)


@pytest.mark.parametrize(("sigma", "gamma"), [(1, 1), (1, 0), (0, 1), (1, 1e-6), (1e-3, 2)])
def test_voigt_agrees_with_scipy(sigma, gamma):
    x = np.r_[np.linspace(-12, 12, 481), 1e3, 1e8]
    expected = scipy.special.voigt_profile(x, sigma, gamma)
    params = {"height": expected.max(), "center": 0, "sigma": sigma, "gamma": gamma}
    np.testing.assert_allclose(models.Voigt()(params, x), expected, rtol=0, atol=2e-15)


@pytest.mark.core
@pytest.mark.parametrize("widths", [(0.7, 0.4), (0.0, 1.0), (1.0, 0.0)])
def test_voigt_has_two_derivatives(widths):
    def value(p):
        return models.Voigt()(PEAK | {"sigma": p[0], "gamma": p[1]}, 4.3)

    at, steps = np.array(widths), 1e-7 * np.eye(2)
    with jax.enable_x64(True):
        for function in (value, jax.grad(value)):
            slopes = [(function(at + step) - function(at)) / 1e-7 for step in steps]
            np.testing.assert_allclose(jax.jacfwd(function)(at), slopes, atol=2e-6)


def test_zero_and_negative_x():
    hill = {"bottom": 1.0, "top": 4.0, "ec50": 2.0}
    for slope, expected in [(0.3, 1), (-0.3, 4)]:
        assert models.Hill()(hill | {"slope": slope}, 0) == expected
        slopes = jax.grad(models.Hill())(hill | {"slope": slope}, 0.0)
        assert slopes["ec50"] == slopes["slope"] == 0
    for exponent, expected in [(3, [-8, 0]), (2, [4, 0]), (0.5, [np.nan, 0]), (0, [1, 1])]:
        value = models.PowerLaw()({"amplitude": 1, "exponent": exponent}, [-2, 0])
        np.testing.assert_allclose(value, expected)


@pytest.mark.parametrize(
    ("model", "params", "expected"),
    [
        (Gaussian(), PEAK | {"sigma": -1.0}, PEAK | {"sigma": 1}),
        (
            models.Exponential(3),
            {"amplitude": np.array([1.0, 2, 3]), "rate": np.array([-1.0, 0.5, 2]), "offset": 0.0},
            {"amplitude": [3, 2, 1], "rate": [2, 0.5, -1], "offset": 0},
        ),
        (
            models.Logistic(),
            {"bottom": 1.0, "top": 4.0, "center": 3.0, "width": -1.0},
            {"bottom": 4, "top": 1, "center": 3, "width": 1},
        ),
        (
            models.Hill(),
            {"bottom": 4.0, "top": 1.0, "ec50": 3.0, "slope": 2.0},
            {"bottom": 1, "top": 4, "ec50": 3, "slope": -2},
        ),
        (models.Sine(), WAVE | {"amplitude": -2.0}, WAVE | {"phase": 1 - math.pi}),
        (models.Sine(), WAVE | {"frequency": -0.3}, WAVE | {"phase": math.pi - 1}),
        (models.Sine(), WAVE | {"phase": 1 + 6 * math.pi}, WAVE),
        (
            Gaussian() + Polynomial(0) + Gaussian(),
            [PEAK | {"sigma": -1.0}, {"coef": [1.0]}, {"height": 1.0, "center": 2.0, "sigma": 3.0}],
            [{"height": 1, "center": 2, "sigma": 3}, {"coef": [1]}, PEAK | {"sigma": 1}],
        ),
    ],
)
def test_canonical_forms(model, params, expected):
    found = model.canonical(params)
    np.testing.assert_allclose(flat(found), flat(expected), rtol=1e-14)
    np.testing.assert_allclose(model(found, X), model(params, X), atol=1e-12)
    np.testing.assert_array_equal(flat(model.canonical(found)), flat(found))


def test_what_cannot_be_meant_is_refused():
    for x in ((X, X), {"x": X}, None):
        with pytest.raises(ValueError, match="x must be one array"):
            Gaussian()(PEAK | {"sigma": 1}, x)
    with pytest.raises(ValueError, match=r"x must be a pair \(xx, yy\)"):
        jaxreg.fit(models.Gaussian2D(), X, X)
    with pytest.raises(ValueError, match="terms must be a whole number, at least 1"):
        models.Exponential(0)
    with pytest.raises(ValueError, match="must each have 2 entries"):
        models.Exponential(2)({"amplitude": 1, "rate": 1, "offset": 0}, X)
    with pytest.raises(ValueError, match="Leave out the link"):
        Gaussian() + models.Linear(link="log")
    with pytest.raises(ValueError, match="an entry for each part"):
        (Gaussian() + Gaussian())([PEAK], X)
    with pytest.raises(TypeError):
        Gaussian() + 1


def test_sums_are_flat_and_pass_on_what_their_parts_declare():
    total = Polynomial(1) + (models.Voigt() + models.Hill())
    assert total == sum([Polynomial(1), models.Voigt(), models.Hill()])
    assert [list(part) for part in total.template()][:2] == [["coef"], [*PEAK, "sigma", "gamma"]]
    assert set(total.bounds) == {"p[1].sigma", "p[1].gamma"}
    assert total.log_scaled == ("p[2].ec50",)


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("Lorentzian", "Voigt")])
def test_own_starts_reach_the_optimum_that_the_truth_does(name):
    case = trial(*CASES[name], Draws(count=400, points=48, seed=0), ratio=30)
    best = case.fit(from_truth=True)
    assert best.converged.mean() > 0.8
    assert reached(case.fit(), best).mean() >= 0.99


@pytest.mark.core
def test_a_voigt_fit_ends_at_a_width_of_zero():
    x = np.linspace(-4, 10, 40)
    y = (1 + (x - 3) ** 2) ** -0.8  # with heavier tails than any Voigt has
    fit, limit = (jaxreg.fit(model, x, y) for model in (models.Voigt(), models.Lorentzian()))
    assert fit.params["sigma"] < 1e-4
    assert fit.params["gamma"] == pytest.approx(limit.params["gamma"], rel=1e-6)


@pytest.mark.parametrize("name", [name for name in CASES if name != "two peaks on a line"])
def test_starts_are_finite_and_keep_their_type_on_flat_data(name):
    x = np.linspace(5000, 5010, 16, dtype=np.float32)
    found = flat(starts(CASES[name][0], (x, x) if name == "Gaussian2D" else x, 0 * x))
    assert np.isfinite(found).all()
    assert found.dtype == np.float32


def test_points_of_no_weight_do_not_move_a_start():
    x = np.linspace(0, 10, 40)
    y = noisy(Gaussian(), PEAK | {"sigma": 0.3}, x)
    weights = np.where(x > 8, 0.0, 1.0)
    plain, wild = (starts(Gaussian(), x, np.where(x > 8, gap, y), weights) for gap in (0, 1e6))
    np.testing.assert_allclose(flat(wild), flat(plain))


@pytest.mark.parametrize(
    ("model", "params", "name", "tolerance"),
    [
        (models.Sine(), WAVE | {"frequency": 71.3}, "frequency", 0.005),
        (Gaussian(), PEAK | {"sigma": 0.001}, "center", 0.001),
    ],
)
def test_fine_features_are_found_in_long_data(model, params, name, tolerance):
    x = np.random.default_rng(1).uniform(0, 10, 100_000)
    (found,) = starts(model, x, noisy(model, params, x))
    assert found[name] == pytest.approx(params[name], abs=tolerance)


def test_a_sine_on_replicated_x_is_not_taken_for_an_alias():
    x = np.repeat(np.arange(20.0), 3)
    (found,) = starts(models.Sine(), x, noisy(models.Sine(), WAVE | {"frequency": 0.45}, x))
    assert found["frequency"] == pytest.approx(0.45, abs=0.005)


def test_known_values_choose_the_branch():
    x = np.linspace(0, 10, 40)
    falling = {"bottom": 0.0, "top": 4.0, "center": 5.0, "width": -0.7}
    y = noisy(models.Logistic(), falling, x)
    (found,) = starts(models.Logistic(), x, y, known={"bottom": 0.0})
    assert found["width"] < 0
    assert found["top"] == pytest.approx(4, abs=0.5)

    y = noisy(models.Sine(), WAVE, x + 40)
    (found,) = starts(models.Sine(), x + 40, y, known={"phase": 1.0})
    assert np.std(models.Sine()(found, x + 40) - y) < 0.1

    pair = [PEAK | {"sigma": 0.5}, {"height": 0.7, "center": 7.0, "sigma": 0.5}]
    y = noisy(Gaussian() + Gaussian(), pair, x)
    found = starts(Gaussian() + Gaussian(), x, y, known={"p[0].center": 7.0})[0]
    assert found[1]["center"] == pytest.approx(3, abs=0.3)


@pytest.mark.parametrize(
    ("model", "params"),
    [
        (
            Gaussian() + models.Exponential(),
            [PEAK | {"sigma": 0.3}, {"amplitude": 9.0, "rate": 0.4, "offset": 1.0}],
        ),
        (models.Sine() + models.Sine(), [WAVE, WAVE | {"amplitude": 0.8, "frequency": 2.1}]),
        (
            models.Linear() + models.Lorentzian() + Gaussian(),
            [
                {"intercept": 1.0, "coef": np.array([0.5])},
                {"height": -2.0, "center": 7.0, "gamma": 0.4},
                PEAK | {"sigma": 0.4},
            ],
        ),
    ],
    ids=["background", "sines", "dip"],
)
def test_sums_start_near_the_data(model, params):
    x = np.linspace(0, 10, 120)
    found = starts(model, x, noisy(model, params, x))[0]
    assert np.std(model(found, x) - model(params, x)) < 0.15


class Bump(models.Curve):
    def __call__(self, p, x):
        return p["size"] / jnp.cosh((x - p["at"]) / p["breadth"])

    def start(self, x, y, weights):
        top = (weights * y).argmax()
        yield {"size": y[top], "at": x[top], "breadth": -jnp.ptp(x) / 10}

    def canonical(self, p):
        return p | {"breadth": abs(p["breadth"])}


def test_a_users_curve_adds_to_others():
    x, model = np.linspace(0, 10, 60), Polynomial(1) + Bump()
    truth = [{"coef": np.array([1.0, 2.0])}, {"size": 3.0, "at": 4.0, "breadth": 0.5}]
    fit = jaxreg.fit(model, x, noisy(model, truth, x, noise=0.01))
    assert list(fit.names[2:]) == ["p[1].size", "p[1].at", "p[1].breadth"]
    np.testing.assert_allclose(flat(fit.params), flat(truth), atol=0.02)
