"""Damped steps in a joint fit's shared parameters, and the verdict on where they end."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxreg.core.status import Status
from jaxreg.engine.loop import NEAR
from jaxreg.strategies.shared_point import Point

_MOST_IDLE_STEPS = 12

Bounds = tuple[np.ndarray, np.ndarray]


class Ending(NamedTuple):
    point: Point
    status: Status
    steps: int


class _Quadratic:
    """The loss near a point, in a basis where Gauss-Newton's curvature is the identity."""

    def __init__(self, point: Point, bounds: Bounds) -> None:
        shared, sums = point.shared, point.sums
        is_blocked = np.where(sums.gradient > 0, shared <= bounds[0], shared >= bounds[1])
        _, basis, is_kept = point.factors(~is_blocked)
        self.basis, self.slope = basis[:, is_kept], sums.gradient @ basis[:, is_kept]
        self.nullity = (~is_kept & ~is_blocked).sum()
        values, self.axes = np.linalg.eigh(np.nan_to_num(self.basis.T @ sums.hessian @ self.basis))
        self.is_saddle = values.min(initial=1) < -1e-6
        # Gauss-Newton is the safer guide far from the optimum, and Newton the quicker near it.
        is_close = self.slope @ self.slope < 0.1 * sums.misfit
        is_trusted = is_close or point.datasets.structure.loss_shapes
        values = np.maximum(abs(values), 0.01) if is_trusted else np.ones_like(values)
        self.curvature = self.axes * values @ self.axes.T
        self.newton = self.step(np.zeros(len(shared)))
        self.decrement = max(-self.newton @ sums.gradient, self.slope @ self.slope)
        self._point = point

    def step(self, damping: np.ndarray) -> np.ndarray:
        ridge = self.basis * damping[:, None]
        return -self.basis @ np.linalg.solve(self.curvature + ridge.T @ ridge, self.slope)

    def is_within(self, tol: float) -> bool:
        point = self._point
        floor = 16 * point.rounding / max(point.sums.n_obs, 1)
        is_rounded = (abs(self.newton) <= point.eps * abs(point.shared)).all()
        return bool(self.decrement <= tol**2 * point.dispersion + floor or is_rounded)


def descend(
    here: Point, starts: np.ndarray, origin: np.ndarray, bounds: Bounds, steps: int
) -> Ending:
    """Damped steps in the shared parameters, from `here`, which came from `origin` in `steps`."""
    limits = here.datasets.limits
    if not here.takes_part.any():
        return Ending(here, Status.NOT_FINITE, steps)
    damping, idle, scale, local = 1e-4, 0, 0 * origin, _Quadratic(here, bounds)
    first_reach = here.sums.reach
    while True:
        # Far off, a dataset may fail only for the shared values. Near, its noise would hide them.
        if not here.is_strict and (idle > 2 or local.is_within(1) or steps >= limits.max_iter):
            here, idle = replace(here, is_strict=True), 0
            local = _Quadratic(here, bounds)
        travelled = abs(here.shared - origin)
        is_settled = abs(local.newton) * steps < 0.03 * travelled
        is_done = local.is_within(limits.tol) and (is_settled | (local.newton == 0)).all()
        is_spent = idle >= _MOST_IDLE_STEPS or steps >= limits.max_iter
        if is_spent or ((is_done or local.is_within(0)) and not local.is_saddle):
            break
        scale = np.maximum(scale / 2, np.linalg.norm(here.root, axis=0))
        step = local.step(np.sqrt(damping) * scale)
        if local.is_saddle and local.is_within(1):
            down = local.basis @ local.axes[:, 0] * np.sqrt(here.dispersion / (1 + damping))
            step += down * np.copysign(1, -down @ here.sums.gradient)
        trial = here.moved(np.clip(here.shared + step, *bounds), starts)
        gain, ahead, steps = _gain(here, trial), _Quadratic(trial, bounds), steps + 1
        # A leap onto a plateau, where a parameter has no effect, could not be taken back.
        if gain > 0 and ahead.nullity <= local.nullity:
            is_idle = gain < 1e-9 * here.dispersion and ahead.decrement > 0.8 * local.decrement
            here, local, damping, idle = trial, ahead, damping / 10, (idle + 1) * is_idle
        else:
            damping, idle = max(damping * 4 ** (idle + 1), 0.1), idle + 1
    is_near = local.is_within(3 * max(limits.tol, NEAR)) and not local.is_saddle
    # A fit that began at its optimum has come no way to compare its step with.
    is_settled |= abs(local.newton) <= here.eps**0.5 * abs(here.shared)
    is_settled |= travelled * np.sqrt(first_reach) <= here.eps**0.75 * np.sqrt(here.sums.size)
    status = Status.MAX_ITER if steps >= limits.max_iter else Status.STALLED
    if is_near and is_settled.all():
        status = Status.CONVERGED
    elif status == Status.STALLED and (~is_settled & (abs(here.shared) > 5 * abs(origin))).any():
        status = Status.UNBOUNDED
    return Ending(here, status, steps)


def _gain(here: Point, trial: Point) -> float:
    """The fall in loss. Below what the loss resolves, the two gradients still show it."""
    is_lost = here.takes_part & ~trial.takes_part
    if is_lost.sum() > (0.4 * here.takes_part.sum() if here.is_strict else 0):
        return -np.inf
    direct = here.summed(np.where(is_lost, 0, here.each.loss - trial.each.loss))
    slopes = here.summed(np.where(is_lost[:, None], 0, here.each.gradient + trial.each.gradient))
    by_slopes = slopes @ (here.shared - trial.shared) / 2
    is_blurred = max(abs(direct), abs(by_slopes)) <= here.resolution + 0.01 * here.dispersion
    return by_slopes if is_blurred else direct
