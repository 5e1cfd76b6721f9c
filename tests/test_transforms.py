"""jaxreg as a guest in JAX: under jit, vmap and grad, and leaving settings alone."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg
from jaxreg import Status
from tests.curves import DECAY, LINE, T, X, Y, close, decay, decays, flat, least_squares_line, line


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


def test_no_global_setting_changes():
    program = """
import jax, numpy as np
before = dict(jax.config.values), np.geterr()
import jaxreg
str(jaxreg.fit_batch(lambda p, x: p * x, [1, 2, 3], [[2, 4, 7]] * 5, 1.0))
assert (dict(jax.config.values), np.geterr()) == before
assert jax.numpy.ones(1).dtype == "float32"
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.core
def test_concrete_inputs_come_back_as_float64_numpy(solve):
    fit = solve(line, jnp.asarray(X), jnp.asarray(Y), LINE)
    for value in (fit.params["a"], fit.cov, fit.fitted, fit.predict(X), *fit.band(X)):
        assert isinstance(value, np.ndarray | np.generic) and value.dtype == np.float64


def test_strict_settings_of_the_caller_are_no_obstacle(solve):
    with jax.debug_nans(True), jax.numpy_rank_promotion("raise"):
        fit = solve(line, X, np.where(X == 2, np.nan, 1 + 2 * X), LINE)
        close(fit.predict([10]), [21])


@pytest.mark.core
def test_jit_follows_the_callers_precision_and_returns_a_fit():
    y = decays()
    fit, exact = (
        jax.jit(lambda y: jaxreg.fit(decay, T, y, DECAY))(y),
        jaxreg.fit(decay, T, y, DECAY),
    )
    assert fit.converged and fit.params["k"].dtype == np.float32
    close(fit.params, exact.params, 1e-4)
    close(fit.stderr, exact.stderr, 1e-3)
    close([fit.r2, fit.aic], [exact.r2, exact.aic], 1e-3)
    close(fit.predict(T), exact.fitted, 1e-4)
    assert "stderr" in str(fit)


def test_every_figure_can_be_read_under_jit(x64):
    def figures(y):
        fit = jaxreg.fit(line, X, y, LINE)
        ratio = fit.derive(lambda p: p["a"] / p["b"])
        bands = fit.conf_int(), fit.band(X, "prediction")
        return fit.cov, fit.pvalues, fit.scale, fit.dof, fit.bic, fit.residuals, ratio, bands

    jax.tree.map(close, jax.jit(figures)(Y), figures(Y))


def test_vmap_reports_failure_through_status(x64):
    y = decays((4,))
    y[1], y[2, 0] = np.nan, np.inf
    fits = jax.vmap(lambda y: jaxreg.fit(decay, T, y, DECAY))(y)
    assert list(fits.status) == [
        Status.CONVERGED,
        Status.NO_DATA,
        Status.BAD_DATA,
        Status.CONVERGED,
    ]
    close(fits.params, jaxreg.fit_batch(decay, T, y, DECAY, tol=0).params)
    assert len(fits.to_frame()) == 12


def test_fit_batch_under_jit_and_grad(x64):
    y = np.stack([Y, 2 * Y])
    slopes = jax.jit(jax.grad(lambda y: jaxreg.fit_batch(line, X, y, LINE).params["b"].sum()))(y)
    close(slopes, np.stack([(X - X.mean()) / 17.5] * 2))


@pytest.mark.core
def test_gradients_match_finite_differences_where_residuals_are_large(x64):
    rng = np.random.default_rng(0)
    inputs = [T + 0.1, decays() + rng.normal(0, 0.5, 24), rng.uniform(0.5, 2, 24), np.array(1.2)]

    def rate(t, y, weights, power):
        fit = jaxreg.fit(lambda p, t: decay(p, t**power), t, y, DECAY, weights=weights)
        return fit.params["k"] + fit.stderr["a"]

    for i, gradient in enumerate(jax.grad(rate, range(4))(*inputs)):
        change = 1e-5 * rng.normal(size=gradient.shape)
        ahead, behind = (
            rate(*inputs[:i], inputs[i] + s * change, *inputs[i + 1 :]) for s in (1, -1)
        )
        close(np.sum(gradient * change), (ahead - behind) / 2, 1e-5)


def test_gradient_with_an_active_bound_a_fixed_value_and_a_missing_row(x64):
    y = np.where(X == 5, np.nan, Y)

    def intercept(y, most, bend):
        def model(p, x):
            return line(p, x) + p["c"] * x**2

        options = {"bounds": {"b": (None, most)}, "fixed": {"c": bend}}
        return jaxreg.fit(model, X, y, LINE | {"c": 0.0}, **options).params["a"]

    by_y, by_bound, by_fixed = jax.grad(intercept, range(3))(y, 1.5, 0.01)
    close(by_y, [0.2] * 5 + [0])
    close([by_bound, by_fixed], [-2, -6])


def test_gradient_with_a_zero_dose(x64):
    x = np.array([0, 0.5, 1, 2, 4, 8])

    def half(y, scale):
        def hill(p, x):
            return 1 / (1 + (scale * x / p["K"]) ** p["n"])

        return jaxreg.fit(hill, x, y, {"K": 1.0, "n": 0.5}).params["K"]

    by_y, by_scale = jax.grad(half, (0, 1))(1 / (1 + (x / 2) ** 0.7), 1.0)
    assert np.isfinite(by_y).all()
    close(by_scale, 2)


def test_forward_mode_gives_the_hat_matrix(x64):
    found = jax.jacfwd(lambda y: jnp.stack(list(jaxreg.fit(line, X, y, LINE).params.values())))(Y)
    close(found, least_squares_line(X, Y)[1] @ np.stack([X**0, X]), atol=1e-12)


def test_the_start_has_no_gradient(x64):
    def slope(init):
        return jaxreg.fit(line, X, Y, init).params["b"]

    assert not flat(jax.grad(slope)(LINE)).any()


def test_options_that_need_concrete_data_are_refused_by_name():
    with pytest.raises(ValueError, match=r"^by needs concrete"):
        jax.jit(lambda y: jaxreg.fit_batch(line, X, y, LINE, by=X // 3))(Y)


def test_a_fit_is_an_immutable_pytree():
    fit = jaxreg.fit(line, X, Y, LINE)
    assert jax.tree.map(lambda a: a, fit).params == fit.params
    close(jax.jit(lambda fit: fit.predict(X))(fit), fit.fitted, 1e-5)
    with pytest.raises(AttributeError):
        fit.params = {}
    fit.params["a"] = 99.0
    close(fit.params["a"], 1.057143)


def test_the_gradient_at_a_zero_count(x64):
    counts, start = np.array([5.0, 2, 2, 0, 1, 0]), {"a": 4.0, "k": 0.5}

    def rate(y):
        model, loss = lambda p, x: p["a"] * jnp.exp(-p["k"] * x), jaxreg.losses.Poisson()
        return jaxreg.fit(model, X, y, start, loss=loss).params["k"]

    close(jax.grad(rate)(counts)[5], (rate(counts + 1e-6 * (X == 5)) - rate(counts)) / 1e-6, 1e-4)


def test_the_gradient_of_a_pvalue(x64):
    def pvalue(y):
        return jaxreg.fit(line, X, y, LINE).pvalues["a"]

    step = 1e-6 * (X == 0)
    close(jax.grad(pvalue)(Y)[0], (pvalue(Y + step) - pvalue(Y - step)) / 2e-6, 1e-5)
