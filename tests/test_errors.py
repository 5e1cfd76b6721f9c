"""Input that cannot be meant is refused before any fitting, by name."""

import math

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxreg
from jaxreg import each, losses
from tests.curves import LINE, X, Y, compilations, line

INFINITE = np.where(X == 2, np.inf, X)

ALONE = [
    ({"model": lambda p, x: np.exp(p["a"] * x)}, "model .* jax.numpy"),
    ({"model": lambda p, x: x if p["a"] > 0 else -x}, "model uses a Python if.*jnp.where"),
    ({"model": lambda p, x: math.exp(p["a"]) * x}, "model .* math module"),
    ({"model": lambda p, x: p["k"] * x}, "model reads 'k'"),
    ({"model": lambda p, x: None}, "model must return one array"),
    ({"model": lambda p, x: 1j * p["a"] * x}, "model returns complex values"),
    ({"model": lambda p, x: x[:, None] * x * p["a"]}, r"model predicts shape \(6, 6\)"),
    ({"model": lambda x, a, b: a + b * x}, r"model\(params, x\)"),
    ({"model": "a + b*x"}, "model must be a function"),
    ({"x": X[:5]}, "x and y have the same length"),
    ({"x": INFINITE}, "x has an infinite value"),
    ({"x": list("abcdef")}, "x must hold numbers"),
    ({"x": pd.date_range("2020", periods=6)}, "x must hold numbers.*origin"),
    ({"x": each(X)}, "in x is for fit_batch"),
    ({"x": pd.Series(X, X + 1), "y": pd.Series(Y)}, "x has no entry for the label"),
    ({"y": INFINITE}, "y has an infinite value"),
    ({"y": []}, "y is empty"),
    ({"y": None}, "y must hold numbers"),
    ({"y": [[1, 2], [3]]}, "y is ragged"),
    ({"y": np.stack([Y, Y])}, "use fit_batch"),
    ({"y": -Y, "loss": losses.Poisson()}, "y must be a count"),
    ({"init": None}, "init is needed"),
    ({"init": {"a": np.nan, "b": 1}}, "init must be finite"),
    ({"init": {"a": 1j, "b": 1}}, "init must be real"),
    ({"init": {}}, "init"),
    ({"sigma": -1}, "sigma must be positive"),
    ({"sigma": [1, 2]}, "sigma has shape"),
    ({"sigma": 1, "loss": losses.Poisson()}, "sigma has no meaning"),
    ({"weights": -X}, "weights must be finite and not negative"),
    ({"bounds": {"bb": (0, 1)}}, "bounds names 'bb'.*Did you mean 'b'"),
    ({"bounds": {"b": (1, 0)}}, "bounds must be .* lower <= upper"),
    ({"bounds": {"b": 1}}, "bounds for 'b' must be a pair"),
    ({"bounds": ([0, 0, 0], 1)}, "bounds gives shape"),
    ({"fixed": {"z": 0}}, "fixed names 'z'"),
    ({"fixed": ["a"]}, "fixed must map names"),
    ({"fixed": LINE}, "fixed holds every parameter"),
    ({"fixed": {"a": -1}, "bounds": (0, None)}, "fixed holds 'a' outside its bounds"),
    ({"loss": "huber"}, "loss must be one of"),
    ({"loss": losses.Poisson}, r"write Poisson\(\)"),
    ({"loss": lambda mean, y: jnp.sum((mean - y) ** 2)}, "loss must return one value for each"),
    ({"optimizer": optax.adam}, "optimizer must be an instance"),
    ({"optimizer": "lm"}, "optimizer must be one of"),
    ({"batch_size": 2}, "batch_size has no meaning"),
    ({"batch_size": 7, "optimizer": optax.adam(0.1)}, "batch_size is 7"),
    ({"tol": -1}, "tol must be"),
    ({"max_iter": 1.5}, "max_iter must be a whole number"),
    ({"dtype": "int32"}, "dtype must be"),
    ({"on_failure": "warn"}, "on_failure must be"),
    ({"sigmas": 1}, "no option 'sigmas'. Did you mean 'sigma'"),
]
IN_BATCH = [
    ({"y": np.stack([Y, Y]).T}, "y has shape .* last axes"),
    ({"x": each(np.stack([X] * 3))}, "each.* must begin with the batch's axes"),
    ({"x": INFINITE}, "x has an infinite value"),
    ({"x": np.stack([X, X])}, "no batch.*each"),
    ({"init": {"a": np.zeros(2), "b": 1}}, "init that differs by dataset in each"),
    ({"sigma": [1, 2]}, "sigma has shape"),
    ({"y": Y, "by": [1, 2]}, "by needs a label for each"),
    ({"y": Y, "by": ["a", None] * 3}, "by has a missing label"),
    ({"y": Y, "by": "well"}, "by must be the labels themselves"),
    ({"on_failure": "raise"}, "on_failure"),
]


def refused(function, arguments, pattern):
    with compilations() as seen, pytest.raises((TypeError, ValueError), match=pattern):
        function(**{"model": line, "x": X, "init": LINE} | arguments)
    assert not seen


@pytest.mark.parametrize(("change", "pattern"), ALONE, ids=[text for _, text in ALONE])
def test_fit_refuses(change, pattern):
    refused(jaxreg.fit, {"y": Y} | change, pattern)


@pytest.mark.parametrize(("change", "pattern"), IN_BATCH, ids=[text for _, text in IN_BATCH])
def test_fit_batch_refuses(change, pattern):
    refused(jaxreg.fit_batch, {"y": np.stack([Y, Y])} | change, pattern)
