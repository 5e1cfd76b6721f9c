"""One joint fit, with some parameters common to all datasets.

Each dataset's own parameters are fitted as an ordinary batch, with the shared ones held. That
leaves a small problem in the shared ones, whose curvature is the Schur complement.
"""

from collections.abc import Iterable, Sequence
from operator import itemgetter

import jax
import numpy as np

from jaxreg.core.problem import Problem, Solution
from jaxreg.core.status import Status
from jaxreg.engine.arrow import starting_points
from jaxreg.runtime.passes import pass_over, pass_tiling, put
from jaxreg.strategies.shared_descent import Bounds, Ending, descend
from jaxreg.strategies.shared_errors import joint_errors
from jaxreg.strategies.shared_point import Datasets, Point, with_shared_last

_PILOT = 1024
_MOST_RESTARTS = 4


def solve_shared(
    problems: Sequence[Problem],
    sizes: Sequence[int],
    is_shared: np.ndarray,
    guesses: Iterable[np.ndarray] = (),
    tries: int = 1,
) -> Solution:
    """The datasets of all the problems, end to end.

    The shared parameters start from the median of their starts or from other `guesses`, of which
    the best `tries` are followed.
    """
    own = int((~is_shared).sum())
    started = map(_with_own_starts, problems, sizes)
    datasets = Datasets([with_shared_last(problem, is_shared) for problem in started], sizes, own)
    with np.errstate(all="ignore"):
        starts, bounds = datasets.vectors("start"), _shared_bounds(datasets)
        usable = starts[np.isfinite(starts).all(1), own:]
        origins = np.clip(
            [np.median(usable, 0) if len(usable) else starts[0, own:], *guesses], *bounds
        )
        rows, starts = sample_of(datasets.count), starts[:, :own]
        pilot, its = datasets.subset(rows), starts[rows]
        points = sorted(
            (Point.at(pilot, row, its) for row in np.unique(origins, axis=0)), key=_rank
        )
        ends = [(_seen_through(point, its, bounds), point.shared) for point in points[:tries]]
        ending, origin = min(ends, key=lambda end: (end[0].status != 0, _rank(end[0].point)))
        if len(rows) < datasets.count and ending.status == Status.CONVERGED:
            whole = Point.at(datasets, ending.point.shared, starts)
            ending = descend(whole, starts, origin, bounds, ending.steps)
        elif len(rows) < datasets.count:
            ending = _seen_through(Point.at(datasets, origin, starts), starts, bounds)
        return _solution(ending, bounds, np.argsort(np.argsort(is_shared, kind="stable")))


def sample_of(count: int) -> np.ndarray:
    """The datasets that find the way."""
    size = count if count <= 4 * _PILOT else max(_PILOT, count // 100)
    return np.sort(np.random.default_rng(0).choice(count, size, replace=False))


def _seen_through(point: Point, starts: np.ndarray, bounds: Bounds) -> Ending:
    """Poor shared values can trap a dataset's own, so these get a new start from better ones."""
    ending = descend(point, starts, point.shared, bounds, 0)
    for _ in range(_MOST_RESTARTS):
        last = ending.point
        if not last.datasets.own or (last.shared == point.shared).all():
            break
        fresh = Point.at(last.datasets, last.shared, starts)
        is_lower = fresh.each.loss < last.each.loss - 0.01 * last.dispersion - last.resolution
        is_better = (fresh.status == Status.CONVERGED) & (is_lower | ~last.takes_part)
        if not is_better.any():
            break
        rows = np.flatnonzero(~is_better)
        kept = jax.tree.map(itemgetter(rows), (last.params, last.status, last.each))
        put((fresh.params, fresh.status, fresh.each), rows, kept)
        ending = descend(fresh, starts, point.shared, bounds, ending.steps)
    return ending


def _with_own_starts(problem: Problem, count: int) -> Problem:
    if problem.structure.starts_at_mean:
        tiling = pass_tiling(problem, is_batch=True)
        return problem.started_at(pass_over(starting_points, problem, count, tiling))
    return problem.started_at(problem.starts(count))


def _shared_bounds(datasets: Datasets) -> Bounds:
    lower = np.fmax.reduce(datasets.vectors("lower", -np.inf)[:, datasets.own :])
    upper = np.fmin.reduce(datasets.vectors("upper", np.inf)[:, datasets.own :])
    if not (lower <= upper).all():
        raise ValueError("The bounds of a shared parameter leave no value that all datasets allow.")
    return lower, upper


def _rank(point: Point) -> tuple[int, float]:
    return -point.sums.n_obs, point.sums.loss


def _solution(ending: Ending, bounds: Bounds, places: np.ndarray) -> Solution:
    """`places` takes the parameters back to the user's order."""
    point, each = ending.point, ending.point.each
    status = np.where(point.status == Status.CONVERGED, ending.status, point.status)
    is_left_out = ~point.takes_part & (point.status == Status.CONVERGED)
    status = np.where(is_left_out, Status.NOT_FINITE, status)
    status = np.where(
        each.is_bad, Status.BAD_DATA, np.where(each.n_obs > 0, status, Status.NO_DATA)
    )
    stderr, basis, roles, _ = errors = joint_errors(point, bounds)
    errors = errors._replace(
        stderr=stderr[:, places], basis=basis[:, places][..., places], roles=roles[:, places]
    )
    steps = np.full(len(status), ending.steps, np.int32)
    figures = each.n_obs, np.where(point.takes_part, each.loss, np.nan), each.misfit, each.size
    return Solution(point.params[:, places], status.astype(np.int8), steps, *figures, errors)
