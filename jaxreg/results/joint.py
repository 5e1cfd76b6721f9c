"""The figures of a batch taken as one fit."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxreg.core.precision import precision
from jaxreg.core.problem import Role, Solution
from jaxreg.core.status import Status
from jaxreg.results.job import Job


class Joint:
    """`solution` has one axis of datasets, `rows` their positions, and `blur` is `Flat.blur`.

    A dataset that has a loss counts, even if its own parameters have no verified optimum.
    """

    def __init__(self, job: Job, solution: Solution, rows: np.ndarray, blur: np.ndarray) -> None:
        assert solution.errors is not None
        takes_part = np.isfinite(solution.loss) & (solution.status < Status.NOT_FINITE)
        self._job, self._rows = job, rows[takes_part]
        self._at = solution.params, solution.loss, blur
        self._takes_part = takes_part
        self.n_obs = int(solution.n_obs.sum(where=takes_part))
        self.loss, self.misfit = (a.sum(where=takes_part) for a in (solution.loss, solution.misfit))
        roles = solution.errors.roles[takes_part]
        self.counts, self.at_bound = (
            np.where(job.is_shared[~job.is_fixed], mask.any(0), mask.sum(0))
            for mask in (roles <= Role.ENTANGLED, roles == Role.AT_BOUND)
        )

    @functools.cached_property
    def _sums(self) -> dict[str, Any]:
        job, ys, weights = self._job, [np.ones(0)], [np.ones(0)]
        sums = {"rss": 0.0, "deviance": 0.0, "loglik": 0.0}
        for places, found in job.details(self._rows, *(a[self._takes_part] for a in self._at)):
            ((problem, _, own),) = job.parts_of(self._rows[places])
            is_used = found.weights > 0
            ys.append(problem.data.y.take(own).reshape(is_used.shape)[is_used])
            weights.append(found.weights[is_used])
            sums["rss"] += found.summary.rss.sum()
            sums["deviance"] += found.summary.deviance.sum()
            sums["loglik"] += found.summary.log_scale.sum()
        with precision(np.float64):
            columns = (jnp.asarray(np.concatenate(own)) for own in (ys, weights))
            total = jnp.asarray(self.loss, float)
            sums["loglik"] += float(
                job.request.loss.log_likelihood(total, *columns, job.has_unit_scale)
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
        return self._sums["loglik"]
