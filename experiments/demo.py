"""Fit a decay to every pixel of a simulated image stack: python -m experiments.demo"""

import time
from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxreg


def decay(p: dict[str, Any], t: Any) -> Any:
    return p["a"] * jnp.exp(-p["k"] * t) + p["c"]


def main() -> None:
    t = np.linspace(0, 10, 64)
    down, across = np.meshgrid(*[np.linspace(0, 1, 512)] * 2, indexing="ij")
    amplitude, rate = 2 + 8 * down, 0.3 + 1.2 * across
    means = amplitude[..., None] * np.exp(-rate[..., None] * t) + 0.5
    stack = np.random.default_rng(0).normal(means, 0.05)

    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        maps = jaxreg.fit_batch(decay, t, stack, {"a": 5.0, "k": 1.0, "c": 0.0})
        seconds.append(time.perf_counter() - began)

    lower, upper = maps.conf_int()
    covered = np.mean((lower["k"] < rate) & (rate < upper["k"]))
    print(maps)
    print(f"\nThe 95% intervals for k hold its true value in {covered:.1%} of the pixels.")
    print(f"{rate.size / seconds[1]:,.0f} fits per second, standard errors included", end=" ")
    print(f"(the first call also compiled for {seconds[0] - seconds[1]:.1f} s).")


if __name__ == "__main__":
    main()
