"""Kinds of input that curve fitters are known to get wrong."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxreg
from tests.curves import LINE, S, X, Y, close, line

pytestmark = pytest.mark.core

GAIN = 1.0


def fall(p, x):
    return p["a"] * jnp.exp(-p["k"] * x)


def test_narrow_input_type(solve):
    fit = solve(fall, pd.Series(X, dtype="float32"), 5 * np.exp(-0.7 * X), {"a": 1, "k": 1})
    close(fit.params, [5, 0.7], 1e-12)


def test_start_on_a_bound(solve):
    close(solve(line, X, 3 + 2 * X, {"a": 0, "b": 0}, bounds=(0, None)).params, [3, 2], 1e-12)


def test_optimum_on_a_bound(solve):
    fit = solve(line, X, Y, LINE, bounds={"b": (None, 1.5)})
    close(fit.params, [2.25, 1.5])
    assert fit.at_bound == {"a": False, "b": True}
    close(fit.stderr, [np.std(Y - 1.5 * X, ddof=1) / np.sqrt(6), np.nan])


def test_tiny_bounded_parameter(solve):
    fit = solve(fall, X, 5e-12 * np.exp(-0.7 * X), {"a": 1e-12, "k": 1}, bounds=(0, None))
    close(fit.params, [5e-12, 0.7], 1e-12)


def test_mixed_scales(solve):
    fit = solve(line, X * 1e-17, Y, {"a": 1, "b": 2e17})
    close(fit.params, [1.057143, 1.977143e17])
    close(fit.stderr, [0.120487, 3.97954e15], 1e-5)


def test_redundant_parameters(solve):
    fit = solve(lambda p, x: p["a"] + p["b"] + p["c"] * x, X, Y, {"a": 1, "b": 1, "c": 1})
    assert fit.converged and fit.dof == 4
    assert fit.identified == {"a": False, "b": False, "c": True}
    close(fit.params["c"], 1.977143)
    close(fit.stderr, [np.inf, np.inf, 0.039795], 2e-5)


def test_zero_under_a_power(solve):
    def hill(p, x):
        u = (x / p["K"]) ** p["n"]
        return u / (1 + u)

    x = np.array([0, 0.5, 1, 2, 4, 8])
    close(solve(hill, x, hill({"K": 2, "n": 0.7}, x), {"K": 1, "n": 0.5}).params, [2, 0.7], 1e-10)


def test_masked_array(solve):
    fit = solve(line, X, np.ma.masked_equal([1, 3, 999, 7, 9, 11], 999), LINE)
    close(fit.params, [1, 2], 1e-12)
    assert (fit.n_obs, fit.n_dropped) == (5, 1)


def test_known_against_relative_noise(solve):
    known, relative = solve(line, X, Y, LINE, sigma=S), solve(line, X, Y, LINE, weights=1 / S**2)
    for fit, errors in ((known, [0.082651, 0.051305]), (relative, [0.077118, 0.047870])):
        close(fit.params, [1.044066, 1.958872])
        close(fit.stderr, errors, 2e-5)


def test_missing_sigma(solve):
    fit = solve(line, X, Y, LINE, sigma=np.where(X == 2, np.nan, S))
    close(fit.params, [1.035704, 1.941709])
    assert fit.n_dropped == 1
    with pytest.raises(ValueError, match="sigma must be positive"):
        solve(line, X, Y, LINE, sigma=np.where(X == 2, 0, S))


def test_complex_data(solve):
    def wave(p, x):
        return p["a"] * jnp.exp(1j * p["w"] * x)

    y = 2 * np.exp(0.3j * X)
    fit = solve(wave, X, y, {"a": 1, "w": 0.2})
    close(fit.params, [2, 0.3], 1e-12)
    close(fit.fitted, y, 1e-12)
    assert fit.n_obs == 12


@pytest.mark.parametrize("kind", [float, lambda gain: np.full(6, gain)], ids=["scalar", "array"])
def test_changed_global(solve, kind, monkeypatch):
    def model(p, x):
        return GAIN * line(p, x)

    for gain in (1.0, 4.0):
        monkeypatch.setitem(globals(), "GAIN", kind(gain))
        close(solve(model, X, Y, LINE).params["b"], 1.977143 / gain)


def test_closed_over_array_changed_in_place():
    gains = np.ones(6)
    for gain in (1.0, 4.0):
        gains[:] = gain
        close(jaxreg.fit(lambda p, x: gains * line(p, x), X, Y, LINE).params["b"], 1.977143 / gain)
