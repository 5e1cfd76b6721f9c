"""`converged` means a verified optimum, and what the data cannot determine is said."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxreg
from jaxreg import Status
from jaxreg.losses import Poisson
from jaxreg.optimizers import LBFGS
from tests.curves import DECAY, LINE, T, X, Y, close, decay, decays, least_squares_line, line


def test_a_single_failure_raises_and_holds_the_attempt():
    with pytest.raises(jaxreg.FitError, match="max_iter") as caught:
        jaxreg.fit(decay, T, decays(), DECAY, max_iter=2)
    fit = caught.value.fit
    assert (fit.status, fit.converged, fit.n_iter) == (Status.MAX_ITER, False, 2)
    assert np.isnan(fit.params["k"]) and np.isfinite(fit.last_params["k"])


@pytest.mark.parametrize(
    ("model", "y", "init", "status"),
    [
        (lambda p, x: jnp.log(p * (x + 1)), Y, -1.0, Status.NOT_FINITE),
        (lambda p, x: jnp.exp(p) + 0 * x, -Y, 0.0, Status.UNBOUNDED),
        (lambda p, x: 1 / (1 + jnp.exp(-p * (x - 2.5))), X > 2.5, 1.0, Status.UNBOUNDED),
        (lambda p, x: jnp.round(p) * x, Y, 0.2, Status.STALLED),
        (lambda p, x: p * x, X * np.nan, 1.0, Status.NO_DATA),
    ],
    ids=["undefined", "asymptote", "step", "no slope", "all missing"],
)
def test_failures_name_their_cause(solve, model, y, init, status):
    fit = solve(model, X, y, init, on_failure="return")
    assert fit.status == status and np.isnan(fit.params) and status.name in str(fit)


def test_a_start_on_a_saddle_is_left(solve):
    fit = solve(lambda p, x: p["a"] * p["b"] * x + p["a"] ** 2, X, 4 + 6 * X, {"a": 0, "b": 0})
    close(fit.fitted, 4 + 6 * X)


def test_a_start_on_a_maximum_is_left(solve):
    close(abs(solve(lambda p, x: p**2 * x, X, 4 * X, 0.0).params), 2)


def test_equal_starts_for_two_terms_are_parted(solve):
    def two(p, t):
        return p[0] * jnp.exp(-p[1] * t) + p[2] * jnp.exp(-p[3] * t)

    fit = solve(two, T, 2 * np.exp(-3 * T) + np.exp(-0.3 * T), np.ones(4))
    close(np.sort(fit.params), [0.3, 1, 2, 3])


def test_an_unused_parameter_is_not_identified(solve):
    fit = solve(line, X, Y, LINE | {"spare": 3.0})
    assert fit.identified == {"a": True, "b": True, "spare": False}
    close(fit.stderr, [0.120487, 0.0397954, np.inf], 1e-5)


def test_what_redundant_parameters_determine_together_has_its_error():
    fit = jaxreg.fit(lambda p, x: p["a"] + p["u"] * p["v"] * x, X, Y, {"a": 0, "u": 1, "v": 1})
    close(fit.derive(lambda p: p["u"] * p["v"]), [1.977143, 0.0397954], 1e-5)
    assert fit.derive(lambda p: p["u"])[1] == np.inf
    close(fit.band(X), jaxreg.fit(line, X, Y, LINE).band(X))


def test_flat_data_leave_a_rate_undetermined(solve):
    fit = solve(decay, T, np.full(24, 2.0), DECAY)
    close(fit.fitted, 2)
    assert not all(fit.identified.values())


def test_fewer_points_than_parameters(solve):
    fit = solve(line, [2.0], [5.0], LINE)
    close(fit.fitted, [5])
    assert fit.dof == 0 and not any(fit.identified.values())


def test_no_degrees_of_freedom_give_errors_only_with_sigma():
    assert np.isnan(jaxreg.fit(line, X[:2], Y[:2], LINE).stderr["b"])
    close(jaxreg.fit(line, X[:2], Y[:2], LINE, sigma=1).stderr["b"], np.sqrt(2))


def test_timestamps_keep_their_digits(solve):
    fit = solve(line, X + 1.7e9, Y, LINE)
    close([fit.params["b"], fit.stderr["b"]], [1.977143, 0.0397954], 1e-4)


def test_an_optimum_at_zero(solve):
    y = np.array([1.0, -1, 0, 0, -1, 1])
    close(solve(line, X, y, LINE).params, least_squares_line(X, y)[0], atol=1e-8)
    close(solve(line, X, 0 * y, LINE).params, 0, atol=1e-15)


def test_equal_bounds_hold_a_parameter(solve):
    close(solve(line, X, Y, LINE, bounds={"b": (1.5, 1.5)}).params, [2.25, 1.5])


@pytest.mark.parametrize("origin", [1e9, 1e11, 1.7e12])
def test_a_line_through_timestamps_is_found(solve, origin):
    fit = solve(line, X + origin, Y, LINE)
    close([fit.params["b"], fit.stderr["b"]], [1.977143, 0.039795], 1e-3)


def test_a_weak_direction_in_float32_is_not_taken_for_a_redundant_one():
    years = np.arange(2000.0, 2025)
    y = 0.05 * (years - 2010) ** 2 + np.sin(years) / 10
    fit = jaxreg.fit(
        lambda p, x: p[0] + p[1] * x + p[2] * x**2, years, y, np.zeros(3), dtype="float32"
    )
    assert abs(fit.params[2] - np.polyfit(years - 2010, y, 2)[0]) < fit.stderr[2] < 1e-3


def test_a_poisson_mean_that_falls_to_zero_is_named():
    fit = jaxreg.fit(
        line, X, [9, 7, 3, 1, 0, 0], {"a": 5, "b": 0}, loss=Poisson(), on_failure="return"
    )
    assert fit.status == Status.NOT_FINITE and "falls to zero" in fit.message


@pytest.mark.parametrize(("third", "status"), [(0, Status.UNBOUNDED), (2, Status.CONVERGED)])
def test_a_runaway_among_many_parameters_is_found(third, status):
    group = np.arange(404) % 101
    counts = np.where(group == 3, third, 5 + np.arange(404) % 3)
    options = {"loss": Poisson(), "optimizer": LBFGS(), "on_failure": "return"}
    assert (
        jaxreg.fit(lambda p, g: jnp.exp(p[g]), group, counts, np.zeros(101), **options).status
        == status
    )


def test_minibatches_that_blow_up_are_a_failure():
    with pytest.raises(jaxreg.FitError, match="learning rate"):
        jaxreg.fit(line, X, Y, LINE, optimizer=optax.sgd(1.0), batch_size=2, max_iter=30)


def test_rounding_in_an_exact_fit_is_not_significant(solve):
    fit = solve(line, X, np.full(6, 3.0), LINE)
    assert fit.pvalues["b"] > 0.05 > fit.pvalues["a"]


def test_as_many_rows_as_parameters(solve):
    close(
        solve(lambda p, x: jnp.cumsum(p * x), X + 1, Y, np.ones(6)).params,
        np.diff(Y, prepend=0) / (X + 1),
    )


@pytest.mark.parametrize("origin", [0, 1.7e9])
def test_a_large_dataset_keeps_its_digits(origin):
    x = np.arange(20_000) / 8
    y = np.random.default_rng(0).normal(3 + 0.01 * x)
    fit = jaxreg.fit(lambda p, x: p[0] + p[1] * x, x + origin, y, np.ones(2))
    (slope, _), cov = np.polyfit(x, y, 1, cov=True)
    np.testing.assert_allclose([fit.params[1], fit.stderr[1] ** 2], [slope, cov[0, 0]], 1e-8)
