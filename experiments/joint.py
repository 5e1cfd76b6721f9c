"""Time shared parameters and errors in x beside their peers: python -m experiments.joint"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import odrpack
from scipy import optimize

import jaxreg
from experiments.timing import side_by_side

START, NOISE = np.array([4.0, 1.0, 0.5]), 0.05
_LOOPED = 300  # a loop is timed on so many datasets, and scaled up


class Contest(NamedTuple):
    name: str
    ours: Callable[[], jaxreg.Fit]
    peers: dict[str, Callable[[], Any]]  # each gives rates, for the first of the datasets
    loop_share: float = 1.0


def decay(p: Any, x: Any, xp: Any = jnp) -> Any:
    return p[0] * xp.exp(-p[1] * x) + p[2]


def slopes(p: np.ndarray, x: np.ndarray) -> np.ndarray:
    fall = np.exp(-p[1] * x)
    return np.stack([fall, -p[0] * x * fall, np.ones_like(x)])


def by_odrpack(x: np.ndarray, y: np.ndarray) -> dict[str, Callable[[], Any]]:
    def fitter(**derivatives: Any) -> Callable[[], Any]:
        options = derivatives | {"weight_x": NOISE**-2, "weight_y": NOISE**-2}
        return lambda: [
            odrpack.odr_fit(lambda x, p: decay(p, x, np), *own, START, **options).beta[1]
            for own in zip(x[:_LOOPED], y[:_LOOPED], strict=True)
        ]

    return {
        "odrpack": fitter(),
        "odrpack with derivatives": fitter(
            jac_beta=lambda x, p: slopes(p, x), jac_x=lambda x, p: -p[0] * p[1] * np.exp(-p[1] * x)
        ),
    }


def errors_in_x(rng: np.random.Generator, count: int, points: int) -> Contest:
    true_x = np.linspace(0, 4, points)
    x, y = rng.normal([[true_x], [decay([5, 1.2, 1], true_x, np)]], NOISE, (2, count, points))

    def ours() -> jaxreg.Fit:
        noise: Any = {"sigma": NOISE, "x_sigma": NOISE}
        if count == 1:
            return jaxreg.fit(decay, x[0], y[0], START, **noise)
        return jaxreg.fit_batch(decay, jaxreg.each(x), y, START, **noise)

    name = f"x_sigma, {count:,} x {points:,} points"
    return Contest(name, ours, by_odrpack(x, y), min(_LOOPED / count, 1))


def shared_rate(rng: np.random.Generator, count: int) -> Contest:
    x = np.linspace(0, 4, 64)
    heights, offsets = rng.uniform([[[1]], [[0]]], [[[5]], [[1]]], (2, count, 1))
    y = rng.normal(decay([heights, 1.2, offsets], x, np), NOISE)

    def dense() -> list[float]:
        def split(v: np.ndarray) -> list[Any]:
            return [v[1 : count + 1, None], v[0], v[count + 1 :, None]]

        start = np.repeat(START[[1, 0, 2]], [1, count, count])
        return [optimize.leastsq(lambda v: (decay(split(v), x, np) - y).ravel(), start)[0][0]]

    def apart() -> list[float]:
        assert np.isfinite(jaxreg.fit_batch(decay, x, y, START).stderr).all()
        return []

    peers = {"the unshared batch": apart} | ({"SciPy, dense": dense} if count <= 100 else {})
    name = f"shared rate, {count:,} x 64 points"
    return Contest(name, lambda: jaxreg.fit_batch(decay, x, y, START, shared=["p[1]"]), peers)


def contests(rng: np.random.Generator) -> Iterator[Contest]:
    for count, points in ((1, 32), (1, 100_000), (10_000, 32)):
        yield errors_in_x(rng, count, points)
    for count in (5, 100, 100_000, 1_000_000):
        yield shared_rate(rng, count)


def main() -> None:
    for contest in contests(np.random.default_rng(0)):

        def ours(contest: Contest = contest) -> np.ndarray:
            fit = contest.ours()
            return np.reshape([fit.params[..., 1], fit.stderr[..., 1]], (2, -1))

        own, *others = side_by_side([ours, *contest.peers.values()], 7)
        print(f"{contest.name}: {1e3 * own.seconds:,.1f} ms, compiling {own.compile_seconds:.1f} s")
        for name, peer in zip(contest.peers, others, strict=True):
            rates, errors = own.found[:, : len(peer.found)]
            gap = f", within {max(abs(rates - peer.found) / errors):.1g} se" if len(rates) else ""
            print(f"    {peer.seconds / contest.loop_share / own.seconds:.2f} x {name}{gap}")


if __name__ == "__main__":
    main()
