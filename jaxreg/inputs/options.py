"""The options of a fit, checked and with their defaults filled in."""

import difflib
import inspect
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

import jax
import numpy as np

from jaxreg.core.covariance import KINDS
from jaxreg.core.protocols import Loss, Optimizer
from jaxreg.losses.box_cox import BoxCox
from jaxreg.losses.general import PlainFunction, SquaredError
from jaxreg.optimizers import LBFGS, GaussNewton, GradientDescent, LevenbergMarquardt

SECOND_ORDER_STEPS = 2000
FIRST_ORDER_STEPS = 20_000
MOST_STARTS = 100_000


class Options(TypedDict, total=False):
    """The keyword arguments of `fit` and `fit_batch`."""

    loss: Any
    optimizer: Any
    sigma: Any
    x_sigma: Any
    weights: Any
    bounds: Any
    fixed: Any
    starts: Literal["auto"] | int | None
    noise_cov: Any
    covariance: str | None
    cluster: Any
    tol: float | None
    max_iter: int | None
    batch_size: int | None
    seed: int | None
    dtype: Any
    on_failure: Literal["raise", "return"]


@dataclass(frozen=True)
class Settings:
    loss: Loss
    optimizer: Any  # an Optimizer, or an optax transformation
    is_first_order: bool
    covariance: str | None
    tol: Any
    max_iter: Any
    batch_size: int | None
    seed: Any
    starts: Literal["auto"] | int | None
    dtype: np.dtype
    raises: bool


def read_options(options: Options, *, is_batch: bool, is_traced: bool, is_linear: bool) -> Settings:
    for name in options.keys() - Options.__annotations__.keys():
        close = difflib.get_close_matches(name, Options.__annotations__, 1)
        hint = (
            f"Did you mean {close[0]!r}?"
            if close
            else f"It has {', '.join(Options.__annotations__)}."
        )
        raise TypeError(f"{'fit_batch' if is_batch else 'fit'} has no option {name!r}. {hint}")
    loss, optimizer = _loss(options.get("loss")), _optimizer(options.get("optimizer"))
    is_convex = is_linear and loss.is_family and not (loss.firth or loss.initial_params())
    if is_convex and all(options.get(name) is None for name in ("optimizer", "bounds", "x_sigma")):
        optimizer = GaussNewton()  # one step for least squares, and the usual ones for a GLM
    is_first_order = getattr(optimizer, "curvature", "none") == "none"
    if options.get("sigma") is not None and not loss.is_least_squares:
        raise ValueError(
            f"sigma has no meaning with the loss {loss!r}. Use weights, or put the noise's scale "
            "in the loss."
        )
    batch_size = _number(options, "batch_size", None, least=1)
    if batch_size is not None:
        searches = isinstance(optimizer, LBFGS) or optimizer == GradientDescent()
        if searches or not is_first_order:
            raise ValueError(
                f"batch_size has no meaning with {optimizer!r}, which compares losses on all the "
                "data. Use an optax optimizer, or GradientDescent with a learning_rate."
            )
        if loss.firth or options.get("noise_cov") is not None or isinstance(loss, BoxCox):
            raise ValueError(
                "batch_size has no meaning with Firth's penalty, BoxCox or noise_cov, which tie "
                "all the observations together."
            )
        if any(options.get(name) is not None for name in ("starts", "x_sigma")):
            raise ValueError("batch_size cannot be used with starts or x_sigma. Leave it out.")
    elif options.get("seed") is not None and options.get("starts") is None:
        raise ValueError("seed draws minibatches or starts, so it needs batch_size or starts.")
    if options.get("x_sigma") is not None and options.get("sigma") is None:
        raise ValueError(
            "x_sigma needs sigma, to weigh errors in x against errors in y. If only their ratio "
            'is known, give both in that ratio, with covariance="quasi".'
        )
    on_failure = options.get("on_failure", "return" if is_batch else "raise")
    if on_failure not in ("raise", "return"):
        raise ValueError(f'on_failure must be "raise" or "return", not {on_failure!r}.')
    if options.get("on_failure") == "raise" and (is_batch or is_traced):
        where = "in a batch" if is_batch else "under jit, vmap or grad"
        raise ValueError(f'on_failure="raise" cannot be kept {where}. Read the fit\'s status.')
    steps = FIRST_ORDER_STEPS if is_first_order else SECOND_ORDER_STEPS
    return Settings(
        loss=loss,
        optimizer=optimizer,
        is_first_order=is_first_order,
        covariance=_covariance(options, loss),
        tol=_number(options, "tol", 1e-3 if is_batch else 0.0, kind=numbers.Real),
        max_iter=_number(options, "max_iter", steps),
        batch_size=batch_size,
        seed=_number(options, "seed", 0),
        starts=_starts(options, is_traced),
        dtype=_dtype(options.get("dtype"), is_traced),
        raises=on_failure == "raise" and not is_traced,
    )


def read_shared(shared: Any, settings: Settings, *, is_traced: bool) -> tuple[str, ...]:
    if shared is None or isinstance(shared, str):
        shared = [] if shared is None else [shared]
    is_listed = isinstance(shared, Iterable) and not isinstance(shared, Mapping)
    names = tuple(shared) if is_listed else (shared,)
    if not all(isinstance(name, str) and name for name in names):
        raise TypeError(f'shared must list the names of parameters, such as ["k"], not {shared!r}.')
    obstacles = {
        "under jit, vmap or grad": is_traced,
        "with batch_size": settings.batch_size is not None,
        "with Firth's penalty or BoxCox": settings.loss.firth or isinstance(settings.loss, BoxCox),
        "with cluster": settings.covariance == "cluster",
    }
    for where, holds in obstacles.items():
        if names and holds:
            raise ValueError(
                f"shared cannot be used {where}. Write the datasets as one model, and use fit."
            )
    return tuple(map(str, names))


def _starts(options: Options, is_traced: bool) -> Any:
    starts = options.get("starts")
    if starts is not None and is_traced:
        raise ValueError(
            "starts needs concrete data, so it cannot be used under jit, vmap or grad."
        )
    if not isinstance(starts, str):
        return _number(options, "starts", None, least=1, most=MOST_STARTS)
    if starts != "auto":
        raise ValueError(f'starts must be "auto" or a count, not {starts!r}.')
    return starts


def _covariance(options: Options, loss: Loss) -> str | None:
    kind = options.get("covariance")
    if kind is not None and not (isinstance(kind, str) and kind in KINDS):
        raise ValueError(f"covariance must be one of {', '.join(map(repr, KINDS))}, not {kind!r}.")
    if kind == "quasi" and loss.information != "expected":
        raise ValueError(
            f'covariance="quasi" has no meaning with {loss!r}, which has no variance function. '
            'Use "HC1".'
        )
    if options.get("noise_cov") is not None:
        if not loss.is_least_squares:
            raise ValueError(f"noise_cov is for squared error, and has no meaning with {loss!r}.")
        if options.get("sigma") is not None or options.get("weights") is not None:
            raise ValueError("noise_cov replaces sigma and weights. Put them in its diagonal.")
    if options.get("cluster") is None:
        return kind
    if kind not in (None, "HC1"):
        raise ValueError(f"cluster has its own covariance, with the HC1 correction, not {kind!r}.")
    return "cluster"


def _loss(loss: Any) -> Loss:
    if loss is None:
        return SquaredError()
    if isinstance(loss, Loss):
        return loss
    if inspect.isclass(loss):
        raise TypeError(f"loss must be an instance: write {loss.__name__}().")
    if not callable(loss):
        raise TypeError(
            f"loss must be one of jaxreg.losses or a function loss(prediction, y), not {loss!r}."
        )
    return PlainFunction(loss)


def _optimizer(optimizer: Any) -> Any:
    if optimizer is None:
        return LevenbergMarquardt()
    if inspect.isclass(optimizer) or inspect.isfunction(optimizer):
        raise TypeError(f"optimizer must be an instance: call {optimizer.__name__}(...).")
    if isinstance(optimizer, Optimizer) or (
        hasattr(optimizer, "init") and hasattr(optimizer, "update")
    ):
        return optimizer
    raise TypeError(
        f"optimizer must be one of jaxreg.optimizers or an optax optimizer, not {optimizer!r}."
    )


def _number(
    options: Any,
    name: str,
    default: Any,
    *,
    kind: Any = numbers.Integral,
    least: int = 0,
    most: int = 2**31 - 1,
) -> Any:
    value = options.get(name)
    if value is None:
        return default
    if isinstance(value, jax.core.Tracer) and name != "batch_size":
        return value
    if getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, float) and value.is_integer() and kind is numbers.Integral:
        value = int(value)
    wanted = "a whole number" if kind is numbers.Integral else "a number"
    if isinstance(value, bool) or not isinstance(value, kind):
        raise TypeError(f"{name} must be {wanted}, not {value!r}.")
    if not least <= value <= most:
        raise ValueError(f"{name} must be {wanted} from {least} to {most}, not {value!r}.")
    return value


def _dtype(dtype: Any, is_traced: bool) -> np.dtype:
    callers = np.dtype(jax.dtypes.canonicalize_dtype(float))
    if dtype is None:
        return callers if is_traced else np.dtype(np.float64)
    if not any(np.dtype(kind) == dtype for kind in ("float32", "float64")):
        raise ValueError(f'dtype must be "float64" or "float32", not {dtype!r}.')
    if is_traced and np.dtype(dtype) != callers:
        raise ValueError(
            f"dtype={dtype!r} cannot be kept under jit, vmap or grad, where a fit follows the "
            f"caller's precision, {callers}. Set that with jax.enable_x64, and leave dtype out."
        )
    return np.dtype(dtype)
