"""The result of a fit."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import numpy as np

from jaxreg.core.numerics import namespace, special
from jaxreg.core.problem import Errors, Role, Solution
from jaxreg.core.status import Status
from jaxreg.engine.details import Details, Summary
from jaxreg.results import prediction, report, tables
from jaxreg.results.job import Job


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """Estimates with their errors, for one dataset or a batch.

    In a batch every figure has the batch axes in front, `fits[i]` is the fit at position `i`, and
    a dataset with no verified optimum has NaN for its estimates.
    """

    _solution: Solution  # over the estimated parameters: the model's, then the loss's
    _held: Any  # the values of the fixed ones
    _rows: Any  # each dataset's flat position in the batch that was fitted
    _details: Details | None  # given under a trace, where the data cannot be gone back to
    _job: Job = field(metadata={"static": True})

    # Estimates

    @functools.cached_property
    def params(self) -> Any:
        """The estimates, in a tree like `init`."""
        return self._tree(self._flat_params, keep_static=True)

    @property
    def last_params(self) -> Any:
        """Where the optimizer stopped, whether or not that is an optimum."""
        return self._tree(self._spread(self._solution.params, self._held), keep_static=True)

    @property
    def loss_params(self) -> Any:
        """What the loss estimated besides."""
        return self._job.loss_layout.tree(self._flat_params[..., self._job.layout.size :])

    @property
    def names(self) -> list[str]:
        """The parameters' names, in the order of `cov`."""
        return list(self._job.layout.names)

    @functools.cached_property
    def stderr(self) -> Any:
        """Standard errors: 0 if fixed, NaN at a bound, and infinite if not identified."""
        return self._tree(self._flat_stderr)

    @property
    def cov(self) -> Any:
        """The covariance matrix, in the order of `names`."""
        xp, (stderr, basis, roles) = self._xp, self._errors
        root = xp.where((roles == Role.REDUNDANT)[..., None, :], 0, basis)
        is_odd = roles != Role.IDENTIFIED
        cov = xp.where(
            is_odd[..., None] | is_odd[..., None, :], np.nan, root @ xp.swapaxes(root, -1, -2)
        )
        cov = xp.where(np.eye(cov.shape[-1], dtype=bool), stderr[..., None] ** 2, cov)
        size = self._job.layout.size
        cov = self._spread(xp.swapaxes(self._spread(cov, 0), -1, -2), 0)[..., :size, :size]
        return self._if_usable(cov)

    @property
    def identified(self) -> Any:
        """False for a parameter that the data cannot determine. It is about rank, not evidence."""
        return self._tree(self._flat_identified)

    @property
    def at_bound(self) -> Any:
        """True for a parameter that ended on a bound. The others' errors are conditional on it."""
        return self._tree(self._flat_at_bound)

    @property
    def pvalues(self) -> Any:
        """Two-sided tests that each parameter is zero: t where the scale is estimated, else z."""
        return self._tree(self._flat_pvalues)

    def conf_int(self, level: float = 0.95) -> tuple[Any, Any]:
        """Wald intervals, as `(lower, upper)` trees."""
        lower, upper = self._flat_interval(level)
        return self._tree(lower), self._tree(upper)

    # How it ended

    @property
    def status(self) -> Any:
        """A `Status`; in a batch or under a trace, an array of their values."""
        status = self._solution.status
        return Status(int(status)) if self._is_plain else status

    @property
    def converged(self) -> Any:
        """Whether a local optimum was verified."""
        return self._figure(self._solution.status == Status.CONVERGED.value)

    @property
    def message(self) -> Any:
        """The cause and the remedy; in a batch, an array of them."""
        return np.array([status.message for status in Status], object)[
            np.asarray(self._solution.status)
        ]

    @property
    def n_iter(self) -> Any:
        """The steps tried, rejected ones included."""
        return self._figure(self._solution.steps)

    # Goodness of fit

    @property
    def n_obs(self) -> Any:
        """The observations used. A complex one counts twice."""
        return self._figure(self._solution.n_obs)

    @property
    def n_dropped(self) -> Any:
        """The observations that were missing."""
        return self._figure(self._summary.n_missing)

    @property
    def edf(self) -> Any:
        """The model's degrees of freedom: its rank, without parameters fixed or at a bound."""
        return self._figure(self._rank(slice((~self._job.is_fixed[: self._job.layout.size]).sum())))

    @property
    def dof(self) -> Any:
        """The residual degrees of freedom."""
        return self.n_obs - self.edf

    @property
    def deviance(self) -> Any:
        """Twice the summed loss: the residual sum of squares, or the Poisson deviance."""
        return self._if_usable(2 * self._solution.loss)

    @property
    def rss(self) -> Any:
        """The weighted residual sum of squares; with `sigma`, chi-squared."""
        is_deviance = self._job.settings.loss.is_least_squares
        return self.deviance if is_deviance else self._if_usable(self._summary.rss)

    @property
    def scale(self) -> Any:
        """The noise's standard deviation at unit weight, or 1 where the loss or `sigma` sets it."""
        xp = self._xp
        if self._is_scale_known:
            return self._if_usable(xp.ones_like(self._solution.loss))
        dof = xp.asarray(self.dof, self._solution.loss.dtype)
        return xp.sqrt(self.rss / xp.where(dof > 0, dof, np.nan))[()]

    @property
    def loglik(self) -> Any:
        """The log-likelihood; NaN for a loss that is no likelihood."""
        return self._if_usable(self._summary.loglik)

    @property
    def aic(self) -> Any:
        """Akaike's criterion. As in R, an estimated scale counts as a parameter."""
        return 2 * self._n_estimated - 2 * self.loglik

    @property
    def bic(self) -> Any:
        """Schwarz's criterion."""
        return self._xp.log(self._xp.maximum(self.n_obs, 1)) * self._n_estimated - 2 * self.loglik

    @property
    def r2(self) -> Any:
        """The share of the weighted variance about the mean that the model explains."""
        tss = self._summary.tss
        return (1 - self.rss / self._xp.where(tss > 0, tss, np.nan))[()]

    # Predictions

    @property
    def fitted(self) -> Any:
        """The model at the data, in the shape of `y`."""
        return self._by_observation("fitted")

    @property
    def residuals(self) -> Any:
        """`y - fitted`, NaN at a dropped observation."""
        return self._by_observation("residuals")

    def predict(self, x: Any) -> Any:
        """The mean at new data. In a batch, `x` is common to all datasets or wrapped in `each`."""
        return prediction.predict(self._estimate(), x)

    def band(
        self,
        x: Any,
        kind: Literal["confidence", "prediction"] = "confidence",
        level: float = 0.95,
        *,
        sigma: Any = None,
        weights: Any = None,
    ) -> tuple[Any, Any]:
        """`(lower, upper)` for the mean, or with `kind="prediction"` for a new observation.

        `sigma` and `weights` are the new observations'. A fit's own scalar carries over.
        """
        estimate = self._estimate(self._errors)
        return prediction.band(
            estimate, x, kind, level, self._quantile(level), self.scale, sigma, weights
        )

    def derive(self, function: Callable[[Any], Any]) -> tuple[Any, Any]:
        """`(value, stderr)` of `function(params)`, by the delta method."""
        return prediction.derive(self._estimate(self._errors), function)

    # Batches, tables and reports

    @property
    def shape(self) -> tuple[int, ...]:
        """The batch's shape; `()` for one dataset."""
        return self._solution.status.shape

    @property
    def labels(self) -> Any:
        """The datasets' labels, from `by` or from the index of `y`; otherwise None."""
        index = self._job.request.dataset_index
        return (
            None
            if index is None or len(self._job.batch_shape) != 1
            else np.asarray(index)[self._rows]
        )

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("The fit of one dataset has no length.")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator["Fit"]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> "Fit":
        if not self.shape or isinstance(index, str):
            raise TypeError(
                "Only a batch is indexed, and by position. For a parameter, use .params."
            )
        self._rows[index]  # raises if the index goes past the batch's axes
        index = index if isinstance(index, tuple) else (index,)
        batch_rank = len(self.shape)
        return jax.tree.map(lambda a: a[index + (slice(None),) * (a.ndim - batch_rank)], self)

    def to_frame(self, level: float = 0.95) -> Any:
        """A pandas table with a row for each dataset and parameter."""
        return tables.to_frame(self._table(level))

    def __str__(self) -> str:
        return report.as_text(report.describe(self))

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self._solution)
        is_concrete = all(
            isinstance(a, np.ndarray | np.generic | jax.Array)
            and not isinstance(a, jax.core.Tracer)
            for a in leaves
        )
        return str(self) if is_concrete else "Fit(<traced>)"

    def _repr_html_(self) -> str:
        return report.as_html(report.describe(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return Fit, (self._solution, self._held, self._rows, self._details, self._job)

    # Flat vectors over all parameters, and other working parts

    @property
    def _xp(self) -> Any:
        return namespace(self._solution.params)

    @property
    def _is_plain(self) -> bool:
        return not self.shape and self._xp is np

    @property
    def _is_scale_known(self) -> bool:
        return self._job.settings.loss.has_unit_scale or self._job.has_sigma

    def _figure(self, value: Any) -> Any:
        return np.asarray(value).item() if self._is_plain else value

    @functools.cached_property
    def _is_usable(self) -> Any:
        """Minibatches are not expected to reach the optimum, so their estimates stand."""
        has_minibatches = self._job.settings.batch_size is not None
        return (
            self._solution.status
            <= (Status.MAX_ITER if has_minibatches else Status.CONVERGED).value
        )

    def _if_usable(self, values: Any, otherwise: Any = np.nan) -> Any:
        usable = self._is_usable.reshape(self.shape + (1,) * (values.ndim - len(self.shape)))
        return self._xp.where(usable, values, otherwise)[()]

    def _spread(self, estimated: Any, held: Any) -> Any:
        """A vector over the estimated parameters, with `held` put in for the fixed ones."""
        is_fixed, xp = self._job.is_fixed, self._xp
        if not is_fixed.any():
            return estimated
        held = xp.broadcast_to(
            xp.asarray(held, estimated.dtype), (*estimated.shape[:-1], is_fixed.sum())
        )
        return xp.concatenate([estimated, held], -1)[..., self._job.order]

    def _tree(self, flat: Any, *, keep_static: bool = False) -> Any:
        if isinstance(flat, np.ndarray):
            flat = flat.view()
            flat.flags.writeable = False
        return self._job.layout.tree(flat, keep_static=keep_static)

    @functools.cached_property
    def _flat_params(self) -> Any:
        return self._if_usable(self._spread(self._solution.params, self._held))

    @functools.cached_property
    def _flat_stderr(self) -> Any:
        return self._if_usable(self._spread(self._errors.stderr, 0))

    @property
    def _flat_identified(self) -> Any:
        roles = self._errors.roles
        is_identified = (roles == Role.IDENTIFIED.value) | (roles == Role.AT_BOUND.value)
        return self._if_usable(self._spread(is_identified, True), False)

    @property
    def _flat_at_bound(self) -> Any:
        return self._if_usable(
            self._spread(self._errors.roles == Role.AT_BOUND.value, False), False
        )

    @property
    def _flat_pvalues(self) -> Any:
        with np.errstate(all="ignore"):
            ratio = abs(self._solution.params / self._errors.stderr)
        is_tested = self._errors.roles == Role.IDENTIFIED.value
        tail = special("stdtr", self._test_dof[..., None], -ratio)
        return self._if_usable(self._spread(self._xp.where(is_tested, 2 * tail, np.nan), np.nan))

    @property
    def _test_dof(self) -> Any:
        dof = self._xp.asarray(self.dof, float)
        return dof + np.inf if self._is_scale_known else dof

    def _quantile(self, level: float) -> Any:
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, such as 0.95, not {level!r}.")
        if self._xp is not np:
            return special("stdtrit", self._test_dof, (1 + level) / 2)
        distinct, inverse = np.unique(self._test_dof, return_inverse=True)  # the inverse t is slow
        return special("stdtrit", distinct, (1 + level) / 2)[inverse].reshape(self.shape)

    def _flat_interval(self, level: float) -> tuple[Any, Any]:
        stderr = self._flat_stderr
        is_exact = (stderr == 0) | (stderr == np.inf)
        half = stderr * self._xp.where(is_exact, 1, self._quantile(level)[..., None])
        return self._flat_params - half, self._flat_params + half

    def _rank(self, part: slice) -> Any:
        return (self._errors.roles[..., part] <= Role.ENTANGLED.value).sum(-1)

    @property
    def _n_estimated(self) -> Any:
        return self._rank(slice(None)) + (not self._is_scale_known)

    def _estimate(self, errors: Errors | None = None) -> prediction.Estimate:
        params = self._if_usable(self._solution.params)
        return prediction.Estimate(self._job, params, self._held, errors, self.labels)

    def _table(self, level: float) -> tables.Table:
        columns = (
            self._flat_params,
            self._flat_stderr,
            *self._flat_interval(level),
            self._flat_pvalues,
        )
        return tables.Table(self._job, self._rows, self._solution.status, *map(np.asarray, columns))

    def _flat(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rows, solution = np.ravel(self._rows), self._solution
        params = np.reshape(solution.params, (len(rows), solution.params.shape[-1]))
        return rows, np.asarray(params), np.ravel(self._if_usable(solution.loss))

    def _batched(self, tree: Any) -> Any:
        return jax.tree.map(lambda a: a.reshape(self.shape + a.shape[1:]), tree)

    @functools.cached_property
    def _errors(self) -> Errors:
        return self._solution.errors or self._batched(self._job.errors(*self._flat()[:2]))

    @functools.cached_property
    def _summary(self) -> Summary:
        if self._details is not None:
            return self._details.summary
        return self._batched(self._job.summary(*self._flat()))

    def _by_observation(self, name: str) -> Any:
        if self._details is not None:
            return self._if_usable(self._job.as_y(getattr(self._details, name)))
        rows, params, loss = self._flat()
        params = np.where(np.isnan(loss)[:, None], np.nan, params)
        values = self._job.by_observation(name, rows, params, loss)
        return values if self._job.groups is not None else self._batched(values)
