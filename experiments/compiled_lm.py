"""The speed baseline: the loop an expert would derive and compile for one model.

Levenberg-Marquardt in Numba with fast-math, on all cores, standard errors included. It stops
within 1e-3 standard errors, as `fit_batch` does. Bounds and the Poisson loss are compiled in only
where a workload has them. It has no weights, masks, rank checks or test of the optimum.
"""

from collections.abc import Callable
from typing import Any

import numba as nb
import numpy as np

from experiments.workloads import Workload

_CHUNK = 64
_MOST_STEPS = 100

_inlined = nb.njit(fastmath=True, forceinline=True, error_model="numpy")


def compiled(workload: Workload) -> Callable[[], tuple[np.ndarray, np.ndarray]]:
    """A function that fits the workload, and returns the estimates and their errors."""
    point, k = _inlined(workload.point), workload.start.shape[-1]
    is_bounded, is_poisson = workload.bounds is not None, workload.is_poisson
    has_own_x, first_damping = workload.has_own_x, workload.damping

    @_inlined
    def normal_equations(p: Any, x: Any, y: Any, gram: Any, grad: Any) -> float:
        gram[:] = 0.0
        grad[:] = 0.0
        deviance = 0.0
        for i in range(y.size):
            value, jac = point(p, x, i)
            residual, weight = value - y[i], 1.0
            if not is_poisson:
                deviance += residual * residual
            else:
                weight = 1 / value
                deviance += 2 * (residual + y[i] * np.log(max(y[i], 1.0) * weight))
                deviance += 1e300 * (value <= 0)
            for a in range(k):
                grad[a] += weight * jac[a] * residual
                for b in range(a + 1):
                    gram[a, b] += weight * jac[a] * jac[b]
        return deviance

    @_inlined
    def hold_at_bounds(p: Any, lower: Any, upper: Any, gram: Any, grad: Any) -> None:
        for a in range(k):
            if (p[a] <= lower[a] and grad[a] > 0) or (p[a] >= upper[a] and grad[a] < 0):
                gram[a, :], gram[:, a], grad[a] = 0.0, 0.0, 0.0
                gram[a, a] = 1.0

    @_inlined
    def factor(gram: Any, damping: float, low: Any) -> None:
        for j in range(k):
            for i in range(j, k):
                v = gram[i, j] * (1.0 + damping if i == j else 1.0)
                for m in range(j):
                    v -= low[i, m] * low[j, m]
                low[i, j] = np.sqrt(v) if i == j else v / low[j, j]

    @_inlined
    def forward(low: Any, rhs: Any, out: Any) -> float:
        squares = 0.0
        for i in range(k):
            v = rhs[i]
            for m in range(i):
                v -= low[i, m] * out[m]
            out[i] = v / low[i, i]
            squares += out[i] * out[i]
        return squares

    @nb.njit(fastmath=True, parallel=True, error_model="numpy")
    def fit(all_x: Any, y: Any, start: Any, lower: Any, upper: Any) -> Any:
        fits, n = y.shape
        params, stderr = start.copy(), np.empty_like(start)
        for chunk in nb.prange((fits + _CHUNK - 1) // _CHUNK):
            gram, new_gram, low = np.empty((k, k)), np.empty((k, k)), np.empty((k, k))
            grad, new_grad = np.empty(k), np.empty(k)
            step, trial = np.empty(k), np.empty(k)
            for f in range(chunk * _CHUNK, min(fits, (chunk + 1) * _CHUNK)):
                p, x, damping = params[f], all_x[f if has_own_x else 0], first_damping
                deviance = normal_equations(p, x, y[f], gram, grad)
                for _ in range(_MOST_STEPS):
                    if is_bounded:
                        hold_at_bounds(p, lower[f], upper[f], gram, grad)
                    factor(gram, damping, low)
                    variance = 1.0 if is_poisson else deviance / (n - k)
                    if forward(low, grad, step) < 1e-6 * variance and damping < 1e-2:
                        break
                    for i in range(k - 1, -1, -1):
                        for m in range(i + 1, k):
                            step[i] -= low[m, i] * step[m]
                        step[i] /= low[i, i]
                        trial[i] = p[i] - step[i]
                        if is_bounded:
                            trial[i] = min(max(trial[i], lower[f, i]), upper[f, i])
                    new_deviance = normal_equations(trial, x, y[f], new_gram, new_grad)
                    if new_deviance < deviance:
                        deviance, damping = new_deviance, damping * 0.1
                        for i in range(k):
                            p[i], grad[i] = trial[i], new_grad[i]
                            for j in range(i + 1):
                                gram[i, j] = new_gram[i, j]
                    else:
                        damping *= 10.0
                factor(gram, 0.0, low)
                variance = 1.0 if is_poisson else deviance / (n - k)
                for i in range(k):
                    grad[:] = 0.0
                    grad[i] = 1.0
                    stderr[f, i] = np.sqrt(forward(low, grad, step) * variance)
        return params, stderr

    x, start = workload.x if has_own_x else workload.x[None], workload.start
    vectors = (workload.by_dataset(v).copy() for v in (start, *(workload.bounds or (start, start))))
    args = x, workload.y, *vectors
    return lambda: fit(*args)
