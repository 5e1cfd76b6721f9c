"""A fit's datasets, a block at a time, for analyses that look at them or fit them again."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.core.precision import precision
from jaxreg.core.problem import PerDataset, Problem, Solution
from jaxreg.engine.details import Local
from jaxreg.results.flat import Flat
from jaxreg.runtime.routes import solve_problem

MOST_ENTRIES = 2**26
_VALUES_AT_ONCE = 2**22


class Observed(NamedTuple):
    y: np.ndarray
    weights: np.ndarray  # precisions
    is_used: np.ndarray
    clusters: np.ndarray | None


class Sample:
    """Datasets of one length. Arrays are (datasets, flat observations), padded with unused ones."""

    def __init__(self, flat: Flat, places: np.ndarray, problem: Problem, own: np.ndarray) -> None:
        self._flat, self._job, self._problem, self._own = flat, flat.job, problem, own
        self.places, self._rows = places, np.ravel(flat.rows)[places]
        self._shape = problem.data.y.take(own[:1]).shape[1:]
        self.length = math.prod(self._shape)
        self.params = self._picked(flat.estimates).astype(float)

    @functools.cached_property
    def observed(self) -> Observed:
        data, count = self._problem.data, len(self.places)
        weights = np.empty((count, self.length))
        loss = self._picked(self._flat.solution.loss), self._picked(self._flat.blur)
        for at, found in self._job.details(self._rows, self.params, *loss):
            weights[at] = found.weights

        def flat(array: Any) -> np.ndarray:
            values = array.take(self._own) if isinstance(array, PerDataset) else array
            return np.broadcast_to(values, (count, *self._shape)).reshape(count, -1)

        is_used = weights > 0
        clusters = None if data.clusters is None else np.where(is_used, flat(data.clusters), 0)
        return Observed(
            flat(data.y), weights, is_used, None if clusters is None else clusters.astype(int)
        )

    @property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        data = self._problem.take(self._own).data
        sides = (-np.inf, np.inf) if data.lower is None else (data.lower, data.upper)
        lower, upper = (np.broadcast_to(side, self.params.shape) for side in sides)
        return lower, upper

    def linearized(self) -> Local:
        if (entries := self.params.shape[1] * self.length) > MOST_ENTRIES:
            raise ValueError(
                f"This analysis holds the Jacobian several times over, and here it has {entries:,} "
                f"entries; the limit is {MOST_ENTRIES:,}. Analyse a fit to a sample of the rows."
            )
        return self._job.linearized(self._rows, self.params)

    def losses(self, members: np.ndarray, params: np.ndarray) -> np.ndarray:
        """Each observation's weighted loss, for the datasets `members` at other parameters."""
        values = np.empty((len(members), self.length))
        for at, found in self._job.details(self._rows[members], params):
            values[at] = found.losses
        return values

    def refit(
        self, members: np.ndarray, start: np.ndarray, counts: Any = None, pinned: Any = None
    ) -> Solution:
        """The datasets `members` fitted as one batch, each row weighted by its `counts`.

        `pinned` is the estimated parameter that each holds at its start.
        """
        dtype, problem = self._job.settings.dtype, self._problem.subset(self._own[members])
        is_held = np.zeros(start.shape, bool)
        if self._job.drops_collinear:
            is_held = self._picked(self._flat.resolved.is_dropped)[members]
        if pinned is not None:
            is_held[np.arange(len(members)), pinned] = True
        arrays = {"start": start}
        if is_held.any():
            lower, upper = (np.where(is_held, start, side[members]) for side in self.bounds)
            arrays |= {"lower": lower, "upper": upper}
        if counts is not None:
            arrays["counts"] = counts.reshape(len(members), *self._shape)
        own: Any = {name: PerDataset(a.astype(dtype).__getitem__) for name, a in arrays.items()}
        tol = np.asarray(1e-5 if pinned is not None else problem.limits.tol or 1e-7, dtype)
        problem = replace(
            problem,
            data=problem.data._replace(**own),
            limits=problem.limits._replace(tol=tol),
            structure=problem.structure._replace(starts_at_mean=False, covariance=None),
        )
        with precision(dtype):
            return solve_problem(
                problem, self._job.direct, len(members), is_batch=True, on_done=lambda _: None
            )

    def _picked(self, array: np.ndarray) -> np.ndarray:
        flat = np.reshape(array, (-1, *np.shape(array)[len(self._flat.shape) :]))
        return flat[self.places]


def samples(flat: Flat, copies: int = 1) -> Iterator[Sample]:
    """The datasets with usable estimates, in blocks that leave room for `copies` of their data."""
    usable = np.flatnonzero(flat.is_usable)
    for problem, places, own in flat.job.parts_of(np.ravel(flat.rows)[usable]):
        step = max(1, _VALUES_AT_ONCE // (copies * problem.data.y.take(own[:1]).size))
        for first in range(0, len(places), step):
            at = slice(first, first + step)
            yield Sample(flat, usable[places[at]], problem, own[at])


def as_observations(flat: Flat, pieces: Iterable[tuple[Sample, np.ndarray]]) -> np.ndarray:
    """Values of some samples' observations, laid out as the residuals are."""
    shaped = ((own.places, values.reshape(len(values), *own._shape)) for own, values in pieces)
    values = flat.job.as_observations(np.ravel(flat.rows), shaped)
    return (
        values
        if flat.job.groups is not None
        else jax.tree.map(lambda a: a.reshape(flat.shape + a.shape[1:]), values)
    )
