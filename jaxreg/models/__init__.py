"""Ready models, which need no `init`."""

from jaxreg.models.linear import Fourier, Linear, Polynomial

__all__ = ["Fourier", "Linear", "Polynomial"]
