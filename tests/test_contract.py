"""Every optimizer against every loss, alone and in a batch, with SciPy as the judge."""

import functools
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.stats import norm
from scipy import optimize, special, stats

import jaxreg
from jaxreg import losses, optimizers
from tests.curves import close, flat

T = np.linspace(0, 3, 24)
COUNTS = np.random.default_rng(3).poisson(8 * np.exp(-0.9 * T), (3, 24)).astype(float)
INIT = {"a": 6.0, "k": 0.6}


def fall(p, t):
    return p["a"] * jnp.exp(-p["k"] * t)


@dataclass(frozen=True)
class HalfSteps:
    """A user's own optimizer."""

    curvature = "gauss-newton"

    def init(self, objective, params):
        return ()

    def propose(self, objective, here, state):
        return here.params + objective.solve(here, 0.0).step / 2, state

    def judge(self, objective, here, trial, gain, state):
        return gain > 0, state


def gaussian(mean, y, own):
    return norm.logpdf(y, mean, jnp.exp(own["log_sd"]))


# Each loss, and the same written with SciPy.
LOSSES = {
    "squared": (losses.SquaredError(), lambda mean, y, own: (mean - y) ** 2),
    "poisson": (losses.Poisson(), lambda mean, y, own: -stats.poisson.logpmf(y, mean)),
    "function": (optax.huber_loss, lambda mean, y, own: special.huber(1, mean - y)),
    "likelihood": (
        losses.Likelihood(gaussian, {"log_sd": 0.0}),
        lambda mean, y, own: -stats.norm.logpdf(y, mean, np.exp(own[0])),
    ),
}
OPTIMIZERS = {
    "lm": optimizers.LevenbergMarquardt(),
    "gauss-newton": optimizers.GaussNewton(),
    "newton": optimizers.Newton(),
    "descent": optimizers.GradientDescent(),
    "fixed-rate": optimizers.GradientDescent(0.05),
    "lbfgs": optimizers.LBFGS(),
    "adam": optax.adam(0.02),
    "own": HalfSteps(),
}


@functools.cache
def optimum(loss, row):
    def total(v):
        return LOSSES[loss][1](v[0] * np.exp(-v[1] * T), COUNTS[row], v[2:]).sum()

    start = [8, 0.9, 0][: 3 if loss == "likelihood" else 2]
    limits = {"xatol": 1e-10, "fatol": 1e-14, "maxfev": 5000}
    return optimize.minimize(total, start, method="Nelder-Mead", options=limits).x[:2]


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_with_every_loss(optimizer, loss):
    options = {"loss": LOSSES[loss][0], "optimizer": OPTIMIZERS[optimizer]}
    alone = jaxreg.fit(fall, T, COUNTS[0], INIT, **options)
    close(alone.params, optimum(loss, 0), 1e-5)
    batch = jaxreg.fit_batch(fall, T, COUNTS, INIT, **options)
    assert batch.converged.all()
    distance = (flat(batch.params) - [optimum(loss, row) for row in range(3)]) / flat(batch.stderr)
    assert abs(distance).max() < 0.01
    close(batch[0].stderr, alone.stderr, 2e-3)
