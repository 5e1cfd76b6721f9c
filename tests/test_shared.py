"""Shared parameters, judged by the same problem written as one dense fit."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from jax.scipy.stats import norm
from scipy import optimize, stats

import jaxreg
from jaxreg import Status, each, losses, models

T = np.linspace(0, 4, 24)
INIT = {"a": 1.0, "k": 1.0, "c": 0.5}
COUNT = 5


def decay(p, t):
    return p["a"] * jnp.exp(-p["k"] * t) + p["c"]


def means(count=COUNT, seed=0, k=1.3):
    rng = np.random.default_rng(seed)
    return rng.uniform(20, 60, (count, 1)) * np.exp(-k * T) + rng.uniform(3, 9, (count, 1))


Y = means() + np.random.default_rng(1).normal(size=(COUNT, 24))
COUNTS = np.random.default_rng(2).poisson(means()).astype(float)


def dense(y, shared=("k",), **options):
    def stacked(p, t):
        return decay({n: v if n in shared else v[:, None] for n, v in p.items()}, t) + 0 * y[:, :1]

    init = {"a": 30.0, "k": 1.0, "c": 5.0}
    init = {n: v if n in shared else np.full(len(y), v) for n, v in init.items()}
    return jaxreg.fit(stacked, T, y, init, **options)


def agree(joint, whole, rtol=1e-7):
    for name in INIT:
        for figure in ("params", "stderr", "pvalues"):
            got, wanted = getattr(joint, figure)[name], getattr(whole, figure)[name]
            if figure == "pvalues":
                got, wanted = np.log(got + 1e-300), np.log(wanted + 1e-300)
            np.testing.assert_allclose(got, np.broadcast_to(wanted, got.shape), rtol)
    for figure in ("dof", "edf", "scale", "loglik", "aic", "bic"):
        np.testing.assert_allclose(getattr(joint, figure), getattr(whole, figure), rtol)
    np.testing.assert_allclose(joint.deviance.sum(), whole.deviance, rtol)


@pytest.mark.core
def test_agrees_with_scipy():
    def residuals(v):
        return (v[1:6, None] * np.exp(-v[0] * T) + v[6:, None] - Y).ravel()

    best = optimize.least_squares(residuals, np.ones(11), "3-point", xtol=1e-15, ftol=1e-15)
    cov = np.linalg.inv(best.jac.T @ best.jac) * 2 * best.cost / (Y.size - 11)
    fits = jaxreg.fit_batch(decay, T, Y, INIT, shared=["k"], tol=0)
    for i, fit in enumerate(fits):
        places = [1 + i, 0, 6 + i]
        np.testing.assert_allclose(list(fit.params.values()), best.x[places], 1e-7)
        np.testing.assert_allclose(fit.cov, cov[np.ix_(places, places)], 1e-5)
        assert fit.dof == Y.size - 11
    np.testing.assert_allclose(fits.residuals.ravel(), -best.fun, atol=1e-6)


def normal(mean, y, own):
    return norm.logpdf(y, mean, jnp.exp(own["log_sd"]))


def smooth_huber(mean, y):
    return jnp.sqrt(1 + (mean - y) ** 2)


CASES = {
    "sigma": (Y, {"sigma": np.linspace(0.5, 2, 24)[None]}),
    "quasi": (COUNTS, {"loss": losses.Poisson(), "covariance": "quasi"}),
    "hc3": (Y, {"covariance": "HC3"}),
    "gamma": (Y, {"loss": losses.Gamma()}),
    "function": (Y, {"loss": smooth_huber}),
    "likelihood": (Y, {"loss": losses.Likelihood(normal, {"log_sd": 0.0})}),
    "theta": (
        np.random.default_rng(3).negative_binomial(8, 8 / (8 + means())).astype(float),
        {"loss": losses.NegativeBinomial()},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_agrees_with_the_dense_fit(case):
    y, options = CASES[case]
    init = {"a": 30.0, "k": 1.0, "c": 5.0}
    joint = jaxreg.fit_batch(decay, T, y, init, shared="k", tol=1e-8, **options)
    agree(joint, dense(y, **options), 1e-6)


@pytest.mark.parametrize("shared", [("k", "a"), ("a", "k", "c")])
def test_any_parameters_can_be_shared(shared):
    y = means()[0] + np.random.default_rng(4).normal(size=(COUNT, 24))
    agree(jaxreg.fit_batch(decay, T, y, INIT, shared=shared, tol=0), dense(y, shared))


def test_an_optax_optimizer_fits_the_own_parameters():
    init = {"a": 30.0, "k": 1.0, "c": 5.0}
    fits = jaxreg.fit_batch(decay, T, Y, init, shared=["k"], optimizer=optax.adam(0.1), tol=1e-5)
    agree(fits, dense(Y), 1e-4)


def test_bounds_hold_shared_and_own_parameters():
    for most_k, most_c in ((0.8, 4.5), (5, 6)):
        bounds = {"k": (0, most_k), "c": (None, most_c)}
        joint = jaxreg.fit_batch(decay, T, Y, INIT, shared=["k"], bounds=bounds, tol=0)
        agree(joint, dense(Y, bounds=bounds))
        assert joint.at_bound["c"].any()
        assert (joint.at_bound["k"] == (most_k == 0.8)).all()


def test_bad_and_empty_datasets_take_no_part():
    y = np.vstack([Y[:2], np.full((2, 24), np.nan), Y[2:]])
    y[3] = np.where(T > 1, 1, np.inf)
    fits = jaxreg.fit_batch(decay, T, y, INIT, shared=["k"], tol=0)
    assert list(fits.status[2:4]) == [Status.NO_DATA, Status.BAD_DATA]
    assert np.isnan(fits.params["k"][2:4]).all()
    agree(fits[np.array([0, 1, 4, 5, 6])], dense(Y))


def test_a_dataset_with_no_optimum_of_its_own_spoils_no_other():
    y = 5 + 30 * np.exp(-np.linspace(0.5, 2, COUNT)[:, None] * T) + Y - means()
    spike = np.where(T == 0, 20.0, np.where(T[1] == T, 2.0, 5.0))
    init = {"a": 30.0, "k": 1.0, "c": 5.0}
    fits = jaxreg.fit_batch(decay, T, np.vstack([y, spike]), init, shared=["c"], tol=0)
    assert not fits.converged[-1]
    agree(fits[:-1], dense(y, ["c"]))


def test_datasets_too_short_to_fit_alone_and_of_any_length():
    lengths = [2, 3, 24, 3, 17]
    y = np.where(np.arange(24) < np.array(lengths)[:, None], Y, np.nan)
    labels, times = np.nonzero(y == y)
    order = np.random.default_rng(0).permutation(len(labels))
    columns = T[times][order], y[labels, times][order]
    joint = jaxreg.fit_batch(decay, *columns, INIT, by=labels[order], shared=["k"], tol=0)
    whole = dense(np.nan_to_num(y), weights=1.0 * (y == y))
    agree(joint, whole, 1e-6)


def test_a_shared_parameter_that_the_own_ones_absorb_is_not_identified():
    def scaled(p, t):
        return p["gain"] * p["a"] * jnp.exp(-p["k"] * t) + p["c"]

    joint = jaxreg.fit_batch(scaled, T, Y, INIT | {"gain": 2.0}, shared=["gain", "k"], tol=0)
    whole = dense(Y)
    assert joint.converged.all()
    assert np.isinf([joint.stderr["gain"], joint.stderr["a"]]).all()
    np.testing.assert_allclose(joint.stderr["c"], whole.stderr["c"], 1e-6)
    np.testing.assert_allclose(joint.stderr["k"], whole.stderr["k"], 1e-6)
    assert (joint.dof == whole.dof).all()


def test_a_shared_parameter_that_runs_off_fails_every_dataset():
    spikes = np.where(T == 0, 5.0, np.where(T[1] == T, -0.5, 0)) * np.arange(1, 6)[:, None]
    fits = jaxreg.fit_batch(decay, T, spikes, INIT, shared=["k"])
    assert (fits.status == Status.UNBOUNDED).all()
    short = jaxreg.fit_batch(decay, T, Y, INIT | {"k": 20.0}, shared=["k"], max_iter=2)
    assert (short.status == Status.MAX_ITER).all()


@pytest.mark.parametrize("unit", [1e-9, 1e9])
@pytest.mark.parametrize("start", [0.02, 15.0])
def test_units_and_a_poor_start_do_not_matter(unit, start):
    init = {"a": unit, "k": start * unit, "c": 0.0}
    fits, plain = jaxreg.fit_batch(decay, T / unit, Y * unit, init, shared=["k"], tol=0), dense(Y)
    np.testing.assert_allclose(fits.params["k"] / unit, plain.params["k"], 1e-9)
    np.testing.assert_allclose(fits.stderr["a"] / unit, plain.stderr["a"], 1e-7)


@pytest.mark.parametrize("offset", [10.0, 30.0, 200.0])
def test_a_poor_shared_start_traps_no_dataset(offset):
    y = (
        Y
        - means()
        + np.linspace(5, 100, COUNT)[:, None] * np.exp(-np.linspace(3, 0.5, COUNT)[:, None] * T)
    )
    fits = jaxreg.fit_batch(decay, T, y, INIT | {"c": offset}, shared=["c"], tol=0)
    agree(fits, dense(y, ["c"]), 1e-6)


def test_a_large_batch_has_honest_errors():
    rng, count = np.random.default_rng(5), 6000
    truth = means(count)
    fits = jaxreg.fit_batch(
        decay, T, (truth + rng.normal(size=truth.shape)).reshape(60, 100, 24), INIT, shared=["k"]
    )
    assert fits.converged.all()
    assert abs(fits.params["k"][0, 0] - 1.3) < 3 * fits.stderr["k"][0, 0] < 0.003
    lower, upper = (end["a"].ravel() for end in fits.conf_int())
    a = (truth[:, 0] - truth[:, -1]) / (1 - np.exp(-1.3 * 4))
    assert 0.94 < ((lower < a) & (a < upper)).mean() < 0.96


def test_compare_asks_whether_to_share():
    joint = jaxreg.fit_batch(decay, T, Y, INIT, shared=["k"], tol=0)
    apart = jaxreg.fit_batch(decay, T, Y, INIT, tol=0)
    table, rss = jaxreg.compare(joint, apart), apart.rss.sum()
    ratio = (joint.rss.sum() - rss) / 4 / (rss / 105)
    assert list(table["model"]) == ["decay, shared k", "decay"]
    np.testing.assert_allclose(table["pvalue"][1], stats.f.sf(ratio, 4, 105))
    np.testing.assert_allclose(table["aic"], [dense(Y).aic, dense(Y, ()).aic])
    other = jaxreg.fit_batch(decay, T, Y, INIT, shared=["a", "c"])
    assert jaxreg.compare(other, joint)["test"][1] == "none: not nested"


def test_results_keep_the_joint_figures():
    fits = jaxreg.fit_batch(decay, T, Y, INIT, shared=["k"], tol=0)
    one, whole = pickle.loads(pickle.dumps(fits[3])), dense(Y)
    np.testing.assert_allclose([one.aic, one.scale], [whole.aic, whole.scale])
    area = whole.derive(lambda p: p["a"][3] / p["k"])
    np.testing.assert_allclose(one.derive(lambda p: p["a"] / p["k"]), area)
    tests = (jaxreg.test(own, lambda p: p["k"] - 1.25).pvalue for own in (one, whole))
    np.testing.assert_allclose(*tests)
    assert "k (shared)" in str(one) and "109 degrees of freedom" in str(fits)


def test_regress_shares_a_slope_as_an_analysis_of_covariance():
    table = pd.DataFrame(
        {"g": np.arange(COUNT).repeat(24), "t": np.tile(T, 5), "y": COUNTS.ravel()}
    )
    joint = jaxreg.regress("y ~ t", table, by="g", shared=["t"], loss=losses.Poisson(), tol=0)
    whole = jaxreg.regress("y ~ 0 + C(g) + t", table, loss=losses.Poisson())
    for figure in ("params", "stderr"):
        *levels, slope = getattr(whole, figure).values()
        np.testing.assert_allclose(getattr(joint, figure)["Intercept"], levels, 1e-6)
        np.testing.assert_allclose(getattr(joint, figure)["t"], slope, 1e-6)


def test_a_self_starting_model_needs_no_init():
    fits = jaxreg.fit_batch(models.Exponential(), T * 1e-6, Y, shared=["rate"], tol=0)
    np.testing.assert_allclose(fits.params["rate"], dense(Y).params["k"] * 1e6, 1e-8)


def test_shared_peaks_need_not_appear_together():
    x, rng = np.linspace(0, 10, 80), np.random.default_rng(5)
    peaks = np.exp(-0.5 * ((x - np.array([[3.0], [6.0]])) / 0.5) ** 2)
    y = rng.normal(np.repeat([[4, 0], [0, 6]], 3, 0) @ peaks, 0.1)
    shared = [f"p[{i}].{name}" for i in (0, 1) for name in ("center", "sigma")]
    fits = jaxreg.fit_batch(models.Gaussian() + models.Gaussian(), x, y, shared=shared)
    np.testing.assert_allclose([own["center"] for own in fits[0].params], [3, 6], atol=0.02)


def test_refusals_name_their_cause():
    def call(**options):
        return jaxreg.fit_batch(decay, T, Y, INIT, **{"shared": ["k"]} | options)

    for options, words in [
        ({"shared": ["kk"]}, "shared names 'kk'"),
        ({"shared": {"k": 1}}, "shared must list"),
        ({"fixed": {"k": 1}}, "which fixed holds"),
        ({"cluster": T > 1}, "shared cannot be used with cluster"),
        ({"bounds": {"k": (each(np.arange(5.0)), each(np.arange(5.0) + 1))}}, "leave no value"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            call(**options)
    with pytest.raises(ValueError, match="shared cannot be used under jit"):
        jax.jit(call)()
    with pytest.raises(TypeError, match="shared"):
        jaxreg.fit(decay, T, Y[0], INIT, shared=["k"])
    for analysis in (jaxreg.bootstrap, jaxreg.profile, jaxreg.diagnose, jaxreg.cross_validate):
        with pytest.raises(ValueError, match="shared does not allow"):
            analysis(call())
