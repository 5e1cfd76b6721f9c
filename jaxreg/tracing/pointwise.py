"""Proof that a function treats each row of its data alone, so that rows may be added or removed.

The function is traced at two lengths. The axes whose sizes differ between the two programs are
the row axes, and every operation that touches one must carry it through unmixed.
"""

import math
from typing import Any

from jax.extend import core

from jaxreg.tracing.fingerprint import freeze
from jaxreg.tracing.program import ELEMENTWISE, Program

# These mix or move rows only by changing the length of the row axis, which shows in the shapes.
_STRUCTURAL = frozenset(
    """argmax argmin broadcast_in_dim concatenate dot_general reduce_and reduce_max reduce_min
    reduce_or reduce_prod reduce_sum reshape slice split squeeze stack transpose
    unstack""".split()  # noqa: SIM905
)
_CALLS = frozenset({"jit", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"})


def is_pointwise(first: Program, second: Program, lengths: tuple[int, int]) -> bool:
    """Whether two traces of one function, at `lengths` rows, show it to be pointwise."""
    return (
        len(first.constants) == len(second.constants)
        and all(
            a is b or freeze(a) == freeze(b)
            for a, b in zip(first.constants, second.constants, strict=True)
        )
        and _programs_agree(first.jaxpr, second.jaxpr, lengths)
    )


def _programs_agree(first: Any, second: Any, lengths: tuple[int, int]) -> bool:
    return len(first.eqns) == len(second.eqns) and all(
        _equations_agree(a, b, lengths) for a, b in zip(first.eqns, second.eqns, strict=True)
    )


def _equations_agree(a: Any, b: Any, lengths: tuple[int, int]) -> bool:
    if _outline(a) != _outline(b):  # as when the function reads len(x)
        return False
    name = a.primitive.name
    if name in _CALLS:
        inner = zip(core.jaxprs_in_params(a.params), core.jaxprs_in_params(b.params), strict=True)
        return all(_programs_agree(*pair, lengths) for pair in inner)
    inputs = [_resized(*pair) for pair in zip(a.invars, b.invars, strict=True)]
    outputs = [_resized(*pair) for pair in zip(a.outvars, b.outvars, strict=True)]
    if not any(inputs + outputs):
        return freeze(a.params) == freeze(b.params)
    if not all(list(axes.values()) == [lengths] for axes in outputs):
        return False
    if name == "gather":  # a lookup by row, in a table that has no rows
        return not inputs[0]
    if name == "reshape":
        (before,), (after,) = inputs[0], outputs[0]
        source, target = a.invars[0].aval.shape, a.outvars[0].aval.shape
        return a.params["dimensions"] is None and (
            math.prod(source[:before]) == math.prod(target[:after])
        )
    return name in _STRUCTURAL or (name in ELEMENTWISE and freeze(a.params) == freeze(b.params))


def _outline(eqn: Any) -> tuple[Any, ...]:
    literals = [freeze(v.val) if isinstance(v, core.Literal) else None for v in eqn.invars]
    return eqn.primitive, literals, [v.aval.ndim for v in (*eqn.invars, *eqn.outvars)]


def _resized(a: Any, b: Any) -> dict[int, tuple[int, int]]:
    sizes = enumerate(zip(a.aval.shape, b.aval.shape, strict=True))
    return {axis: (m, n) for axis, (m, n) in sizes if m != n}
