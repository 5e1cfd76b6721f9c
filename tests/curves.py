"""Small problems that many tests share, so that they also share their compilations."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np

import jaxreg

X = np.arange(6.0)
Y = np.array([1.1, 2.9, 5.2, 6.8, 9.1, 10.9])
S = np.array([0.1, 0.1, 0.2, 0.2, 0.4, 0.4])
LINE = {"a": 0.0, "b": 1.0}

T = np.linspace(0, 5, 24)
DECAY = {"a": 1.0, "k": 1.0, "c": 0.1}


def line(p, x):
    return p["a"] + p["b"] * x


def decay(p, t):
    return p["a"] * jnp.exp(-p["k"] * t) + p["c"]


def decays(shape=(), seed=0, t=T):
    """Noisy decays, each with its own truth."""
    rng = np.random.default_rng(seed)
    a, k, c = (rng.uniform(*span, (*shape, 1)) for span in ((2, 5), (0.5, 1.5), (0.5, 1)))
    return rng.normal(a * np.exp(-k * t) + c, 0.05)


def flat(tree):
    """A dict of figures as an array, with the parameters on the last axis."""
    return np.stack(list(tree.values()), -1)


def close(actual, expected, rtol=1e-6, atol=0.0):
    actual, expected = (flat(v) if isinstance(v, dict) else v for v in (actual, expected))
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)


def in_batch(model, x, y, init, **options):
    """`fit`, by way of the middle dataset of a batch of three."""
    stack = np.ma.stack if np.ma.isMA(y) else np.stack
    return jaxreg.fit_batch(model, x, stack([y] * 3), init, **{"tol": 1e-8} | options)[1]


def least_squares_line(x, y, weights=1.0):
    """The estimates and the unscaled covariance, in closed form."""
    design = np.stack([np.ones_like(x), x], 1)
    inverse = np.linalg.inv(design.T * weights @ design)
    return inverse @ (design.T * weights @ y), inverse


@contextlib.contextmanager
def compilations():
    """Collects one entry for each program that is compiled."""
    seen = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
