"""Errors in x, judged by closed forms, by ODRPACK and by the problem with every x a parameter."""

import jax
import jax.numpy as jnp
import numpy as np
import odrpack
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import jaxreg
from jaxreg import Status, each, models

RNG = np.random.default_rng(0)
TRUE_X = np.linspace(0, 4, 30)
SX, SY = RNG.uniform(0.02, 0.1, (2, 30))
START = np.array([4.0, 1.0, 0.5])


def decay(p, x, xp=jnp):
    return p[0] * xp.exp(-p[1] * x) + p[2]


def noisy(count, seed):
    x_noise, y_noise = np.random.default_rng(seed).normal(size=(2, count, 30))
    return TRUE_X + SX * x_noise, decay([5, 1.2, 1], TRUE_X, np) + SY * y_noise


XS, YS = noisy(4, 1)
X, Y = XS[0], YS[0]


def odr(function, x, y, start, sigma, x_sigma, **options):
    return odrpack.odr_fit(
        lambda x, p: function(p, x, np),
        x,
        y,
        start,
        weight_x=x_sigma**-2.0,
        weight_y=sigma**-2.0,
        diff_scheme="central",
        sstol=1e-15,
        partol=1e-13,
        maxit=500,
        **options,
    )


def matches(fit, found, rtol=1e-5):
    assert_allclose(fit.params, found.beta, rtol)
    assert_allclose(fit.cov, found.cov_beta, 10 * rtol)
    assert_allclose(fit.rss, found.sum_square, rtol)


@pytest.mark.core
def test_a_line_is_demings():
    x, y = TRUE_X + 0.3 * np.sin(50 * X), 1 + 2 * TRUE_X + 0.5 * np.cos(70 * Y)
    (xx, xy), (_, yy) = np.cov(x, y)
    ratio = (0.5 / 0.3) ** 2
    slope = (yy - ratio * xx + np.sqrt((yy - ratio * xx) ** 2 + 4 * ratio * xy**2)) / (2 * xy)
    fit = jaxreg.fit(models.Polynomial(1), x, y, sigma=0.5, x_sigma=0.3)
    assert_allclose(fit.params["coef"], [y.mean() - slope * x.mean(), slope], 1e-11)
    assert_allclose(fit.fitted_x, x + slope / (slope**2 + ratio) * fit.residuals, atol=1e-11)


def test_a_line_is_yorks():
    x, y = X, 3 - 0.8 * TRUE_X + SY * np.cos(70 * Y)
    slope = 0.0
    for _ in range(100):
        w = 1 / (SY**2 + slope**2 * SX**2)
        u, v = x - w @ x / w.sum(), y - w @ y / w.sum()
        beta = w * (u * SY**2 + slope * v * SX**2)
        slope = (w * beta) @ v / ((w * beta) @ u)
    adjusted = w @ x / w.sum() + beta
    centre = w @ adjusted / w.sum()
    variance = 1 / (w @ (adjusted - centre) ** 2)
    fit = jaxreg.fit(models.Polynomial(1), x, y, sigma=SY, x_sigma=SX)
    assert_allclose(fit.params["coef"], [w @ (y - slope * x) / w.sum(), slope], 1e-11)
    assert_allclose(fit.stderr["coef"] ** 2, [1 / w.sum() + centre**2 * variance, variance], 1e-10)


def test_a_curve_is_odrpacks_alone_and_in_a_batch():
    fits = jaxreg.fit_batch(decay, each(XS), YS, START, sigma=SY, x_sigma=SX, tol=1e-7)
    for i, (x, y) in enumerate(zip(XS, YS, strict=True)):
        found, fit = (
            odr(decay, x, y, START, SY, SX),
            jaxreg.fit(decay, x, y, START, sigma=SY, x_sigma=SX),
        )
        for own in (fit, fits[i]):
            matches(own, found)
            assert_allclose(own.fitted_x, found.xplusd, atol=1e-5)
    scaled = jaxreg.fit(decay, x, y, START, sigma=9 * SY, x_sigma=9 * SX, covariance="quasi")
    assert_allclose(scaled.stderr, found.sd_beta, 1e-4)


def surface(p, x, xp=jnp):
    return p[0] * xp.sin(x[0]) + p[1] * x[0] * x[1] ** 2


def test_several_predictors_in_any_layout():
    x = np.stack([X, np.cos(3 * XS[1]) + 2])
    y = surface([3, 0.4], x, np) + 0.2 * np.cos(70 * Y)
    start, spreads = np.ones(2), np.array([0.05, 0.02])
    found = odr(surface, x, y, start, 0.1, spreads)
    matches(jaxreg.fit(surface, x, y, start, sigma=0.1, x_sigma=spreads), found)
    matches(jaxreg.fit(surface, x, y, start, sigma=0.1, x_sigma=[0.05 + 0 * X, 0.02]), found)
    as_pair = jaxreg.fit(surface, tuple(x), y, start, sigma=0.1, x_sigma=spreads)
    matches(as_pair, found)
    assert_allclose(as_pair.fitted_x, found.xplusd, atol=1e-5)

    def by_name(p, table):
        return surface(p, (table["u"], table["v"]))

    table = pd.DataFrame({"v": x[1], "note": "a", "u": x[0]})
    partly = jaxreg.fit(by_name, table, y, start, sigma=0.1, x_sigma={"u": 0.05})
    matches(partly, odr(surface, x, y, start, 0.1, spreads, fix_x=np.array([False, True])))
    assert partly.fitted_x["v"] is None


def test_a_plane_is_total_least_squares():
    points = np.column_stack([X, np.cos(3 * XS[1]), X - 2 * np.cos(3 * XS[1]) + np.cos(70 * Y) / 9])
    normal = np.linalg.svd(points - points.mean(0))[2][-1]
    table, spreads = pd.DataFrame(points[:, :2], columns=["u", "v"]), {"v": 1, "u": 1}
    fit = jaxreg.fit(models.Linear(), table, points[:, 2], sigma=1, x_sigma=spreads)
    assert_allclose(fit.params["coef"], -normal[:2] / normal[2], 1e-10)


def test_the_most_coordinates_allowed():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 12))
    points = rng.normal(np.column_stack([x, x @ np.arange(12)]), 0.1)
    normal = np.linalg.svd(points - points.mean(0))[2][-1]
    fit = jaxreg.fit(models.Linear(), points[:, :12], points[:, 12], sigma=0.1, x_sigma=0.1)
    assert_allclose(fit.params["coef"], -normal[:12] / normal[12], 1e-8)
    with pytest.raises(ValueError, match="allows 12 coordinates"):
        jaxreg.fit(models.Linear(), points, points[:, 12], sigma=0.1, x_sigma=0.1)


def test_a_complex_y_shares_one_x():
    def turn(p, x, xp=jnp):
        return p[0] * xp.exp(1j * p[1] * x)

    y = turn([2, 0.7], TRUE_X, np) + 0.05 * np.exp(70j * Y)

    def residuals(v):
        gap = (turn(v[:2], v[2:], np) - y) / 0.05
        return np.concatenate([gap.real, gap.imag, (v[2:] - X) / SX])

    best = optimize.least_squares(residuals, [2, 0.7, *X], "3-point", xtol=1e-15, ftol=1e-15)
    fit = jaxreg.fit(turn, X, y, np.array([1.5, 0.6]), sigma=0.05, x_sigma=SX)
    assert_allclose(fit.params, best.x[:2], 1e-7)
    assert_allclose(fit.stderr**2, np.linalg.inv(best.jac.T @ best.jac).diagonal()[:2], 1e-4)


def test_a_wave_is_met_on_its_nearer_side():
    def wave(p, x, xp=jnp):
        return p[0] * xp.sin(p[1] * x + p[2])

    x, y = np.random.default_rng(5).normal([TRUE_X, wave([3, 3, 0.5], TRUE_X, np)], [[0.1], [0.02]])
    fit = jaxreg.fit(wave, x, y, np.array([3.5, 3.1, 0.6]), sigma=0.02, x_sigma=0.1)
    shifts = np.linspace(-6, 6, 60_001)[:, None]

    def chi_squared(p):
        return (((wave(p, x + 0.1 * shifts, np) - y) / 0.02) ** 2 + shifts**2).min(0).sum()

    assert_allclose(fit.rss, chi_squared(fit.params), 1e-4)
    steps = 0.1 * np.linalg.cholesky(fit.cov).T
    assert min(chi_squared(fit.params + step) for step in [*steps, *-steps]) > fit.rss


def test_analyses_use_the_distances():
    fit = jaxreg.fit(decay, X, Y, START, sigma=SY, x_sigma=SX)
    for end in jaxreg.profile(fit):
        held = odr(decay, X, Y, end, SY, SX, fix_beta=np.array([False, True, False]))
        assert_allclose(held.sum_square - fit.rss, 3.841459, 1e-3)
    assert_allclose(jaxreg.bootstrap(fit, 400).stderr[1:], fit.stderr[1:], 0.4)
    x, y = noisy(300, 3)
    fits = jaxreg.fit_batch(decay, each(x), y, START, sigma=SY, x_sigma=SX)
    assert np.mean(list(map(bool, jaxreg.diagnose(fits).findings))) < 0.1


def test_exact_x_is_the_ordinary_fit():
    fit = jaxreg.fit(decay, X, Y, START, sigma=SY, x_sigma=0 * SX)
    plain = jaxreg.fit(decay, X, Y, START, sigma=SY)
    assert_allclose([fit.params, fit.stderr], [plain.params, plain.stderr], 1e-10)


def test_missing_values_drop_their_observations():
    x, y, spread, kept = X.copy(), Y.copy(), SX.copy(), np.arange(30) > 2
    x[0], y[1], spread[2] = np.nan, np.nan, np.nan
    fit = jaxreg.fit(decay, x, y, START, sigma=SY, x_sigma=spread)
    matches(fit, odr(decay, X[kept], Y[kept], START, SY[kept], SX[kept]))
    assert fit.n_dropped == 3


def test_long_columns_are_matched_by_label():
    table = pd.DataFrame({"g": np.arange(4).repeat(30), "x": XS.ravel(), "y": YS.ravel()})
    table = table.assign(sx=np.tile(SX, 4), sy=np.tile(SY, 4))[3:].sample(frac=1, random_state=0)
    noise = {"sigma": table["sy"], "x_sigma": table["sx"].sort_index()}
    fits = jaxreg.fit_batch(decay, table["x"], table["y"], START, by=table["g"], tol=1e-7, **noise)
    for label, own in table.groupby("g"):
        found = odr(decay, *own[["x", "y"]].to_numpy().T, START, *own[["sy", "sx"]].to_numpy().T)
        matches(fits[label], found)
        assert_allclose(fits.fitted_x[table["g"] == label], found.xplusd, atol=1e-5)


def test_units_and_a_distant_origin_do_not_matter():
    plain = jaxreg.fit(decay, X, Y, START, sigma=SY, x_sigma=SX)
    units = np.array([1e8, 1e9, 1e8])
    fit = jaxreg.fit(decay, X * 1e-9, Y * 1e8, START * units, sigma=SY * 1e8, x_sigma=SX * 1e-9)
    assert_allclose(fit.params / units, plain.params, 1e-10)
    later = jaxreg.fit(lambda p, x: decay(p, x - 1.7e9), X + 1.7e9, Y, START, sigma=SY, x_sigma=SX)
    assert_allclose(later.params, plain.params, 1e-5)


def test_intervals_cover_and_a_bad_dataset_is_alone_in_failing():
    x, y = noisy(4000, 2)
    spreads = np.tile(SX, (4000, 1))
    spreads[7, 3] = -1
    fits = jaxreg.fit_batch(decay, each(x), y, START, sigma=SY, x_sigma=spreads)
    assert list(np.flatnonzero(~fits.converged)) == [7] and fits[7].status == Status.BAD_DATA
    lower, upper = fits.conf_int()
    assert_allclose(((lower < [5, 1.2, 1]) & (upper > [5, 1.2, 1])).mean(0), 0.95, atol=0.012)


def test_the_derivative_through_a_fit_is_the_true_one():
    def rate(x, spread):
        fit = jaxreg.fit(decay, x, Y, START, sigma=SY, x_sigma=spread)
        return fit.params[1] + fit.fitted_x[3]

    with jax.enable_x64(True):
        slopes = jax.grad(rate, (0, 1))(X, SX)
    way, step = np.cos(np.arange(30.0)), 1e-6
    in_x = rate(X + step * way, SX) - rate(X - step * way, SX)
    in_spread = rate(X, SX + step * way) - rate(X, SX - step * way)
    assert_allclose(np.array(slopes) @ way, np.array([in_x, in_spread]) / (2 * step), 1e-5)


def test_shared_parameters_take_errors_in_x():
    def stacked(p, x):
        return p["a"][:, None] * jnp.exp(-p["k"] * x) + p["c"][:, None]

    def joint(v):
        p, x = {"a": v[:4], "k": v[4], "c": v[5:9]}, v[9:].reshape(4, 30)
        return np.append((stacked(p, x) - YS) / SY, (x - XS) / SX)

    with jax.enable_x64(True):
        start = np.concatenate([[5] * 4, [1] * 5, XS.ravel()])
        best = optimize.least_squares(joint, start, xtol=1e-14, ftol=1e-14)
    noise = {"sigma": SY, "x_sigma": SX}
    fits = jaxreg.fit_batch(decay, each(XS), YS, START, shared=["p[1]"], tol=1e-6, **noise)
    assert_allclose(fits.params[:, 1], best.x[4], 1e-6)
    assert_allclose(fits.stderr[:, 1] ** 2, np.linalg.inv(best.jac.T @ best.jac)[4, 4], 1e-4)


def test_refusals_name_their_cause():
    for model, options, words in [
        (decay, {"x_sigma": SX}, "x_sigma needs sigma"),
        (decay, {"sigma": SY, "x_sigma": -SX}, "x_sigma must be finite and not negative"),
        (decay, {"sigma": SY, "x_sigma": SX[1:]}, r"x_sigma has shape \(29,\)"),
        (decay, {"sigma": SY, "x_sigma": {"t": SX}}, "x_sigma names 't'"),
        (lambda p, x: decay(p, x - x.mean()), {"sigma": SY, "x_sigma": SX}, "pointwise"),
    ]:
        with pytest.raises(ValueError, match=words):
            jaxreg.fit(model, X, Y, START, **options)
    with pytest.raises(ValueError, match="holds integers"):
        x = {"g": np.arange(30) % 2, "t": X}
        jaxreg.fit(lambda p, x: p[x["g"]] + p[2] * x["t"], x, Y, START, sigma=SY, x_sigma=0.1)
    with pytest.raises(ValueError, match="x_sigma has no meaning for a formula"):
        jaxreg.regress("y ~ x", {"x": X, "y": Y}, sigma=SY, x_sigma=SX)
