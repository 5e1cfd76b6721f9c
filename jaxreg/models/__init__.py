"""Ready models, which need no `init`."""

from jaxreg.models.curve import Curve
from jaxreg.models.linear import Fourier, Linear, Polynomial
from jaxreg.models.peaks import Gaussian, Gaussian2D, Lorentzian, Voigt
from jaxreg.models.rates import Exponential, MichaelisMenten, PowerLaw
from jaxreg.models.sigmoids import Hill, Logistic
from jaxreg.models.sine import Sine

__all__ = [
    "Curve",
    "Exponential",
    "Fourier",
    "Gaussian",
    "Gaussian2D",
    "Hill",
    "Linear",
    "Logistic",
    "Lorentzian",
    "MichaelisMenten",
    "Polynomial",
    "PowerLaw",
    "Sine",
    "Voigt",
]
