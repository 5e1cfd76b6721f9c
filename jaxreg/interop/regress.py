"""`regress`: a formula and a table, by way of `fit` and `fit_batch`."""

import sys
from collections import ChainMap
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from jaxreg.fitting import fit, fit_batch
from jaxreg.inputs.arrays import Each, as_real_array, index_of
from jaxreg.inputs.groups import cluster_codes
from jaxreg.inputs.options import Options
from jaxreg.losses import Binomial
from jaxreg.losses.links import check_link
from jaxreg.results.fit import Fit


def regress(
    formula: str,
    data: Any,
    *,
    link: str | None = None,
    by: Any = None,
    shared: Sequence[str] = (),
    init: dict[str, Any] | None = None,
    progress: bool | None = None,
    **options: Unpack[Options],
) -> Fit:
    """Fit a linear or generalized linear model, such as `"claims ~ age + region"`, to a table.

    The formula is run as Python, with the caller's names in scope: never pass untrusted text.

    Args:
        data: a pandas, polars or Arrow table, or a dict of columns.
        link: the scale on which the terms add; by default, the loss's usual one.
        by: a column's name, several, or the labels themselves: one regression for each group.
        shared: with `by`, the coefficients that all groups have in common.
        **options: those of `fit`. `sigma`, `weights` and `cluster` may be columns' names.
    """
    # These bring in pandas and formulaic, which are slow to import.
    from jaxreg.interop.factors import NotFinite
    from jaxreg.interop.formula import learn
    from jaxreg.interop.formula_model import FormulaModel
    from jaxreg.interop.table import Table

    check_link(link)
    if options.get("x_sigma") is not None:
        raise ValueError(
            "x_sigma has no meaning for a formula, whose columns are derived. Use "
            "jaxreg.fit(jaxreg.models.Linear(), table[columns], y, sigma=..., x_sigma=...)."
        )
    if by is None and np.size(() if shared is None else shared):
        raise ValueError("shared names what the groups of by have in common, so it needs by.")
    table, caller = Table(data), sys._getframe(1)
    own: Any = dict(options)
    is_wanted = np.ones(table.length, bool)
    for name in ("sigma", "weights", "cluster"):
        if own.get(name) is not None and not isinstance(own[name], Each):
            column = _column(table, own[name], name)
            own[name] = cluster_codes(column) if name == "cluster" else as_real_array(column, name)
            if isinstance(own[name], np.ndarray) and own[name].shape == is_wanted.shape:
                is_wanted &= ~np.isnan(own[name]) & ((own[name] != 0) | (name != "weights"))
    context = ChainMap(dict(caller.f_locals), caller.f_globals)
    is_binomial = isinstance(options.get("loss"), Binomial)
    is_bad = np.zeros(table.length, bool)
    while True:
        try:
            learnt, y, encoded = learn(
                formula, table, context, is_wanted & ~is_bad, allows_two_levels=is_binomial
            )
            break
        except NotFinite as error:
            is_bad[error.rows] = True
            if by is None or not (is_wanted & ~is_bad).any():
                raise
    y[is_bad] = np.inf  # which fails those rows' groups, and no other
    model = FormulaModel(learnt, link, encoded.offset is not None)
    if index_of(own.get("noise_cov")) is not None and table.index is not None:
        own["noise_cov"] = own["noise_cov"].loc[table.index, table.index]
    if by is not None:
        own |= {"by": _labels(table, by), "shared": shared, "progress": progress}
        return fit_batch(model, model.as_x(encoded), y, init, **own)
    if progress:
        raise ValueError("progress counts the groups of by, so it needs by.")
    return fit(model, model.as_x(encoded), y, init, **own)


def _column(table: Any, value: Any, argument: str) -> Any:
    if isinstance(value, str):
        return table.column(value, argument)
    if argument == "cluster" and isinstance(value, list | tuple) and len(value) < table.length:
        raise ValueError("cluster takes one column's name, or a label for each row; not two ways.")
    if index_of(value) is not None and value.ndim == 1:
        return table.adopt(value, argument).to_numpy()
    return value


def _labels(table: Any, by: Any) -> Any:
    if isinstance(by, str) or (index_of(by) is not None and by.ndim == 1):
        by = [by]
    if index_of(by) is not None:
        by = dict(by.items())
    elif isinstance(by, list | tuple) and 0 < len(by) < max(table.length, 2):  # so it is no column
        names = [item if isinstance(item, str) else getattr(item, "name", None) for item in by]
        if None not in names and len(set(names)) == len(by):
            by = dict(zip(names, by, strict=True))
        else:
            by = [_column(table, item, "by") for item in by]
    if isinstance(by, dict):
        return {name: _column(table, column, "by") for name, column in by.items()}
    return by
