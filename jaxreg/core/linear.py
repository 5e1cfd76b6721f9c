"""What a model provides when it is linear in its parameters, so that it can be solved directly."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

Terms = dict[str, tuple[frozenset[str], tuple[int, ...]]]


class Columns(NamedTuple):
    """A design on the host, without the intercept's column. Parameters run in the same order."""

    dense: np.ndarray
    sparse: Any = None  # a CSR matrix
    sparse_positions: tuple[int, ...] = ()  # the dense columns take the other parameters
    offset: np.ndarray | None = None
    remainder: Any = None  # gives what rounding took from `dense`, where that is computed


class LinearModel(ABC):
    intercept: float = 1.0  # the value of the first parameter's column, or 0 if it is no constant
    link: str | None = "identity"  # None for the loss's usual one
    takes_matrix = False  # whether a table is to be read as one
    is_power_series = False  # whose columns are independent wherever x has enough values
    drops_collinear = False  # whether the later of collinear columns is set aside, as in R
    terms: Terms | None = None  # each label's factors and parameters

    @property
    def has_intercept(self) -> bool:
        return bool(self.intercept)

    @property
    def signature(self) -> Hashable:
        """Equal for models whose `predictor` computes the same."""
        return self

    @abstractmethod
    def zeros(self, x_shapes: list[tuple[int, ...]]) -> dict[str, Any]:
        """The parameters, all zero, for one dataset whose x has leaves of these shapes."""

    @abstractmethod
    def predictor(self, params: Any, x: Any) -> Any:
        """The prediction on the link's scale."""

    @abstractmethod
    def columns(self, x: list[np.ndarray]) -> Columns:
        """The design, from the leaves of one dataset's x."""

    def encode(self, x: Any) -> Any:
        """New data as `predictor` takes them."""
        return x
