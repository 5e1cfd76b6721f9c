"""Functions of a `Fit`, of one dataset or of a batch."""

from jaxreg.analysis.comparison import compare
from jaxreg.analysis.diagnosis import Diagnosis, diagnose
from jaxreg.analysis.profiles import profile
from jaxreg.analysis.resampling import Bootstrap, bootstrap, cross_validate
from jaxreg.analysis.wald import test

__all__ = [
    "Bootstrap",
    "Diagnosis",
    "bootstrap",
    "compare",
    "cross_validate",
    "diagnose",
    "profile",
    "test",
]
