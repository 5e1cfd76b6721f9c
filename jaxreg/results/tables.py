"""Estimates as a long table."""

from typing import Any

import numpy as np

from jaxreg.core.status import Status
from jaxreg.results.flat import Flat


def to_frame(flat: Flat, level: float) -> Any:
    import pandas as pd

    names, status = flat.job.layout.names, np.ravel(flat.solution.status)
    lower, upper = flat.interval(level)
    figures = {"estimate": flat.params, "stderr": flat.stderr, "lower": lower, "upper": upper}
    figures["pvalue"] = flat.pvalues
    places = np.tile(np.arange(len(names)), len(status))
    columns: dict[Any, Any] = {"name": pd.Index(names).take(places)}
    columns |= {name: np.asarray(own)[..., : len(names)].ravel() for name, own in figures.items()}
    statuses = pd.Index([own.name for own in Status])
    columns["status"] = statuses.take(np.repeat(status, len(names)))
    return labelled(flat, columns, len(names))


def labelled(flat: Flat, columns: dict[Any, Any], rows_each: int) -> Any:
    """A pandas table of `columns`, after those that tell the datasets apart."""
    import pandas as pd

    named: dict[Any, Any] = {}
    for name, values in _labels(flat).items():
        while name in columns or name in named:  # a label must not displace a figure
            name = f"{name}_label"
        named[name] = values.repeat(rows_each)
    return pd.DataFrame(named | columns)


def _labels(flat: Flat) -> dict[Any, Any]:
    job, rows = flat.job, np.ravel(flat.rows)
    if job.groups is not None:
        return {name: column[rows] for name, column in job.groups.columns.items()}
    index = job.request.dataset_index
    if index is not None and len(job.batch_shape) == 1:
        unnamed = "label" if index.nlevels == 1 else "label_{}"
        levels = enumerate(index.names)
        return {name or unnamed.format(i): index.get_level_values(i)[rows] for i, name in levels}
    if job.request.is_traced:  # the user's vmap may have added axes
        shape = flat.shape
        rows = np.arange(len(rows))
    else:
        shape = job.batch_shape
    positions = np.unravel_index(rows, shape) if shape else ()
    return {"dataset" if len(shape) == 1 else f"axis_{i}": own for i, own in enumerate(positions)}
