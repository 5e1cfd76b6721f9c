"""Timing several fitters in one run."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np


class Timing(NamedTuple):
    seconds: float  # the median, once compiled
    compile_seconds: float
    found: Any


def side_by_side(fitters: Sequence[Callable[[], Any]], rounds: int) -> list[Timing]:
    """The fitters take turns, so that a drift in the machine's speed touches all alike."""

    def timed(fitter: Callable[[], Any]) -> tuple[float, Any]:
        time.sleep(0.05)  # the last fitter's idle threads stop spinning
        began = time.perf_counter()
        found = fitter()
        return time.perf_counter() - began, found

    first = list(map(timed, fitters))
    warm = np.median([[timed(fitter)[0] for fitter in fitters] for _ in range(rounds)], 0)
    return [
        Timing(seconds, cold - seconds, found)
        for (cold, found), seconds in zip(first, warm, strict=True)
    ]
