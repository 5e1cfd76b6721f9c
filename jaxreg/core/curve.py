"""What a model provides when it finds its own start."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from jax import Array

# By the names that a report has.
Known = Mapping[str, Any]
Bounds = Mapping[str, tuple[Any, Any]]


class SelfStarting(ABC):
    """A model that needs no `init`. Its methods are pure JAX, for one dataset."""

    @abstractmethod
    def __call__(self, params: Any, x: Any) -> Any:
        """The mean of y."""

    @abstractmethod
    def start(self, x: Any, y: Array, weights: Array) -> Any:
        """Parameters to start from. Yield several, and the best of their fits is kept.

        `weights` are relative precisions in the shape of `y`. Where they are zero, `x` and `y` are
        finite but mean nothing.
        """

    def start_given(self, x: Any, y: Array, weights: Array, known: Known, bounds: Bounds) -> Any:
        """`start`, told of the entries that `fixed` or `init` give, and of those with bounds."""
        return self.start(x, y, weights)

    def faults(self, x: Any) -> Iterable[tuple[Any, str]]:
        """Masks of what the model cannot take in a NumPy leaf of x, each with its complaint."""
        return ()

    def canonical(self, params: Any) -> Any:
        """The form to report, of those that give the same curve."""
        return params

    def template(self) -> Any:
        """A tree like the parameters, which saves tracing `start` to learn it."""
        return None

    @property
    def bounds(self) -> Bounds:
        """Where the model is defined, as `bounds` takes it."""
        return {}

    @property
    def log_scaled(self) -> tuple[str, ...]:
        """The names of positive parameters whose intervals are made on the log scale."""
        return ()

    @property
    def signature(self) -> Hashable | None:
        """Equal for models that compute the same; None if they may read a global or a closure."""
        return None
