"""One joint fit, with some parameters common to all datasets.

Each dataset's own parameters are fitted as an ordinary batch, with the shared ones held. That
leaves a small problem in the shared ones, whose curvature is the Schur complement.
"""

from collections.abc import Sequence

import numpy as np

from jaxreg.core.problem import Problem, Solution
from jaxreg.core.status import Status
from jaxreg.engine.arrow import starting_points
from jaxreg.runtime.passes import pass_over, pass_tiling
from jaxreg.strategies.shared_descent import Bounds, Ending, descend
from jaxreg.strategies.shared_errors import joint_errors
from jaxreg.strategies.shared_point import Datasets, Point, with_shared_last

_PILOT = 1024  # datasets that find the way, in a batch of many more


def solve_shared(
    problems: Sequence[Problem], sizes: Sequence[int], is_shared: np.ndarray, *, tries: int = 1
) -> Solution:
    """The datasets of all the problems, end to end.

    The shared parameters start from the median of their starts, and with more `tries` also from
    those of single datasets.
    """
    own = int((~is_shared).sum())
    started = map(_with_own_starts, problems, sizes)
    datasets = Datasets([with_shared_last(problem, is_shared) for problem in started], sizes, own)
    with np.errstate(all="ignore"):
        starts, bounds = datasets.vectors("start"), _shared_bounds(datasets)
        origins = [np.clip(row, *bounds) for row in _origins(starts[:, own:], tries)]
        starts, origin, shared, steps = starts[:, :own], origins[0], origins[0], 0
        if datasets.count > 4 * _PILOT or len(origins) > 1:
            size = min(max(_PILOT, datasets.count // 100), datasets.count)
            rows = np.sort(np.random.default_rng(0).choice(datasets.count, size, replace=False))
            pilot, its = datasets.subset(rows), starts[rows]
            ends = [descend(Point.at(pilot, row, its), its, row, bounds, 0) for row in origins]
            best = min(range(len(ends)), key=lambda i: _rank(ends[i]))
            if ends[best].status == Status.CONVERGED:
                origin, shared, steps = origins[best], ends[best].point.shared, ends[best].steps
        ending = descend(Point.at(datasets, shared, starts), starts, origin, bounds, steps)
        return _solution(ending, bounds, np.argsort(np.argsort(is_shared, kind="stable")))


def _with_own_starts(problem: Problem, count: int) -> Problem:
    if problem.structure.starts_at_mean:
        tiling = pass_tiling(problem, is_batch=True)
        return problem.started_at(pass_over(starting_points, problem, count, tiling))
    return problem.started_at(problem.starts(count))


def _origins(starts: np.ndarray, tries: int) -> list[np.ndarray]:
    usable = starts[np.isfinite(starts).all(1)]
    if not len(usable):
        return [starts[0]]
    others = np.unique(usable, axis=0) if tries > 1 else usable[:0]
    places = np.unique(np.linspace(0, len(others) - 1, min(tries - 1, len(others))).astype(int))
    return [np.median(usable, 0), *others[places]]


def _shared_bounds(datasets: Datasets) -> Bounds:
    lower = np.fmax.reduce(datasets.vectors("lower", -np.inf)[:, datasets.own :])
    upper = np.fmin.reduce(datasets.vectors("upper", np.inf)[:, datasets.own :])
    if not (lower <= upper).all():
        raise ValueError("The bounds of a shared parameter leave no value that all datasets allow.")
    return lower, upper


def _rank(ending: Ending) -> tuple[bool, int, float]:
    return ending.status != Status.CONVERGED, -ending.point.sums.n_obs, ending.point.sums.loss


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
