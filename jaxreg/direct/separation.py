"""Separation: a direction in which some predictions improve for ever and none gets worse."""

from typing import Any

import numpy as np

from jaxreg.direct.design import Design
from jaxreg.direct.factor import Factor


def proves_separation(change: np.ndarray, y: np.ndarray, edges: tuple[float, float]) -> bool:
    """Whether a change in the predictor moves observations only towards the edges they lie on."""
    slack = 1e-9 * abs(change).max()
    if ((change[:64] > slack) & (y[:64] != edges[1])).any():  # the usual case, seen quickly
        return False
    is_wrong = (change > slack) & (y != edges[1]) | (change < -slack) & (y != edges[0])
    return bool(slack > 0 and not is_wrong.any())


def separating_columns(
    design: Design,
    factor: Factor,
    direction: np.ndarray,
    y: np.ndarray,
    edges: tuple[float, float],
    has_intercept: bool,
) -> tuple[Any, bool, bool]:
    """The columns to blame, whether each separates alone, and whether no others run off."""
    shares = abs(direction * factor.lengths)
    involved = np.flatnonzero(shares > 1e-6 * shares.max())

    def separates(j: int) -> bool:
        column = design.times(np.eye(1, design.size, j)[0])
        for signed in (column, -column):
            cut = signed[y != edges[1]].max(initial=-np.inf) if has_intercept else 0
            if np.isfinite(cut) and proves_separation(signed - cut, y, edges):
                return True
        return False

    alone = [j for j in involved.tolist() if separates(j)]
    return alone or involved, bool(alone), len(alone or involved) == len(involved)
