"""Rounds of drawing, screening and refining candidates. Arrays are (datasets, points, ...)."""

import math
from typing import Any

import jax
import numpy as np

from jaxreg.runtime.passes import put
from jaxreg.strategies.candidates import draws, mutants
from jaxreg.strategies.projection import Point, Refine, Screen
from jaxreg.strategies.trials import Form, Trials

MOST_CANDIDATES = 2048  # in one round
_SCREENED = 16  # candidates for each that is refined
_ROUND = MOST_CANDIDATES // _SCREENED
_ROUNDS = 6
_FIRST_STEPS, _MORE_STEPS = 12, 40
_HITS = 6  # independent starts that must reach the best optimum before the search may stop
_REACH = 20  # in dispersions: a loss further behind the best can neither win nor be a rival
_FULL_COST = 2**13  # costlier models get fewer candidates


class Exploration:
    def __init__(self, trials: Trials, form: Form) -> None:
        self._trials, self._is_linear = trials, np.array(form.is_linear)
        self._screen, self._refine = Screen(form.is_linear), Refine(form.is_linear)
        is_open = ~self._is_linear & ~trials.is_own
        self._terms = ((form.is_coupled | np.eye(trials.size, dtype=bool)) & is_open)[is_open]
        self._all = np.arange(trials.count)
        self._found: Any = None  # every `Point` so far; infinite losses for datasets that are done
        self._origins: Any = None  # where each began

    def explore(self, starts: int | None, *, is_batch: bool) -> None:
        live, is_fresh = self._all, np.zeros(0, bool)
        before = np.full(len(live), np.inf)
        for number, size in enumerate(self._rounds(starts, is_batch)):
            rng = np.random.default_rng([abs(int(self._trials.problem.limits.seed)), number])
            fresh = size - size // 2 if number and len(self._terms) else size
            points = [self._screened(live, self._drawn(live, fresh, rng), fresh)]
            if size > fresh:
                points += [self._screened(live, self._bred(live, size - fresh, rng), size - fresh)]
            self._add(live, np.hstack(points), _FIRST_STEPS)
            self._go_on(live, max(size // 4, 4))

            best, is_fresh = self._best(live), np.append(is_fresh, np.arange(size) < fresh)
            hits = (is_fresh & (self._found.loss[live] <= (best.loss + best.blur)[:, None])).sum(1)
            has_held, before[live] = best.loss >= before[live] - best.blur, best.loss
            is_easy = is_batch and number == 0 and 8 * hits >= 3 * size
            if starts is None and not len(live := live[(hits < _HITS) | ~(has_held | is_easy)]):
                break
        self._turn_signs()

    def finalists(self) -> tuple[np.ndarray, np.ndarray]:
        """Starts for the ordinary solve, the best first and NaN for none, and their origins."""
        found, rows, best = self._found, self._all[:, None], self._best(self._all)
        # Only points at rest follow the best, or one endless valley could take every place.
        is_behind = (found.loss > (best.loss + best.blur)[:, None]) & ~found.is_moving
        others = _distinct(np.where(is_behind, found.loss, np.inf), found.blur)[:, :3]
        losses = np.hstack(
            [best.loss[:, None], np.where(others < 0, np.inf, found.loss[rows, others])]
        )
        losses[losses > (best.loss + _REACH * best.dispersion)[:, None]] = np.inf

        is_equal = abs(found.loss[:, None] - losses[..., None]) <= best.blur[:, None, None]
        oddness = np.where(is_equal, self._oddness()[:, None], np.inf)
        # Other parameters with the best loss are a rival too, least notably if only signs differ.
        first = found.params[rows, oddness[:, :1].argmin(2)]
        level = 0.05 * (abs(found.params) + abs(first))
        is_other = (abs(found.params - first) > level).any(2)
        is_mirrored = (abs(abs(found.params) - abs(first)) <= level).all(2)
        twins = np.where(is_other, oddness[:, 0] + 1e3 * is_mirrored, np.inf)
        oddness = np.hstack([oddness, twins[:, None]])
        at, is_real = (rows, oddness.argmin(2)), np.isfinite(oddness.min(2, keepdims=True))
        return np.where(is_real, found.params[at], np.nan), self._origins[at]

    def _rounds(self, starts: int | None, is_batch: bool) -> list[int]:
        """How many starts each round refines. Init is one of a count."""
        if starts is not None:
            count = max(min(starts // 16, 4), math.ceil(starts / _ROUND))
            return [len(part) for part in np.array_split(range(starts - 1), count)]
        most = _ROUND * min(_FULL_COST / self._trials.cost, 0.25 if self._trials.has_solver else 1)
        first = 8 * max(len(self._terms), 2) if is_batch or not len(self._terms) else _ROUND
        return [max(round(min(first * 2**i, most)), 12) for i in range(_ROUNDS)]

    def _drawn(self, live: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
        trials, space = self._trials, jax.tree.map(lambda a: a[live], self._trials.space)
        # A wave has about as many optima as there are observations.
        least = min(trials.cost, MOST_CANDIDATES) if space.magnitudes.waves.any() else 64
        drawn = draws(space, max(_SCREENED * size, least), rng, is_tame=trials.has_solver)
        return np.where(trials.is_own, space.init[:, None], drawn)

    def _bred(self, live: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
        """Mutants of the optima so far, mostly of the best."""
        fresh = self._drawn(live, size, rng)
        leaders = _distinct(self._found.loss[live], 1e3 * self._found.blur[live])
        ranks = rng.random(fresh.shape[1]) ** 4 * (leaders >= 0).sum(1, keepdims=True)
        places = np.take_along_axis(leaders, ranks.astype(int), 1).clip(0)
        return mutants(self._found.params[live[:, None], places], fresh, self._terms, rng)

    def _screened(self, live: np.ndarray, candidates: np.ndarray, size: int) -> np.ndarray:
        """A third each: the best, the best with init's signs, and any, as the best look alike."""
        params, loss = self._trials.run(self._screen, live[:, None], candidates)
        signs = (params * self._trials.space.init[live, None] < 0).sum(2)
        is_taken, rows = np.zeros(loss.shape, bool), np.arange(len(live))[:, None]
        for i, keys in enumerate(([loss], [loss, signs], [])):
            order = np.lexsort([*keys, np.isinf(loss), is_taken])
            is_taken[rows, order[:, : (size + 2 - i) // 3]] = True
        return params[is_taken].reshape(len(live), size, -1)

    def _add(self, live: np.ndarray, starts: np.ndarray, steps: int) -> None:
        new = self._trials.run(self._refine, live[:, None], starts, steps), starts
        whole = jax.tree.map(lambda a: np.zeros((len(self._all), *a.shape[1:]), a.dtype), new)
        whole[0].loss[:] = np.inf
        put(whole, live, new)
        if self._found is not None:
            whole = jax.tree.map(lambda *a: np.hstack(a), (self._found, self._origins), whole)
        self._found, self._origins = whole

    def _go_on(self, live: np.ndarray, size: int) -> None:
        """More steps for moving points that are among the best, or within reach of it."""
        found, best, rows = self._found, self._best(live), live[:, None]
        reach = best.loss + _REACH * best.dispersion
        enough = np.fmax(np.sort(found.loss[live])[:, :size][:, -1], reach)[:, None]
        losses = np.where(found.is_moving[live], found.loss[live], np.nan)
        places = losses.argsort(1, kind="stable")[:, :size]
        is_due = np.take_along_axis(losses <= enough, places, 1)
        at: Any = np.broadcast_to(rows, places.shape)[is_due], places[is_due]
        if is_due.any():
            put(found, at, self._trials.run(self._refine, at[0], found.params[at], _MORE_STEPS))

    def _best(self, live: np.ndarray) -> Point:
        at = live, self._found.loss[live].argmin(1)
        return Point(*(array[at] for array in self._found))

    def _oddness(self) -> np.ndarray:
        """Signs that are not init's count most, and then large sizes and high frequencies."""
        params, space = self._found.params, self._trials.space
        signs = (params * space.init[:, None] < 0) * np.where(self._is_linear, 2, 4)
        ratios = abs(params) / self._trials.units[:, None]
        ratios = np.where(space.magnitudes.waves[:, None] < 0, 1 / ratios, ratios)
        return np.nan_to_num(signs + np.log1p(ratios), nan=1e3, posinf=1e3).sum(2)

    def _turn_signs(self) -> None:
        """Try the best point with init's sign wherever that costs nothing, as for a width."""
        best = self._best(self._all)
        is_odd = (best.params * self._trials.space.init < 0) & ~self._is_linear
        datasets, which = np.nonzero(is_odd)
        if not len(which):
            return
        turned = np.where(np.eye(self._trials.size)[which], -1, 1) * best.params[datasets]
        is_free = np.zeros_like(is_odd)
        loss = self._trials.run(self._refine, datasets, turned).loss
        is_free[datasets, which] = loss <= (best.loss + best.blur)[datasets]
        turned = np.where(np.stack([is_free, is_odd], 1), -1, 1) * best.params[:, None]
        live = np.unique(datasets)
        self._add(live, turned[live].astype(best.params.dtype), 0)


def _distinct(loss: np.ndarray, blur: np.ndarray) -> np.ndarray:
    """The places of the finite losses that differ, from the lowest up, and then -1."""
    order = loss.argsort(1, kind="stable")
    loss, blur = (np.take_along_axis(array, order, 1) for array in (loss, blur))
    is_new = (np.diff(loss, prepend=-np.inf) > blur) & np.isfinite(loss)
    return np.take_along_axis(np.where(is_new, order, -1), (~is_new).argsort(1, kind="stable"), 1)
