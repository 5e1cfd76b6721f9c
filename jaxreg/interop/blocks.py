"""The columns of a term: which factors lose a level, and the products of what remains."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from scipy import sparse

from jaxreg.interop.factors import Columns, Factor, is_finite
from jaxreg.interop.terms import Term

Scope = tuple[tuple[str, bool], ...]  # factors, each with whether it loses a level


def scopes_of(term: Term, factors: Mapping[str, Factor], spanned: set[Any]) -> list[Scope]:
    """The products that give what `term` adds to `spanned`, and no more. Updates `spanned`."""
    choices = [[(c, True), None] if factors[c].spans_intercept else [(c, False)] for c in term]
    parts = [tuple(filter(None, choice)) for choice in itertools.product(*choices)]
    parts = [part for part in parts if frozenset(part) not in spanned]
    spanned.update(map(frozenset, parts))
    scopes: list[Scope] = []
    for part in sorted(parts, key=len):
        # A product, together with itself times a reduced factor, is itself times the whole factor.
        while smaller := [old for old in scopes if _lacks_one_reduced(old, part)]:
            scopes.remove(smaller[0])
            part = tuple((code, flag and (code, flag) in smaller[0]) for code, flag in part)
        scopes.append(part)
    return scopes


def _lacks_one_reduced(smaller: Scope, scope: Scope) -> bool:
    lacking = (is_reduced for _, is_reduced in set(scope) - set(smaller))
    return len(smaller) + 1 == len(scope) and list(lacking) == [True]


class Block:
    """The row-wise product of some coded factors. As in R, the first varies fastest."""

    def __init__(self, scope: Scope, factors: Mapping[str, Factor]) -> None:
        codings = [factors[code].coding(is_reduced) for code, is_reduced in scope]
        self.parts = [(*part, matrix) for part, (_, matrix) in zip(scope, codings, strict=True)]
        self.names = [":".join(names) for names in _product([names for names, _ in codings])]
        self.is_categorical = any(matrix is not None for _, matrix in codings)

    def fill(self, values: Mapping[str, Columns], out: np.ndarray, is_missing: np.ndarray) -> None:
        """Write the columns into the rows of `out`."""
        options = [
            [(column, None) for column in values[code][is_reduced:]]
            if matrix is None
            else [(values[code][0], weights) for weights in matrix.toarray().T]
            for code, is_reduced, matrix in self.parts
        ]
        missing = np.flatnonzero(is_missing)
        for target, choice in zip(out, _product(options), strict=True):
            first, *others = (c if weights is None else weights[c] for c, weights in choice)
            target[:] = first
            with np.errstate(all="ignore"):
                for other in others:
                    target *= other
            target[missing] = 0
            self._check(target)

    def to_sparse(self, values: Mapping[str, Columns], is_missing: np.ndarray) -> Any:
        matrices = (
            sparse.csr_array(np.stack(values[code][is_reduced:], axis=1, dtype=np.float64))
            if matrix is None
            else matrix[values[code][0]]
            for code, is_reduced, matrix in self.parts
        )
        with np.errstate(all="ignore"):
            result = functools.reduce(_multiply_rows, matrices)
        result.data[np.repeat(is_missing, np.diff(result.indptr))] = 0
        result.eliminate_zeros()
        result.sort_indices()
        self._check(result.data)
        return result

    def _check(self, values: np.ndarray) -> None:
        if len(self.parts) > 1 and not is_finite(values):
            raise ValueError(f"The product {self.names[0]} is not finite. Rescale its factors.")


def _product(options: list[Any]) -> Iterator[tuple[Any, ...]]:
    return (choice[::-1] for choice in itertools.product(*reversed(options)))


def _multiply_rows(left: Any, right: Any) -> Any:
    """Each entry of a row of `left` times each entry of that row of `right`."""
    length, width = left.shape
    pairs = right[np.repeat(np.arange(length), np.diff(left.indptr))]
    counts = np.diff(pairs.indptr)
    data = pairs.data * np.repeat(left.data, counts)
    indices = pairs.indices * width + np.repeat(left.indices, counts)
    shape = (length, width * right.shape[1])
    return sparse.csr_array((data, indices, pairs.indptr[left.indptr]), shape=shape)
