"""The precision that a call works in, set for that call alone."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core


def is_traced() -> bool:
    """Whether the caller is inside `jit`, `vmap`, `grad` or the like."""
    with jax.core.eval_context():
        untraced = core.get_opaque_trace_state()
    return bool(core.get_opaque_trace_state() != untraced)


@contextlib.contextmanager
def precision(dtype: Any) -> Iterator[None]:
    """JAX keeps these settings by thread, so each worker enters this for itself."""
    with contextlib.ExitStack() as stack:
        if not is_traced():
            stack.enter_context(jax.enable_x64(np.dtype(dtype) == np.float64))
            # NaN marks missing data, so the caller's search for NaN must not stop at it.
            stack.enter_context(jax.debug_nans(False))
            stack.enter_context(jax.debug_infs(False))
        stack.enter_context(jax.default_matmul_precision("highest"))
        stack.enter_context(jax.numpy_rank_promotion("allow"))
        stack.enter_context(jax.numpy_dtype_promotion("standard"))
        yield
