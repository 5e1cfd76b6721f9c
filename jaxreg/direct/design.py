"""A design matrix as its products, taken a block of rows at a time."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxreg.core.compensated import Pair, exact_matmul
from jaxreg.core.linear import Columns
from jaxreg.core.threads import sum_in_threads
from jaxreg.direct.block import MOST_VALUES, Block, Places

_MERGED_VALUES = 2**18
_PART_VALUES = 2**21
_MOST_EXACT_PRODUCTS = 2**21


class Design:
    """Some `rows` of `columns`, after a constant column of value `intercept` unless that is 0.

    Dense columns of awkward origin or size are shifted and scaled, exactly. Every product is in
    those coordinates, and `to_user` leads back.
    """

    def __init__(
        self,
        columns: Columns,
        intercept: float,
        rows: np.ndarray | None,
        *,
        may_shift: bool,
        eps: float,
    ) -> None:
        self._columns, self._intercept, self._rows = columns, float(intercept), rows
        self.eps = eps  # how finely the columns were stored
        self._at_sparse = np.array(columns.sparse_positions, int)
        self.size = bool(intercept) + columns.dense.shape[1] + len(self._at_sparse)
        self._at_dense = np.delete(np.arange(self.size), self._at_sparse)[bool(intercept) :]
        self._places = Places(self._intercept, self._at_dense, self._at_sparse, self.size)
        some = columns.dense[self._picked(slice(None, None, max(1, len(self) // 256)))]
        low, high = some.min(0, initial=np.inf), some.max(0, initial=-np.inf)
        self._shift = np.where(may_shift & bool(len(self)) & (high - low < 0.03 * abs(low)), low, 0)
        exponents = np.frexp(np.maximum(abs(low), abs(high)))[1]
        self._scale = np.ldexp(1.0, np.where(abs(exponents) > 200, -exponents, 0))
        self._is_moved = bool(self._shift.any() or (self._scale != 1).any())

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
        for cached in ("_sparse", "_sparse_blocks", "_whole"):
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

    @property
    def block_rows(self) -> int:
        if self._whole is not None:
            return max(len(self), 1)
        return 2 ** min((MOST_VALUES // max(len(self._at_dense), 1)).bit_length() - 1, 16)

    def sum(self, function: Callable[[slice, Block], Any]) -> Any:
        """The sum over blocks of `function(rows, block)`."""
        if self._whole is not None:
            return function(slice(0, len(self)), self._whole)
        step, sparse = self.block_rows, self._sparse_blocks

        def of(i: int) -> Any:
            at = slice(i * step, (i + 1) * step)
            return function(at, Block(self._places, self._dense(at), sparse[i]))

        return sum_in_threads(of, len(sparse))

    def times(self, coefficients: np.ndarray) -> np.ndarray:
        if self._whole is not None:
            return self._whole.times(coefficients)
        values = np.empty((len(self), *coefficients.shape[1:]))

        def fill(at: slice, block: Block) -> int:
            values[at] = block.times(coefficients)
            return 0

        self.sum(fill)
        return values

    def transposed(self, values: np.ndarray) -> np.ndarray:
        return self.sum(lambda at, block: block.transposed(values[at]))

    def gram(self, weights: np.ndarray | None) -> np.ndarray:
        return self.sum(lambda at, block: block.gram(None if weights is None else weights[at]))

    def in_parts(self) -> Iterator[tuple[slice, "Design"]]:
        """Parts that are small enough to multiply by a square matrix."""
        step = max(1, _PART_VALUES // self.size)
        for first in range(0, len(self), step):
            at = slice(first, min(first + step, len(self)))
            yield at, self if step >= len(self) else self.take(at)

    def can_be_exact(self, columns: int) -> bool:
        """Whether products with so many columns are cheap enough in twice the precision."""
        return self._whole is not None and self._whole.dense.size * columns <= _MOST_EXACT_PRODUCTS

    def exact_times(self, coefficients: np.ndarray) -> Pair:
        assert self._whole is not None
        high, low = exact_matmul(self._whole.dense, coefficients)
        return high, low + self._remainder() @ coefficients[self._at_dense]

    def exact_transposed(self, high: np.ndarray, low: np.ndarray) -> np.ndarray:
        assert self._whole is not None
        sums, rest = exact_matmul(self._whole.dense.T, high)
        rest[self._at_dense] += self._remainder().T @ high
        return sums + (rest + self._whole.transposed(low))

    def _remainder(self) -> np.ndarray:
        if self._columns.remainder is None:
            return np.zeros((len(self), len(self._at_dense)))
        return self._columns.remainder()[self._picked(slice(None))] * self._scale

    @functools.cached_property
    def _whole(self) -> Block | None:
        """All the rows, where they are few."""
        if len(self) * self.size > _MERGED_VALUES:
            return None
        return Block(self._places, self._dense(slice(None)), self._sparse).merged()

    @functools.cached_property
    def _sparse(self) -> Any:
        sparse = self._columns.sparse
        return sparse if sparse is None or self._rows is None else sparse[self._rows]

    @functools.cached_property
    def _sparse_blocks(self) -> list[Any]:
        step, sparse = self.block_rows, self._sparse
        return [None if sparse is None else sparse[i : i + step] for i in range(0, len(self), step)]

    def _dense(self, at: slice) -> np.ndarray:
        block = self._columns.dense[self._picked(at)]
        return (block - self._shift) * self._scale if self._is_moved else block

    def _picked(self, at: slice) -> Any:
        return at if self._rows is None else self._rows[at]

    def _placed(self, default: float, dense: np.ndarray) -> np.ndarray:
        values = np.full(self.size, float(default))
        values[self._at_dense] = dense
        return values
