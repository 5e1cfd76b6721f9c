"""Separation, put in words."""

import numpy as np

from jaxreg.core.precision import precision
from jaxreg.direct.dataset import Dataset
from jaxreg.direct.solve import separated
from jaxreg.results.job import Job

_MOST_NAMES = 12


def separation_message(job: Job, row: int) -> str | None:
    """Which of a dataset's parameters have no estimate, if separation is why it ran off."""
    loss = job.request.loss
    if job.linear is None or not loss.is_family or loss.firth or np.isinf(loss.edges).all():
        return None
    ((problem, _, own),) = job.parts_of(np.array([row]))
    with precision(np.float64):
        found = separated(Dataset(problem, job.linear, own))
    if found is None:
        return None
    names, is_alone = [job.layout.names[j] for j in found[0]], found[1]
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
    )
