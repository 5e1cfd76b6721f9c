"""A solution as flat vectors over all parameters, which a `Fit` presents as trees."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from jaxreg.core.numerics import namespace, special, t_tail
from jaxreg.core.problem import Errors, Role, Solution
from jaxreg.core.status import Status
from jaxreg.engine.details import Details
from jaxreg.engine.summary import Summary
from jaxreg.results.collinear import Resolved, resolve
from jaxreg.results.job import Job


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Flat:
    """Vectors run over the model's parameters, then the loss's, with the batch axes in front."""

    solution: Solution  # over the estimated parameters alone
    held: Any  # the values of the fixed ones
    rows: Any  # each dataset's flat position in the batch that was fitted
    details: Details | None  # given under a trace, where the data cannot be gone back to
    rival: Any  # of a search, its `Rival`
    job: Job = field(metadata={"static": True})

    @property
    def xp(self) -> Any:
        return namespace(self.solution.params)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.solution.status.shape

    @property
    def labels(self) -> Any:
        index = self.job.request.dataset_index
        has_labels = index is not None and len(self.job.batch_shape) == 1
        return np.asarray(index)[self.rows] if has_labels else None

    @property
    def is_usable(self) -> Any:
        """Minibatches are not expected to reach the optimum, so their estimates stand."""
        worst = Status.CONVERGED if self.job.settings.batch_size is None else Status.MAX_ITER
        return self.solution.status <= worst.value

    def if_usable(self, values: Any, otherwise: Any = np.nan) -> Any:
        usable = self.is_usable.reshape(self.shape + (1,) * (values.ndim - len(self.shape)))
        return self.xp.where(usable, values, otherwise)[()]

    @property
    def last_params(self) -> Any:
        return self.spread(self.solution.params, self.held)

    @property
    def estimates(self) -> Any:
        """The estimated parameters, with a collinear column that is dropped at zero."""
        return self.resolved.estimates if self.job.drops_collinear else self.solution.params

    @functools.cached_property
    def params(self) -> Any:
        estimates = self.estimates
        if self.job.drops_collinear:
            estimates = self.xp.where(self.resolved.is_void, np.nan, estimates)
        return self.if_usable(self.spread(estimates, self.held))

    @property
    def loss_params(self) -> Any:
        """As the loss's methods take them."""
        return self.job.loss_layout.tree(self.params[..., self.job.layout.size :])

    @functools.cached_property
    def stderr(self) -> Any:
        return self.if_usable(self.spread(self.errors.stderr, 0))

    @property
    def cov(self) -> Any:
        xp, (stderr, basis, roles, _) = self.xp, self.errors
        root = xp.where((roles == Role.REDUNDANT.value)[..., None, :], 0, basis)
        is_odd = roles != Role.IDENTIFIED.value
        cov = root @ xp.swapaxes(root, -1, -2)
        cov = xp.where(is_odd[..., None] | is_odd[..., None, :], np.nan, cov)
        cov = xp.where(np.eye(cov.shape[-1], dtype=bool), stderr[..., None] ** 2, cov)
        return self.if_usable(self.spread(xp.swapaxes(self.spread(cov, 0), -1, -2), 0))

    @property
    def identified(self) -> Any:
        roles = self.errors.roles
        is_identified = (roles == Role.IDENTIFIED.value) | (roles == Role.AT_BOUND.value)
        return self.if_usable(self.spread(is_identified, True), False)

    @property
    def at_bound(self) -> Any:
        return self.if_usable(self.spread(self.errors.roles == Role.AT_BOUND.value, False), False)

    @property
    def pvalues(self) -> Any:
        with np.errstate(all="ignore"):
            ratio = abs(self.estimates / self.errors.stderr)
        is_tested = self.errors.roles == Role.IDENTIFIED.value
        tail = t_tail(self.test_dof[..., None], ratio)
        return self.if_usable(self.spread(self.xp.where(is_tested, 2 * tail, np.nan), np.nan))

    def interval(self, level: float) -> tuple[Any, Any]:
        is_exact = (self.stderr == 0) | (self.stderr == np.inf)
        half = self.stderr * self.xp.where(is_exact, 1, self.quantile(level)[..., None])
        lower, upper = self.params - half, self.params + half
        if not self.job.is_log_scaled.any():
            return lower, upper
        is_logged = self.job.is_log_scaled & (self.params > 0)
        with np.errstate(all="ignore"):
            factor = self.xp.exp(half / self.xp.where(is_logged, self.params, np.inf))
            ends = self.params / factor, self.params * factor
        return self.xp.where(is_logged, ends[0], lower), self.xp.where(is_logged, ends[1], upper)

    def quantile(self, level: float) -> Any:
        """The half width of an interval, in standard errors."""
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, such as 0.95, not {level!r}.")
        if self.xp is not np:
            return special("stdtrit", self.test_dof, (1 + level) / 2)
        distinct, inverse = np.unique(self.test_dof, return_inverse=True)  # the inverse t is slow
        return special("stdtrit", distinct, (1 + level) / 2)[inverse].reshape(self.shape)

    @property
    def edf(self) -> Any:
        return self._counts[..., : (~self.job.is_fixed[: self.job.layout.size]).sum()].sum(-1)

    @property
    def dof(self) -> Any:
        return self.of_fit("n_obs", self.solution) - self.edf

    def of_fit(self, name: str, source: Any = None) -> Any:
        """A figure of `source`, or else of the summary; with shared parameters, the joint fit's."""
        if self.job.joint is not None:
            return np.full(self.shape, getattr(self.job.joint, name))
        return getattr(source or self.summary, name)

    @property
    def n_estimated(self) -> Any:
        own = (~self.job.is_fixed[self.job.layout.size :]).sum()
        is_counted = self.edf + own if self.job.settings.loss.is_family else self._counts.sum(-1)
        return is_counted + (not self.job.has_unit_scale)

    @property
    def dispersion(self) -> Any:
        """The squared scale of the noise, in the loss's unit."""
        xp, loss = self.xp, self.solution.loss
        if self.job.is_scale_known:
            return self.if_usable(xp.ones_like(loss))
        dof = xp.asarray(self.dof, loss.dtype)
        is_pearson = self.job.settings.loss.information == "expected"
        squares = self.of_fit("misfit", self.solution) if is_pearson else self.of_fit("rss")
        return self.if_usable(squares / xp.where(dof > 0, dof, np.nan))

    @property
    def blur(self) -> Any:
        """How far another evaluation of the loss may differ from the solver's."""
        *_, loss, misfit, size, _ = self.solution
        eps = np.finfo(loss.dtype).eps
        with np.errstate(all="ignore"):
            return np.sqrt(eps) * (abs(loss) + np.sqrt(misfit) * np.sqrt(size)) + 1e3 * eps * size

    @property
    def errors(self) -> Errors:
        return self.resolved.errors

    @functools.cached_property
    def resolved(self) -> Resolved:
        errors = self.solution.errors or self._batched(self.job.errors(*self._by_dataset()[:2]))
        return resolve(self.job, self.solution.params, errors)

    @functools.cached_property
    def summary(self) -> Summary:
        if self.details is not None:
            return self.details.summary
        return self._batched(self.job.summary(*self._by_dataset()))

    def by_observation(self, name: str) -> Any:
        """`fitted` or `residuals`."""
        if self.details is not None:
            return self.if_usable(self.job.as_y(getattr(self.details, name)))
        rows, pieces = np.ravel(self.rows), self._usable_details()
        values = self.job.as_observations(rows, ((at, getattr(own, name)) for at, own in pieces))
        return values if self.job.groups is not None else self._batched(values)

    @property
    def fitted_x(self) -> list[Any]:
        """For each leaf of x, or None for an exact one."""
        if self.details is not None:
            return jax.tree.map(self.if_usable, self.details.x)
        rows, job = np.ravel(self.rows), self.job
        is_usable = np.ravel(self.is_usable)
        pieces = [
            (at[is_usable[at]], jax.tree.map(itemgetter(is_usable[at]), own.x))
            for at, own in self._usable_details()
        ]
        leaves = enumerate(job.plan.parts[0].problem.data.x_sigma or ())
        x = [None if sigma is None else job.as_x(rows, pieces, i) for i, sigma in leaves]
        return x if job.groups is not None else self._batched(x)

    def _usable_details(self) -> Iterator[tuple[np.ndarray, Details]]:
        rows, params, loss, blur = self._by_dataset()
        return self.job.details(rows, np.where(np.isnan(loss)[:, None], np.nan, params), loss, blur)

    def __reduce__(self) -> tuple[Any, ...]:
        return Flat, (self.solution, self.held, self.rows, self.details, self.rival, self.job)

    @property
    def _counts(self) -> Any:
        """Which of the estimated parameters use up a degree of freedom."""
        if (joint := self.job.joint) is not None:
            return np.broadcast_to(joint.counts, self.errors.roles.shape)
        return self.errors.roles <= Role.ENTANGLED.value

    @property
    def test_dof(self) -> Any:
        if self.errors.clusters is not None:
            return self.xp.asarray(self.errors.clusters - 1, float)
        dof = self.xp.asarray(self.dof, float)
        return dof + np.inf if self.job.is_scale_known else dof

    def spread(self, estimated: Any, held: Any) -> Any:
        """A vector over the estimated parameters, with `held` put in for the fixed ones."""
        is_fixed, xp = self.job.is_fixed, self.xp
        if not is_fixed.any():
            return estimated
        shape = (*estimated.shape[:-1], is_fixed.sum())
        held = xp.broadcast_to(xp.asarray(held, estimated.dtype), shape)
        return xp.concatenate([estimated, held], -1)[..., self.job.order]

    def _by_dataset(self) -> tuple[np.ndarray, ...]:
        rows, solution = np.ravel(self.rows), self.solution
        params = np.reshape(solution.params, (len(rows), solution.params.shape[-1]))
        return (
            rows,
            np.asarray(params),
            np.ravel(self.if_usable(solution.loss)),
            np.ravel(self.blur),
        )

    def _batched(self, tree: Any) -> Any:
        return jax.tree.map(lambda a: a.reshape(self.shape + a.shape[1:]), tree)
