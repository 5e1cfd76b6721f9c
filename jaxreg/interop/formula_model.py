"""A formula as a linear model, whose x is its encoded design."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxreg.core.linear import Columns, LinearModel
from jaxreg.interop.formula import Encoded, Formula
from jaxreg.interop.table import Table
from jaxreg.models.linear import combination


class _Rows(NamedTuple):
    """Arrays with a row for each observation, so that they divide into groups as any x does."""

    offset: Any  # NaN marks a missing row
    dense: Any
    places: Any  # of each row's entries among the sparse columns
    values: Any


class FormulaModel(LinearModel):
    drops_collinear = True

    def __init__(self, formula: Formula, link: str | None, has_offset: bool) -> None:
        self.formula, self.link, self._has_offset = formula, link, has_offset
        self.intercept, self.terms = formula.has_intercept, formula.terms
        self.__name__ = formula.text
        self._sparse_names = [formula.names[j] for j in formula.sparse_positions]
        others = np.delete(np.arange(len(formula.names)), formula.sparse_positions)
        self._dense_names = [formula.names[j] for j in others[formula.has_intercept :]]

    def __call__(self, params: Any, x: Any) -> Any:
        return self.predictor(params, x)

    @property
    def signature(self) -> Hashable:
        return len(self.formula.names), self.intercept, self.formula.sparse_positions

    def zeros(self, x_shapes: list[tuple[int, ...]]) -> dict[str, Any]:
        return dict.fromkeys(self.formula.names, 0.0)

    def encode(self, x: Any) -> Any:
        return self.as_x(self.formula.encode(Table(x)))

    def as_x(self, encoded: Encoded) -> _Rows:
        offset = np.where(
            encoded.is_missing, np.nan, 0.0 if encoded.offset is None else encoded.offset
        )
        places = values = None
        if (sparse := encoded.sparse) is not None:
            counts = np.diff(sparse.indptr)
            is_entry = np.arange(counts.max(initial=1)) < counts[:, None]
            places, values = np.zeros((2, *is_entry.shape))
            places[is_entry], values[is_entry] = sparse.indices, sparse.data
        return _Rows(offset, encoded.dense if self._dense_names else None, places, values)

    def predictor(self, params: Any, x: _Rows) -> Any:
        value = x.offset + params["Intercept"] if self.intercept else x.offset
        if self._dense_names:
            value += combination(x.dense, [params[name] for name in self._dense_names])
        if self._sparse_names:
            coefficients = jnp.stack([params[name] for name in self._sparse_names])
            value += (x.values * coefficients[x.places.astype(int)]).sum(-1)
        return value

    def columns(self, x: list[np.ndarray]) -> Columns:
        offset, sparse = x[0], None
        dense = x[1] if self._dense_names else np.empty((len(offset), 0))
        if self._sparse_names:
            places, values = x[-2:]
            starts = np.arange(len(offset) + 1) * places.shape[1]
            entries = values.ravel(), places.ravel().astype(int), starts
            sparse = scipy.sparse.csr_array(entries, (len(offset), len(self._sparse_names)))
        positions = self.formula.sparse_positions
        return Columns(dense, sparse, positions, offset if self._has_offset else None)
