"""The bootstrap and cross-validation: batches of refits to reweighted observations."""

import numbers
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxreg.analysis.common import (
    as_tree,
    batched,
    by_dataset,
    check_level,
    estimated_places,
    flat_of,
)
from jaxreg.core.problem import Role, Solution
from jaxreg.core.status import FitError, Status
from jaxreg.results.fit import Fit
from jaxreg.results.flat import Flat
from jaxreg.results.report import Report, as_html, as_text
from jaxreg.results.sample import Sample, samples

_VALUES_AT_ONCE = 2**21


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap:
    """Estimates from resampled data. `stderr` and `interval` pass over the draws that are NaN."""

    _flat: Flat
    _draws: np.ndarray  # (datasets, draws, the model's estimated parameters)
    n_failed: Any  # draws with no verified optimum

    @property
    def draws(self) -> Any:
        """A tree like `init`, with the batch's axes and then the draws' in front."""
        return as_tree(self._flat, self._draws, self._params[:, None])

    @property
    def n_valid(self) -> Any:
        """For each parameter, the draws that converged and identified it."""
        return as_tree(self._flat, self._counts, self._draws.shape[1] * ~np.isnan(self._params))

    @property
    def stderr(self) -> Any:
        return as_tree(self._flat, self._stderr, 0 * self._params)

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """Percentile intervals, as `(lower, upper)` trees."""
        lower, upper = (as_tree(self._flat, end, self._params) for end in self._interval(level))
        return lower, upper

    def __repr__(self) -> str:
        return as_text(self._report())

    def _repr_html_(self) -> str:
        return as_html(self._report())

    @property
    def _params(self) -> np.ndarray:
        return by_dataset(self._flat, self._flat.params)[:, : self._flat.job.layout.size]

    @property
    def _counts(self) -> np.ndarray:
        return np.isfinite(self._draws).sum(1)

    @property
    def _stderr(self) -> np.ndarray:
        counts = np.where(self._counts > 1, self._counts, np.nan)
        centred = self._draws - (np.nansum(self._draws, 1) / counts)[:, None]
        return np.sqrt(np.nansum(centred**2, 1) / (counts - 1))

    def _interval(self, level: float) -> Iterator[np.ndarray]:
        check_level(level)
        ordered, counts = np.sort(self._draws, 1), self._counts[:, None]  # NaN sorts last
        for share in ((1 - level) / 2, (1 + level) / 2):
            part, rank = np.modf(share * np.maximum(counts - 1, 0))
            low, high = (np.take_along_axis(ordered, rank.astype(int) + i, 1) for i in (0, 1))
            yield (low + part * (high - low))[:, 0]

    def _report(self) -> Report:
        flat, draws = self._flat, self._draws.shape[1]
        table = [["parameter", "stderr", "95% lower", "95% upper", "valid draws"]]
        figures = np.ma.masked_invalid([self._stderr, *self._interval(0.95), self._counts])
        medians = np.ma.filled(np.ma.median(figures, axis=1), np.nan)
        for place, own in zip(estimated_places(flat), medians.T, strict=True):
            table.append([flat.job.layout.names[place], *(f"{value:.6g}" for value in own)])
        notes = [f"Figures are medians over {flat.rows.size:,} datasets."] if flat.shape else []
        notes.append(f"{np.sum(self.n_failed):,} of {draws * flat.rows.size:,} refits failed.")
        return Report(f"Bootstrap of {draws:,} draws", table, notes)


class HeldOut(NamedTuple):
    """The mean deviance of an observation that the fit has not seen, and its standard error."""

    loss: Any
    stderr: Any


def bootstrap(fit: Fit, draws: int = 1000, seed: int = 0) -> Bootstrap:
    """Refits to observations drawn with replacement: whole clusters, or blocks with "HAC"."""
    flat = _checked(fit, "bootstrap", seed, draws=draws)
    count = len(estimated_places(flat))
    found = np.full((flat.rows.size, draws, count), np.nan, flat.job.settings.dtype)
    n_failed = np.full(flat.rows.size, draws)
    for sample in samples(flat, draws):
        units, sizes = units_of(flat, sample)
        # A stream for each size, so that a dataset's draws do not depend on its neighbours.
        streams = {size: np.random.default_rng(seed) for size in np.unique(sizes)}
        for chosen in _chunks(sample, draws):
            counts = np.zeros((len(units), len(chosen), sample.length), found.dtype)
            for size, stream in streams.items():
                times = _times_drawn(stream, len(chosen), size, block_length(flat, size))
                counts[sizes == size] = times[:, units[sizes == size]].swapaxes(0, 1)
            solution, is_usable = _refit(flat, sample, counts)
            is_valid = is_usable[..., None]
            if solution.errors is not None:
                is_identified = np.isin(solution.errors.roles, (Role.IDENTIFIED, Role.AT_BOUND))
                is_valid = is_valid & is_identified.reshape(*is_usable.shape, -1)
            params = np.where(is_valid, solution.params.reshape(*is_usable.shape, -1), np.nan)
            found[np.ix_(sample.places, chosen)] = params[..., :count]
            n_failed[sample.places] -= is_usable.sum(1)
    is_aliased = np.isnan(by_dataset(flat, flat.params)[:, None, estimated_places(flat)])
    np.copyto(found, np.nan, where=is_aliased)
    found[by_dataset(flat, flat.test_dof) <= 0] = np.nan  # all draws would agree, for want of noise
    return Bootstrap(flat, found, batched(flat, n_failed))


def cross_validate(fit: Fit, folds: int = 10, seed: int = 0) -> HeldOut:
    """The mean held-out deviance per observation, and its standard error over the folds.

    Clusters stay together, and with "HAC" the folds are contiguous. As many folds as observations,
    or more, is leave-one-out.
    """
    flat = _checked(fit, "cross_validate", seed, folds=folds)
    found = np.full((2, flat.rows.size), np.nan)
    for sample in samples(flat, folds):
        units, sizes = units_of(flat, sample)
        fold_of, n_folds = np.empty_like(units), np.minimum(folds, sizes)
        for size in np.unique(sizes):
            order = np.arange(size)
            if flat.job.settings.covariance != "HAC":
                order = np.random.default_rng(seed).permutation(size)
            fold_of[sizes == size] = (order * min(folds, size) // size)[units[sizes == size]]
        fold_of[~sample.observed.is_used] = -1
        pieces = [
            _held_out(flat, sample, fold_of[:, None] == chosen[:, None])
            for chosen in _chunks(sample, n_folds.max())
        ]
        totals, counts = np.concatenate(pieces, axis=2)
        with np.errstate(all="ignore"):
            mean = totals.sum(1) / counts.sum(1)
            squares = ((totals - counts * mean[:, None]) ** 2).sum(1) * n_folds / (n_folds - 1)
            found[:, sample.places] = mean, np.sqrt(squares) / counts.sum(1)
    return HeldOut(*(batched(flat, figure) for figure in found))


def units_of(flat: Flat, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
    """Each observation's independent unit, numbered as they first occur, and how many there are."""
    is_used, clusters = sample.observed.is_used, sample.observed.clusters
    if clusters is None:
        units = (is_used.cumsum(1) - 1) // (2 if flat.job.is_complex else 1)
    else:
        keys = (np.arange(len(is_used))[:, None] * (int(clusters.max()) + 1) + clusters)[is_used]
        _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
        firsts, is_first = np.flatnonzero(is_used)[firsts], np.zeros(is_used.shape, bool)
        is_first.flat[firsts] = True
        units = np.zeros(is_used.shape, int)
        units[is_used] = (is_first.cumsum(1) - 1).ravel()[firsts[inverse]]
    return np.maximum(units, 0), units.max(1) + 1


def block_length(flat: Flat, size: Any) -> Any:
    """How many neighbouring units are kept together."""
    is_serial = flat.job.settings.covariance == "HAC"
    return np.ceil(np.cbrt(size)).astype(int) if is_serial else np.ones_like(size)


def _checked(fit: Fit, analysis: str, seed: int, **count: int) -> Flat:
    flat = flat_of(fit, analysis)
    for name, value in (count | {"seed": seed}).items():
        least = 0 if name == "seed" else 2
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} must be a whole number, not {value!r}.")
        if value < least:
            raise ValueError(f"{name} must be at least {least}, not {value!r}.")
    if flat.job.request.noise_cov is not None:
        raise ValueError(
            f"{analysis} takes observations apart, which noise_cov ties together. Fit with cluster "
            'or covariance="HAC" instead, whose clusters and blocks are kept whole.'
        )
    return flat


def _chunks(sample: Sample, count: int) -> Iterator[np.ndarray]:
    step = max(1, _VALUES_AT_ONCE // (len(sample.places) * sample.length))
    return (np.arange(first, min(first + step, count)) for first in range(0, count, step))


def _times_drawn(stream: np.random.Generator, draws: int, size: int, block: int) -> np.ndarray:
    """(draws, size). Blocks wrap around, so that the ends are drawn as often as the middle."""
    starts = (stream.random((draws, -(-size // block), 1)) * size).astype(int)
    picks = ((starts + np.arange(block)) % size).reshape(draws, -1)[:, :size]
    picks += size * np.arange(draws)[:, None]
    return np.bincount(picks.ravel(), minlength=draws * size).reshape(draws, size)


def _refit(flat: Flat, sample: Sample, counts: np.ndarray) -> tuple[Solution, np.ndarray]:
    """Refits for (datasets, copies, length) counts, and which (datasets, copies) have estimates."""
    members = np.arange(len(counts)).repeat(counts.shape[1])
    solution = sample.refit(members, sample.params[members], counts.reshape(len(members), -1))
    worst = Status.CONVERGED if flat.job.settings.batch_size is None else Status.MAX_ITER
    return solution, (solution.status <= worst).reshape(counts.shape[:2])


def _held_out(flat: Flat, sample: Sample, is_held: np.ndarray) -> np.ndarray:
    """The deviance and the size of each of the (datasets, folds, length) masks."""
    solution, is_usable = _refit(flat, sample, (~is_held).astype(sample.params.dtype))
    is_determined = np.ones_like(is_usable)
    if solution.errors is not None:  # else a parameter would keep its start, which saw the fold
        roles = by_dataset(flat, flat.errors.roles)[sample.places]
        lost = (solution.errors.roles == Role.REDUNDANT).sum(1).reshape(is_usable.shape)
        is_determined = lost <= (roles == Role.REDUNDANT).sum(1, keepdims=True)
    if not flat.shape and not is_usable.all():
        status = Status(solution.status.max())
        raise FitError(f"Without one of the folds, the fit ends as {status.name}. {status.message}")
    if not flat.shape and not is_determined.all():
        raise FitError(
            "Without one of the folds the data cannot determine every parameter, so that fold has "
            "no prediction. Merge rare categories, simplify the model, or use more folds."
        )
    members = np.arange(len(is_held)).repeat(is_held.shape[1])
    losses = sample.losses(members, solution.params).reshape(is_held.shape)
    totals = 2 * np.where(is_held, losses, 0).sum(2, dtype=float)
    return np.stack([np.where(is_usable & is_determined, totals, np.nan), is_held.sum(2)])
