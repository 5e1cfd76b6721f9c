"""Data and parameters as users have them."""

from typing import NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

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

WHOLE = np.array([10, 120, 50, 200, 180, 250])
COLUMNS = {
    "list": np.ndarray.tolist,
    "tuple": lambda a: tuple(a.tolist()),
    "jax": jnp.asarray,
    "uint8": lambda a: a.astype(np.uint8),
    "float16": lambda a: a.astype(np.float16),
    "longdouble": lambda a: a.astype(np.longdouble),
    "big-endian": lambda a: a.astype(">f4"),
    "bfloat16": lambda a: jnp.asarray(a, jnp.bfloat16),
    "object": lambda a: a.astype(object),
    "column": lambda a: a[:, None],
    "nullable": lambda a: pd.Series(a, dtype="Int64"),
    "polars": pl.Series,
    "arrow": pa.array,
}
GAPS = {
    "nan": lambda v: np.array(v, float),
    "none": list,
    "mask": lambda v: np.ma.masked_equal([item or -7 for item in v], -7),
    "pandas": lambda v: pd.Series(v, dtype="Int64"),
    "pandas-arrow": lambda v: pd.Series(v, dtype="float64[pyarrow]"),
    "polars": pl.Series,
    "arrow": pa.array,
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_any_ordinary_column(kind):
    fit = jaxreg.fit(
        lambda p, x: line(p, x * x), COLUMNS[kind](WHOLE), COLUMNS[kind](WHOLE[::-1]), LINE
    )
    close(fit.params, least_squares_line(WHOLE**2.0, WHOLE[::-1])[0], 1e-10)


def test_booleans():
    fit = jaxreg.fit(
        line, X > 2, pd.Series([True, False, None, True, True, True], dtype="boolean"), LINE
    )
    close(fit.params, [0.5, 0.5])


@pytest.mark.parametrize("argument", ["x", "y", "sigma", "weights"])
@pytest.mark.parametrize("kind", GAPS)
def test_missing_means_missing(kind, argument):
    clean = {"x": X, "y": Y} | {argument: WHOLE}
    given = clean | {argument: GAPS[kind]([10, 120, None, 200, 180, 250])}
    fit = jaxreg.fit(line, init=LINE, **given)
    without = jaxreg.fit(line, init=LINE, **{name: np.delete(v, 2) for name, v in clean.items()})
    for name in ("params", "stderr", "loglik", "r2", "dof"):
        close(getattr(fit, name), getattr(without, name), 1e-9)
    assert fit.n_dropped == 1 and list(np.isnan(fit.residuals)) == list(X == 2)


def test_missing_x_in_one_dataset_of_a_batch():
    x = np.stack([X + 1] * 2)
    x[0, 3] = np.nan
    fits = jaxreg.fit_batch(
        lambda p, x: line(p, jnp.log(x)), jaxreg.each(x), [Y, Y], LINE, tol=1e-8
    )
    close(fits[0].params, least_squares_line(np.log(X + 1), Y, X != 3)[0])
    assert list(fits.n_dropped) == [1, 0]


def test_a_zero_weight_removes_the_row(solve):
    fit = solve(line, np.append(X, 9), np.append(Y, 1e6), LINE, weights=[1] * 6 + [0])
    without = jaxreg.fit(line, X, Y, LINE)
    for name in ("params", "stderr", "loglik", "r2", "n_obs", "n_dropped"):
        close(getattr(fit, name), getattr(without, name))


def test_labelled_columns_are_matched_by_label():
    x, y, s = (pd.Series(values, list("abcdef")) for values in (X, Y, S))
    close(
        jaxreg.fit(line, x[::-1], y, LINE, sigma=s.sample(6, random_state=0)).params,
        [1.044066, 1.958872],
    )


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize("reads_by_name", [True, False])
def test_a_table_as_x_predicts_in_any_column_order(table, reads_by_name):
    def model(p, x):
        return p[0] * x["u"] + p[1] * x["v"] if reads_by_name else x @ p

    fit = jaxreg.fit(model, table({"u": X, "v": X**2}), 3 * X - X**2, np.ones(2))
    close(fit.predict(table({"v": [100], "u": [10]})), [-70])


def test_missing_values_in_a_column_that_the_model_never_reads_drop_nothing():
    table = pd.DataFrame({"t": X, "note": list("abcdef"), "other": [np.nan] * 3 + [1] * 3})
    assert jaxreg.fit(lambda p, x: line(p, x["t"]), table, Y, LINE).n_obs == 6


def test_integer_x_can_index():
    fit = jaxreg.fit(lambda p, group: p[group], np.array([0, 1, 0, 1, 2, 2]), Y, np.zeros(3))
    close(fit.params, [3.15, 4.85, 10])


class Peak(NamedTuple):
    height: float
    center: float


def test_names_are_paths_in_the_order_written():
    init = {"z": 0.0, "peak": Peak(1.0, 2.0), "coef": np.zeros(2), "more": [0.0, {"m": 0.0}]}

    def model(p, x):
        bump = p["peak"].height * jnp.exp(-((x - p["peak"].center) ** 2))
        return bump + p["z"] + p["coef"] @ jnp.stack([x, x**2]) + p["more"][0] + p["more"][1]["m"]

    y = 3 * np.exp(-((T - 2.5) ** 2)) + 1 + 0.5 * T
    fit = jaxreg.fit(model, T, y, init, fixed={"more": 0, "coef[1]": 0}, bounds={"peak": (0, None)})
    paths = "z peak.height peak.center coef[0] coef[1] more[0] more[1].m"
    assert fit.names == paths.split() and list(fit.params) == list(init)
    close([fit.params["z"], *fit.params["peak"], *fit.params["coef"]], [1, 3, 2.5, 0.5, 0])
    assert fit.stderr["coef"][1] == 0 and not fit.cov[4].any()


@pytest.mark.parametrize("init", [[0, 1], (0, 1), np.array([0, 1])], ids=["list", "tuple", "array"])
@pytest.mark.parametrize("bounds", [([-9, 0], [9, 1.5]), {"p[1]": (0, 1.5)}], ids=["pair", "name"])
def test_bare_sequences(init, bounds):
    fit = jaxreg.fit(lambda p, x: p[0] + p[1] * x, X, Y, init, bounds=bounds)
    assert fit.names == ["p[0]", "p[1]"] and type(fit.params) is type(init)
    close(fit.params, [2.25, 1.5])


@pytest.mark.parametrize("upper", [{"b": 1.5, "a": 9}, [9, 1.5], [None, 1.5]], ids=str)
def test_bounds_as_a_pair(upper):
    close(jaxreg.fit(line, X, Y, LINE, bounds=(None, upper)).params, [2.25, 1.5])


def test_an_equinox_module_keeps_its_static_leaves():
    class Unit(eqx.Module):
        gain: jax.Array
        activation: object

    fit = jaxreg.fit(
        lambda m, x: m.activation(m.gain * x), X, np.tanh(0.3 * X), Unit(1.0, jnp.tanh)
    )
    assert fit.names == ["gain"] and fit.params.activation is jnp.tanh
    close(fit.params.gain, 0.3)


def test_several_responses(solve):
    y = np.stack([Y, 2 * Y], 1)
    fit = solve(
        lambda p, x: p["a"] + x[:, None] * p["b"],
        X,
        y,
        {"a": np.zeros(2), "b": np.ones(2)},
        sigma=[[1, 2]] * 6,
    )
    close(fit.params["b"], [1.977143, 3.954286])
    close(fit.stderr["b"], np.array([1, 2]) / np.sqrt(17.5))


def test_an_ode_with_reverse_mode_derivatives_only(solve):
    def integrated(p, t):
        term, control = diffrax.ODETerm(lambda t, y, k: -k * y), diffrax.PIDController(1e-9, 1e-9)
        settings = {"saveat": diffrax.SaveAt(ts=t), "stepsize_controller": control}
        path = diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 5, 0.1, p["a"], p["k"], **settings)
        return path.ys + p["c"]

    fit, exact = solve(integrated, T, decays(), DECAY), jaxreg.fit(decay, T, decays(), DECAY)
    close(fit.params, exact.params, 1e-5)
    close(fit.stderr, exact.stderr, 1e-4)
    close(fit.band(T), exact.band(T), 1e-5)


def test_float32_on_request():
    y = decays((500,))
    narrow = jaxreg.fit_batch(decay, T, y, DECAY, dtype="float32")
    wide = jaxreg.fit_batch(decay, T, y, DECAY)
    assert narrow.params["k"].dtype == np.float32 and narrow.converged.all()
    assert abs((flat(narrow.params) - flat(wide.params)) / flat(wide.stderr)).max() < 0.02
    close(narrow.stderr, wide.stderr, 1e-2)
    close(narrow.r2, wide.r2, 1e-5)


def test_more_parameters_than_are_unrolled(solve):
    rng = np.random.default_rng(0)
    design, y = rng.normal(size=(64, 20)), rng.normal(size=64)
    fit = solve(lambda p, x: x @ p, design, y, np.zeros(20))
    close(fit.params, np.linalg.lstsq(design, y)[0])
    close(fit.cov, np.linalg.inv(design.T @ design) * fit.scale**2)
