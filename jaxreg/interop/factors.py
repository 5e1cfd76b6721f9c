"""One factor of a formula, as columns of numbers or as codes of levels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from formulaic import FactorValues
from formulaic.transforms.contrasts import Contrasts, CustomContrasts, TreatmentContrasts
from scipy import sparse

from jaxreg.interop.expressions import Categories, Expression
from jaxreg.interop.table import as_series
from jaxreg.interop.terms import MAX_COEFFICIENTS, too_many

Data = Mapping[str, Any]
Columns = list[np.ndarray]  # of a categorical factor: one, of codes


class NotFinite(ValueError):
    rows: np.ndarray


def is_finite(column: np.ndarray) -> bool:
    with np.errstate(all="ignore"):  # the sum is the quicker test, but may overflow
        if column.dtype.kind != "f" or np.isfinite(column.sum()):
            return True
    return bool(np.isfinite(column).all())


class Factor(Expression):
    """An expression, and what the fitted rows showed about its values.

    Columns span all the table's rows. Those not asked for hold anything, which spares a plain
    column a copy.
    """

    levels: list[Any] | None = None
    fields: tuple[Any, ...] = ()  # of a factor with several numeric columns
    contrasts: Any = None
    spans_intercept = False
    is_rowwise = True

    def learn(self, data: Data, is_fitted: np.ndarray) -> Columns:
        columns = self.compute(data, is_fitted, is_first=True)
        if not self.is_column and len(rows := np.flatnonzero(is_fitted)) > 3:
            # x - x.mean() and the like would mean something else on other rows.
            self.is_rowwise = all(
                self._repeats(data, columns, few) for few in (rows[:2], rows[-2:])
            )
        return columns

    def _repeats(self, data: Data, columns: Columns, rows: np.ndarray) -> bool:
        """Whether some rows get the same values when they are on their own."""
        try:
            again = self._convert(self.evaluate(data, rows), len(rows), is_strict=True)
        except (ValueError, TypeError):
            return False
        before = np.array([column[rows] for column in columns])
        return bool(np.abs(before - again).max() <= 1e-6 * np.abs(before).max() + 1e-12)

    def compute(self, data: Data, is_used: np.ndarray, *, is_first: bool = False) -> Columns:
        """The columns, right in the rows `is_used`, or an error."""
        if not self.is_rowwise:
            raise ValueError(
                f"The term {self.label} depends on other rows than its own, so it cannot be "
                "computed for new data. Use center(), scale() or a column made beforehand."
            )
        rows: Any = slice(None) if is_used.all() else is_used
        for name in self.variables:
            if data[name].dtype.kind == "f":
                self._require_finite(np.asarray(data[name]), is_used, f"{name!r} is infinite")
        if self._is_plain(data):
            return [data[self.variables[0]].to_numpy()]
        value = self.evaluate(data, rows)
        parts = self._convert(value, int(is_used.sum()), is_strict=True, is_first=is_first)
        columns = parts
        if rows is is_used:
            columns = [np.zeros(len(is_used), part.dtype) for part in parts]
            for whole, part in zip(columns, parts, strict=True):
                whole[rows] = part
        for whole in columns:
            self._require_finite(whole, is_used, "its value is not finite")
        return columns

    def extend(self, data: Data, columns: Columns, is_extra: np.ndarray) -> np.ndarray:
        """Fill in rows that were not fitted, and return those where that cannot be done."""
        if not (self.is_rowwise and is_extra.any()):
            return is_extra
        if self._is_plain(data):
            return is_extra & ~np.isfinite(columns[0])
        rows, is_lost = np.flatnonzero(is_extra), is_extra.copy()
        try:
            value = self.evaluate(data, rows, is_strict=False)
            parts = self._convert(value, len(rows), is_strict=False)
        except (ValueError, TypeError):
            return is_lost
        is_lost[rows] = ~np.isfinite(parts).all(0) if self.levels is None else parts[0] < 0
        for column, part in zip(columns, parts, strict=True):
            column[rows] = part if self.levels is None else np.maximum(part, 0)
        return is_lost

    def blank(self, length: int) -> Columns:
        """Columns for rows that are all missing."""
        return [np.zeros(length, int)] if self.levels else [np.zeros(length)] * self.width

    def _is_plain(self, data: Data) -> bool:
        """Whether this is a column of numbers, which can be used where it lies."""
        if not self.is_column or self.levels or self.fields:
            return False
        column = data[self.variables[0]]
        return column.ndim == 1 and column.dtype.kind in "iuf"

    def _require_finite(self, values: np.ndarray, is_used: np.ndarray, cause: str) -> None:
        if not is_finite(values):
            rows = np.flatnonzero(is_used & ~np.isfinite(values).reshape(len(values), -1).all(1))
            if len(rows):
                error = NotFinite(
                    f"The term {self.label} cannot be used: {cause} in {len(rows)} of the rows, "
                    f"first at position {rows[0]}. Remove those rows, or change the term."
                )
                error.rows = rows
                raise error

    def _convert(self, value: Any, count: int, *, is_strict: bool, is_first: bool = False) -> Any:
        """The columns of an expression's value. The first call decides what kind they are."""
        marked = value if isinstance(value, Categories) else None
        fields, parts = _split(marked.values if marked else value, count)
        if any(np.shape(part) != (count,) for part in parts):
            raise ValueError(f"The term {self.label} must give one value for each row.")
        series = [as_series(part) for part in parts]
        if is_first:
            self.fields = fields
            if not fields and (marked or series[0].dtype.kind == "O"):
                return [self._learn_levels(marked or Categories(None), series[0])]
        if fields != self.fields:
            raise ValueError(f"The term {self.label} gives other columns than it did in the fit.")
        if self.levels is not None:
            codes, found = pd.factorize(series[0])
            return [self._codes(codes, found, is_strict)]
        for part in series:
            if part.dtype.kind not in "biuf":
                raise self._not_numbers(part.dtype.kind in "mM", part.dtype)
        columns = [part.to_numpy(np.float64, na_value=np.nan, copy=True) for part in series]
        if is_first and len(columns) > 1 and isinstance(value, FactorValues):
            # A whole spline basis adds up to 1, which formulaic overlooks for cr() and cc().
            self.spans_intercept = np.allclose(sum(columns), 1, rtol=1e-10, atol=0)
        return columns

    def _not_numbers(self, is_time: bool, content: Any) -> TypeError:
        return TypeError(
            f"The term {self.label} holds dates or times. Convert them to numbers, such as the "
            "days since an origin: (t - origin) / np.timedelta64(1, 'D'). C(t) makes categories."
            if is_time
            else f"The term {self.label} holds values of type {content}, which it cannot use. "
            "Give it real numbers or labels, not a mixture, and the same kind in new data."
        )

    def _learn_levels(self, marked: Categories, series: pd.Series) -> np.ndarray:
        content = pd.api.types.infer_dtype(series)
        is_label = content in ("string", "categorical", "bytes", "interval")
        if content.startswith("mixed") or not (is_label or marked.values is not None):
            raise self._not_numbers(content.startswith(("time", "date", "period")), content)
        codes, found = pd.factorize(series)
        if len(found) > MAX_COEFFICIENTS:
            raise too_many(f"{self.label}, with {len(found):,} levels,")
        present = set(found.tolist())
        order = series.cat.categories if content == "categorical" else sorted(present)
        order = order if marked.levels is None else marked.levels
        levels = [level for level in pd.Index(order).unique().tolist() if level in present]
        # Integers turn into floats when one is missing, which must not rename them.
        is_whole = all(isinstance(level, float) and level.is_integer() for level in levels)
        self.levels = [int(level) for level in levels] if is_whole else levels
        contrasts = TreatmentContrasts if marked.contrasts is None else marked.contrasts
        contrasts = contrasts() if isinstance(contrasts, type) else contrasts
        is_known = isinstance(contrasts, Contrasts)
        self.contrasts = contrasts if is_known else CustomContrasts(contrasts)
        self.spans_intercept = True
        return self._codes(codes, found, is_strict=True)

    def _codes(self, codes: np.ndarray, found: Any, is_strict: bool) -> np.ndarray:
        places = {level: place for place, level in enumerate(self.levels or ())}
        labels = [*found.tolist(), None]  # the code of a null is -1
        result = np.array([places.get(label, -1) for label in labels])[codes]
        if is_strict and (result < 0).any():
            known = ", ".join(map(repr, list(places)[:10])) + ", ..." * (len(places) > 10)
            raise ValueError(
                f"{self.label} has the level {labels[codes[result.argmin()]]!r}, which is not "
                f"among those of the fit: {known}."
            )
        return result

    @property
    def width(self) -> int:
        return len(self.levels or self.fields) or 1

    def coding(self, is_reduced: bool) -> tuple[list[str], Any]:
        """The names of the coded columns, and for levels the matrix with a row for each."""
        if self.levels is None:
            names = [f"{self.label}[{field}]" for field in self.fields] or [self.label]
            return names[is_reduced:], None
        if not is_reduced:
            names = [f"{self.label}[{level}]" for level in self.levels]
            return names, sparse.eye_array(self.width, format="csr")
        if self.width == 1:
            raise ValueError(
                f"{self.label} has only the level {self.levels[0]!r} in the rows that are fitted, "
                "so it has no effect to estimate. Remove it from the formula."
            )
        try:
            matrix = sparse.csr_array(self.contrasts.get_coding_matrix(self.levels, sparse=True))
            fields = self.contrasts.get_coding_column_names(self.levels)
            if matrix.shape[0] != self.width:
                raise ValueError(f"they need a row for each of its {self.width} levels.")
        except ValueError as error:
            raise ValueError(f"The contrasts of {self.label} do not fit: {error}") from error
        pattern = self.contrasts.get_factor_format(self.levels)
        names = [pattern.format(name=self.label, field=field) for field in fields]
        return names, matrix.astype(np.float64)


def _split(value: Any, count: int) -> tuple[tuple[Any, ...], list[Any]]:
    """The fields and columns of whatever an expression returned. One plain column has no field."""
    names = None
    if isinstance(value, FactorValues):
        names, value = value.__formulaic_metadata__.column_names, value.__wrapped__
    if isinstance(value, Mapping | pd.DataFrame):
        return tuple(value), [value[key] for key in value]
    if np.ndim(value) == 2:
        return tuple(names or range(np.shape(value)[1])), list(np.asarray(value).T)
    return (), [np.full(count, value) if np.ndim(value) == 0 else value]
