"""A design matrix as its products, taken a block of rows at a time."""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxreg.core.compensated import Pair, exact_matmul
from jaxreg.core.linear import Columns

_BLOCK_VALUES = 2**19
_MOST_EXACT_PRODUCTS = 2**21


class Design:
    """Some `rows` of `columns`, after a constant column of value `intercept` unless that is 0.

    Dense columns of awkward origin or size are shifted and scaled, exactly. Every product is in
    those coordinates, and `to_user` leads back.
    """

    def __init__(
        self, columns: Columns, intercept: float, rows: np.ndarray | None, *, may_shift: bool
    ) -> None:
        self._columns, self._intercept, self._rows = columns, float(intercept), rows
        self._at_sparse = np.array(columns.sparse_positions, int)
        self.size = bool(intercept) + columns.dense.shape[1] + len(self._at_sparse)
        self._at_dense = np.delete(np.arange(self.size), self._at_sparse)[bool(intercept) :]
        some = columns.dense[self._picked(slice(None, None, max(1, len(self) // 256)))]
        low, high = some.min(0, initial=np.inf), some.max(0, initial=-np.inf)
        self._shift = np.where(may_shift & bool(len(self)) & (high - low < 0.03 * abs(low)), low, 0)
        exponents = np.frexp(np.maximum(abs(low), abs(high)))[1]
        self._scale = np.ldexp(1.0, np.where(abs(exponents) > 200, -exponents, 0))

    def __len__(self) -> int:
        return len(self._columns.dense if self._rows is None else self._rows)

    def take(self, rows: Any) -> "Design":
        """Some of these rows, in the same coordinates."""
        own = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        return self._with(self._columns, own if self._rows is None else self._rows[own])

    def everywhere(self) -> "Design":
        return self._with(self._columns, None)

    def stored(self) -> "Design":
        """With its rows copied out, for many products."""
        dense = self._columns.dense[self._picked(slice(None))]
        return self._with(Columns(dense, self._sparse), None)

    def _with(self, columns: Columns, rows: np.ndarray | None) -> "Design":
        other = copy.copy(self)
        other._columns, other._rows = columns, rows
        for cached in ("_sparse", "_whole"):
            vars(other).pop(cached, None)
        return other

    @property
    def origins(self) -> np.ndarray:
        """What was taken from each column."""
        return self._placed(0, self._shift * self._scale)

    def to_user(self, coefficients: np.ndarray) -> np.ndarray:
        """Coefficients, on the first axis, for the columns as the user gave them."""
        user = (coefficients.T * self._placed(1, self._scale)).T
        if self._shift.any():
            user[0] -= self._shift @ user[self._at_dense] / self._intercept
        return user

    def from_user(self, user: np.ndarray) -> np.ndarray:
        coefficients = (user.T / self._placed(1, self._scale)).T
        if self._shift.any():
            coefficients[0] += self._shift @ user[self._at_dense] / self._intercept
        return coefficients

    def times(self, coefficients: np.ndarray) -> np.ndarray:
        if self._whole is not None:
            return self._whole @ coefficients
        values = np.empty((len(self), *coefficients.shape[1:]))
        for at, block in self._blocks(may_be_large=True):
            np.matmul(block, coefficients[self._at_dense], out=values[at])
        if self._intercept:
            values += self._intercept * coefficients[0]
        if self._sparse is not None:
            values += self._sparse @ coefficients[self._at_sparse]
        return values

    def transposed(self, values: np.ndarray) -> np.ndarray:
        if self._whole is not None:
            return self._whole.T @ values
        sums = np.zeros((self.size, *values.shape[1:]))
        sums[self._at_dense] = sum(b.T @ values[at] for at, b in self._blocks(may_be_large=True))
        if self._intercept:
            sums[0] = self._intercept * values.sum(0)
        if self._sparse is not None:
            sums[self._at_sparse] = self._sparse.T @ values
        return sums

    def gram(self, weights: np.ndarray | None) -> np.ndarray:
        roots = np.ones(len(self)) if weights is None else np.sqrt(weights)
        if self._whole is not None:
            weighted = self._whole * roots[:, None]
            return weighted.T @ weighted
        gram, dense, sparse = np.zeros((self.size, self.size)), self._at_dense, self._at_sparse
        thin = self._sparse
        if thin is not None:
            thin = thin.copy()
            thin.data *= np.repeat(roots, np.diff(thin.indptr))
            gram[np.ix_(sparse, sparse)] = (thin.T @ thin).toarray()
        sums, mixed = np.zeros(self.size), np.zeros((len(sparse), len(dense)))
        for at, block in self._blocks(may_be_large=False):
            weighted = block if weights is None else block * roots[at, None]
            gram[np.ix_(dense, dense)] += weighted.T @ weighted
            sums[dense] += roots[at] @ weighted
            if thin is not None:
                mixed += thin[at].T @ weighted
        if thin is not None:
            gram[np.ix_(sparse, dense)], gram[np.ix_(dense, sparse)] = mixed, mixed.T
            sums[sparse] = thin.T @ roots
        if self._intercept:
            sums[0] = self._intercept * (roots @ roots)
            gram[0] = gram[:, 0] = self._intercept * sums
        return gram

    def in_blocks(self) -> Iterator[tuple[slice, "Design"]]:
        """Parts that are small enough to multiply by a square matrix."""
        step = max(1, 4 * _BLOCK_VALUES // self.size)
        for first in range(0, len(self), step):
            at = slice(first, min(first + step, len(self)))
            yield at, self if step >= len(self) else self.take(at)

    def can_be_exact(self, columns: int) -> bool:
        """Whether products with so many columns are cheap enough in twice the precision."""
        return self._whole is not None and self._whole.size * columns <= _MOST_EXACT_PRODUCTS

    def exact_times(self, coefficients: np.ndarray) -> Pair:
        assert self._whole is not None
        high, low = exact_matmul(self._whole, coefficients)
        return high, low + self._remainder() @ coefficients[self._at_dense]

    def exact_transposed(self, high: np.ndarray, low: np.ndarray) -> np.ndarray:
        assert self._whole is not None
        sums, rest = exact_matmul(self._whole.T, high)
        rest[self._at_dense] += self._remainder().T @ high
        return sums + (rest + self._whole.T @ low)

    def _remainder(self) -> np.ndarray:
        if self._columns.remainder is None:
            return np.zeros((len(self), len(self._at_dense)))
        return self._columns.remainder()[self._picked(slice(None))] * self._scale

    @functools.cached_property
    def _whole(self) -> np.ndarray | None:
        """The matrix itself, where it is small."""
        if len(self) * self.size > _BLOCK_VALUES:
            return None
        whole = np.full((len(self), self.size), self._intercept, order="F")
        whole[:, self._at_dense] = self._block(slice(None))
        if self._sparse is not None:
            whole[:, self._at_sparse] = self._sparse.toarray()
        return whole

    @functools.cached_property
    def _sparse(self) -> Any:
        sparse = self._columns.sparse
        return sparse if sparse is None or self._rows is None else sparse[self._rows]

    def _blocks(self, *, may_be_large: bool) -> Iterator[tuple[slice, np.ndarray]]:
        step = _BLOCK_VALUES // max(len(self._at_dense), 1)
        if may_be_large and self._rows is None and not self._is_moved:
            step = len(self)  # nothing is copied
        for first in range(0, len(self), step):
            yield slice(first, first + step), self._block(slice(first, first + step))

    def _block(self, at: slice) -> np.ndarray:
        block = self._columns.dense[self._picked(at)]
        return (block - self._shift) * self._scale if self._is_moved else block

    @property
    def _is_moved(self) -> bool:
        return bool(self._shift.any() or (self._scale != 1).any())

    def _picked(self, at: slice) -> Any:
        return at if self._rows is None else self._rows[at]

    def _placed(self, default: float, dense: np.ndarray) -> np.ndarray:
        values = np.full(self.size, float(default))
        values[self._at_dense] = dense
        return values
