"""The global search from all ones, beside SciPy: python -m experiments.search [set ...]

The sets are nist, hard, simulated, rescaled and batch. A problem is solved by a converged fit whose
rss is within 1e-6 of the best known, which for simulated data is that of a fit from the truth.
"""

import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy import optimize

import jaxreg
from experiments import reference
from experiments.reference import Curve

SEEDS = range(5)

_line, _decades, _random = np.linspace, np.geomspace, np.random.default_rng(0).uniform
_GAUSSIAN, _LORENTZIAN = "b{}*exp(-((x-b{})/b{})**2/2)", "b{}/(1+((x-b{})/b{})**2)"


def _peaks(shape: str, count: int) -> str:
    return "+".join(["b1", *(shape.format(i, i + 1, i + 2) for i in range(2, 3 * count, 3))])


# The model, x, and the truth.
SIMULATED: dict[str, tuple[str, Any, list[float]]] = {
    "sine": ("b1*sin(2*pi*b2*x+b3)+b4", _line(0, 0.02, 400), [3, 3170, 2, 40]),
    "uneven sine": ("b1*cos(2*pi*x/b2+b3)+b4", _random(5e4, 5.1e4, 120), [0.4, 27.3, 1, 12]),
    "damped sine": ("b1*exp(-x/b2)*cos(b3*x+b4)", _line(0, 2e-6, 500), [5, 6e-7, 1.3e8, -1]),
    "two sines": ("b1*sin(b2*x+b3)+b4*sin(b5*x+b6)", _line(0, 60, 300), [2, 3.1, 1, 1, 7.7, 4]),
    "chirp": ("b1*sin(b2*x+b3*x**2+b4)", _line(0, 50, 400), [2, 0.9, 0.03, 1]),
    "wave packet": (
        "b1*exp(-((x-b2)/b3)**2)*cos(b4*(x-b2))", _line(0, 900, 400), [7, 610, 80, 0.31]
    ),
    "3 Gaussians": (
        _peaks(_GAUSSIAN, 3), _line(400, 800, 300), [5, 60, 480, 9, 35, 590, 25, 20, 730, 5]
    ),
    "5 Gaussians": (
        _peaks(_GAUSSIAN, 5), _line(0, 0.1, 400),
        [1, 9, 0.012, 0.002, 5, 0.03, 0.004, 7, 0.043, 0.003, 3, 0.07, 0.001, 6, 0.085, 0.005],
    ),
    "far Lorentzian": (_peaks(_LORENTZIAN, 1), 5e9 + _line(0, 1e6, 200), [1, -0.6, 5.0003e9, 2e4]),
    "4 Lorentzians": (
        _peaks(_LORENTZIAN, 4), _line(1000, 1800, 500),
        [90, 800, 1130, 12, 500, 1350, 30, 950, 1580, 9, 300, 1620, 14],
    ),
    "resonance": (
        "b1/((b2**2-x**2)**2+(b3*x)**2)**0.5", _line(9e3, 11e3, 120), [4e6, 10300, 70]
    ),
    "logistic": ("b1/(1+exp(b2-b3*x))", _line(1800, 2000, 41), [3e8, 60, 0.0312]),
    "two steps": (
        "b1/(1+exp((b2-x)/b3))+b4/(1+exp((b5-x)/b6))", _line(280, 380, 100),
        [4, 305, 3, -7, 351, 1.5],
    ),
    "Gompertz": ("b1*exp(-b2*exp(-b3*x))", _line(0, 4e4, 50), [2e-3, 14, 2e-4]),
    "Weibull": ("b1-b2*exp(-(x/b3)**b4)", _line(10, 900, 60), [80, 70, 420, 3.5]),
    "Hill": ("b1+(b2-b1)*x**b4/(b3**b4+x**b4)", _decades(1e-10, 1e-4, 24), [95, 5, 3e-8, 1.4]),
    "log dose": ("b1+b2/(1+exp(b3*(log(x)-b4)))", _decades(1e-10, 1e-4, 24), [5, 90, 2, -15]),
    "rational": (
        "(b1+b2*x+b3*x**2)/(1+b4*x+b5*x**2)", _line(0, 3e4, 80), [2, -4e-4, 5e-8, -1.5e-4, 9e-9]
    ),
    "stretched": ("b1*exp(-(x/b2)**b3)+b4", _decades(1e-6, 10, 70), [0.8, 3e-3, 0.45, 1]),
    "log rates": (
        "b1*exp(-exp(b2)*x)+b3*exp(-exp(b4)*x)", _decades(1e2, 1e7, 60), [5, -8, 2, -13.5]
    ),
    "Arrhenius": ("b1*exp(-b2/(8.314*x))", _line(300, 380, 20), [4e9, 7e4]),
    "Vogel": ("b1*exp(b2/(x-b3))", _line(280, 370, 30), [2.4e-5, 570, 140]),
    "Planck": ("b1/x**5/(exp(0.014388/(x*b2))-1)", _line(2e-7, 3e-6, 90), [4e-16, 5200]),
    "kink": ("b1+b2*x+b3*((x-b4)**2+25)**0.5", _line(1900, 2020, 121), [3, 0.01, 0.02, 1974]),
    "power laws": ("b1*x**b2+b3*x**b4", _decades(1e2, 1e4, 60), [4e3, -1.5, 2e-3, 0.8]),
    "spot": (
        "b1*exp(-((x1-b2)**2+(x2-b3)**2)/(2*b4**2))+b5",
        _random([[-3e-3], [700e-3]], [[3e-3], [706e-3]], (2, 400)), [50, 1e-3, 0.7045, 4e-4, 10],
    ),
    "inhibition": (
        "b1*x1/(b2*(1+x2/b3)+x1)", _random(0, [[1e-3], [5e-8]], (2, 48)), [300, 1e-4, 8e-9]
    ),
}  # fmt: skip
# NIST's models that have no constant with the unit of x or y, one of each form.
RESCALED = "Misra1a Chwirut2 Lanczos3 Gauss3 Kirby2 Hahn1 MGH17 MGH09 Thurber MGH10 Eckerle4 Rat43"


def simulated() -> dict[str, Curve]:
    found, rng = {}, np.random.default_rng(1)
    for name, (expression, x, truth) in SIMULATED.items():
        model = reference._model(expression)
        with jax.enable_x64(True):
            mean = np.asarray(model(np.array(truth, float), x))
        y = rng.normal(mean, 0.05 * mean.std())
        rss = jaxreg.fit(model, x, y, np.array(truth, float)).rss
        found[name] = Curve(model, x, y, {"rss": rss, "best": truth})
    return found


def rescaled() -> dict[str, Curve]:
    nist = reference.curves("nist/nonlinear.json")
    return {
        f"{name} x*{a:g} y*{b:g}": Curve(model, x * a, y * b, facts | {"rss": facts["rss"] * b**2})
        for name, (model, x, y, facts) in nist.items()
        if name in RESCALED.split()
        for a, b in ((1e6, 1e-6), (1e-6, 1e6))
    }


SETS: dict[str, Callable[[], dict[str, Curve]]] = {
    "nist": lambda: reference.curves("nist/nonlinear.json"),
    "hard": lambda: reference.curves("hard.json"),
    "simulated": simulated,
    "rescaled": rescaled,
}


def ones(curve: Curve) -> np.ndarray:
    return np.ones(len(curve.facts.get("certified") or curve.facts["best"]))


def is_best(curve: Curve, rss: float) -> bool:
    return bool(rss <= curve.facts["rss"] * (1 + 1e-6) + 1e-26 * (curve.y**2).sum())


def by_search(curve: Curve, seed: int) -> tuple[bool, float]:
    """Whether the search solves a problem, and its time."""
    began = time.perf_counter()
    fit = jaxreg.fit(*curve[:3], ones(curve), starts="auto", seed=seed, on_failure="return")
    return bool(fit.converged) and is_best(curve, fit.rss), time.perf_counter() - began


def by_scipy(curve: Curve) -> bool:
    with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
        residuals = jax.jit(lambda b: curve.model(b, curve.x) - curve.y)
        tight = dict.fromkeys(("ftol", "xtol", "gtol"), 1e-15)
        try:
            found = optimize.least_squares(residuals, ones(curve), max_nfev=5000, **tight)
        except ValueError:  # the start is not finite
            return False
    return found.success and is_best(curve, 2 * found.cost)


def score(name: str, curves: dict[str, Curve]) -> None:
    cold = [by_search(curve, 0)[1] for curve in curves.values()]
    runs = np.array([[by_search(curve, seed) for seed in SEEDS] for curve in curves.values()])
    is_solved, warm = runs[..., 0].astype(bool), runs[..., 1]
    scipy = sum(map(by_scipy, curves.values()))
    print(f"{name}: of {len(curves)}, solved by seed {is_solved.sum(0)}; SciPy {scipy}")
    print(f"  warm: median {np.median(warm):.2f} s, most {warm.max():.2f} s", end="; ")
    print(f"first call: median {np.median(cold):.1f} s, most {max(cold):.1f} s")
    for problem, own in zip(curves, is_solved, strict=True):
        if not own.all():
            print(f"  {problem}: missed on {(~own).sum()} of {len(own)} seeds")


def batches(count: int = 2000) -> None:
    """Easy curves with random truths, against fits that start at those."""
    rng, x = np.random.default_rng(2), np.linspace(0, 500, 48)
    for name, expression, low, high in (
        ("decay", "b1*exp(-b2*x)+b3", [50, 0.004, 0], [200, 0.04, 20]),
        ("peak", _peaks(_GAUSSIAN, 1), [0, 50, 100, 12], [20, 200, 400, 60]),
        ("sine", "b1*sin(b2*x+b3)+b4", [20, 0.02, 0, 0], [50, 0.25, 6, 20]),
    ):
        model, truth = reference._model(expression), rng.uniform(low, high, (count, len(low)))
        with jax.enable_x64(True):
            y = rng.normal(model(truth.T[..., None], x), 3)
        best = jaxreg.fit_batch(model, x, y, jaxreg.each(truth)).rss
        times = []
        for _ in range(2):
            began = time.perf_counter()
            fits = jaxreg.fit_batch(model, x, y, np.ones(len(low)), starts="auto")
            times.append(time.perf_counter() - began)
        print(
            f"batch of {name}s: {np.mean(fits.converged & (fits.rss <= best * (1 + 1e-6))):.2%}",
            end=" ",
        )
        print(f"solved, {1e3 * times[1] / count:.2f} ms each; first call {times[0]:.1f} s")


def main() -> None:
    for name in sys.argv[1:] or [*SETS, "batch"]:
        if name == "batch":
            batches()
        elif curves := SETS[name]():
            score(name, curves)
        else:
            print(f"{name}: {reference.ABSENT}")


if __name__ == "__main__":
    main()
