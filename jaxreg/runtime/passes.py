"""One compiled pass over all the datasets of a problem, in tiles and on all cores."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxreg.core.precision import precision
from jaxreg.core.problem import Problem
from jaxreg.core.threads import cores
from jaxreg.runtime.host import block_of, filled, tiling_of
from jaxreg.runtime.tiles import Tiling, over_tiles
from jaxreg.tracing.compiled import jit
from jaxreg.tracing.staging import COMPILER_OPTIONS

_LANES = 40


def pass_tiling(problem: Problem, *, is_batch: bool) -> Tiling:
    """Narrower tiles than a solve's, since a pass has few small kernels to repay their width."""
    lanes, tiles = tiling_of(problem, is_batch=is_batch, quick=True)
    is_wide = lanes > _LANES and jax.default_backend() == "cpu"
    return Tiling(_LANES, tiles * lanes // (2 * _LANES)) if is_wide else Tiling(lanes, tiles)


def pass_over(
    function: Callable[[Problem, Any, Any], Any],
    problem: Problem,
    count: int,
    tiling: Tiling,
    own: Any = None,
    common: Any = None,
) -> Any:
    """`function(tile, own, common)` of `count` datasets, compiled once for equal functions.

    `own` and the result have the datasets on their first axis; `function` sees them on the last.
    """
    dtype, block = problem.limits.tol.dtype, tiling.block

    def run(first: int) -> Any:
        at = slice(first, min(first + block, count))
        part = jax.tree.map(lambda a: filled(np.moveaxis(a[at], 0, -1), block, -1), own)
        size = np.int32(at.stop - first)
        with precision(dtype):
            found = _block(block_of(problem, at, block), part, common, size, function, tiling.lanes)
        return jax.tree.map(lambda a: np.asarray(a)[..., :size], found)

    parts = [run(0)]  # alone, so that one thread compiles
    if count > block:
        with ThreadPoolExecutor(cores()) as pool:
            parts += pool.map(run, range(block, count, block))
    return jax.tree.map(lambda *arrays: np.moveaxis(np.concatenate(arrays, -1), -1, 0), *parts)


def joined(parts: list[Any]) -> Any:
    """Trees of arrays, end to end."""
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *a: np.concatenate(a), *parts)


def put(whole: Any, rows: np.ndarray, part: Any) -> None:
    """Write a tree of arrays into some rows of another."""
    for array, own in zip(*map(jax.tree.leaves, (whole, part)), strict=True):
        array[rows] = own


@jit(static_argnums=(4, 5), compiler_options=COMPILER_OPTIONS)
def _block(problem: Problem, own: Any, common: Any, count: Any, function: Any, lanes: int) -> Any:
    return over_tiles(lambda tile, own, _: function(tile, own, common), problem, own, count, lanes)
