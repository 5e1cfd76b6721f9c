"""How a fit ended."""

from enum import IntEnum
from typing import Any


class Status(IntEnum):
    """How a fit ended. Only `CONVERGED` means that a local optimum was verified."""

    CONVERGED = 0
    MAX_ITER = 1
    STALLED = 2
    UNBOUNDED = 3
    NOT_FINITE = 4
    BAD_DATA = 5
    NO_DATA = 6

    @property
    def message(self) -> str:
        """The cause and the remedy."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.CONVERGED: "A local optimum was verified.",
    Status.MAX_ITER: (
        "The steps ran out before an optimum was verified. Raise max_iter, or start closer with "
        "init; a first-order optimizer may need another learning rate."
    ),
    Status.STALLED: (
        "No step lowers the loss, yet this is no verified optimum. Start closer with init, where "
        "the model responds to its parameters, and check that the model and the loss are smooth."
    ),
    Status.UNBOUNDED: (
        "A parameter runs off to infinity, so it has no finite estimate. Limit it with bounds, "
        "hold it with fixed, simplify the model, or try another init."
    ),
    Status.NOT_FINITE: (
        "The loss or its derivative is not finite here or just beyond, as where a Poisson mean "
        "falls to zero. Choose an init, and bounds, where the model is defined, or lower a fixed "
        "learning rate. If a parameter is too far from 1 to square, subtract an origin from x."
    ),
    Status.BAD_DATA: (
        "The dataset holds values that cannot be meant: infinite x or y, sigma <= 0, a negative "
        "weight, y outside the loss's range, or an init, bounds or fixed value that is NaN or out "
        "of order. Correct them, or mark them missing with NaN. If y is too far from 1 to square, "
        "or to raise to BoxCox's lambda, divide it by a typical value."
    ),
    Status.NO_DATA: "Every observation is missing or has zero weight, so there is nothing to fit.",
}


class FitError(RuntimeError):
    """A single fit found no verified optimum. `fit` holds the attempt."""

    def __init__(self, message: str, fit: Any = None) -> None:
        super().__init__(message)
        self.fit = fit
