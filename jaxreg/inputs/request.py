"""What the user asked for, with every array read, matched by label, and safe to keep."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreg.core.curve import SelfStarting
from jaxreg.core.linear import LinearModel
from jaxreg.inputs.arrays import (
    Each,
    aligned,
    as_array,
    as_real_array,
    first_index,
    index_of,
    is_table,
)
from jaxreg.inputs.groups import Groups, cluster_codes
from jaxreg.inputs.options import Options, read_options, read_shared
from jaxreg.inputs.predictors import readings
from jaxreg.inputs.x_sigma import read_x_sigma
from jaxreg.losses.box_cox import BoxCox, LinearBoxCox
from jaxreg.losses.linked import linked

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
        shared: Any = (),
    ) -> None:
        _check_model(model)
        self.linear = model if isinstance(model, LinearModel) else None
        self.curve = model if isinstance(model, SelfStarting) else None
        if init is None and self.linear is None and self.curve is None:
            raise TypeError('init is needed: give starting values, such as {"a": 1.0, "k": 1.0}.')
        if by is not None and is_traced:
            raise ValueError(
                "by needs concrete labels, so it cannot be used under jit, vmap or grad."
            )
        self.model, self.is_batch, self.is_traced = model, is_batch, is_traced
        self.settings = read_options(
            options, is_batch=is_batch, is_traced=is_traced, is_linear=self.linear is not None
        )
        # What is fitted: a linear model's link goes with the loss, which can then be exact.
        self.predictor, self.loss = model, self.settings.loss
        if self.linear is not None:
            self.predictor, self.loss = self.linear.predictor, linked(self.loss, self.linear.link)
        self.shared = read_shared(shared, self.settings, is_traced=is_traced)
        if options.get("x_sigma") is not None and not self.loss.is_least_squares:
            raise ValueError("x_sigma cannot be used with a link. Write the mean as a function.")
        self.is_direct = (
            self.linear is not None
            and self.loss.is_family
            and (isinstance(self.loss, LinearBoxCox) or not isinstance(self.settings.loss, BoxCox))
            and not is_traced
            and not self.shared
            and all(options.get(n) is None for n in ("optimizer", "bounds", "starts", "x_sigma"))
            # The direct solver finds its own start, which is no loss only for least squares.
            and (init is None or self.loss.is_least_squares)
        )
        self.y = _kept(as_array(y.value if isinstance(y, Each) else y, "y", keep_mask=True))
        if not self.y.size:
            raise ValueError(f"y is empty: it has shape {self.y.shape}.")
        if not self.y.ndim:
            self.y = self.y[None]
        if np.iscomplexobj(self.y) and self.settings.loss.requirement:
            raise ValueError(f"y must be {self.settings.loss.requirement}, and so real.")
        if np.iscomplexobj(self.y) and (self.linear or options.get("noise_cov") is not None):
            raise ValueError("y must be real for a linear model, and with noise_cov.")

        # The labels of the observations and of the datasets, where any input has them.
        others = [options.get(name) for name in ("sigma", "weights", "cluster", "x_sigma")]
        self._row_index = first_index([y, x, by, others], len(self.y))
        self.groups = None if by is None else Groups(by, len(self.y), self._row_index)
        self.dataset_index: Any = None
        if self.groups is not None:
            self.dataset_index = self.groups.labels
        elif is_batch:
            self._row_index, self.dataset_index = None, index_of(y)
            if index_of(y) is None:
                self._row_index = first_index([x, others], self.y.shape[-1])
        self._columns = y.columns if is_table(y) and index_of(y) is not None else None

        self.each_values: list[Each] = []
        is_matrix = self.linear is not None and self.linear.takes_matrix
        self.x_readings = list(readings(x, self.read_x, is_matrix=is_matrix))
        self.x_sigma = options.get("x_sigma")
        if self.x_sigma is not None:
            self.x_sigma = read_x_sigma(self.x_sigma, x, self._read_noise)
        self.cluster = self._read_cluster(options.get("cluster"))
        self.noise_cov = self._read_noise_cov(options.get("noise_cov"))
        if index_of(init) is not None and all(isinstance(name, str) for name in init.index):
            init = dict(init.items())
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

    def _read_cluster(self, labels: Any) -> Any:
        if labels is None or isinstance(labels, jax.core.Tracer):
            return labels
        if isinstance(labels, str):
            raise TypeError(f"cluster must be the labels themselves, such as table[{labels!r}].")
        if isinstance(labels, Each):
            return self._read_each(labels, "cluster", lambda own, _: cluster_codes(own))
        return cluster_codes(self._matched(labels, "cluster"))

    def _read_noise_cov(self, matrix: Any) -> Any:
        if matrix is None:
            return None
        if self.groups is not None or (self.linear and not self.loss.is_least_squares):
            raise ValueError("noise_cov cannot be used with by, or with a link.")
        if is_table(matrix) and index_of(matrix) is not None:
            index = self._columns if self.is_batch else self._row_index
            matrix = aligned(aligned(matrix, index, "noise_cov").T, index, "noise_cov")
        matrix = _kept(as_real_array(matrix, "noise_cov"))
        if isinstance(matrix, np.ndarray) and not _is_covariance(matrix.astype(float)):
            raise ValueError("noise_cov must be a finite, symmetric, positive definite matrix.")
        return matrix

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
    if inspect.isclass(model) and issubclass(model, LinearModel | SelfStarting):
        raise TypeError(f"model must be an instance: write {model.__name__}(...).")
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


def _is_covariance(matrix: np.ndarray) -> bool:
    if matrix.ndim != 2 or len(matrix) != matrix.shape[1] or not np.isfinite(matrix).all():
        return False
    try:
        np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return False
    roots = np.sqrt(matrix.diagonal())
    return bool((abs(matrix - matrix.T) <= 1e-6 * roots * roots[:, None]).all())


def _is_dict(node: Any) -> bool:
    return type(node) is dict


def _kept(array: Any) -> Any:
    return (
        array.copy() if isinstance(array, np.ndarray) and array.nbytes <= _COPIED_BYTES else array
    )
