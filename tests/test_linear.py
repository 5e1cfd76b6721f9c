"""Linear models by least squares: certified answers, and the same ones by every route."""

import json
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg
from experiments import reference
from jaxreg import Status, each, optimizers
from jaxreg.losses import Binomial, Poisson
from jaxreg.models import Fourier, Linear, Polynomial
from tests.curves import close

ROWS, COUNT = 60, 72  # more datasets than are solved one by one, so the engine takes them
FIGURES = "n_obs dof deviance null_deviance scale loglik aic r2 f_test".split()  # noqa: SIM905
NIST = "Norris Pontius NoInt1 NoInt2 Filip Longley".split()  # noqa: SIM905
NIST += [f"Wampler{i}" for i in range(1, 6)]


def vector(tree):
    return np.hstack(list(tree.values()))


def agree(fit, other, rtol=1e-6):
    """Estimates are compared in standard errors, and the rest relatively."""
    assert fit.status == other.status
    if other.converged:
        errors = np.nan_to_num(vector(other.stderr), nan=1, posinf=1).clip(1e-9)
        close(vector(fit.params) / errors, vector(other.params) / errors, rtol, rtol)
        close(vector(fit.identified), vector(other.identified))
        close(vector(fit.stderr), vector(other.stderr), rtol)
        close([*fit.loss_params.values()], [*other.loss_params.values()], 10 * rtol)
        for name in FIGURES:
            close(
                getattr(fit, name), getattr(other, name), 100 * rtol if name == "f_test" else rtol
            )
    else:
        assert np.isnan(vector(fit.params)).any()


def awkward(x, y):
    """A batch whose first datasets each have a trouble of their own. 6 and 7 cannot be fitted."""
    x, y = x.copy(), y.copy()
    y[1, ::7] = x[1, 3, 1] = np.nan
    x[2, :, 1] = 2 * x[2, :, 0]
    x[3, :, 0] = 1.7e9 + np.round(10 * x[3, :, 0])
    x[4, :, 1] = 3
    x[5] *= [1e-9, 1e9, 1]
    y[6], y[7, 2] = np.nan, np.inf
    return x, y


def assert_lanes_match(model, x, y, rtol=1e-6, **options):
    fits = jaxreg.fit_batch(model, each(x), y, tol=0, **options)
    for i in np.flatnonzero(fits.status[:16] != Status.BAD_DATA):
        try:
            alone = jaxreg.fit(model, x[i], y[i], on_failure="return", **options)
        except ValueError:
            assert fits.status[i] == Status.NO_DATA
        else:
            agree(fits[int(i)], alone, rtol)
    return fits


def planes(shape=(ROWS,), seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (*shape, 3))
    return x, rng.normal(1 + x @ [2, -1, 0.5])


def closed_form(x, y):
    """Estimates and their covariance, with an intercept, from the complete rows."""
    design = np.column_stack([np.ones(len(y)), x])
    is_used = ~np.isnan(design.sum(1) + y)
    design, y = design[is_used], y[is_used]
    estimates, (rss,), rank, _ = np.linalg.lstsq(design, y)
    return estimates, np.linalg.inv(design.T @ design) * rss / (len(y) - rank)


@pytest.mark.core
@pytest.mark.skipif(reference.folder() is None, reason=reference.ABSENT)
@pytest.mark.parametrize("name", NIST)
def test_nist(name):
    problems = json.loads((reference.folder() / "nist/linear.json").read_text())
    (known,) = (problem for problem in problems if problem["name"] == name)
    x, has_intercept = np.array(known["x"]).T, known["has_intercept"]
    model = Polynomial(known["degree"]) if has_intercept and x.ndim == 1 else Linear(has_intercept)
    shared = jaxreg.fit_batch(model, x, [known["y"]] * COUNT)[-1]
    for fit in (jaxreg.fit(model, x, known["y"]), shared):
        assert reference.digits(vector(fit.params), known["certified"]) >= 9
        close(vector(fit.stderr), known["certified_sd"], 1e-9, 0 if known["rss"] else 1e-8)
        close(fit.scale, known["residual_sd"], 1e-9, 0 if known["rss"] else 1e-8)
        close(fit.r2, known["r2"], 1e-9)


# The models


@pytest.mark.core
def test_fourier_with_more_unknowns_than_points(solve):
    x, y = np.arange(-2.0, 3), np.array([5.0, 2, 1, 2, 5])
    held, free = solve(Fourier(3), x, y, None, fixed={"a0": 0}), solve(Fourier(3), x, y, None)
    close(held.params["a"], [4.2526, -6.1300, 2.8775], 0, 5e-5)
    assert held.identified["a"].all() and not held.identified["b"].any()
    assert not vector(free.identified).any()
    for fit in (held, free):
        close(fit.fitted, y)
        close(fit.predict(x), y)
        assert fit.converged and fit.dof == 0


def test_fourier_is_the_discrete_transform():
    y = np.random.default_rng(0).normal(size=12)
    fit, spectrum = jaxreg.fit(Fourier(6, period=12), np.arange(12), y), np.fft.rfft(y) / 6
    close(fit.params["a0"], spectrum[0].real)
    close(fit.params["a"][:5] - 1j * fit.params["b"][:5], spectrum[1:6])
    assert list(fit.identified["b"]) == [True] * 5 + [False]  # the last sine is zero at each x


def test_polynomial_is_numpys():
    x, y = planes()
    fit = jaxreg.fit(Polynomial(4), x[:, 0], y)
    estimates, cov = np.polyfit(x[:, 0], y, 4, cov=True)
    close(fit.params["coef"], estimates[::-1])
    close(fit.cov, cov[::-1, ::-1])
    close(fit.predict([-2, 3]), np.polyval(estimates, [-2, 3]))


@pytest.mark.parametrize("name", ["intercept", "coef[1]"])
def test_a_fixed_coefficient_is_an_offset(solve, name):
    x, y = planes()
    x[:, 0] += 1000
    design, at = np.column_stack([np.ones(ROWS), x]), 0 if name == "intercept" else 2
    fit = solve(Linear(), x, y, None, fixed={name: 0.7})
    rest = jaxreg.fit(Linear(False), np.delete(design, at, 1), y - 0.7 * design[:, at])
    close(vector(fit.params), np.insert(rest.params["coef"], at, 0.7))
    close(vector(fit.stderr), np.insert(rest.stderr["coef"], at, 0))
    close(fit.aic, rest.aic)


# Routes


@pytest.mark.parametrize(
    "name", ["GaussNewton", "LevenbergMarquardt", "Newton", "LBFGS", "GradientDescent"]
)
def test_every_optimizer_reaches_the_direct_answer(name):
    x, y = planes()
    y[4] = np.nan
    fit = jaxreg.fit(Linear(), x, y, optimizer=getattr(optimizers, name)())
    agree(fit, jaxreg.fit(Linear(), x, y))
    close(vector(fit.params), closed_form(x, y)[0])


def test_a_large_batch_matches_single_fits():
    fits = assert_lanes_match(Linear(), *awkward(*planes((COUNT, ROWS))))
    assert list(fits.status[6:8]) == [Status.NO_DATA, Status.BAD_DATA]
    assert fits.converged.sum() == COUNT - 2
    assert np.isnan(fits.params["coef"][[2, 4], 1]).all()


def test_a_large_batch_drops_a_combination_of_columns():
    x, y = planes((COUNT, ROWS))
    shares = np.random.default_rng(1).normal(size=(3, COUNT, 1))
    x[..., 2] = shares[0] + shares[1] * x[..., 0] + shares[2] * x[..., 1]
    x[0, 0] = np.nan
    fits = jaxreg.fit_batch(Linear(), each(x), y)
    known = np.array([closed_form(x[i, :, :2], y[i])[0] for i in range(COUNT)])
    close(fits.params["coef"], np.column_stack([known[:, 1:], [np.nan] * COUNT]))


def test_a_large_batch_in_single_precision():
    x, y = planes((COUNT, ROWS))
    options = {"fixed": {"coef[2]": 0.5}, "weights": np.arange(ROWS) % 3}
    fits = jaxreg.fit_batch(Linear(), each(x), y, dtype="float32", **options)
    alone = jaxreg.fit(Linear(), x[5], y[5], dtype="float32", **options)
    for fit in (fits[5], alone):
        assert fit.params["coef"].dtype == fit.cov.dtype == np.float32
        agree(fit, jaxreg.fit(Linear(), x[5], y[5], **options), 1e-3)


@pytest.mark.core
def test_datasets_that_share_a_design():
    x, y = planes()[0], planes((4, COUNT // 4, ROWS))[1]
    x[9, 0] = y[..., 5] = y[0, 1, 7] = y[0, 2] = np.nan
    y[0, 3, 5], y[0, 4, 0] = 1, np.inf
    y[0, 5] *= 1e-30
    fits = jaxreg.fit_batch(Linear(), x, y)
    assert (fits.status[0, 2], fits.status[0, 4]) == (Status.NO_DATA, Status.BAD_DATA)
    assert fits.converged.sum() == COUNT - 2
    for at in zip(*np.nonzero(fits.converged), strict=True):
        estimates, cov = closed_form(x, y[at])
        close(vector(fits[at].params), estimates)
        close(fits.cov[at], cov)


@pytest.mark.parametrize("has_gaps", [False, True])
def test_a_tall_fit(has_gaps):
    x, y = planes((200_000,))
    if has_gaps:
        x[::1001, 2] = y[5::777] = np.nan
    estimates, cov = closed_form(x, y)
    timed = np.column_stack([x[:, 0] + 1e7, x[:, 1:], x[:, 1] - x[:, 2]])
    fit = jaxreg.fit(Linear(), timed, y)
    close(fit.params["coef"], [*estimates[1:], np.nan])
    close(fit.stderr["coef"], [*np.sqrt(cov.diagonal()[1:]), np.inf])
    close(fit.residuals, y - estimates[0] - x @ estimates[1:], 0, 1e-6)


@pytest.mark.parametrize("loss", [None, Binomial()], ids=str)
@pytest.mark.parametrize("has_gaps", [False, True])
def test_a_tall_design_is_not_copied(loss, has_gaps):
    rng = np.random.default_rng(0)
    x, y = rng.random((300_000, 50)), rng.integers(0, 2, 300_000) * 1.0
    if has_gaps:
        x[::1000, 3] = np.nan
    tracemalloc.start()
    try:
        assert np.isfinite(jaxreg.fit(Linear(), x, y, loss=loss).stderr["coef"]).all()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.5 * x.nbytes


def test_jit_and_grad_pass_through_a_linear_fit():
    x, y = planes()
    counts = np.round(np.exp(y / 2))

    def slope(y):
        return jaxreg.fit(Linear(), x, y, loss=Poisson()).params["coef"][0]

    with jax.enable_x64():
        value, gradient = jax.jit(jax.value_and_grad(slope))(jnp.asarray(counts))
    fit = jaxreg.fit(Linear(), x, counts, loss=Poisson())
    close(value, fit.params["coef"][0])
    close(gradient, np.column_stack([np.ones(ROWS), x]) @ fit.cov[1])


# Refusals


@pytest.mark.core
@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda x, y: Linear(link="logistic"), "link"),
        (lambda x, y: Linear("log"), "intercept"),
        (lambda x, y: Polynomial(1.5), "degree"),
        (lambda x, y: Fourier(-1), "order"),
        (lambda x, y: Fourier(2, period=0), "period"),
        (lambda x, y: jaxreg.fit(Linear(), x[1:], y), "shape"),
        (lambda x, y: jaxreg.fit(Linear(), x.T, y), "shape"),
        (lambda x, y: jaxreg.fit(Polynomial(2), x, y), "shape"),
        (lambda x, y: jaxreg.fit(Linear(), np.where(x > 0.9, np.inf, x), y), r"\bx\b"),
        (lambda x, y: jaxreg.fit(Linear(), x, y, weights=y), "weights"),
        (lambda x, y: jaxreg.fit(Linear(), x, y, fixed={"slope": 1}), "slope"),
        (lambda x, y: jaxreg.fit(Linear(), x, y, {"a": 0, "b": 1}), "init"),
        (lambda x, y: jaxreg.fit(Linear(), x, y).predict(x[:, :2]), "3 columns"),
    ],
)
def test_refusals(call, name):
    with pytest.raises((TypeError, ValueError), match=name):
        call(*planes())


def test_a_band_over_many_rows_is_that_of_each_row():
    rng = np.random.default_rng(0)
    fit = jaxreg.fit(Linear(), rng.normal(size=(200, 40)), rng.normal(size=200))
    x = rng.normal(size=(110_000, 40))
    close(np.array(fit.band(x))[:, ::11_000], fit.band(x[::11_000]), 1e-9)


def test_float32_rounding_does_not_hide_a_collinear_column():
    x = np.random.default_rng(0).normal(size=30)
    fit = jaxreg.fit(Linear(), np.c_[x, 0.3 * x], 2 * x + np.sin(9 * x), dtype="float32")
    assert fit.identified["coef"].tolist() == [True, False]


def test_a_polynomial_that_no_coefficients_can_hold_is_a_failure():
    years = np.arange(1990, 2021)
    with pytest.raises(jaxreg.FitError, match="Subtract the middle"):
        jaxreg.fit(Polynomial(6), years, np.sin(years / 4))
    assert jaxreg.fit(Polynomial(6), years[:4] - 1990, years[:4]).dof == 0


def test_one_row_of_predictors_gives_one_prediction():
    fit = jaxreg.fit(Linear(intercept=False), np.eye(2), [3, 4])
    assert fit.predict(np.array([1.0, 2.0])) == pytest.approx(11)
    assert np.shape(fit.predict(np.array([1.0, 2.0]))) == ()


def test_a_family_starts_from_the_init_given():
    x, y, init = np.arange(1.0, 7), [2, 3, 5, 4, 7, 9], {"intercept": 2.0, "coef": -0.1}
    fit = jaxreg.fit(Linear(), x, y, init, loss=Poisson(), max_iter=0, on_failure="return")
    close(vector(fit.last_params), [2, -0.1])
    agree(
        jaxreg.fit(Linear(), x, y, init, loss=Poisson()), jaxreg.fit(Linear(), x, y, loss=Poisson())
    )
