import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxreg
from tests.curves import (
    DECAY,
    LINE,
    S,
    T,
    X,
    Y,
    close,
    decay,
    decays,
    flat,
    least_squares_line,
    line,
)

pytestmark = pytest.mark.core


@pytest.fixture(scope="module")
def fit():
    return jaxreg.fit(line, X, Y, LINE)


def test_figures_agree_with_scipy(fit):
    known = stats.linregress(X, Y)
    residuals = Y - known.intercept - known.slope * X
    close(fit.stderr, [known.intercept_stderr, known.stderr])
    close([fit.pvalues["b"], fit.r2], [known.pvalue, known.rvalue**2])
    close(fit.residuals, residuals)
    close([fit.rss, fit.deviance, 4 * fit.scale**2], residuals @ residuals)
    close(fit.loglik, stats.norm.logpdf(residuals, scale=residuals.std()).sum())
    close([fit.aic, fit.bic], np.array([6, 3 * np.log(6)]) - 2 * fit.loglik)
    assert (fit.n_obs, fit.n_dropped, fit.dof, fit.edf) == (6, 0, 4, 2)


def test_intervals_use_t_for_an_estimated_scale_and_z_for_a_known_one(fit):
    known = jaxreg.fit(line, X, Y, LINE, sigma=S)
    for own, law in ((fit, stats.t(4)), (known, stats.norm())):
        close(own.conf_int(0.9)[1], flat(own.params) + law.ppf(0.95) * flat(own.stderr))
    close(known.loglik, stats.norm.logpdf(known.residuals, scale=S).sum())


def test_bands_have_their_closed_form(fit):
    new = np.array([-1, 2.5, 20])
    leverage = 1 / 6 + (new - 2.5) ** 2 / 17.5
    for kind, noise in (("confidence", 0), ("prediction", 1)):
        half = stats.t.ppf(0.975, 4) * fit.scale * np.sqrt(leverage + noise)
        close(fit.band(new, kind), [line(fit.params, new) - half, line(fit.params, new) + half])


def test_a_prediction_band_needs_the_new_sigma():
    fit = jaxreg.fit(line, X, Y, LINE, sigma=S)
    with pytest.raises(ValueError, match="sigma="):
        fit.band([0.0], "prediction")
    half = stats.norm.ppf(0.975) * np.hypot(fit.stderr["a"], 0.3)
    close(fit.band([0.0], "prediction", sigma=0.3)[1], fit.params["a"] + half)


def test_derive_is_the_delta_method(fit):
    a, b = fit.params.values()
    slopes = np.array([-1 / b, a / b**2])
    value, stderr = fit.derive(lambda p: {"root": -p["a"] / p["b"], "both": jnp.array([p["a"], 1])})
    close([value["root"], stderr["root"]], [-a / b, np.sqrt(slopes @ fit.cov @ slopes)])
    close(stderr["both"], [fit.stderr["a"], 0])


def test_predict_takes_a_scalar_and_passes_on_a_gap(fit):
    close(fit.predict(2), line(fit.params, 2))
    close(fit.predict([1, None]), [line(fit.params, 1), np.nan])


def test_to_frame(fit):
    frame = fit.to_frame()
    assert list(frame) == ["name", "estimate", "stderr", "lower", "upper", "pvalue", "status"]
    assert list(frame.name) == ["a", "b"] and set(frame.status) == {"CONVERGED"}
    close(frame.upper, flat(fit.conf_int()[1]))
    fits = jaxreg.fit_batch(decay, T, decays((2, 3)), DECAY)
    row = fits.to_frame().query("axis_0 == 1 and axis_1 == 2 and name == 'k'")
    assert row.estimate.item() == fits.params["k"][1, 2]


def test_the_report(fit):
    for phrase in ("1.97714", "0.0398", "4 degrees of freedom", "R² 0.99838", "Converged"):
        assert phrase in str(fit)


def test_names_stay_text_in_html():
    page = jaxreg.fit(lambda p, x: p["<img src=x>"] * x, X, Y, {"<img src=x>": 1})._repr_html_()
    assert "&lt;img" in page and "<img" not in page


def test_pickling_keeps_everything(solve):
    fit = solve(line, X, Y, LINE, weights=1 / S**2)
    copy = pickle.loads(pickle.dumps(fit))
    assert str(copy) == str(fit)
    close(copy.band(X), fit.band(X), 0)
    close(copy.residuals, fit.residuals, 0)


def test_an_error_pickles_with_its_attempt():
    with pytest.raises(jaxreg.FitError) as caught:
        jaxreg.fit(decay, T, decays(), DECAY, max_iter=2)
    assert pickle.loads(pickle.dumps(caught.value)).fit.n_iter == 2


def test_changing_small_data_afterwards_changes_nothing():
    x, y = X.copy(), Y.copy()
    fit = jaxreg.fit(line, x, y, LINE)
    x[:], y[:] = 0, 0
    close(fit.fitted, np.polyval(least_squares_line(X, Y)[0][::-1], X))


def test_changing_large_data_afterwards_is_noticed():
    y = decays((10_000,))
    fits = jaxreg.fit_batch(decay, T, y, DECAY)
    y += 1
    with pytest.raises(RuntimeError, match="have changed since this fit"):
        _ = fits.residuals


def test_labelled_columns_are_matched_with_each_other():
    x = {"u": pd.Series(X), "v": pd.Series(X**2)[::-1]}
    y = 2 * X + 3 * X**2
    fit = jaxreg.fit(lambda p, x: p[0] * x["u"] + p[1] * x["v"], x, y, np.ones(2))
    close(fit.params, [2, 3])
    close(fit.predict(x), y, atol=1e-9)


def test_a_band_matches_each_sigma_by_label():
    y, sigma = pd.DataFrame([Y, Y], index=["a", "b"]), pd.Series([0.1, 10], index=["a", "b"])
    fits = jaxreg.fit_batch(line, X, y, pd.Series(LINE), sigma=jaxreg.each(sigma))
    lower, upper = fits.band([2.0], "prediction", sigma=jaxreg.each(sigma[::-1]))
    close((upper - lower)[1], 100 * (upper - lower)[0])
    assert fits[~fits.converged].predict(X).shape == (0, 6)


def test_a_prediction_refuses_a_model_that_has_changed():
    gain = [1.0]
    fit = jaxreg.fit(lambda p, x: line(p, gain[0] * x), X, Y, LINE)
    close(fit.predict(X), fit.fitted)
    gain[0] = 2.0
    with pytest.raises(RuntimeError, match="changed since this fit"):
        fit.predict(X)
