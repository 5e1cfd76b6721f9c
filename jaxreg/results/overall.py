"""The test of a whole fit against its null model."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.core.numerics import special
from jaxreg.core.problem import Role
from jaxreg.results.flat import Flat


class FTest(NamedTuple):
    """Where the scale is known, `dof` is infinite and `statistic * df` is chi-squared."""

    statistic: Any
    df: Any
    dof: Any
    pvalue: Any


def overall_test(flat: Flat, fall: Any) -> FTest:
    """From the `fall` in deviance; with a sandwich covariance, a linear model's Wald test."""
    job, xp, dof = flat.job, flat.xp, flat.test_dof
    if job.joint is not None:
        raise ValueError("f_test has no meaning with shared parameters. Use jaxreg.compare.")
    df = flat.edf - job.has_constant * (1 + job.is_complex)
    with np.errstate(all="ignore"):
        squares = xp.maximum(fall, 0) / flat.dispersion
        if job.settings.covariance not in (None, "quasi"):
            squares = _wald(flat) if job.linear else squares * np.nan
            squares = xp.where(df <= dof, squares, np.nan)  # too few clusters for so many terms
        statistic = flat.if_usable(squares / xp.where(df > 0, df, np.nan))
    tails = special("chdtrc", df, statistic * df), special("fdtrc", df, dof, statistic)
    return FTest(statistic, df, dof[()], xp.where(dof == np.inf, *tails)[()])


def _wald(flat: Flat) -> Any:
    xp, (stderr, basis, roles, _) = flat.xp, flat.errors
    is_tested = (roles == Role.IDENTIFIED.value) & (
        np.arange(roles.shape[-1]) >= flat.job.has_constant
    )
    is_root = is_tested[..., None] & (roles != Role.REDUNDANT.value)[..., None, :]
    root = xp.nan_to_num(xp.where(is_root, basis / stderr[..., None], 0), posinf=0, neginf=0)
    ratios = xp.where(is_tested, flat.estimates / stderr, 0)
    filler = np.eye(roles.shape[-1]) * ~is_tested[..., None]
    vectors, sizes, _ = xp.linalg.svd(xp.concatenate([root, filler], -1), full_matrices=False)
    squares = (((vectors * ratios[..., None]).sum(-2) / sizes) ** 2).sum(-1)
    return xp.where(sizes[..., -1] > 1e-7, squares, np.nan)  # a singular sandwich has no test
