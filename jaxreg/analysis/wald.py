"""Wald tests of restrictions on the parameters."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.analysis.common import (
    Test,
    as_table,
    batched,
    beyond,
    by_dataset,
    estimated_places,
    flat_of,
    span,
    wald_test,
)
from jaxreg.core.linear import Terms
from jaxreg.core.numerics import null_tolerance, rank_tolerance
from jaxreg.core.problem import Role
from jaxreg.results.fit import Fit
from jaxreg.results.flat import Flat
from jaxreg.results.prediction import derive


def test(fit: Fit, f: Callable[[Any], Any] | None = None) -> Any:
    """The Wald test of `f(params) = 0`, with the fit's covariance: `.statistic`, `.pvalue`, `.df`.

    The statistic is F where the fit's tests use t, and chi-squared otherwise. Without `f`, a pandas
    table tests each term, given all the terms that do not contain it (type II).
    """
    flat = flat_of(fit, "test", allows_shared=True)
    if f is not None and not callable(f):
        raise TypeError(f'f must be a function, such as lambda p: p["a"] - p["b"], not {f!r}.')
    with np.errstate(all="ignore"):
        return _by_term(flat) if f is None else _restricted(flat, f)


test.__test__ = False  # type: ignore[attr-defined]  # or pytest collects it from whoever imports it


def terms_of(flat: Flat) -> Terms:
    """Each term but the intercept, with its places among the estimated parameters."""
    linear, estimated = flat.job.linear, estimated_places(flat).tolist()
    terms = linear.terms if linear is not None else None
    if terms is None:
        terms = {name: (frozenset([name]), (i,)) for i, name in enumerate(flat.job.layout.names)}
    first = int(linear is not None and linear.has_intercept)
    ranks = {place: rank for rank, place in enumerate(estimated) if place >= first}
    return {
        label: (factors, own)
        for label, (factors, places) in terms.items()
        if (own := tuple(ranks[place] for place in places if place in ranks))
    }


def _restricted(flat: Flat, f: Callable[[Any], Any]) -> Test:
    layout = flat.job.layout

    def restrictions(vector: jax.Array) -> jax.Array:
        leaves = [jnp.ravel(leaf) for leaf in jax.tree.leaves(f(layout.tree(vector)))]
        if not sum(map(len, leaves)) or any(leaf.dtype == bool for leaf in leaves):
            raise TypeError("f must return numbers that are zero if the hypothesis holds: a - b.")
        values = jnp.concatenate(leaves)
        return jnp.append(values.real, values.imag) if jnp.iscomplexobj(values) else 1.0 * values

    def linearized(params: Any) -> tuple[jax.Array, jax.Array]:
        vector = layout.vector(params)
        return restrictions(vector), jax.jacrev(restrictions)(vector)[:, estimated_places(flat)]

    values, slopes = (by_dataset(flat, a) for a in derive(flat, linearized, wants_errors=False))
    root, null = _root_and_null(flat)
    is_open = abs(slopes @ null) > null_tolerance(root.dtype) * (abs(slopes) @ abs(null))
    # In these units rounding is the same for each restriction, however much cancels in it.
    units = np.linalg.norm(abs(slopes) @ abs(root), axis=2)
    scores = np.where(values == 0, 0, values / units)
    root = slopes @ root / np.where(units == 0, 1, units)[..., None]
    chi_squared, df = _distance(flat, scores, root)
    chi_squared[is_open.any((1, 2))] = np.nan
    found = wald_test(chi_squared, df, by_dataset(flat, flat.test_dof))
    return Test(*(batched(flat, figure) for figure in found))


def _by_term(flat: Flat) -> Any:
    root, null = _root_and_null(flat)
    params = by_dataset(flat, flat.if_usable(flat.estimates))[:, : root.shape[1]]

    # Parameters in standard errors and null directions of unit length, so that units drop out.
    units, own = np.linalg.norm(root, axis=2), np.diagonal(null, axis1=1, axis2=2)
    lengths = np.linalg.norm(null / np.where(units > 0, units, np.inf)[..., None], axis=1)
    lengths = np.where(lengths > 0, lengths, 1)
    units = np.where(own != 0, abs(own) / lengths[:, : own.shape[1]], units)
    units = np.where(units == 0, np.inf, units)[..., None]
    null = (null / units / lengths[:, None])[..., null.any((0, 1))]
    whole = np.concatenate([params[..., None], root], axis=2) / units

    def dropping(places: list[int]) -> tuple[Any, Any]:
        """What it costs to set these to zero, where a redundant parameter may make up for them."""
        if not places:
            return 0.0, 0
        left = beyond(span(null[:, places], null_tolerance(root.dtype)), whole[:, places])
        return _distance(flat, left[..., 0], left[..., 1:])

    terms, tests = terms_of(flat), []
    for factors, places in terms.values():
        higher = [place for other, its in terms.values() if factors < other for place in its]
        (both, df), (rest, rest_df) = dropping([*places, *higher]), dropping(higher)
        dof = by_dataset(flat, flat.test_dof)
        tests.append(wald_test(np.maximum(both - rest, 0), df - rest_df, dof))
    names = ("statistic", "df", "pvalue")
    return as_table(flat, "term", list(terms), {n: [getattr(t, n) for t in tests] for n in names})


def _root_and_null(flat: Flat) -> tuple[np.ndarray, np.ndarray]:
    """The model's rows of the covariance's root, and of the directions that the data leave open."""
    basis = by_dataset(flat, flat.if_usable(flat.errors.basis))[:, : len(estimated_places(flat))]
    roles = by_dataset(flat, flat.errors.roles)[:, None]
    is_null = (roles == Role.REDUNDANT) & by_dataset(flat, flat.is_usable)[:, None, None]
    return np.where(roles <= Role.ENTANGLED, basis, 0), np.where(is_null, basis, 0)


def _distance(flat: Flat, values: np.ndarray, root: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The squared distance of `values` from zero, and its rank. Rows of `root` are at most 1."""
    root = np.nan_to_num(root, posinf=0, neginf=0)
    axes, sizes, _ = np.linalg.svd(root, full_matrices=False)
    is_kept = sizes > rank_tolerance(root.dtype, root.shape[1])
    along = np.where(is_kept, np.einsum("bqr,bq->br", axes, values), 0)
    # Beyond the covariance's span: restrictions that contradict each other.
    left = np.linalg.norm(values - np.einsum("bqr,br->bq", axes, along), axis=1)
    is_valid = left < null_tolerance(root.dtype) * (1 + np.linalg.norm(values, axis=1))
    if flat.errors.clusters is not None:
        is_valid &= is_kept.sum(1) < by_dataset(flat, flat.errors.clusters)
    squared = ((along / np.where(is_kept, sizes, 1)) ** 2).sum(1)
    return np.where(is_valid, squared, np.nan), is_kept.sum(1)
