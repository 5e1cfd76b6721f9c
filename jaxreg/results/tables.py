"""Estimates as a long table."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.core.status import Status
from jaxreg.results.job import Job


class Table(NamedTuple):
    job: Job
    rows: Any
    status: Any
    estimate: np.ndarray
    stderr: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    pvalue: np.ndarray


_FIGURES = Table._fields[3:]


def to_frame(table: Table) -> Any:
    try:
        import pandas as pd
    except ImportError as error:
        raise ImportError("to_frame needs pandas. Install it with: pip install pandas") from error

    names, count = table.job.layout.names, np.size(table.status)
    columns: dict[Any, Any] = {"name": pd.Index(names).take(np.tile(np.arange(len(names)), count))}
    columns |= {name: getattr(table, name)[..., : len(names)].ravel() for name in _FIGURES}
    statuses = pd.Index([status.name for status in Status])
    columns["status"] = statuses.take(np.repeat(np.ravel(table.status), len(names)))
    labels = {}
    for name, values in _labels(table).items():
        while name in columns or name in labels:  # a label must not displace a figure
            name = f"{name}_label"
        labels[name] = values.repeat(len(names))
    return pd.DataFrame(labels | columns)


def _labels(table: Table) -> dict[Any, Any]:
    job, rows = table.job, np.ravel(table.rows)
    if job.groups is not None:
        return {name: column[rows] for name, column in job.groups.columns.items()}
    index = job.request.dataset_index
    if index is not None and len(job.batch_shape) == 1:
        return {
            name or ("label" if index.nlevels == 1 else f"label_{i}"): index.get_level_values(i)[
                rows
            ]
            for i, name in enumerate(index.names)
        }
    if job.request.is_traced:  # the user's vmap may have added axes
        shape = np.shape(table.status)
        rows = np.arange(len(rows))
    else:
        shape = job.batch_shape
    positions = np.unravel_index(rows, shape) if shape else ()
    return {"dataset" if len(shape) == 1 else f"axis_{i}": own for i, own in enumerate(positions)}
