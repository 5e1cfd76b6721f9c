"""Copies of datasets at many parameters, as batches for the search's compiled passes."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.core.problem import PerDataset, Problem
from jaxreg.optimizers import LevenbergMarquardt
from jaxreg.runtime.passes import joined, pass_over, pass_tiling
from jaxreg.runtime.tiles import Tiling
from jaxreg.strategies.candidates import Space, draws, tame_size
from jaxreg.strategies.magnitudes import has_solver, magnitudes
from jaxreg.strategies.projection import curves
from jaxreg.tracing.fingerprint import by_attributes

SOLVER_ERRORS = jax.errors.JaxRuntimeError, ValueError  # the forms of an error in a callback
_TOL = 3e-3


class Form(NamedTuple):
    """How the model depends on its parameters."""

    is_linear: tuple[bool, ...]  # a set in which it is jointly linear
    is_coupled: np.ndarray  # the pairs that meet in one term of a sum


class Trials:
    """A block of datasets as the search sees them: thinned if large, and with exact x."""

    def __init__(self, problem: Problem, count: int, *, is_batch: bool) -> None:
        kinds, structure = problem.data._replace(x_sigma=None, clusters=None), problem.structure
        problem = _thinned(replace(problem, data=kinds).take(np.arange(count)))
        data, self.dtype = problem.data, problem.limits.tol.dtype
        self.count, self.size = count, data.start.shape[1]
        self.cost = data.y[0].size * (self.size + 2)  # of one evaluation
        self.has_solver = has_solver(problem.programs.model.jaxpr)
        places = np.argsort(structure.order.value) if structure.order else np.arange(self.size)
        of_model = sum(map(math.prod, structure.model_shapes))
        self.is_own = places[: self.size] >= of_model  # which parameters are the loss's

        def lazily(kind: Any, array: np.ndarray) -> Any:
            return PerDataset(array.__getitem__) if isinstance(kind, PerDataset) else array

        self.problem = replace(
            problem,
            data=jax.tree.map(lazily, kinds, data),
            minibatch_programs=None,
            structure=structure._replace(
                optimizer=by_attributes(LevenbergMarquardt()), batch_size=None, covariance=None
            ),
        )
        # A solver's lanes all wait for the slowest, and fail together.
        self._tiling = Tiling(8, 1) if self.has_solver else pass_tiling(self.problem, is_batch=True)
        self._examples: dict[Any, Any] = {}  # a result of each function, for its shapes

        known = pass_over(
            magnitudes, self.problem, count, pass_tiling(self.problem, is_batch=is_batch)
        )
        sides = (-np.inf, np.inf) if data.lower is None else (data.lower, data.upper)
        arrays = np.clip(data.start, *sides), *sides
        self.space = space = Space(known, *(np.broadcast_to(a, (count, self.size)) for a in arrays))
        units = np.where(known.is_logarithm, 1, np.exp(known.sizes[..., 1]))
        self.units = np.where(units > 0, units, np.where(space.init, abs(space.init), 1))
        if self.has_solver:  # a rate that ran off would keep it stepping for ever
            most = 10 * np.maximum(tame_size(space), np.exp(known.y[:, :1]))
            most = np.where(units > 0, np.inf, most)
            lower, upper = (
                PerDataset(np.clip(side, *space[2:]).astype(self.dtype).__getitem__)
                for side in (-most, most)
            )
            data = self.problem.data._replace(lower=lower, upper=upper)
            self.problem = replace(self.problem, data=data)

    def run(self, function: Any, datasets: np.ndarray, params: np.ndarray, steps: int = 0) -> Any:
        """`function` at each of `params`, for the dataset in the same place in `datasets`."""
        shape = params.shape[:-1]
        rows = np.broadcast_to(datasets, shape).ravel()
        params = params.reshape(len(rows), -1).astype(self.dtype)
        limits = self.problem.limits._replace(
            tol=np.asarray(_TOL, self.dtype), max_iter=np.asarray(steps, np.int32)
        )

        def part(at: np.ndarray) -> Any:
            copies = replace(self.problem, limits=limits).subset(rows[at]).started_at(params[at])
            units = self.units[rows[at]].astype(self.dtype)
            return pass_over(function, copies, len(at), self._tiling, units)

        everything = np.arange(len(rows))
        found = self._surviving(function, part, everything) if self.has_solver else part(everything)
        return jax.tree.map(lambda a: a.reshape(shape + a.shape[1:]), found)

    def _surviving(self, function: Any, part: Any, everything: np.ndarray) -> Any:
        """`part` of everything, with infinite results where a solver raises, as diffrax does."""
        waiting = np.array_split(everything, math.ceil(len(everything) / self._tiling.lanes))
        parts: list[Any] = []
        while waiting:
            at = waiting.pop(0)
            try:
                parts.append(part(at))
                self._examples[function] = parts[-1]
            except SOLVER_ERRORS:
                if len(at) > 1:
                    waiting[:0] = np.array_split(at, 2)
                elif waiting or function in self._examples:
                    parts.append(None)
                else:
                    raise
        failed = jax.tree.map(
            lambda a: np.full_like(a[:1], np.inf if a.dtype != bool else False),
            self._examples[function],
        )
        return joined([own or failed for own in parts])

    def form(self) -> Form:
        """From second differences at random points, which any model allows."""
        size, eps = self.size, np.finfo(self.dtype).eps
        count = 8 if self.has_solver or self.cost * size > 2**19 else 24
        rows = np.arange(count) % self.count  # several, in case one is too poor to tell
        space = jax.tree.map(lambda a: a[rows], self.space)
        ends = draws(space, 2 * count, np.random.default_rng(0), is_tame=self.has_solver)
        here, there = (ends[np.arange(count), np.arange(count) + first] for first in (0, count))
        steps = np.eye(size + 1, size, -1)[:, None] * (there - here) / 2  # the first is none
        before = self.run(curves, rows, here + steps)[0]
        is_coupled, is_linear = np.zeros((size, size), bool), np.zeros(size, bool)
        for i in range(size):
            after = self.run(curves, rows, here + steps[: i + 2] + steps[i + 1])[0]
            slopes, level = after - before[: i + 2], abs(after) + abs(before[: i + 2])
            level = eps**0.6 * (level + level[0]).max(-1)
            bends = (abs(slopes - slopes[0]).max(-1) > level).any(1)
            is_coupled[i, : i + 1] = is_coupled[: i + 1, i] = bends[1:]
            is_linear[i] = (abs(slopes[0]).max(-1) > 100 * level[0]).any()
            is_linear[i] &= not (is_coupled[i] & is_linear).any()
        return Form(tuple(is_linear.tolist()), is_coupled)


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
    data = data._replace(x=x, **jax.tree.map(cut, along_y))
    return replace(problem, data=data, programs=programs)
