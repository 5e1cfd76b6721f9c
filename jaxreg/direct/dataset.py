"""One dataset of a linear problem, or several that share a design, with only the rows in use."""

import functools
from typing import Any

import numpy as np

from jaxreg.core.linear import Columns, LinearModel
from jaxreg.core.problem import PerDataset, Problem
from jaxreg.direct.design import Design


class Dataset:
    """`y` has a column for each of `datasets`, which must all lack the same rows.

    Vectors of parameters have all the model's, fixed ones too; `own` has the loss's.
    """

    def __init__(self, problem: Problem, model: LinearModel, datasets: Any) -> None:
        self.structure, self.limits = problem.structure, problem.limits
        self.loss, self._model = problem.structure.loss.value, model
        self.data = data = problem.take(datasets).data
        self.all_y = np.asarray(data.y, float).reshape(len(data.y), -1)
        self.is_scale_known = self.loss.has_unit_scale or data.sigma is not None
        is_own = any(isinstance(leaf, PerDataset) for leaf in problem.data.x)
        self._is_x_unchecked = is_own and self.structure.x_axes is not None
        self._x = [np.asarray(leaf[0], float) for leaf in data.x]
        self.columns: Columns = model.columns(self._x)

        sigma, weights, self._clusters, counts = (
            None if a is None else np.broadcast_to(a[0], data.y.shape[1:]).ravel().astype(float)
            for a in (data.sigma, data.weights, data.clusters, data.counts)
        )
        self.is_missing = np.isnan(self.all_y[0]) | self.lacks_x
        for array in (sigma, weights, self._clusters):
            if array is not None:
                self.is_missing |= np.isnan(array)
        factors = [
            a for a in (None if sigma is None else sigma**-2, weights, counts) if a is not None
        ]
        precision = functools.reduce(np.multiply, factors) if factors else None
        is_used = ~self.is_missing if precision is None else ~self.is_missing & (precision > 0)
        self.rows = None if is_used.all() else np.flatnonzero(is_used)
        self.weights, self.counts = self.used(precision), self.used(counts)
        self.y = self.used(self.all_y.T)

        count = len(self.loss.initial_params())
        is_free = np.ones(data.start.shape[1], bool)
        if data.lower is not None:  # the only bounds here are those that hold a parameter
            is_free = data.lower[0] != data.upper[0]
        start, is_free = self.spread(data.start[0], None), self.spread(is_free, False)
        self.size = len(start) - count
        self.start, self.is_free = start[: self.size], is_free[: self.size]
        self.is_estimated = np.isin(np.arange(self.size), self.estimated)
        self.own = dict(zip(self.loss.initial_params(), start[self.size :], strict=True))
        self.is_own_free = bool(is_free[self.size :].any())
        self.has_intercept = bool(model.intercept and self.is_free[0])

    @property
    def is_bad(self) -> bool:
        """Whether anything but y holds values that cannot be meant."""
        data = self.data._replace(y=np.zeros(0), x=self.data.x if self._is_x_unchecked else ())
        return any(np.any(mask) for mask, _ in data.faults(self.loss))

    @functools.cached_property
    def lacks_x(self) -> Any:
        if self.structure.x_axes is None:
            return False
        gaps = (np.isnan(leaf).reshape(self.all_y.shape[1], -1).any(1) for leaf in self._x)
        return functools.reduce(np.logical_or, gaps)

    @property
    def least_rank(self) -> int:
        """The rank that the design must have, if arithmetic can resolve it."""
        if not (self._model.is_power_series and self.is_free.all()):
            return 0
        return min(self.size, len(np.unique(self.used(self._x[0].ravel()))))

    @property
    def clusters(self) -> Any:
        return self.used(self._clusters)

    @functools.cached_property
    def design(self) -> Design:
        design = self.plain_design(self.rows)
        if self.data.noise_cov is None:
            return design
        whitened = self.whitened(design.times(design.from_user(np.eye(self.size))))
        return Design(Columns(whitened), 0, None, may_shift=False, eps=design.eps)

    def plain_design(self, rows: np.ndarray | None) -> Design:
        intercept, eps = self._model.intercept, float(np.finfo(self.data.y.dtype).eps)
        return Design(self.columns, intercept, rows, may_shift=self.has_intercept, eps=eps)

    @functools.cached_property
    def baseline(self) -> Any:
        """The part of the predictor that is not estimated: the offset and the held parameters."""
        values: Any = 0.0 if self.columns.offset is None else self.used(self.columns.offset)
        held = np.where(self.is_free, 0, self.start)
        if np.ndim(values):
            values = self.whitened(values)
        return values + self.design.times(self.design.from_user(held)) if held.any() else values

    @functools.cached_property
    def lower_factor(self) -> np.ndarray:
        """Cholesky's, of `noise_cov`."""
        return np.linalg.cholesky(self.used(self.used(np.asarray(self.data.noise_cov[0], float)).T))

    def whitened(self, values: np.ndarray) -> np.ndarray:
        if self.data.noise_cov is None:
            return values
        from scipy.linalg import solve_triangular

        return solve_triangular(self.lower_factor, values, lower=True, check_finite=False)

    def used(self, values: Any) -> Any:
        return values if values is None or self.rows is None else values[self.rows]

    def restored(self, values: np.ndarray) -> np.ndarray:
        """The reverse of `used`, with zeros."""
        if self.rows is None:
            return values
        whole = np.zeros((self.all_y.shape[1], *values.shape[1:]))
        whole[self.rows] = values
        return whole

    def spread(self, estimated: np.ndarray, held: Any) -> np.ndarray:
        """A vector over the estimated parameters, with `held` or their values for the fixed."""
        if (order := self.structure.order) is None:
            return estimated if held is not None else estimated.astype(float)
        fixed = self.data.fixed[0].astype(float)
        return np.append(estimated, fixed if held is None else np.full(len(fixed), held))[
            order.value
        ]

    @property
    def estimated(self) -> np.ndarray:
        """The places of the estimated parameters among all."""
        order, size = self.structure.order, self.data.start.shape[1]
        return np.argsort(order.value)[:size] if order else np.arange(size)
