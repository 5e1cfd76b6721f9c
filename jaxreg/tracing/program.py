"""A user's function, frozen as the program it traces to.

JAX caches compilations by function identity, so a fresh lambda would compile again and a changed
global would be missed. A `Program` is compared by what it computes, and the arrays it closed over
are its pytree leaves, passed to compiled code as arguments.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.extend import core

from jaxreg.tracing.fingerprint import Keyed, equations, fingerprint, freeze, has_custom_derivatives

ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    clamp complex conj convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2
    expm1 floor ge gt igamma igammac imag integer_pow is_finite le lgamma log log1p log2 logistic
    lt max min mul ne neg nextafter not or polygamma pow real regularized_incomplete_beta rem round
    rsqrt select_n sign sin sinh sqrt square stop_gradient sub tan tanh xor zeta""".split()  # noqa: SIM905
)
_OPAQUE = frozenset({"while", "custom_vjp_call", "pure_callback", "ffi_call"})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Program:
    constants: tuple[Any, ...]
    code: Keyed[Any] = field(metadata={"static": True})

    @property
    def jaxpr(self) -> Any:
        return self.code.value

    @property
    def reads(self) -> list[bool]:
        """Whether each argument is used."""
        atoms = [*self.jaxpr.outvars, *(atom for eqn in self.jaxpr.eqns for atom in eqn.invars)]
        used = set(map(id, atoms))
        return [id(variable) in used for variable in self.jaxpr.invars]

    @property
    def is_opaque(self) -> bool:
        """Whether it has a solver's loop, a callback or a rule that limits how it transforms."""
        return any(eqn.primitive.name in _OPAQUE for eqn in equations(self.jaxpr))

    def __call__(self, *args: Any) -> list[jax.Array]:
        return interpret(self.jaxpr, self.constants, args, bind)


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


def bind(eqn: Any, inputs: Sequence[Any]) -> list[Any]:
    with eqn.ctx.manager:
        settings = eqn.primitive.get_bind_params(eqn.params)
        outputs = eqn.primitive.bind(*inputs, **settings)
    return list(outputs) if eqn.primitive.multiple_results else [outputs]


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
