"""Regression and curve fitting on JAX: one curve or a million, with honest errors."""

from jaxreg import losses, models, optimizers
from jaxreg.analysis import bootstrap, compare, cross_validate, diagnose, profile, test
from jaxreg.core.status import FitError, Status
from jaxreg.fitting import fit, fit_batch
from jaxreg.inputs.arrays import each
from jaxreg.interop.regress import regress
from jaxreg.results.fit import Fit

__all__ = [
    "Fit",
    "FitError",
    "Status",
    "bootstrap",
    "compare",
    "cross_validate",
    "diagnose",
    "each",
    "fit",
    "fit_batch",
    "losses",
    "models",
    "optimizers",
    "profile",
    "regress",
    "test",
]
