"""Robust covariances and correlated errors, by every route, against their definitions."""

import numpy as np
import pytest
from scipy import linalg, stats

import jaxreg
from jaxreg import each
from jaxreg.losses import Gamma, Poisson
from jaxreg.models import Linear
from tests.curves import close
from tests.test_linear import COUNT, ROWS, agree, assert_lanes_match, awkward, planes, vector

KINDS = ["HC0", "HC1", "HC2", "HC3", "HAC", "cluster"]
SERIAL = linalg.toeplitz(0.7 ** np.arange(ROWS))


def asking_for(kind, rows=ROWS):
    return {"cluster": np.arange(rows) ** 2 % 41} if kind == "cluster" else {"covariance": kind}


def sandwich(x, y, weights, covariance="cluster", cluster=None):
    """The covariance of weighted least squares, as the textbooks write it."""
    is_used = ~np.isnan(x.sum(1) + y) & (weights > 0)
    whole = (np.column_stack([np.ones(len(y)), x, y]) * np.sqrt(weights)[:, None])[is_used]
    design, y = whole[:, :-1], whole[:, -1]
    (n, p), bread = design.shape, np.linalg.inv(design.T @ design)
    scores = design * (y - design @ bread @ (design.T @ y))[:, None]
    leverage = (design @ bread * design).sum(1, keepdims=True)
    scores /= (1 - leverage) ** {"HC2": 0.5, "HC3": 1}.get(covariance, 0)
    factor = n / (n - p) if covariance == "HC1" else 1
    if cluster is not None:
        scores = np.array([scores[cluster[is_used] == c].sum(0) for c in set(cluster[is_used])])
        factor = len(scores) / (len(scores) - 1) * (n - 1) / (n - p)
    meat, lags = scores.T @ scores, int(4 * (n / 100) ** (2 / 9)) * (covariance == "HAC")
    for lag in range(1, lags + 1):
        products = scores[lag:].T @ scores[:-lag]
        meat += (1 - lag / (lags + 1)) * (products + products.T)
    return factor * bread @ meat @ bread


@pytest.mark.core
@pytest.mark.parametrize("kind", KINDS)
def test_a_sandwich_skips_missing_and_weightless_rows(solve, kind):
    (x, y), weights, options = planes(), np.arange(ROWS) % 9, asking_for(kind)
    x[4, 1] = y[20:24] = np.nan
    fit = solve(Linear(), x, y, None, weights=weights, **options)
    close(fit.cov, sandwich(x, y, weights, **options))


@pytest.mark.parametrize("kind", ["HC3", "HAC", "cluster"])
def test_a_tall_sandwich(kind):
    rng, rows = np.random.default_rng(0), 120_000
    x, weights = rng.normal(size=(rows, 20)), rng.uniform(1, 2, rows)
    y = rng.normal(x[:, 0], abs(x[:, 1]))
    y[::997] = np.nan
    options = asking_for(kind, rows)
    fit = jaxreg.fit(Linear(), x, y, weights=weights, **options)
    close(fit.cov, sandwich(x, y, weights, **options), atol=1e-14)


@pytest.mark.parametrize("kind", KINDS)
def test_a_sandwich_with_timestamps_and_a_collinear_column(kind):
    x, y = planes()
    x, options = np.round(x * 100), asking_for(kind)
    fit = jaxreg.fit(Linear(), np.column_stack([x + 1.7e9, x[:, 0] - x[:, 1]]), y, **options)
    errors = np.sqrt(sandwich(x, y, np.ones(ROWS), **options).diagonal())
    close(fit.stderr["coef"], [*errors[1:], np.inf])
    close(fit.f_test, jaxreg.fit(Linear(), x, y, **options).f_test)


def test_the_overall_test_of_many_columns():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        x = np.eye(61)[np.arange(1000) % 61, 1:]
        y = rng.normal(x @ rng.normal(size=60))
        fit = jaxreg.fit(Linear(), np.column_stack([x, x[:, :9].sum(1)]), y, covariance="HC1")
        slopes, cov = fit.params["coef"][:60], sandwich(x, y, np.ones(1000), "HC1")[1:, 1:]
        close(fit.f_test.statistic, slopes @ np.linalg.solve(cov, slopes) / 60)


def test_quasi_scales_by_the_pearson_dispersion(solve):
    x, y = planes()
    y = np.round(np.exp(y))
    plain, quasi = (
        solve(Linear(), x, y, None, loss=Poisson(), covariance=c) for c in (None, "quasi")
    )
    dispersion = (plain.residuals**2 / plain.fitted).sum() / (ROWS - 4)
    close(quasi.cov, plain.cov * dispersion)
    ratios = quasi.params["coef"] / quasi.stderr["coef"]
    close(quasi.pvalues["coef"], 2 * stats.t.sf(abs(ratios), ROWS - 4))
    assert np.isnan(quasi.aic) and np.isfinite(plain.aic)


def test_clusters_set_the_degrees_of_freedom():
    x, y = planes()
    labels = np.array(list("abcdef"), object).repeat(10)
    y[:10], labels[15] = np.nan, None
    fit = jaxreg.fit(Linear(), x, y, cluster=labels)
    assert (fit.n_obs, fit.n_dropped) == (49, 11)
    half = vector(fit.conf_int()[1]) - vector(fit.params)
    close(half, stats.t.ppf(0.975, 4) * vector(fit.stderr))


@pytest.mark.core
def test_correlated_errors_with_missing_rows(solve):
    x, y = planes()
    x[3, 0] = y[30:35] = np.nan
    is_used = ~np.isnan(x[:, 0] + y)
    own = SERIAL[np.ix_(is_used, is_used)]
    whole = np.column_stack([np.ones(ROWS), x, y])[is_used]
    white = np.linalg.solve(np.linalg.cholesky(own), whole)
    estimates, (rss,), *_ = np.linalg.lstsq(white[:, :4], white[:, 4])
    noise = stats.multivariate_normal(whole[:, :4] @ estimates, own * rss / len(own))
    fit = solve(Linear(), x, y, None, noise_cov=SERIAL * 1e-8)
    close(vector(fit.params), estimates)
    close(fit.cov, np.linalg.inv(white[:, :4].T @ white[:, :4]) * rss / (len(own) - 4))
    close(fit.loglik, noise.logpdf(whole[:, 4]))
    close(fit.residuals[is_used], whole[:, 4] - noise.mean)


def test_correlated_errors_in_a_large_batch():
    fits = assert_lanes_match(Linear(), *awkward(*planes((COUNT, ROWS))), noise_cov=SERIAL)
    assert fits.converged.sum() == COUNT - 2


def test_a_diagonal_noise_cov_is_weights():
    problem, weights = (Linear(), *planes()), np.linspace(1, 9, ROWS)
    agree(
        jaxreg.fit(*problem, noise_cov=np.diag(1 / weights)), jaxreg.fit(*problem, weights=weights)
    )


def test_datasets_may_have_their_own_clusters():
    x, y = planes()[0], planes((3, ROWS))[1]
    labels = np.arange(ROWS) % np.array([[5], [8], [30]])
    fits = jaxreg.fit_batch(Linear(), x, y, cluster=each(labels))
    for i in range(3):
        close(fits.cov[i], sandwich(x, y[i], np.ones(ROWS), cluster=labels[i]))


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"covariance": "HC4"}, "covariance"),
        ({"covariance": "HC3", "cluster": np.arange(ROWS)}, "cluster"),
        ({"cluster": np.arange(ROWS - 1)}, "cluster"),
        ({"noise_cov": SERIAL[1:, 1:]}, "noise_cov"),
        ({"noise_cov": np.triu(SERIAL)}, "noise_cov"),
        ({"noise_cov": SERIAL - np.eye(ROWS)}, "noise_cov"),
        ({"noise_cov": np.ones((ROWS, ROWS))}, "noise_cov"),
        ({"noise_cov": SERIAL * np.nan}, "noise_cov"),
        ({"noise_cov": SERIAL, "weights": 2}, "noise_cov"),
        ({"noise_cov": SERIAL, "loss": Gamma()}, "noise_cov"),
    ],
)
def test_refusals(options, name):
    x, y = planes()
    with pytest.raises(ValueError, match=name):
        jaxreg.fit(Linear(), x, abs(y), **options)
