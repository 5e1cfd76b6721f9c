"""Regression and curve fitting on JAX: one curve or a million, with honest errors."""

from jaxreg import losses, optimizers
from jaxreg.core.status import FitError, Status
from jaxreg.fitting import fit, fit_batch
from jaxreg.inputs.arrays import each
from jaxreg.results.fit import Fit

__all__ = ["Fit", "FitError", "Status", "each", "fit", "fit_batch", "losses", "optimizers"]
