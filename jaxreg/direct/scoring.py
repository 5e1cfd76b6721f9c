"""Newton's method for a generalized linear model, which also proves separation."""

import copy
from typing import Any, NamedTuple

import numpy as np

from jaxreg.core.status import Status
from jaxreg.direct.costs import Costs
from jaxreg.direct.dataset import Dataset
from jaxreg.direct.factor import EPS, Factor, factorize
from jaxreg.direct.separation import proves_separation
from jaxreg.engine.loop import NEAR

_CHEAP_FACTOR = 2**25  # rows times columns squared: up to here, each step has its own
_SAMPLE_ROWS = 150  # at least, for each column, in the sample that a tall fit starts from
_NEGLIGIBLE_CHANGE = 2e-4  # in any one logit or logarithm; on average it is far smaller
_MOST_HALVINGS = 60


class Point(NamedTuple):
    coefficients: np.ndarray
    loss: float
    misfit: float
    size: float
    gradient: np.ndarray
    predictor: np.ndarray
    expected: np.ndarray  # curvatures
    observed: np.ndarray
    factor: Factor | None = None  # where Firth's penalty has needed it

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.loss + self.misfit))


class Ending(NamedTuple):
    status: Status
    steps: int
    point: Point
    factor: Factor  # of the expected information
    direction: np.ndarray  # of the last step, along which a separated fit runs off


class Scoring:
    _is_sample = False

    def __init__(self, dataset: Dataset, costs: Costs) -> None:
        self.design, self.costs = dataset.design, costs
        self._baseline = np.broadcast_to(dataset.baseline, len(dataset.y))
        self._is_free, self._limits = dataset.is_free, dataset.limits
        # A parameter that a profile holds still counts in Firth's prior.
        self._in_prior = dataset.is_estimated
        self._may_run_off = costs.loss.saturates and not costs.loss.firth

    def solve(self) -> Ending:
        if (rough := self._from_sample()) is not None:
            point = self.at(rough.point.coefficients)
            if point.is_finite:  # another row's mean may be out of range
                # What determines every coefficient of a sample does so for the whole.
                self._rank, self._may_run_off = rough.factor, False
                return self.resume(point, rough.factor)
        self._rank = factorize(self.design, self.costs.weights, self._is_free)
        return self.resume(self._first_guess(), None)

    def resume(self, point: Point, factor: Factor | None) -> Ending:
        """Iterate from `point`. A tall problem keeps a `factor` for as long as it serves."""
        steps, last, step, status = 0, np.inf, 0 * point.gradient, Status.NOT_FINITE
        negligible = 0.0  # a decrement whose step would leave every weight as it is
        while point.is_finite:
            is_convex = point.observed.min() > 0
            near, enough = self._tolerances(point, negligible if is_convex else 0)
            stale = np.inf if factor is None else ((point.gradient @ factor.root) ** 2).sum()
            is_fresh = self._is_cheap or not enough < stale < last / 100
            if is_fresh or factor is None:
                factor = point.factor or self._factor(
                    point.observed if is_convex else point.expected
                )
            if (factor.is_kept != self._rank.is_kept).any():
                status = Status.UNBOUNDED if self._may_run_off else Status.STALLED
                break
            slopes = point.gradient @ factor.root
            decrement, step = slopes @ slopes, -factor.root @ slopes
            is_near = is_fresh and decrement <= near
            if is_near and decrement <= enough and not (self._is_cheap or self._may_run_off):
                # A step this short changes nothing but the coefficients, so it needs no pass.
                point = point._replace(
                    coefficients=point.coefficients + step, loss=point.loss - decrement / 2
                )
                status = Status.CONVERGED
                break
            trial = self.at(point.coefficients + step)
            change = trial.predictor - point.predictor
            reach = max(change.max(), -change.min())
            if self.costs.loss.saturates and not (self._is_cheap or self.costs.loss.firth):
                negligible = decrement * min(_NEGLIGIBLE_CHANGE / reach, 1) ** 2
            if self._may_run_off and reach > 0.003:
                is_near = False
                is_proved = proves_separation(change, self.costs.y, self.costs.loss.edges)
                if is_proved or decrement < 1e-20 * near:
                    status = Status.UNBOUNDED
                    break
            is_last = steps >= self._limits.max_iter
            better = None if is_last else self._search(point, trial, step, decrement)
            point, steps = better or point, steps + (better is not None)
            if better is None or (is_near and not enough < decrement < last):
                failure = Status.MAX_ITER if is_last else Status.STALLED
                status = Status.CONVERGED if is_near else failure
                break
            last = decrement
        return self._ending(Ending(status, steps, point, factor or self._rank, step))

    def at(self, coefficients: np.ndarray) -> Point:
        predictor = self.design.times(coefficients)
        predictor += self._baseline
        terms = self.costs.terms(predictor)
        gradient = self.design.transposed(terms.slopes)
        sums = terms.loss, terms.misfit, terms.size
        point = Point(coefficients, *sums, gradient, predictor, terms.expected, terms.observed)
        return self._penalized(point) if self.costs.loss.firth and point.is_finite else point

    @property
    def _is_cheap(self) -> bool:
        return len(self.design) * self.design.size**2 <= _CHEAP_FACTOR

    def _ending(self, ending: Ending) -> Ending:
        status, _, point, factor, _ = ending
        is_canonical = abs(point.observed - point.expected).max() <= 1e-9 * point.expected.max()
        if not is_canonical and self._is_at_a_wall(point.predictor):
            status = Status.NOT_FINITE
        if status != Status.CONVERGED:
            factor = self._rank
        elif self._is_cheap or not is_canonical:
            factor = point.factor or self._factor(point.expected)
        basis = np.where(self._rank.is_kept, factor.basis, self._rank.basis)
        return ending._replace(status=status, factor=factor._replace(basis=basis))

    def _from_sample(self) -> Ending | None:
        """The fit of every so many rows: a close start, and a curvature good for several steps."""
        stride = len(self.design) // (_SAMPLE_ROWS * self.design.size)
        if self._is_cheap or stride < 6:
            return None
        at, costs = slice(None, None, min(stride, 15) | 1), self.costs
        sample = copy.copy(self)
        sample.design, sample._baseline = self.design.take(at).stored(), self._baseline[at]
        sample.costs = Costs(costs.loss, costs.y[at], costs.weights[at], costs.params)
        sample._is_sample = True
        sample._limits = self._limits._replace(tol=0.5, max_iter=30)
        rough = sample.solve()
        if rough.status != Status.CONVERGED or (rough.factor.is_kept != self._is_free).any():
            return None
        share = np.sqrt(sample.costs.weights.sum() / costs.weights.sum())
        return rough._replace(factor=rough.factor._replace(basis=rough.factor.basis * share))

    def _first_guess(self) -> Point:
        """Least squares on the link's scale, of y drawn towards its mean until that is valid."""
        costs, root = self.costs, self._rank.root
        mean = (costs.y * costs.weights).sum() / costs.weights.sum()
        for share in (0.5, 0.0):
            target = costs.loss.predictor(mean + share * (costs.y - mean), costs.params)
            target = np.where(np.isfinite(target), target, 0) - self._baseline
            point = self.at(root @ (self.design.transposed(costs.weights * target) @ root))
            if point.is_finite:
                break
        return point

    def _penalized(self, point: Point) -> Point:
        whole = factorize(self.design, point.expected, self._in_prior)
        parts = self.design.in_parts()
        leverage = np.concatenate([(part.times(whole.root) ** 2).sum(1) for _, part in parts])
        pull = 0.5 * leverage * point.expected * self.costs.weight_slopes(point.predictor)
        return point._replace(
            loss=point.loss + whole.log_volume(self.design),
            gradient=point.gradient - self.design.transposed(pull),
            factor=whole if (self._in_prior == self._is_free).all() else None,
        )

    def _search(self, point: Point, trial: Point, step: np.ndarray, decrement: float) -> Any:
        """The first of the halved steps that gains a fair share of what it promised."""
        blur = 1e-9 * abs(point.loss) + 100 * EPS * point.size
        for length in 0.5 ** np.arange(_MOST_HALVINGS):
            trial = trial if length == 1 else self.at(point.coefficients + length * step)
            gain = point.loss - trial.loss
            if abs(gain) <= blur:  # below the loss's rounding, the slopes still resolve it
                gain = 0.5 * length * (decrement - trial.gradient @ step)
            if gain >= 0.2 * length * decrement and trial.is_finite:
                return trial
            if length < 0.1 and decrement <= blur:
                break
        return None

    def _is_at_a_wall(self, predictor: np.ndarray) -> bool:
        """Whether the link has let a mean reach the end of its range, where no error holds."""
        shift = 1e-9 * abs(predictor).max()
        return not all(np.isfinite(self.costs.terms(predictor + h).loss) for h in (-shift, shift))

    def _tolerances(self, point: Point, negligible: float) -> tuple[float, float]:
        """The decrement that passes for an optimum, and the one at which a last step is taken."""
        dispersion = point.misfit / max(len(self.design) - self.design.size, 1)
        dispersion = 1.0 if self.costs.loss.has_unit_scale else dispersion
        # A small problem's further steps cost too little to save.
        distance = 1e-8 if self._is_cheap and not self._is_sample else max(self._limits.tol, 1e-8)
        enough = max(distance**2 * dispersion, negligible) + 64 * EPS**2 * point.size
        return NEAR**2 * dispersion + enough, enough

    def _factor(self, weights: np.ndarray) -> Factor:
        return factorize(self.design, weights, self._rank.is_kept)
