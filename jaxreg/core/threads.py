"""Work on the host, spread over its cores."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from jaxreg.core.precision import precision

_RUNS = 32  # whatever the cores, so that every machine rounds alike


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def sum_in_threads(function: Callable[[int], Any], count: int) -> Any:
    """The sum of `function` over a range, in a fixed order, in float64 and with no warnings."""
    if count < 4:
        return sum(map(function, range(count)))
    step = -(-count // _RUNS)

    def run(first: int) -> Any:
        with precision(np.float64), np.errstate(all="ignore"):
            return sum(map(function, range(first, min(first + step, count))))

    with ThreadPoolExecutor(cores()) as pool:
        return sum(pool.map(run, range(0, count, step)))
