"""Losses: what it costs to miss an observation."""

from jaxreg.core.protocols import Loss
from jaxreg.losses.binomial import Binomial
from jaxreg.losses.box_cox import BoxCox
from jaxreg.losses.counts import NegativeBinomial, Poisson
from jaxreg.losses.general import Likelihood, SquaredError
from jaxreg.losses.positive import Gamma, InverseGaussian, Tweedie

__all__ = [
    "Binomial",
    "BoxCox",
    "Gamma",
    "InverseGaussian",
    "Likelihood",
    "Loss",
    "NegativeBinomial",
    "Poisson",
    "SquaredError",
    "Tweedie",
]
