"""A validated problem, the progress made on it, and its solution."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.core.numerics import namespace
from jaxreg.core.protocols import Loss, Optimizer
from jaxreg.tracing.fingerprint import Keyed
from jaxreg.tracing.program import Program


class Data(NamedTuple):
    """The arrays of a problem. Each has an axis of datasets, of size 1 where it is common."""

    y: Any  # NaN where missing; a complex value is a trailing pair
    x: tuple[Any, ...]
    sigma: Any
    weights: Any
    start: Any  # start and bounds are of the estimated parameters alone
    lower: Any
    upper: Any
    fixed: Any
    clusters: Any = None  # numbers that label them; NaN where missing
    noise_cov: Any = None  # common to all datasets, over the flat observations
    counts: Any = None  # how often a resample drew each observation
    x_sigma: tuple[Any, ...] | None = None  # for each leaf of x; None for an exact one

    def faults(self, loss: Loss) -> Iterator[tuple[Any, str]]:
        """Masks of the values that cannot be meant, each with its complaint."""
        mend = "Correct it, or mark the observation missing with NaN."
        yield abs(self.y) == np.inf, f"y has an infinite value. {mend}"
        yield loss.rejects(self.y), f"y must be {loss.requirement} for {loss!r}. {mend}"
        for leaf in self.x:
            yield namespace(leaf).isinf(leaf), f"x has an infinite value. {mend}"
        if self.sigma is not None:
            bad = (self.sigma <= 0) | (self.sigma == np.inf)
            yield bad, f"sigma must be positive and finite. {mend}"
        for leaf in jax.tree.leaves(self.x_sigma):
            yield (leaf < 0) | (leaf == np.inf), f"x_sigma must be finite and not negative. {mend}"
        if self.weights is not None:
            bad = (self.weights < 0) | (self.weights == np.inf)
            yield bad, f"weights must be finite and not negative. {mend}"
        yield ~(abs(self.start) < np.inf), "init must be finite. Give each parameter a number."
        if self.fixed is not None:
            yield self.fixed != self.fixed, "fixed has a NaN. Give each held parameter a number."
        if self.lower is not None:
            bad = ~(self.lower <= self.upper) | (self.lower == np.inf) | (self.upper == -np.inf)
            yield bad, "bounds must be (lower, upper) with lower <= upper; None is no bound."


class PerDataset:
    """Stands for an array of `Data` on the host, and makes only the datasets asked for."""

    def __init__(self, take: Callable[[Any], Any]) -> None:
        self.take = take


class Programs(NamedTuple):
    model: Program  # (*parameter leaves, *x leaves) -> prediction
    loss: Program  # (prediction, y, *loss parameter leaves, *statistics) -> value
    weight: Program  # the same -> curvature
    size: Program  # the same -> y squared, in the loss's units


class Structure(NamedTuple):
    """What a compilation depends on besides programs and shapes."""

    loss: Keyed[Loss]
    optimizer: Keyed[Optimizer]
    model_shapes: tuple[tuple[int, ...], ...]
    loss_shapes: tuple[tuple[int, ...], ...]
    order: Keyed[np.ndarray] | None  # takes (estimated, fixed) to the flat order
    # For each leaf of x and each axis of y, the leaf's axis that runs along it. Known only for a
    # pointwise model. None where x is known to be finite, and no minibatch needs it.
    x_axes: tuple[tuple[int | None, ...], ...] | None
    batch_size: int | None
    wants_errors: bool  # false where the Jacobian is too large to form unasked
    covariance: str | None
    is_linear: bool
    intercept: float  # a linear model's constant column, where its parameter is estimated; else 0
    starts_at_mean: bool


class Limits(NamedTuple):
    tol: Any
    max_iter: Any
    seed: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    data: Data
    programs: Programs
    minibatch_programs: Programs | None  # traced at the length of a minibatch, or a search's sample
    limits: Limits
    structure: Structure = field(metadata={"static": True})

    def map_data(self, function: Callable[[Any], Any]) -> "Problem":
        return replace(self, data=jax.tree.map(function, self.data))

    def take(self, datasets: Any) -> "Problem":
        """The problem of some datasets, by slice or by index, with real arrays throughout."""
        return self.map_data(lambda a: a.take(datasets) if isinstance(a, PerDataset) else a)

    def subset(self, datasets: np.ndarray) -> "Problem":
        """The problem of some datasets, or of copies of them, still made only when asked for."""

        def of(array: Any) -> Any:
            is_own = isinstance(array, PerDataset)
            return PerDataset(lambda rows: array.take(datasets[rows])) if is_own else array

        return self.map_data(of)

    def starts(self, count: int) -> np.ndarray:
        """The start of each dataset, on the host."""
        start = self.data.start
        start = start.take(slice(count)) if isinstance(start, PerDataset) else start
        return np.broadcast_to(start, (count, start.shape[1]))

    def started_at(self, starts: np.ndarray) -> "Problem":
        """The problem with a start for each dataset."""
        data = self.data._replace(start=PerDataset(starts.__getitem__))
        return replace(self, data=data, structure=self.structure._replace(starts_at_mean=False))


class Progress(NamedTuple):
    """All that is needed to go on with a fit exactly where it paused."""

    params: Any
    optimizer_state: Any
    steps: Any
    idle_steps: Any
    least_decrement: Any
    peak_rank: Any


class Role(IntEnum):
    """A parameter's part in the covariance."""

    IDENTIFIED = 0
    ENTANGLED = 1  # counts towards the rank, but trades off against a redundant parameter
    REDUNDANT = 2
    AT_BOUND = 3


class Errors(NamedTuple):
    stderr: Any
    # The columns of identified and entangled parameters are a root of the covariance. A redundant
    # parameter's column is a direction in which the predictions do not change.
    basis: Any
    roles: Any
    clusters: Any = None  # how many there are


class Solution(NamedTuple):
    params: Any
    status: Any
    steps: Any
    n_obs: Any
    loss: Any
    misfit: Any
    size: Any  # of what the weighted predictions are summed from, squared: it sets their rounding
    errors: Errors | None
