"""Telling XLA which values to store.

On a CPU each fused kernel has one output and recomputes everything that feeds it. In a solver's
step, where a few long chains feed many outputs, that multiplies the work several times. `staged`
merges repeated operations, then puts a barrier behind each value that is worth storing.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import lax

from jaxreg.tracing.fingerprint import freeze
from jaxreg.tracing.program import ELEMENTWISE, bind, interpret

COMPILER_OPTIONS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
if jax.__version_info__ < (0, 12):
    # These get arctan wrong in wide vectors, and drop the barriers that fusing must respect.
    COMPILER_OPTIONS = {"xla_disable_hlo_passes": "cse_barrier_expander"}

_VIEWS = frozenset({"broadcast_in_dim", "reshape", "slice", "squeeze", "transpose", "unstack"})
_CHEAP = frozenset(
    """abs add add_any and clamp convert_element_type copy eq ge gt integer_pow is_finite le lt max
    min mul ne neg not or select_n sign square stop_gradient sub xor""".split()  # noqa: SIM905
)
_SMALL = 1024  # entries; to store a larger array costs more than to call one more kernel


@dataclass(eq=False)
class _Value:
    """One output of an equation."""

    size: int
    users: set["_Node"] = field(default_factory=set)
    fused: frozenset["_Node"] = frozenset()  # the arithmetic that a user would repeat
    array: Any = None


@dataclass(eq=False)
class _Node:
    eqn: Any
    inputs: list[Any]
    outputs: list[_Value]


def staged(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, arranged so that XLA repeats little of it."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    nodes: dict[Any, _Node] = {}

    def record(eqn: Any, inputs: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        if name == "jit":
            return interpret(eqn.params["jaxpr"].jaxpr, eqn.params["jaxpr"].consts, inputs, record)
        key: Any = object()
        if name in ELEMENTWISE or name in _VIEWS:
            key = name, freeze(eqn.params), tuple(map(_identity, inputs))
        if key not in nodes:
            sizes = (math.prod(variable.aval.shape) for variable in eqn.outvars)
            nodes[key] = _Node(eqn, inputs, list(map(_Value, sizes)))
        return nodes[key].outputs

    results = interpret(closed.jaxpr, closed.consts, jax.tree.leaves(args), record)
    live = _mark_users(list(nodes.values()), results)
    for node in live:
        _emit(node)
    return jax.tree.unflatten(jax.tree.structure(shapes), map(_array, results))


def _identity(value: Any) -> Any:
    is_literal = not isinstance(value, _Value | jax.core.Tracer) and not getattr(value, "ndim", 0)
    return (jax.typeof(value).dtype, freeze(value)) if is_literal else id(value)


def _array(value: Any) -> Any:
    return value.array if isinstance(value, _Value) else value


def _mark_users(nodes: list[_Node], results: list[Any]) -> list[_Node]:
    """Fill in each value's users, and drop the equations that have none."""
    live = []
    for node in reversed([*nodes, end := _Node(None, results, [])]):
        if node is end or node.eqn.effects or any(value.users for value in node.outputs):
            live.append(node)
            for value in node.inputs:
                if isinstance(value, _Value):
                    value.users.add(node)
    return live[:0:-1]


def _emit(node: _Node) -> None:
    name = node.eqn.primitive.name
    arrays = bind(node.eqn, list(map(_array, node.inputs)))
    fused = frozenset().union(*(v.fused for v in node.inputs if isinstance(v, _Value)))
    fused = fused | {node} if name in _CHEAP else fused if name in _VIEWS else frozenset()
    for value, array in zip(node.outputs, arrays, strict=True):
        is_spread = any(out.size > value.size for user in value.users for out in user.outputs)
        least = 2 if is_spread else (8 if value.size <= _SMALL else 32)
        is_reused = is_spread or len(value.users) > 1
        is_costly = name in ELEMENTWISE and name not in _CHEAP
        if is_costly or (is_reused and len(fused) >= least):
            value.array = lax.optimization_barrier(array)
        else:
            value.array, value.fused = array, fused
