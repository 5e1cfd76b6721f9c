"""Profile-likelihood intervals."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxreg.analysis.common import (
    as_tree,
    by_dataset,
    check_level,
    estimated_places,
    flat_of,
    is_exact,
    is_robust,
)
from jaxreg.core.numerics import special
from jaxreg.core.problem import Role
from jaxreg.core.status import Status
from jaxreg.losses import BoxCox
from jaxreg.results.fit import Fit
from jaxreg.results.flat import Flat
from jaxreg.results.sample import Sample, samples

_MOST_ROUNDS, _MOST_PASSES = 150, 4


class Point(NamedTuple):
    params: np.ndarray
    share: np.ndarray  # of the allowed rise in the loss
    is_least: np.ndarray  # whether the free parameters were verified to be at their best


def profile(fit: Fit, level: float = 0.95) -> tuple[Any, Any]:
    """Profile-likelihood intervals, as `(lower, upper)` trees.

    An open side is the parameter's bound or infinity. A side that could not be found is NaN.
    """
    flat = flat_of(fit, "profile")
    check_level(level)
    settings = flat.job.settings
    if settings.loss.information == "sandwich" or is_robust(flat):
        option = "cluster" if settings.covariance == "cluster" else "a robust covariance"
        raise ValueError(
            "profile takes the loss for the noise's likelihood, which it is not with "
            f"{option if is_robust(flat) else f'the loss {settings.loss!r}'}. "
            "Use bootstrap or conf_int."
        )
    if settings.batch_size is not None:
        raise ValueError("profile needs exact optima, which a fit with batch_size does not reach.")
    if flat.job.direct and flat.job.request.loss.is_least_squares:
        return fit.conf_int(level)  # the loss is exactly quadratic
    count = len(estimated_places(flat))
    ends = np.full((flat.rows.size, 2, count), np.nan)
    with np.errstate(all="ignore"):
        rises = by_dataset(flat, _allowed_rise(flat, level))
        for sample in samples(flat, 2 * count) if count else ():
            ends[sample.places] = _ends(flat, sample, rises[sample.places], count)
    params = by_dataset(flat, flat.params)[:, : flat.job.layout.size]
    ends = np.where(np.isnan(params[:, None, estimated_places(flat)]), np.nan, ends)
    return as_tree(flat, ends[:, 0], params), as_tree(flat, ends[:, 1], params)


def _allowed_rise(flat: Flat, level: float) -> Any:
    """How far the loss lies above its least at the ends of an interval, by R's conventions."""
    loss, normal = flat.job.settings.loss, special("ndtri", (1 + level) / 2)
    if isinstance(loss, BoxCox):
        return flat.solution.loss * np.expm1(normal**2 / flat.solution.n_obs)
    return (flat.quantile(level) if loss.is_least_squares else normal) ** 2 * flat.dispersion / 2


def _ends(flat: Flat, sample: Sample, rises: np.ndarray, count: int) -> np.ndarray:
    """(datasets, sides, parameters). Each of these is a lane of the search."""
    members, sides, pinned = np.indices((len(sample.places), 2, count)).reshape(3, -1)
    places, signs, rises = sample.places[members], 2 * sides - 1, rises[members]
    least = by_dataset(flat, flat.solution.loss)[places]
    roles = by_dataset(flat, flat.errors.roles)[sample.places]
    role, centre = roles[members, pinned], sample.params[members, pinned]
    bound = np.stack(sample.bounds)[sides, members, pinned]

    # Where the loss is quadratic, the end is at `width` and the others move along `path`.
    root = by_dataset(flat, flat.errors.basis)[sample.places] * (roles <= Role.ENTANGLED)[:, None]
    cov = np.nan_to_num(root @ root.mT)[members, pinned]
    variance = cov[np.arange(len(cov)), pinned]
    path = np.nan_to_num(cov / variance[:, None]) * signs[:, None]
    width = np.sqrt(2 * rises * variance / by_dataset(flat, flat.dispersion)[places])
    local = sample.linearized()
    held_width = np.sqrt(2 * rises / (local.rows**2).sum(1)[members, pinned])
    width = np.where(width > 0, width, held_width)  # at a bound there is no standard error
    width = np.where(width < np.inf, width, np.maximum(abs(centre), 1))

    is_open = (role == Role.ENTANGLED) | (role == Role.REDUNDANT)
    is_point = is_exact(flat, local)[members] & (rises >= 0)
    lanes = np.flatnonzero(~is_open & ~is_point & (rises > 0))
    ends = np.where(is_open, bound, np.where(is_point, centre, np.nan))
    farthest = sample.params[members]  # of the points seen inside, in each lane's direction

    def refit(at: np.ndarray, distance: np.ndarray, start: np.ndarray) -> Point:
        at = lanes[at]
        start[np.arange(len(at)), pinned[at]] = centre[at] + signs[at] * distance
        start = np.clip(start, *(side[members[at]] for side in sample.bounds))
        found = sample.refit(members[at], start, pinned=pinned[at])
        loss = np.where(found.status < Status.BAD_DATA, found.loss, np.nan)
        share = (loss - least[at]) / rises[at]
        note(members[at][share < 1], found.params[share < 1])
        is_least = np.isin(found.status, (Status.CONVERGED, Status.UNBOUNDED))
        return Point(found.params, share, is_least)

    def note(owners: np.ndarray, points: np.ndarray) -> None:
        own = owners[:, None] * 2 * count + np.arange(2 * count)
        values = signs[own] * points[:, pinned[: 2 * count]]
        most = signs * farthest[np.arange(len(members)), pinned]
        np.maximum.at(most, own, values)
        point, lane = np.nonzero(values == most[own])
        farthest[own[point, lane]] = points[point]

    tolerance = 1e-6 + 8 * np.finfo(least.dtype).eps * abs(least) / rises
    for _ in range(_MOST_PASSES):
        figures = farthest, path, width, abs(bound - centre), tolerance
        distance = _search(refit, *(figure[lanes] for figure in figures))
        reached = centre[lanes] + signs[lanes] * distance
        ends[lanes] = np.where(distance == np.inf, bound[lanes], reached)
        # Where a valley forks, another parameter's search may have passed an end. Go on from there.
        centre, path = farthest[np.arange(len(members)), pinned], 0 * path
        lanes = np.flatnonzero(signs * (centre - ends) > 0.01 * width)
    ends[lanes] = np.nan
    return ends.reshape(-1, 2, count)


def _search(
    refit: Callable[..., Point],
    params: np.ndarray,
    path: np.ndarray,
    width: np.ndarray,
    limit: np.ndarray,
    tolerance: np.ndarray,
) -> np.ndarray:
    """The distances at which `refit` gives a share of 1 of the allowed rise; infinite if open.

    The share's root is nearly linear in the distance, so this is the secant method, kept between
    the points known to be inside and outside. Refits start from inside, to stay in one valley.
    """
    found = np.where(limit > 0, np.nan, np.inf)
    inner, inner_share, last, last_root = np.zeros((4, len(found)))
    outer, reach, trial = np.full(len(found), np.inf), width.copy(), np.minimum(width, limit)
    at = np.flatnonzero(limit > 0)
    for _ in range(_MOST_ROUNDS):
        if not len(at):
            break
        here, step, resolution = trial[at], trial[at] - inner[at], 1e-7 * width[at]
        reached, share, is_least = refit(at, here, params[at] + step[:, None] * path[at])
        # A low loss shows that a point is inside, however the refit ended. A high one may not.
        share = np.where(np.isfinite(share) & (is_least | (share < 1)), share, np.nan)
        has_failed, is_inside, root = np.isnan(share), share < 1, np.sqrt(np.maximum(share, 0))
        secant = here + (1 - root) * (here - last[at]) / (root - last_root[at])
        is_slow = abs(root - 1) > abs(last_root[at] - 1) / 2
        is_level = share - inner_share[at] < 0.01 * np.minimum(share, 1 - share) + 1e-9
        is_level &= (inner[at] > 10 * width[at]) & (step >= inner[at])

        inside, outside = at[is_inside], at[share >= 1]
        path[inside] = np.nan_to_num(((reached - params[at]) / step[:, None])[is_inside])
        params[inside], inner_share[inside] = reached[is_inside], share[is_inside]
        inner[inside], outer[outside] = trial[inside], trial[outside]
        path[at[has_failed]] = 0
        last[at[~has_failed]], last_root[at[~has_failed]] = here[~has_failed], root[~has_failed]
        reach[at] = np.where(has_failed, step / 2, np.maximum(reach[at], 3 * step * is_inside))

        is_closed = outer[at] - inner[at] < resolution
        is_root = is_least & (abs(root - 1) < np.where(is_closed, 0.01, 0) + tolerance[at])
        is_open = is_inside & (is_level | (limit[at] - here < resolution))
        found[at[is_root]] = np.where(abs(secant - here) < 1e-3 * here, secant, here)[is_root]
        found[at[is_open]] = np.inf
        # A loss below the fit's means that it was not the best optimum, and has no interval.
        is_lost = (share < -1e-3 - tolerance[at]) | (reach[at] < resolution / 10)
        found[at[is_lost]] = np.nan
        outer[at[is_closed]] = np.inf  # a jump: the refit outside had ended in another valley

        is_between = (inner[at] < secant) & (secant < outer[at]) & ~is_slow
        guess = np.where(is_between, secant, (inner[at] + outer[at]) / 2)
        trial[at] = np.minimum(guess, np.minimum(inner[at] + reach[at], limit[at]))
        at = at[~(is_root | is_open | is_lost)]
    return found
