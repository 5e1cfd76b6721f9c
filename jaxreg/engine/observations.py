"""Which observations count, how much, and whether each lane's data can be fitted at all."""

import copy
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxreg.core.problem import Problem


class Observations:
    """`y`, `is_used` and `root_weights` are flat, (observations, lanes)."""

    def __init__(self, problem: Problem) -> None:
        data, x_axes = problem.data, problem.structure.x_axes
        y, root_weights = data.y, None
        for factor in jax.tree.leaves((data.weights, data.counts)):
            root = jnp.sqrt(jnp.where(factor > 0, factor, 1))
            root_weights = root if root_weights is None else root_weights * root
            y = jnp.where(factor > 0, y, jnp.nan)
        self.clusters = None
        if data.clusters is not None:
            y = jnp.where(jnp.isnan(data.clusters), jnp.nan, y)
            self.clusters = _flat(jnp.broadcast_to(data.clusters, y.shape))
        if data.sigma is not None:
            inverse = 1 / jnp.where(data.sigma > 0, data.sigma, 1)
            root_weights = inverse if root_weights is None else root_weights * inverse
            y = jnp.where(data.sigma > 0, y, jnp.nan)
        self.x, self.lacks_x = data.x, jnp.array(False)
        if x_axes is not None:
            for leaf, axes in zip(data.x, x_axes, strict=True):
                self.lacks_x |= _along_y(jnp.isnan(leaf), axes)
            for leaf, own, axes in zip(data.x, data.x_sigma or (), x_axes, strict=False):
                if own is not None:
                    self.lacks_x |= _along_y(jnp.isnan(own) | jnp.isnan(leaf), axes)
            y = jnp.where(self.lacks_x, jnp.nan, y)
            self.x = tuple(map(_filled, data.x, x_axes))
        self.x_sigma = jax.tree.map(jnp.nan_to_num, data.x_sigma)
        self._problem = problem
        self._y = _flat(y)
        self._whitener: Any = None
        self.log_scale: Any = 0.0
        if data.noise_cov is not None:
            self._whitener = _whitener(data.noise_cov, self.is_used)
            self.log_scale = jnp.log(jnp.diagonal(self._whitener)).sum(-1)
            self._y = jnp.where(self.is_used, self.whitened(self._y), jnp.nan)
        self.root_weights = None
        if root_weights is not None:
            self.root_weights = _flat(
                jnp.broadcast_to(root_weights, (*y.shape[:-1], root_weights.shape[-1]))
            )

    def map(self, function: Callable[[Array], Array]) -> "Observations":
        """These observations with `function` applied to the arrays that a step reads."""
        other = copy.copy(self)
        arrays = jax.tree.map(function, (self._y, self.root_weights, self.x, self.x_sigma))
        other._y, other.root_weights, other.x, other.x_sigma = arrays
        return other

    # Properties, so that each user reads the one array of y and no stored mask.
    @property
    def is_used(self) -> Array:
        return self._y == self._y

    @property
    def y(self) -> Array:
        return jnp.where(self.is_used, self._y, 1)

    @property
    def is_missing(self) -> Array:
        """In the shape of y. A zero weight removes an observation, but it is not missing."""
        data = self._problem.data
        arrays = jax.tree.leaves((data.y, data.sigma, data.weights, data.clusters))
        return functools.reduce(operator.or_, map(jnp.isnan, arrays), self.lacks_x)

    @property
    def counts(self) -> Array:
        counts = self._problem.data.counts
        return jnp.where(self.is_used, 1 if counts is None else _flat(counts), 0 * self.y)

    def whitened(self, values: Array) -> Array:
        """`values` mixed so that the errors of `noise_cov` become independent."""
        if self._whitener is None:
            return values
        return jnp.einsum("abl,bl->al", self._whitener, jnp.where(self.is_used, values, 0))

    def weighted(self, values: Array, power: int = 1) -> Array:
        """`values` times a power of the root weights, and zero where unused."""
        values = jnp.where(self.is_used, values, 0)
        return values if self.root_weights is None else values * self.root_weights**power

    def residuals(self, prediction: Array) -> Array:
        """Weighted, and of the sign of the loss's slope: the prediction less y."""
        return self.weighted(prediction - self._y)

    def faults(self) -> tuple[Array, Array]:
        """Values that cannot be meant: a mask by observation, and one by lane for all else."""
        data = self._problem.data
        is_clean = self._problem.structure.x_axes is None
        data = data._replace(x=()) if is_clean else data
        masks: list[Any] = [mask for mask, _ in data.faults(self._problem.structure.loss.value)]
        masks = [mask for mask in masks if mask is not False]
        masks += [] if is_clean else map(jnp.isnan, self.x)
        of_y = [mask for mask in masks if mask.shape == data.y.shape]
        others = [_flat(mask).any(0) for mask in masks if mask.shape != data.y.shape]
        return _flat(functools.reduce(operator.or_, of_y)), functools.reduce(
            operator.or_, others, jnp.array(False)
        )


def _flat(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])


def _whitener(noise_cov: Array, is_used: Array) -> Array:
    """The inverse Cholesky factor over the observations in use, and the identity elsewhere."""
    identity = jnp.eye(len(is_used), dtype=noise_cov.dtype)[..., None]
    lower = jnp.linalg.cholesky(jnp.where(is_used & is_used[:, None], noise_cov, identity).T)
    inverse = solve_triangular(lower, jnp.broadcast_to(identity.T, lower.shape), lower=True)
    return jnp.moveaxis(inverse, 0, -1)


def _along_y(mask: Array, axes: Sequence[int | None]) -> Array:
    """A mask over a leaf of x, as one that broadcasts over y."""
    kept = [axis for axis in axes if axis is not None]
    rest = [axis for axis in range(mask.ndim - 1) if axis not in kept]
    mask = mask.transpose(*rest, *kept, -1).any(tuple(range(len(rest))))
    return jnp.expand_dims(mask, [i for i, axis in enumerate(axes) if axis is None])


def _filled(leaf: Array, axes: Sequence[int | None]) -> Array:
    """A masked NaN would still poison derivatives, so the model is given a value that occurs."""
    rows = tuple(axis for axis in axes if axis is not None)
    if not rows or not jnp.issubdtype(leaf.dtype, jnp.inexact):
        return leaf
    typical = jnp.nan_to_num(jnp.nanmax(leaf.real, rows, keepdims=True))
    return jnp.where(jnp.isnan(leaf), typical, leaf)
