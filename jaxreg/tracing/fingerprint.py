"""Hashable summaries of traced programs: equal only where the programs compute the same."""

import hashlib
from collections.abc import Hashable, Iterator
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax.extend import core

T = TypeVar("T")

# Derivative rules are fresh closures at every trace. `Program` fingerprints what they compute.
_RULES = frozenset({"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"})


def fingerprint(jaxpr: Any) -> Hashable:
    """The operations, shapes and literals of a program, without its top-level constants."""
    variables = [*jaxpr.constvars, *jaxpr.invars]
    numbers = {variable: i for i, variable in enumerate(variables)}

    def name(atom: Any) -> Hashable:
        return (atom.aval, freeze(atom.val)) if isinstance(atom, core.Literal) else numbers[atom]

    steps = []
    for eqn in jaxpr.eqns:
        settings = tuple((k, freeze(v)) for k, v in eqn.params.items() if k not in _RULES)
        steps.append((eqn.primitive, settings, tuple(map(name, eqn.invars))))
        for variable in eqn.outvars:
            numbers[variable] = len(numbers)
    return tuple(v.aval for v in variables), tuple(steps), tuple(map(name, jaxpr.outvars))


def freeze(value: Any) -> Hashable:
    """A hashable stand-in for `value` that is equal for equal contents."""
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, float | complex):
        return repr(value)  # tells 0.0 from -0.0, and equates NaN with itself
    if isinstance(value, tuple | list):
        return tuple(map(freeze, value))
    if isinstance(value, dict):
        return tuple((key, freeze(item)) for key, item in value.items())
    if isinstance(value, core.ClosedJaxpr):
        return fingerprint(value.jaxpr), freeze(value.consts)
    if isinstance(value, core.Jaxpr):
        return fingerprint(value)
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return freeze(jax.random.key_data(value))
    if hasattr(value, "__array__") and not isinstance(value, type):
        array = np.asarray(value)
        return array.dtype, array.shape, hashlib.blake2b(array.tobytes()).digest()
    return value if isinstance(value, Hashable) else object()


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every equation of a program, those of nested programs included."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from equations(inner)


def has_custom_derivatives(jaxpr: Any) -> bool:
    return any(not _RULES.isdisjoint(eqn.params) for eqn in equations(jaxpr))


class Keyed(Generic[T]):
    """A value that JAX's compilation cache compares by `key` instead of by identity."""

    def __init__(self, value: T, key: Hashable) -> None:
        self.value, self.key, self._hash = value, key, hash(key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Keyed) and self.key == other.key


def by_attributes(value: T) -> Keyed[T]:
    """Key an object by its class and its attributes as they are now."""
    fields = value._asdict() if hasattr(value, "_asdict") else vars(value)
    return Keyed(value, freeze((type(value), fields)))
