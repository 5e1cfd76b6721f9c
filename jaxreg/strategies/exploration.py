"""Rounds of drawing, screening and refining candidates. Arrays are (datasets, points, ...)."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.strategies.candidates import draws, is_frequency, mutants
from jaxreg.strategies.projection import Point, Refine, Screen, curves
from jaxreg.strategies.trials import Trials

_SCREENED = 16  # candidates for each one that is refined
_FIRST_STEPS, _MORE_STEPS = 12, 40
_PARENTS = 8
_FINALISTS = 3
_REACH = 20  # in dispersions: a loss further behind the best can neither win nor be a rival
_FULL_VALUES = 2**13  # larger problems get fewer candidates
_BATCH = (16, 32, 64, 128, 128, 128)
_SINGLE = (128, 128, 128, 128, 128, 128)
_HITS = 6


def rounds(trials: Trials, starts: int | None, *, is_batch: bool) -> list[int]:
    """How many starts each round refines, besides init."""
    if starts is not None:
        count = max(min(starts // 16, 4), math.ceil(starts / 128))
        return [len(part) for part in np.array_split(np.arange(starts - 1), count)]
    share = min(_FULL_VALUES / trials.values, 1 / 4 if trials.is_opaque else 1)
    return [max(round(size * share), 8) for size in (_BATCH if is_batch else _SINGLE)]


def linear_parameters(trials: Trials) -> tuple[bool, ...]:
    """A set in which the model is jointly linear: along any line in it, midpoints give means."""
    is_linear, eps = np.zeros(trials.size, bool), np.finfo(trials.dtype).eps
    space = jax.tree.map(lambda a: a[:1], trials.space)
    count = 8 if trials.is_opaque or trials.values > 2**17 else 40
    ends = draws(space, 2 * count, np.random.default_rng(0), is_tame=trials.is_opaque)
    here, there = ends.reshape(2, count, -1)
    for i in range(trials.size):
        is_linear[i] = True
        end = np.where(is_linear, there, here)
        points = np.stack(
            [here, end, (here + end) / 2, np.where(np.arange(trials.size) == i, there, here)]
        )
        first, last, middle, alone = trials.run(curves, np.array(0), points)[0]
        level = eps**0.6 * (abs(first) + abs(last)).max(-1)
        is_seen = np.isfinite(level) & (abs(alone - first).max(-1) > 100 * level)
        bends = abs(first + last - 2 * middle).max(-1) > level
        is_linear[i] = is_seen.any() and not bends.any()
    return tuple(is_linear.tolist())


class Exploration:
    def __init__(self, trials: Trials, is_linear: tuple[bool, ...]) -> None:
        self._trials, self._is_linear = trials, np.array(is_linear)
        self._screen, self._refine = Screen(is_linear), Refine(is_linear)
        self._all = np.arange(trials.count)
        self._found: Any = None

    def explore(self, sizes: list[int], *, may_stop: bool, is_batch: bool) -> None:
        trials, live = self._trials, self._all
        is_fresh = np.zeros(0, bool)
        before = np.full(trials.count, np.inf)
        for number, size in enumerate(sizes):
            rng = np.random.default_rng([abs(int(trials.problem.limits.seed)), number])
            space = jax.tree.map(lambda a, live=live: a[live], trials.space)
            fresh = size - (size // 2 if number else 0)
            drawn = draws(space, _SCREENED * size, rng, is_tame=trials.is_opaque)
            drawn = np.where(trials.is_own, space.init[:, None], drawn)
            drawn, spare = np.split(drawn, [_SCREENED * fresh], 1)
            starts = self._screened(live, drawn, fresh)
            if size > fresh:
                parents = self._found.params[live[:, None], self._leaders(live, _PARENTS)[0]]
                drawn = mutants(parents, spare, ~self._is_linear & ~trials.is_own, rng)
                starts = np.hstack([starts, self._screened(live, drawn, size - fresh)])
            self._add(live, starts, _FIRST_STEPS)
            self._go_on(live, max(size // 4, 4))
            is_fresh = np.append(is_fresh, np.arange(size) < fresh)

            loss = self._found.loss[live]
            best = loss.argmin(1)
            least, blur = self._found.loss[live, best], self._found.blur[live, best]
            hits = ((loss <= (least + blur)[:, None]) & is_fresh).sum(1)
            has_held = least >= before[live] - blur
            before[live] = least
            is_done = (hits >= _HITS) & (has_held | is_batch & (number == 0))
            if trace is not None:
                trace.append((int(hits[0]), float(least[0]), len(live)))
            if may_stop and not len(live := live[~is_done]):
                break

    def finalists(self) -> np.ndarray:
        """Starts for the ordinary solve, the most deserving first, and NaN where there is none."""
        self._turn_signs()
        found, datasets = self._found, self._all[:, None]
        leaders, is_real = self._leaders(self._all, _FINALISTS)
        # The leaders may all lie along one endless valley, so the best point at rest joins them.
        at_rest = np.where(found.is_moving, np.inf, found.loss).argmin(1)[:, None]
        is_new = (
            found.loss[datasets, at_rest] > (found.loss + found.blur)[datasets, leaders[:, -1:]]
        )
        leaders, is_real = np.hstack([leaders, at_rest]), np.hstack([is_real, is_new])
        lead = jax.tree.map(lambda a: a[datasets, leaders], found)
        is_real &= lead.loss <= lead.loss[:, :1] + _REACH * lead.dispersion[:, :1] + lead.blur
        is_real &= np.isfinite(lead.loss)

        is_equal = abs(found.loss[:, None] - lead.loss[..., None]) <= lead.blur[..., None]
        oddness = np.where(is_equal, self._oddness(found.params)[:, None], np.inf)
        chosen = found.params[datasets, oddness.argmin(2)]
        # Other parameters with the winner's loss show a symmetry.
        gaps = abs(found.params - chosen[:, :1]) / (abs(found.params) + abs(chosen[:, :1]))
        oddness = np.where((gaps > 0.05).any(2), oddness[:, 0], np.inf)
        twin = found.params[datasets, oddness.argmin(1)[:, None]]
        is_real = np.hstack([is_real, np.isfinite(oddness.min(1, keepdims=True))])
        return np.where(is_real[..., None], np.hstack([chosen, twin]), np.nan)

    def _screened(self, live: np.ndarray, candidates: np.ndarray, count: int) -> np.ndarray:
        """Half are the best, and half are any that are finite: a poor start may lead far."""
        params, loss = self._trials.run(self._screen, live[:, None], candidates)
        ranks = loss.argsort(1, kind="stable").argsort(1)
        order = np.where(ranks < count - count // 2, -1, np.isinf(loss)).argsort(1, kind="stable")
        return np.take_along_axis(params, order[:, :count, None], 1)

    def _add(self, live: np.ndarray, starts: np.ndarray, steps: int) -> None:
        def spread(array: np.ndarray) -> np.ndarray:
            whole = np.zeros((len(self._all), *array.shape[1:]), array.dtype)
            whole[live] = array
            return whole

        new = jax.tree.map(spread, self._trials.run(self._refine, live[:, None], starts, steps))
        new.loss[~np.isin(self._all, live)] = np.inf
        self._found = (
            jax.tree.map(lambda *a: np.hstack(a), self._found or new, new) if self._found else new
        )

    def _go_on(self, live: np.ndarray, count: int) -> None:
        """More steps for the best of the points that are still moving."""
        found = self._found
        places = found.loss[live].argsort(1, kind="stable")[:, :count]
        datasets = np.broadcast_to(live[:, None], places.shape)
        at = tuple(a[found.is_moving[datasets, places]] for a in (datasets, places))
        if len(at[0]):
            new = self._trials.run(self._refine, at[0], found.params[at], _MORE_STEPS)
            for whole, part in zip(found, new, strict=True):
                whole[at] = part

    def _leaders(self, live: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The places of the lowest losses that differ, and whether there are so many."""
        order = self._found.loss[live].argsort(1, kind="stable")
        loss, blur = (a[live[:, None], order] for a in (self._found.loss, self._found.blur))
        is_new = np.diff(loss, prepend=-np.inf) > np.minimum(blur, np.roll(blur, 1, 1))
        first = (~(is_new & np.isfinite(loss))).argsort(1, kind="stable")[:, :count]
        return np.take_along_axis(order, first, 1), np.take_along_axis(is_new, first, 1)

    def _oddness(self, params: np.ndarray) -> np.ndarray:
        """Signs that are not init's count most, and then sizes beyond the data's own."""
        init, units = self._trials.space.init[:, None], self._trials.units[:, None]
        signs = (params * init < 0) * np.where(self._is_linear, 1, 2)
        sizes = np.log1p(abs(params) / units) * ~self._is_linear
        waves = self._trials.space.magnitudes.waves[:, None]
        return (signs + sizes * np.where(waves < 0, -1, 1)).sum(2)

    def _turn_signs(self) -> None:
        """Try the best point with init's sign wherever that costs nothing, as for a width."""
        best = jax.tree.map(lambda a: a[self._all, self._found.loss.argmin(1)], self._found)
        is_odd = (best.params * self._trials.space.init < 0) & ~self._is_linear
        datasets, which = np.nonzero(is_odd)
        if not len(which):
            return
        turned = np.where(np.eye(self._trials.size)[which], -1, 1) * best.params[datasets]
        loss = self._trials.run(self._refine, datasets, turned).loss
        is_free = np.zeros_like(is_odd)
        is_free[datasets, which] = loss <= (best.loss + best.blur)[datasets]
        live = np.unique(datasets)
        starts = np.where(np.stack([is_free, is_odd], 1), -1, 1) * best.params[:, None]
        self._add(live, starts[live], 0)


trace = None
