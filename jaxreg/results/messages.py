"""What can be said of one dataset's failure beyond its status."""

import numpy as np

from jaxreg.core.precision import precision
from jaxreg.core.status import Status
from jaxreg.direct.dataset import Dataset
from jaxreg.direct.solve import separated
from jaxreg.results.job import Job

_MOST_NAMES = 12


def particular_message(job: Job, row: int, status: Status) -> str:
    if status == Status.STALLED and job.linear is not None and job.linear.is_power_series:
        return (
            "The powers of x are too nearly alike for any coefficients to hold this curve. "
            "Subtract the middle of its range from x, or lower the degree."
        )
    return (status == Status.UNBOUNDED and _separation(job, row)) or status.message


def _separation(job: Job, row: int) -> str | None:
    """Which of a dataset's parameters have no estimate, if separation is why it ran off."""
    loss = job.request.loss
    if job.linear is None or not loss.is_family or loss.firth or np.isinf(loss.edges).all():
        return None
    ((problem, _, own),) = job.parts_of(np.array([row]))
    with precision(np.float64):
        found = separated(Dataset(problem, job.linear, own))
    if found is None:
        return None
    columns, is_alone, is_all = found
    names = [job.layout.names[j] for j in columns]
    listed = ", ".join(names[:_MOST_NAMES])
    if len(names) > _MOST_NAMES:
        listed += f" and {len(names) - _MOST_NAMES} more"
    subject = f"{listed} has" if len(names) == 1 else f"{listed} have"
    cause = "it" if len(names) == 1 else "each alone" if is_alone else "a combination of them"
    outcome = "some outcomes" if loss.edges[1] == 1 else "some zeros"
    firth = "use loss=Binomial(firth=True), " if loss.edges[1] == 1 else ""
    return (
        f"Separation: {subject} no finite estimate, because {cause} predicts {outcome} "
        f"perfectly. To get one, {firth}drop or merge the term, or limit it with bounds."
        + " Other terms run off too."
        * (not is_all)
    )
