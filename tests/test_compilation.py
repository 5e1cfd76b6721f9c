"""Compilation is invisible: shared where it can be, and never stale."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg
from jaxreg.tracing import compiled
from tests.curves import DECAY, LINE, T, X, Y, close, compilations, decay, decays, line

pytestmark = pytest.mark.core


def test_the_count_of_compilations_sees_one():
    with compilations() as seen:
        jax.jit(lambda x: x + 1)(1.0)
    assert len(seen) == 1


def test_a_fresh_lambda_and_a_near_length_compile_nothing():
    def run(length, **options):
        t = np.linspace(0, 5, length)
        fit = jaxreg.fit(lambda p, t: decay(p, t), t, decays(t=t), DECAY, **options)
        assert fit.n_obs == length and fit.r2 > 0.9

    run(50)
    with compilations() as seen:
        run(50), run(53), run(47, tol=1e-4, max_iter=500)
    assert not seen


def test_a_new_batch_size_compiles_nothing():
    jaxreg.fit_batch(decay, T, decays((10,)), DECAY)
    with compilations() as seen:
        for shape in ((1,), (11,), (7, 90), (40_000,)):
            assert jaxreg.fit_batch(
                lambda p, t: decay(p, t), T, decays(shape), DECAY
            ).converged.all()
    assert not seen


def test_a_changed_hand_written_derivative_is_noticed():
    def stderr(slope):
        same = jax.custom_jvp(lambda b: b)
        same.defjvp(lambda b, db: (b[0], slope * db[0]))
        return jaxreg.fit(lambda p, x: same(p) * x, X, Y, 2.0, sigma=1.0).stderr

    close(stderr(1.0), 1.25 * stderr(1.25))


def test_a_changed_attribute_of_a_callable_is_noticed():
    class Scaled:
        def __call__(self, p, x):
            return self.gain * line(p, x)

    model = Scaled()
    for model.gain in (1.0, 2.0):
        close(jaxreg.fit(model, X, Y, LINE).params["b"], 1.977143 / model.gain)


@pytest.mark.parametrize(
    "mixed",
    [
        lambda x: x - x.mean(),
        lambda x: x / len(x),
        lambda x: x[::-1],
        lambda x: x - x[-1],
        jnp.cumsum,
        lambda x: jnp.convolve(x, jnp.array([1.0, 2, 3]), "same"),
        lambda x: abs(jnp.fft.fft(x)),
        lambda x: x * jnp.linspace(1, 2, len(x)),
    ],
    ids=["mean", "len", "reverse", "last", "cumsum", "convolve", "fft", "linspace"],
)
def test_a_model_that_mixes_rows_is_never_padded(mixed):
    x = np.array([3.0, 1, 4, 1.5, 9, 2.6])
    y = 1 + 2 * np.asarray(mixed(x), float)
    y[2] = np.nan
    close(jaxreg.fit(lambda p, x: line(p, mixed(x)), x, y, LINE).params, [1, 2], 1e-5)
    with pytest.raises(ValueError, match="x has a missing value"):
        jaxreg.fit(lambda p, x: line(p, mixed(x)), np.where(x == 4, np.nan, x), y, LINE)


def test_only_so_many_programs_are_kept(monkeypatch):
    def run(power):
        return jaxreg.fit(lambda p, x: p[0] * x**power, X, Y, np.ones(1))

    run(1.25)
    monkeypatch.setattr(compiled, "MOST_PROGRAMS", 0)
    with compilations() as seen:
        run(1.25)
    assert not seen
    run(1.75)
    with compilations() as seen:
        run(1.25)
    assert seen
