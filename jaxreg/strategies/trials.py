"""Copies of datasets at many parameters, as batches for the search's compiled passes."""

import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxreg.core.problem import PerDataset, Problem
from jaxreg.optimizers import LevenbergMarquardt
from jaxreg.runtime.host import capped
from jaxreg.runtime.passes import pass_over
from jaxreg.runtime.tiles import ONE_DATASET, Tiling
from jaxreg.strategies.candidates import Space
from jaxreg.strategies.magnitudes import magnitudes
from jaxreg.tracing.fingerprint import by_attributes

_TOL = 3e-3
_TILE_VALUES = 2**16


class Trials:
    """A block of datasets as the search sees them: thinned if large, and with exact x."""

    def __init__(self, problem: Problem, count: int, *, is_batch: bool) -> None:
        kinds = problem.data._replace(x_sigma=None, clusters=None)
        problem = _thinned(replace(problem, data=kinds).take(np.arange(count)))
        data, dtype = problem.data, problem.limits.tol.dtype
        self.problem = replace(
            problem,
            data=jax.tree.map(
                lambda kind, a: PerDataset(a.__getitem__) if isinstance(kind, PerDataset) else a,
                kinds,
                data,
            ),
            minibatch_programs=None,
            limits=problem.limits._replace(tol=np.asarray(_TOL, dtype), max_iter=np.int32(2**30)),
            structure=problem.structure._replace(
                optimizer=by_attributes(LevenbergMarquardt()), batch_size=None, covariance=None
            ),
        )
        self.count, self.dtype, self.size = count, dtype, data.start.shape[1]
        self.is_opaque = problem.programs.model.is_opaque
        order = problem.structure.order
        places = np.argsort(order.value)[: self.size] if order else np.arange(self.size)
        self.is_own = places >= sum(map(math.prod, problem.structure.model_shapes))  # the loss's
        whitening = 0 if data.noise_cov is None else data.y[0].size
        self.values = data.y[0].size * (self.size + 2 + whitening)  # the cost of one evaluation
        most = 8 if self.is_opaque else max(_TILE_VALUES // self.values, 8 * (self.values < 2**17))
        lanes = next(lanes for lanes in (120, 56, 24, 8, 1) if lanes <= max(most, 1))
        tiles = 1 if self.is_opaque else math.ceil((1000 if is_batch else 100) / lanes)
        self._tiling = Tiling(lanes, min(tiles, max(2**22 // (lanes * self.values), 1)))

        known = pass_over(
            magnitudes, self.problem, count, self._tiling if is_batch else ONE_DATASET
        )
        sides = (-np.inf, np.inf) if data.lower is None else (data.lower, data.upper)
        start = np.clip(data.start, *sides)
        self.space = Space(
            known, *(np.broadcast_to(a, (count, self.size)) for a in (start, *sides))
        )
        units = np.where(known.is_logarithm, 1, np.exp(known.sizes[..., 1]))
        self.units = np.where(units > 0, units, np.where(start, abs(start), 1)).astype(dtype)

    def run(self, function: Any, datasets: np.ndarray, params: np.ndarray, steps: int = 0) -> Any:
        """`function` at each of `params`, for the dataset in the same place in `datasets`."""
        shape = params.shape[:-1]
        rows = np.broadcast_to(datasets, shape).ravel()
        copies = self.problem.subset(rows).started_at(
            params.reshape(len(rows), -1).astype(self.dtype)
        )
        found = pass_over(
            function, capped(copies, steps), len(rows), self._tiling, self.units[rows]
        )
        return jax.tree.map(lambda a: a.reshape(shape + a.shape[1:]), found)


def _thinned(problem: Problem) -> Problem:
    """A sample of the rows, where the model is pointwise and has been traced for fewer."""
    data, programs, structure = problem.data, problem.minibatch_programs, problem.structure
    if programs is None or structure.x_axes is None or structure.batch_size is not None:
        return problem
    # One at random from each stretch: a regular choice would alias.
    edges = np.linspace(0, data.y.shape[1], programs.model.jaxpr.outvars[0].aval.shape[0] + 1)
    rows = np.random.default_rng(0).integers(edges[:-1].astype(int), edges[1:].astype(int))

    def cut(array: np.ndarray, axis: int | None = 0) -> np.ndarray:
        return array if axis is None or array.shape[axis + 1] == 1 else array.take(rows, axis + 1)

    x = tuple(cut(leaf, axes[0]) for leaf, axes in zip(data.x, structure.x_axes, strict=True))
    along_y = {name: getattr(data, name) for name in ("y", "sigma", "weights", "counts")}
    return replace(
        problem, data=data._replace(x=x, **jax.tree.map(cut, along_y)), programs=programs
    )
