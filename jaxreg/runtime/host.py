"""The driver for concrete data: blocks on threads, pooled stragglers, and retries."""

import functools
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxreg.core.precision import precision
from jaxreg.core.problem import PerDataset, Problem, Progress, Solution
from jaxreg.core.status import Status
from jaxreg.core.threads import cores
from jaxreg.engine.loop import RUNNING
from jaxreg.engine.normal_equations import suits_quick_path
from jaxreg.engine.solve import DOUBTFUL
from jaxreg.optimizers import GaussNewton, LevenbergMarquardt
from jaxreg.runtime import tiles

_QUICK_STEPS = 200  # a fit that needs more is better off on the careful path
_LARGE = 2**14  # observations, from which one dataset too is worth a quick try
_STRAGGLERS = 0.15  # a tile pauses when only this share of its lanes is still running


def solve_on_host(
    problem: Problem,
    count: int,
    *,
    is_batch: bool,
    on_done: Callable[[int], Any] = lambda _: None,
    settles: bool = True,
) -> Solution:
    """Solve `count` datasets. The solution has them on the first axis, as NumPy arrays.

    Without `settles`, a dataset that needs the thorough solve is left with a negative status.
    """
    run = _Run(problem, count, is_batch, on_done, settles)
    # Several shares for each worker even out their loads; whole tiles waste no lanes.
    lanes, workers = run.tiling.lanes, cores()
    share = min(run.tiling.block, lanes * max(math.ceil(count / (workers * lanes)), 1))
    shares = (slice(first, min(first + share, count)) for first in range(0, count, share))
    if count <= share:
        run.work(shares)
    else:
        with ThreadPoolExecutor(workers) as pool:
            try:
                for future in [pool.submit(run.work, shares) for _ in range(workers)]:
                    future.result()
            finally:
                run.is_stopped = True  # on Ctrl-C or an error, the other workers leave too
    return jax.tree.map(lambda a: np.moveaxis(a, -1, 0), run.solution)


def tiling_of(problem: Problem, *, is_batch: bool, quick: bool) -> tiles.Tiling:
    if not is_batch:
        return tiles.ONE_DATASET
    data = problem.take(slice(0, 1)).data
    whitening = 0 if data.noise_cov is None else data.y.size  # as many more columns
    pairs = zip(data.x, problem.data.x, strict=True)
    own = data.y.size + sum(leaf.size for leaf, kind in pairs if isinstance(kind, PerDataset))
    return tiles.tiling(data.y.size, data.start.size + whitening, own, quick=quick)


def block_of(problem: Problem, datasets: Any, size: int) -> Problem:
    """Some datasets of a problem, with zeros after them to fill a block."""

    def take(array: Any) -> Any:
        return filled(array.take(datasets), size, 0) if isinstance(array, PerDataset) else array

    return problem.map_data(take)


def filled(array: np.ndarray, size: int, axis: int) -> np.ndarray:
    if array.shape[axis] == size:
        return array
    shape = list(array.shape)
    shape[axis] = size
    whole = np.zeros(shape, array.dtype)
    whole[tuple(map(slice, array.shape))] = array
    return whole


def capped(problem: Problem, steps: int) -> Problem:
    limits = problem.limits._replace(max_iter=np.minimum(problem.limits.max_iter, np.int32(steps)))
    return replace(problem, limits=limits)


@functools.lru_cache(maxsize=32)
def _zeros(shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    return jax.device_put(np.zeros(shape, dtype))


def _pick(tree: Any, lanes: Any) -> Any:
    return jax.tree.map(lambda a: a[..., lanes], tree)


class _Queue:
    """Datasets that wait, each with its own arrays, until there are enough to fill a block."""

    def __init__(self) -> None:
        self._items: list[Any] = []
        self.size = 0

    def put(self, rows: np.ndarray, arrays: Any) -> None:
        if len(rows):
            self._items.append((rows, arrays))
            self.size += len(rows)

    def get(self, most: int) -> tuple[np.ndarray, Any]:
        items = self._items
        merged = (
            items[0] if len(items) == 1 else jax.tree.map(lambda *a: np.concatenate(a, -1), *items)
        )
        self._items, self.size = [], 0
        self.put(*_pick(merged, slice(most, None)))
        return _pick(merged, slice(most))


class _Run:
    def __init__(
        self,
        problem: Problem,
        count: int,
        is_batch: bool,
        on_done: Callable[[int], Any],
        settles: bool,
    ) -> None:
        self.problem, self.count, self.on_done, self.settles = problem, count, on_done, settles
        data, structure = problem.take(slice(0, 1)).data, problem.structure
        self.dtype = data.y.dtype
        self.is_quick = (
            (is_batch or data.y.size > _LARGE)
            and type(structure.optimizer.value) in (LevenbergMarquardt, GaussNewton)
            and suits_quick_path(problem, data.start.size)
        )
        self.tiling = tiling_of(problem, is_batch=is_batch, quick=self.is_quick)
        self.settle_tiling = tiling_of(problem, is_batch=is_batch, quick=False)
        self.first_problem = capped(problem, _QUICK_STEPS) if self.is_quick else problem
        self.solution: Any = None
        self.is_stopped = False
        self._blank: Progress | None = None
        self._lock = threading.Lock()
        self._compiling = threading.Lock()
        self._compiled: set[Any] = set()

    def work(self, shares: Iterator[slice]) -> None:
        paused, doubtful = _Queue(), _Queue()
        with precision(self.dtype):
            while not self.is_stopped:
                with self._lock:
                    share = next(shares, None)
                if share is not None:
                    self._attempt(share, None, paused, doubtful)
                while paused.size >= (self.tiling.block if share else 1) and not self.is_stopped:
                    self._attempt(*paused.get(self.tiling.block), paused, doubtful)
                block = self.settle_tiling.block
                while doubtful.size >= (block if share else 1) and not self.is_stopped:
                    self._settle(*doubtful.get(block))
                if share is None:
                    return

    def _attempt(
        self, at: Any, progress: Progress | None, paused: _Queue, doubtful: _Queue
    ) -> None:
        rows = np.arange(at.start, at.stop) if isinstance(at, slice) else at
        lanes, block = self.tiling.lanes, self.tiling.block
        problem = block_of(self.first_problem, at, block)
        may_pause = self.is_quick and len(rows) > lanes
        given = jax.tree.map(lambda a: filled(a, block, -1), progress) or self._no_progress(problem)
        most_running = np.int32(_STRAGGLERS * lanes if may_pause else 0)
        args = problem, given, progress is not None, np.int32(len(rows)), most_running
        solution, progress = self._call(
            tiles.attempt_block, len(rows), *args, lanes=lanes, quick=self.is_quick
        )
        is_running, is_doubtful = solution.status == RUNNING, solution.status == DOUBTFUL
        is_doubtful &= self.settles
        assert progress is not None
        self._store(at, solution)
        if is_running.any():
            paused.put(rows[is_running], _pick(progress, np.flatnonzero(is_running)))
        if is_doubtful.any():
            # Where the steps that the user allowed are spent, a second try would exceed them.
            is_spent = is_doubtful & (solution.steps >= self.problem.limits.max_iter)
            if self.is_quick or self.problem.structure.batch_size is not None:
                self.solution.status[rows[is_spent]] = Status.MAX_ITER
                is_doubtful &= ~is_spent
            restart = tiles.Restart(progress.params, progress.steps, progress.peak_rank)
            doubtful.put(rows[is_doubtful], _pick(restart, is_doubtful))
        self.on_done(len(rows) - int(is_running.sum() + is_doubtful.sum()))

    def _no_progress(self, problem: Problem) -> Progress | None:
        """A stand-in, so that fresh and paused datasets share one compilation."""
        if self.is_quick and self._blank is None:
            with self._compiling:
                shapes = tiles.first_progress.eval_shape(problem, quick=True)
            self._blank = jax.tree.map(lambda a: _zeros(a.shape, a.dtype), shapes)
        return self._blank

    def _settle(self, rows: np.ndarray, stop: tiles.Restart) -> None:
        if not self.is_quick:
            self._store(rows, self._settled(self.problem, rows, stop))
        else:
            # A bold quick step may have landed on a plateau, so begin again as a single fit would.
            anew = tiles.Restart(stop.params * np.nan, 0 * stop.steps, 0 * stop.peak_rank)
            solution = self._settled(self.problem, rows, anew)
            quick = self.solution
            with np.errstate(all="ignore"):  # huge parameters can lower a loss by rounding alone
                blur = (
                    16 * np.finfo(self.dtype).eps * np.sqrt(quick.size[rows] * quick.misfit[rows])
                )
                was_lower = quick.loss[rows] + blur < solution.loss - 1e-3 * abs(solution.loss)
            self._store(rows, solution)
            if was_lower.any():
                brief = capped(self.problem, _QUICK_STEPS + 100)
                other = self._settled(brief, rows[was_lower], _pick(stop, was_lower))
                is_better = other.status == Status.CONVERGED
                self._store(rows[was_lower][is_better], _pick(other, is_better))
        self.on_done(len(rows))

    def _settled(self, problem: Problem, rows: np.ndarray, restart: tiles.Restart) -> Solution:
        lanes, block = self.settle_tiling.lanes, self.settle_tiling.block
        restart = jax.tree.map(lambda a: filled(a, block, -1), restart)
        args = block_of(problem, rows, block), restart, np.int32(len(rows))
        return self._call(tiles.settle_block, len(rows), *args, lanes=lanes)

    def _call(self, function: Any, count: int, *args: Any, **static: Any) -> Any:
        # One thread compiles while the others wait; after that they run side by side.
        if function not in self._compiled and self.count > self.tiling.lanes:
            with self._compiling:
                if function not in self._compiled:
                    function.lower(*args, **static).compile()
                    self._compiled.add(function)
        outputs = function(*args, **static)
        return jax.tree.map(lambda a: np.asarray(a)[..., :count], outputs)

    def _store(self, at: Any, solution: Solution) -> None:
        with self._lock:
            if self.solution is None:
                self.solution = jax.tree.map(
                    lambda a: np.empty((*a.shape[:-1], self.count), a.dtype), solution
                )
        for whole, part in zip(*map(jax.tree.leaves, (self.solution, solution)), strict=True):
            whole[..., at] = part
