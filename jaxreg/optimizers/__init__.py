"""Optimizers. Any optax optimizer may be passed in their place."""

from jaxreg.core.protocols import Optimizer
from jaxreg.optimizers.first_order import LBFGS, GradientDescent
from jaxreg.optimizers.second_order import GaussNewton, LevenbergMarquardt, Newton

__all__ = ["LBFGS", "GaussNewton", "GradientDescent", "LevenbergMarquardt", "Newton", "Optimizer"]
