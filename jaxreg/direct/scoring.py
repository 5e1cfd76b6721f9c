"""Newton's method for a generalized linear model, which also proves separation."""

import copy
from typing import Any, NamedTuple

import numpy as np

from jaxreg.core.status import Status
from jaxreg.direct.costs import Costs, Point
from jaxreg.direct.dataset import Dataset
from jaxreg.direct.factor import EPS, Factor, factorize
from jaxreg.direct.separation import proves_separation
from jaxreg.engine.loop import NEAR

_CHEAP_FACTOR = 2**25  # rows times columns squared: up to here, each step has its own
_SAMPLE_ROWS = 1000  # for each column, in the sample that a tall fit starts from
_MOST_HALVINGS = 60


class Ending(NamedTuple):
    status: Status
    steps: int
    coefficients: np.ndarray
    predictor: np.ndarray
    point: Point
    factor: Factor  # of the expected information
    direction: np.ndarray  # of the last step, along which a separated fit runs off


class Scoring:
    def __init__(self, dataset: Dataset, costs: Costs) -> None:
        self.design, self.costs, self._baseline = dataset.design, costs, dataset.baseline
        self._is_free, self._limits = dataset.is_free, dataset.limits
        # A parameter that a profile holds still counts in Firth's prior.
        self._in_prior = dataset.is_estimated

    @property
    def _is_cheap(self) -> bool:
        return len(self.design) * self.design.size**2 <= _CHEAP_FACTOR

    def solve(self) -> Ending:
        if (rough := self._from_sample()) is not None:
            self._rank = rough.factor
            ending = self.resume(rough.coefficients, rough.factor)
            if ending.status != Status.NOT_FINITE:  # as where another row's mean is negative
                return ending
        self._rank = factorize(self.design, self.costs.weights, self._is_free)
        return self.resume(self._first_guess(), None)

    def resume(self, coefficients: np.ndarray, factor: Factor | None) -> Ending:
        """Iterate from `coefficients`. A tall problem keeps a `factor` for as long as it serves."""
        design, loss = self.design, self.costs.loss
        predictor = design.times(coefficients) + self._baseline
        point, exact = self._at(predictor)
        steps, last, step, status = 0, np.inf, 0 * coefficients, Status.NOT_FINITE
        while np.isfinite(point.loss + point.misfit):
            gradient = design.transposed(point.slopes)
            near, enough = self._tolerances(point, predictor)
            decrement = np.inf if factor is None else ((gradient @ factor.root) ** 2).sum()
            is_fresh = self._is_cheap or exact is not None or not enough < decrement < last / 100
            if is_fresh or factor is None:
                factor = exact or self._factor(self._curvatures(point))
            slopes = gradient @ factor.root
            decrement, previous, step = slopes @ slopes, step, -factor.root @ slopes
            change = design.times(step)
            if (factor.is_kept != self._rank.is_kept).any():
                step, status = previous, Status.UNBOUNDED if loss.saturates else Status.STALLED
                break
            is_moving = loss.saturates and abs(change).max() > 0.003
            is_proved = is_moving and proves_separation(change, self.costs.y, loss.edges)
            if is_moving and not loss.firth and (is_proved or decrement < 1e-20 * near):
                status = Status.UNBOUNDED
                break
            is_near = is_fresh and not is_moving and decrement <= near
            if steps >= self._limits.max_iter:
                status = Status.CONVERGED if is_near else Status.MAX_ITER
                break
            found = self._search(predictor, point, change, decrement)
            if found is not None:
                length, predictor, point, exact = found
                coefficients, steps = coefficients + length * step, steps + 1
            if found is None or (is_near and not enough < decrement < last):
                status = Status.CONVERGED if is_near else Status.STALLED
                break
            last = decrement
        if not _is_canonical(point) and self._is_at_a_wall(predictor):
            status = Status.NOT_FINITE
        if status != Status.CONVERGED or factor is None:
            factor = self._rank
        elif self._is_cheap or not _is_canonical(point):
            factor = exact or self._factor(point.expected)
        factor = factor._replace(basis=np.where(self._rank.is_kept, factor.basis, self._rank.basis))
        return Ending(status, steps, coefficients, predictor, point, factor, step)

    def _from_sample(self) -> Ending | None:
        """The fit of every so many rows: a close start, and a curvature good for several steps."""
        stride = len(self.design) // (_SAMPLE_ROWS * self.design.size)
        if self._is_cheap or stride < 6:
            return None
        at, costs = slice(None, None, min(stride, 32) | 1), self.costs
        sample = copy.copy(self)
        sample.design = self.design.take(at).stored()
        sample.costs = Costs(costs.loss, costs.y[at], costs.weights[at], costs.params)
        sample._baseline = self._baseline[at] if np.ndim(self._baseline) else self._baseline
        sample._limits = self._limits._replace(tol=1.0, max_iter=30)
        rough = sample.solve()
        if rough.status != Status.CONVERGED or (rough.factor.is_kept != self._is_free).any():
            return None
        share = np.sqrt(sample.costs.weights.sum() / costs.weights.sum())
        return rough._replace(factor=rough.factor._replace(basis=rough.factor.basis * share))

    def _first_guess(self) -> np.ndarray:
        """Least squares on the link's scale, of y drawn towards its mean until that is valid."""
        costs, root = self.costs, self._rank.root
        mean = np.average(costs.y, weights=costs.weights)
        for share in (0.5, 0.0):
            target = costs.loss.predictor(mean + share * (costs.y - mean), costs.params)
            target = np.where(np.isfinite(target), target, 0) - self._baseline
            guess = root @ (self.design.transposed(costs.weights * target) @ root)
            if np.isfinite(costs.at(self.design.times(guess) + self._baseline).loss):
                break
        return guess

    def _at(self, predictor: np.ndarray) -> tuple[Point, Factor | None]:
        """The point, and the factor that Firth's penalty needed for it."""
        point = self.costs.at(predictor)
        if not (self.costs.loss.firth and np.isfinite(point.loss + point.misfit)):
            return point, None
        whole = factorize(self.design, point.expected, self._in_prior)
        leverage = np.concatenate(
            [(part.times(whole.root) ** 2).sum(1) for _, part in self.design.in_blocks()]
        )
        pull = 0.5 * leverage * point.expected * self.costs.weight_slopes(predictor)
        penalty = whole.log_volume(self.design)
        point = point._replace(loss=point.loss + penalty, slopes=point.slopes - pull)
        is_same = (self._in_prior == self._is_free).all()
        return point, whole if is_same else self._factor(point.expected)

    def _search(
        self, predictor: np.ndarray, point: Point, change: np.ndarray, decrement: float
    ) -> Any:
        """The first of the halved steps that gains a fair share of what it promised."""
        blur = 1e-9 * (abs(point.loss) + np.sqrt(point.misfit * point.size))
        for length in 0.5 ** np.arange(_MOST_HALVINGS):
            moved = predictor + length * change
            trial, factor = self._at(moved)
            gain = point.loss - trial.loss
            if abs(gain) <= blur:  # below the loss's rounding, the slopes still resolve it
                gain = 0.5 * length * (decrement - trial.slopes @ change)
            if gain >= 0.2 * length * decrement and np.isfinite(trial.misfit):
                return length, moved, trial, factor
            if length < 0.1 and decrement <= blur:
                break
        return None

    def _is_at_a_wall(self, predictor: np.ndarray) -> bool:
        """Whether the link has let a mean reach the end of its range, where no error holds."""
        shift = 1e-9 * abs(predictor).max()
        return not all(np.isfinite(self.costs.at(predictor + own).loss) for own in (-shift, shift))

    def _tolerances(self, point: Point, predictor: np.ndarray) -> tuple[float, float]:
        """The decrement that passes for an optimum, and the one at which a last step is taken."""
        rows = len(predictor)
        dispersion = point.misfit / max(rows - self.design.size, 1)
        dispersion = min(dispersion, 1) if self.costs.loss.has_unit_scale else dispersion
        rounding = EPS**2 * (point.size + np.einsum("i,i,i", point.expected, predictor, predictor))
        # The covariance is from before that step, which matters less the more rows there are.
        distance = max(float(self._limits.tol), min(1e-10 * rows, 1e-4))
        enough = distance**2 * dispersion + 64 * rounding
        return NEAR**2 * dispersion + enough, enough

    def _curvatures(self, point: Point) -> np.ndarray:
        return point.observed if point.observed.min() > 0 else point.expected

    def _factor(self, weights: np.ndarray) -> Factor:
        return factorize(self.design, weights, self._rank.is_kept)


def _is_canonical(point: Point) -> bool:
    return bool(abs(point.observed - point.expected).max() <= 1e-9 * point.expected.max())
