"""Batches to time. Each model is written twice: for any array library, and derived by hand."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

import jaxreg
from experiments import reference


class Workload(NamedTuple):
    model: Callable[..., Any]  # model(p, x, xp), with xp = numpy or jax.numpy
    point: Callable[..., Any]  # point(p, x, i) -> value, derivatives
    x: np.ndarray
    y: np.ndarray  # (fits, observations)
    start: np.ndarray  # (parameters,), or (fits, parameters); so are the bounds
    bounds: tuple[np.ndarray, np.ndarray] | None = None
    is_poisson: bool = False
    damping: float = 1e-3  # the first, at which the hand-compiled loop does best

    @property
    def has_own_x(self) -> bool:
        return self.x.shape == self.y.shape

    def by_dataset(self, values: np.ndarray) -> np.ndarray:
        return np.broadcast_to(values, (len(self.y), self.start.shape[-1]))

    def sample(self, count: int) -> "Workload":
        """About `count` datasets, spread evenly."""
        rows = slice(None, None, max(1, len(self.y) // count))
        return self._replace(
            x=self.x[rows] if self.has_own_x else self.x,
            y=self.y[rows],
            start=self.by_dataset(self.start)[rows],
            bounds=self.bounds and tuple(self.by_dataset(side)[rows] for side in self.bounds),
        )

    def fit(self) -> jaxreg.Fit:
        def marked(values: np.ndarray) -> Any:
            return jaxreg.each(values) if values.ndim == 2 else values

        return jaxreg.fit_batch(
            lambda p, x: self.model(p, x, jnp),
            jaxreg.each(self.x) if self.has_own_x else self.x,
            self.y,
            marked(self.start),
            bounds=self.bounds and tuple(map(marked, self.bounds)),
            loss=jaxreg.losses.Poisson() if self.is_poisson else None,
            progress=False,
        )


def _means(model: Any, x: np.ndarray, ranges: list[Any], fits: int, rng: Any) -> np.ndarray:
    return model([rng.uniform(low, high, (fits, 1)) for low, high in ranges], x, np)


def decay(fits: int) -> Workload:
    def model(p: Any, x: Any, xp: Any) -> Any:
        return p[0] * xp.exp(-p[1] * x) + p[2]

    def point(p: Any, x: Any, i: int) -> Any:
        e = np.exp(-p[1] * x[i])
        return p[0] * e + p[2], (e, -p[0] * x[i] * e, 1.0)

    rng, x = np.random.default_rng(0), np.linspace(0, 10, 64)
    y = rng.normal(_means(model, x, [(2, 10), (0.3, 1.5), (0, 1)], fits, rng), 0.05)
    return Workload(model, point, x, y, np.array([5.0, 1.0, 0.5]))


def spot(fits: int) -> Workload:
    def model(p: Any, x: Any, xp: Any) -> Any:
        return p[0] * xp.exp(-((x[0] - p[1]) ** 2 + (x[1] - p[2]) ** 2) / (2 * p[3] ** 2)) + p[4]

    def point(p: Any, x: Any, i: int) -> Any:
        dx, dy, w = x[0, i] - p[1], x[1, i] - p[2], 1 / (p[3] * p[3])
        q = (dx * dx + dy * dy) * w
        e = np.exp(-0.5 * q)
        ae = p[0] * e
        return ae + p[4], (e, ae * dx * w, ae * dy * w, ae * q / p[3], 1.0)

    rng, x = np.random.default_rng(0), np.indices((7, 7), float).reshape(2, -1)
    ranges = [(300, 700), (2.5, 3.5), (2.5, 3.5), (0.9, 1.3), (8, 12)]
    y = rng.poisson(_means(model, x, ranges, fits, rng)).astype(float)
    return Workload(model, point, x, y, np.array([500.0, 3.0, 3.0, 1.1, 10.0]))


def biexponential(fits: int) -> Workload:
    def model(p: Any, x: Any, xp: Any) -> Any:
        return p[0] * xp.exp(-p[1] * x) + p[2] * xp.exp(-p[3] * x)

    def point(p: Any, x: Any, i: int) -> Any:
        e, f = np.exp(-p[1] * x[i]), np.exp(-p[3] * x[i])
        return p[0] * e + p[2] * f, (e, -p[0] * x[i] * e, f, -p[2] * x[i] * f)

    rng, x = np.random.default_rng(0), np.geomspace(0.02, 10, 32)
    y = rng.normal(_means(model, x, [(1, 3), (2, 8), (1, 3), (0.2, 1)], fits, rng), 0.05)
    return Workload(model, point, x, y, np.array([2.0, 4.0, 2.0, 0.5]))


def poisson_spot(fits: int) -> Workload:
    return spot(fits)._replace(is_poisson=True)


def mri() -> Workload:
    def model(p: Any, x: Any, xp: Any) -> Any:
        return xp.abs(p[0] + p[1] * xp.exp(-x / p[2]))

    def point(p: Any, x: Any, i: int) -> Any:
        rate = 1 / p[2]
        e = np.exp(-x[i] * rate)
        value = p[0] + p[1] * e
        sign = 1.0 if value >= 0 else -1.0
        return sign * value, (sign, sign * e, sign * p[1] * e * x[i] * rate * rate)

    x, y = reference.batch("mri_t1.npz")
    top = y.max(1)
    return Workload(
        model, point, x, y, np.stack([top, -2 * top, np.full(len(y), 0.3)], 1), damping=0.1
    )


def dose_response() -> Workload:
    """`x` is the logarithm of the dose."""

    def model(p: Any, x: Any, xp: Any) -> Any:
        return p[0] + (p[1] - p[0]) / (1 + xp.exp(p[2] * (x - p[3])))

    def point(p: Any, x: Any, i: int) -> Any:
        share = 1 / (1 + np.exp(p[2] * (x[i] - p[3])))
        slope = (p[1] - p[0]) * share * (1 - share)
        value = p[0] + (p[1] - p[0]) * share
        return value, (1 - share, share, -slope * (x[i] - p[3]), slope * p[2])

    doses, y = reference.batch("dose_response.npz")
    x = np.log(doses)

    def with_midpoint(others: list[float], midpoint: np.ndarray) -> np.ndarray:
        return np.column_stack([np.tile(others, (len(y), 1)), midpoint])

    bounds = with_midpoint([0, 0.5, 0.2], x.min(1) - 3), with_midpoint([1, 1.5, 5], x.max(1) + 3)
    return Workload(model, point, x, y, with_midpoint([0.1, 1, 1], x.mean(1)), bounds)


SIMULATED = (decay, spot, biexponential, poisson_spot)
REAL = (mri, dose_response)
