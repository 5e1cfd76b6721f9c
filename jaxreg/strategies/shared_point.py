"""A joint fit at given values of its shared parameters, with each dataset's own at their best."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.core.numerics import rank_tolerance
from jaxreg.core.problem import PerDataset, Problem
from jaxreg.core.status import Status
from jaxreg.engine.arrow import Reduced, Reduction
from jaxreg.engine.linalg import Factors, orthogonalize
from jaxreg.runtime.host import solve_on_host
from jaxreg.runtime.passes import joined, pass_over, pass_tiling, put
from jaxreg.tracing.fingerprint import Keyed, freeze


class Datasets:
    """Problems of several lengths as one batch, with the shared parameters last."""

    def __init__(self, problems: Sequence[Problem], sizes: Sequence[int], own: int) -> None:
        self.problems, self.sizes, self.own, self.count = problems, sizes, own, sum(sizes)
        self.limits, self.structure = problems[0].limits, problems[0].structure
        edges = np.cumsum([0, *sizes])
        self._spans = list(map(slice, edges, edges[1:]))

    def vectors(self, name: str, default: float = np.nan) -> np.ndarray:
        """`start`, `lower` or `upper`, with a row for each dataset."""
        width = self.problems[0].data.start.take(slice(1)).shape[1]
        parts = []
        for problem, size in zip(self.problems, self.sizes, strict=True):
            value = getattr(problem.data, name)
            value = value.take(slice(size)) if isinstance(value, PerDataset) else value
            parts.append(np.broadcast_to(default if value is None else value, (size, width)))
        return np.concatenate(parts).astype(self.limits.tol.dtype)

    def subset(self, rows: np.ndarray) -> "Datasets":
        pairs = zip(self.problems, self._spans, strict=True)
        picks = [(p, rows[(rows >= at.start) & (rows < at.stop)] - at.start) for p, at in pairs]
        picks = [(problem, own) for problem, own in picks if len(own)]
        sizes = [len(own) for _, own in picks]
        return Datasets([problem.subset(own) for problem, own in picks], sizes, self.own)

    def pass_over(self, function: Any, own: Any, common: Any = None) -> Any:
        def of(problem: Problem, at: slice) -> Any:
            tiling = pass_tiling(problem, is_batch=True)
            part = jax.tree.map(lambda a: a[at], own)
            return pass_over(function, problem, at.stop - at.start, tiling, part, common)

        return joined(list(map(of, self.problems, self._spans)))

    def solve_own(self, shared: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each dataset's own parameters, and its status."""
        if not self.own:
            return starts, np.zeros(self.count, np.int8)

        def of(problem: Problem, at: slice) -> tuple[np.ndarray, np.ndarray]:
            held = _holding(problem, self.own, shared).started_at(starts[at])
            found = solve_on_host(held, at.stop - at.start, is_batch=True)
            return found.params, found.status

        return joined(list(map(of, self.problems, self._spans)))


def with_shared_last(problem: Problem, is_shared: np.ndarray) -> Problem:
    places, data, order = (
        np.argsort(is_shared, kind="stable"),
        problem.data,
        problem.structure.order,
    )
    old = order.value if order else np.arange(len(places))
    new = np.append(np.argsort(places), np.arange(len(places), len(old)))[old]
    vectors = _mapped(lambda a: a[:, places], (data.start, data.lower, data.upper))
    fixed = np.empty((1, 0), problem.limits.tol.dtype) if data.fixed is None else data.fixed
    return replace(
        problem,
        data=data._replace(start=vectors[0], lower=vectors[1], upper=vectors[2], fixed=fixed),
        structure=problem.structure._replace(order=Keyed(new, freeze(new)), wants_errors=True),
    )


def _holding(problem: Problem, own: int, shared: np.ndarray) -> Problem:
    """The problem with its last parameters made the first of the fixed ones."""
    data = problem.data
    lower, upper = _mapped(lambda a: a[:, :own], (data.lower, data.upper))
    fixed = _mapped(
        lambda a: np.hstack([np.tile(shared.astype(a.dtype), (len(a), 1)), a]), data.fixed
    )
    return replace(problem, data=data._replace(lower=lower, upper=upper, fixed=fixed))


def _mapped(function: Any, arrays: Any) -> Any:
    def of(a: Any) -> Any:
        is_own = isinstance(a, PerDataset)
        return PerDataset(lambda rows: function(a.take(rows))) if is_own else function(a)

    return jax.tree.map(of, arrays)


class Sums(NamedTuple):
    """Over the datasets that take part."""

    loss: float
    misfit: float
    size: float
    n_obs: int
    gradient: np.ndarray
    hessian: np.ndarray
    reach: np.ndarray


@dataclass(frozen=True, eq=False)
class Point:
    datasets: Datasets
    shared: np.ndarray
    params: np.ndarray
    status: np.ndarray
    each: Reduced
    is_strict: bool = False  # whether a dataset needs a verified optimum to take part

    @staticmethod
    def at(datasets: Datasets, shared: np.ndarray, starts: np.ndarray) -> "Point":
        shared = shared.astype(starts.dtype)
        own, status = datasets.solve_own(shared, starts)
        params = np.hstack([own, np.tile(shared, (len(own), 1))])
        each = datasets.pass_over(Reduction(datasets.own), params)
        return Point(datasets, shared, params, status, each)

    @functools.cached_property
    def takes_part(self) -> np.ndarray:
        return np.isfinite(self.each.loss) & ((self.status == 0) | (not self.is_strict))

    @functools.cached_property
    def sums(self) -> Sums:
        return Sums(*(self.summed(getattr(self.each, name)) for name in Sums._fields))

    @property
    def eps(self) -> float:
        return float(np.finfo(self.shared.dtype).eps)

    def summed(self, values: np.ndarray) -> Any:
        mask = self.takes_part.reshape(-1, *[1] * (values.ndim - 1))
        return np.where(mask, values, 0).sum(0, dtype=np.result_type(values, np.int64))

    @functools.cached_property
    def dispersion(self) -> float:
        """As `Objective.dispersion`."""
        dof = self.sums.n_obs - self.summed(self.each.is_kept).sum() - len(self.shared)
        estimate = self.sums.misfit / max(dof, 1)
        return min(estimate, 1) if self.is_scale_known else estimate

    @property
    def is_scale_known(self) -> bool:
        has_sigma = self.datasets.problems[0].data.sigma is not None
        return has_sigma or self.datasets.structure.loss.value.has_unit_scale

    @property
    def rounding(self) -> float:
        return self.eps**2 * self.sums.size

    @property
    def resolution(self) -> float:
        """A change in loss this small may be rounding."""
        sums, rounding = self.sums, self.rounding
        return 16 * (self.eps * abs(sums.loss) + np.sqrt(rounding * sums.misfit) + rounding)

    @functools.cached_property
    def root(self) -> np.ndarray:
        """Of Gauss-Newton's Schur complement."""
        size = len(self.shared)
        rows = self.each.rows[self.takes_part].reshape(-1, size).astype(float)
        return np.linalg.qr(np.vstack([rows, np.zeros((size, size))]), mode="r")

    def factors(self, is_free: np.ndarray) -> Factors:
        """`orthogonalize` of the complement, whose rank is judged beside what has cancelled."""
        size, dtype = len(is_free), self.shared.dtype
        columns = np.zeros((2 * size, 2 * size + 1, 1), dtype)
        columns[:size, :-1, 0] = np.hstack([np.eye(size), np.diag(np.sqrt(self.sums.reach))])
        columns[size:, size:-1, 0] = self.root
        tolerance = rank_tolerance(dtype, self.each.n_obs.max())
        is_free = np.append(np.ones(size, bool), is_free)[:, None]
        step, basis, is_kept = map(np.asarray, _orthogonalize(columns, is_free, tolerance))
        return Factors(step[size:, 0], basis[size:, size:, 0].astype(float), is_kept[size:, 0])

    def moved(self, shared: np.ndarray, first_starts: np.ndarray) -> "Point":
        """Own parameters follow the shared ones to first order, and are refitted if that misses."""
        datasets, each, step = self.datasets, self.each, shared - self.shared
        own, tol = datasets.own, datasets.limits.tol
        is_short = np.sum((self.root @ step) ** 2) < tol * self.dispersion * datasets.count * 10
        ahead = (
            self.params[:, :own]
            + (each.bent_basis if is_short else each.basis)[:, :own, own:] @ step
        )
        is_warm = (self.status == Status.CONVERGED) & np.isfinite(ahead).all(1)
        starts = np.where(is_warm[:, None], ahead, first_starts).astype(self.shared.dtype)
        # Whoever has left stays out, or the set of datasets might never settle.
        is_open = self.takes_part | (not self.is_strict)
        if is_open.all() and not is_short:
            return replace(Point.at(datasets, shared, starts), is_strict=self.is_strict)
        shared = shared.astype(starts.dtype)
        params = np.hstack([starts, np.tile(shared, (len(starts), 1))])
        params[~is_open] = self.params[~is_open]
        each, status = datasets.pass_over(Reduction(own), params), self.status.copy()
        is_met = each.decrement * each.n_obs <= tol**2 * np.minimum(
            each.misfit, each.n_obs if self.is_scale_known else np.inf
        )
        if len(rows := np.flatnonzero(is_open & ~(is_warm & is_met))):
            part = Point.at(datasets.subset(rows), shared, starts[rows])
            put((params, status, each), rows, (part.params, part.status, part.each))
        return Point(datasets, shared, params, status, each, self.is_strict)


_orthogonalize = jax.jit(orthogonalize)
