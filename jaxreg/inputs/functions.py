"""Tracing the user's model and loss, and saying what is wrong where that fails."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.problem import Programs
from jaxreg.core.protocols import Loss
from jaxreg.inputs.layout import Layout, Skeleton, take_apart
from jaxreg.tracing.fingerprint import Keyed
from jaxreg.tracing.pointwise import is_pointwise
from jaxreg.tracing.program import Program, trace

Shape = tuple[int, ...]
Spec = jax.ShapeDtypeStruct


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    """Turn JAX's errors about tracers into advice on the user's function."""
    try:
        yield
    except jax.errors.TracerArrayConversionError as error:
        raise TypeError(
            f"{what} hands a traced value to numpy or scipy, which JAX cannot differentiate. "
            "Write it with jax.numpy and jax.scipy: jnp.exp for np.exp, and jnp.asarray(table) "
            "before indexing a NumPy table with x."
        ) from error
    except jax.errors.TracerBoolConversionError as error:
        raise TypeError(
            f"{what} uses a Python if, while, min or max on a parameter or on data, whose values "
            "are unknown when it is compiled. Use jnp.where(condition, a, b), jnp.minimum or "
            "jnp.maximum."
        ) from error
    except (jax.errors.ConcretizationTypeError, jax.errors.NonConcreteBooleanIndexError) as error:
        raise TypeError(
            f"{what} needs a traced value as a plain number, as the math module, float() and "
            "boolean indexing do. Use jax.numpy functions and jnp.where."
        ) from error


class Functions:
    """The model and the loss, as functions of flat lists of arrays."""

    def __init__(
        self,
        model: Callable[[Any, Any], Any],
        loss: Loss,
        layouts: tuple[Layout, Layout],
        x_skeleton: Skeleton,
        dtype: np.dtype,
        is_complex: bool,
    ) -> None:
        self._model, self._loss, self._x_skeleton = model, loss, x_skeleton
        self._layout, self._loss_layout = layouts
        self._dtype, self._is_complex = dtype, is_complex

    def trace_model(self, x: Sequence[Spec], shape_of_y: Callable[[Shape], Shape]) -> Program:
        """`shape_of_y` gives one dataset's shape from the prediction's, or raises."""
        count = len(self._layout.shapes)

        def predict(*leaves: Any) -> jax.Array:
            params = self._layout.skeleton.filled(leaves[:count])
            prediction = call_model(self._model, params, self._x_skeleton.filled(leaves[count:]))
            shape = shape_of_y(prediction.shape)
            prediction = (
                prediction.reshape(shape) if prediction.ndim else jnp.full(shape, prediction)
            )
            if self._is_complex:
                prediction = jnp.stack([prediction.real, prediction.imag], -1)
            elif jnp.iscomplexobj(prediction):
                raise TypeError(
                    "model returns complex values, but y is real. Return the real part or the "
                    "modulus, or pass a complex y."
                )
            return prediction.astype(self._dtype)

        return trace(predict, *(Spec(shape, self._dtype) for shape in self._layout.shapes), *x)

    def with_loss(self, model: Program) -> Programs:
        shape = model.jaxpr.outvars[0].aval.shape
        if self._has_constant_loss:
            is_x64 = jax.config.jax_enable_x64
            return Programs(model, *_trace_family(self._loss, shape, self._dtype, is_x64))
        return Programs(model, *_trace_loss(self._loss, self._loss_layout, shape, self._dtype))

    @property
    def _has_constant_loss(self) -> bool:
        return self._loss.is_family

    def resized(
        self,
        programs: Programs,
        x: Sequence[Spec],
        axes: Sequence[int | None],
        y_axis: int,
        length: int,
    ) -> Programs | None:
        """The programs with `length` rows along `y_axis`, or None unless they are pointwise.

        `axes` gives the axis of each leaf of x that runs along those rows.
        """
        shape = programs.model.jaxpr.outvars[0].aval.shape[: -1 if self._is_complex else None]
        lengths, wanted = (shape[y_axis], length), _with(shape, y_axis, length)
        x = [
            Spec(_with(leaf.shape, axis, length), leaf.dtype)
            for leaf, axis in zip(x, axes, strict=True)
        ]
        proofs = _proofs(programs.model.code, tuple(x), wanted)
        try:
            # A proof holds for any function with this program, and tracing is most of a small fit.
            known = (Program(programs.model.constants, code) for code in proofs)
            other = self.with_loss(next(known, None) or self.trace_model(x, lambda _: wanted))
        except Exception:  # whatever a model raises at another length, it is tied to this one
            return None
        pairs = list(zip(programs, other, strict=True))[
            len(proofs) : 1 if self._has_constant_loss else None
        ]
        if not all(is_pointwise(*pair, lengths) for pair in pairs):
            return None
        proofs[:] = [other.model.code]
        return other


@functools.lru_cache(maxsize=256)
def _proofs(code: Keyed[Any], x: tuple[Spec, ...], shape: Shape) -> list[Keyed[Any]]:
    """Holds a model's code at another length, once it is proved pointwise."""
    return []


def call_model(model: Callable[[Any, Any], Any], params: Any, x: Any) -> jax.Array:
    with explained("model"):
        try:
            prediction = model(params, x)
        except KeyError as error:
            raise ValueError(
                f"model reads {error}, which is in neither init nor x. Add it."
            ) from error
        except TypeError as error:
            if "Indexer must have integer" in str(error):
                error.add_note("An x with missing values holds floats: index with x.astype(int).")
            raise
        if prediction is None or isinstance(prediction, dict):
            raise TypeError(
                f"model must return one array, the mean of y, not {type(prediction).__name__}."
            )
        return jnp.asarray(prediction)


def _trace_loss(loss: Loss, layout: Layout, shape: Shape, dtype: np.dtype) -> list[Program]:
    """The programs of the loss's value, its weight and the size of y."""
    count, statistics = len(layout.shapes), list(loss.statistics(*np.ones((2, 1))))

    def of_leaves(method: Any, prediction: Any, y: Any, *leaves: Any) -> jax.Array:
        params = layout.skeleton.filled(leaves[:count])
        if statistics:
            params |= dict(zip(statistics, leaves[count:], strict=True))
        with explained("loss"):
            value = jnp.asarray(method(prediction, y, params))
        if value.shape != shape:
            raise ValueError(
                f"loss must return one value for each observation, shape {shape}, but gives "
                f"shape {value.shape}. Leave out the sum or the mean."
            )
        return value.astype(dtype)

    specs = [Spec(own, dtype) for own in (shape, shape, *layout.shapes, *[()] * len(statistics))]
    methods = loss.value, loss.weight, loss.squared_size
    return [trace(functools.partial(of_leaves, own), *specs) for own in methods]


@functools.lru_cache(maxsize=256)
def _trace_family(loss: Loss, shape: Shape, dtype: np.dtype, is_x64: bool) -> list[Program]:
    skeleton, named = take_apart(loss.initial_params())
    layout = Layout(skeleton, [name for name, _ in named], [()] * len(named))
    return _trace_loss(loss, layout, shape, dtype)


def _with(shape: Shape, axis: int | None, size: int) -> Shape:
    return shape if axis is None else (*shape[:axis], size, *shape[axis + 1 :])
