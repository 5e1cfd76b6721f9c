"""A user's function, frozen as the program it traces to.

JAX caches compilations by function identity, so a fresh lambda would compile again and a changed
global would be missed. A `Program` is compared by what it computes, and the arrays it closed over
are its pytree leaves, passed to compiled code as arguments.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxreg.tracing.fingerprint import Keyed, fingerprint, freeze, has_custom_derivatives


class Scalars(NamedTuple):
    """An array argument given entry by entry, so that `p[0]` depends on one entry alone.

    Derivatives with respect to the other entries then stay symbolic zeros, and cost nothing.
    """

    entries: Sequence[jax.Array]
    positions: np.ndarray

    def stacked(self) -> jax.Array:
        picked = [self.entries[i] for i in self.positions.ravel()]
        if self.positions.ndim == 0:
            return picked[0]
        return jnp.array(picked, self.entries[0].dtype).reshape(self.positions.shape)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Program:
    constants: tuple[Any, ...]
    code: Keyed[Any] = field(metadata={"static": True})

    @property
    def jaxpr(self) -> Any:
        return self.code.value

    def __call__(self, *args: Any) -> list[jax.Array]:
        def step(eqn: Any, inputs: list[Any]) -> list[Any]:
            if inputs and isinstance(inputs[0], Scalars):
                picked = _pick(eqn, inputs[0].positions)
                if picked:
                    return [Scalars(inputs[0].entries, np.asarray(p)) for p in picked]
            return bind(eqn, list(map(_whole, inputs)))

        return list(map(_whole, interpret(self.jaxpr, self.constants, args, step)))


def trace(function: Callable[..., Any], *args: Any) -> Program:
    """Trace `function` afresh at the shapes and types of `args`."""
    closed = jax.make_jaxpr(lambda *values: function(*values))(*args)
    key = fingerprint(closed.jaxpr)
    program = Program(tuple(closed.consts), Keyed(closed.jaxpr, key))
    if has_custom_derivatives(closed.jaxpr):
        key = key, _derivative_fingerprint(program, args)
    return Program(program.constants, Keyed(closed.jaxpr, key))


def interpret(
    jaxpr: Any, constants: Sequence[Any], args: Sequence[Any], step: Callable[..., list[Any]]
) -> list[Any]:
    """Run a program, with `step(equation, inputs)` giving each equation's outputs."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *args], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, step(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def bind(eqn: Any, inputs: Sequence[Any], **changed: Any) -> list[Any]:
    with eqn.ctx.manager:
        settings = eqn.primitive.get_bind_params({**eqn.params, **changed})
        outputs = eqn.primitive.bind(*inputs, **settings)
    return list(outputs) if eqn.primitive.multiple_results else [outputs]


def _whole(value: Any) -> Any:
    return value.stacked() if isinstance(value, Scalars) else value


def _pick(eqn: Any, positions: np.ndarray) -> list[np.ndarray]:
    """The positions that an indexing equation selects; nothing for any other equation."""
    settings = eqn.params
    match eqn.primitive.name:
        case "slice":
            strides = settings["strides"] or (1,) * positions.ndim
            cut = map(slice, settings["start_indices"], settings["limit_indices"], strides)
            return [positions[tuple(cut)]]
        case "squeeze":
            return [positions.squeeze(settings["dimensions"])]
        case "unstack":
            return list(np.moveaxis(positions, settings["axis"], 0))
    return []


def _derivative_fingerprint(program: Program, args: Sequence[Any]) -> Hashable:
    """Two functions can agree in value and differ in their hand-written derivatives."""

    def pull_back(program: Program, *values: Any) -> Any:
        outputs, pull = jax.vjp(program, *values)
        return pull(outputs)

    def push_forward(program: Program, *values: Any) -> Any:
        return jax.jvp(program, values, values)

    for derivative in (pull_back, push_forward):
        try:
            return freeze(jax.make_jaxpr(derivative)(program, *args))
        except (TypeError, ValueError, NotImplementedError):
            continue
    return object()  # unknown, so equal to nothing
