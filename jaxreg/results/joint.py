"""The figures of a batch taken as one fit."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.precision import precision
from jaxreg.core.problem import Role
from jaxreg.results.flat import Flat


class Joint:
    """Of the datasets that have estimates."""

    def __init__(self, flat: Flat) -> None:
        self._job = job = flat.job
        solution = jax.tree.map(lambda a: a.reshape(-1, *a.shape[len(flat.shape) :]), flat.solution)
        counts = np.ravel(flat.is_usable)
        self._takes_part, self._rows = counts, np.ravel(flat.rows)
        self._at = solution.params, solution.loss, np.ravel(flat.blur)
        self.n_obs = int(solution.n_obs.sum(where=counts))
        self.loss, self.misfit = (a.sum(where=counts) for a in (solution.loss, solution.misfit))
        roles = flat.errors.roles.reshape(solution.params.shape)
        is_shared, own = job.is_shared[~job.is_fixed], (~job.is_fixed[job.layout.size :]).sum()

        def counted(mask: np.ndarray) -> np.ndarray:
            times = mask.sum(0, where=counts[:, None])
            return np.where(is_shared, times > 0, times)

        # For each estimated parameter, the degrees of freedom that it uses up.
        self.counts = counted(roles <= Role.ENTANGLED)
        first = len(self.counts) - own
        self.edf, of_loss = self.counts[:first].sum(), counted(roles >= 0)[first:].sum()
        self.n_estimated = self.edf + of_loss + (not job.has_unit_scale)
        self.size = self.edf + of_loss + counted(roles == Role.AT_BOUND)[:first].sum()

    @staticmethod
    def of(flat: Flat) -> "Joint":
        return flat.job.joint or Joint(flat)

    @functools.cached_property
    def _sums(self) -> dict[str, Any]:
        job, ys, weights = self._job, [np.ones(0)], [np.ones(0)]
        rows, *at = (array[self._takes_part] for array in (self._rows, *self._at))
        sums = {"rss": 0.0, "deviance": 0.0, "loglik": 0.0}
        for places, found in job.details(rows, *at):
            ((problem, _, own),) = job.parts_of(rows[places])
            is_used = found.weights > 0
            ys.append(problem.data.y.take(own).reshape(is_used.shape)[is_used])
            weights.append(found.weights[is_used])
            sums["rss"] += found.summary.rss.sum()
            sums["deviance"] += found.summary.deviance.sum()
            sums["loglik"] += found.summary.log_scale.sum()
        with precision(np.float64):
            y, shares = (jnp.asarray(np.concatenate(own)) for own in (ys, weights))
            total = jnp.asarray(self.loss, float)
            sums["loglik"] += float(
                job.request.loss.log_likelihood(total, y, shares, job.has_unit_scale)
            )
        return sums

    @property
    def rss(self) -> float:
        return self._sums["rss"]

    @property
    def deviance(self) -> float:
        return self._sums["deviance"]

    @property
    def loglik(self) -> float:
        is_quasi = self._job.settings.loss.has_unit_scale and not self._job.is_scale_known
        return np.nan if is_quasi else self._sums["loglik"]
