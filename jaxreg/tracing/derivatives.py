"""Derivatives in which zero times infinity is zero.

The chain rule gives NaN for `(x / K) ** n` at `x = 0`, for `exp(h * log(x))` there, and for a
sigmoid whose `exp` overflows, though each derivative is plainly 0. Here the derivative's program
is run with every product of a tangent mended. Values are untouched.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxreg.tracing.fingerprint import equations
from jaxreg.tracing.program import Program, bind, interpret

_SINGULAR = frozenset({"atan2", "cbrt", "log", "log1p", "log2", "pow", "rsqrt", "sqrt"})


class _Tangent(NamedTuple):
    """Marks a value that depends on the seed of a derivative."""

    value: Any


def mended(derivative: Callable[[Any], Any], seed: Any) -> Any:
    """`derivative(seed)`, where `seed` holds the tangents or cotangents it starts from."""
    outputs, structure = _follow(derivative, seed, _mend_product)
    return jax.tree.unflatten(structure, map(_plain, outputs))


def push_sparse(function: Callable[[Any], Any], at: Any, tangent: Any, *, mends: bool) -> Any:
    """The tangents of `push`, with None for each output that does not depend on the input."""
    outputs, structure = _follow(
        lambda seed: jax.jvp(function, (at,), (seed,))[1], tangent, _mend_product if mends else None
    )
    return structure.unflatten(out.value if isinstance(out, _Tangent) else None for out in outputs)


def push(function: Callable[[Any], Any], at: Any, tangent: Any) -> tuple[Any, Any]:
    """`jax.jvp` of a function of one argument, mended."""
    return mended(lambda seed: jax.jvp(function, (at,), (seed,)), tangent)


def push_transposable(function: Callable[[Any], Any], at: Any, tangent: Any) -> Any:
    """The tangents of `push`, mended in a way that stays linear, so that reverse mode works."""
    outputs, structure = _follow(
        lambda seed: jax.jvp(function, (at,), (seed,))[1], tangent, _mend_factor
    )
    return structure.unflatten(map(_plain, outputs))


def pull(function: Callable[[Any], Any], at: Any) -> tuple[Any, Callable[[Any], Any]]:
    """`jax.vjp` of a function of one argument, mended."""
    value, backward = jax.vjp(function, at)
    return value, lambda cotangent: mended(backward, cotangent)[0]


def is_singular(program: Program) -> bool:
    """Whether ordinary data, such as a zero dose, can leave a derivative in need of mending."""
    return any(
        eqn.primitive.name in _SINGULAR
        or (eqn.primitive.name == "div" and eqn.invars[1].aval.ndim > 0)
        or (eqn.primitive.name == "integer_pow" and eqn.params["y"] < 0)
        for eqn in equations(program.jaxpr)
    )


class Modes(NamedTuple):
    """The derivatives that a program has. ODE solvers and callbacks often lack some."""

    forward: bool
    reverse: bool
    second: bool


def modes(program: Program, function: Callable[[Any], Any], at: Any) -> Modes:
    """Which derivatives can be taken of `function`, which runs `program`."""
    if not program.is_opaque:
        return Modes(forward=True, reverse=True, second=True)

    def forward(inner: Any) -> Any:
        return lambda value: jax.jvp(inner, (value,), (value,))[1]

    def reverse(value: Any) -> Any:
        output, backward = jax.vjp(function, value)
        return backward(output)

    def works(derivative: Any) -> bool:
        try:
            jaxpr = jax.make_jaxpr(derivative)(at).jaxpr
        except (TypeError, ValueError, NotImplementedError):
            return False
        # A reverse-only rule traces in forward mode, to an operation that cannot be run.
        return all(eqn.primitive.name != "custom_lin" for eqn in equations(jaxpr))

    return Modes(works(forward(function)), works(reverse), works(forward(forward(function))))


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, _Tangent) else value


def _mend_product(eqn: Any, inputs: list[Any]) -> Any:
    (product,) = bind(eqn, list(map(_plain, inputs)))
    return lax.select(lax.eq(product, product), product, lax.full_like(product, 0))


def _mend_factor(eqn: Any, inputs: list[Any]) -> Any:
    def finite(factor: Any, is_divisor: bool) -> Any:
        if isinstance(factor, _Tangent):
            return factor.value
        if is_divisor:
            return jnp.where(abs(factor) > 0, factor, jnp.inf)
        return jnp.where(jnp.isfinite(factor), factor, 0)

    left, right = inputs
    return bind(eqn, [finite(left, False), finite(right, eqn.primitive.name == "div")])[0]


def _follow(derivative: Callable[[Any], Any], seed: Any, mend: Any) -> tuple[list[Any], Any]:
    def step(eqn: Any, inputs: list[Any]) -> list[Any]:
        if not any(isinstance(value, _Tangent) for value in inputs):
            return bind(eqn, inputs)
        name = eqn.primitive.name
        if name == "jit":
            return interpret(eqn.params["jaxpr"].jaxpr, eqn.params["jaxpr"].consts, inputs, step)
        if (
            mend
            and name in ("mul", "div")
            and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact)
        ):
            return [_Tangent(mend(eqn, inputs))]
        return list(map(_Tangent, bind(eqn, list(map(_plain, inputs)))))

    closed, shapes = jax.make_jaxpr(derivative, return_shape=True)(seed)
    seeds = list(map(_Tangent, jax.tree.leaves(seed)))
    return interpret(closed.jaxpr, closed.consts, seeds, step), jax.tree.structure(shapes)
