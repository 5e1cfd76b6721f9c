import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.special import gammaln
from jax.scipy.stats import norm
from scipy import optimize, stats

import jaxreg
from jaxreg.losses import Likelihood, Loss, Poisson
from tests.curves import LINE, X, Y, close, flat, least_squares_line, line

COUNTS = np.array([2.0, 3, 5, 4, 7, 9])


def log_linear(p, x):
    return jnp.exp(line(p, x))


@pytest.mark.core
@pytest.mark.parametrize("y", [COUNTS, np.array([0.0, 0, 1, 0, 3, 6])], ids=["counts", "zeros"])
def test_poisson_agrees_with_its_closed_forms(solve, y):
    fit = solve(log_linear, X, y, {"a": 0.0, "b": 0.1}, loss=Poisson())
    mean = np.exp(line(fit.params, X))
    close([mean.sum(), mean @ X], [y.sum(), y @ X])
    close(fit.cov, least_squares_line(X, y, mean)[1])
    close(fit.loglik, stats.poisson.logpmf(y, mean).sum())
    close(fit.deviance, 2 * (stats.poisson.logpmf(y, y).sum() - fit.loglik))
    close(fit.aic, 4 - 2 * fit.loglik)
    close(fit.pvalues, 2 * stats.norm.sf(abs(flat(fit.params) / flat(fit.stderr))))
    close(fit.rss, ((y - mean) ** 2).sum())
    assert fit.scale == 1


def test_poisson_weights_count_as_repeats():
    repeats = np.array([1, 2, 0, 3, 1, 1])
    init = {"a": 0.0, "b": 0.1}
    weighted = jaxreg.fit(log_linear, X, COUNTS, init, loss=Poisson(), weights=repeats)
    repeated = jaxreg.fit(
        log_linear, X.repeat(repeats), COUNTS.repeat(repeats), init, loss=Poisson()
    )
    close(weighted.params, repeated.params)
    close(weighted.stderr, repeated.stderr)


def test_poisson_mean_that_is_zero_where_nothing_was_counted(solve):
    y = np.array([0.0, 3, 5, 4, 7, 9])
    fit = solve(lambda p, x: p["rate"] * x, X, y, {"rate": 1.0}, loss=Poisson())
    close(fit.params, [y.sum() / X.sum()])
    close(fit.stderr, [np.sqrt(y.sum()) / X.sum()])


def test_poisson_background_that_ends_on_its_bound(solve):
    y = np.array([0.0, 0, 1, 4, 7, 9])
    fit = solve(line, X, y, {"a": 1.0, "b": 1.0}, loss=Poisson(), bounds={"a": (0, None)})
    close(fit.params, [0, y.sum() / X.sum()])
    close(fit.stderr, [np.nan, np.sqrt(y.sum()) / X.sum()])


def test_poisson_with_no_counts_has_no_finite_estimate():
    fit = jaxreg.fit(log_linear, X, 0 * X, LINE, loss=Poisson(), on_failure="return")
    assert fit.status == jaxreg.Status.UNBOUNDED


def test_poisson_prediction_band_tends_to_the_quantiles():
    y = np.random.default_rng(0).poisson(20, 100_000)
    fit = jaxreg.fit(lambda p, x: p["mean"], None, y, {"mean": 1.0}, loss=Poisson())
    close(fit.band(None, "prediction"), stats.poisson.interval(0.95, y.mean()))


@pytest.mark.core
def test_plain_function_has_sandwich_errors(solve):
    fit = solve(line, X, Y, LINE, loss=lambda mean, y: 7 * (mean - y) ** 2)
    params, bread = least_squares_line(X, Y)
    scores = np.stack([X**0, X], 1) * (Y - params[0] - params[1] * X)[:, None]
    close(fit.params, params)
    close(fit.cov, bread @ scores.T @ scores @ bread)
    assert np.isnan(fit.loglik)


def test_huber_from_a_start_with_every_point_in_the_tails(solve):
    y = Y + 40 * (X == 3)
    fit = solve(line, X, y, {"a": 500.0, "b": 30.0}, loss=optax.huber_loss)
    exact = optimize.least_squares(lambda v: v[0] + v[1] * X - y, [1, 2], loss="huber", ftol=1e-15)
    close(fit.params, exact.x)


def test_logistic_regression_through_a_plain_function():
    y = np.array([0.0, 1, 0, 1, 0, 1])
    fit = jaxreg.fit(line, X, y, LINE, loss=optax.sigmoid_binary_cross_entropy)
    chance = 1 / (1 + np.exp(-line(fit.params, X)))
    close([chance.sum(), chance @ X], [y.sum(), y @ X])


@pytest.mark.core
def test_gaussian_likelihood_estimates_its_own_scale(solve):
    loss = Likelihood(lambda mean, y, own: norm.logpdf(y, mean, own["sd"]), {"sd": 1.0})
    fit, plain = solve(line, X, Y, LINE, loss=loss), jaxreg.fit(line, X, Y, LINE)
    close(fit.params, plain.params)
    close(fit.loss_params["sd"], np.sqrt(plain.rss / 6))
    close(fit.cov, plain.cov * 4 / 6)
    close([fit.loglik, fit.aic, fit.bic], [plain.loglik, plain.aic, plain.bic])


def test_student_likelihood_agrees_with_scipy():
    y = stats.t.rvs(3, 5, 2, size=400, random_state=0)

    def student(mean, y, own):
        df, spread = own["df"], own["df"] * own["sd"] ** 2
        constant = gammaln((df + 1) / 2) - gammaln(df / 2) - jnp.log(jnp.pi * spread) / 2
        return constant - (df + 1) / 2 * jnp.log1p((y - mean) ** 2 / spread)

    loss = Likelihood(student, {"df": 5.0, "sd": 1.0})
    fit = jaxreg.fit(lambda p, x: p["mean"], None, y, {"mean": 0.0}, loss=loss)
    found = fit.loss_params["df"], fit.params["mean"], fit.loss_params["sd"]
    close(found, stats.t.fit(y), 1e-3)
    assert fit.loglik >= stats.t.logpdf(y, *stats.t.fit(y)).sum()
    close(fit.loglik, stats.t.logpdf(y, *found).sum())


def test_loss_parameters_can_be_fixed():
    loss = Likelihood(lambda mean, y, own: norm.logpdf(y, mean, own["sd"]), {"sd": 1.0})
    fit = jaxreg.fit(line, X, Y, LINE, loss=loss, fixed={"sd": 0.5})
    close(fit.cov, 0.25 * least_squares_line(X, Y)[1])


def test_a_new_loss_needs_only_its_value():
    class Relative(Loss):
        def value(self, prediction, y, params):
            return ((prediction - y) / y) ** 2

    close(jaxreg.fit(line, X, Y, LINE, loss=Relative()).params, least_squares_line(X, Y, Y**-2)[0])


@pytest.mark.parametrize("is_poisson", [False, True], ids=["squared", "poisson"])
def test_intervals_cover_the_truth(is_poisson):
    x, truth, rng = np.linspace(0, 5, 24), np.array([200, 1.0, 10]), np.random.default_rng(1)
    mean = np.broadcast_to(truth[0] * np.exp(-truth[1] * x) + truth[2], (20_000, 24))
    y = rng.poisson(mean) if is_poisson else rng.normal(mean, 5)
    fits = jaxreg.fit_batch(
        lambda p, x: p[0] * jnp.exp(-p[1] * x) + p[2],
        x,
        y,
        np.array([100, 0.5, 5]),
        loss=Poisson() if is_poisson else None,
    )
    lower, upper = fits.conf_int()
    assert fits.converged.all()
    close(((lower < truth) & (truth < upper)).mean(0), 0.95, rtol=0, atol=0.01)
