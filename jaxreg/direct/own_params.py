"""The loss's own parameter, estimated with a linear model's coefficients."""

from collections.abc import Callable

import numpy as np

from jaxreg.core.status import Status
from jaxreg.direct.dataset import Dataset
from jaxreg.direct.factor import Factor, least_squares
from jaxreg.direct.scoring import Ending, Scoring
from jaxreg.losses.box_cox import transform

_MOST_ROUNDS = 100


def with_overdispersion(scoring: Scoring) -> Ending:
    """Alternate the coefficients with the negative binomial's alpha, from the Poisson fit."""
    costs = scoring.costs
    costs.params["alpha"] = 0.0
    ending = scoring.solve()
    for _ in range(_MOST_ROUNDS):
        if ending.status != Status.CONVERGED:
            return ending
        last, predictor = costs.params["alpha"], ending.point.predictor

        def slope(alpha: float, predictor: np.ndarray = predictor) -> float:
            costs.params["alpha"] = alpha
            return costs.own_slope(predictor)

        if slope(0.0) >= 0 and not last:
            return ending
        unit = 1 / max(costs.y.mean(), 1)
        log = _root(lambda own: slope(np.exp(own)), np.log(last or unit), 0.01 if last else 1, 40)
        alpha = costs.params["alpha"] = 0.0 if log == -np.inf else np.exp(log)
        latest = scoring.resume(scoring.at(ending.point.coefficients), None)
        ending = latest._replace(steps=ending.steps + latest.steps)
        if abs(alpha - last) <= 1e-9 * (alpha + 1e-3 * unit):
            return ending
    return ending._replace(status=Status.MAX_ITER)


def transformed_y(dataset: Dataset, power: float, centre: float) -> tuple[np.ndarray, float]:
    """What Box-Cox fits, in units of `centre ** power`, and a constant left for the intercept.

    With y over its geometric mean, no digits are lost to y's unit.
    """
    constant = float(transform(np.float64(centre), power))
    rest = (0 if dataset.has_intercept else constant) - dataset.baseline
    z = transform(dataset.y[:, 0] / centre, power)
    if np.any(rest):
        z = z + rest / centre**power
    return z[:, None], constant if dataset.has_intercept else 0.0


def best_power(dataset: Dataset, factor: Factor, centre: float) -> float:
    """Box-Cox's lambda: where the profile of the residual sum of squares is flat."""
    design, weights = dataset.design, 1 if dataset.weights is None else dataset.weights

    def slope(power: float) -> float:
        below, z, above = (transformed_y(dataset, power + h, centre)[0] for h in (-1e-5, 0, 1e-5))
        residuals = z - design.times(least_squares(design, factor, z, dataset.weights)[0])
        return float((weights * residuals[:, 0]) @ (above - below)[:, 0])

    def rss(power: float) -> float:
        z = transformed_y(dataset, power, centre)[0]
        return least_squares(design, factor, z, dataset.weights)[1][0]

    start, step = 0.5, 0.5
    if not dataset.has_intercept or np.any(dataset.baseline):
        # What is held does not follow the transform, so the profile can have narrow valleys.
        powers = np.append(np.linspace(-3, 3, 121), dataset.own["lambda"])
        start, step = powers[np.nan_to_num(list(map(rss, powers)), nan=np.inf).argmin()], 1e-4
    return _root(slope, start, step, 300 / abs(np.log(dataset.y / centre)).max())


def _root(slope: Callable[[float], float], start: float, step: float, reach: float) -> float:
    """The first minimum downhill from `start`; infinite if there is none within `reach`."""
    from scipy.optimize import brentq

    sign = -1.0 if slope(start) > 0 else 1.0
    near = start
    while step < reach < np.inf:
        far = start + sign * step
        if sign * slope(far) >= 0:
            return float(brentq(slope, near, far, xtol=1e-12, rtol=1e-12))
        near, step = far, 2 * step
    return sign * np.inf
