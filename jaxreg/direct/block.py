"""Some rows of a design, few enough to stay in cache, and their products."""

from typing import Any, NamedTuple

import numpy as np

# BLAS starts threads for a larger product. They gain little on a narrow matrix, and on a busy
# machine they cost several times the work, so the threads here are over blocks instead.
MOST_VALUES = 450_000
_SLICES = 128


class Places(NamedTuple):
    """Where the kinds of column lie among the parameters."""

    intercept: float  # the first column's constant value, or 0 if there is no such column
    dense: Any
    sparse: np.ndarray
    size: int


class Block(NamedTuple):
    places: Places
    dense: np.ndarray
    sparse: Any

    def times(self, coefficients: np.ndarray) -> np.ndarray:
        values = self.dense @ coefficients[self.places.dense]
        if self.places.intercept:
            values += self.places.intercept * coefficients[0]
        if self.sparse is not None:
            values += self.sparse @ coefficients[self.places.sparse]
        return values

    def transposed(self, values: np.ndarray) -> np.ndarray:
        sums = np.empty((self.places.size, *values.shape[1:]))
        sums[self.places.dense] = _inner(self.dense, values)
        if self.places.intercept:
            sums[0] = self.places.intercept * values.sum(0)
        if self.sparse is not None:
            sums[self.places.sparse] = self.sparse.T @ values
        return sums

    def gram(self, weights: np.ndarray | None) -> np.ndarray:
        intercept, dense, sparse, size = self.places
        roots = None if weights is None else np.sqrt(weights)
        weighted = self.dense if roots is None else np.einsum("ij,i->ij", self.dense, roots)
        if isinstance(dense, slice):
            return _gram(weighted)
        gram = np.empty((size, size))
        gram[dense[:, None], dense] = _gram(weighted)
        weights = np.ones(len(weighted)) if weights is None else weights
        if self.sparse is not None:
            thin = self.sparse.copy()
            thin.data *= np.repeat(weights, np.diff(thin.indptr))
            gram[sparse[:, None], sparse] = (thin.T @ self.sparse).toarray()
            gram[sparse[:, None], dense] = gram[dense, sparse[:, None]] = thin.T @ self.dense
        if intercept:
            gram[0] = gram[:, 0] = intercept * self.transposed(weights)
        return gram

    def merged(self) -> "Block":
        """As one dense matrix, which needs the fewest calls."""
        intercept, dense, sparse, size = self.places
        whole = np.full((len(self.dense), size), intercept, order="F")
        whole[:, dense] = self.dense
        if self.sparse is not None:
            whole[:, sparse] = self.sparse.toarray()
        return Block(Places(0.0, slice(None), sparse[:0], size), whole, None)


def _inner(matrix: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`matrix.T @ values`, in slices, since NumPy holds Python's lock if the result is small."""
    rows, width = matrix.shape
    if rows % _SLICES or rows < _SLICES**2 / 8 or values.size > 4 * rows:
        return matrix.T @ values
    stack = matrix.reshape(_SLICES, rows // _SLICES, width)
    sums = (stack.mT @ values.reshape(*stack.shape[:2], -1)).sum(0)
    return sums.reshape(width, *values.shape[1:])


def _gram(matrix: np.ndarray) -> np.ndarray:
    rows, width = matrix.shape
    step = MOST_VALUES // (width + 1) ** 2 // 16 * 16
    if not 0 < step < rows:
        return matrix.T @ matrix
    stack, rest = matrix[: rows // step * step], matrix[rows // step * step :]
    stack = stack.reshape(rows // step, step, width)
    return (stack.mT @ stack).sum(0) + rest.T @ rest
