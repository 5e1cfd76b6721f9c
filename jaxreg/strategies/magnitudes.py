"""How large each parameter must be to matter, by dimensional analysis of the model's program.

Terms that are added or compared are about equally large, the argument of a function such as `exp`
is about 1, and the prediction is about as large as y. In logarithms these are linear equations
for the parameters' sizes. What depends on the data alone is computed, so constants count too.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from jaxreg.core.problem import Problem
from jaxreg.engine.observations import Observations
from jaxreg.tracing.fingerprint import equations
from jaxreg.tracing.lanes import over_lanes
from jaxreg.tracing.program import ELEMENTWISE, bind, interpret

_MOST_PARAMETERS = 64
_CALLS = {"jit", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
_MOVES = {"broadcast_in_dim", "concatenate", "reshape", "rev", "slice", "split", "squeeze"}
_MOVES |= {"stack", "transpose", "unstack"}
_SUMS = {"add", "sub", "max", "min", "complex", "lt", "le", "gt", "ge", "atan2", "rem"}
_WAVES = {"sin", "cos", "tan", "round"}
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "cbrt": 1 / 3, "square": 2, "pow": 1, "reduce_sum": 1}
_POWERS |= dict.fromkeys(["abs", "conj", "convert_element_type", "copy", "imag", "neg", "real"], 1)


class Magnitudes(NamedTuple):
    """Of one dataset. A size is three logarithms: by the data's extent, span and finest detail."""

    sizes: Any  # (parameters, 3); NaN where the program does not tell
    places: Any  # (parameters, 2): the range of the data that a parameter is subtracted from
    waves: Any  # 1 for a frequency, -1 for a period, else 0
    is_logarithm: Any  # the model reads `exp` of the parameter, and the size is of that
    x: Any  # (leaves + 1, 5): the size and the range of each leaf, and of a constant 1
    y: Any
    n_obs: Any  # or the points of the even grid that they lie on, which sets Nyquist's frequency


class _Term(NamedTuple):
    """A size, as a product of powers of the parameters and a known factor."""

    powers: np.ndarray
    factor: Any


class _Terms(NamedTuple):
    """An array that depends on parameters. Each entry is the number of a term, or 0 if unknown."""

    numbers: np.ndarray


def has_solver(jaxpr: Any) -> bool:
    """Whether a program has a part whose time depends on the parameters."""
    return any(eqn.primitive.name in ("while", "pure_callback") for eqn in equations(jaxpr))


def magnitudes(tile: Problem, own: None, common: None) -> Magnitudes:
    seen, data = Observations(tile), tile.data
    arrays = seen.x, data.fixed, jnp.where(seen.is_used, seen.y, jnp.nan)
    return over_lanes(functools.partial(_of_dataset, tile), *arrays)


def _of_dataset(problem: Problem, x: Any, fixed: Any, y: Array) -> Magnitudes:
    structure, program, size = problem.structure, problem.programs.model, len(problem.data.start)
    n_obs = (y == y).sum().astype(y.dtype)
    grids = [_grid_size(leaf) for leaf in x if leaf.shape == y.shape and leaf.dtype == y.dtype]
    if len(grids) == 1:
        n_obs = jnp.clip(grids[0], n_obs, 8 * n_obs)
    analysis = _Analysis(size, n_obs)
    if size <= _MOST_PARAMETERS:
        held = [] if fixed is None else [analysis.known(value) for value in fixed]
        numbers = np.array([*range(1, size + 1), *held])
        numbers = numbers[structure.order.value] if structure.order else numbers
        edges = np.cumsum([np.prod(shape, dtype=int) for shape in structure.model_shapes])
        pieces = zip(np.split(numbers, edges), structure.model_shapes, strict=False)
        leaves = [_Terms(piece.reshape(shape)) for piece, shape in pieces]
        (output,) = interpret(program.jaxpr, program.constants, [*leaves, *x], analysis.step)
        if isinstance(output, _Terms):
            level = analysis.known(jnp.nanmax(abs(y)))
            for number in np.unique(output.numbers):
                analysis.equate(number, level)
    of_x = [_survey(leaf, True, n_obs) for leaf in (*x, 1.0) if np.size(leaf)]
    return Magnitudes(*analysis.solved(), jnp.stack(of_x), _survey(y, True, n_obs), n_obs)


def _grid_size(x: Array) -> Array:
    """The points of an even grid that holds all of x; 0 where there is none."""
    gaps = jnp.diff(jnp.sort(x))
    steps = gaps / jnp.where(gaps > 0, gaps, jnp.inf).min(initial=jnp.inf)
    return jnp.where((abs(steps - jnp.round(steps)) < 0.01).all(), steps.sum() + 1, 0)


def _survey(values: Any, where: Any, n_obs: Array) -> Array:
    """The size of some values, followed by their range."""
    values = jnp.asarray(values)
    values = (values.real + values.imag if jnp.iscomplexobj(values) else values).astype(n_obs.dtype)
    if not values.ndim:
        return jnp.stack([*[jnp.log(jnp.where(values == 0, 1, abs(values)))] * 3, values, values])
    where &= jnp.isfinite(values)
    sides = jnp.stack([values, -values, jnp.where(values == 0, jnp.inf, abs(values))])
    low, high, least = jnp.where(where, sides, jnp.inf).reshape(3, -1).min(1)
    extent, span = jnp.maximum(-low, -high), -high - low
    # Values of one sign may be spread over decades, as doses are.
    finest = jnp.minimum(span / n_obs, jnp.where(low * high <= 0, least + 1e-9 * span, jnp.inf))
    sizes = jnp.where(span > 0, jnp.stack([extent, span, finest]), extent)
    return jnp.hstack([jnp.log(jnp.where(sizes > 0, sizes, 1)), low, -high])


class _Analysis:
    def __init__(self, size: int, n_obs: Array) -> None:
        self._size, self._n_obs = size, n_obs
        self._none = _Term(np.zeros(size), np.zeros(3, n_obs.dtype))
        self._terms = [self._none, *(self._none._replace(powers=row) for row in np.eye(size))]
        self._one = self._number(self._none)
        self._equations = [self._none]
        self._places: dict[int, Array] = {}
        self._waves, self._is_logarithm = np.zeros(size), np.zeros(size, bool)

    def solved(self) -> tuple[Array, Array, Array, Array]:
        dtype, (powers, factors) = self._n_obs.dtype, zip(*self._equations, strict=True)
        inverse = np.linalg.pinv(np.stack(powers), 1e-9)
        is_told = (inverse @ np.stack(powers)).diagonal() > 0.3
        sizes = jnp.where(is_told[:, None], -inverse.astype(dtype) @ jnp.stack(factors), jnp.nan)
        nowhere = np.full(2, np.nan, dtype)
        places = jnp.stack([self._places.get(i, nowhere) for i in range(self._size)])
        return sizes, places, jnp.asarray(self._waves, dtype), jnp.asarray(self._is_logarithm)

    def known(self, value: Any) -> int:
        return self._number(self._none._replace(factor=_survey(value, True, self._n_obs)[:3]))

    def equate(self, first: int, second: int) -> int:
        """Note that two terms are about equal, and give the term of their sum."""
        if not (first and second):
            return first or second
        a, b = self._terms[first], self._terms[second]
        self._equations.append(_Term(a.powers - b.powers, a.factor - b.factor))
        if a.powers.any() and b.powers.any():
            return self._product(first, second, powers=(0.5, 0.5))
        return second if a.powers.any() else first

    def step(self, eqn: Any, inputs: list[Any]) -> list[Any]:
        name, shapes = eqn.primitive.name, [variable.aval.shape for variable in eqn.outvars]
        if not any(isinstance(value, _Terms) for value in inputs):
            if any(isinstance(value, jax.core.Tracer) for value in inputs):
                return bind(eqn, inputs)
            with jax.ensure_compile_time_eval():  # so that a zero is seen to be one
                return bind(eqn, inputs)
        inner: Any = next(iter(core.jaxprs_in_params(eqn.params)), None)
        if name in _CALLS and not has_solver(inner):
            closed = eqn.params.get("jaxpr", eqn.params.get("call_jaxpr"))
            return interpret(inner, getattr(closed, "consts", ()), inputs, self.step)
        if name in _MOVES:
            numbers = [
                v.numbers if isinstance(v, _Terms) else np.full(np.shape(v), self.known(v))
                for v in inputs
            ]
            with jax.ensure_compile_time_eval():
                moved = bind(eqn, [array.astype(np.int32) for array in numbers])
            return [_Terms(np.asarray(array)) for array in moved]
        if name == "reduce_sum":
            stack = np.moveaxis(
                inputs[0].numbers, eqn.params["axes"], range(len(eqn.params["axes"]))
            )
            parts = list(map(_Terms, np.unique(stack.reshape(-1, *shapes[0]), axis=0)))
            return [functools.reduce(lambda a, b: self._each("add", [a, b], shapes[0]), parts)]
        if name == "select_n":
            name, inputs = "select", inputs[1:3]
        elif name == "integer_pow":
            name, inputs = "pow", [*inputs, eqn.params["y"]]
        elif name not in ELEMENTWISE or len(inputs) > 2:
            return [_Terms(np.zeros(shape, int)) for shape in shapes]
        return [self._each(name, inputs, shapes[0])]

    def _each(self, name: str, inputs: list[Any], shape: tuple[int, ...]) -> _Terms:
        """An elementwise operation, once for each distinct combination of terms."""
        codes, count = np.zeros(shape, np.int64), len(self._terms)
        for value in inputs:
            codes = codes * count + (value.numbers if isinstance(value, _Terms) else 0)
        result = np.zeros(shape, int)
        for code in np.unique(codes):
            where = codes == code
            numbers = divmod(code, count)[-len(inputs) :]
            pairs = zip(inputs, numbers, strict=True)
            operands = [int(n) if isinstance(v, _Terms) else _Known(v, where) for v, n in pairs]
            result[where] = self._rule(name, operands)
        return _Terms(result)

    def _rule(self, name: str, operands: list[Any]) -> int:
        if name == "pow":  # an unknown exponent is about 1
            exponent = operands.pop()
            if not isinstance(exponent, _Known):
                self.equate(exponent, self._one)
            power = exponent.constant if isinstance(exponent, _Known) else None
            return self._product(self._term(operands[0])[0], powers=(power or 1,))
        (first, *others), surveys = zip(*map(self._term, operands), strict=True)
        if name in ("mul", "div"):
            return self._product(first, *others, powers=(1, 1 if name == "mul" else -1))
        if name == "select":
            return first or others[0]
        if name in _SUMS:
            for number, survey in zip((*others, first), surveys, strict=True):
                if number and survey is not None:
                    self._place(self._terms[number], survey[3:] * (-1 if name == "add" else 1))
            return self.equate(first, *others)
        if name in _POWERS:
            return self._product(first, powers=(_POWERS[name],))
        if others or name in ("sign", "is_finite", "not", "stop_gradient"):
            return 0
        if 0 < first <= self._size and name in ("exp", "log"):
            self._is_logarithm[first - 1] |= name == "exp"
            return first if name == "exp" else 0
        if name in _WAVES and first:
            self._waves = np.where(self._waves, self._waves, np.sign(self._terms[first].powers))
        self.equate(first, self._one)
        return self._one

    def _term(self, operand: Any) -> tuple[int, Any]:
        """An operand's term, and its survey if it is an array of data."""
        if not isinstance(operand, _Known):
            return operand, None
        if operand.constant == 0:
            return 0, None
        if not np.ndim(operand.value):
            return self.known(operand.value), None
        values = jnp.broadcast_to(operand.value, operand.where.shape)
        survey = _survey(values, operand.where.all() or operand.where, self._n_obs)
        return self._number(self._none._replace(factor=survey[:3])), survey

    def _place(self, term: _Term, ends: Array) -> None:
        if degree := float(term.powers.sum()):
            ends = jnp.sign(ends) * (abs(ends) * jnp.exp(-term.factor[0])) ** (1 / degree)
            self._places = dict.fromkeys(np.flatnonzero(term.powers), ends) | self._places

    def _product(self, *numbers: int, powers: tuple[float, ...]) -> int:
        if not all(numbers) or powers == (1,):
            return min(numbers)
        pairs = list(zip((self._terms[number] for number in numbers), powers, strict=True))
        return self._number(_Term(*(sum(term[i] * p for term, p in pairs) for i in (0, 1))))

    def _number(self, term: _Term) -> int:
        self._terms.append(term)
        return len(self._terms) - 1


class _Known(NamedTuple):
    """The entries `where` of an array that depends on no parameter."""

    value: Any
    where: np.ndarray

    @property
    def constant(self) -> float | None:
        """The value, if it is one real number that is written in the program."""
        if isinstance(self.value, jax.core.Tracer) or np.iscomplexobj(self.value):
            return None
        values = np.unique(self.value)
        return float(values[0]) if len(values) == 1 else None
