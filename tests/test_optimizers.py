import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxreg
from jaxreg import Status
from jaxreg.engine.model import Model
from jaxreg.optimizers import LBFGS, GaussNewton, GradientDescent, Newton
from tests.curves import DECAY, LINE, T, X, Y, close, compilations, decay, decays, flat, line


def test_a_fixed_rate_step_is_the_rate_times_the_mean_gradient():
    fit = jaxreg.fit(
        line, X, Y, LINE, optimizer=GradientDescent(0.01), max_iter=1, on_failure="return"
    )
    residual = line(LINE, X) - Y
    close(fit.last_params, flat(LINE) - 0.01 * np.array([residual.mean(), (residual * X).mean()]))
    assert (fit.status, fit.n_iter) == (Status.MAX_ITER, 1)


def test_a_rate_too_large_fails_loudly():
    with pytest.raises(jaxreg.FitError, match="learning rate"):
        jaxreg.fit(line, X, Y, LINE, optimizer=GradientDescent(10.0))


def test_gauss_newton_solves_a_line_in_one_step():
    close(jaxreg.fit(line, X, Y, LINE, optimizer=GaussNewton(), max_iter=1).params["b"], 1.977143)


@pytest.mark.parametrize(
    "optimizer", [GaussNewton(), Newton(), GradientDescent(), LBFGS()], ids=str
)
def test_bounds_and_units_with_each_optimizer(optimizer):
    init, bounds = {"a": 0.0, "b": 1e9}, {"b": (None, 1.5e9)}
    fit = jaxreg.fit(line, X * 1e-15, Y * 1e-6, init, bounds=bounds, optimizer=optimizer)
    close(fit.params, [2.25e-6, 1.5e9])


def test_optax_chain_with_a_line_search():
    y = decays()
    fit = jaxreg.fit(decay, T, y, DECAY, optimizer=optax.lbfgs())
    close(fit.params, jaxreg.fit(decay, T, y, DECAY).params, 1e-5)


def test_optax_sees_parameters_by_name():
    parts = {"a": optax.set_to_zero(), "b": optax.sgd(0.05)}
    optimizer = optax.partition(parts, {"a": "a", "b": "b"})
    fit = jaxreg.fit(line, X, Y, LINE, optimizer=optimizer, on_failure="return")
    close(fit.last_params, [0, X @ Y / (X @ X)])
    assert not fit.converged


def test_an_equal_optax_optimizer_is_not_compiled_again_and_another_is_not_mistaken_for_it():
    def step(rate):
        options = {"optimizer": optax.sgd(rate), "max_iter": 1, "on_failure": "return"}
        return jaxreg.fit(line, X, Y, LINE, **options).last_params["a"]

    first = step(0.01)
    with compilations() as seen:
        assert step(0.01) == first
    assert not seen
    close(step(0.02), 2 * first)


@pytest.mark.parametrize("mixes_rows", [False, True])
def test_minibatches_run_their_steps_and_repeat_by_seed(mixes_rows):
    rng = np.random.default_rng(0)
    x = rng.normal(size=2000)
    y = rng.normal(1 + 2 * x, 0.1)

    def run(seed):
        optimizer = optax.adam(optax.cosine_decay_schedule(0.1, 500))
        options = {"optimizer": optimizer, "batch_size": 32, "seed": seed, "max_iter": 500}
        return jaxreg.fit(
            lambda p, x: line(p, x - x.mean() if mixes_rows else x), x, y, LINE, **options
        )

    fit = run(1)
    assert (fit.n_iter, fit.converged) == (500, False)
    close(fit.params, [1 + 2 * x.mean() * mixes_rows, 2], 0.01)
    assert fit.params == run(1).params != run(2).params


def test_minibatches_in_a_batch():
    options = {"optimizer": optax.adam(optax.cosine_decay_schedule(0.1, 2000)), "max_iter": 2000}
    y = decays((3,))
    fits = jaxreg.fit_batch(decay, T, y, DECAY, batch_size=8, **options)
    close(fits.params, jaxreg.fit_batch(decay, T, y, DECAY).params, 0.03)


@pytest.mark.parametrize(
    "options",
    [{"optimizer": optax.adam(3e-3), "batch_size": 64}, {"optimizer": LBFGS()}],
    ids=["adam", "lbfgs"],
)
def test_a_network_of_100_000_parameters_trains_without_a_jacobian(options, monkeypatch):
    monkeypatch.delattr(Model, "jacobian")
    network = eqx.nn.MLP("scalar", "scalar", 316, 2, jnp.tanh, key=jax.random.key(0))
    x = np.linspace(-2, 2, 256)
    y = np.sin(2 * x)
    fit = jaxreg.fit(
        lambda net, x: jax.vmap(net)(x), x, y, network, max_iter=300, on_failure="return", **options
    )
    assert len(fit.names) > 100_000 and "more parameters" in str(fit)
    assert np.std(jax.vmap(fit.last_params)(x) - y) < 0.1 * y.std()


def test_a_large_first_order_fit_works_out_its_covariance_when_asked():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(600, 150))
    y = rng.normal(design.sum(1))
    fit = jaxreg.fit(lambda p, x: x @ p, design, y, np.zeros(150), optimizer=LBFGS())
    params, (rss,), *_ = np.linalg.lstsq(design, y)
    close(fit.params, params)
    close(fit.cov, np.linalg.inv(design.T @ design) * rss / 450, atol=1e-12)


def test_a_jacobian_past_the_limit_is_refused():
    with pytest.raises(ValueError, match="LBFGS"):
        jaxreg.fit(lambda p, x: p.sum() * x, X, Y, np.zeros(100_000))
