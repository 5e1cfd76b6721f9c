"""The result of a fit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np

from jaxreg.core.status import Status
from jaxreg.losses.box_cox import BoxCox
from jaxreg.results import prediction, report, tables
from jaxreg.results.flat import Flat
from jaxreg.results.messages import particular_message
from jaxreg.results.overall import FTest, overall_test


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """Estimates with their errors, for one dataset or a batch.

    In a batch every figure has the batch axes in front, `fits[i]` is the fit at position `i`, and
    a dataset with no verified optimum has NaN for its estimates.
    """

    _flat: Flat

    # Estimates

    @property
    def params(self) -> Any:
        """The estimates, in a tree like `init`."""
        return self._tree(self._flat.params, keep_static=True)

    @property
    def last_params(self) -> Any:
        """Where the optimizer stopped, whether or not that is an optimum."""
        return self._tree(self._flat.last_params, keep_static=True)

    @property
    def rival(self) -> Any:
        """With `starts`, another optimum that fits about as well: a tree like `init`, else NaN."""
        flat = self._flat
        if flat.rival is None:
            raise ValueError('Only a search finds rival optima. Fit with starts="auto".')
        has_one = ~np.isnan(flat.rival.loss)[..., None]
        params = np.where(has_one, flat.spread(flat.rival.params, flat.held), np.nan)
        return self._tree(flat.if_usable(params), keep_static=True)

    @property
    def loss_params(self) -> Any:
        """What the loss estimated besides."""
        return self._flat.job.settings.loss.reported_params(self._flat.loss_params)

    @property
    def names(self) -> list[str]:
        """The parameters' names, in the order of `cov`."""
        return list(self._flat.job.layout.names)

    @property
    def stderr(self) -> Any:
        """Standard errors: 0 if fixed, NaN at a bound, and infinite if not identified."""
        return self._tree(self._flat.stderr)

    @property
    def cov(self) -> Any:
        """The covariance matrix, in the order of `names`."""
        size = self._flat.job.layout.size
        return self._flat.cov[..., :size, :size]

    @property
    def identified(self) -> Any:
        """False for a parameter that the data cannot determine. It is about rank, not evidence."""
        return self._tree(self._flat.identified)

    @property
    def at_bound(self) -> Any:
        """True for a parameter that ended on a bound. The others' errors are conditional on it."""
        return self._tree(self._flat.at_bound)

    @property
    def pvalues(self) -> Any:
        """Two-sided tests that each parameter is zero: t where the scale is estimated, else z."""
        return self._tree(self._flat.pvalues)

    def conf_int(self, level: float = 0.95) -> tuple[Any, Any]:
        """Wald intervals, as `(lower, upper)` trees."""
        lower, upper = self._flat.interval(level)
        return self._tree(lower), self._tree(upper)

    # How it ended

    @property
    def status(self) -> Any:
        """A `Status`; in a batch or under a trace, an array of their values."""
        status = self._flat.solution.status
        return Status(int(status)) if self._is_plain else status

    @property
    def converged(self) -> Any:
        """Whether a local optimum was verified."""
        return self._figure(self._flat.solution.status == Status.CONVERGED.value)

    @property
    def message(self) -> Any:
        """The cause and the remedy; in a batch, an array of them."""
        if self._is_plain:
            return particular_message(self._flat.job, int(self._flat.rows), self.status)
        messages = np.array([status.message for status in Status], object)
        return messages[np.asarray(self._flat.solution.status)]

    @property
    def n_iter(self) -> Any:
        """The steps tried, rejected ones included."""
        return self._figure(self._flat.solution.steps)

    # Goodness of fit

    @property
    def n_obs(self) -> Any:
        """The observations used. A complex one counts twice."""
        return self._figure(self._flat.solution.n_obs)

    @property
    def n_dropped(self) -> Any:
        """The observations that were missing."""
        return self._figure(self._flat.summary.n_missing)

    @property
    def edf(self) -> Any:
        """The model's degrees of freedom: its rank, without parameters fixed or at a bound."""
        return self._figure(self._flat.edf)

    @property
    def dof(self) -> Any:
        """The residual degrees of freedom."""
        return self._figure(self._flat.dof)

    @property
    def deviance(self) -> Any:
        """Twice the summed loss, from a perfect fit: for least squares, the `rss`."""
        flat = self._flat
        is_twice = not (flat.job.loss_layout.size or flat.job.settings.loss.firth)
        return flat.if_usable(2 * flat.solution.loss if is_twice else flat.summary.deviance)

    @property
    def null_deviance(self) -> Any:
        """The deviance of a constant; of a linear model's intercept, if any, and offset."""
        is_known = self._flat.job.settings.loss.is_family
        return self._flat.if_usable(self._flat.summary.null_deviance * (1 if is_known else np.nan))

    @property
    def rss(self) -> Any:
        """The weighted residual sum of squares; with `sigma`, chi-squared."""
        is_deviance = self._flat.job.settings.loss.is_least_squares
        return self.deviance if is_deviance else self._flat.if_usable(self._flat.summary.rss)

    @property
    def scale(self) -> Any:
        """The root of the Pearson dispersion, or 1 where the loss or `sigma` sets it."""
        flat = self._flat
        unit = flat.summary.noise_unit if isinstance(flat.job.settings.loss, BoxCox) else 1
        return (flat.xp.sqrt(flat.dispersion) * unit)[()]

    @property
    def loglik(self) -> Any:
        """The log-likelihood; NaN for a loss that is no likelihood, or only a quasi-likelihood."""
        job = self._flat.job
        is_quasi = job.settings.loss.has_unit_scale and not job.is_scale_known
        return self._flat.if_usable(self._flat.of_fit("loglik") * (np.nan if is_quasi else 1))

    @property
    def aic(self) -> Any:
        """Akaike's criterion. As in R, an estimated scale counts as a parameter."""
        return 2 * self._flat.n_estimated - 2 * self.loglik

    @property
    def bic(self) -> Any:
        """Schwarz's criterion."""
        flat = self._flat
        n_obs = flat.xp.maximum(flat.of_fit("n_obs", flat.solution), 1)
        return flat.xp.log(n_obs) * flat.n_estimated - 2 * self.loglik

    @property
    def r2(self) -> Any:
        """The share of the null deviance that the model explains; for least squares, R²."""
        whole = self._flat.summary.null_deviance
        left = self.deviance if self._flat.job.settings.loss.is_family else self.rss
        return (1 - left / self._flat.xp.where(whole > 0, whole, np.nan))[()]

    @property
    def adjusted_r2(self) -> Any:
        """`r2`, less what the parameters would explain of pure noise."""
        has_own = (self.dof > 0) & (self._flat.job.joint is None)
        dof = self._flat.xp.where(has_own, self.dof, np.nan)
        return (1 - (1 - self.r2) * (self.n_obs - self._flat.job.has_constant) / dof)[()]

    @property
    def f_test(self) -> FTest:
        """The overall test against the null model of `null_deviance`, with the fit's covariance."""
        return overall_test(self._flat, self.null_deviance - self.deviance)

    # Predictions

    @property
    def fitted(self) -> Any:
        """The model at the data, in the shape of `y`."""
        return self._flat.by_observation("fitted")

    @property
    def fitted_x(self) -> Any:
        """With `x_sigma`, the estimates of the true x: a tree like `x`, None for an exact part."""
        job = self._flat.job
        if job.request.x_sigma is None:
            raise ValueError("This fit took x to be exact. Give x_sigma to estimate it.")
        return job.x_skeleton.filled(self._flat.fitted_x, keep_static=False)

    @property
    def residuals(self) -> Any:
        """`y - fitted`, NaN at a dropped observation."""
        return self._flat.by_observation("residuals")

    def predict(self, x: Any) -> Any:
        """The mean at new data. In a batch, `x` is common to all datasets or wrapped in `each`."""
        return prediction.predict(self._flat, x)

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
        return prediction.band(self._flat, x, kind, level, self.scale, sigma, weights)

    def derive(self, function: Callable[[Any], Any]) -> tuple[Any, Any]:
        """`(value, stderr)` of `function(params)`, by the delta method."""
        return prediction.derive(self._flat, function, wants_errors=True)

    # Batches, tables and reports

    @property
    def shape(self) -> tuple[int, ...]:
        """The batch's shape; `()` for one dataset."""
        return self._flat.shape

    @property
    def labels(self) -> Any:
        """The datasets' labels, from `by` or from the index of `y`; otherwise None."""
        return self._flat.labels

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
        self._flat.rows[index]  # raises if the index goes past the batch's axes
        index = index if isinstance(index, tuple) else (index,)
        batch_rank = len(self.shape)
        return jax.tree.map(lambda a: a[index + (slice(None),) * (a.ndim - batch_rank)], self)

    def to_frame(self, level: float = 0.95) -> Any:
        """A pandas table with a row for each dataset and parameter."""
        return tables.to_frame(self._flat, level)

    def __str__(self) -> str:
        return report.as_text(self._report())

    def __repr__(self) -> str:
        status = self._flat.solution.status
        is_concrete = hasattr(status, "__array__") and not isinstance(status, jax.core.Tracer)
        return str(self) if is_concrete else "Fit(<traced>)"

    def _repr_html_(self) -> str:
        return report.as_html(self._report())

    def _report(self) -> report.Report:
        fit = self if self._flat.xp is np else jax.tree.map(np.asarray, self)
        return report.describe(fit, fit._flat)

    @property
    def _is_plain(self) -> bool:
        return not self.shape and self._flat.xp is np

    def _figure(self, value: Any) -> Any:
        return np.asarray(value).item() if self._is_plain else value

    def _tree(self, flat: Any, *, keep_static: bool = False) -> Any:
        if isinstance(flat, np.ndarray):
            flat = flat.view()
            flat.flags.writeable = False
        return self._flat.job.layout.tree(flat, keep_static=keep_static)
