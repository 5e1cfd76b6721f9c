"""How often a model's own start does as well as the truth: python -m experiments.self_starting

Each truth has its own x, its own units over twelve decades in x and in y, and one of the designs.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxreg
from jaxreg import models

DESIGNS = ("even", "random", "denser at one end", "replicated", "with gaps")


class Draws:
    """Random numbers, a row for each dataset."""

    def __init__(self, count: int, points: int, seed: int, *, shares_x: bool = False) -> None:
        self.rng, self.count, self.points = np.random.default_rng(seed), count, points
        self.design = np.zeros(count, int) if shares_x else np.arange(count) % len(DESIGNS)
        self.shares_x = shares_x
        self.x_unit, self.y_unit = self.for_x(self.log(1e-6, 1e6)), self.log(1e-6, 1e6)

    def uniform(self, low: Any, high: Any) -> np.ndarray:
        return self.rng.uniform(low, high, (self.count, 1))

    def log(self, low: Any, high: Any) -> np.ndarray:
        return np.exp(self.uniform(np.log(low), np.log(high)))

    def sign(self, positive: float = 0.5) -> np.ndarray:
        return np.where(self.uniform(0, 1) < positive, 1.0, -1.0)

    def height(self) -> np.ndarray:
        return self.sign() * self.y_unit

    def level(self) -> np.ndarray:
        return self.uniform(-3, 3) * self.y_unit

    def for_x(self, values: np.ndarray) -> np.ndarray:
        return np.broadcast_to(values[:1], values.shape) if self.shares_x else values

    def positions(self) -> np.ndarray:
        """From 0 to 1, in no order."""
        even = np.linspace(0, 1, self.points)
        pairs = np.arange(self.points) // 2 / ((self.points - 1) // 2)
        random = self.rng.uniform(0, 1, (self.count, self.points))
        designs = [even, random, (10**even - 1) / 9, pairs, even]
        return self.for_x(self.rng.permuted(np.choose(self.design[:, None], designs), axis=1))

    def axis(self) -> tuple[np.ndarray, np.ndarray]:
        """x and its least value, which may be negative or far from zero."""
        low = self.for_x(self.sign() * self.log(0.01, 500)) * self.x_unit
        return low + self.x_unit * self.positions(), low

    def decades(self, least: float, most: float) -> tuple[np.ndarray, np.ndarray]:
        """x from `x_unit` upwards, on a log or a linear scale, and the ratio of its ends."""
        ratio, at = self.for_x(10 ** self.uniform(least, most)), self.positions()
        is_linear = (self.for_x(self.uniform(0, 1)) < 0.5) & (ratio < 100)
        return self.x_unit * np.where(is_linear, 1 + (ratio - 1) * at, ratio**at), ratio


Truth = tuple[Any, Any]  # x, and the parameters


def exponential(d: Draws) -> Truth:
    low = d.for_x(d.uniform(-1, 2) * (d.sign() > 0))
    rate = np.where(d.sign(0.75) > 0, d.log(0.5, min(20, d.points / 2)), -d.log(0.5, 6))
    amplitude = d.height() * np.exp(rate * (low + (rate < 0)))
    params = {"amplitude": amplitude, "rate": rate / d.x_unit, "offset": d.level()}
    return (low + d.positions()) * d.x_unit, params


def two_exponentials(d: Draws) -> Truth:
    slow, height = d.log(1, 5) / d.x_unit, d.height()
    amplitude = np.stack([height, height * d.log(0.3, 3) * d.sign(0.8)])
    rate = np.stack([slow * d.log(3, 15), slow])
    x = d.positions() ** d.for_x(np.where(d.sign() > 0, 1, 2)) * d.x_unit
    return x, {"amplitude": amplitude, "rate": rate, "offset": d.level()}


def peak(*widths: str) -> Callable[[Draws], Truth]:
    def draw(d: Draws) -> Truth:
        x, low = d.axis()
        size = d.log(1 / d.points, 0.3) * d.x_unit
        params = {"height": d.height(), "center": low + d.uniform(0.05, 0.95) * d.x_unit}
        return x, params | {name: size * d.log(len(widths) ** -2, 1) for name in widths}

    return draw


def spot(d: Draws) -> Truth:
    side = round(d.points**0.5) + 3
    low = d.for_x(d.uniform(-20, 20)) * d.x_unit
    x = tuple(low + d.x_unit * axis.ravel() / (side - 1) for axis in np.indices((side, side)))
    x0, y0 = (low + d.uniform(0.1, 0.9) * d.x_unit for _ in range(2))
    sigma = d.log(0.7 / side, 0.35) * d.x_unit
    return x, {"height": d.height(), "x0": x0, "y0": y0, "sigma": sigma, "offset": d.level()}


def logistic(d: Draws) -> Truth:
    (x, low), bottom = d.axis(), d.level()
    center, width = low + d.uniform(0.1, 0.9) * d.x_unit, d.log(0.5 / d.points, 0.25) * d.x_unit
    return x, {"bottom": bottom, "top": bottom + d.height(), "center": center, "width": width}


def hill(d: Draws) -> Truth:
    (x, ratio), bottom = d.decades(1.3, 5), d.level()
    x = np.where((x == x.min(1, keepdims=True)) & (d.for_x(d.sign()) > 0), 0, x)
    ec50, slope = d.x_unit * ratio ** d.uniform(0.2, 0.8), d.sign() * d.log(0.5, 4)
    return x, {"bottom": bottom, "top": bottom + d.y_unit, "ec50": ec50, "slope": slope}


def saturation(d: Draws) -> Truth:
    x, ratio = d.decades(1, 4)
    return x, {"vmax": d.height(), "km": d.x_unit * ratio ** d.uniform(0, 1.1)}


def power_law(d: Draws) -> Truth:
    x, exponent = d.decades(0.3, 4)[0], d.uniform(-3, 3)
    return x, {"amplitude": d.height() / d.x_unit**exponent, "exponent": exponent}


def sine(d: Draws) -> Truth:
    cycles = d.log(0.5, d.points * np.where(d.design == 3, 0.2, 0.4)[:, None])
    params = {"amplitude": d.y_unit, "frequency": cycles / d.x_unit}
    return d.axis()[0], params | {"phase": d.uniform(-np.pi, np.pi), "offset": d.level()}


def two_peaks(d: Draws) -> Truth:
    """From overlapping to far apart, on a line that may rise by twice their height."""
    (x, low), height = d.axis(), d.height()
    sigmas = [d.log(min(1.5 / d.points, 0.06), 0.1) for _ in range(2)]
    gap = d.log(sum(sigmas), 0.6)
    first = d.uniform(0.15, 0.85 - gap)
    peaks = [
        {"height": height * d.log(0.3, 1), "center": low + c * d.x_unit, "sigma": s * d.x_unit}
        for c, s in zip((first, first + gap), sigmas, strict=True)
    ]
    slope = d.uniform(-2, 2) * height / d.x_unit
    return x, [*peaks, {"coef": np.stack([d.level() - slope * low, slope])}]


CASES: dict[str, tuple[Any, Callable[[Draws], Truth]]] = {
    "Exponential": (models.Exponential(), exponential),
    "Exponential(2)": (models.Exponential(2), two_exponentials),
    "Gaussian": (models.Gaussian(), peak("sigma")),
    "Lorentzian": (models.Lorentzian(), peak("gamma")),
    "Voigt": (models.Voigt(), peak("sigma", "gamma")),
    "Gaussian2D": (models.Gaussian2D(), spot),
    "Logistic": (models.Logistic(), logistic),
    "Hill": (models.Hill(), hill),
    "MichaelisMenten": (models.MichaelisMenten(), saturation),
    "PowerLaw": (models.PowerLaw(), power_law),
    "Sine": (models.Sine(), sine),
    "two peaks on a line": (
        models.Gaussian() + models.Gaussian() + models.Polynomial(1),
        two_peaks,
    ),
}


class Trial(NamedTuple):
    model: Any
    x: Any
    y: np.ndarray
    truth: Any  # as `init` takes it

    def fit(self, *, from_truth: bool = False, **options: Any) -> jaxreg.Fit:
        init = self.truth if from_truth else None
        return jaxreg.fit_batch(self.model, self.x, self.y, init, **options)


def trial(model: Any, draw: Callable[[Draws], Truth], d: Draws, ratio: float = 20) -> Trial:
    """`ratio` is that of the signal's range to the standard deviation of the noise."""
    x, params = draw(d)
    signal = model(params, x)
    y = d.rng.normal(signal, np.ptp(signal, axis=1, keepdims=True) / ratio)
    y[(d.design == 4)[:, None] & (d.rng.uniform(size=y.shape) < 0.15)] = np.nan
    x = jax.tree.map(lambda a: a[0] if d.shares_x else jaxreg.each(a), x)
    return Trial(model, x, y, jax.tree.map(lambda a: jaxreg.each(a[..., 0].T), params))


def reached(own: jaxreg.Fit, from_truth: jaxreg.Fit) -> np.ndarray:
    """For each dataset that converges from the truth, whether `own` found an optimum as good."""
    return (own.converged & (own.rss <= from_truth.rss * (1 + 1e-5)))[from_truth.converged]


def timed(case: Trial, *, from_truth: bool) -> tuple[jaxreg.Fit, float]:
    """The fit, and its microseconds for each dataset once compiled."""
    seconds = []
    for _ in range(3):
        began = time.perf_counter()
        fits = case.fit(from_truth=from_truth)
        seconds.append(time.perf_counter() - began)
    return fits, 1e6 * min(seconds) / len(case.y)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--truths", type=int, default=10_000)
    parser.add_argument("--points", type=int, default=64)
    parser.add_argument("--ratio", type=float, default=20, help="of signal to noise")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shared-x", action="store_true", help="one even x for all truths")
    args = parser.parse_args()
    print(
        "| Model | Converge from the truth | Of those, reached | Own start, µs | From truth, µs |"
    )
    print("|---|---|---|---|---|")
    for name in args.models:
        draws = Draws(args.truths, args.points, args.seed, shares_x=args.shared_x)
        case = trial(*CASES[name], draws, args.ratio)
        (own, cost), (best, least) = (timed(case, from_truth=side) for side in (False, True))
        shares = f"{best.converged.mean():.2%} | {reached(own, best).mean():.2%}"
        print(f"| {name} | {shares} | {cost:.1f} | {least:.1f} |", flush=True)


if __name__ == "__main__":
    main()
