"""What the analyses share. Inside them, a batch has one flat axis of datasets."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.core.numerics import rank_tolerance, special
from jaxreg.core.precision import is_traced
from jaxreg.core.status import FitError
from jaxreg.results import tables
from jaxreg.results.fit import Fit
from jaxreg.results.flat import Flat
from jaxreg.results.sample import Local


class Test(NamedTuple):
    """`df` counts the restrictions tested, and is NaN for a test that has no such number."""

    statistic: Any
    pvalue: Any
    df: Any


def flat_of(fit: Any, analysis: str, *, allows_shared: bool = False) -> Flat:
    if not isinstance(fit, Fit):
        raise TypeError(
            f"{analysis} takes a result of fit, fit_batch or regress, not {type(fit).__name__}."
        )
    flat = fit._flat
    if is_traced() or flat.job.request.is_traced:
        raise ValueError(
            f"{analysis} needs a concrete fit. Make the fit and analyse it outside jit, vmap and "
            "grad; for many datasets, use fit_batch."
        )
    if flat.job.joint is not None and not allows_shared:
        raise ValueError(
            f"{analysis} takes each dataset on its own, which shared does not allow. Write the "
            "datasets as one model for fit, or hold the shared parameters with fixed."
        )
    flat = flat if flat.xp is np else jax.tree.map(np.asarray, flat)
    if not flat.shape and not flat.is_usable:
        ending = f"{fit.status.name}. {fit.message}"
        raise FitError(f"{analysis} needs a fit that converged, but this one is {ending}", fit)
    return flat


def is_robust(flat: Flat) -> bool:
    """Whether the user has said that the noise does not follow the loss."""
    return flat.job.settings.covariance not in (None, "quasi")


def is_exact(flat: Flat, local: Local) -> np.ndarray:
    """Where the scale is estimated from residuals that are only rounding."""
    if flat.job.is_scale_known or flat.job.settings.loss.information != "expected":
        return np.zeros(len(local.roots), bool)
    size = ((local.roots * local.predictor) ** 2).sum(1)
    return (local.residuals**2).sum(1) <= (100 * np.finfo(size.dtype).eps) ** 2 * size


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, not {level!r}.")


def by_dataset(flat: Flat, values: Any) -> np.ndarray:
    """`values` with the batch's axes made one."""
    return np.reshape(values, (math.prod(flat.shape), *np.shape(values)[len(flat.shape) :]))


def batched(flat: Flat, values: np.ndarray) -> Any:
    """The reverse of `by_dataset`."""
    return values.reshape(flat.shape + values.shape[1:])[()]


def estimated_places(flat: Flat) -> np.ndarray:
    """Where the model's estimated parameters lie among all of its parameters."""
    return np.flatnonzero(~flat.job.is_fixed[: flat.job.layout.size])


def as_tree(flat: Flat, values: np.ndarray, held: Any) -> Any:
    """A tree like `init` from (datasets, ..., estimated parameters), and `held` for the fixed."""
    size = flat.job.layout.size
    whole = np.array(np.broadcast_to(held, (*values.shape[:-1], size)), values.dtype)
    whole[..., estimated_places(flat)] = values
    return flat.job.layout.tree(batched(flat, whole), keep_static=False)


def wald_test(chi_squared: Any, df: Any, dof: Any) -> Test:
    """F on `df` and `dof` degrees of freedom, or chi-squared where `dof` is infinite."""
    chi_squared = np.where((df > 0) & (dof > 0), chi_squared, np.nan)
    ratio, is_known = chi_squared / np.maximum(df, 1), dof == np.inf
    tail = np.where(is_known, special("chdtrc", df, chi_squared), special("fdtrc", df, dof, ratio))
    return Test(np.where(is_known, chi_squared, ratio), tail, df)


def unit_columns(columns: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(columns, axis=1, keepdims=True)
    return columns / np.where(lengths > 0, lengths, 1)


def span(columns: np.ndarray, tolerance: float | None = None) -> np.ndarray:
    """An orthonormal basis of columns of length up to 1, filled to their number with zeros."""
    basis, sizes, _ = np.linalg.svd(np.nan_to_num(columns), full_matrices=False)
    return basis * (sizes > (tolerance or rank_tolerance(columns.dtype, columns.shape[1])))[:, None]


def beyond(basis: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """What an orthonormal basis leaves of `columns`."""
    return columns - basis @ (basis.mT @ columns)


def as_table(flat: Flat, key: str, rows: list[str], figures: dict[str, list[Any]]) -> Any:
    """A pandas table with `rows` for each dataset. A figure has one array for each row."""
    columns = {key: np.tile(np.array(rows, object), math.prod(flat.shape))}
    columns |= {name: np.ravel(np.transpose(own)) for name, own in figures.items()}
    return tables.labelled(flat, columns, len(rows))
