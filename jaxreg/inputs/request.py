"""What the user asked for, with every array read, matched by label, and safe to keep."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreg.inputs.arrays import Each, aligned, as_array, as_real_array, index_of, is_table
from jaxreg.inputs.groups import Groups
from jaxreg.inputs.options import Options, read_options
from jaxreg.inputs.predictors import readings

_COPIED_BYTES = 2**20  # larger arrays are kept by reference


class Request:
    def __init__(
        self,
        model: Callable[[Any, Any], Any],
        x: Any,
        y: Any,
        init: Any,
        options: Options,
        *,
        is_batch: bool,
        is_traced: bool,
        by: Any = None,
    ) -> None:
        _check_model(model)
        if init is None:
            raise TypeError('init is needed: give starting values, such as {"a": 1.0, "k": 1.0}.')
        if by is not None and is_traced:
            raise ValueError(
                "by needs concrete labels, so it cannot be used under jit, vmap or grad."
            )
        self.model, self.is_batch, self.is_traced = model, is_batch, is_traced
        self.settings = read_options(options, is_batch=is_batch, is_traced=is_traced)
        self.y = _kept(as_array(y.value if isinstance(y, Each) else y, "y", keep_mask=True))
        if not self.y.size:
            raise ValueError(f"y is empty: it has shape {self.y.shape}.")
        if not self.y.ndim:
            self.y = self.y[None]
        if np.iscomplexobj(self.y) and self.settings.loss.requirement:
            raise ValueError(f"y must be {self.settings.loss.requirement}, and so real.")

        self.groups = None if by is None else Groups(by, len(self.y), index_of(y))
        # The labels of the observations and of the datasets, where y or by has any.
        self._row_index = index_of(y)
        self.dataset_index: Any = None
        if self.groups is not None:
            self.dataset_index = self.groups.labels
        elif is_batch:
            self._row_index, self.dataset_index = None, index_of(y)
        self._columns = y.columns if is_table(y) and index_of(y) is not None else None

        self.each_values: list[Each] = []
        self.x_readings = list(readings(x, self.read_x))
        self.sigma, self.weights = (
            self._read_noise(options.get(n), n) for n in ("sigma", "weights")
        )
        self.init, self.bounds, self.fixed = (
            jax.tree.map(
                lambda leaf, name=name: self._read_each(leaf, name), tree, is_leaf=_is_dict
            )
            for name, tree in (
                ("init", init),
                ("bounds", options.get("bounds")),
                ("fixed", options.get("fixed")),
            )
        )

    def read_x(self, value: Any, name: str) -> Any:
        if isinstance(value, Each):
            return self._read_each(value, name, as_array)
        return _kept(as_array(self._matched(value, name), name))

    def _read_noise(self, value: Any, name: str) -> Any:
        if value is None or isinstance(value, Each):
            return self._read_each(value, name)
        return _kept(as_real_array(self._matched(value, name), name))

    def _matched(self, value: Any, name: str) -> Any:
        """A labelled value in the order of y's labels."""
        if index_of(value) is None:
            return value
        is_by_row = self._row_index is not None
        if is_table(value):
            return self._by_columns(
                aligned(value, self._row_index if is_by_row else self.dataset_index, name)
            )
        if is_by_row:
            return aligned(value, self._row_index, name)
        return self._by_columns(value.to_frame().T).iloc[0]

    def _by_columns(self, table: Any) -> Any:
        columns = self._columns
        if columns is None or not columns.is_unique or len(columns) != table.shape[1]:
            return table
        return table[columns] if set(table.columns) == set(columns) else table

    def _read_each(self, value: Any, name: str, read: Any = as_real_array) -> Any:
        if _is_dict(value):  # walked by hand, since JAX would sort the keys
            return {
                key: jax.tree.map(lambda leaf: self._read_each(leaf, name), item, is_leaf=_is_dict)
                for key, item in value.items()
            }
        if not isinstance(value, Each):
            return _kept(value) if isinstance(value, np.ndarray) else value
        if not self.is_batch:
            raise TypeError(
                f"each(...) in {name} is for fit_batch. For one dataset, pass the value."
            )
        own = aligned(value.value, self.dataset_index, f"each(...) in {name}")
        own = self._by_columns(own) if is_table(own) and index_of(own) is not None else own
        self.each_values.append(Each(_kept(read(own, name)), value.axes))
        return self.each_values[-1]


def read_parameter(value: Any, name: str) -> Any:
    return value if isinstance(value, Each) else as_real_array(value, name)


def _check_model(model: Any) -> None:
    if not callable(model):
        raise TypeError(f"model must be a function model(params, x), not {type(model).__name__}.")
    if inspect.isfunction(model):
        try:
            inspect.signature(model, follow_wrapped=False).bind("params", "x")
        except TypeError:
            raise TypeError(
                "model must take two arguments, as model(params, x), with all its parameters in "
                f"the first, but it takes {inspect.signature(model)}."
            ) from None


def _is_dict(node: Any) -> bool:
    return type(node) is dict


def _kept(array: Any) -> Any:
    return (
        array.copy() if isinstance(array, np.ndarray) and array.nbytes <= _COPIED_BYTES else array
    )
