"""The base of curves that find their own start, and what their formulas share."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxreg.core.curve import Bounds, SelfStarting
from jaxreg.core.numerics import namespace

Params = dict[str, Any]

# For the logarithm of zero. Being finite, it leaves the derivatives at a zero dose 0, not NaN.
_LOG_OF_ZERO = -1e15


class Addable:
    """Models add. The sum's parameters are a flat list of the parts'."""

    def __add__(self, other: Any) -> "Curve":
        from jaxreg.models.sums import added

        return added(self, other)

    def __radd__(self, other: Any) -> "Curve":
        from jaxreg.models.sums import added

        return added(other, self)


class Curve(Addable, SelfStarting):
    """A model that needs no `init`, and adds to others.

    Subclass it with `__call__(params, x)` and `start(x, y, weights)`, in JAX and for one dataset.
    Add `canonical(params)` if several sets of parameters give the same curve.
    """


def as_array(model: Any, params: Any, x: Any) -> Any:
    """`x` as one array: JAX's if it or a parameter is, else NumPy's in float64."""
    has_parts = isinstance(x, list | tuple) and any(getattr(part, "ndim", 0) for part in x)
    if has_parts or x is None or isinstance(x, Mapping | str):
        raise ValueError(
            f"x must be one array with an entry for each observation for {type(model).__name__}, "
            f"but is a {type(x).__name__}. Pass the one column that the curve runs along."
        )
    if not isinstance(x, jax.Array):
        x = np.asarray(x, np.float64)
    return namespace(x, *jax.tree.leaves(params)).asarray(x)


def clipped(value: Any, name: str, bounds: Bounds) -> Any:
    return namespace(*bounds[name]).clip(value, *bounds[name]) if name in bounds else value


def logarithm(x: Any) -> Any:
    xp = namespace(x)
    return xp.where(x == 0, _LOG_OF_ZERO, xp.log(xp.where(x == 0, 1, x)))
