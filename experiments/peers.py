"""The same workloads through SciPy and Optimistix. Each returns estimates and their errors."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

from experiments.workloads import Workload

Fitter = Callable[[], tuple[np.ndarray, np.ndarray]]


def _residuals(workload: Workload, p: Any, x: Any, y: Any, xp: Any) -> Any:
    """Whose squares sum to the deviance, so that a least-squares solver can fit counts."""
    mean = workload.model(p, x, xp)
    if not workload.is_poisson:
        return mean - y
    halves = mean - y + y * xp.log(xp.maximum(y, 1) / mean)
    return xp.sign(mean - y) * xp.sqrt(2 * abs(halves) + 1e-20)


def deviance(workload: Workload, params: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return (_residuals(workload, params.T[..., None], workload.x, workload.y, np) ** 2).sum(1)


def scipy_loop(workload: Workload) -> Fitter:
    """`curve_fit` on each dataset, with NaN where it gives up."""
    starts = workload.by_dataset(workload.start)

    def one(i: int) -> tuple[np.ndarray, np.ndarray]:
        x, y = workload.x[i] if workload.has_own_x else workload.x, workload.y[i].astype(float)
        bounds = [side[i] for side in workload.bounds] if workload.bounds else (-np.inf, np.inf)
        try:
            params, cov = optimize.curve_fit(
                lambda x, *p: _residuals(workload, p, x, y, np),
                x,
                np.zeros_like(y),
                starts[i],
                bounds=bounds,
                absolute_sigma=workload.is_poisson,
                check_finite=False,
            )
        except RuntimeError:
            return starts[i] * np.nan, starts[i] * np.nan
        return params, np.sqrt(cov.diagonal())

    def fit() -> tuple[np.ndarray, np.ndarray]:
        with warnings.catch_warnings(action="ignore"):
            params, stderr = zip(*map(one, range(len(starts))), strict=True)
        return np.array(params), np.array(stderr)

    return fit


def optimistix_vmap(workload: Workload, chunk: int | None) -> Fitter:
    """Levenberg-Marquardt under `vmap`, whole or a `chunk` at a time. It has no bounds."""
    import lineax
    import optimistix

    # Normal equations and a loose tolerance, in its favour.
    solver = optimistix.LevenbergMarquardt(
        1e-4, 1e-4, linear_solver=lineax.Normal(lineax.Cholesky())
    )

    def one(dataset: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        y, start = dataset

        def residuals(p: jax.Array, _: None = None) -> jax.Array:
            return _residuals(workload, p, workload.x, y, jnp)

        params = optimistix.least_squares(
            residuals, solver, start, max_steps=100, throw=False
        ).value
        jacobian = jax.jacfwd(residuals)(params)
        variance = (residuals(params) ** 2).sum() / (len(y) - len(start))
        inverse = jnp.linalg.inv(jacobian.T @ jacobian).diagonal()
        return params, jnp.sqrt(inverse * (1 if workload.is_poisson else variance))

    mapped = jax.jit(
        lambda *datasets: jax.lax.map(one, datasets, batch_size=chunk or len(workload.y))
    )

    def fit() -> tuple[np.ndarray, np.ndarray]:
        with jax.enable_x64(True):
            return jax.device_get(
                mapped(workload.y.astype(float), workload.by_dataset(workload.start))
            )

    return fit
