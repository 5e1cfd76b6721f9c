"""From a formula and a table to a design matrix, and to the same design for new tables.

formulaic reads the text and supplies the transforms and contrasts. The matrix is put together
here, because every row must stay in place while only the fitted ones teach the transforms.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

from jaxreg.interop.blocks import Block, scopes_of
from jaxreg.interop.factors import Columns, Data, Factor, is_finite
from jaxreg.interop.table import Table
from jaxreg.interop.terms import (
    MAX_COEFFICIENTS,
    Term,
    expand,
    is_offset,
    label_of,
    parse,
    too_many,
)

# Columns of categorical terms are sparse when they exceed both of these.
_DENSE_COLUMNS = 32
_DENSE_ENTRIES = 2**20


class Encoded(NamedTuple):
    """A design without its intercept. It has a row for each of the table's, missing or not."""

    dense: np.ndarray
    sparse: scipy.sparse.csr_array | None
    offset: np.ndarray | None
    is_missing: np.ndarray


class Formula:
    """A formula's right side, with the levels and transforms that `learn` found.

    `names` has every coefficient. `terms` gives each term's factors and its places in `names`.
    The sparse columns belong at `sparse_positions`, the dense ones at the other places after
    the intercept.
    """

    def __init__(self, text: str, terms: list[Term], factors: dict[str, Factor], rows: int) -> None:
        self.text = text
        self.has_intercept = () in terms
        self.terms: dict[str, tuple[frozenset[str], tuple[int, ...]]] = {}
        self._factors = factors
        self._blocks: list[Block] = []
        names = ["Intercept"] * self.has_intercept
        spanned: set[Any] = {frozenset()} if self.has_intercept else set()
        categorical: list[int] = []
        for term in terms:
            if not term or is_offset(term[0]):
                continue
            label, start = label_of(*term), len(names)
            if math.prod(factors[code].width for code in term) > MAX_COEFFICIENTS:
                raise too_many(label)
            for scope in scopes_of(term, factors, spanned):
                self._blocks.append(block := Block(scope, factors))
                if block.is_categorical:
                    categorical += range(len(names), len(names) + len(block.names))
                names += block.names
            if len(names) > MAX_COEFFICIENTS:
                raise too_many(label)
            if label in self.terms:
                raise ValueError(f"Two terms would be named {label!r}. Rename a column.")
            self.terms[label] = (frozenset(map(label_of, term)), tuple(range(start, len(names))))
        if not names:
            raise ValueError(f"The formula {text!r} has no coefficient to estimate.")
        name, count = Counter(names).most_common(1)[0]
        if count > 1:
            raise ValueError(f"Two coefficients would be named {name!r}. Rename a column or level.")
        self.names = tuple(names)
        is_large = len(categorical) > _DENSE_COLUMNS and rows * len(categorical) > _DENSE_ENTRIES
        self.sparse_positions = tuple(categorical) if is_large else ()

    def encode(self, table: Table) -> Encoded:
        """The design for new data. Every variable that had a value per row must be a column."""
        data = _read(self._factors.values(), table, {})
        is_missing = _nulls(data, table.length)
        if is_missing.all():  # transforms need a row, and a column of nulls has no type
            values = {code: factor.blank(table.length) for code, factor in self._factors.items()}
        else:
            values = {c: factor.compute(data, ~is_missing) for c, factor in self._factors.items()}
        return self._assemble(values, is_missing)

    def _assemble(self, values: Mapping[str, Columns], is_missing: np.ndarray) -> Encoded:
        width = len(self.names) - self.has_intercept - len(self.sparse_positions)
        columns, start, parts = np.empty((width, len(is_missing))), 0, []
        for block in self._blocks:
            if block.is_categorical and self.sparse_positions:
                parts.append(block.to_sparse(values, is_missing))
            else:
                block.fill(values, columns[start : start + len(block.names)], is_missing)
                start += len(block.names)
        offsets = [np.where(is_missing, 0, values[code][0]) for code in values if is_offset(code)]
        sparse = scipy.sparse.hstack(parts, format="csr") if parts else None
        return Encoded(columns.T, sparse, np.sum(offsets, axis=0) if offsets else None, is_missing)


def learn(
    text: str,
    table: Table,
    context: Mapping[str, Any],
    is_wanted: np.ndarray | None,
    *,
    allows_two_levels: bool,
) -> tuple[Formula, np.ndarray, Encoded]:
    """The formula, the response with NaN where it is missing, and the design.

    Levels and transforms are learnt from the rows that are wanted and complete. Other rows are
    encoded where they can be, and marked as missing where not.
    """
    left, right = parse(text)
    response = Factor(left, table, context)
    removed: list[Term] = []
    terms = expand(right, [name for name in table.keys if name not in response.variables], removed)
    for code in (code for term in removed for code in term):
        Factor(code, table, context)  # a misspelt name would otherwise remove nothing, silently
    codes = dict.fromkeys(code for term in terms for code in term)
    factors = {code: Factor(code, table, context) for code in codes}

    data, observed = _read(factors.values(), table, context), _read([response], table, context)
    is_missing, is_unobserved = _nulls(data, table.length), _nulls(observed, table.length)
    is_fitted = ~(is_missing | is_unobserved)
    if is_wanted is not None:
        is_fitted &= is_wanted
    if not is_fitted.any():
        empty = [name for name, c in (observed | data).items() if len(c) and np.all(pd.isna(c))]
        cause = f"{empty[0]!r} is missing throughout" if empty else "none is complete and in use"
        raise ValueError(f"The table has no row to fit: {cause}.")

    y = _learn_response(response, observed, is_fitted, is_unobserved, allows_two_levels)
    values = {code: factor.learn(data, is_fitted) for code, factor in factors.items()}
    for code, factor in factors.items():
        if is_offset(code) and (factor.levels or factor.width > 1):
            raise TypeError(f"{factor.label} must be one column of numbers.")
    formula = Formula(text, terms, factors, table.length)
    is_extra = ~(is_fitted | is_missing)
    if is_extra.any():
        for code, factor in factors.items():
            is_missing |= factor.extend(data, values[code], is_extra)
    return formula, y, formula._assemble(values, is_missing)


def _learn_response(
    factor: Factor, data: Data, is_fitted: np.ndarray, is_null: np.ndarray, allows_two_levels: bool
) -> np.ndarray:
    columns = factor.learn(data, is_fitted)
    if len(columns) > 1:
        raise ValueError(
            f"The response {factor.label} has several columns, but must have one. For binomial "
            "counts give a proportion, with the trials as weights=."
        )
    if factor.levels and not (allows_two_levels and factor.width == 2):
        raise ValueError(
            f"The response {factor.label} is categorical, with {factor.width} level(s). It must "
            "hold numbers or booleans, or have two levels and go with loss=Binomial()."
        )
    is_lost = factor.extend(data, columns, ~(is_fitted | is_null))
    return np.where(is_null | is_lost, np.nan, columns[0].astype(np.float64, copy=False))


def _read(factors: Iterable[Factor], table: Table, context: Mapping[str, Any]) -> dict[str, Any]:
    """The variables of some factors, from the table or else from the caller."""
    data = {}
    for name in dict.fromkeys(name for factor in factors for name in factor.variables):
        if name in table.keys or name not in context:
            data[name] = table.series(name, "The formula")
        else:
            data[name] = table.adopt(context[name], name)
    return data


def _nulls(data: Data, length: int) -> np.ndarray:
    is_null = np.zeros(length, bool)
    for column in data.values():
        if column.dtype.kind != "f" or not is_finite(np.asarray(column)):
            flags = np.asarray(pd.isna(column))
            is_null |= flags if flags.ndim == 1 else flags.any(axis=1)
    return is_null
